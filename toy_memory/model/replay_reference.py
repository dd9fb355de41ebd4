"""Reference implementation of replay, as in the paper: explicit vectors and a growing sequence.

It shares no arithmetic and no selection code with the recurrence, so that tests can compare the two.
"""

import numpy as np
from numpy.typing import ArrayLike

from toy_memory.model.dynamics import NO_TRACE, PAPER_DYNAMICS, Dynamics, Trajectory
from toy_memory.validation import validate_integer, validate_memory


def replay_vectors(
    traces: ArrayLike, query: ArrayLike, steps: int = 4, dynamics: Dynamics = PAPER_DYNAMICS
) -> Trajectory:
    """Run one memory with explicit vectors, in any basis.

    Parameters
    ----------
    traces
        The traces, (n, dim). The answer is trace 0.
    query
        The query, (dim,).
    steps
        Number of replay steps.
    dynamics
        The update rules.

    Returns
    -------
    A `Trajectory` with no batch axis.
    """
    traces, query = validate_memory(traces, query)
    dynamics.validate_trace_count(len(traces))
    answer = traces[0] / np.linalg.norm(traces[0])
    scores = traces @ query
    sequence = list(range(len(traces)))
    picked = np.full((validate_integer(steps, "steps", 0), dynamics.top_k), NO_TRACE)
    alignment, answer_weight = [], []

    cue = query
    for step in range(steps + 1):
        sequence_vectors = traces[sequence]
        is_copy = np.arange(len(sequence)) >= len(traces)
        logits = dynamics.beta * (sequence_vectors @ cue + dynamics.copy_bonus * is_copy)
        attention = np.exp(logits - logits.max())
        attention /= attention.sum()
        hidden = attention @ sequence_vectors

        parallel = hidden @ answer
        with np.errstate(divide="ignore", invalid="ignore"):
            alignment.append(np.arcsinh(parallel / np.linalg.norm(hidden - parallel * answer)))
        answer_weight.append(attention[np.equal(sequence, 0)].sum())
        if step == steps:
            break

        # A trace ranks where its most attended instance does.
        positions = sorted(range(len(sequence)), key=lambda index: (-attention[index], -scores[sequence[index]]))
        ranking = list(dict.fromkeys(sequence[position] for position in positions))
        pool = set(sequence[len(traces) :])
        if dynamics.backfill:
            ranking = [trace for trace in ranking if trace not in pool]
        for rank, trace in enumerate(ranking[: dynamics.top_k]):
            if not (dynamics.dedup and trace in pool):
                sequence.append(trace)
                picked[step, rank] = trace
        if dynamics.cue == "hidden":
            cue = hidden
    return Trajectory(np.array(alignment), np.array(answer_weight), picked)
