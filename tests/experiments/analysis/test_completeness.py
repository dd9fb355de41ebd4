import json
import shutil
from pathlib import Path

import pytest

from experiments.report.bundled_results import RESULTS_DIRECTORY
from experiments.store import RunWriter
from experiments.summary import summarise
from tests.experiments.fixtures.fake_worker import METHODS, build_record_dict

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "format_1"


def write_partial_run(run_directory, items, shard=(0, 1), planned=8, **changes):
    with RunWriter(run_directory, {}, shard) as run:
        run.plan("no-model", "invented", [f"i{index}" for index in range(planned)], list(METHODS))
        run.write(build_record_dict(index, method) | changes for index in items for method in METHODS)
    return run_directory


@pytest.mark.parametrize("format", ["table", "json", "csv", "markdown", "latex"])
@pytest.mark.parametrize("options", [[], ["--items"]])
def test_report_flags_unfinished_run_in_every_format(cli, tmp_path, format, options):
    assert "3 of 8 items" in cli("report", write_partial_run(tmp_path, range(3)), "--format", format, *options)
    assert " of 8" not in cli("report", write_partial_run(tmp_path, range(3, 8)), "--format", format, *options)


def test_page_and_figures_flag_unfinished_run(cli, tmp_path):
    run = write_partial_run(tmp_path / "run", range(3))
    assert "Unfinished: 3 of 8 items" in cli("report", run, "--format", "html")
    cli("figures", run, "--format", "svg", "--out", tmp_path / "out")
    files = list((tmp_path / "out").iterdir())
    files = [path for path in files if path.suffix in (".txt", ".csv")]
    assert len(files) == 4 and all("unfinished: 3 of 8 items" in path.read_text() for path in files)


def test_json_complete_flag_tracks_planned_records(cli, tmp_path):
    def read_complete_flag():
        return json.loads(cli("report", tmp_path, "--json"))["complete"]

    write_partial_run(tmp_path, range(0, 8, 2), (0, 2))
    write_partial_run(tmp_path, [], (1, 2))
    assert read_complete_flag() is False
    write_partial_run(tmp_path, range(1, 8, 2), (1, 2), error="out of memory")
    assert read_complete_flag() is True
    with RunWriter(tmp_path, {}) as run:
        run.plan("no-model", "invented", ["i0"], ["added"])
    assert read_complete_flag() is False and summarise(tmp_path).unfinished == "7 of 8 items"


def test_progress_counts_unstarted_model(tmp_path):
    with RunWriter(write_partial_run(tmp_path, range(8)), {}) as run:
        run.plan("second", "invented", ["i0", "i1"], ["vanilla"])
    summary = summarise(tmp_path)
    assert summary.unfinished == "8 of 10 items" and "second, invented has 0 of 2 items" in summary.notes[0]


def test_shards_in_separate_directories_complete_run(tmp_path):
    shard_directories = [write_partial_run(tmp_path / str(index), range(index, 8, 2), (index, 2)) for index in range(2)]
    assert (summarise(shard_directories[0]).complete, summarise(*shard_directories).complete) == (False, True)


def test_report_error_gives_progress_of_empty_run(cli, tmp_path):
    with pytest.raises(SystemExit, match="0 of 8 items"):
        cli("report", write_partial_run(tmp_path, []))


@pytest.mark.parametrize(
    "run_directory",
    [*(FORMAT_1_DIRECTORY / name for name in ("eval", "probe", "heads", "study")), RESULTS_DIRECTORY / "causal"],
)
def test_finished_format_1_run_is_complete(run_directory):
    assert summarise(run_directory).complete is True


@pytest.mark.parametrize(
    ("line_count", "expected_progress"), [(20, "1 of 3 items"), (22, "2 of 3 items"), (2, "0 of 3 items")]
)
def test_truncated_format_1_run_is_unfinished(tmp_path, line_count, expected_progress):
    path = shutil.copytree(FORMAT_1_DIRECTORY / "eval", tmp_path / "run") / "records-0-of-1.jsonl"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:line_count]))
    assert summarise(path.parent).unfinished == expected_progress


def test_format_1_run_with_empty_shard_is_unfinished(tmp_path):
    (shutil.copytree(FORMAT_1_DIRECTORY / "half", tmp_path / "run") / "records-1-of-2.jsonl").touch()
    assert summarise(tmp_path / "run").unfinished == "2 of 3 items"


def test_run_without_plan_has_undetermined_completeness():
    summary = summarise(FORMAT_1_DIRECTORY.with_name("run_v1"))
    assert summary.complete is None and "may be unfinished" in summary.notes[0]
