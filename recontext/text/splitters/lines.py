"""Splitting between lines, which the other splitters build on."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping

from recontext.text.spans import Span

_MAX_LABEL_CHARACTERS = 400


def shorten_label(label: str) -> str:
    """Return `label`, or its start and an ellipsis. Every span repeats its label, and the document has all of it."""
    return label if len(label) <= _MAX_LABEL_CHARACTERS else label[:_MAX_LABEL_CHARACTERS] + "…"


def find_line_starts(text: str, line_ending: str = r"\r\n?|\n") -> list[int]:
    """Return the offset of each line of `text`, followed by `len(text)`. `line_ending` is a regular expression."""
    return [0, *(match.end() for match in re.finditer(line_ending, text)), len(text)]


def split_at_labelled_offsets(text: str, labels: Mapping[int, str]) -> Iterator[Span]:
    """Yield the non-blank spans that cover `text` and start at 0 and at the keys of `labels`, with those labels."""
    for start, end in itertools.pairwise(sorted({0, *labels, len(text)})):
        if (span := Span.of(text, start, end)).text:
            yield Span(span.start, span.end, span.text, labels.get(start, ""))


def _split_at_offsets(text: str, offsets: Iterable[int]) -> list[Span]:
    return list(split_at_labelled_offsets(text, dict.fromkeys(offsets, "")))


def split_lines(text: str) -> list[Span]:
    """Split `text` into its non-blank lines."""
    return _split_at_offsets(text, find_line_starts(text))


def split_blocks(text: str) -> list[Span]:
    """Split `text` at blank lines."""
    return _split_at_offsets(text, (match.end() for match in re.finditer(r"\n[^\S\n]*\n", text)))
