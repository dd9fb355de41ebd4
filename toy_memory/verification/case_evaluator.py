"""Evaluation of a condition on a case in float64, with mpmath as the fallback for near-ties."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import mpmath
import numpy as np

from toy_memory.model.case import Case
from toy_memory.model.dynamics import Trajectory
from toy_memory.model.replay_mpmath import MAX_DIGITS, compute_required_digits, replay_in_mpmath, to_mpf
from toy_memory.model.replay_vectorized import run_recurrence
from toy_memory.validation import ToyInputError

Number = Any  # a float or an mpmath number, or an array of either
Condition = Callable[["CaseEvaluator"], Number]

NEAR_TIE_TOLERANCE = 1e-11  # a thousand times the rounding error of a run, for scores of order 1
MAX_MPMATH_PRODUCTS = 5000  # about 0.1 s


class UndecidedError(Exception):
    """A near-tie in a case that is too large to recompute with mpmath."""


class CaseEvaluator:
    """The `trial` that a premise or an outcome receives: the quantities of one case, as floats or mpmath numbers.

    Parameters
    ----------
    case
        The case to evaluate.
    exact
        Compute everything with mpmath.
    limit_cost
        Raise `UndecidedError` on a near-tie that needs more than `MAX_MPMATH_PRODUCTS` products.
    """

    def __init__(self, case: Case, exact: bool = False, limit_cost: bool = False) -> None:
        self.case = case
        self.exact = exact
        self.beta = case.dynamics.beta
        self.is_near_tie = False
        product_count = (case.n if case.gram is None else case.n**2) * (case.steps + 1)
        self.exceeds_cost_limit = limit_cost and product_count > MAX_MPMATH_PRODUCTS
        self._has_selection_near_tie = False

    def evaluate_condition(self, condition: Condition) -> Number:
        """Return the margin of `condition`, recomputed with mpmath if rounding could have changed its sign.

        True is 1, False is -1, and an exact tie is 0.
        """
        if self.exact:
            return self._evaluate_in_mpmath(condition)
        with np.errstate(all="ignore"):
            margin, is_boolean = self._call_condition(condition)
        if is_boolean:
            return self._confirm_boolean(condition, margin)
        if self._tolerance < abs(margin) < np.inf and not self._has_selection_near_tie:
            return float(margin)
        if self.exceeds_cost_limit:
            raise UndecidedError
        self.is_near_tie = True
        return self._exact_evaluator.evaluate_condition(condition)

    def _confirm_boolean(self, condition: Condition, float_margin: float) -> Number:
        """Recompute a boolean `condition` with mpmath where possible, since it does not reveal a near-tie."""
        if not self.exceeds_cost_limit:
            with suppress(ToyInputError):  # the condition supports only floats
                return self._exact_evaluator.evaluate_condition(condition)
        return float_margin

    def _evaluate_in_mpmath(self, condition: Condition) -> Number:
        digits = compute_required_digits(self.case)
        with mpmath.workdps(digits):
            try:
                margin = mpmath.mpf(self._call_condition(condition)[0])
            except TypeError as error:
                raise ToyInputError(
                    f"a premise or an outcome must accept mpmath numbers, got TypeError: {error}. "
                    "Use trial.exp and trial.log instead of NumPy's functions."
                ) from error
            if abs(margin) > mpmath.mpf(10) ** (15 - digits):
                return margin
        if digits == MAX_DIGITS:
            raise ToyInputError(
                f"beta times the range of scores with copy_bonus, {self.beta * self._score_range:g}, "
                f"is too large to decide in {digits} digits. Reduce either."
            )
        return 0.0

    def _call_condition(self, condition: Condition) -> tuple[Number, bool]:
        """Return the margin of `condition` as a scalar, and whether it was a boolean."""
        value = np.asarray(condition(self))
        if value.size != 1 or value.item() is None:
            received = "None" if value.size == 1 else f"shape {value.shape}. Reduce it with .min()"
            raise ToyInputError(f"a premise or an outcome must return one number or a bool, got {received}.")
        if value.dtype == bool:
            return (1.0 if value else -1.0), True
        return value.item(), False

    def convert_numbers(self, values: Any) -> Number:
        """Convert `values` to this evaluator's number type."""
        return to_mpf(values) if self.exact else values

    def exp(self, values: Number) -> Number:
        return self._apply_function("exp", values)

    def expm1(self, values: Number) -> Number:
        return self._apply_function("expm1", values)

    def log(self, values: Number) -> Number:
        return self._apply_function("log", values)

    def sinh(self, values: Number) -> Number:
        return self._apply_function("sinh", values)

    @cached_property
    def scores(self) -> Number:
        return self.convert_numbers(self.case.scores)

    @cached_property
    def scaled_bonus(self) -> Number:
        """The product of beta and `copy_bonus`: a copy's logit minus its original's."""
        return self.convert_numbers(self.case.dynamics.copy_bonus) * self.beta

    @cached_property
    def gaps(self) -> Number:
        """The gap d_i of each distractor, (n - 1,)."""
        return -self.scores[1:] + self.scores[0]

    @cached_property
    def weights(self) -> Number:
        """The attention w(0) at step 0, (n,)."""
        mass = self.exp((self.scores - self.scores.max()) * self.beta)
        return mass / mass.sum()

    @cached_property
    def leads(self) -> Number:
        """The lead D_i(0) = <y - c_i, h(0)> over each distractor, (n - 1,)."""
        overlaps = self.weights if self.case.gram is None else self.convert_numbers(self.case.gram) @ self.weights
        return -overlaps[1:] + overlaps[0]

    @cached_property
    def run(self) -> Trajectory:
        """The trajectory of the case, as `replay` returns it."""
        case = self.case
        if self.exact:
            return replay_in_mpmath(case)
        traces = None if case.traces is None else case.traces[None]
        trajectory, selection_leads = run_recurrence(case.scores[None], case.steps, case.dynamics, traces)
        # Rounding cannot reorder orthonormal traces: it can only tie them, and ties follow the scores.
        self._has_selection_near_tie = traces is not None and bool(selection_leads.min() < self._tolerance)
        return Trajectory(trajectory.alignment[0], trajectory.answer_weight[0], trajectory.picked[0])

    @cached_property
    def _exact_evaluator(self) -> "CaseEvaluator":
        return CaseEvaluator(self.case, exact=True)

    @cached_property
    def _tolerance(self) -> float:
        largest_product = 1 if self.case.gram is None else self.case.gram.max()
        return NEAR_TIE_TOLERANCE * (1 + self.beta * (self._score_range + largest_product))

    @cached_property
    def _score_range(self) -> float:
        return float(self.case.scores.max() - self.case.scores.min()) + self.case.dynamics.copy_bonus

    def _apply_function(self, function: str, values: Number) -> Number:
        if self.exact:
            return np.frompyfunc(getattr(mpmath, function), 1, 1)(values)
        return getattr(np, function)(values)
