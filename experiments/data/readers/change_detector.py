"""Detects that a file has changed while a run uses it."""

import hashlib
import time
from pathlib import Path

import xxhash

from recontext.errors import InputError

_TIMESTAMP_RESOLUTION_NS = 100_000_000


class DataChanged(InputError):
    """The data differs from what was opened. This aborts a run, whereas another `InputError` fails one item."""

    @classmethod
    def from_name(cls, name: object) -> "DataChanged":
        """Return the error for the file or hub set `name`."""
        return cls(f"{name} changed while it was in use. Restore it, or start a new run.")


class FileChangeDetector:
    """Rehashes a file only if its inode, size or timestamps have changed, so a check before each item is cheap."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._stat_signature = self._get_stat_signature()
        self._content_hash = self._hash_content()

    def check_unchanged(self) -> None:
        """Raise `DataChanged` if the file is unreadable, or its content differs from that at construction."""
        try:
            signature = self._get_stat_signature()
            has_same_signature = signature is not None and signature == self._stat_signature
            is_unchanged = has_same_signature or self._hash_content() == self._content_hash
        except OSError as error:
            raise DataChanged.from_name(self._path) from error
        if not is_unchanged:
            raise DataChanged.from_name(self._path)
        self._stat_signature = signature

    def _get_stat_signature(self) -> tuple[int, ...] | None:
        """Return the inode, size and timestamps, or None if another write could still get the same timestamp."""
        status = self._path.stat()
        if abs(time.time_ns() - status.st_mtime_ns) < _TIMESTAMP_RESOLUTION_NS:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _hash_content(self) -> bytes:
        with self._path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).digest()
