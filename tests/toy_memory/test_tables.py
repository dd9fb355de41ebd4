"""The measured tables agree with what is proved."""

import json

import numpy as np
import pytest

from toy_memory import ToyInputError, tables


def filter_rows(rows, **expected):
    matching_rows = [row for row in rows if expected.items() <= row.items()]
    assert matching_rows, expected
    return matching_rows


@pytest.mark.parametrize(
    "rows",
    [
        tables.trajectories,
        tables.phase_boundaries,
        lambda: tables.phase_diagrams(2),
        lambda: tables.perturbations(4),
        lambda: tables.top_k_rounds(4),
        lambda: tables.two_hop_rounds(4),
    ],
)
def test_tables_are_tidy_and_seeded(rows):
    table = rows()
    assert len({tuple(row) for row in table}) == 1
    assert {type(value) for row in table for value in row.values()} <= {str, int, float}
    assert json.loads(json.dumps(table, allow_nan=False)) == rows()


@pytest.mark.parametrize(
    ("diagram", "geometry"), [("size", "orthonormal"), ("coherence", "shared"), ("temperature", "orthonormal")]
)
def test_exact_boundary_separates_measured_cells(diagram, geometry):
    curve = filter_rows(tables.phase_boundaries(), diagram=diagram, geometry=geometry, kind="exact")
    cells = filter_rows(tables.phase_diagrams(2, spread=0), diagram=diagram, geometry=geometry)
    ys, gaps = [point["y"] for point in curve], [point["gap"] for point in curve]
    assert ys == sorted(ys)
    distances = [(cell["gap"] - np.interp(cell["y"], ys, gaps, left=np.inf), cell["share"]) for cell in cells]
    assert {share for distance, share in distances if distance < -0.005} == {1}
    assert {share for distance, share in distances if distance > 0.005} == {0}


def test_perturbations_affect_only_hidden_cue():
    rows = tables.perturbations(50)
    assert {row["share"] for row in filter_rows(rows, cue="query") + filter_rows(rows, amount=0)} == {1}
    assert all(row["high"] < 1 for row in filter_rows(rows, cue="hidden", amount=0.4))


def test_second_round_improves_only_if_first_missed_answer():
    rows = filter_rows(tables.top_k_rounds(20, top_k=4), cue="query", round=2)
    assert {row["gain"] for row in filter_rows(rows, pool="dedup")} == {0}
    backfill = filter_rows(rows, pool="backfill")
    assert [row["answer_rank"] for row in backfill if row["gain_low"] > 0] == [5, 6, 7, 8]
    assert [row["answer_rank"] for row in backfill if row["gain_high"] < 0] == [1, 2, 3, 4, 9, 10, 11, 12]


def test_second_hop_requires_hidden_cue_and_link():
    rows = tables.two_hop_rounds(50)
    assert {
        row["share"] for row in filter_rows(rows, cue="query") + filter_rows(rows, link=0) + filter_rows(rows, round=1)
    } == {0}
    assert filter_rows(rows, cue="hidden", pool="backfill", link=0.9, round=2)[0]["share"] > 0.9


def test_share_uses_wilson_interval():
    row = filter_rows(tables.perturbations(10), cue="query")[0]
    assert (row["low"], row["high"]) == pytest.approx((0.7225, 1), abs=1e-4)


@pytest.mark.parametrize("arguments", [{"samples": 1}, {"spread": 1}, {"seed": -1}])
def test_invalid_table_arguments_raise(arguments):
    with pytest.raises(ToyInputError, match=next(iter(arguments))):
        tables.phase_diagrams(**arguments)
