"""Conversion of files and directories to labelled segments."""

import logging
import os
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from recontext.errors import InputError
from recontext.text.file_io import MAX_DOCUMENT_BYTES, NotTextError, check_file_signature, read_text
from recontext.text.message_files import CHAT_SUFFIXES, parse_chat
from recontext.text.segments import Segment, Splitter
from recontext.text.splitters import get_splitter

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Splitters = Splitter | Mapping[str, Splitter | None] | None

_LISTED_PATH_COUNT = 3
_NOT_TEXT = "binary or formatted"
_LOGGER = logging.getLogger(__name__)


def load_file_segments(paths: Paths, splitter: Splitters = None, encoding: str | None = None) -> list[Segment]:
    """Read files and directories as segments, and log a warning that counts the skipped files.

    See `Backbone.read_files` for the parameters and errors.
    """
    named_paths = _validate_paths(paths)
    _validate_splitters(splitter)
    skipped: dict[str, list[Path]] = defaultdict(list)
    files = _list_text_files(named_paths, skipped)
    segments = []
    for path, is_named in files.items():
        try:
            text = read_text(path.absolute() if str(path) == "-" else path, encoding=encoding, allow_empty=True)
        except NotTextError:
            if is_named:
                raise
            skipped[_NOT_TEXT].append(path)
        else:
            segments += _convert_file(path, text, splitter, is_named)
    if not any(segment.text for segment in segments):
        has_directory = any(path.is_dir() for path in named_paths)
        cause = "Hidden and ignored files are read only if you name them." if has_directory else "Each file is empty."
        names = ", ".join(map(str, named_paths))
        raise InputError(f"There is no text in {names}. {_describe_skipped_files(skipped)}{cause}")
    if skipped:
        _LOGGER.warning("%s", _describe_skipped_files(skipped).strip())
    return segments


def _validate_paths(paths: Paths) -> list[Path]:
    elements = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    if not elements or not all(isinstance(path, str | os.PathLike) and path != "" for path in elements):
        raise InputError(f"paths must be a path or a non-empty list of paths, not {paths!r:.80}.")
    named_paths = [Path(os.path.expanduser(path)) for path in elements]
    return sorted(named_paths) if isinstance(paths, set | frozenset) else named_paths


def _validate_splitters(splitter: Splitters) -> None:
    if isinstance(splitter, Mapping):
        if all(isinstance(key, str) and key == Path(f"a{key}").suffix.lower() for key in splitter):
            return
    elif splitter is None or callable(splitter):
        return
    raise InputError(
        f"splitter must be a function, or a dict of them by lowercase suffix such as '.sql', not {splitter!r:.60}."
    )


def _list_text_files(named_paths: list[Path], skipped: dict[str, list[Path]]) -> dict[Path, bool]:
    """Map each file to read to whether it is in `named_paths`, and add the others to `skipped`, by reason.

    Only the first block of a file is read, so that an oversized input is rejected early.
    """
    named_files = {os.path.realpath(path) for path in named_paths if not os.path.isdir(path)}
    files: dict[Path, bool] = {}
    visited_files = set()
    total_bytes = 0
    try:
        for path, skip_reason in _iterate_entries(named_paths):
            real_path = os.path.realpath(path)
            is_named = real_path in named_files
            if real_path in visited_files or (skip_reason and is_named):
                continue
            if skip_reason := skip_reason or ("" if is_named or _may_be_text(path) else _NOT_TEXT):
                skipped[skip_reason].append(path)
                continue
            visited_files.add(real_path)
            files[path] = is_named
            total_bytes += path.stat().st_size
            if total_bytes > MAX_DOCUMENT_BYTES:
                largest_file = max(files, key=lambda file: file.stat().st_size)
                raise InputError(
                    f"The text files are over the size limit of {MAX_DOCUMENT_BYTES / 2**20:g} MiB in total, and the "
                    f"largest so far is {largest_file}. Pass fewer paths, or list those to omit in a .ignore file."
                )
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    return files


def _iterate_entries(named_paths: list[Path]) -> Iterator[tuple[Path, str]]:
    """Yield each named file and each file of a named directory, with the reason to skip it or ""."""
    from recontext.text.directory_walk import walk_directory  # Deferred: `Backbone` does not need pathspec.

    for path in named_paths:
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            yield from list(walk_directory(path))  # Too many entries are rejected before a file is opened.
        elif stat.S_ISREG(mode):
            yield path, ""
        else:
            raise InputError(f"{path} is neither a regular file nor a directory. Save its content to a file.")


def _may_be_text(path: Path) -> bool:
    try:
        check_file_signature(path)
    except NotTextError:
        return False
    return True


def _convert_file(path: Path, text: str, splitter: Splitters, is_named: bool) -> list[Segment]:
    """Return one segment for the file, or one for each message of a chat file that `is_named`."""
    label = os.fsencode(path.as_posix()).decode(errors="backslashreplace")
    if isinstance(splitter, Mapping):
        splitter = splitter.get(path.suffix.lower(), get_splitter(path))
    elif splitter is None:
        splitter = get_splitter(path)
    has_default_splitter = splitter is get_splitter(path)
    if is_named and has_default_splitter and path.suffix.lower() in CHAT_SUFFIXES:
        messages = parse_chat(text, str(path))
        if messages is not None:
            return [replace(message, label=f"{label}, {message.label}") for message in messages]
    return [Segment(text.rstrip(), label, splitter=splitter, first_line=1)]


def _describe_skipped_files(skipped: Mapping[str, list[Path]]) -> str:
    sentences = []
    for reason, paths in skipped.items():
        names = ", ".join(repr(str(path)) for path in paths[:_LISTED_PATH_COUNT])
        sentences.append(
            f"Skipped {len(paths)} {reason} file(s): {names}{', ...' * (len(paths) > _LISTED_PATH_COUNT)}. "
        )
    return "".join(sentences)
