"""Atomic file writes: a reader sees the old content or the new content, never a part."""

import os
import stat
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename it to `path` if the block succeeds.

    Parent directories are created and symbolic links are followed. An existing file keeps its mode. A new file gets
    the umask's, even if the writer creates private files, as safetensors does.
    """
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        temporary_path.touch(exist_ok=False)
        mode = stat.S_IMODE((target if target.exists() else temporary_path).stat().st_mode)
        yield temporary_path
        temporary_path.chmod(mode)
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes) -> None:
    """Write `content` to `path`. See `write_files_atomically`."""
    write_files_atomically({path: content})


def write_files_atomically(contents: Mapping[Path, str | bytes]) -> None:
    """Write each value of `contents` to a temporary file, then rename them all in order. Text is encoded as UTF-8.

    No regular file changes until all contents are on disk.
    """
    with ExitStack() as pending_renames:
        for path, content in reversed(list(contents.items())):  # The stack unwinds in reverse.
            data = content.encode() if isinstance(content, str) else content
            if path.exists() and not path.is_file():  # A rename would replace a device or a pipe.
                path.write_bytes(data)
            else:
                _write_and_sync(pending_renames.enter_context(replace_atomically(path)), data)


def _write_and_sync(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
