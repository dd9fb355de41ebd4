"""Reads the rows of a CSV or TSV file, as spreadsheets save it, or of a Markdown table."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import IO

from experiments.data.field_paths import normalise_field_name
from experiments.data.readers.raw_record import (
    ANSWER_FIELDS,
    CONTEXT_FIELDS,
    MAX_RECORD_CHARACTERS,
    QUESTION_FIELDS,
    RawRecord,
    make_record_too_large_error,
)
from recontext.errors import InputError

_DELIMITERS = ",;\t|"
_MAX_HEADER_LINE_NUMBER = 30
_MAX_HEADER_CHARACTERS = 2**17
_NON_DATA_CELL = re.compile(r"\s*+(?::?[-=][-=+]*:?|```)?\s*")  # blank, part of a horizontal rule, or a code fence
_QUOTING_HINT = 'Put the cell in quotes, and write " as "".'

_NumberedLine = tuple[int, str]
_NumberedRow = tuple[int, list[str]]
"""The number of the line on which a row starts, and its cells."""


def read_table_records(file: IO[str], file_name: str, mapped_columns: Collection[str] = ()) -> Iterator[RawRecord]:
    """Yield a record for each data row of `file`. Errors name `file_name`. `mapped_columns` help find the header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))  # a cell may contain a book
    lines = _read_lines(file, file_name)
    header_line_number, delimiter, header = _find_header(lines, file_name, mapped_columns)
    [(most_common_name, name_count)] = Counter(filter(None, header)).most_common(1)
    if name_count > 1:
        raise InputError(
            f"{file_name}, line {header_line_number}: there are two columns named {most_common_name!r}. "
            "Rename or remove one."
        )
    column_count = max(number for number, column in enumerate(header, 1) if column)
    is_markdown = delimiter == "|" and header[0] == header[-1] == ""
    rows = _parse_markdown_rows(lines) if is_markdown else _parse_delimited_rows(lines, delimiter, file_name)
    for line_number, row in rows:
        location = f"{file_name}, line {line_number}"
        if all(map(_NON_DATA_CELL.fullmatch, row)) or _normalise_header(row) == header:
            continue
        if "".join(row[column_count:]).strip():
            raise InputError(
                f"{location}: the row has {len(row)} cells and the header {column_count}. "
                f"Put quotes around any cell that contains {delimiter!r}, and name every column."
            )
        yield RawRecord({column: cell for column, cell in itertools.zip_longest(header, row) if column}, location)


def _read_lines(file: IO[str], file_name: str) -> Iterator[_NumberedLine]:
    for line_number in itertools.count(1):
        line = file.readline(MAX_RECORD_CHARACTERS + 1)
        if len(line) > MAX_RECORD_CHARACTERS:
            raise make_record_too_large_error(f"{file_name}, line {line_number}")
        if not line:
            return
        yield line_number, line


def _find_header(
    lines: Iterator[_NumberedLine], file_name: str, mapped_columns: Collection[str]
) -> tuple[int, str, list[str]]:
    """Consume `lines` up to the first that names two required columns. Earlier lines are titles.

    Return its line number, its delimiter and its column names.
    """
    required_fields = [(*CONTEXT_FIELDS, "messages"), QUESTION_FIELDS, (*ANSWER_FIELDS, "outputs")]
    required_fields += [(column,) for column in mapped_columns]
    for line_number, line in itertools.islice(lines, _MAX_HEADER_LINE_NUMBER):
        if len(line) > _MAX_HEADER_CHARACTERS:
            continue
        for delimiter in _DELIMITERS:
            header = _normalise_header(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
            if sum(not set(names).isdisjoint(header) for names in required_fields) >= 2:
                return line_number, delimiter, header
    raise InputError(
        f"{file_name} is not JSON, and has no header row with the columns context, question and answers. "
        "If they have other names, give those: --fields context=COLUMN,question=COLUMN,answers=COLUMN. "
        "If it is a text to ask about, give it as --document, and a file of questions as --data."
    )


def _normalise_header(row: list[str]) -> list[str]:
    return [normalise_field_name(cell[:100].removeprefix("\ufeff")) for cell in row]


def _parse_markdown_rows(lines: Iterator[_NumberedLine]) -> Iterator[_NumberedRow]:
    for line_number, line in lines:
        yield line_number, [cell.replace("\\|", "|") for cell in re.split(r"(?<!\\)\|", line.strip())]


def _parse_delimited_rows(lines: Iterator[_NumberedLine], delimiter: str, file_name: str) -> Iterator[_NumberedRow]:
    row_lines: dict[int, str] = {}  # the lines of the current row, by line number

    def record_lines() -> Iterator[str]:
        for line_number, line in lines:
            row_lines[line_number] = line
            yield line

    try:
        for row in csv.reader(record_lines(), delimiter=delimiter, skipinitialspace=True, strict=True):
            if _may_be_merged_rows(list(row_lines.values()), delimiter, len(row)):
                raise InputError(
                    f"{file_name}, line {min(row_lines)}: a quotation mark opens a cell that continues to line "
                    f"{max(row_lines)}, though each of these lines looks like a row. {_QUOTING_HINT}"
                )
            yield min(row_lines), row
            row_lines.clear()
    except csv.Error as error:
        location = f"{file_name}, line {min(row_lines)}"
        raise InputError(f"{location}: a quotation mark is misplaced ({error}). {_QUOTING_HINT}") from error


def _may_be_merged_rows(lines: list[str], delimiter: str, cell_count: int) -> bool:
    """Return whether each of one row's `lines` also has `cell_count` cells, as if two stray quotes had merged them."""
    non_blank_lines = [line for line in lines if line.strip()]
    if len(non_blank_lines) < 2:
        return False
    # In prose a space follows a comma or a semicolon, and between cells it does not.
    separator = re.compile(f"{delimiter}(?=\\S)" if delimiter in ",;" else re.escape(delimiter))
    return all(len(separator.findall(line)) >= cell_count - 1 for line in non_blank_lines)
