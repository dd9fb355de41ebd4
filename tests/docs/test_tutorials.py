"""Each tutorial's steps run in order, and print what the page shows. In a shown output, `...` matches any text."""

import doctest
import json
import re
import shlex
from pathlib import Path

import pytest

from tests.helpers.doc_examples import ROOT

_BLOCK = re.compile(r"(?:Save this as `(?P<path>\S+)`:\n\n)?^```(?P<language>\w+)\n(?P<code>.*?)^```", re.S | re.M)


@pytest.fixture
def run_tutorial(cli, capsys, tmp_path, monkeypatch):
    """Return a function that runs a tutorial, and returns (shown, printed) for each step that shows an output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def run_steps(name, eval_flags=()):
        variables, outputs, printed = {}, [], ""
        for block in _BLOCK.finditer((ROOT / "docs" / "tutorials" / name).read_text(encoding="utf-8")):
            code = block["code"]
            if block["path"]:
                Path(block["path"]).write_text(code, encoding="utf-8")
            elif block["language"] == "python":
                capsys.readouterr()
                exec(code, variables)
                printed = capsys.readouterr().out
            elif block["language"] == "sh":
                for _, command, *arguments in map(shlex.split, code.splitlines()):
                    printed = cli(command, *arguments, *(eval_flags if command == "eval" else ()))
            else:
                assert block["language"] == "text"
                outputs.append((code, printed))
        return outputs

    return run_steps


def assert_output_matches(shown, printed):
    assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE), (
        printed
    )


def extract_numbers(text):
    return [float(number) for number in re.findall(r"-?\d+\.\d+", text)]


def test_theorem_tutorial_prints_shown_outputs(run_tutorial):
    outputs = run_tutorial("check-a-theorem.md")
    assert len(outputs) == 5
    for shown, printed in outputs:
        assert_output_matches(shown, printed)


def test_figure_tutorial_prints_shown_outputs_and_applies_style(run_tutorial):
    outputs = run_tutorial("restyle-a-figure.md")
    assert len(outputs) == 4
    for shown, printed in outputs:
        assert_output_matches(shown, printed)
    assert {path.suffix for path in Path("figures").iterdir()} == {".png", ".pdf", ".txt", ".csv"}
    svg = Path("journal/gain-by-length.svg").read_text(encoding="utf-8")
    assert 'width="468pt"' in svg and "DejaVu Serif" in svg
    assert Path("figure-1.pdf").exists() and Path("toy.pdf").exists()


def test_probe_tutorial_runs_on_tiny_model(run_tutorial, cli, tiny_model_directory, deep_backbone):
    outputs = run_tutorial("probe-a-model.md", ["--model", tiny_model_directory, "--limit", 2, "--length", 400])
    assert len(outputs) == 3
    rows = json.loads(cli("report", "runs/tutorial", "--json"))["rows"]
    rows_by_metric = {row["metric"]: row for row in rows}
    assert rows_by_metric["rises_every_round"]["n"] == rows_by_metric["difference"]["n"] == 2
    assert rows_by_metric["difference"]["mean"] != 0
    assert len(list(Path("figures").glob("*.png"))) == 2


@pytest.mark.large
def test_probe_tutorial_prints_shown_outputs(run_tutorial):
    outputs = run_tutorial("probe-a-model.md")
    assert len(outputs) == 3
    for shown, printed in outputs:
        expected_numbers = extract_numbers(shown)
        assert extract_numbers(printed)[: len(expected_numbers)] == pytest.approx(expected_numbers, abs=0.05)
