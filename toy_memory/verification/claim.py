"""`Claim`: a statement about the toy memory that can be checked on a case."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from toy_memory.model.case import Case
from toy_memory.verification.case_evaluator import CaseEvaluator, Condition, Number
from toy_memory.verification.unit_cube import Sampler

Status = Literal["holds", "refuted", "open"]


@dataclass(frozen=True)
class Claim:
    """Within `setting`, a positive `premise` implies a positive `outcome`.

    `setting` takes a `Case`. `premise` and `outcome` take a `CaseEvaluator`, and return a number or a bool.

    Attributes
    ----------
    expected
        The status in docs/theory.md: `holds` has a proof there, and `open` has neither proof nor counterexample.
    sample
        Builds a case that meets the hypotheses. Without one, all cases are drawn independently of the premise.
    counterexample
        For a refuted claim, a small case. It is checked like any other.
    existential
        The claim is that some case meets both hypotheses and conclusion, not that all do.
    unique_top
        A tie for the top score is an error.
    """

    id: str
    statement: str
    expected: Status
    setting: Callable[[Case], bool]
    premise: Condition
    outcome: Condition
    sample: Sampler | None = None
    counterexample: Case | None = None
    existential: bool = False
    unique_top: bool = True

    def hypotheses(self, case: Case) -> bool:
        """Return whether `case` is in the setting and satisfies the premise."""
        return self.accepts_case(CaseEvaluator(case))

    def conclusion(self, case: Case) -> bool:
        """Return whether the conclusion is true over the steps of `case`, regardless of the hypotheses."""
        return bool(self.compute_margin(case) > 0)

    def compute_margin(self, case: Case, exact: bool = False) -> Number:
        """Compute the outcome on `case`. Near-ties are computed with mpmath; with `exact`, everything is."""
        return CaseEvaluator(case, exact).evaluate_condition(self.outcome)

    def accepts_case(self, evaluator: CaseEvaluator) -> bool:
        """Return whether the case of `evaluator` meets the hypotheses."""
        if not self.setting(evaluator.case):
            return False
        if self.unique_top:
            evaluator.case.validate_unique_top()
        return bool(evaluator.evaluate_condition(self.premise) > 0)

    def is_refuted_by(self, evaluator: CaseEvaluator) -> bool:
        """Return whether the case of `evaluator` meets the hypotheses and violates the conclusion."""
        return self.accepts_case(evaluator) and not evaluator.evaluate_condition(self.outcome) > 0
