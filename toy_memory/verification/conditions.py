"""Premises and outcomes of the claims. Each returns a margin that is positive exactly if its condition is true.

Changes in the cosine are measured in alignment, atanh(cos). Conditions on which trace is copied return +1 or -1.
"""

import numpy as np

from toy_memory import settings
from toy_memory.model.dynamics import NO_TRACE
from toy_memory.verification.case_evaluator import CaseEvaluator, Number


def accept_any_case(trial: CaseEvaluator) -> Number:
    return 1.0


def measure_answer_lead(trial: CaseEvaluator) -> Number:
    """Measure H1: the answer has the unique top score."""
    return trial.gaps.min()


def measure_distractor_lead(trial: CaseEvaluator) -> Number:
    return -trial.gaps.min()


def measure_printed_h2(trial: CaseEvaluator) -> Number:
    """Measure H2 as min(D_i(0) / d_i) - 1. expm1 keeps the ratio accurate as a gap tends to 0."""
    if not measure_answer_lead(trial) > 0:
        return -1.0
    return (-trial.expm1(-trial.gaps) / trial.gaps).min() * trial.weights[0] - 1


def measure_small_gaps(trial: CaseEvaluator) -> Number:
    """Measure 0 < d_i < ln 2."""
    return min(measure_answer_lead(trial), trial.log(2) - trial.gaps.max())


def _measure_repaired_condition(trial: CaseEvaluator) -> Number:
    """Measure beta d_i < ln(1 + exp(beta copy_bonus)) + beta D_i(0), as the minimum of log(r_i(0) / r_i(1))."""
    first_copy_gain = trial.scaled_bonus + trial.log(1 + trial.exp(-trial.scaled_bonus))
    return first_copy_gain + (trial.leads - trial.gaps).min() * trial.beta


def measure_inside_boundary(trial: CaseEvaluator) -> Number:
    return min(measure_answer_lead(trial), trial.leads.min(), _measure_repaired_condition(trial))


def measure_outside_boundary(trial: CaseEvaluator) -> Number:
    return min(measure_answer_lead(trial), -_measure_repaired_condition(trial))


def measure_safe_coherence(trial: CaseEvaluator) -> Number:
    max_coherence = -trial.expm1(-trial.gaps.min()) / (4 * trial.case.n)
    return min(measure_small_gaps(trial), max_coherence - settings.compute_coherence(trial.case))


def measure_lead_and_nonparallel(trial: CaseEvaluator) -> Number:
    """Measure H1, and the squared length of the part of h(0) that is orthogonal to the answer."""
    if trial.case.gram is None:
        return measure_answer_lead(trial)
    gram = trial.convert_numbers(trial.case.gram)
    distractor_weights = trial.exp((trial.scores[1:] - trial.scores[1:].max()) * trial.beta)
    distractor_sum = gram[:, 1:] @ distractor_weights
    return min(
        measure_answer_lead(trial), distractor_sum[1:] @ distractor_weights - distractor_sum[0] ** 2 / gram[0, 0]
    )


def measure_lead_and_first_gain(trial: CaseEvaluator) -> Number:
    return min(measure_answer_lead(trial), trial.run.gains[0])


def _measure_bridge_lead(trial: CaseEvaluator) -> Number:
    """Measure that trace 1 has the top score, and that the answer is not in the top K."""
    distractor_scores = np.sort(trial.scores[1:])[::-1]
    return min(
        trial.scores[1] - trial.scores[2:].max(), distractor_scores[trial.case.dynamics.top_k - 1] - trial.scores[0]
    )


def measure_hop_premise(trial: CaseEvaluator) -> Number:
    """Measure that the bridge leads, and that the link is not exactly at its threshold."""
    return min(_measure_bridge_lead(trial), abs(_measure_link_excess(trial)))


def measure_min_gain(trial: CaseEvaluator) -> Number:
    return _compute_min(trial.run.gains)


def measure_min_gain_from_step_three(trial: CaseEvaluator) -> Number:
    return _compute_min(trial.run.gains[2:])


def measure_first_step_loss(trial: CaseEvaluator) -> Number:
    return -trial.run.gains[0]


def measure_second_step_loss(trial: CaseEvaluator) -> Number:
    return -trial.run.gains[1]


def measure_lock_in(trial: CaseEvaluator) -> Number:
    """Measure that every step copies the top distractor, and cos < 1/(j+1), whose atanh is log((j+2)/j) / 2."""
    if (trial.run.picked != trial.case.scores[1:].argmax() + 1).any():
        return -1.0
    steps = trial.convert_numbers(np.arange(1.0, trial.case.steps + 1))
    return _compute_min(trial.log((steps + 2) / steps) / 2 - trial.run.alignment[1:])


def measure_rate_bounds(trial: CaseEvaluator) -> Number:
    """Measure 1 < cot * sqrt(n-1) / (j+1) < e."""
    instance_counts = np.arange(2, trial.case.steps + 2)
    ratio = trial.sinh(trial.run.alignment[1:]) / instance_counts * trial.convert_numbers(trial.case.n - 1) ** 0.5
    return _compute_min(np.concatenate([ratio - 1, -ratio + trial.exp(1)]))


def measure_gain_sign_by_rank(trial: CaseEvaluator) -> Number:
    """Measure that rounds that reach the answer's rank raise the cosine, and other rounds that copy lower it."""
    case, top_k = trial.case, trial.case.dynamics.top_k
    rounds = np.arange(case.steps)
    first_rank = rounds * top_k if case.dynamics.backfill else np.zeros_like(rounds)
    rank = (case.scores > case.scores[0]).sum()
    copies_answer = (first_rank <= rank) & (rank < first_rank + top_k)
    return _compute_min((trial.run.gains * np.where(copies_answer, 1, -1))[first_rank < case.n])


def measure_dedup_stall(trial: CaseEvaluator) -> Number:
    """Measure that only round 1 copies traces."""
    picked = trial.run.picked
    return 1.0 if (picked[0] != NO_TRACE).all() and (picked[1:] == NO_TRACE).all() else -1.0


def measure_dedup_ceiling(trial: CaseEvaluator) -> Number:
    """Measure cos(h(j), y) < 2 cos(h(0), y)."""
    cosine = trial.run.cosine
    return _compute_min(-cosine[1:] + 2 * cosine[0])


def measure_hop_prediction(trial: CaseEvaluator) -> Number:
    """Measure the link's distance from its threshold, negated if round 2 contradicts the prediction."""
    if not settings.allows_second_hop(trial.case):
        return -1.0
    return _measure_link_excess(trial) * (1 if (trial.run.picked[1] == 0).any() else -1)


def _measure_link_excess(trial: CaseEvaluator) -> Number:
    competitor_weight = np.sort(trial.weights[2:])[-settings.get_competitor_rank(trial.case)]
    link = 0.0 if trial.case.gram is None else trial.case.gram[0, 1]
    return (trial.weights[0] - competitor_weight) / trial.weights[1] + link


def _compute_min(values: Number) -> Number:
    """Return the minimum of `values`, or NaN if any is NaN. `min` alone would skip an mpmath NaN."""
    return np.nan if (values != values).any() else values.min()
