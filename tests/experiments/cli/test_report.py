import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest
from cyclopts import App

from experiments.cli.report import report
from experiments.store import RunWriter
from recontext.errors import InputError
from recontext.method.head_set import BUNDLED_HEAD_SET_DIRECTORY
from tests.experiments.fixtures.fake_worker import build_record_dict, write_fake_run

STORED_RUN = Path(__file__).parents[1] / "fixtures" / "run_v1"
FORMAT_1_RUNS = STORED_RUN.with_name("format_1")


@pytest.fixture
def run_report(capsys):
    def run_command(*arguments):
        App(default_command=report, result_action="return_value")(list(map(str, arguments)), exit_on_error=False)
        return capsys.readouterr().out

    return run_command


def test_report_of_stored_run_has_expected_summary(run_report):
    summary = json.loads(run_report(STORED_RUN, "--json"))
    (row,) = (row for row in summary["rows"] if (row["method"], row["metric"]) == ("recontext", "answer_logprob"))
    assert (row["n"], row["n_paired"]) == (9, 8)
    values = [row[name] for name in ("mean", "delta", "low", "high")]
    assert values == pytest.approx([-1.445, 0.440, None, None], abs=1e-3)
    assert summary["failures"][0]["failed"] == 1


def test_report_table_applies_baseline_and_metrics(run_report):
    assert "vs vanilla" in run_report(STORED_RUN)
    table = run_report(STORED_RUN, "--baseline", "random", "--metrics", "replay_tokens")
    assert "vs random" in table and "replay_tokens" in table and "exact_match" not in table


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.csv", '"model"'), ("a.MD", "<!-- generator: recontext report -->\n\n###"), ("a.tex", "%"), ("a.json", "{")],
)
@pytest.mark.parametrize("options", [[], ["--items"]])
def test_report_infers_format_from_extension(run_report, tmp_path, name, start, options):
    assert run_report(STORED_RUN, "--out", tmp_path / "new" / name, *options) == ""
    assert (tmp_path / "new" / name).read_text().startswith(start)


def test_report_items_lists_every_record(run_report):
    assert len(run_report(STORED_RUN, "--items", "--format", "csv").splitlines()) == 1 + 34


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name a run directory"),
        ([STORED_RUN / "absent"], "no such directory"),
        ([STORED_RUN, "--metrics", "f2"], "no metric 'f2'"),
        ([STORED_RUN, "--baseline", "plain"], "'plain' is not in this run"),
        ([STORED_RUN, "--json", "--format", "csv"], "disagree"),
        ([STORED_RUN, "--out", "a.xlsx"], "Cannot infer the format"),
        ([STORED_RUN, "--out", STORED_RUN / "run.json" / "a.csv"], "Cannot write"),
    ],
)
def test_report_rejects_invalid_arguments(run_report, arguments, message):
    with pytest.raises(InputError, match=message):
        run_report(*arguments)


@pytest.mark.parametrize("name", ["run.json", "items.jsonl"])
def test_report_does_not_overwrite_run_files(run_report, tmp_path, name):
    write_fake_run(tmp_path)
    with pytest.raises(InputError, match="would damage the run"):
        run_report(tmp_path, "--json", "--out", tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("questions.json", '{"items": [{"question": "Who?"}]}'),
        ("questions.csv", '"question","answer"\n"Who?","Greta"\n'),
        ("heads.json", (BUNDLED_HEAD_SET_DIRECTORY / "Qwen3-4B.json").read_text()),
        pytest.param("blank.txt", " " * 70_000 + "\n" * 70_000, id="blank"),
        ("book.txt", "The mill stands by the river."),
        ("notes.md", "### Mills\n\n| item | method |\n|---|---|\n"),
        ("page.html", "<!doctype html><title>Mills</title>"),
    ],
)
def test_report_does_not_overwrite_unrelated_files(run_report, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match="not an earlier output"):
        run_report(STORED_RUN, "--out", tmp_path / name)
    assert (tmp_path / name).read_text() == content


def test_report_overwrites_previous_report_of_any_format(run_report, tmp_path):
    formats = ("table", "json", "csv", "markdown", "latex")
    for run_directory in (STORED_RUN, FORMAT_1_RUNS / "half", FORMAT_1_RUNS / "probe"):
        for format, options in itertools.product(formats, ([], ["--items"])):
            run_report(run_directory, "--format", format, "--out", tmp_path / "out", *options)
    for format in ("html", "json"):
        run_report(STORED_RUN, "--format", format, "--out", tmp_path / "out")
    assert json.loads((tmp_path / "out").read_text())["rows"]


def test_report_rejects_empty_run_and_lists_failures(run_report, tmp_path):
    with RunWriter(tmp_path, {}) as writer:
        with pytest.raises(InputError, match="no scored records"):
            run_report(tmp_path)
        writer.write([{**build_record_dict(0, "vanilla"), "error": "too long"}])
        assert "too long" in run_report(tmp_path)


def test_report_imports_numpy_lazily_and_never_torch():
    script = f"""
import sys
import experiments.execution.launcher
from experiments.cli.report import report
assert "numpy" not in sys.modules
report({str(STORED_RUN)!r})
assert "torch" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
