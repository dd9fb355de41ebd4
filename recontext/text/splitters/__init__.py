"""Splitters, which divide a file's text into the spans that can be replayed."""

from functools import partial
from pathlib import PurePath

from recontext.text.segments import Splitter
from recontext.text.splitters.code import GRAMMARS, split_code
from recontext.text.splitters.lines import split_blocks, split_lines
from recontext.text.splitters.markdown import split_markdown
from recontext.text.splitters.table import split_table

__all__ = ["get_splitter", "split_blocks", "split_code", "split_lines", "split_markdown", "split_table"]

_SPLITTERS: dict[str, Splitter | None] = {
    **dict.fromkeys(("", ".txt", ".text", ".rst", ".adoc", ".org", ".tex")),
    **dict.fromkeys((".md", ".markdown", ".mdx"), split_markdown),
    **dict.fromkeys((".csv", ".tsv", ".tab"), split_table),
    **dict.fromkeys((".jsonl", ".ndjson", ".log"), split_lines),
    **{suffix: partial(split_code, suffix=suffix) for suffix in GRAMMARS},
}


def get_splitter(path: str | PurePath) -> Splitter | None:
    """Return the default splitter for the suffix of `path`, or None for prose, which is split into sentences."""
    return _SPLITTERS.get(PurePath(path).suffix.lower(), split_blocks)
