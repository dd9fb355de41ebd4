"""Listing of the files in a directory, without ignored files, hidden files, secrets and links."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from recontext.errors import InputError
from recontext.text.ignore_rules import is_ignored, load_ignore_rules, load_inherited_rules

MAX_DIRECTORY_ENTRIES = 100_000
_SECRETS = GitIgnoreSpec.from_lines(
    [
        *(f"*.{suffix}" for suffix in ("env", "pem", "key", "ppk", "p12", "pfx", "tfstate", "tfvars")),
        *(f"id_{algorithm}*" for algorithm in ("rsa", "dsa", "ecdsa", "ed25519")),
        *(
            f"*{name}*.{suffix}"
            for name in ("secret", "credential")
            for suffix in ("json", "yaml", "yml", "toml", "ini")
        ),
        "credentials",
    ]
)


class DirectoryEntry(NamedTuple):
    """A file to read, or a path that is skipped and reported."""

    path: Path
    skip_reason: str = ""


def walk_directory(directory: Path) -> Iterator[DirectoryEntry]:
    """Yield the entries below `directory` that are neither hidden nor ignored: sorted by name, and files first.

    Raises:
        InputError: A directory is unreadable, or there are over `MAX_DIRECTORY_ENTRIES` entries.
    """
    root = directory.resolve()
    entry_count = 0
    pending = [(root, load_inherited_rules(root))]
    while pending:
        parent, rules = pending.pop()
        rules = (*rules, *load_ignore_rules(parent))
        subdirectories = []
        for entry in _list_entries(parent):
            path, is_directory = Path(entry.path), entry.is_dir(follow_symlinks=False)
            if entry.name.startswith(".") or is_ignored(path, is_directory, rules):
                continue
            entry_count += 1
            if entry_count > MAX_DIRECTORY_ENTRIES:
                raise InputError(
                    f"{directory} is over the limit of {MAX_DIRECTORY_ENTRIES:,} files and directories. "
                    "Pass a subdirectory, or list the paths to omit in a .ignore file."
                )
            if is_directory:
                subdirectories.append((path, rules))
            else:
                yield DirectoryEntry(directory / path.relative_to(root), _get_skip_reason(entry))
        pending += reversed(subdirectories)


def _list_entries(directory: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(directory) as entries:
            return sorted(entries, key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(
            f"Cannot read {directory}: {error.strerror}. To omit it, list it in a .ignore file."
        ) from error


def _get_skip_reason(entry: os.DirEntry[str]) -> str:
    # A link to a file inside the directory adds nothing, since that file is read or omitted under its own name.
    if not entry.is_file(follow_symlinks=False):
        return "link or special"
    return "possibly secret" if _SECRETS.match_file(entry.name.lower()) else ""
