"""A seeded search for counterexamples to a claim."""

import multiprocessing
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from toy_memory.model.case import Case
from toy_memory.validation import validate_integer
from toy_memory.verification.case_evaluator import CaseEvaluator, Number, UndecidedError
from toy_memory.verification.claim import Claim, Status
from toy_memory.verification.claim_registry import CLAIMS, get_claims
from toy_memory.verification.finding import Finding
from toy_memory.verification.shrinking import shrink_counterexample
from toy_memory.verification.unconditional_sampler import (
    GAP_SCALE_COORDINATE,
    NONORTHOGONALITY_COORDINATE,
    make_large_samplers,
    make_unconditional_sampler,
)
from toy_memory.verification.unit_cube import DIMENSIONS, Sampler, UnitCubeReader

DEFAULT_MAX_TRACES = 131_072  # the paper's context length
TRACE_LIMIT = 2**20  # mpmath confirms a counterexample trace by trace

UNCONDITIONAL_FRACTION = 0.5  # of `cases`: draws made before the claim's sampler is used
BOUNDARY_FRACTION = 0.1  # of the unconditional draws: moved to the boundary of the premise
DESCENT_FRACTION = 0.2  # of `cases`: perturbations of the draw with the smallest margin
LARGE_FRACTION = 0.02  # of `cases`: further cases from each large sampler
MIN_LARGE_CASES = 3
MAX_CONSECUTIVE_REJECTIONS = 20
BISECTION_STEPS = 14


def verdicts(
    cases: int = 1000,
    seed: int = 0,
    ids: Iterable[str] = tuple(CLAIMS),
    *,
    max_traces: int = DEFAULT_MAX_TRACES,
    jobs: int = 1,
) -> list[dict[str, Any]]:
    """Run `check` with `cases`, `seed` and `max_traces` on the claims in `ids`. Return a `Finding.as_dict` for each.

    `jobs` processes share the claims, with the same results as one. If it exceeds 1, they are spawned, so the calling
    script needs an `if __name__ == "__main__"` guard.
    """
    claim_ids = list(ids)
    process_count = min(validate_integer(jobs, "jobs", 1), len(get_claims(claim_ids)))
    check_claim_id = partial(_check_claim_id, cases=cases, seed=seed, max_traces=max_traces)
    if process_count <= 1:
        return list(map(check_claim_id, claim_ids))
    with ProcessPoolExecutor(process_count, multiprocessing.get_context("spawn")) as executor:
        return list(executor.map(check_claim_id, claim_ids))


def _check_claim_id(claim_id: str, cases: int, seed: int, max_traces: int) -> dict[str, Any]:
    """Check the claim `claim_id`. A worker process receives the id because a `Claim` cannot be pickled."""
    return check(CLAIMS[claim_id], cases, seed, max_traces=max_traces).as_dict()


def check(claim: Claim, cases: int = 1000, seed: int = 0, *, max_traces: int = DEFAULT_MAX_TRACES) -> Finding:
    """Search for a case that refutes `claim`, or that satisfies it if it is existential.

    Parameters
    ----------
    claim
        An entry of `CLAIMS`, or a conjecture.
    cases
        Number of small memories to check, all of which meet the hypotheses. Up to 6% more, with many traces or many
        steps, follow them.
    seed
        Seed of the search.
    max_traces
        Number of traces in the largest memory to draw, from 2 to 1,048,576.

    Returns
    -------
    The verdict, the range that was searched, and any counterexample, shrunk. The verdict is `open` if the claim has
    no proof, or if fewer than `cases` draws met the hypotheses.
    """
    validate_integer(cases, "cases", 1)
    validate_integer(max_traces, "max_traces", 2, TRACE_LIMIT)
    rng = np.random.default_rng([validate_integer(seed, "seed", 0), zlib.crc32(claim.id.encode())])
    _raise_malloc_thresholds()
    search = _Search(claim, rng, cases, max_traces)
    for draw in chain(search.iter_small_draws(), search.iter_large_draws()):
        try:
            if finding := search.check_draw(draw):
                return finding
        except UndecidedError:
            search.undecided_count += 1
    return search.finish_search()


def _raise_malloc_thresholds() -> None:
    """Allocate and free 16 MiB, which is never touched, so that glibc keeps freed arrays of large memories for reuse.

    Its trim threshold adapts to the largest freed block. At the default, each large case page-faults its arrays anew.
    """
    np.empty(2**24, dtype=np.uint8)


class _Draw(NamedTuple):
    sampler: Sampler
    point: np.ndarray
    is_large: bool = False


class _Search:
    """The state of one search: generates draws, checks them, and accumulates the fields of a `Finding`."""

    def __init__(self, claim: Claim, rng: np.random.Generator, target_count: int, max_traces: int) -> None:
        self.claim, self.rng, self.target_count, self.max_traces = claim, rng, target_count, max_traces
        self.unconditional_sampler = make_unconditional_sampler(claim.setting)
        self.small_count = self.unconditional_count = self.large_count = self.near_tie_count = self.undecided_count = 0
        self.margin_sign = -1 if claim.existential else 1  # the search minimises margin_sign * margin
        self.min_signed_margin = np.inf
        self.min_margin_draw: _Draw | None = None
        self.ranges: dict[str, tuple[float, float]] = {}

    def iter_small_draws(self) -> Iterator[_Draw]:
        """Yield draws until `target_count` have met the hypotheses, or the attempts are exhausted."""
        max_attempts = (2 if self.claim.sample else 20) * self.target_count + 20
        for attempt in range(1, max_attempts + 1):
            yield self._make_small_draw(attempt)
            if self.small_count == self.target_count:
                return

    def iter_large_draws(self) -> Iterator[_Draw]:
        """Yield draws from each large sampler until enough have met the hypotheses, or too many in a row have not."""
        for sampler in make_large_samplers(self.claim.setting, self.max_traces):
            final_count = self.large_count + max(MIN_LARGE_CASES, int(self.target_count * LARGE_FRACTION))
            rejection_count = 0
            while self.large_count < final_count and rejection_count < MAX_CONSECUTIVE_REJECTIONS:
                previous_count = self.large_count
                yield _Draw(sampler, self.rng.random(DIMENSIONS), is_large=True)
                rejection_count = 0 if self.large_count > previous_count else rejection_count + 1

    def check_draw(self, draw: _Draw) -> Finding | None:
        """Check the conclusion on `draw` if it meets the hypotheses. Return a finding if that decides the claim."""
        evaluator = self._accept_draw(draw)
        if evaluator is None:
            return None
        margin = evaluator.evaluate_condition(self.claim.outcome)
        counterexample = None
        if not self.claim.existential and not margin > 0:
            counterexample, margin = self._confirm_counterexample(evaluator)
        self._record_draw(draw, evaluator, margin)
        if counterexample:
            return self._make_finding("refuted", float(margin), counterexample)
        return self._make_finding("holds", float(margin)) if self.claim.existential and margin > 0 else None

    def finish_search(self) -> Finding:
        """Check the claim's stored counterexample, if any, and return the finding of a search that found none."""
        claim = self.claim
        if claim.counterexample and claim.is_refuted_by(evaluator := CaseEvaluator(claim.counterexample, exact=True)):
            self.small_count += 1
            self._extend_ranges(evaluator.case)
            counterexample, margin = self._confirm_counterexample(evaluator)
            return self._make_finding("refuted", float(margin), counterexample)
        supported_status: Status = "refuted" if claim.existential else "holds"
        is_supported = self.small_count == self.target_count and claim.expected == supported_status
        margin = self.margin_sign * self.min_signed_margin if self.ranges else None
        return self._make_finding(supported_status if is_supported else "open", margin)

    def _make_small_draw(self, attempt: int) -> _Draw:
        point = self.rng.random(DIMENSIONS)
        is_descent_phase = self.small_count > self.target_count * (1 - DESCENT_FRACTION)
        # Descending from a near-tie would only repeat mpmath's work on almost the same case.
        if is_descent_phase and self.min_margin_draw and self.min_signed_margin > 1e-9:
            start = self.min_margin_draw.point
            perturbed = start + self.rng.normal(scale=0.1, size=DIMENSIONS) * (point < 0.3)
            in_cube = np.where((perturbed >= 0) & (perturbed <= 1), perturbed, (start + (perturbed > 1)) / 2)
            return _Draw(self.min_margin_draw.sampler, in_cube)
        if self.claim.sample and attempt > self.target_count * UNCONDITIONAL_FRACTION:
            return _Draw(self.claim.sample, point)
        draw = _Draw(self.unconditional_sampler, point)
        return self._move_to_boundary(draw) if self.rng.random() < BOUNDARY_FRACTION else draw

    def _move_to_boundary(self, draw: _Draw) -> _Draw:
        """Bisect one coordinate of `draw` to just inside the premise, if its range crosses the premise's boundary."""
        coordinate = GAP_SCALE_COORDINATE if self.rng.random() < 0.7 else NONORTHOGONALITY_COORDINATE

        def set_coordinate(value: float) -> _Draw:
            return _Draw(draw.sampler, np.where(np.arange(DIMENSIONS) == coordinate, value, draw.point))

        accepts_zero, accepts_one = (self._accept_draw(set_coordinate(value)) is not None for value in (0.0, 1.0))
        if accepts_zero == accepts_one:
            return draw
        inside, outside = (0.0, 1.0) if accepts_zero else (1.0, 0.0)
        for _ in range(BISECTION_STEPS):
            middle = (inside + outside) / 2
            inside, outside = (middle, outside) if self._accept_draw(set_coordinate(middle)) else (inside, middle)
        return set_coordinate(inside)

    def _accept_draw(self, draw: _Draw) -> CaseEvaluator | None:
        """Return an evaluator for the case of `draw`, or None if the case does not meet the hypotheses."""
        case = draw.sampler(UnitCubeReader(draw.point, self.max_traces))
        evaluator = CaseEvaluator(case, limit_cost=draw.is_large)
        return evaluator if case.n <= self.max_traces and self.claim.accepts_case(evaluator) else None

    def _confirm_counterexample(self, evaluator: CaseEvaluator) -> tuple[Case, Number]:
        """Shrink the case of `evaluator`, and return it with its margin in arbitrary precision."""
        case = shrink_counterexample(self.claim, evaluator.case)
        margin = self.claim.compute_margin(case, exact=True)
        if not margin > 0:
            return case, margin
        if evaluator.exceeds_cost_limit:  # a boolean outcome was False because of rounding
            raise UndecidedError
        raise ArithmeticError(f"float64 and mpmath disagree on claim {self.claim.id!r} at {case.as_dict()}")

    def _record_draw(self, draw: _Draw, evaluator: CaseEvaluator, margin: Number) -> None:
        self.large_count += draw.is_large
        self.small_count += not draw.is_large
        self.unconditional_count += draw.sampler is self.unconditional_sampler
        self.near_tie_count += evaluator.is_near_tie
        self._extend_ranges(evaluator.case)
        signed_margin = self.margin_sign * float(margin)
        if signed_margin < self.min_signed_margin:
            self.min_signed_margin, self.min_margin_draw = signed_margin, draw

    def _extend_ranges(self, case: Case) -> None:
        for name, value in _list_case_parameters(case).items():
            minimum, maximum = self.ranges.get(name, (value, value))
            self.ranges[name] = min(minimum, value), max(maximum, value)

    def _make_finding(self, verdict: Status, margin: float | None, counterexample: Case | None = None) -> Finding:
        return Finding(
            self.claim,
            verdict,
            cases=self.small_count,
            independent=self.unconditional_count,
            large_cases=self.large_count,
            near_ties=self.near_tie_count,
            undecided=self.undecided_count,
            margin=margin,
            searched=self.ranges,
            counterexample=counterexample,
        )


def _list_case_parameters(case: Case) -> dict[str, float]:
    """Return the parameters of `case` whose ranges `Finding.searched` reports."""
    if case.key_move:
        return {"frequencies": len(case.key_move.frequencies), "distance": case.key_move.distance}
    parameters = {"traces": case.n, "steps": case.steps, "beta": case.dynamics.beta, "top_k": case.dynamics.top_k}
    if case.dynamics.copy_bonus:
        parameters["copy_bonus"] = case.dynamics.copy_bonus
    if case.gram is not None:
        parameters["nonorthonormal_traces"] = case.n
    return parameters
