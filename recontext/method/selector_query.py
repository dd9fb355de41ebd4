"""The selector interface: a function from a `Query` to ranked spans."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from recontext.engine import Head
from recontext.errors import InputError
from recontext.method.head_set import HeadSet
from recontext.text.evidence_copy import PoolEntry
from recontext.text.prompt import CandidateSpans
from recontext.text.spans import Span

if TYPE_CHECKING:  # These import torch, which creating a Recipe must not.
    from recontext.method.document_context import DocumentContext
    from recontext.method.head_resolver import HeadResolver


@dataclass
class Query:
    """The input of a selector in one round."""

    document: "DocumentContext"
    """The `Document` that the question is about."""
    question: str
    pool: list[PoolEntry]
    """The evidence of earlier rounds. The list is read-only."""
    span_tokens: int
    """The recipe's maximum span length."""
    heads: Sequence[Head] | HeadSet | None
    """The recipe's `heads`, which `head_resolver` resolves."""
    head_resolver: "HeadResolver" = field(repr=False)
    relevance: np.ndarray | None = None
    """[prefix token]: an optional output of the selector, with which the evidence view is shaded."""
    sequence: int = 0
    """The index of the question in its call, for `Context.mark_sequence`."""
    readout_compression: float = 1
    """The recipe's `readout_compression`, for a selector that reads attention over the document."""

    @property
    def candidates(self) -> CandidateSpans:
        """Return the document's sentences with their token alignment."""
        return self.document.prompt.candidates(self.span_tokens)

    @property
    def sentences(self) -> list[Span]:
        """Return the document's sentences, in order. The list is shared and read-only."""
        return self.candidates.spans

    def ranked(self, scores: Sequence[float] | np.ndarray) -> list[Span]:
        """Sort the sentences by score.

        Args:
            scores: [sentence], one score for each of `sentences`.

        Returns:
            The sentences by descending score. Ties keep document order.

        Raises:
            InputError: `scores` has the wrong length or contains a NaN.
        """
        sentences = self.sentences
        values = np.asarray(scores, dtype=float)
        if len(values) != len(sentences):
            raise InputError(
                f"The selector gave {len(values)} scores for {len(sentences)} sentences. "
                "Pass one score for each of query.sentences."
            )
        if np.isnan(values).any():
            raise InputError(f"The selector gave a score that is not a number: scores[{np.isnan(values).argmax()}].")
        return [sentences[index] for index in np.argsort(-values, kind="stable")]


Selector = Callable[[Query], Iterable[Span]]
"""A function that returns slices of the document for one round, best first."""


class BatchSelector(ABC):
    """A selector that runs the model, and therefore takes all of a round's queries about one document as a batch."""

    @abstractmethod
    def rank_spans(self, queries: Sequence[Query]) -> list[list[Span]]:
        """Return slices of the document for each of `queries`, best first."""

    def __call__(self, query: Query) -> list[Span]:
        return self.rank_spans([query])[0]
