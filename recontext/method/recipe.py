"""The hyperparameters of evidence replay."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Literal

from recontext.engine import Head
from recontext.errors import InputError
from recontext.immutable import freeze
from recontext.method.defaults import CUE_WINDOW, DECAY, SHORTLIST, SPAN_TOKENS, TOP_K
from recontext.method.head_set import HeadSet
from recontext.method.selector_query import Selector
from recontext.text.evidence_copy import EvidenceCopy, PoolEntry
from recontext.text.spans import Span

_INTEGER_MINIMUMS = {"rounds": 0, "top_k": 1, "cue_window": 1, "span_tokens": 1, "pool_tokens": 0}
_OPTIONAL_INTEGERS = ("top_k", "pool_tokens")
_CHOICES = {
    "source": ("context", "prompt"),
    "cue": ("last", "question"),
    "order": ("document", "best_last"),
    "replay": ("text", "cached", "isolated"),
}


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters of evidence replay. The defaults are the paper's method, and `Recipe(rounds=0)` is vanilla.

    Raises:
        InputError: A field is out of range, or has no effect with the other fields' values.
    """

    rounds: int = 2
    """The number of rounds of replay, R."""
    top_k: int | None = TOP_K
    """The number of tokens selected in each round, K; with a `selector`, the number of spans. None sets no limit."""
    top_p: float | None = None
    """Select the fewest tokens whose relevance sums to this fraction. With `top_k`, both limits apply."""
    cue_window: int = CUE_WINDOW
    """The number of tokens at the end of the prompt that are cues."""
    decay: float = DECAY
    """The weight of the relevance accumulated from earlier cues, relative to the next cue's attention."""
    heads: Sequence[Head] | HeadSet | None = None
    """The (layer, head) pairs whose attention is read. Default: the backbone's head set."""
    source: Literal["context", "prompt"] = "context"
    """With `prompt`, tokens of the pool and the question also compete for the top K, but yield no evidence."""
    backfill: bool = False
    """Select one more token for each of the top K that yielded no new sentence."""
    span_tokens: int = SPAN_TOKENS
    """The maximum number of tokens in a span. A longer sentence is split."""
    pool_tokens: int | None = None
    """The maximum number of tokens that replay adds. Default: the model's window minus the prompt and the answer."""
    selector: Selector | None = None
    """A function from a `Query` to ranked spans, which replaces the paper's selection."""
    order: Literal["document", "best_last"] = "document"
    """The order in which a round's spans are appended to the pool."""
    cue: Literal["last", "question"] = "last"
    """With `question`, relevance is the mean over the question's tokens instead of the decayed window."""
    replay: Literal["text", "cached", "isolated"] = "text"
    """The keys and values of a replayed span: computed from its text, the prefill's, or those of its passage alone."""
    readout_compression: float = 1
    """In the pass that reads attention over the document, distances beyond 256 tokens are divided by this."""
    replay_labels: bool = True
    """Replay each span after its label, such as its speaker or its file and line. Plain text has no labels."""

    def __post_init__(self) -> None:
        self._validate_ranges()
        self._validate_selection()
        object.__setattr__(self, "heads", freeze(self.heads))

    def _validate_ranges(self) -> None:
        for name, minimum in _INTEGER_MINIMUMS.items():
            value = getattr(self, name)
            if value is None and name in _OPTIONAL_INTEGERS:
                continue
            if not isinstance(value, Integral) or int(value) < minimum:
                raise InputError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {self.top_p}.")
        if not 0 <= self.decay < math.inf:
            raise InputError(f"decay must be finite and at least 0, not {self.decay}.")
        compression = self.readout_compression
        if isinstance(compression, bool) or not isinstance(compression, Real) or not 1 <= compression < math.inf:
            raise InputError(f"readout_compression must be a finite number of at least 1, not {compression!r}.")
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"{name} must be {' or '.join(choices)}, not {value!r}.")

    def _validate_selection(self) -> None:
        if self.selector is None:
            if self.top_k is None and self.top_p is None:
                raise InputError("top_k and top_p are both None, and there is no selector. Set top_k, top_p or both.")
            return
        if not callable(self.selector):
            raise InputError(f"selector must be a function that takes a Query, not {self.selector!r:.60}.")
        if self.top_p is not None or self.backfill or self.source != "context":
            raise InputError(
                "top_p, backfill and source configure the paper's selection, which a selector replaces. Got "
                f"top_p={self.top_p}, backfill={self.backfill}, source={self.source!r}; leave them at their defaults."
            )

    def create_pool_entry(self, span: Span) -> PoolEntry:
        """Return `span`, or its copy if the recipe replays cached or isolated keys and values or omits its label."""
        label = "" if span.label and not self.replay_labels else None
        if self.replay == "text":
            return span if label is None else EvidenceCopy(span, label=label)
        return EvidenceCopy(span, keys=self.replay, values=self.replay, label=label)

    @classmethod
    def focused(
        cls,
        without: str | None = None,
        *,
        shortlist: int = SHORTLIST,
        both_cues: bool = False,
        bridge: bool = False,
        **changes: Any,
    ) -> "Recipe":
        """Create the `focused` recipe, which reranks a shortlist of sentences in a short context.

        See docs/focused.md.

        Args:
            without: A component to ablate: `reread`, `attention`, `question`, `null`, `words` or `passage`.
            shortlist: The number of sentences to rerank.
            both_cues: Whether the shortlist uses the attention from the prompt's last tokens, besides the question's.
            bridge: Whether a round searches outside the pool's passages for what the pool's last span refers to.
            **changes: Other fields of the recipe.

        Returns:
            A recipe that by default replays the best two sentences in one round, with the best last. With `bridge` it
            has two rounds.

        Raises:
            InputError: An argument is invalid, or `shortlist` is set although `without` disables reranking.
        """
        from recontext.method.focused import FocusedSelector  # Deferred, because it imports torch.

        selector = FocusedSelector(without, shortlist, both_cues, bridge)
        return replace(cls(rounds=2 if bridge else 1, top_k=2, order="best_last", selector=selector), **changes)
