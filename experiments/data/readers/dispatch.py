"""Selects the reader for a task's data: a JSON, JSON lines or CSV file, optionally gzipped, or a hub set."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from experiments.data.readers.csv_reader import read_table_records
from experiments.data.readers.hub import read_hub_records
from experiments.data.readers.json_reader import read_json_records
from experiments.data.readers.raw_record import RawRecord
from experiments.data.task import FILE_EXTENSIONS, Task
from recontext.errors import InputError
from recontext.text.file_io import open_text

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_CHUNK_CHARACTERS = 2**16


def read_records(task: Task, *, quiet: bool) -> Iterator[RawRecord]:
    """Yield the records of `task.data`. `quiet` suppresses the warning about a detected encoding."""
    path = Path(task.data).expanduser()
    try:
        if path.is_dir():
            yield from read_hub_records(task, str(path))
        elif is_hub_set(task.data):
            yield from read_hub_records(task, task.data)
        elif not path.exists():
            raise InputError(f"There is no file {task.data}. Give a file, a hub set as owner/name, or builtin.")
        elif not path.is_file():
            raise InputError(f"{task.data} is not a regular file. The data is read twice, so save it to one.")
        elif task.subset or task.split:
            raise InputError(f"subset and split are for hub sets, and {task.data} is a file. Remove them.")
        else:
            with _open_binary(path) as file, open_text(file, task.data, task.encoding, quiet=quiet) as text_file:
                yield from _read_file_records(text_file, task)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{task.data} is not a complete gzip file: {error}.") from error
    except OSError as error:
        raise InputError(f"Cannot read {task.data}: {error.strerror}.") from error
    except MemoryError:
        raise InputError(f"One record of {task.data} is too large for this machine's memory.") from None


def is_hub_set(data: str) -> bool:
    """Return whether `data` has the form owner/name, and is not a local path."""
    path = Path(data).expanduser()
    has_file_extension = path.suffix.lower() in (*FILE_EXTENSIONS, ".txt", ".md")
    return not path.exists() and not has_file_extension and _HUB_NAME.fullmatch(data) is not None


def _open_binary(path: Path) -> IO[bytes]:
    return io.BufferedReader(gzip.GzipFile(path)) if path.suffix.lower() == ".gz" else path.open("rb")


def _read_file_records(file: IO[str], task: Task) -> Iterator[RawRecord]:
    """Read `file` as a table or as JSON, according to the name `task.data` and else to its first character."""
    file_name = task.data
    first_character = _read_first_character(file)
    if not first_character:
        raise InputError(f"{file_name} is empty.")
    file.seek(0)
    base_name = Path(file_name).name.lower()
    has_table_extension = not {"csv", "tsv"}.isdisjoint(base_name.split(".")[-2:])
    is_json = not has_table_extension and ("json" in base_name or first_character in "[{")
    if is_json:
        return read_json_records(file, file_name)
    mapped_columns = [column for path in task.parse_fields().values() for column in {path[0], ".".join(path)}]
    return read_table_records(file, file_name, mapped_columns)


def _read_first_character(file: IO[str]) -> str:
    """Return the first non-whitespace character of `file`, or an empty string if there is none."""
    while chunk := file.read(_CHUNK_CHARACTERS):
        if chunk.strip():
            return chunk.lstrip()[0]
    return ""
