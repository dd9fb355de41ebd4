"""Premises and outcomes of the slot model's claims. Attention before replay is the softmax of a case's scores.

Each compares `slot_model` with a formula of docs/theory.md, in float64. An equation is true within `TOLERANCE`.
"""

from collections.abc import Callable
from functools import wraps

import numpy as np
from scipy.special import rel_entr, softmax

from toy_memory.model import slot_model
from toy_memory.model.case import SlotParameters
from toy_memory.verification.case_evaluator import CaseEvaluator, Condition

TOLERANCE = 1e-9


def make_slot_condition(measure: Callable[[np.ndarray, SlotParameters], float]) -> Condition:
    """Convert `measure(attention, slot)` to a condition, which is false for a case with no slot."""

    @wraps(measure)
    def evaluate_case(trial: CaseEvaluator) -> float:
        case = trial.case
        return -1.0 if case.slot is None else float(measure(softmax(case.scores * trial.beta), case.slot))

    return evaluate_case


def _measure_equality(actual: np.ndarray | float, expected: np.ndarray | float) -> float:
    return TOLERANCE - float(np.abs(actual - expected).max())


@make_slot_condition
def measure_proper_pool(attention: np.ndarray, slot: SlotParameters) -> float:
    """Measure that the pool contains some sentences, but not all."""
    return 1.0 if 0 < len(set(slot.pool)) < len(attention) else -1.0


@make_slot_condition
def measure_gain_formula(attention: np.ndarray, slot: SlotParameters) -> float:
    """Measure the gain's formula with each sentence as gold. The pool may contain duplicates."""
    expected = np.full(len(attention), np.log1p(-slot.share))
    if indices := sorted(set(slot.pool)):
        expected[indices] = np.log(1 - slot.share + slot.share / attention[indices].sum())
    return _measure_equality(np.log(slot_model.slot(attention, slot.pool, slot.share) / attention), expected)


@make_slot_condition
def measure_break_even(attention: np.ndarray, slot: SlotParameters) -> float:
    """Measure that the gain has the sign of hit rate minus threshold, is 0 there, and that threshold >= a_E."""
    pool_mask, belief = np.isin(np.arange(len(attention)), slot.pool), np.array(slot.belief)
    if pool_mask.all() or not pool_mask.any():
        return -1.0
    pool_attention, hit_rate = attention[pool_mask].sum(), belief[pool_mask].sum()
    threshold = slot_model.break_even(pool_attention, slot.share)
    threshold_belief = np.where(pool_mask, threshold / pool_mask.sum(), (1 - threshold) / (~pool_mask).sum())
    gain, threshold_gain = (
        slot_model.expected_gain(attention, slot.pool, slot.share, distribution)
        for distribution in (belief, threshold_belief)
    )
    return min(
        TOLERANCE + gain * np.sign(hit_rate - threshold),
        _measure_equality(np.float64(threshold_gain), 0),
        TOLERANCE + threshold - pool_attention,
    )


@make_slot_condition
def measure_divergence_identity(attention: np.ndarray, slot: SlotParameters) -> float:
    after = slot_model.slot(attention, slot.pool, slot.share)
    divergence_reduction = rel_entr(slot.belief, attention).sum() - rel_entr(slot.belief, after).sum()
    gain, calibrated_gain = (
        slot_model.expected_gain(attention, slot.pool, slot.share, distribution)
        for distribution in (slot.belief, attention)
    )
    return min(_measure_equality(divergence_reduction, gain), TOLERANCE - calibrated_gain)


def _compute_max_gain(attention: np.ndarray, slot: SlotParameters) -> float:
    """Compute the highest expected gain over all 2^n pools."""
    n = len(attention)
    pools = (np.arange(1, 2**n)[:, None] >> np.arange(n)) & 1
    factors = 1 - slot.share + slot.share * pools / (pools @ attention)[:, None]
    return float((np.log(factors) @ slot.belief).max())


@make_slot_condition
def measure_prefix_optimality(attention: np.ndarray, slot: SlotParameters) -> float:
    pool = slot_model.best_pool(attention, slot.share, slot.belief)
    return _measure_equality(
        np.float64(slot_model.expected_gain(attention, pool, slot.share, slot.belief)),
        _compute_max_gain(attention, slot),
    )
