"""A document's text, with the extent and the label of each of its segments."""

import re
from bisect import bisect_right
from collections.abc import Iterable
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple, Self

_get_start = attrgetter("start")


class Chunk(NamedTuple):
    """A part of a segment that a splitter returned. Its offsets are into the document."""

    start: int
    end: int
    label: str
    """Follows the segment's label: a heading, a table's header row or an enclosing definition."""


class SegmentExtent(NamedTuple):
    """The location of a segment's text in the document. It excludes the label that precedes the text."""

    start: int
    end: int
    label: str
    first_line: int | None
    """The line number of `start` in its file, if labels cite lines."""
    chunks: tuple[Chunk, ...] | None
    """The splitter's output in document order, or None to split into sentences."""


class SegmentedText(str):
    """The text that the model reads. `join_segments` creates it, and it can be used wherever a document's text can.

    It compares, hashes and slices as the plain string.
    """

    extents: tuple[SegmentExtent, ...]

    def __new__(cls, text: str, extents: Iterable[SegmentExtent] = ()) -> Self:
        """Attach `extents`, which are in document order, to `text`."""
        instance = super().__new__(cls, text)
        instance.extents = tuple(extents)
        return instance

    @cached_property
    def _line_starts(self) -> list[int]:
        return [match.end() for match in re.finditer("\n", self)]

    def get_label(self, offset: int) -> str:
        """Return the label of a span that starts at `offset`, or "" if `offset` is in no segment's text."""
        extent = _find_containing(self.extents, offset)
        if extent is None:
            return ""
        label = extent.label
        if extent.first_line is not None:
            line_count = bisect_right(self._line_starts, offset) - bisect_right(self._line_starts, extent.start)
            label = f"{label}:{extent.first_line + line_count}" if label else f"line {extent.first_line + line_count}"
        chunk = _find_containing(extent.chunks or (), offset)
        return ", ".join(filter(None, (label, chunk and chunk.label)))


def _find_containing[T: (Chunk, SegmentExtent)](ranges: tuple[T, ...], offset: int) -> T | None:
    index = bisect_right(ranges, offset, key=_get_start) - 1
    return ranges[index] if index >= 0 and offset < ranges[index].end else None


def get_extents(text: str) -> tuple[SegmentExtent, ...]:
    """Return the extents of the segments of `text`. A plain string is one segment with no label."""
    return text.extents if isinstance(text, SegmentedText) else (SegmentExtent(0, len(text), "", None, None),)


def get_label(text: str, offset: int) -> str:
    """Return the label of a span of `text` that starts at `offset`. A plain string has no labels."""
    return text.get_label(offset) if isinstance(text, SegmentedText) else ""


def serialize_extents(text: str) -> dict[str, Any]:
    """Return the JSON fields from which `restore_extents` restores the segments of `text`: none for a plain string."""
    return {"segments": text.extents} if isinstance(text, SegmentedText) else {}


def restore_extents(text: str, fields: dict[str, Any]) -> str:
    """Return `text` with the segments that `serialize_extents` put in `fields`."""
    if "segments" not in fields:
        return text
    extents = [SegmentExtent(*values) for values in fields["segments"]]
    return SegmentedText(text, (_restore_chunks(extent) for extent in extents))


def _restore_chunks(extent: SegmentExtent) -> SegmentExtent:
    return extent if extent.chunks is None else extent._replace(chunks=tuple(map(Chunk._make, extent.chunks)))
