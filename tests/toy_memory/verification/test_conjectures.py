"""User-defined claims, and the examples of docs/theory.md."""

import numpy as np
import pytest

from tests.helpers.doc_examples import read_current_example
from toy_memory import Case, Claim, ToyInputError, check, replay
from toy_memory.settings import orthonormal, setting, unit


def make_conjecture(outcome, premise=lambda trial: trial.gaps.min(), case_filter=None):
    return Claim("mine", "A conjecture.", "open", case_filter or setting(orthonormal), premise, outcome)


@pytest.mark.parametrize(
    "outcome",
    [
        lambda trial: np.diff(trial.run.cosine).min(),
        lambda trial: trial.run.monotone,
        lambda trial: (np.diff(trial.run.cosine) > 0).all(),
    ],
)
def test_outcome_may_be_cosine_or_boolean(outcome):
    finding = check(make_conjecture(outcome))
    assert finding.verdict == "refuted" and finding.independent == finding.cases


def test_saturated_cosine_is_recomputed_in_mpmath():
    below_one = make_conjecture(lambda trial: 1 - trial.run.cosine[0])
    assert float(below_one.compute_margin(Case([30, 0]))) == pytest.approx(np.exp(-60) / 2, rel=1e-9, abs=0)


def test_true_conjecture_stays_open_and_reports_search_range():
    finding = check(make_conjecture(lambda trial: trial.run.gains[2], case_filter=setting(unit, "query")), 200)
    assert (finding.verdict, finding.cases, finding.large_cases) == ("open", 200, 12)
    assert finding.margin > 0
    assert finding.searched["traces"] == (2, 131_072)
    assert 48 < finding.searched["nonorthonormal_traces"][1] <= 512
    assert finding.searched["steps"][1] > 33


def test_narrow_setting_reports_only_checked_cases():
    def has_three_traces(case):
        return case.n == 3 and setting(orthonormal)(case)

    finding = check(make_conjecture(lambda trial: trial.run.gains[2], case_filter=has_three_traces), 200)
    assert finding.verdict == "open" and finding.cases > 0
    assert finding.searched["traces"] == (3, 3)


@pytest.mark.parametrize(
    "outcome", [lambda trial: trial.run.cosine[-1] - 0.05, lambda trial: trial.run.cosine[-1] > 0.05]
)
def test_default_search_refutes_claim_that_fails_only_for_large_memories(outcome):
    finding = check(make_conjecture(outcome), 200)
    assert finding.verdict == "refuted"
    case = finding.counterexample
    assert case.n == pytest.approx(6400, rel=0.01)  # the cosine at step 3 is about 4 / sqrt(n)
    assert case.scores[0] > case.scores[1:].max()
    assert replay(case.scores, case.steps, case.dynamics).cosine[-1] <= 0.05


def test_default_search_refutes_claim_that_fails_only_for_long_runs():
    finding = check(make_conjecture(lambda trial: 40 - np.sum(trial.run.picked == 0)), 50)
    assert (finding.verdict, finding.counterexample.steps) == ("refuted", 40)


@pytest.mark.parametrize("max_traces", [2, 10, 1000])
def test_max_traces_bounds_the_search(max_traces):
    finding = check(make_conjecture(lambda trial: trial.run.cosine[-1] - 0.05), 50, max_traces=max_traces)
    assert (finding.verdict, finding.cases) == ("open", 50)
    assert finding.searched["traces"] == (2, max_traces)


def test_large_near_ties_are_counted_as_undecided():
    finding = check(make_conjecture(lambda trial: 1e-20), 20, max_traces=10_000)
    assert finding.verdict == "open" and finding.undecided >= 20
    assert finding.searched["traces"][1] < 10_000


def test_boolean_outcome_is_not_decided_by_rounding():
    saturated = Case([30, 0])
    assert not make_conjecture(lambda trial: trial.run.cosine[0] >= 1).conclusion(saturated)
    assert make_conjecture(lambda trial: trial.run.cosine[0] < 1).conclusion(saturated)


def test_numpy_function_on_near_tie_raises_with_hint():
    with pytest.raises(ToyInputError, match=r"Use trial\.exp"):
        make_conjecture(lambda trial: np.log(trial.run.cosine)[0]).conclusion(Case([30, 0]))


def test_nonscalar_outcome_raises():
    with pytest.raises(ToyInputError, match="must return one number"):
        check(make_conjecture(lambda trial: trial.run.gains))


def test_documented_examples_run(deep_backbone):
    namespace = {}
    exec(read_current_example("docs/theory.md"), namespace)
    assert namespace["finding"].verdict == "refuted"
    assert namespace["real"].n == len(namespace["sentences"]) and namespace["real"].gram is not None
