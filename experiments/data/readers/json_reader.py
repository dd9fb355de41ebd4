"""Streams the elements of a JSON array, or concatenated JSON values, with one value in memory at a time.

docs/data.md compares this parser with ijson.
"""

import json
import re
import sys
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

from experiments.data.readers.literal_parser import VerbatimFloat
from experiments.data.readers.raw_record import MAX_RECORD_CHARACTERS, RawRecord, make_record_too_large_error
from recontext.errors import InputError

_CHUNK_CHARACTERS = 2**16
_MAX_LITERAL_CHARACTERS = 16  # a chunk boundary can split a literal such as -Infinity or a pair of \u escapes
_WHITESPACE = re.compile(r"[\s\ufeff]*")  # concatenated files retain the byte-order mark of each


def read_json_records(file: IO[str], file_name: str) -> Iterator[RawRecord]:
    """Yield a record for each top-level value of `file`, or each element of its array. Errors name `file_name`."""
    scanner = _JsonScanner(file, file_name)
    if scanner.consume_character("["):
        yield from _read_array_elements(scanner)
        return
    while scanner.peek_character():
        location = scanner.get_location()
        yield RawRecord(scanner.read_value(location), location)


def _read_array_elements(scanner: "_JsonScanner") -> Iterator[RawRecord]:
    """Yield the elements of the array whose opening bracket `scanner` has consumed. A trailing comma is accepted."""
    record_count = 0
    while not scanner.consume_character("]"):
        if record_count and not scanner.consume_character(","):
            raise scanner.make_syntax_error("Expecting ',' or ']'")
        if scanner.peek_character() != "]":
            record_count += 1
            location = f"{scanner.get_location()}, record {record_count}"
            yield RawRecord(scanner.read_value(location), location)
    if scanner.peek_character():
        raise scanner.make_syntax_error("Extra data after the array")


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Convert the key-value `pairs` of a JSON object to a dict. Raise `InputError` for a duplicate key."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(duplicate_key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise InputError(f"the record has two fields named {duplicate_key!r}. Rename or remove one")
    return fields


# Not strict, since text that is pasted into a file has raw tabs and line breaks inside its strings.
_DECODER = json.JSONDecoder(strict=False, parse_float=VerbatimFloat, object_pairs_hook=_build_object)


class _JsonScanner:
    """A buffered position in a JSON file, which tracks its line and column for error messages."""

    def __init__(self, file: IO[str], file_name: str) -> None:
        self._file = file
        self._file_name = file_name
        self._buffer = ""
        self._offset = 0
        self._line = 1
        self._column = 1

    def get_location(self) -> str:
        """Return the file name and the current line number."""
        return f"{self._file_name}, line {self._line}"

    def peek_character(self) -> str:
        """Skip whitespace, and return the next character, or an empty string at the end of the file."""
        while True:
            whitespace = _WHITESPACE.match(self._buffer, self._offset)
            self._advance_to(whitespace.end() if whitespace else self._offset)
            if self._offset < len(self._buffer) or not self._extend_buffer():
                return self._buffer[self._offset : self._offset + 1]

    def consume_character(self, character: str) -> bool:
        """Consume `character` if it is next after any whitespace, and return whether it was."""
        is_next = self.peek_character() == character
        if is_next:
            self._advance_to(self._offset + 1)
        return is_next

    def read_value(self, location: str) -> object:
        """Decode the value at the current offset, extending the buffer as needed. Errors name `location`."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._offset)
            except json.JSONDecodeError as error:
                is_near_buffer_end = error.pos + _MAX_LITERAL_CHARACTERS > len(self._buffer)
                may_be_incomplete = error.msg.startswith("Unterminated") or is_near_buffer_end
                if may_be_incomplete and len(self._buffer) - self._offset > MAX_RECORD_CHARACTERS:
                    raise make_record_too_large_error(location) from None
                if not (may_be_incomplete and self._extend_buffer()):
                    raise self._convert_decode_error(error) from error
            except InputError as error:
                raise InputError(f"{location}: {error}.") from error
            except ValueError as error:
                max_digits = sys.get_int_max_str_digits()
                raise InputError(
                    f"{location}: a number has more than {max_digits} digits. Put it in quotes."
                ) from error
            except RecursionError as error:
                raise InputError(f"{location}: the record is nested too deeply to be a question.") from error
            else:
                self._advance_to(end)
                return value

    def make_syntax_error(self, problem: str) -> InputError:
        """Return an error that reports `problem` at the current line and column."""
        excerpt = self._buffer[self._offset : self._offset + 20].partition("\n")[0]
        position = f"at {excerpt!r}" if excerpt else "where it ends"
        return InputError(
            f"{self.get_location()}, column {self._column}: not valid JSON {position} ({problem}). "
            "JSON takes double quotes, and no comments, code fences or comma before a closing bracket."
        )

    def _convert_decode_error(self, error: json.JSONDecodeError) -> InputError:
        start_line = self._line
        self._advance_to(error.pos)
        start_note = f", in the record that starts on line {start_line}" if self._line > start_line else ""
        return self.make_syntax_error(error.msg.removesuffix(" at") + start_note)

    def _advance_to(self, offset: int) -> None:
        newline_count = self._buffer.count("\n", self._offset, offset)
        if newline_count:
            self._line += newline_count
            self._column = offset - self._buffer.rfind("\n", self._offset, offset)
        else:
            self._column += offset - self._offset
        self._offset = offset

    def _extend_buffer(self) -> bool:
        """Read more of the file, and return whether there was any.

        The buffer grows geometrically, so that repeatedly decoding an incomplete value takes linear time in total.
        """
        buffered_length = len(self._buffer) - self._offset
        read_size = min(max(_CHUNK_CHARACTERS, 3 * buffered_length), MAX_RECORD_CHARACTERS + 1 - buffered_length)
        chunk = self._file.read(read_size)
        if chunk:
            self._buffer = self._buffer[self._offset :] + chunk
            self._offset = 0
        return bool(chunk)
