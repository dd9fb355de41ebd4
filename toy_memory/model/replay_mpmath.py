"""The recurrence in arbitrary precision, for cases that double precision cannot decide."""

import mpmath
import numpy as np

from toy_memory.model.case import Case
from toy_memory.model.dynamics import NO_TRACE, Trajectory

MAX_DIGITS = 2000

to_mpf = np.frompyfunc(mpmath.mpf, 1, 1)


def compute_required_digits(case: Case) -> int:
    """Compute the digits that resolve the closest two scores of `case` and the square of its smallest weight."""
    beta, differences = case.dynamics.beta, np.diff(np.unique(case.scores))
    separation_digits = -np.log10(differences.min(initial=1)) - min(np.log10(beta), 0)
    return int(min(50 + separation_digits + beta * (differences.sum() + case.dynamics.copy_bonus), MAX_DIGITS))


def replay_in_mpmath(case: Case) -> Trajectory:
    """Run `case` at mpmath's current precision, and return a trajectory of mpmath numbers."""
    exp = np.frompyfunc(mpmath.exp, 1, 1)
    dynamics = case.dynamics
    gram = None if case.gram is None else to_mpf(case.gram)
    instance_counts = np.ones(case.n, dtype=int)
    bonus = mpmath.mpf(dynamics.copy_bonus)
    copy_weight = mpmath.exp(bonus * dynamics.beta)
    logits = attention = to_mpf(case.scores)
    alignment, answer_weight, picked = [], [], []
    for step in range(case.steps + 1):
        if step:
            selected = dynamics.select_traces(attention[None], case.scores[None], instance_counts[None])[0][0]
            instance_counts[selected[selected != NO_TRACE]] += 1
            picked.append(selected)
        attention, weights, copied = logits.copy(), exp(logits * dynamics.beta), instance_counts > 1
        attention[copied] += bonus
        weights[copied] *= (instance_counts[copied] - 1) * copy_weight + 1
        weights = weights / weights.sum()
        answer_weight.append(weights[0])

        distractor_weights = weights[1:]
        if gram is None:
            overlaps, parallel, orthogonal_squared = weights, weights[0], distractor_weights @ distractor_weights
        else:
            distractor_sum = gram[:, 1:] @ distractor_weights
            overlaps = distractor_sum + gram[:, 0] * weights[0]
            parallel = overlaps[0] / mpmath.sqrt(gram[0, 0])
            orthogonal_squared = distractor_sum[1:] @ distractor_weights - distractor_sum[0] ** 2 / gram[0, 0]
        alignment.append(
            mpmath.asinh(parallel / mpmath.sqrt(orthogonal_squared))
            if orthogonal_squared > 0
            else parallel * mpmath.inf
        )
        if dynamics.cue == "hidden":
            logits = overlaps
    return Trajectory(np.array(alignment), np.array(answer_weight), np.array(picked))
