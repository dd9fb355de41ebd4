"""Record files, with one JSON object on each line: find them, read them, and select each key's latest record."""

import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, cast

from experiments.record import KEY_FIELDS, Record, RecordKey
from experiments.storage.lazy_arrays import has_intact_array_files
from recontext.errors import InputError

ParseRecord = Callable[[Any], Record]
RecordLocation = tuple[Path, int]
"""A file and a line number."""

_STANDARD_FILENAME = re.compile(r"records-\d+-of-\d+\.jsonl(\.gz)?|records\.jsonl\.gz")
_READ_ERRORS = (OSError, EOFError, zlib.error)
_MAX_FIRST_LINE_BYTES = 1 << 24


def list_record_files(run_directory: Path) -> list[Path]:
    """Return the record files, oldest first. A file with a non-standard name must start with a record."""
    # Writers append only to uncompressed files, so compressed files are older.
    paths = [*sorted(run_directory.glob("*.jsonl.gz")), *sorted(run_directory.glob("*.jsonl"))]
    user_paths = [path for path in paths if not _has_standard_name(path) and _starts_with_record(path)]
    return user_paths + [path for path in paths if _has_standard_name(path)]


def _has_standard_name(path: Path) -> bool:
    return _STANDARD_FILENAME.fullmatch(path.name) is not None


def _open_file(path: Path) -> BinaryIO:
    return cast(BinaryIO, gzip.open(path)) if path.suffix == ".gz" else path.open("rb")


def _starts_with_record(path: Path) -> bool:
    if path.name.startswith(".") or not path.is_file():
        return False
    try:
        with _open_file(path) as file:
            first_value = json.loads(file.readline(_MAX_FIRST_LINE_BYTES))
    except (ValueError, RecursionError, *_READ_ERRORS):
        return False
    if not isinstance(first_value, dict) or not all(name in first_value for name in KEY_FIELDS):
        return False
    return any(first_value.get(name) is not None for name in ("metrics", "arrays", "error"))


def read_record_file(path: Path, parse: ParseRecord) -> Iterator[tuple[int, Record]]:
    """Yield each line number of `path` with its record. A partial last line, left by a crash, is skipped."""
    line_number = 0
    partial_line_number = None
    try:
        with _open_file(path) as file:
            for line_number, line in enumerate(file, 1):
                if line.isspace():
                    continue
                if partial_line_number is not None:
                    raise ValueError("it is not valid JSON")
                try:
                    stored = json.loads(line)
                except (ValueError, RecursionError):
                    if not line.endswith(b"\n"):
                        return  # An active writer may complete this line before the next read.
                    partial_line_number = line_number
                else:
                    yield line_number, parse(stored)
    except ValueError as error:
        raise _make_corrupt_line_error(path, partial_line_number or line_number, error) from error
    except _READ_ERRORS as error:
        raise InputError(f"{path} cannot be read after line {line_number}: {error}") from error


def _make_corrupt_line_error(path: Path, line_number: int, cause: ValueError) -> InputError:
    if _has_standard_name(path):
        hint = "Delete the line, and resume the run to measure its item again."
        return InputError(f"{path}, line {line_number}, is corrupt: {cause}. {hint}")
    hint = "recontext did not write this file: move it out of the run directory."
    return InputError(f"{path} starts with a record, but line {line_number} is not one: {cause}. {hint}")


def load_latest_records[T](
    run_directory: Path, parse: ParseRecord, transform: Callable[[Record, RecordLocation], T]
) -> dict[RecordKey, T]:
    """Return `transform(record, location)` for the latest record of each key, reading every file once.

    Within a file, the last record is the latest. Files have no order in time, but a result only ever replaces a
    failure, a result of an earlier release or one whose array file is lost, so between files those have the lower
    priority.
    """
    latest: dict[RecordKey, tuple[tuple[bool, bool, bool], T]] = {}
    for path in list_record_files(run_directory):
        latest_in_file = {}
        for line_number, record in read_record_file(path, parse):
            priority = not record.failed, record.revision is not None, has_intact_array_files(record)
            latest_in_file[record.key] = priority, transform(record, (path, line_number))
        for key, (priority, value) in latest_in_file.items():
            has_result = priority[0]
            if key not in latest or (has_result and priority >= latest[key][0]):
                latest[key] = priority, value
    return {key: value for key, (_, value) in latest.items()}


def repair_partial_last_line(path: Path) -> None:
    """Remove a partial last line from `path`, or terminate a complete one, so that the next record starts a line."""
    with path.open("r+b") as file:
        last_line = b""
        last_line_offset = offset = 0
        for line in file:
            if line.strip():
                last_line, last_line_offset = line, offset
            offset += len(line)
        try:
            json.loads(last_line)
        except ValueError:
            file.truncate(last_line_offset)
        else:
            if not last_line.endswith(b"\n"):
                file.write(b"\n")
