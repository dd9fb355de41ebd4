"""The effect of every sentence and replayed copy, through every head, on an answer."""

from dataclasses import dataclass, field

import numpy as np

from recontext.text.spans import Span


@dataclass(frozen=True)
class Attribution:
    """The result of `Document.attribution`. A positive score means that more attention there favours the answer."""

    sentences: list[Span] = field(repr=False)
    """The document's sentences, in order."""
    scores: np.ndarray = field(repr=False)
    """[layer, head, sentence]: d logprob / d b, where b is added to that head's attention scores on that sentence."""
    logprob: float
    """The mean log-probability of the answer's tokens."""
    copy_scores: np.ndarray = field(repr=False)
    """[layer, head, copy]: d logprob / d b, where b is added to later tokens' scores on that entry of the pool."""

    @property
    def by_sentence(self) -> np.ndarray:
        """Sum `scores` over all heads into [sentence]: to first order, the drop in `logprob` from blocking each."""
        return self.scores.sum((0, 1))

    @property
    def by_copy(self) -> np.ndarray:
        """Sum `copy_scores` over all heads into [copy]: d logprob / d ln t, where t is that copy's gate."""
        return self.copy_scores.sum((0, 1))

    def strongest(self, count: int = 5) -> list[int]:
        """Rank sentences by the magnitude of their effect.

        Args:
            count: The maximum number of sentences to return.

        Returns:
            Indices into `sentences`, by descending absolute value of `by_sentence`.
        """
        return np.argsort(-np.abs(self.by_sentence), kind="stable")[:count].tolist()
