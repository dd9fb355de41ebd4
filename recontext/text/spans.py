"""Slices of a document, and the sentences that are candidates for replay."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import sentencex

from recontext.text.segmented_text import get_extents, get_label

_QUOTES_AND_BRACKETS = "\"'“”‘’«»()[]「」『』"
_MASK_QUOTES_AND_BRACKETS = str.maketrans(_QUOTES_AND_BRACKETS, " " * len(_QUOTES_AND_BRACKETS))
_CLOSING_MARKS = re.compile("[\"'”’»)\\]」』]*")
_WINDOW_CHARACTERS = 16_000
_LOOKAHEAD_CHARACTERS = 4_000

# sentencex ends no sentence between two marks that look like a pair, as in "the '70s ... the bakers' guild".
_QUOTATION_OR_UNPAIRED_MARK = re.compile(
    r"""(?P<pair>(?<!\w)"(?=\S)(?:[^"\n]|\n(?![^\S\n]*\n))*+(?<=\S)"(?!\w))
      | " | (?<![^\W\d])['‘’] | ['‘’](?![^\W\d]) | (?<=[:;])\(""",
    re.VERBOSE,
)
_DATE_OR_TIME_ZONE = (
    "(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day|[A-Z]{1,3}T|UTC|Eastern|Central|Pacific|"
    "Jan(?:uary)?|Feb(?:ruary)?|March|April|May|June|July|Aug(?:ust)?|(?:Sept|Nov|Dec)(?:ember)?|Oct(?:ober)?"
)
# Abbreviations that commonly precede a number.
_ABBREVIATIONS = (
    "approx|appr|apx|abt|ca|c|cf|est|max|min|avg|av|incl|excl|resp|vs|temp|wt|ht|alt|pop|tel|ext|nos?|nr|num|rs|"
    "figs?|eqn?s?|pp?|vols?|chs?|chap|secs?|sect|arts?|paras?|refs?|tab|tbl|thm|app|suppl?|ver|v|rev|ed|op|pt|ex|"
    "dept|apt|ste|rm|bldg|fl|[bdr]"
)
# Each match ends at an offset that sentencex wrongly reports as a sentence boundary.
_FALSE_BOUNDARY = re.compile(
    rf"""\b(?<!['’])(?i:{_ABBREVIATIONS})\.(?=\s+[\[(§$£€]?\d++(?![.)]\s[A-Z]))    # approx. 40
      | \bet\ al\.(?=\s+[\[(\d])                                # et al. (in press)
      | \b(?i:[ap]\.m\.)(?=\s+(?:{_DATE_OR_TIME_ZONE})\b)       # 7 a.m. Friday
      | [!?\]](?=\s+[a-z]+\b)                                   # Oh! what a day; et al. [1998] showed""",
    re.VERBOSE,
)
_BLANK_LINE = re.compile(r"\n[^\S\n]*\n")


@dataclass(frozen=True, order=True)
class Span:
    """A slice of a document, such that `document[start:end] == text`. Spans sort in document order."""

    start: int
    """The character offset of the slice."""
    end: int
    """The character offset after the slice."""
    text: str
    label: str = field(default="", compare=False)
    """The source that is replayed with the text: a speaker and date, or a file and line. Equality ignores it."""

    @classmethod
    def of(cls, document: str, start: int, end: int) -> "Span":
        """Create a span from character offsets.

        Args:
            document: The document's text.
            start: The offset of the first character.
            end: The offset after the last character.

        Returns:
            The slice `document[start:end]` without leading and trailing whitespace, with offsets to match,
            and with its label if the document has segments.
        """
        raw_text = document[start:end]
        start += len(raw_text) - len(raw_text.lstrip())
        text = raw_text.strip()
        return cls(start, start + len(text), text, get_label(document, start))

    @property
    def labelled_text(self) -> str:
        """The text as it is replayed: after the label, if there is one."""
        return format_label(self.label) + self.text

    @property
    def dedup_key(self) -> str:
        """A pool holds one span for each key. Equal texts with different labels are different evidence."""
        return self.labelled_text

    def count_overlap(self, other: "Span") -> int:
        """Count the characters that two spans share.

        Args:
            other: A span of the same document.

        Returns:
            The length of the intersection, which is 0 for disjoint spans.
        """
        return max(0, min(self.end, other.end) - max(self.start, other.start))


def format_label(label: str) -> str:
    """Return the text that precedes a replayed span with `label`."""
    return f"{label}: " if label else ""


def attach_label(document: str, span: Span) -> Span:
    """Return `span` with the label that `document` gives it, unless it has one."""
    label = span.label or get_label(document, span.start)
    return span if label == span.label else replace(span, label=label)


def _split_at_offsets(document: str, offsets: Iterable[int]) -> list[Span]:
    """Return the non-blank spans of `document` between consecutive `offsets`, which may be unsorted."""
    spans = (Span.of(document, start, end) for start, end in itertools.pairwise(sorted(set(offsets))))
    return [span for span in spans if span.text]


def _mask_unpaired_marks(document: str) -> str:
    """Replace with a space each apostrophe at a word boundary, and each unpaired straight quotation mark."""
    return _QUOTATION_OR_UNPAIRED_MARK.sub(lambda match: match["pair"] or " ", document)


def _iterate_sentencex_boundaries(text: str) -> Iterator[int]:
    """Yield the sentence ends that sentencex finds in `text`.

    It gets one window at a time, because it takes quadratic time on text without spaces, such as Chinese.
    """
    window_start = 0
    while window_start < len(text):
        window = text[window_start : window_start + _WINDOW_CHARACTERS]
        is_last_window = window_start + _WINDOW_CHARACTERS >= len(text)
        max_end = len(window) if is_last_window else _WINDOW_CHARACTERS - _LOOKAHEAD_CHARACTERS
        last_end = 0
        for boundary in sentencex.get_sentence_boundaries("en", window):
            start, end = boundary["start_index"], boundary["end_index"]
            if 0 < end <= max_end:
                last_end = end
                yield window_start + start + len(window[start:end].rstrip())
        window_start += last_end or max_end


def _iterate_sentence_ends(text: str, masked_text: str) -> Iterator[int]:
    """Yield the end offsets of the sentences in `text`, after any closing quotation marks and brackets.

    `masked_text` is `text` with spaces for the marks that sentencex must ignore.
    """
    false_boundaries = {match.end() for match in _FALSE_BOUNDARY.finditer(text)}
    for end in _iterate_sentencex_boundaries(masked_text):
        if end not in false_boundaries:
            closing_marks = _CLOSING_MARKS.match(text, end) if masked_text[end : end + 1].isspace() else None
            yield closing_marks.end() if closing_marks else end


def _split_plain_text(document: str) -> list[Span]:
    """Split `document` into sentences that cover every non-whitespace character. A blank line ends a sentence."""
    sentence_ends = _iterate_sentence_ends(document, _mask_unpaired_marks(document))
    paragraph_ends = [match.start() for match in _BLANK_LINE.finditer(document)]
    return _split_at_offsets(document, [0, *sentence_ends, *paragraph_ends, len(document)])


def _split_segments(document: str) -> Iterator[tuple[Span, bool]]:
    """Yield the sentences of each segment of `document`, or its splitter's chunks, with whether each is a chunk."""
    for extent in get_extents(document):
        if extent.chunks is not None:
            yield from ((Span.of(document, chunk.start, chunk.end), True) for chunk in extent.chunks)
            continue
        for sentence in _split_plain_text(document[extent.start : extent.end]):
            yield Span.of(document, extent.start + sentence.start, extent.start + sentence.end), False


def split_sentences(document: str) -> list[Span]:
    """Split `document` into sentences, or into its splitters' chunks. None crosses a segment."""
    return [span for span, _ in _split_segments(document)]


def _find_quoted_sentence_ends(span: Span) -> Iterable[int]:
    """Return the sentence ends inside quotations, which sentencex never splits, however long."""
    masked_text = span.text.translate(_MASK_QUOTES_AND_BRACKETS)
    return (span.start + end for end in _iterate_sentence_ends(span.text, masked_text))


def _find_line_ends(span: Span) -> Iterable[int]:
    return (span.start + match.end() for match in re.finditer(r"[\r\n]+", span.text))


def split_candidates(document: str, token_starts: np.ndarray, max_tokens: int) -> list[Span]:
    """Split `document` into sentences, and split further those with more than `max_tokens` tokens.

    A long sentence is split at the sentences that it quotes, then at line breaks, then every `max_tokens` tokens.
    A splitter's long chunk is split between lines, into as few parts as fit, and then as a sentence is.
    `token_starts` has the character offset of each token, in ascending order.
    """

    def get_token_starts(span: Span) -> np.ndarray:
        first_token, end_token = token_starts.searchsorted((span.start, span.end))
        return token_starts[first_token:end_token]

    def find_token_limit_offsets(span: Span) -> Iterable[int]:
        return get_token_starts(span)[max_tokens::max_tokens].tolist()

    def find_last_fitting_line_ends(span: Span) -> Iterator[int]:
        part_start = previous_end = span.start
        for line_end in (*_find_line_ends(span), span.end):
            if np.ptp(token_starts.searchsorted((part_start, line_end))) > max_tokens:
                yield (part_start := previous_end)
            previous_end = line_end

    def split_span(span: Span, boundary_finders: Sequence[Callable[[Span], Iterable[int]]]) -> Iterator[Span]:
        if not boundary_finders or len(get_token_starts(span)) <= max_tokens:
            yield span
            return
        for part in _split_at_offsets(document, [span.start, *boundary_finders[0](span), span.end]):
            yield from split_span(part, boundary_finders[1:])

    sentence_finders = (_find_quoted_sentence_ends, _find_line_ends, find_token_limit_offsets)
    chunk_finders = (find_last_fitting_line_ends, *sentence_finders)
    return [
        part
        for span, is_chunk in _split_segments(document)
        for part in split_span(span, chunk_finders if is_chunk else sentence_finders)
    ]
