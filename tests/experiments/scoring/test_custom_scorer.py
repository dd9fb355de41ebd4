"""A user's scorer, named as `module:name`."""

from pathlib import Path

import pytest

from experiments.data import Task, open_task
from experiments.plan.catalogue import build_measures
from experiments.runner import Job, run_jobs
from experiments.scoring import score
from recontext.errors import InputError
from tests.experiments.data.task_factories import build_items
from tests.experiments.run_factories import read_records
from tests.helpers import tiny_models


@pytest.fixture
def write_scorer(tmp_path, monkeypatch):
    """Return a function that writes a scorer with the given expression, and returns a task that names it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def write(expression, parameters="output, item", limit=1):
        Path("mine.py").write_text(f"def judge({parameters}):\n    return {expression}\n")
        return Task("builtin:needle", limit=limit, length=120, scoring="mine:judge")

    return write


@pytest.mark.parametrize(
    ("expression", "expected"),
    [("item.answers[0] in output", (1, 1, 1)), ("0.25", (0.25, 0.25, 0.25)), ("{'f1': 0.5}", (0, 1, 0.5))],
)
def test_scorer_replaces_the_matches_that_it_returns(write_scorer, expression, expected):
    [item] = build_items(write_scorer(expression))
    output = f"Perhaps {item.answers[0]}"
    scores = score(output, item)
    assert (scores["exact_match"], scores["substring_match"], scores["f1"]) == expected
    assert score(output, item, "strict")["exact_match"] == 0


@pytest.mark.parametrize("expression", ["None", "2", "float('nan')", "'1'", "{'rouge': 1}"])
def test_invalid_score_is_rejected(write_scorer, expression):
    with pytest.raises(InputError, match="Return a number from 0 to 1"):
        score("x", build_items(write_scorer(expression))[0])


def test_wrong_signature_is_rejected_when_the_task_opens(write_scorer):
    with pytest.raises(InputError, match=r"mine:judge, which must be a function of \(output, item\)"):
        open_task(write_scorer("1", parameters="output"))


def test_run_resumes_only_with_the_same_scorer_code(write_scorer, tmp_path):
    def run(task):
        run_jobs(tmp_path / "run", {}, [tiny_models.get_backbone()], [Job(task, build_measures(["vanilla"]))])
        return [record.metrics["f1"] for record in read_records(tmp_path / "run")]

    assert run(write_scorer("0.25")) == [0.25]
    assert run(write_scorer("0.25  # a comment", limit=2)) == [0.25, 0.25]
    with pytest.raises(InputError, match="scorer_code"):
        run(write_scorer("0.5", limit=3))
