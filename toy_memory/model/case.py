"""`Case`: one memory and its dynamics, the input of every claim."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from toy_memory.model.dynamics import PAPER_DYNAMICS, Dynamics
from toy_memory.model.rotary import KeyMove
from toy_memory.validation import (
    ToyInputError,
    validate_finite,
    validate_integer,
    validate_memory,
    validate_scores,
    validate_traces,
)


@dataclass(frozen=True)
class SlotParameters:
    """The slot model's inputs: the pool's trace indices, its share of attention, and P(trace i is gold)."""

    pool: tuple[int, ...]
    share: float
    belief: tuple[float, ...]

    def select_subset(self, indices: np.ndarray) -> "SlotParameters":
        """Return the parameters of the memory that contains only the traces at `indices`."""
        new_indices = {trace: index for index, trace in enumerate(indices.tolist())}
        pool, belief = (
            [new_indices[trace] for trace in self.pool if trace in new_indices],
            np.array(self.belief)[indices],
        )
        return SlotParameters(tuple(pool), self.share, tuple((belief / belief.sum()).tolist()))


@dataclass(frozen=True, eq=False, init=False)
class Case:
    """One memory, its dynamics, and the number of steps over which a conclusion is checked.

    Parameters
    ----------
    scores
        The query's score for each trace, (n,). The answer is trace 0.
    dynamics
        The update rules.
    steps
        Number of replay steps, at least 3.
    gram
        The traces' inner products, (n, n), or None for orthonormal traces. Unlike vectors, it can state exactly that
        norms are 1 or that cosines are equal, which matters within rounding error of a boundary.
    slot
        Inputs of the slot model. Other claims require None.
    key_move
        Inputs of the claims about RoPE, which read no other field. Other claims require None.
    """

    scores: np.ndarray
    dynamics: Dynamics
    steps: int
    gram: np.ndarray | None
    slot: SlotParameters | None
    key_move: KeyMove | None

    def __init__(
        self,
        scores: ArrayLike,
        dynamics: Dynamics = PAPER_DYNAMICS,
        steps: int = 6,
        gram: ArrayLike | None = None,
        slot: SlotParameters | None = None,
        key_move: KeyMove | None = None,
    ) -> None:
        array = validate_scores(scores).copy()
        if array.ndim != 1:
            raise ToyInputError(f"scores must have shape (n,), got {array.shape}. Build one Case for each memory.")
        dynamics.validate_trace_count(len(array))
        object.__setattr__(self, "scores", array)
        object.__setattr__(self, "dynamics", dynamics)
        object.__setattr__(self, "steps", validate_integer(steps, "steps", 3))  # some claims begin at step 3
        object.__setattr__(self, "gram", None if gram is None else _validate_gram(gram, len(array)))
        object.__setattr__(self, "slot", slot)
        object.__setattr__(self, "key_move", key_move)

    @classmethod
    def from_vectors(
        cls, traces: ArrayLike, query: ArrayLike, dynamics: Dynamics = PAPER_DYNAMICS, steps: int = 6
    ) -> "Case":
        """Build a case from `traces`, (n, dim), and `query`, (dim,). `gram_of` rounds the inner products."""
        traces, query = validate_memory(traces, query)
        return cls(traces @ query, dynamics, steps, gram_of(traces))

    @property
    def n(self) -> int:
        return len(self.scores)

    @cached_property
    def traces(self) -> np.ndarray | None:
        """Vectors, (n, n), whose inner products are `gram`, or None for orthonormal traces."""
        if self.gram is None:
            return None
        try:
            return np.linalg.cholesky(self.gram)
        except np.linalg.LinAlgError:  # the traces are linearly dependent
            eigenvalues, eigenvectors = np.linalg.eigh(self.gram)
            return eigenvectors * np.sqrt(eigenvalues.clip(min=0))

    def validate_unique_top(self) -> None:
        """Raise `ToyInputError` if two traces share the top score."""
        top_indices = np.flatnonzero(self.scores == self.scores.max())
        if len(top_indices) > 1:
            raise ToyInputError(
                f"traces {top_indices[0]} and {top_indices[1]} tie for the top score, {self.scores.max():g}. "
                "This claim requires a unique top score."
            )

    def as_dict(self) -> dict[str, Any]:
        """Convert the case to JSON-compatible data."""
        gram = None if self.gram is None else self.gram.tolist()
        data = {"scores": self.scores.tolist(), "dynamics": asdict(self.dynamics), "steps": self.steps, "gram": gram}
        extensions = {"slot": self.slot, "key_move": self.key_move}
        return data | {name: asdict(value) for name, value in extensions.items() if value}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Case":
        """Build a case from `data` in the format of `as_dict`, such as a verdict's counterexample."""
        slot = SlotParameters(**data["slot"]) if "slot" in data else None
        key_move = KeyMove(**data["key_move"]) if "key_move" in data else None
        return cls(data["scores"], Dynamics(**data["dynamics"]), data["steps"], data["gram"], slot, key_move)


def gram_of(traces: ArrayLike) -> np.ndarray:
    """Compute the inner products, (n, n), of `traces`, (n, dim).

    Cosines and squared norms are rounded to 12 digits, so that the result does not depend on the basis.
    """
    traces = validate_traces(traces)
    squared_norms = np.array([float(f"{value:.11e}") for value in np.square(traces).sum(axis=1)])
    unit_traces = traces / np.linalg.norm(traces, axis=1, keepdims=True)
    return (unit_traces @ unit_traces.T).round(12) * np.sqrt(np.outer(squared_norms, squared_norms))


def _validate_gram(values: ArrayLike, n: int) -> np.ndarray | None:
    gram = validate_finite(values, "gram").copy()
    if gram.shape != (n, n):
        raise ToyInputError(f"gram must have shape {(n, n)} to match scores, got {gram.shape}")
    if not np.array_equal(gram, gram.T):
        asymmetry = np.abs(gram - gram.T).max()
        raise ToyInputError(f"gram must be symmetric, got an asymmetry of {asymmetry:g}. Use gram_of(traces).")
    if np.array_equal(gram, np.eye(n)):
        return None
    squared_norms = gram.diagonal()
    if squared_norms.min() <= 0:
        raise ToyInputError(f"gram must have a positive diagonal, got {squared_norms.min():g}")
    min_eigenvalue = np.linalg.eigvalsh(gram / np.sqrt(np.outer(squared_norms, squared_norms)))[0]
    if min_eigenvalue < -1e-9:
        raise ToyInputError(f"gram must be positive semidefinite, got a normalised eigenvalue of {min_eigenvalue:g}")
    return gram
