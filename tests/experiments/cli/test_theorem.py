import json
import subprocess
import sys
from dataclasses import replace

import cyclopts
import pytest

from experiments.cli.theorem import theorem
from recontext.errors import InputError
from toy_memory import CLAIMS, Dynamics, replay
from toy_memory.verification import conditions
from toy_memory.verification.counterexample_search import DEFAULT_MAX_TRACES


@pytest.fixture
def run_theorem(capsys):
    app = cyclopts.App(result_action="return_value")
    app.command(theorem)

    def run_theorem(arguments):
        app(["theorem", *arguments.split()], exit_on_error=False)
        return capsys.readouterr().out

    return run_theorem


def test_json_lists_every_claim(run_theorem):
    rows = json.loads(run_theorem("--json --cases 5 --seed 3 --max-traces 500 --jobs 1"))["claims"]
    assert [(row["id"], row["verdict"]) for row in rows] == [(name, claim.expected) for name, claim in CLAIMS.items()]
    assert {row["cases"] for row in rows if row["verdict"] == "holds"} == {5}


def test_default_search_has_thousand_cases_and_large_memories(run_theorem):
    (row,) = json.loads(run_theorem("--claim rate --json"))["claims"]
    assert row["cases"] == 1000
    assert row["searched"]["traces"] == [2, DEFAULT_MAX_TRACES]


def test_max_traces_sets_printed_search_range(run_theorem):
    assert "Searched: traces 2 to 5,000; steps 3 to " in run_theorem("--claim rate --cases 50 --max-traces 5000")


def test_text_shows_verdict_cases_margin_and_counterexample(run_theorem):
    repaired, refuted = run_theorem("--claim repaired unequal-norms --cases 7 --jobs 1").split("\n\n")
    assert all(part in repaired for part in ("repaired: holds", " 7 cases", "margin"))
    assert all(part in refuted for part in ("unequal-norms: refuted", "Counterexample: scores", "inner products"))


def test_text_shows_key_move_of_rope_counterexample(run_theorem):
    assert "Counterexample: query=[" in run_theorem("--claim rope-nearer")


@pytest.mark.parametrize("arguments", ["--claim eventual", "--scores 4 0 0"])
def test_unexpected_verdict_exits_with_status_one(run_theorem, monkeypatch, capsys, arguments):
    monkeypatch.setitem(CLAIMS, "eventual", replace(CLAIMS["eventual"], outcome=conditions.measure_min_gain))
    with pytest.raises(SystemExit) as exit_info:
        run_theorem(arguments)
    assert exit_info.value.code == 1
    assert "Unexpected verdict: eventual" in capsys.readouterr().err


@pytest.mark.parametrize("scores", ["--scores -1.5 0 -2e-1", "--scores=-1.5,0,-0.2"])
def test_tracing_takes_negative_scores(run_theorem, scores):
    trace = json.loads(run_theorem(f"{scores} --steps 2 --json"))
    assert trace["cosine"] == replay([-1.5, 0, -0.2], 2).cosine.tolist()
    assert trace["claims"] == [{"id": "lock-in", "expected": "holds", "conclusion": True}]


def test_tracing_passes_on_every_option(run_theorem):
    trace = json.loads(
        run_theorem(
            "--scores 0 2 1 --cue query --beta 0.5 --top-k 2 --dedup --backfill --copy-bonus 2 --steps 3 --json"
        )
    )
    assert trace["cosine"] == replay([0, 2, 1], 3, Dynamics("query", 0.5, 2, True, True, 2)).cosine.tolist()
    assert trace["copied"] == [[1, 2], [0], []]


def test_tracing_reports_tie(run_theorem):
    text = run_theorem("--scores 1 1 0")
    assert "0.684332" in text
    assert "tie for the top score" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--scores 1 nan", "no NaN"),
        ("--scores 1", "at least two"),
        ("--scores 1 high", "takes numbers"),
        ("--scores 1 0 --top-k 3", "number of traces, 2, got 3"),
        ("--cases 0", "cases"),
        ("--claim theorem-2", "unknown claim id"),
        ("--beta 2", "add --scores"),
        ("--copy-bonus 2", "add --scores"),
        ("--scores 1 0 --copy-bonus -1", "copy_bonus must be"),
        ("--jobs 0", "jobs"),
    ],
)
def test_invalid_arguments_raise_input_error(run_theorem, arguments, message):
    with pytest.raises(InputError, match=message):
        run_theorem(arguments)


def test_command_module_does_not_import_toy_memory():
    code = "import sys, experiments.cli.theorem; print('toy_memory' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip() == "False"
