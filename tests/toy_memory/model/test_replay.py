"""The three implementations against known values and against each other."""

import subprocess
import sys

import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import ortho_group

from toy_memory import Case, Dynamics, ToyInputError, embed, replay, replay_vectors, two_hop
from toy_memory.model.replay_mpmath import replay_in_mpmath


@pytest.mark.parametrize(
    ("n", "gap", "cue", "cosines"),
    [
        (8, 0.3, "hidden", [0.454467, 0.619064, 0.787511, 0.885077, 0.935249]),
        (8, 1.5, "hidden", [0.861138, 0.715341, 0.803993, 0.887796, 0.935714]),
        (8, 4.0, "hidden", [0.998828, 0.874678, 0.842255, 0.894723, 0.936934]),
        (8, 1.5, "query", [0.861138, 0.959091, 0.981183, 0.989284, 0.993102]),
        (131072, 0.5, "hidden", [0.004554, 0.005524, 0.008286, 0.011048, 0.013810]),
    ],
)
def test_known_trajectories(n, gap, cue, cosines):
    assert replay([gap] + [0] * (n - 1), 4, Dynamics(cue)).cosine == pytest.approx(cosines, abs=5e-7)


@pytest.mark.parametrize("cue", ["hidden", "query"])
@pytest.mark.parametrize(("dedup", "backfill"), [(False, False), (True, False), (True, True)])
@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 2**32),
    n=st.integers(2, 7),
    top_k=st.integers(1, 7),
    beta=st.floats(0.5, 3),
    geometry=st.sampled_from([None, "shared", "opposed", "random"]),
    copy_bonus=st.just(0) | st.floats(0.01, 2),
)
def test_implementations_agree_in_any_basis(cue, dedup, backfill, seed, n, top_k, beta, geometry, copy_bonus):
    rng = np.random.default_rng(seed)
    dynamics = Dynamics(cue, beta, min(top_k, n), dedup, backfill, copy_bonus)
    traces = embed(n, 0.3, geometry, noise=0.2, norm_spread=0.2, seed=rng) if geometry else np.eye(n)
    traces = traces @ ortho_group.rvs(traces.shape[1], random_state=rng)
    query = rng.normal(size=traces.shape[1])

    reference = replay_vectors(traces, query, 5, dynamics)
    vectorized = replay(traces @ query, 5, dynamics, traces if geometry else None)
    with mpmath.workdps(30):
        exact = replay_in_mpmath(Case.from_vectors(traces, query, dynamics, 5))

    for actual in (vectorized, exact):
        np.testing.assert_array_equal(actual.picked, reference.picked)
        np.testing.assert_allclose(actual.alignment.astype(float), reference.alignment, atol=1e-8)
        np.testing.assert_allclose(actual.answer_weight.astype(float), reference.answer_weight, atol=1e-9)


def test_copy_bonus_is_added_to_the_score_of_each_copy():
    weights = replay([0.5, 0, 0], 3, Dynamics("query", beta=2, copy_bonus=1.5)).answer_weight
    assert weights / (1 - weights) == pytest.approx((1 + np.arange(4) * np.exp(3)) * np.exp(1) / 2)


def test_large_copy_bonus_does_not_overflow():
    assert replay([40, 0], 3, Dynamics("query", copy_bonus=5000)).gains == pytest.approx([5000, np.log(2), np.log(1.5)])


@pytest.mark.parametrize(("copy_bonus", "second_pick"), [(0, 1), (1, 0)])
def test_selection_ranks_a_trace_by_its_most_attended_instance(copy_bonus, second_pick):
    traces, query, dynamics = np.diag([1, 1.2]), [0.1, 0], Dynamics(copy_bonus=copy_bonus)
    trajectories = (
        replay(traces @ query, 3, dynamics, traces),
        replay_vectors(traces, query, 3, dynamics),
        replay_in_mpmath(Case.from_vectors(traces, query, dynamics, 3)),
    )
    assert [trajectory.picked[:2, 0].tolist() for trajectory in trajectories] == [[0, second_pick]] * 3


def test_stored_case_round_trips_with_and_without_copy_bonus():
    stored = Case([1, 0], Dynamics(copy_bonus=2)).as_dict()
    assert Case.from_dict(stored).dynamics == Dynamics(copy_bonus=2)
    del stored["dynamics"]["copy_bonus"]
    assert Case.from_dict(stored).dynamics == Dynamics()


@pytest.mark.parametrize("traces_shape", [None, (5, 6), (2, 3, 5, 6)])
def test_batch_matches_individual_runs(traces_shape):
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(2, 3, 5))
    traces = traces_shape and rng.normal(size=traces_shape)
    dynamics = Dynamics(top_k=2, dedup=True, backfill=True)
    batch = replay(scores, 4, dynamics, traces)
    for index in np.ndindex(2, 3):
        memory_traces = None if traces is None else np.broadcast_to(traces, (2, 3, 5, 6))[index]
        single = replay(scores[index], 4, dynamics, memory_traces)
        np.testing.assert_allclose(batch.alignment[index], single.alignment)
        np.testing.assert_array_equal(batch.picked[index], single.picked)


def test_million_traces_match_scalar_recurrence():
    n, ratio, expected = 1_000_000, np.exp(0.5), []
    for step in range(4):
        expected.append((1 + (n - 1) / ratio**2) ** -0.5)
        ratio = (step + 2) * np.exp((ratio - 1) / (ratio + n - 1))
    assert replay(np.append(0.5, np.zeros(n - 1)), 3).cosine == pytest.approx(expected, rel=1e-10)


def test_alignment_resolves_a_saturated_cosine():
    trajectory = replay([5000, 0, 0], 3, Dynamics("query"))
    assert (trajectory.cosine == 1).all()
    assert trajectory.gains == pytest.approx(np.log([2, 3 / 2, 4 / 3]))


@pytest.mark.parametrize("scores", [[0, 1e-300], [-3000, -2000, -1000, 0]])
def test_rounding_does_not_favour_the_answer(scores):
    n = len(scores)
    assert (replay(scores, 3).picked == n - 1).all()
    assert replay(scores, n, Dynamics(dedup=True, backfill=True)).picked[:, 0].tolist() == list(range(n))[::-1]


@pytest.mark.parametrize("geometry", ["shared", "opposed", "random"])
def test_embed_has_requested_coherence(geometry):
    traces = embed(12, 0.4, geometry)
    assert np.abs(np.triu(traces @ traces.T, 1)).max() == pytest.approx(0.4)
    assert np.linalg.norm(traces, axis=1) == pytest.approx(1)
    assert (traces @ traces.T < -1e-9).any() == (geometry != "shared")


def test_embed_has_requested_noise_and_norm_spread():
    assert np.diag(embed(400, noise=0.5)).mean() == pytest.approx((1 + 0.5**2) ** -0.5, abs=0.01)
    assert np.log(np.linalg.norm(embed(400, norm_spread=0.3), axis=1)).std() == pytest.approx(0.3, abs=0.03)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: replay([1, np.nan]), "no NaN"),
        (lambda: replay([1, np.inf]), "finite"),
        (lambda: replay([1]), "at least two"),
        (lambda: replay(1), "at least two"),
        (lambda: replay([[1, 0], [1]]), "rectangular"),
        (lambda: replay([1j, 0]), "real numbers"),
        (lambda: replay([1, 0], -1), "steps"),
        (lambda: replay([1, 0], 1.5), "steps"),
        (lambda: replay([1, 0], 2, Dynamics(top_k=3)), "number of traces, 2, got 3"),
        (lambda: replay([1, 0], traces=np.eye(3)), "one row for each score"),
        (lambda: replay([1, 0], traces=[[1, 0], [0, 0]]), "zero vector"),
        (lambda: replay_vectors(np.eye(3), [1, 0]), r"query \(dim,\)"),
        (lambda: Dynamics(cue="state"), "cue"),
        (lambda: Dynamics(beta=np.nan), "beta"),
        (lambda: Dynamics(beta=0), "beta"),
        (lambda: Dynamics(top_k=0), "top_k"),
        (lambda: Dynamics(backfill=True), "requires dedup"),
        (lambda: Dynamics(copy_bonus=-1), "copy_bonus"),
        (lambda: Dynamics(copy_bonus=np.nan), "copy_bonus"),
        (lambda: Dynamics(copy_bonus="2"), "copy_bonus"),
        (lambda: embed(4, 1), "coherence"),
        (lambda: embed(4, 0.1, "round"), "geometry"),
        (lambda: embed(4, noise=-1), "negative"),
        (lambda: two_hop(4, -0.1), "link"),
        (lambda: Case([[1, 0], [1, 0]]), "each memory"),
        (lambda: Case([1, 0], gram=[[1, 0.1], [0, 1]]), "symmetric"),
        (lambda: Case([1, 0], gram=[[1, 2], [2, 1]]), "semidefinite"),
    ],
)
def test_invalid_input_error_names_parameter(call, message):
    with pytest.raises(ToyInputError, match=message):
        call()


def test_importing_loads_no_heavy_package():
    code = "import sys, toy_memory.tables; print({'torch', 'matplotlib', 'recontext', 'hypothesis'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip() == "set()"
