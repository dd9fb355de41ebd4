import gzip
import json
import signal
import subprocess
import sys
from operator import itemgetter
from pathlib import Path

import numpy as np
import pytest

from experiments.record import KEY_FIELDS, Record, parse_record
from experiments.storage.expected_records import TaskProgress, compute_progress
from experiments.storage.pins import PinKey, PinKind
from experiments.storage.record_files import list_record_files
from experiments.storage.shards import has_missing_shards, is_in_shard, parse_shard
from experiments.store import RunWriter, read_run
from recontext.errors import InputError
from tests.experiments.fixtures.fake_worker import SETTINGS, build_record, build_record_dict, write_fake_run

ROOT = Path(__file__).parents[3]
RECORDS = "records-0-of-1.jsonl"
record_key = itemgetter(*KEY_FIELDS)
EXPECTED = sorted(
    (build_record(i, method) for i in range(12) for method in ("vanilla", "recontext", "random", "gold")),
    key=record_key,
)


def read_sorted_records(run_directory):
    return sorted(read_run(run_directory).records(), key=record_key)


def start_worker(*arguments):
    return subprocess.Popen(
        [sys.executable, "-m", "tests.experiments.fixtures.fake_worker", *map(str, arguments)],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background shell ignores it.
    )


def test_manifest_stores_the_provenance(tmp_path):
    write_fake_run(tmp_path)
    manifest = read_run(tmp_path).manifest
    assert (manifest.format_version, manifest.settings) == (2, SETTINGS)
    assert manifest.versions["numpy"] == np.__version__
    assert manifest.pinned.to_json() == {"data_hash/invented": "0" * 16}
    assert read_sorted_records(tmp_path) == EXPECTED


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_stopped_run_resumes_at_the_first_missing_item(tmp_path, signal_number):
    with start_worker(tmp_path, "--hang-at", 5) as worker:
        assert worker.stdout.readline() == "hanging\n"
        with pytest.raises(InputError, match="Another process is writing shard 0/1"):
            write_fake_run(tmp_path)
        worker.send_signal(signal_number)
    measured_indices = []
    write_fake_run(tmp_path, before_item=measured_indices.append)
    assert measured_indices == list(range(5, 12))
    assert read_sorted_records(tmp_path) == EXPECTED


def test_full_disk_is_reported_and_leaves_only_complete_records(tmp_path):
    _, errors = start_worker(tmp_path, "--disk-bytes", 4000).communicate()
    assert "InputError: Cannot write to" in errors
    written = [json.loads(line) for line in (tmp_path / RECORDS).read_text().splitlines()]
    assert 0 < len(written) < len(EXPECTED)
    write_fake_run(tmp_path)
    assert read_sorted_records(tmp_path) == EXPECTED


@pytest.mark.parametrize(
    ("cut_bytes", "trailing_bytes"), [(1, b""), (30, b""), (30, b"\n"), (400, b""), (30, b"\0" * 99)]
)
def test_writer_repairs_partial_last_line(tmp_path, cut_bytes, trailing_bytes):
    write_fake_run(tmp_path, item_count=6)
    path = tmp_path / RECORDS
    path.write_bytes(path.read_bytes()[:-cut_bytes] + trailing_bytes)
    assert 22 <= len(read_sorted_records(tmp_path)) <= 24
    write_fake_run(tmp_path)
    assert sorted(map(json.loads, path.read_text().splitlines()), key=record_key) == list(map(dict, EXPECTED))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"model": "no-', "not valid JSON"),
        ('{"question": "Who?"}', "model is missing"),
        (json.dumps({**EXPECTED[0], "metrics": {"f1": "high"}}), "f1 is not a number"),
        pytest.param(json.dumps({**EXPECTED[0], "metrics": {"f1": 10**400}}), "f1 is not a number", id="huge"),
    ],
)
def test_corrupt_line_is_reported_with_file_and_number(tmp_path, line, cause):
    write_fake_run(tmp_path)
    lines = (tmp_path / RECORDS).read_text().splitlines()
    lines[2] = line
    (tmp_path / RECORDS).write_text("\n".join(lines))
    for open_run in (read_sorted_records, write_fake_run):
        with pytest.raises(InputError, match=f"{RECORDS}, line 3.*{cause}"):
            open_run(tmp_path)


def test_writer_rejects_changed_settings_by_name(tmp_path):
    settings = {"limit": 5, "data": Path("a.csv"), "recipe": {"rounds": 2, "heads": ((1, 2),)}}
    for _ in range(2):
        with RunWriter(tmp_path, settings):
            pass
    changed = {**settings, "seed": 1, "recipe": {"rounds": 3, "heads": [[1, 2]]}}
    message = r"run: recipe.rounds was 2, and is now 3; seed was not set, and is now 1\."
    with pytest.raises(InputError, match=message), RunWriter(tmp_path, changed):
        pass


def test_string_pin_is_shared_by_shards_and_never_changes(tmp_path):
    with RunWriter(tmp_path, {}, (0, 2)) as first, RunWriter(tmp_path, {}, (1, 2)) as second:
        first.pin("revision", "abc")
        second.pin("dtype", "float32")
        second.pin("revision", "abc")
        with pytest.raises(InputError, match='revision was "abc", and is now "def"'):
            second.pin("revision", "def")
    assert read_run(tmp_path).manifest.pinned.to_json() == {"revision": "abc", "dtype": "float32"}


def test_resuming_with_other_software_is_recorded(tmp_path, monkeypatch):
    for items, commit in ((1, "old"), (2, "new"), (3, "new"), (4, "old"), (4, "wrote nothing")):
        monkeypatch.setattr("experiments.storage.manifest._read_git_commit", lambda commit=commit: commit)
        write_fake_run(tmp_path, item_count=items)
    manifest = read_run(tmp_path).manifest
    assert (manifest.commit, [software.commit for software in manifest.resumed_with]) == ("old", ["new"])


@pytest.mark.parametrize("other", [(0, 1), (0, 2), (1, 2), (1, 3), (2, 4), (3, 4), (5, 6)])
def test_concurrent_shards_are_allowed_only_if_disjoint(tmp_path, other):
    with RunWriter(tmp_path, SETTINGS, (0, 2)):
        if any(is_in_shard(index, (0, 2)) and is_in_shard(index, other) for index in range(12)):
            with pytest.raises(InputError, match="writing shard 0/2"):
                write_fake_run(tmp_path, other)
        else:
            write_fake_run(tmp_path, other)
            assert len(read_sorted_records(tmp_path)) == 48 // other[1]


def test_run_resumes_with_another_shard_count(tmp_path):
    write_fake_run(tmp_path, (1, 3))
    assert has_missing_shards(list_record_files(tmp_path))
    measured_indices = []
    for i in range(2):
        write_fake_run(tmp_path, (i, 2), before_item=measured_indices.append)
    assert len(measured_indices) == 8
    assert read_sorted_records(tmp_path) == EXPECTED
    assert not has_missing_shards(list_record_files(tmp_path))


@pytest.mark.parametrize("shard", [(0, 1), (0, 2)])
def test_failed_record_is_retried_and_replaced(tmp_path, shard):
    with RunWriter(tmp_path, SETTINGS, shard) as run:
        run.write([{**build_record_dict(0, "gold"), "error": "out of memory"}])
        assert not run.done
    assert [(record["error"], record["metrics"]) for record in read_sorted_records(tmp_path)] == [("out of memory", {})]
    write_fake_run(tmp_path)
    assert read_sorted_records(tmp_path) == EXPECTED


def test_numpy_values_and_odd_text_are_stored_as_strict_json(tmp_path):
    numpy_fields = {"metrics": {"f1": np.float32(0.5), "recall": np.nan}, "arrays": {"a": np.array([[1, np.nan]])}}
    with RunWriter(tmp_path, {}) as run:
        run.write(
            [
                {**EXPECTED[0], **numpy_fields, "output": "a\nb\u2028\ud800"},
                {**EXPECTED[1], "metrics": {"logprob": -np.inf}},
            ]
        )
    first, second = read_sorted_records(tmp_path)
    assert (first["metrics"], first["arrays"]) == ({"f1": 0.5, "recall": None}, {"a": [[1, None]]})
    assert first["output"] == "a\nb\u2028\ud800"
    assert second["error"] == "logprob is infinite"


@pytest.mark.parametrize("name", ["run.json", "records-0-of-1.jsonl"])
def test_writer_rejects_a_directory_with_conflicting_files(tmp_path, name):
    (tmp_path / name).write_text('{"mine": true}')
    with pytest.raises(InputError, match=name):
        write_fake_run(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_writer_preserves_unrelated_files(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    write_fake_run(tmp_path)
    assert (tmp_path / "report.html").read_text() == "mine"


def test_compressed_records_are_read_and_truncation_is_reported(tmp_path):
    write_fake_run(tmp_path)
    compressed = gzip.compress((tmp_path / RECORDS).read_bytes())
    (tmp_path / RECORDS).unlink()
    (tmp_path / "all.jsonl.gz").write_bytes(compressed)
    assert read_sorted_records(tmp_path) == EXPECTED
    (tmp_path / "all.jsonl.gz").write_bytes(compressed[:-40])
    with pytest.raises(InputError, match=r"all\.jsonl\.gz cannot be read"):
        read_sorted_records(tmp_path)


def test_newer_format_is_rejected(tmp_path):
    (tmp_path / "run.json").write_text('{"format_version": 4}')
    for open_run in (read_run, write_fake_run):
        with pytest.raises(InputError, match="has format 4"):
            open_run(tmp_path)


@pytest.mark.parametrize("damage", [{"pinned": []}, {"planned": 3}, {"planned": [{"model": "m"}]}])
def test_damaged_manifest_is_reported(tmp_path, damage):
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 2, "settings": {}} | damage))
    with pytest.raises(InputError, match=r"run\.json is damaged"):
        read_run(tmp_path)


def test_read_run_lists_nested_runs(tmp_path):
    write_fake_run(tmp_path / "comparison")
    with pytest.raises(InputError, match=r"no run\.json.*comparison"):
        read_run(tmp_path)


@pytest.mark.parametrize("text", ["", "2", "2/2", "0/0", "-1/2", "a/b", "1/2/3"])
def test_parse_shard_rejects_invalid_text(text):
    with pytest.raises(InputError, match="from 0 to n-1"):
        parse_shard(text)


def test_format_1_run_opens():
    run = read_run(Path(__file__).parents[1] / "fixtures" / "run_v1")
    records = {(record["item"], record["method"]): record for record in run.records()}
    assert (run.manifest.settings["command"], len(records)) == ("eval", 34)
    assert records["i8", "vanilla"]["error"] == "An invented failure"
    assert records["i8", "recontext"]["evidence"] == [[[0, 12], [40, 61]], [[13, 39]]]
    assert records["i8", "recontext"]["arrays"] == {"cosine": [[0.1, 0.2], [0.3, 0.4]]}


def test_record_is_stored_without_parsing_its_label(tmp_path):
    arrays = {"arrays": {"norm": np.eye(2)}, "axes": {"norm": ("layer", "head")}}
    probe = Record("m", "t", "i", "recontext R=3", "probe", "mine:norms", {"p": 2}, "left", "d1", "story", **arrays)
    with RunWriter(tmp_path, {}) as run:
        run.write([probe, Record("m", "t", "i", "alignment gold", error="no memory")])
    method, probe = read_sorted_records(tmp_path)
    assert (probe.role, probe.name, probe.options, probe.arm) == ("probe", "mine:norms", {"p": 2}, "left")
    assert (probe["document"], probe["cluster"], probe.axes) == ("d1", "story", {"norm": ["layer", "head"]})
    assert (method.role, method.name, method.cluster, method.get("evidence", [])) == (
        "method",
        "alignment gold",
        "i",
        [],
    )
    assert "error" in method and "error" not in probe


def test_user_defined_fields_are_preserved(tmp_path):
    with RunWriter(tmp_path, {}) as run:
        run.write([build_record_dict(0, "gold") | {"judge": {"votes": 2}}])
    assert read_sorted_records(tmp_path)[0]["judge"] == {"votes": 2}


@pytest.mark.parametrize(
    "invalid_field", [{"role": "judge"}, {"arm": 3}, {"options": [1]}, {"axes": {"a": "layer"}}, {"item": 3}]
)
def test_parse_record_names_the_invalid_field(invalid_field):
    with pytest.raises(ValueError, match=next(iter(invalid_field))):
        parse_record(build_record_dict(0, "gold") | invalid_field)


@pytest.mark.parametrize("text", ['{"question": "Who?"}\n{"question": "Why?"}\n', "not JSON\nat all\n", "[1]\n", ""])
def test_user_file_is_not_read_as_records(tmp_path, text):
    (tmp_path / "questions.jsonl").write_text(text)
    write_fake_run(tmp_path, item_count=6)
    write_fake_run(tmp_path)
    assert read_sorted_records(tmp_path) == EXPECTED
    assert (tmp_path / "questions.jsonl").read_text() == text


def test_user_file_error_does_not_advise_deleting_lines(tmp_path):
    write_fake_run(tmp_path)
    (tmp_path / "mine.jsonl").write_text(json.dumps(dict(EXPECTED[0])) + '\n{"question": "Who?"}\n')
    with pytest.raises(InputError, match=r"mine\.jsonl.*move it out") as error_info:
        read_sorted_records(tmp_path)
    assert "Delete" not in str(error_info.value)


def test_writer_extends_only_the_extensible_keys(tmp_path):
    write_fake_run(tmp_path)
    extended = SETTINGS | {"limit": 13}
    with (
        pytest.raises(InputError, match="run: seed was"),
        RunWriter(tmp_path, extended | {"seed": 1}, extensible_keys=["limit"]),
    ):
        pass
    with RunWriter(tmp_path, extended, extensible_keys=["limit"]) as run:
        assert (len(run.done), read_run(tmp_path).manifest.settings) == (len(EXPECTED), SETTINGS)
        run.update_settings(extended)
        run.write([build_record_dict(12, "gold")])
    assert (read_run(tmp_path).manifest.settings, len(read_sorted_records(tmp_path))) == (extended, len(EXPECTED) + 1)


def test_pin_key_may_change_until_a_result_depends_on_it(tmp_path):
    key = PinKey.build(PinKind.OPTIONS, task="t", label="mine")
    with RunWriter(tmp_path, {}, (0, 2)) as run:
        run.pin(key, 1)
        run.write([Record("m", "t", "i", "mine", error="a bug"), Record("m", "t", "i", "vanilla")])
        with RunWriter(tmp_path, {}, (1, 2)), pytest.raises(InputError, match="mine was 1"):
            run.pin(key, 2)
        run.pin(key, 2)
        run.write([Record("m", "t", "i", "mine")])
        with pytest.raises(InputError, match="mine was 2"):
            run.pin(key, 3)
        run.pin(key, 4, replace=True)
        assert run.read_pins().to_json() == {"options t / mine": 4}


def test_plan_accumulates_without_duplicates(tmp_path):
    with RunWriter(tmp_path, {}) as run:
        run.plan("m", "t", ["a"], ["vanilla"])
        for _ in range(2):
            run.plan("m", "t", ["a", "b"], ["vanilla"])
            run.plan("m", "t", ["b", "c"], ["gold"])
        run.plan("tpyo", "t", ["a"], ["vanilla"])
        run.write([Record("m", "t", item, "vanilla") for item in "ab"])
        assert len(read_run(tmp_path).manifest.planned) == 3
        run.write([Record("m", "t", "b", "gold")])
        run.prune_plan()
        planned = read_run(tmp_path).manifest.planned
        assert (len(planned), compute_progress(planned, run.done)) == (2, [TaskProgress("m", "t", 2, 3)])


def test_record_with_numpy_values_is_converted_when_written(tmp_path):
    metrics = {"f1": np.float32(0.5), "recall": np.nan, "count": 3}
    with RunWriter(tmp_path, {}) as run:
        run.write([Record("m", "t", "\ud800", "mine", tags={1: "one"}, metrics=metrics)])
    (line,) = (tmp_path / RECORDS).read_text().splitlines()
    assert '"tags":{"1":"one"},"metrics":{"f1":0.5,"recall":null,"count":3}' in line
    assert read_sorted_records(tmp_path)[0].item == "\ud800"


def test_record_constructor_validates_its_fields():
    with pytest.raises(ValueError, match="'method' or 'probe'"):
        Record("m", "t", "i", "mine", role="judge")


def test_writer_preserves_unknown_keys_of_the_manifest(tmp_path):
    part = {"model": "m", "task": "t", "items": ["\ud800"], "labels": ["mine"], "priority": 1}
    stored = {"format_version": 2, "settings": {}, "planned": [part], "comment": {"\ud800": 1}}
    (tmp_path / "run.json").write_text(json.dumps(stored))
    with RunWriter(tmp_path, {}) as run:
        run.pin("data \ud800", 1)
    assert json.loads((tmp_path / "run.json").read_text()) == stored | {"pinned": {"data \ud800": 1}}
