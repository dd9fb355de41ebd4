from pathlib import Path

import numpy as np
import pytest

from experiments.record import Record
from experiments.report.bundled_results import RESULTS_DIRECTORY
from experiments.store import RunWriter, read_run
from recontext.errors import InputError

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format_1"


def write_run(run_directory, *records):
    with RunWriter(run_directory, {}) as run:
        run.write(records)
    return read_run(run_directory)


def build_probe_record(item, label="mine:norms", model="m", task="t", **fields):
    return Record(model, task, item, label, "probe", "mine:norms", **fields)


def test_dataframe_has_a_column_for_each_option_tag_and_metric():
    run = read_run(FORMAT_1 / "eval")
    frame = run.to_pandas().set_index(["item", "method"])
    assert len(frame) == 33
    for record in run.records():
        row = frame.loc[record.item, record.method]
        expected = (
            record.options | record.tags | {name: value for name, value in record.metrics.items() if value is not None}
        )
        assert {name: row[name] for name in expected} == expected
    assert sorted(frame.query("name == 'recontext' and rounds == 1")["top_k"].unique()) == [2, 4]


def test_dataframe_prefixes_colliding_names(tmp_path):
    fields = {"options": {"depth": 3, "model": "e"}, "tags": {"depth": 0.5}, "metrics": {"depth": 9, "error": 0.1}}
    (row,) = write_run(tmp_path, build_probe_record("a", **fields)).to_pandas().to_dict("records")
    assert [row[name] for name in ("depth", "tags.depth", "options.depth", "metrics.error")] == [9, 0.5, 3, 0.1]
    assert (row["model"], row["options.model"]) == ("m", "e")


def test_dataframe_of_an_empty_run_is_empty(tmp_path):
    assert write_run(tmp_path).to_pandas()["method"].empty


@pytest.mark.parametrize("name", ["alignment", "copies", "concentration", "causal", "heads"])
def test_dataset_has_each_probes_arrays_with_their_axes(name):
    run = read_run(FORMAT_1 / "probe")
    dataset, records = run.to_xarray(name), [record for record in run.records() if record.name == name]
    assert len(records) >= 3
    for record in records:
        selection = dataset.sel(
            {"model": record.model, "item": record.item} | ({"arm": record.arm} if record.arm else {})
        )
        for array, values in record.arrays.items():
            assert selection[array].dims == tuple(record.axes[array])
            np.testing.assert_array_equal(selection[array], np.array(values, dtype=float))


def test_dataset_separates_tasks_and_last_layer_axes():
    dataset = read_run(RESULTS_DIRECTORY / "main-1.7B").to_xarray("alignment")
    assert dict(dataset.sizes) == {"model": 1, "item": 60, "arm": 1, "round": 3, "layer": 24, "last_layer": 1}
    assert dataset["unembed_first"].groupby("task").count()["task"].values.tolist() == ["hotpotqa", "nq"]


def test_dataset_pads_with_nan_and_names_unnamed_axes(tmp_path):
    first = build_probe_record("a", "p=1", arrays={"norm": [1, 2], "grid": [[5]]}, axes={"norm": ["item"]})
    second = build_probe_record("b", "p=2", arrays={"norm": [3]})
    dataset = (
        write_run(tmp_path, first, second, build_probe_record("c", error="failed"))
        .to_xarray("mine:norms")
        .sel(model="m")
    )
    assert (dataset["norm"].dims, dataset["grid"].dims[2:]) == (("item", "method", "item_"), ("grid_0", "grid_1"))
    np.testing.assert_array_equal(dataset["norm"], [[[1, 2], [np.nan] * 2], [[np.nan] * 2, [3, np.nan]]])


@pytest.mark.parametrize(
    ("name", "second", "message"),
    [
        ("other", [1], "Names with arrays: mine:norms"),
        ("mine:norms", [[1]], "more axes"),
        ("mine:norms", ["a"], "item b"),
    ],
)
def test_dataset_rejects_missing_or_irregular_arrays(tmp_path, name, second, message):
    run = write_run(
        tmp_path, build_probe_record("a", arrays={"norm": [1]}), build_probe_record("b", arrays={"norm": second})
    )
    with pytest.raises(InputError, match=message):
        run.to_xarray(name)
