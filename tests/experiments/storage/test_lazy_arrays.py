"""Readers of a run with array files give the values that JSON would, and read only the arrays that they need."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import xarray as xr

from experiments.data import Task
from experiments.plan.catalogue import build_measures
from experiments.report.figure_inputs import read_sources
from experiments.runner import Job, run_jobs
from experiments.ship import ship
from experiments.storage import array_files
from experiments.store import RunWriter, read_run
from paper_figs.registry import build_charts
from recontext.errors import InputError
from tests.experiments.fixtures.array_worker import ITEM_COUNT, build_activations, build_record, write_array_run
from tests.helpers import tiny_models
from tests.paper_figs.synthetic_runs import generate_probe_records


@pytest.fixture
def read_shapes(monkeypatch):
    """Return a list that gets the shape of each array that is read from a file."""
    shapes, read_array = [], array_files.read_array

    def record_read(run_directory, reference):
        shapes.append(reference.shape)
        return read_array(run_directory, reference)

    monkeypatch.setattr(array_files, "read_array", record_read)
    return shapes


def write_run(run_directory, records):
    with RunWriter(run_directory, {}) as run:
        run.write(records)
    return read_run(run_directory)


def write_both_formats(tmp_path, monkeypatch, records, min_elements):
    """Write `records` with JSON alone, and with array files from `min_elements` on. Return the two runs."""
    runs = []
    for name, threshold in (("json", np.inf), ("binary", min_elements)):
        monkeypatch.setattr(array_files, "MIN_BINARY_ELEMENTS", threshold)
        runs.append(write_run(tmp_path / name / "run", records))
    assert [run.manifest.format_version for run in runs] == [2, 3]
    return runs


def read_tree(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_record_reads_an_array_only_when_it_is_indexed(tmp_path, read_shapes):
    write_array_run(tmp_path)
    record = next(read_run(tmp_path).records())
    assert "arrays" in record and "resid" in record.arrays and "resid" in repr(record)
    assert replace(record) == record and record.arrays["norm"] == [0, 2.5]
    assert read_shapes == []
    assert record.arrays["resid"].shape == (4, 1024) and read_shapes == [(4, 1024)]


def test_dataset_reads_only_the_selected_records(tmp_path, read_shapes):
    write_array_run(tmp_path)
    dataset = read_run(tmp_path).to_xarray("mine:acts")
    selection = dataset["resid"].sel(model="m", item="i3", layer=2)
    assert "float32" in repr(dataset) and read_shapes == []
    np.testing.assert_array_equal(selection.values, build_activations(3)[2], strict=True)
    assert len(read_shapes) == 1


def test_dataset_selections_equal_those_of_json(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    shapes = [(4, 9), (2, 3), (3, 11), (4, 11)]
    records = [build_record(index, resid=rng.random(shape, np.float32)) for index, shape in enumerate(shapes)]
    records.append(replace(records[0], model="other"))
    json_run, binary_run = write_both_formats(tmp_path, monkeypatch, records, 10)
    expected = json_run.to_xarray("mine:acts")["resid"]
    points = {axis: xr.DataArray([3, 0, 1], dims="point") for axis in ("item", "unit")}
    selections = [{}, points, {"model": 0, "item": 2, "layer": -2, "unit": 5}]
    for _ in range(100):
        selection = {}
        for axis, size in expected.sizes.items():
            keys = [
                slice(None),
                slice(None, None, -2),
                slice(0, 0),
                int(rng.integers(size)),
                rng.integers(size, size=3),
            ]
            selection[axis] = keys[rng.integers(len(keys))]
        selections.append(selection)
    dataset = binary_run.to_xarray("mine:acts")
    for selection in selections:
        actual = dataset["resid"].copy().isel(selection)
        assert actual.dtype == np.float32
        xr.testing.assert_identical(actual, expected.isel(selection))


@pytest.mark.parametrize(
    ("first", "second", "dtype"),
    [
        (np.full(3000, 2**60 + 1), np.arange(3000), np.int64),
        (np.arange(3000), np.arange(2999), np.float64),
        (np.ones(3000, np.float16), [0.5], np.float16),
        (np.ones(3000, np.float16), [0.1, 1e9], np.float64),
    ],
)
def test_dataset_widens_the_dtype_only_to_keep_values(tmp_path, first, second, dtype):
    run = write_run(tmp_path, [build_record(0, values=first), build_record(1, values=second)])
    stacked = run.to_xarray("mine:acts")["values"].values[0]
    assert stacked.dtype == dtype and np.isnan(stacked[1, len(second) :]).all()
    assert (stacked[0].tolist(), stacked[1, : len(second)].tolist()) == (first.tolist(), list(second))


def test_reports_and_figures_read_only_the_arrays_that_they_draw(tmp_path, cli, read_shapes):
    run_directory = tmp_path / "run"
    run = write_run(run_directory, [build_record(0, wide=np.ones((3, 9000)), deep=np.ones((2, 3, 900)))])
    run.to_pandas()
    cli("report", run_directory, "--json")
    cli("report", run_directory, "--items", "--format", "csv")
    assert read_shapes == []
    (chart,), _ = build_charts(read_sources([run_directory]), ["custom"])
    assert chart.source.endswith("cells: wide") and read_shapes == [(2, 3, 900)]


def test_figures_equal_those_of_json(tmp_path, monkeypatch):
    deep = np.arange(24.0).reshape(2, 3, 4)
    deep[0, 0, :2] = np.nan, np.inf
    records = [*generate_probe_records(), build_record(0, deep=deep), build_record(1, deep=deep[:1, :, 1:])]
    runs = write_both_formats(tmp_path, monkeypatch, records, 1)
    expected, actual = ([chart.panels for chart in build_charts(read_sources([run.directory]))[0]] for run in runs)
    assert len(expected) > 5 and actual == expected


def test_json_export_of_merged_shards_has_the_values(tmp_path, cli):
    for index in range(2):
        write_array_run(tmp_path / str(index), (index, 2))
    items = json.loads(cli("report", tmp_path / "0", tmp_path / "1", "--items", "--json"))["items"]
    expected = [{"resid": build_activations(index).tolist(), "norm": [index, 2.5]} for index in range(ITEM_COUNT)]
    assert [item["arrays"] for item in items] == expected


def test_shipped_copy_is_whole_reproducible_and_holds_no_path(tmp_path):
    run_directory = tmp_path / "secret"
    write_array_run(run_directory)
    (run_directory / "arrays" / f"{'0' * 32}.safetensors").write_text("a secret orphan")
    byte_count = ship(run_directory, tmp_path / "copy")
    files = read_tree(tmp_path / "copy")
    assert byte_count == sum(map(len, files.values())) == ship(run_directory, tmp_path / "copy")
    assert files == read_tree(tmp_path / "copy")
    shutil.rmtree(run_directory)
    copy = read_run(tmp_path / "copy")
    assert copy.manifest.format_version == 3 and len(files) == 2 + ITEM_COUNT - 1
    assert b"secret" not in b"".join(files.values()) + repr(list(copy.records())).encode()
    for record in copy.records():
        np.testing.assert_array_equal(record.arrays["resid"], build_activations(record.metrics["size"]), strict=True)


def test_ship_does_not_replace_other_arrays(tmp_path):
    for index in range(2):
        write_run(tmp_path / str(index), [build_record(0, resid=build_activations(index))])
    ship(tmp_path / "0", tmp_path / "copy")
    with pytest.raises(InputError, match="holds another run"):
        ship(tmp_path / "1", tmp_path / "copy")


def test_ship_reduces_alignment_arrays_in_files_too(tmp_path, monkeypatch):
    records = [record for record in generate_probe_records() if record["method"].startswith("alignment")]
    for run in write_both_formats(tmp_path, monkeypatch, records, 1):
        ship(run.directory, run.directory.parent / "copy")
    assert list(read_run(tmp_path / "binary/copy").records()) == list(read_run(tmp_path / "json/copy").records())


def capture_logits(document, item):
    return {"logits": document.logits(item.question)[0, -4:].T, "mask": torch.ones(3, dtype=torch.bool)}


def test_probe_run_stores_tensors_and_measures_a_lost_file_again(tmp_path, capsys):
    job = Job(Task("builtin:needle", limit=2, length=120), build_measures(probes=[capture_logits]))

    def run_probe():
        run_jobs(tmp_path, {"command": "probe"}, [tiny_models.get_backbone()], [job])
        return list(read_run(tmp_path).records())

    first, second = run_probe()
    logits = first.arrays["logits"]
    assert (logits.dtype, logits.shape[1], repr(first.arrays["mask"])) == (np.float32, 4, "[1, 1, 1]")
    shutil.rmtree(tmp_path / "arrays")
    assert run_probe() == [first, second]
    assert "2 stored record(s) have lost their array file" in capsys.readouterr().err
    np.testing.assert_array_equal(first.arrays["logits"], logits)
