"""A replayed copy of a span, with interventions on its text, keys, values, position and gate."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Literal

from recontext.errors import InputError
from recontext.text.spans import Span, attach_label, format_label

CopySource = Literal["computed", "cached", "isolated"]
_SOURCES = ("computed", "cached", "isolated")
_CHOICES = {"keys": _SOURCES, "values": _SOURCES, "position": ("replay", "original")}


@dataclass(frozen=True, init=False)
class EvidenceCopy:
    """An entry of a pool that replays a span with interventions. `EvidenceCopy(span)` gives the results of `span`.

    See docs/interventions.md.

    Args:
        span: The original, a slice of the document.
        text: A counterfactual text, which is replayed instead of the original's. Default: `span.text`.
        keys: The keys that later tokens read: `computed` from the text in the prompt, `cached` by the document's
            prefill, or `isolated`, which are computed from the instruction and the span's passage alone.
        values: The values that later tokens read, with the same choices.
        position: The position to which the keys are rotated: that of the `replay`, or that of the `original`.
        gate: Multiplies later tokens' exponentiated attention scores on the copy. 0 blocks it.
        label: The label to replay before the copy, as text that no edit affects. "" omits it. Default: the span's.

    Raises:
        InputError: An argument is invalid, or a counterfactual `text` has cached or isolated keys or values.
    """

    span: Span
    text: str
    keys: CopySource
    values: CopySource
    position: Literal["replay", "original"]
    gate: float
    label: str | None

    def __init__(
        self,
        span: Span,
        text: str | None = None,
        keys: CopySource = "computed",
        values: CopySource = "computed",
        position: Literal["replay", "original"] = "replay",
        gate: float = 1.0,
        label: str | None = None,
    ) -> None:
        if not isinstance(span, Span):
            raise InputError(f"span must be a Span, not {span!r:.60}. Use Span.of(document.text, start, end).")
        text = span.text if text is None else text
        vars(self).update(span=span, text=text, keys=keys, values=values, position=position, gate=gate, label=label)
        self._validate_fields()

    def _validate_fields(self) -> None:
        if not isinstance(self.text, str) or not self.text.strip():
            raise InputError(f"text must be a non-blank string, not {self.text!r:.60}. To block a copy, use gate=0.")
        if not isinstance(self.label, str | None):
            raise InputError(f"label must be a string, or None for the span's, not {self.label!r:.60}.")
        for name, choices in _CHOICES.items():
            if not isinstance(value := getattr(self, name), str) or value not in choices:
                raise InputError(f"{name} must be {' or '.join(choices)}, not {value!r:.60}.")
        if not isinstance(self.gate, Real) or isinstance(self.gate, bool) or not 0 <= self.gate < math.inf:
            raise InputError(f"gate must be a finite number of at least 0, not {self.gate!r:.60}.")
        if self.has_original_tokens and self.text != self.span.text:
            raise InputError(
                f"text={self.text!r:.60} has no cached or isolated keys and values, because it is not the span's text. "
                f"Got keys={self.keys!r} and values={self.values!r}: leave both 'computed', or omit text."
            )

    @property
    def start(self) -> int:
        """The character offset of the original."""
        return self.span.start

    @property
    def end(self) -> int:
        """The character offset after the original."""
        return self.span.end

    @property
    def labelled_text(self) -> str:
        """The text as it is replayed: after the label, if there is one."""
        return format_label(get_replayed_label(self)) + self.text

    @property
    def dedup_key(self) -> str:
        """See `Span.dedup_key`. It has the original's label, so that a span is not added after its unlabelled copy."""
        return format_label(self.span.label) + self.text

    @property
    def has_original_tokens(self) -> bool:
        """Whether the copy has its original's token ids, because its keys or values are cached or isolated."""
        return self.keys != "computed" or self.values != "computed"

    @property
    def is_edited(self) -> bool:
        """Whether the copy differs from its `text` in the prompt, so that token ids alone do not describe it."""
        return self.has_original_tokens or self.position != "replay" or self.gate != 1


PoolEntry = Span | EvidenceCopy


def get_original_span(entry: PoolEntry) -> Span:
    """Return the span of the document that `entry` replays."""
    return entry.span if isinstance(entry, EvidenceCopy) else entry


def get_replayed_label(entry: PoolEntry) -> str:
    """Return the label that precedes `entry` in a replay."""
    if isinstance(entry, Span):
        return entry.label
    return entry.span.label if entry.label is None else entry.label


def list_edited_copies(pool: Iterable[PoolEntry]) -> dict[int, EvidenceCopy]:
    """Return the entries of `pool` whose keys, values, position or gate are edited, by index."""
    return {index: entry for index, entry in enumerate(pool) if isinstance(entry, EvidenceCopy) and entry.is_edited}


def reject_edited_copies(pool: Iterable[PoolEntry], subject: str) -> None:
    """Raise InputError if `pool` has an edit that text cannot express. `subject` names what uses only its text."""
    if edited_copies := list_edited_copies(pool):
        raise InputError(
            f"pool[{min(edited_copies)}] has edited keys, values, position or gate, which {subject} cannot "
            "apply: it builds its prompt from text alone. Replay the copy as text."
        )


def require_document_span(text: str, span: Span, name: str) -> None:
    """Raise InputError that names the parameter `name`, unless `span` is a slice of the document `text`."""
    if not isinstance(span, Span) or not 0 <= span.start <= span.end or text[span.start : span.end] != span.text:
        raise InputError(
            f"{name} is not a slice of this document: {span!r:.80}. Use Span.of(document.text, start, end), "
            "or EvidenceCopy(span, text=...) to replay another text."
        )


def validate_pool(text: str, pool: Iterable[PoolEntry]) -> list[PoolEntry]:
    """Return `pool` with its labels, or raise InputError unless it lists spans and copies of the document `text`."""
    hint = "Pass a list such as result.pool, or [Span.of(document.text, start, end)]."
    if isinstance(pool, str | bytes | set | frozenset) or not isinstance(pool, Iterable):
        raise InputError(f"pool must be a list of Span or EvidenceCopy objects, not {pool!r:.60}. {hint}")
    entries = list(pool)
    for index, entry in enumerate(entries):
        span = get_original_span(entry)
        if not isinstance(span, Span) or not isinstance(span.text, str) or not span.text.strip():
            raise InputError(f"pool[{index}] must be a Span with text or an EvidenceCopy, not {entry!r:.60}. {hint}")
        require_document_span(text, span, f"pool[{index}]")
        if (labelled_span := attach_label(text, span)) is not span:
            entries[index] = replace(entry, span=labelled_span) if isinstance(entry, EvidenceCopy) else labelled_span
    return entries
