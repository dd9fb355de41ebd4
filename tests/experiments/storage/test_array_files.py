"""Large arrays in array files: their values, their durability, and what is refused."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from experiments.numeric_arrays import MIN_BINARY_ELEMENTS
from experiments.store import RunWriter, read_run
from experiments.summary import summarise
from recontext.errors import InputError
from tests.experiments.fixtures.array_worker import ITEM_COUNT, build_activations, build_record, write_array_run

RECORDS = "records-0-of-1.jsonl"
FIXTURES = Path(__file__).parents[1] / "fixtures"


def write_records(run_directory, *records):
    with RunWriter(run_directory, {}) as run:
        run.write(records)
    return list(read_run(run_directory).records())


def start_worker(run_directory, *flags):
    command = [sys.executable, "-m", "tests.experiments.fixtures.array_worker", run_directory, *map(str, flags)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def verify_arrays(run_directory):
    """Assert that each record has its expected values, and return the number of records."""
    records = list(read_run(run_directory).records())
    for record in records:
        np.testing.assert_array_equal(record.arrays["resid"], build_activations(record.metrics["size"]), strict=True)
    return len(records)


def get_array_path(run_directory, line_index):
    line = (run_directory / RECORDS).read_text().splitlines()[line_index]
    return run_directory / "arrays" / json.loads(line)["arrays"]["resid"]["$file"]


VALUES = torch.linspace(-3, 3, 4096).reshape(32, 128)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (VALUES.clone().requires_grad_(), VALUES.numpy()),
        (VALUES.T, VALUES.numpy().T),
        (VALUES[:, ::2], VALUES.numpy()[:, ::2]),
        (VALUES[0].expand(32, -1), np.tile(VALUES.numpy()[0], (32, 1))),
        (VALUES.half(), VALUES.half().numpy()),
        (VALUES.bfloat16(), VALUES.bfloat16().float().numpy()),
        (VALUES.int(), VALUES.int().numpy()),
        (VALUES > 0, VALUES.numpy() > 0),
        (list(VALUES), VALUES.numpy()),
        (VALUES.tolist(), VALUES.double().numpy()),
        (VALUES.numpy().astype(">f4"), VALUES.numpy()),
        (VALUES.log(), VALUES.log().numpy()),
    ],
    ids="grad transposed strided expanded float16 bfloat16 int bool tensors lists big-endian nan".split(),  # noqa: SIM905
)
def test_large_array_keeps_its_values_and_dtype(tmp_path, values, expected):
    (record,) = write_records(tmp_path, build_record(0, resid=values))
    np.testing.assert_array_equal(record.arrays["resid"], expected, strict=True)
    assert get_array_path(tmp_path, 0).stat().st_size < expected.nbytes + 200
    assert (tmp_path / RECORDS).stat().st_size < 500


def test_small_and_irregular_arrays_stay_in_json_and_in_format_2(tmp_path):
    count = MIN_BINARY_ELEMENTS
    arrays = {
        "small": [0.5] * (count - 1),
        "gaps": [None, 1] * count,
        "ragged": [[1] * count, [2]],
        "text": ["a"] * count,
    }
    masked = np.ma.masked_equal([0, 1] * count, 0)
    (record,) = write_records(tmp_path, build_record(0, masked=masked, **arrays))
    assert record.arrays == {"masked": arrays["gaps"], **arrays}
    assert read_run(tmp_path).manifest.format_version == 2 and not (tmp_path / "arrays").exists()


def test_array_names_do_not_reach_the_file_system(tmp_path):
    names = ["../a", "__metadata__", "\ud800", "same", ""]
    arrays = {name: np.full(MIN_BINARY_ELEMENTS, index % 3) for index, name in enumerate(names)}
    (record,) = write_records(tmp_path, build_record(0, **arrays))
    assert [(name, array[0]) for name, array in record.arrays.items()] == list(zip(names, [0, 1, 2, 0, 1], strict=True))


@pytest.mark.parametrize("fixture", ["format_1/probe", "format_2/run"])
def test_earlier_format_becomes_format_3_with_its_first_array_file(tmp_path, fixture):
    run_directory = shutil.copytree(FIXTURES / fixture, tmp_path / "run")
    before = read_run(run_directory)
    old_records = list(before.records())
    with RunWriter(run_directory, before.manifest.settings) as run:
        run.write([build_record(0)])
    after = read_run(run_directory)
    *kept_records, new_record = after.records()
    assert (after.manifest.format_version, kept_records) == (3, old_records)
    np.testing.assert_array_equal(new_record.arrays["resid"], build_activations(0))


def test_copied_run_and_copied_records_have_their_own_files(tmp_path, monkeypatch):
    write_array_run(tmp_path / "run")
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    monkeypatch.chdir(tmp_path)
    records = list(read_run("run").records())
    monkeypatch.chdir(tmp_path / "copy")
    assert write_records(tmp_path / "rewritten", *records) == records
    shutil.rmtree(tmp_path / "run")
    assert verify_arrays(tmp_path / "copy") == verify_arrays(tmp_path / "rewritten") == ITEM_COUNT


def test_kill_during_a_write_loses_only_that_record(tmp_path):
    record_counts, has_partial_file, has_orphan = set(), False, False
    for sync_index in (6, 8, 9):  # The syncs of the manifest, the first record and the second array file.
        run_directory = tmp_path / str(sync_index)
        with start_worker(run_directory, "--hang-at-sync", sync_index) as worker:
            line = worker.stdout.readline()
            worker.kill()
        assert (line, worker.returncode) == ("hanging\n", -9)
        record_count = verify_arrays(run_directory)
        assert record_count == 0 or read_run(run_directory).manifest.format_version == 3
        record_counts.add(record_count)
        has_partial_file |= any(run_directory.glob("arrays/*.tmp"))
        has_orphan |= len(list(run_directory.glob("arrays/*.safetensors"))) > record_count
        assert write_array_run(run_directory) == list(range(record_count, ITEM_COUNT))
        assert verify_arrays(run_directory) == ITEM_COUNT
    assert {0, 1} <= record_counts and has_partial_file and has_orphan


def test_full_disk_is_reported_and_leaves_no_record_or_partial_file(tmp_path):
    _, errors = start_worker(tmp_path, "--disk-bytes", 8000).communicate()
    assert "InputError: Cannot write to" in errors and "File too large" in errors
    assert verify_arrays(tmp_path) == 0 and not any((tmp_path / "arrays").iterdir())
    write_array_run(tmp_path)
    assert verify_arrays(tmp_path) == ITEM_COUNT


def test_concurrent_shards_share_the_array_directory(tmp_path):
    workers = [start_worker(tmp_path, "--shard", f"{index}/3") for index in range(3)]
    assert [worker.communicate()[1] for worker in workers] == [""] * 3
    assert verify_arrays(tmp_path) == ITEM_COUNT
    assert len(list((tmp_path / "arrays").iterdir())) == ITEM_COUNT - 1


@pytest.mark.parametrize(
    ("damage", "message"),
    [(Path.unlink, "is missing"), (lambda path: path.write_bytes(path.read_bytes()[:100]), "has 100 bytes, expected")],
)
def test_lost_file_is_reported_and_measured_again(tmp_path, damage, message):
    write_array_run(tmp_path)
    damage(get_array_path(tmp_path, 2))
    with pytest.raises(InputError, match=f"{message}.*resume"):
        verify_arrays(tmp_path)
    assert summarise(tmp_path).rows[0].n == ITEM_COUNT
    assert write_array_run(tmp_path) == [2]
    assert verify_arrays(tmp_path) == ITEM_COUNT


@pytest.mark.parametrize(("offset", "message"), [(0, "cannot be read"), (12, "cannot be read"), (-1, "is damaged")])
def test_changed_byte_is_reported(tmp_path, offset, message):
    write_array_run(tmp_path)
    path = get_array_path(tmp_path, 2)
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match=f"{path.name} {message}.*delete it and resume"):
        verify_arrays(tmp_path)


@pytest.mark.parametrize(("first_shard", "second_shard"), [((0, 2), (0, 1)), ((0, 1), (0, 2))])
def test_new_measurement_replaces_a_lost_one_of_another_shard(tmp_path, first_shard, second_shard):
    write_array_run(tmp_path, first_shard, lambda index: build_record(index, resid=build_activations(index) + 1))
    shutil.rmtree(tmp_path / "arrays")
    write_array_run(tmp_path, second_shard)
    (record,) = [record for record in read_run(tmp_path).records() if record.item == "i2"]
    np.testing.assert_array_equal(record.arrays["resid"], build_activations(2))


@pytest.mark.parametrize("filename", ["../{}", "/tmp/{}", "..\\{}", "{}\n", "run.json", ""])
def test_reference_with_a_path_is_a_corrupt_line(tmp_path, filename):
    write_records(tmp_path, build_record(0))
    stored = json.loads((tmp_path / RECORDS).read_text())
    stored["arrays"]["resid"]["$file"] = filename.format(stored["arrays"]["resid"]["$file"])
    (tmp_path / RECORDS).write_text(json.dumps(stored) + "\n")
    with pytest.raises(InputError, match=r"line 1, is corrupt: in the array resid, \$file must be"):
        list(read_run(tmp_path).records())


def test_writer_rejects_a_reference(tmp_path):
    write_records(tmp_path / "run", build_record(0))
    with pytest.raises(ValueError, match="the array resid is a reference"):
        write_records(tmp_path / "other", json.loads((tmp_path / "run" / RECORDS).read_text()))


def test_symbolic_link_to_a_file_is_neither_read_nor_written(tmp_path):
    write_array_run(tmp_path / "run")
    path, outside = get_array_path(tmp_path / "run", 0), tmp_path / "outside"
    outside.write_text("unrelated")
    path.unlink()
    path.symlink_to(outside)
    with pytest.raises(InputError, match="symbolic link"):
        verify_arrays(tmp_path / "run")
    write_array_run(tmp_path / "run")
    assert (verify_arrays(tmp_path / "run"), outside.read_text()) == (ITEM_COUNT, "unrelated")


def test_symbolic_link_to_a_directory_is_neither_read_nor_written(tmp_path):
    write_array_run(tmp_path / "run")
    (tmp_path / "run/arrays").rename(tmp_path / "outside")
    (tmp_path / "run/arrays").symlink_to(tmp_path / "outside")
    for operation in (verify_arrays, write_array_run):
        with pytest.raises(InputError, match="symbolic link"):
            operation(tmp_path / "run")
