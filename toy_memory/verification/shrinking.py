"""Greedy minimisation of a counterexample."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from toy_memory.model.case import Case
from toy_memory.model.rotary import KeyMove
from toy_memory.validation import ToyInputError
from toy_memory.verification.case_evaluator import CaseEvaluator, UndecidedError
from toy_memory.verification.claim import Claim

MAX_TRACES_FOR_SINGLE_REMOVAL = 256  # trying each trace takes quadratic time


def shrink_counterexample(claim: Claim, case: Case) -> Case:
    """Remove steps, traces and digits from `case` for as long as it still refutes `claim`."""
    while simpler_case := _find_simpler_counterexample(claim, case):
        case = simpler_case
    return case


def _find_simpler_counterexample(claim: Claim, case: Case) -> Case | None:
    for changes in _iter_simplifications(case):
        with suppress(ToyInputError, UndecidedError):  # a change can cause a tie or an invalid Gram matrix
            candidate = replace(case, **changes)
            if claim.is_refuted_by(CaseEvaluator(candidate, limit_cost=True)):
                return candidate
    return None


def _iter_simplifications(case: Case) -> Iterator[dict[str, Any]]:
    """Yield changes to the fields of `case`, the largest reductions first."""
    if case.key_move:
        yield from ({"key_move": move} for move in _iter_simpler_moves(case.key_move))
    scores, dynamics, gram = case.scores, case.dynamics, case.gram
    for steps in range(3, case.steps):
        yield {"steps": steps}
    for indices in _iter_trace_subsets(case.n):
        yield {
            "scores": scores[indices],
            "gram": None if gram is None else gram[np.ix_(indices, indices)],
            "slot": case.slot and case.slot.select_subset(indices),
        }
    if dynamics.top_k > 1:
        yield {"dynamics": replace(dynamics, top_k=dynamics.top_k - 1)}
    for digits in range(6):
        if not np.array_equal(scores.round(digits), scores):
            yield {"scores": scores.round(digits) + 0.0}  # adding 0.0 converts -0.0
        if 0 < round(dynamics.beta, digits) != dynamics.beta:
            yield {"dynamics": replace(dynamics, beta=round(dynamics.beta, digits))}
        if round(dynamics.copy_bonus, digits) != dynamics.copy_bonus:
            yield {"dynamics": replace(dynamics, copy_bonus=round(dynamics.copy_bonus, digits))}
        if gram is not None and not np.array_equal(gram.round(digits), gram):
            yield {"gram": gram.round(digits) + 0.0}


def _iter_simpler_moves(move: KeyMove) -> Iterator[KeyMove]:
    """Yield `move` with a single one of its pairs, and then with fewer digits."""
    query, key, pair_count = move.query, move.key, len(move.frequencies)
    if len(query) > 2:
        for pair, frequency in enumerate(move.frequencies):
            pair_query, pair_key = ([vector[pair], vector[pair + pair_count]] for vector in (query, key))
            yield replace(move, query=pair_query, key=pair_key, frequencies=[frequency])
    for digits, names in product(range(6), (("query", "key"), ("frequencies",))):
        values = np.array([getattr(move, name) for name in names])
        rounded = values.round(digits) + 0.0
        if not np.array_equal(rounded, values):
            yield replace(move, **dict(zip(names, rounded.tolist(), strict=True)))


def _iter_trace_subsets(n: int) -> Iterator[np.ndarray]:
    """Yield proper subsets of `n` trace indices that contain the answer."""
    yield np.arange((n + 1) // 2)
    if n > MAX_TRACES_FOR_SINGLE_REMOVAL:
        yield from (np.arange(n - (n >> shift)) for shift in range(2, n.bit_length()))
    else:
        yield from (np.delete(np.arange(n), index) for index in range(n - 1, 0, -1))
