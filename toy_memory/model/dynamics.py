"""`Dynamics`, the update rules of replay, and `Trajectory`, the result of a run."""

from dataclasses import dataclass
from numbers import Real
from typing import Literal

import mpmath
import numpy as np

from toy_memory.validation import MAX_MAGNITUDE, ToyInputError, validate_copy_bonus, validate_integer

Cue = Literal["hidden", "query"]
NO_TRACE = -1


@dataclass(frozen=True)
class Dynamics:
    """The rules by which a memory is read and extended. The defaults are the paper's toy.

    Parameters
    ----------
    cue
        The vector that attends from step 1 on: the previous hidden state, or the query.
    beta
        Inverse temperature of every softmax.
    top_k
        Distinct traces selected at each step.
    dedup
        Drop a selected trace that has been copied before, as the evidence pool does.
    backfill
        With dedup, replace the dropped traces with the next best.
    copy_bonus
        Added to the score of each copy, before the product with `beta`. At least 0.
    """

    cue: Cue = "hidden"
    beta: float = 1.0
    top_k: int = 1
    dedup: bool = False
    backfill: bool = False
    copy_bonus: float = 0.0

    def __post_init__(self) -> None:
        if self.cue not in ("hidden", "query"):
            raise ToyInputError(f"cue must be 'hidden' or 'query', got {self.cue!r}")
        if not (isinstance(self.beta, Real) and 0 < self.beta <= MAX_MAGNITUDE):
            raise ToyInputError(f"beta must be positive and finite, got {self.beta!r}")
        validate_integer(self.top_k, "top_k", 1)
        if self.backfill and not self.dedup:
            raise ToyInputError("backfill=True requires dedup=True, got dedup=False")
        validate_copy_bonus(self.copy_bonus)

    def validate_trace_count(self, n: int) -> None:
        """Raise `ToyInputError` if `top_k` exceeds the trace count `n`."""
        if self.top_k > n:
            raise ToyInputError(f"top_k must be at most the number of traces, {n}, got {self.top_k}")

    def select_traces(
        self, attention: np.ndarray, scores: np.ndarray, instance_counts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Select the traces to copy in one step.

        Ties go to the higher query score and only then to the lower index, so that a tie caused by rounding does not
        favour the answer.

        Parameters
        ----------
        attention
            Any increasing function of the attention on each trace's most attended instance, (batch, n).
        scores
            The query's scores, (batch, n).
        instance_counts
            One plus the number of copies of each trace, (batch, n).

        Returns
        -------
        The selected indices, (batch, top_k), with `NO_TRACE` where dedup drops one; and the lead of the last selected
        trace over the best unselected one, (batch,).
        """
        rows = np.arange(len(attention))
        remaining = np.where(instance_counts > 1, -np.inf, attention) if self.backfill else attention.copy()
        picked = np.empty((len(rows), self.top_k), dtype=int)
        for rank in range(self.top_k):
            selected = remaining.argmax(axis=1)
            max_attention = remaining[rows, selected]
            remaining[rows, selected] = -np.inf
            runner_up_attention = remaining.max(axis=1)
            if np.count_nonzero(runner_up_attention == max_attention):
                remaining[rows, selected] = max_attention
                selected = np.where(remaining == max_attention[:, None], scores, -np.inf).argmax(axis=1)
                remaining[rows, selected] = -np.inf
            if self.dedup:
                selected[(instance_counts[rows, selected] > 1) | (max_attention == -np.inf)] = NO_TRACE
            picked[:, rank] = selected
        if self.backfill:
            max_attention = np.where(max_attention == -np.inf, 0, max_attention)
        return picked, max_attention - runner_up_attention


PAPER_DYNAMICS = Dynamics()


@dataclass(frozen=True, eq=False)
class Trajectory:
    """A run of one memory, or of many along the leading axes. The answer is trace 0.

    Attributes
    ----------
    alignment
        atanh of the cosine between hidden state and answer, (..., steps + 1). It orders states as the cosine does,
        and still distinguishes them where the cosine has rounded to 1.
    answer_weight
        Attention on all copies of the answer, (..., steps + 1).
    picked
        The traces copied at steps 1 and later, (..., steps, top_k); -1 where dedup dropped a trace.
    """

    alignment: np.ndarray
    answer_weight: np.ndarray
    picked: np.ndarray

    @property
    def cosine(self) -> np.ndarray:
        is_exact = self.alignment.dtype == object
        return np.frompyfunc(mpmath.tanh, 1, 1)(self.alignment) if is_exact else np.tanh(self.alignment)

    @property
    def gains(self) -> np.ndarray:
        """The change in alignment at steps 1 and later; NaN while the state is parallel to the answer."""
        with np.errstate(invalid="ignore"):
            return np.diff(self.alignment, axis=-1)

    @property
    def monotone(self) -> np.ndarray:
        """True where every step improves, in float64. `Claim.conclusion` also decides near-ties."""
        return np.asarray((self.gains > 0).all(axis=-1))
