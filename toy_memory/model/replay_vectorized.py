"""Replay as a batched recurrence on copy counts, in time linear in the number of traces."""

import numpy as np
from numpy.typing import ArrayLike

from toy_memory.model.dynamics import PAPER_DYNAMICS, Dynamics, Trajectory
from toy_memory.validation import ToyInputError, validate_integer, validate_scores, validate_traces


def replay(
    scores: ArrayLike, steps: int = 4, dynamics: Dynamics = PAPER_DYNAMICS, traces: ArrayLike | None = None
) -> Trajectory:
    """Run a batch of memories.

    Parameters
    ----------
    scores
        The query's score for each trace, (..., n). The answer is trace 0.
    steps
        Number of replay steps.
    dynamics
        The update rules.
    traces
        The traces, (n, dim) for all memories or (..., n, dim). None means orthonormal.

    Returns
    -------
    A `Trajectory` with the leading axes of `scores`.
    """
    array = validate_scores(scores)
    *batch, n = array.shape
    dynamics.validate_trace_count(n)
    steps = validate_integer(steps, "steps", 0)
    vectors = None
    if traces is not None:
        vectors = validate_traces(traces)
        if vectors.shape[:-1] not in ((n,), array.shape):
            raise ToyInputError(
                f"traces must have one row for each score, got shape {vectors.shape} for scores of shape {array.shape}"
            )
        vectors = vectors.reshape(-1, *vectors.shape[-2:])
    trajectory, _ = run_recurrence(array.reshape(-1, n), steps, dynamics, vectors)
    return Trajectory(
        trajectory.alignment.reshape(*batch, steps + 1),
        trajectory.answer_weight.reshape(*batch, steps + 1),
        trajectory.picked.reshape(*batch, steps, dynamics.top_k),
    )


def run_recurrence(
    scores: np.ndarray, steps: int, dynamics: Dynamics, traces: np.ndarray | None
) -> tuple[Trajectory, np.ndarray]:
    """Run validated `scores`, (batch, n). Return the trajectory and each selection's lead, (batch, steps)."""
    batch, n = scores.shape
    rows = np.arange(batch)[:, None]
    picked = np.empty((batch, steps, dynamics.top_k), dtype=int)
    selection_leads = np.empty((batch, steps))
    log_multiplier_by_count = _tabulate_log_multipliers(steps + 1, dynamics.beta * dynamics.copy_bonus)
    # The steps reuse these arrays: at large n, the page faults of new ones cost more than the arithmetic.
    # The extra column takes the writes at index NO_TRACE.
    padded_counts, padded_log_multipliers = np.ones((batch, n + 1), dtype=np.int32), np.zeros((batch, n + 1))
    instance_counts, log_multipliers = padded_counts[:, :n], padded_log_multipliers[:, :n]
    logits, log_mass, weights = np.empty((3, batch, n))
    distractor_log_mass, distractor_weights = log_mass[:, 1:], weights[:, 1:]
    # Distractors are scaled by their largest weight, and the answer is stored as log odds against it. No score gap
    # can then underflow the part of the state that sets its angle to the answer.
    log_odds, distractor_parallel, orthogonal_squared, answer_weight = np.zeros((4, steps + 1, batch))
    log_answer_norm: np.ndarray | float = 0.0
    if traces is not None:
        answer_norm = np.linalg.norm(traces[:, 0], axis=-1)
        direction, log_answer_norm = traces[:, 0] / answer_norm[:, None], np.log(answer_norm)

    np.subtract(scores, scores.max(axis=1, keepdims=True), out=logits)
    logits *= dynamics.beta
    ranking, ranking_bonus = scores, dynamics.copy_bonus  # `ranking` orders the originals by this step's attention
    for step in range(steps + 1):
        if step < steps:
            attention = ranking + ranking_bonus * (instance_counts > 1) if ranking_bonus else ranking
            selected, selection_leads[:, step] = dynamics.select_traces(attention, scores, instance_counts)

        np.add(logits, log_multipliers, out=log_mass)
        max_distractor_log_mass = distractor_log_mass.max(axis=1)
        np.subtract(distractor_log_mass, max_distractor_log_mass[:, None], out=distractor_weights)
        np.exp(distractor_weights, out=distractor_weights)
        log_odds[step] = step_log_odds = log_mass[:, 0] - max_distractor_log_mass
        log_total = np.logaddexp(step_log_odds, np.log(distractor_weights.sum(axis=1)))
        answer_weight[step] = weights[:, 0] = np.exp(step_log_odds - log_total)
        if traces is None:
            orthogonal_squared[step] = np.vecdot(distractor_weights, distractor_weights)
        else:
            distractor_sum = (distractor_weights[:, None] @ traces[:, 1:])[:, 0]
            distractor_parallel[step] = parallel = np.vecdot(distractor_sum, direction)
            orthogonal = distractor_sum - parallel[:, None] * direction
            orthogonal_squared[step] = np.vecdot(orthogonal, orthogonal)
        if step == steps:
            break

        picked[:, step] = selected
        padded_counts[rows, selected] = new_counts = padded_counts[rows, selected] + 1
        padded_log_multipliers[rows, selected] = log_multiplier_by_count[new_counts]
        if dynamics.cue == "hidden":
            distractor_weights *= np.exp(-log_total)[:, None]
            overlaps = weights if traces is None else (traces @ (weights[:, None] @ traces).mT)[..., 0]
            np.multiply(overlaps, dynamics.beta, out=logits)
            # Orthonormal overlaps are the weights, whose logarithms keep their order where the weights underflow.
            # Copied traces already lead in them, or back-fill excludes them, so the bonus cannot change the selection.
            ranking, ranking_bonus = (log_mass, 0) if traces is None else (logits, dynamics.beta * dynamics.copy_bonus)

    alignment = _compute_alignment(log_odds + log_answer_norm, distractor_parallel, np.sqrt(orthogonal_squared))
    return Trajectory(alignment.T, answer_weight.T, picked), selection_leads


def _tabulate_log_multipliers(max_count: int, scaled_bonus: float) -> np.ndarray:
    """Compute ln(1 + copies * exp(scaled_bonus)), indexed by the instance count, 1 + copies, up to `max_count`."""
    table = np.zeros(max_count + 1)
    table[2:] = scaled_bonus + np.log(np.arange(1, max_count) + np.exp(-scaled_bonus))
    return table


def _compute_alignment(
    log_answer: np.ndarray, distractor_parallel: np.ndarray, orthogonal_norm: np.ndarray
) -> np.ndarray:
    """Compute atanh(cos) = asinh(cot), where cot = (exp(log_answer) + distractor_parallel) / orthogonal_norm."""
    scale = np.maximum(log_answer, 0)
    parallel = np.exp(log_answer - scale) + distractor_parallel * np.exp(-scale)
    with np.errstate(divide="ignore", invalid="ignore"):
        log_cot = scale + np.log(np.abs(parallel)) - np.log(orthogonal_norm)
    # Beyond e^30, asinh(x) and log(2x) agree to double precision.
    return np.sign(parallel) * (np.arcsinh(np.exp(np.minimum(log_cot, 30))) + np.maximum(log_cot - 30, 0))
