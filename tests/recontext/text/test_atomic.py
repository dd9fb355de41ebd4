"""Atomic replacement of one file or several."""

import os
import stat

import pytest

from recontext.text.atomic import replace_atomically, write_atomically, write_files_atomically


def test_replace_keeps_the_old_content_if_the_writer_fails(tmp_path):
    path = tmp_path / "file.txt"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), replace_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("order", [list, reversed])
def test_write_files_changes_nothing_if_one_write_fails(tmp_path, order):
    path = tmp_path / "file.txt"
    path.write_text("old")
    with pytest.raises(OSError):
        write_files_atomically(dict.fromkeys(order([path, path / "child.txt"]), "new"))
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_write_follows_a_symlink_and_keeps_the_mode(tmp_path):
    target, link = tmp_path / "target.txt", tmp_path / "link.txt"
    target.write_text("old")
    target.chmod(0o640)
    link.symlink_to(target)
    write_atomically(link, "café")
    assert link.is_symlink()
    assert target.read_bytes() == "café".encode()
    assert stat.S_IMODE(target.stat().st_mode) == 0o640


def test_write_does_not_replace_a_pipe(tmp_path):
    path = tmp_path / "pipe"
    os.mkfifo(path)
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(path, b"data")
        assert reader.read() == b"data"
    assert path.is_fifo()
