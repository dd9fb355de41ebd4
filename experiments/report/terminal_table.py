"""Lay out text in columns for a terminal or a text file. Rich's tables take two minutes for 40,000 rows."""

import textwrap
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from rich.cells import cell_len, chop_cells

_COLUMN_GAP = "  "
_MIN_COLUMN_WIDTH = 2  # One double-width character.


def wrap_text(text: str, width: int | None) -> list[str]:
    """Split `text` into lines of at most `width` terminal cells, without truncating. None disables wrapping."""
    lines = []
    for line in text.expandtabs().split("\n"):
        if width is None or cell_len(line) <= width:
            lines.append(line)
            continue
        for segment in textwrap.wrap(line, width):
            lines += chop_cells(segment, width)  # textwrap counts a double-width character as one cell.
    return lines


def format_columns(header: Sequence[str], rows: Sequence[Sequence[str]], width: int | None) -> Iterator[str]:
    """Yield the lines of a table of `header` and `rows`, with cells wrapped to fit a total of `width`."""
    column_widths = _compute_column_widths([header, *rows], width)
    yield from _format_row(header, column_widths)
    yield "─" * (sum(column_widths) + len(_COLUMN_GAP) * (len(column_widths) - 1))
    for row in rows:
        yield from _format_row(row, column_widths)


def _compute_column_widths(rows: Sequence[Sequence[str]], total_width: int | None) -> list[int]:
    """Compute the width of each column of `rows`, narrowing the widest ones until the table fits `total_width`."""
    widths = [max(map(cell_len, wrap_text("\n".join(column), None))) for column in zip(*rows, strict=True)]
    if total_width is None:
        return widths
    available_width = total_width - len(_COLUMN_GAP) * (len(widths) - 1)
    max_width = max(total_width, _MIN_COLUMN_WIDTH)
    while max_width > _MIN_COLUMN_WIDTH and sum(min(width, max_width) for width in widths) > available_width:
        max_width -= 1
    return [min(width, max_width) for width in widths]


def _format_row(row: Sequence[str], column_widths: Sequence[int]) -> Iterator[str]:
    for texts in zip_longest(*map(wrap_text, row, column_widths), fillvalue=""):
        padded_texts = [text + " " * (width - cell_len(text)) for text, width in zip(texts, column_widths, strict=True)]
        yield _COLUMN_GAP.join(padded_texts).rstrip()
