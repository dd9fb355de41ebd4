"""Overwrite protection for the outputs of every command, so that none replaces data, a head file or records.

Data can have any name and nearly any format, so it cannot be recognised. Instead, an existing file may be replaced
only if it is an earlier output of the same command.
"""

import json
from collections.abc import Callable, Mapping
from pathlib import Path

from experiments.storage.manifest import MANIFEST_FILENAME
from recontext.errors import InputError
from recontext.text.atomic import write_files_atomically

OutputPredicate = Callable[[Path], bool]
"""Returns whether a file is an earlier output of the command."""

_MAX_JSON_BYTES = 1 << 26


def build_json_keys_check(*keys: str) -> OutputPredicate:
    """Return a predicate for whether a file is one JSON object that has all of `keys`."""

    def has_keys(path: Path) -> bool:
        if path.stat().st_size > _MAX_JSON_BYTES:
            return False
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError):
            return False
        return isinstance(content, dict) and all(key in content for key in keys)

    return has_keys


def check_output(path: Path, is_previous_output: OutputPredicate) -> None:
    """Raise InputError unless `path` may be written. Call it before a long computation too, to fail early."""
    target = path.resolve()
    has_run_filename = target.name == MANIFEST_FILENAME or target.name.endswith((".jsonl", ".jsonl.gz"))
    if has_run_filename and (target.parent / MANIFEST_FILENAME).is_file():
        raise InputError(f"Writing {path} would damage the run in that directory. Choose another name.")
    if path.is_dir():
        raise InputError(f"Cannot write {path}: it is a directory. Give the path of a file.")
    if path.is_file() and path.stat().st_size and not is_previous_output(path):
        raise InputError(
            f"{path} exists, and is not an earlier output of this command, so it is not replaced. "
            "Choose another name, or delete the file."
        )


def write_output(path: Path, content: str | bytes, is_previous_output: OutputPredicate) -> None:
    """Check `path`, then write `content` atomically. Text is encoded as UTF-8."""
    write_outputs({path: content}, is_previous_output)


def write_outputs(contents: Mapping[Path, str | bytes], is_previous_output: OutputPredicate) -> None:
    """Check every path in `contents`, then write all the files or none."""
    try:
        for path in contents:
            check_output(path, is_previous_output)
        write_files_atomically(contents)
    except OSError as error:
        raise InputError(f"Cannot write {', '.join(map(str, contents))}: {error.strerror}.") from error
