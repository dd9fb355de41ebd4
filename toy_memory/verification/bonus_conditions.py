"""Premises and outcomes of the claims about the copy bonus, and about its origin in RoPE.

Equations, and inequalities that can be tight, are true within `TOLERANCE`. Their margin is 1 minus the violation in
units of that tolerance.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps

import numpy as np

from toy_memory.model import boundaries, rotary
from toy_memory.model.rotary import KeyMove
from toy_memory.verification.case_evaluator import CaseEvaluator, Condition, Number

TOLERANCE = 1e-9


def _measure_violation(violation: Number) -> Number:
    return 1 - violation / TOLERANCE


def measure_diminishing_returns(trial: CaseEvaluator) -> Number:
    """Measure that copy 1 adds ln(1 + exp(beta copy_bonus)) to the answer's log-odds, and copy j under ln(j/(j-1)).

    With the query cue and orthonormal traces, the log of the cotangent changes as the log-odds do. Unlike the
    answer's weight, it does not round to a constant when the gaps are large.
    """
    if trial.case.gram is not None:
        return -1.0
    increments = np.diff(trial.log(trial.sinh(trial.run.alignment)))
    copy_numbers = trial.convert_numbers(np.arange(2.0, trial.case.steps + 1))
    return min(
        (trial.log(copy_numbers / (copy_numbers - 1)) - increments[1:]).min(),
        increments.min(),
        _measure_violation(abs(increments[0] - trial.log(1 + trial.exp(trial.scaled_bonus)))),
    )


def measure_small_second_copy(trial: CaseEvaluator) -> Number:
    """Measure that step 2 multiplies the odds of the answer's weight by less than 2."""
    first_weight, second_weight = trial.run.answer_weight[1:3]
    return 2 * first_weight * (1 - second_weight) - second_weight * (1 - first_weight)


def measure_trace_outside_pool(trial: CaseEvaluator) -> Number:
    """Measure that some trace scores less than each of the top K, so that a miss is possible."""
    sorted_scores = np.sort(trial.scores)
    return sorted_scores[-trial.case.dynamics.top_k] - sorted_scores[0]


def measure_break_even_hit_rate(trial: CaseEvaluator) -> Number:
    """Measure `compute_break_even_hit_rate` against two runs, in which the answer is inside and outside the pool.

    The hit rate must also exceed its value with no bonus, which must exceed the pool's attention.
    """
    case = trial.case
    if case.gram is not None:
        return -1.0
    ranking = np.argsort(-case.scores, kind="stable")
    gains = []
    for answer_index in ranking[0], ranking[-1]:
        permuted_case = replace(case, scores=np.roll(case.scores, -answer_index), steps=3)
        before, after = CaseEvaluator(permuted_case, trial.exact).run.answer_weight[:2]
        gains.append(trial.log(after / before))
    hit_gain, miss_gain = gains
    pool_attention = min(float(trial.weights[ranking[: case.dynamics.top_k]].sum()), 1)
    hit_rate, paper_hit_rate = (
        boundaries.compute_break_even_hit_rate(pool_attention, bonus) for bonus in (float(trial.scaled_bonus), 0)
    )
    mean_gain = hit_rate * hit_gain + (1 - hit_rate) * miss_gain
    violation = max(abs(mean_gain), paper_hit_rate - hit_rate, pool_attention - paper_hit_rate)
    return min(hit_gain - miss_gain, _measure_violation(violation))


def make_key_move_condition(measure: Callable[[KeyMove], float]) -> Condition:
    """Convert `measure(key_move)` to a float64 condition, which is false for a case with no key move."""

    @wraps(measure)
    def evaluate_case(trial: CaseEvaluator) -> float:
        return -1.0 if trial.case.key_move is None else float(measure(trial.case.key_move))

    return evaluate_case


def _compute_bonus(move: KeyMove) -> float:
    return float(rotary.compute_rope_bonus(move.query, move.key, move.frequencies, move.distance, move.new_distance))


def _rotate_vector(vector: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Rotate each pair of `vector` by its entry of `angles`, in real arithmetic."""
    first, second, unrotated = np.split(vector, [len(angles), 2 * len(angles)])
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate([first * cos - second * sin, first * sin + second * cos, unrotated])


@make_key_move_condition
def measure_rope_formula(move: KeyMove) -> float:
    """Measure `compute_rope_bonus` against explicit rotations of the query and the key to absolute positions."""
    query, key, frequencies = np.array(move.query), np.array(move.key), np.array(move.frequencies)
    query_position = max(move.distance, move.new_distance) + 1
    old_key, new_key = (
        _rotate_vector(key, frequencies * (query_position - distance))
        for distance in (move.distance, move.new_distance)
    )
    expected = _rotate_vector(query, frequencies * query_position) @ (new_key - old_key)
    return _measure_violation(abs(_compute_bonus(move) - expected) / (1 + np.linalg.norm(query) * np.linalg.norm(key)))


@make_key_move_condition
def measure_rope_bound(move: KeyMove) -> float:
    """Measure |bonus| <= sum of A_f min(2, theta_f |x - x'|). The bound is 0 for a head with no RoPE."""
    pair_count = len(move.frequencies)
    query_norms, key_norms = (
        np.hypot(vector[:pair_count], vector[pair_count : 2 * pair_count]) for vector in (move.query, move.key)
    )
    angle_changes = np.abs(move.frequencies) * abs(move.distance - move.new_distance)
    return _measure_violation(abs(_compute_bonus(move)) - (query_norms * key_norms) @ np.minimum(2, angle_changes))


@make_key_move_condition
def measure_nearer_matching_key(move: KeyMove) -> float:
    """Measure that the key equals the query, and moves nearer to it."""
    return move.distance - move.new_distance if np.array_equal(move.query, move.key) else -1


@make_key_move_condition
def measure_nonnegative_bonus(move: KeyMove) -> float:
    return TOLERANCE + _compute_bonus(move)
