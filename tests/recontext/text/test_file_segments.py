"""Files and directories as segments."""

import os
from pathlib import Path

import pytest

from recontext.errors import InputError
from recontext.text.file_segments import load_file_segments
from recontext.text.segments import join_segments
from recontext.text.spans import split_sentences


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_files(*names, **contents):
    for name, content in (dict.fromkeys(names, "Text.") | contents).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def list_paths(paths):
    return [segment.label for segment in load_file_segments(paths) if segment.text]


def list_spans(paths, **options):
    return [span.labelled_text for span in split_sentences(join_segments(load_file_segments(paths, **options)))]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_label_has_the_path_and_the_line(encoding):
    write_files(**{"d/a.txt": "\r\n\r\nOne. Zwölf.\r\nThree.".encode(encoding), "d/empty.py": "", "b.csv": "x,y\n1,2"})
    assert list_spans(["d/", "b.csv", "./d/a.txt"]) == [
        "d/a.txt:3: One.",
        "d/a.txt:3: Zwölf.",
        "d/a.txt:4: Three.",
        "b.csv:1: x,y",
        "b.csv:2, columns x,y: 1,2",
    ]


def test_nested_ignore_files_take_precedence():
    rules = {"d/.gitignore": "\ufeff*.log\r\n/top.txt\r\nbuild/\r\n!\r\n", "d/s/.ignore": "!keep.log\nlocal.txt"}
    write_files("d/a.log", "d/top.txt", "d/local.txt", "d/s/build/x.txt", **rules)
    write_files("d/s/keep.log", "d/s/b.log", "d/s/top.txt", "d/s/local.txt")
    assert list_paths("d") == ["d/local.txt", "d/s/keep.log", "d/s/top.txt"]


def test_a_nested_ignore_file_can_include_a_directory_again():
    write_files(
        "lib/a.txt", "web/lib/b.txt", "web/lib/c.log", **{".gitignore": "lib/\n*.log", "web/.gitignore": "!lib/"}
    )
    assert list_paths(".") == ["web/lib/b.txt"]


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ("*\n!*/\n!*.txt", ["a/b/y.txt", "a/y.txt"]),
        ("a/**\n!a/x.log", ["a/x.log"]),
        ("*.log\n!a/", ["a/b/y.txt", "a/y.txt"]),
        ("a/*\n!a/b\n[z-a]", ["a/b/y.txt"]),
    ],
)
def test_a_pattern_matches_a_path_and_not_its_contents(rules, expected):
    write_files("a/x.log", "a/y.txt", "a/b/y.txt", **{".gitignore": rules})
    assert sorted(list_paths(".")) == expected


def test_a_repositorys_ignore_files_apply_below_it_unless_the_path_is_named():
    write_files("src/a.txt", "src/a.log", "src/b.txt", "build/c.txt", **{".gitignore": "*.log\nbuild"})
    assert list_paths("src") == ["src/a.log", "src/a.txt", "src/b.txt"]
    write_files(**{".git/info/exclude": "b.txt"})
    assert list_paths(["src", "build"]) == ["src/a.txt", "build/c.txt"]
    assert list_paths(["src", "src/a.log"]) == ["src/a.txt", "src/a.log"]


def test_hidden_files_and_secrets_are_read_only_if_named(caplog):
    write_files("d/.git/config", "d/.env", "d/id_rsa", "d/server.PEM", "d/credentials.json", "d/secrets.py")
    assert list_paths("d") == ["d/secrets.py"]
    assert "Skipped 3 possibly secret" in caplog.text
    assert list_paths(["d", "d/.env", "d/id_rsa"]) == ["d/secrets.py", "d/.env", "d/id_rsa"]


def test_links_fifos_and_binary_files_are_skipped_and_counted(caplog):
    write_files("d/a.txt", "outside/b.txt", **{"d/x.png": b"\x89PNG\0", "d/y.txt": "%PDF-1.4", "rules": "a.txt"})
    for name, target in {"file": "../outside/b.txt", "out": "../outside", "cycle": ".", ".ignore": "../rules"}.items():
        os.symlink(target, f"d/{name}")
    os.mkfifo("d/pipe")
    os.mkfifo("d/.gitignore")
    assert list_paths("d") == ["d/a.txt"]
    assert "Skipped 4 link or special" in caplog.text
    assert "Skipped 2 binary or formatted file(s): 'd/x.png', 'd/y.txt'." in caplog.text
    for path, message in {"d/pipe": "neither a regular file", "d/x.png": "binary", "missing": "No such file"}.items():
        with pytest.raises(InputError, match=message):
            load_file_segments(path)


def test_only_text_counts_towards_the_size_limit(monkeypatch):
    write_files("d/a.txt", **{"d/model.bin": b"\0", "d/z.txt": "word " * 2**15})
    os.truncate("d/model.bin", 2**30)
    assert list_paths("d") == ["d/a.txt", "d/z.txt"]
    os.truncate("d/z.txt", 2**25)
    monkeypatch.setattr("recontext.text.file_segments.read_text", None)
    with pytest.raises(InputError, match=r"limit of 32 MiB .*d/z\.txt"):
        load_file_segments("d")


def test_too_many_entries_are_rejected(monkeypatch):
    write_files("d/a", "d/s/b")
    monkeypatch.setattr("recontext.text.directory_walk.MAX_DIRECTORY_ENTRIES", 2)
    with pytest.raises(InputError, match="limit of 2 files"):
        load_file_segments("d")


def test_a_directory_without_text_is_rejected():
    write_files("d/.hidden", **{"d/x.bin": b"\0"})
    with pytest.raises(InputError, match=r"no text in d\. Skipped 1 binary"):
        load_file_segments("d")


def test_a_file_name_that_is_not_utf8_has_a_printable_label():
    write_files(os.fsdecode(b"d/caf\xe9\n.txt"))
    assert list_paths("d") == ["d/caf\\xe9 .txt"]


def test_a_splitter_applies_to_all_files_or_by_suffix():
    write_files(**{"a.sql": "x y", "b.txt": "u v"})
    assert list_spans(".", splitter=str.split) == ["a.sql:1: x", "a.sql:1: y", "b.txt:1: u", "b.txt:1: v"]
    assert list_spans(".", splitter={".sql": str.split}) == ["a.sql:1: x", "a.sql:1: y", "b.txt:1: u v"]
    with pytest.raises(InputError, match="by lowercase suffix"):
        load_file_segments(".", splitter={"sql": str.split})


def test_a_named_chat_file_is_read_as_messages():
    write_files(**{"chat.json": '[{"role": "user", "content": "Hi."}]'})
    assert list_spans("chat.json") == ["chat.json, user: Hi."]
