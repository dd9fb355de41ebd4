"""`Segment`, a labelled part of a document, and the text that a list of segments forms."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass

from recontext.errors import InputError
from recontext.text.segmented_text import Chunk, SegmentedText, SegmentExtent, get_extents
from recontext.text.spans import Span

Splitter = Callable[[str], Iterable[str | Span]]
"""Takes a segment's text, and returns its parts in order: substrings, or spans whose labels extend the segment's."""

_SEPARATOR = "\n\n"
_MAX_LABEL_CHARACTERS = 2000


@dataclass(frozen=True)
class Segment:
    """A part of a document, such as a message or a file. No span crosses it. See docs/contexts.md.

    Raises:
        InputError: A field has the wrong type, or `label` has over 2,000 characters.
    """

    text: str
    label: str = ""
    """Precedes the text in the document, and each of its spans in a replay. It is put on one line."""
    _: KW_ONLY
    splitter: Splitter | None = None
    """Splits the text into the spans that can be replayed. Default: sentences."""
    first_line: int | None = None
    """The line number of the text's start. If it is set, a span's label cites its line: `config.py:12`."""

    def __post_init__(self) -> None:
        for name in ("text", "label"):
            if not isinstance(value := getattr(self, name), str):
                raise InputError(f"A segment's {name} must be a string, not {value!r:.60}.")
        if len(self.label) > _MAX_LABEL_CHARACTERS:
            raise InputError(
                f"label has {len(self.label)} characters, and the limit is {_MAX_LABEL_CHARACTERS}, since each span "
                f"repeats it: {self.label!r:.60}. The arguments are Segment(text, label)."
            )
        if self.splitter is not None and not callable(self.splitter):
            raise InputError(f"splitter must be a function that takes a text, or None, not {self.splitter!r:.60}.")
        if self.first_line is not None and (type(self.first_line) is not int or self.first_line < 1):
            raise InputError(f"first_line must be an integer of at least 1, or None, not {self.first_line!r:.60}.")
        object.__setattr__(self, "label", _collapse_whitespace(self.label))


DocumentSource = str | Segment | Iterable[Segment | str]


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def join_segments(segments: Iterable[Segment | str], after: str = "") -> SegmentedText:
    """Build a document's text: each segment after its label, with a blank line between two.

    Args:
        segments: The segments. A string is one with no label, and one with a blank text is omitted.
        after: The text, plain or segmented, that they extend.

    Returns:
        The text, whose spans have labels. It can be an `Item.context`, or the text of a `Document`.

    Raises:
        InputError: An element is not a segment, or a splitter's output is invalid.
    """
    parts = [after] if after else []
    extents = list(get_extents(after)) if after else []
    length = len(after)
    for segment in _validate_segments(segments):
        if not segment.text.strip():
            continue
        header = (_SEPARATOR if parts else "") + _format_header(segment)
        start = length + len(header)
        length = start + len(segment.text)
        chunks = tuple(_iterate_chunks(segment, start)) if segment.splitter else None
        extents.append(SegmentExtent(start, length, segment.label, segment.first_line, chunks))
        parts += [header, segment.text]
    return SegmentedText("".join(parts), extents)


def build_document_text(source: DocumentSource) -> str:
    """Return the text of `source`, which is a string, a segment or a list of segments."""
    return source if isinstance(source, str) else join_segments([source] if isinstance(source, Segment) else source)


def extend_document_text(text: str, source: DocumentSource) -> str:
    """Return `text` followed by `source`. Two plain strings are concatenated, and anything else is a new segment."""
    if isinstance(source, str) and not isinstance(source, SegmentedText) and not isinstance(text, SegmentedText):
        return text + source
    return join_segments([source] if isinstance(source, Segment | str) else source, after=text)


def _validate_segments(segments: object) -> Iterator[Segment]:
    if isinstance(segments, str | bytes | dict | set | frozenset) or not isinstance(segments, Iterable):
        raise InputError(
            f"A document must be a string or a list of Segment objects, not {segments!r:.60}. "
            "For a path, use read_files."
        )
    for index, segment in enumerate(segments):
        if isinstance(segment, SegmentedText):
            raise InputError(f"segments[{index}] is the text of joined segments. Pass those segments themselves.")
        if not isinstance(segment, Segment | str):
            raise InputError(
                f"segments[{index}] must be a Segment or a string, not {segment!r:.60}. "
                "For chat messages use read_messages, and for paths read_files."
            )
        yield Segment(segment) if isinstance(segment, str) else segment


def _format_header(segment: Segment) -> str:
    """Return the text that precedes `segment` in the document. A text with numbered lines starts on its own line."""
    if not segment.label:
        return ""
    return f"{segment.label}: " if segment.first_line is None else f"{segment.label}:\n"


def _iterate_chunks(segment: Segment, segment_start: int) -> Iterator[Chunk]:
    """Run the splitter of `segment`, which starts at the offset `segment_start`, and locate its non-blank parts."""
    assert segment.splitter
    text, cursor = segment.text, 0
    subject = f"The splitter of the segment {segment.label or text!r:.60}"
    parts = segment.splitter(text)
    if isinstance(parts, str) or not isinstance(parts, Iterable):
        raise InputError(f"{subject} must return a list of strings or spans, not {parts!r:.60}.")
    for part in parts:
        if isinstance(part, str):
            start = text.find(part.strip(), cursor)
            part = Span(start, start + len(part.strip()), part.strip())
        if not isinstance(part, Span) or part.start < cursor or text[part.start : part.end] != part.text:
            raise InputError(
                f"{subject} returned {getattr(part, 'text', part)!r:.60}, which is not a slice of its text after "
                f"offset {cursor}. Return unmodified parts, in order and with no overlap."
            )
        cursor = part.end
        if (span := Span.of(text, part.start, part.end)).text:
            yield Chunk(segment_start + span.start, segment_start + span.end, _collapse_whitespace(part.label))
    if not text[:cursor].strip():
        raise InputError(f"{subject} returned no text, so none of it could be replayed. Return at least one part.")
