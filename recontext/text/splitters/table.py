"""Splitting of CSV and TSV text at rows."""

import csv
import io
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from recontext.text.spans import Span
from recontext.text.splitters.lines import find_line_starts, shorten_label, split_at_labelled_offsets

_DELIMITERS = "\t;,|"
"""In order of precedence, if several fit a table equally well."""
_SAMPLE_ROWS = 100


class _Row(NamedTuple):
    lines: range
    """Zero-based line indices. A quoted cell can have line breaks."""
    cells: list[str]


def format_header_label(header: str) -> str:
    """Return the label of the rows below the header row `header`."""
    return shorten_label("columns " + header.replace("\t", " | ").strip())  # A label has no tabs.


def split_table(text: str) -> list[Span]:
    """Split the CSV or TSV `text` into rows. Those below the header row have it as their label."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    samples = {
        delimiter: list(itertools.islice(_iterate_rows(text, delimiter), _SAMPLE_ROWS)) for delimiter in _DELIMITERS
    }
    delimiter = max(samples, key=lambda delimiter: _find_common_width(samples[delimiter])[1])
    header = _find_header(samples[delimiter])
    if header is None:
        return []
    line_starts = find_line_starts(text)
    label = format_header_label(text[line_starts[header.lines.start] : line_starts[header.lines.stop]])
    labels, empty_row_starts = {}, set()
    for row in _iterate_rows(text, delimiter):
        start = line_starts[row.lines.start]
        labels[start] = label if row.lines.start > header.lines.start else ""
        if not _list_filled_columns(row):
            empty_row_starts.add(Span.of(text, start, line_starts[row.lines.stop]).start)
    spans = list(split_at_labelled_offsets(text, labels))
    return [span for span in spans if span.start not in empty_row_starts] or spans


def _iterate_rows(text: str, delimiter: str) -> Iterator[_Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    first_line = 0
    for cells in reader:
        if cells and (len(cells) > 1 or cells[0].strip()):
            yield _Row(range(first_line, reader.line_num), cells)
        first_line = reader.line_num


def _find_common_width(rows: list[_Row]) -> tuple[int, int]:
    """Return the most common cell count above 1, and the number of `rows` that have it: (1, 0) if none has."""
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    return next(iter(widths.most_common(1)), (1, 0))


def _list_filled_columns(row: _Row) -> list[int]:
    return [index for index, cell in enumerate(row.cells) if cell.strip()]


def _is_group_header(row: _Row, *next_rows: _Row) -> bool:
    """Return whether `row` has merged cells above the header row, which names more columns and has no number."""
    if len(next_rows) < 2 or len(_list_filled_columns(next_rows[0])) <= len({0, *_list_filled_columns(row)}):
        return False
    return [any(map(str.isdigit, "".join(next_row.cells))) for next_row in next_rows] == [False, True]


def _find_header(rows: list[_Row]) -> _Row | None:
    """Return the first of `rows` that names the table's last column, or three quarters of all. Titles precede it."""
    width, row_count = _find_common_width(rows)
    columns = {index for row in rows if len(row.cells) == width for index in _list_filled_columns(row)}
    if columns and 2 * row_count >= len(rows):
        for index, row in enumerate(rows):
            named_columns = _list_filled_columns(row)
            if max(columns) in named_columns or 4 * len(named_columns) >= 3 * len(columns):
                return rows[index + 1] if _is_group_header(*rows[index : index + 3]) else row
    return next(iter(rows), None)
