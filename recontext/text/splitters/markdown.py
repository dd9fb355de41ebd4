"""Splitting of Markdown at headings, sentences, code blocks and table rows."""

import re
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING

from recontext.text.spans import Span, split_sentences
from recontext.text.splitters.lines import find_line_starts, shorten_label, split_at_labelled_offsets
from recontext.text.splitters.table import format_header_label

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

_FRONT_MATTER = re.compile(r"---[ \t]*\r?\n(?=[\w-]+:).*?\n---[ \t]*(?=\r?\n|\Z)", re.DOTALL)
_LEAF_BLOCKS = ("heading_open", "paragraph_open", "tr_open", "fence", "code_block", "html_block", "hr")
_LIST_OR_QUOTE_MARKERS = re.compile(r"(?:\s*(?:\d{1,9}[.)](?=\s)|[-+*](?=\s)|>))*")


@cache
def _create_parser() -> "MarkdownIt":
    """Return a parser of blocks alone."""
    from markdown_it import MarkdownIt

    return MarkdownIt("commonmark").enable("table").disable("inline")


def split_markdown(text: str) -> list[Span]:
    """Split the Markdown `text`. A span's label has the headings above it, and a row's also has its header row."""
    return list(split_at_labelled_offsets(text, dict(_iterate_span_starts(text))))


def _iterate_span_starts(text: str) -> Iterator[tuple[int, str]]:
    """Yield the offset and the label of each span."""
    line_starts = find_line_starts(text)
    tokens = _create_parser().parse(_blank_front_matter(text))
    headings: dict[int, str] = {}  # By level.
    header_label = ""
    for index, token in enumerate(tokens):
        if token.type not in _LEAF_BLOCKS or not token.map:
            continue
        start, end = (line_starts[line] for line in token.map)
        if token.type == "heading_open":
            headings = {level: heading for level, heading in headings.items() if level < int(token.tag[1:])}
        label = shorten_label(" > ".join(filter(None, headings.values())))
        if token.type == "heading_open":
            headings[int(token.tag[1:])] = shorten_label(tokens[index + 1].content)
        elif token.type == "tr_open" and tokens[index - 1].type == "thead_open":
            header_label = format_header_label(text[start:end])
        elif token.type == "tr_open":
            label = ", ".join(filter(None, (label, header_label)))
        elif token.type == "paragraph_open":
            yield from ((offset, label) for offset in _find_later_sentence_starts(text, start, end))
        yield start, label


def _blank_front_matter(text: str) -> str:
    """Replace YAML front matter with as many empty lines, since Markdown would read it as a heading."""
    match = _FRONT_MATTER.match(text)
    return "\n" * match[0].count("\n") + text[match.end() :] if match else text


def _find_later_sentence_starts(text: str, start: int, end: int) -> list[int]:
    """Return the offsets of the sentences from `start` to `end`, but the first. A list's `1.` is no sentence."""
    markers = _LIST_OR_QUOTE_MARKERS.match(text, start, end)
    assert markers
    return [markers.end() + span.start for span in split_sentences(text[markers.end() : end])[1:]]
