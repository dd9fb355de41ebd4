"""Reading text and TOML files in any encoding."""

import gzip
import io
import random
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recontext.errors import InputError
from recontext.text.file_io import open_text, read_text, read_toml

WESTERN_TEXT = "The café opened in 1901 – “early”.\n\nZoë runs it for €5.\n"
ENCODERS = {
    "utf-8": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16-le": lambda text: ("\ufeff" + text).encode("utf-16-le"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "cp1252": lambda text: text.encode("cp1252"),
}


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoder_name", ENCODERS)
def test_read_text_normalizes_encoding_and_line_endings(tmp_path, encoder_name, newline):
    path = tmp_path / "doc.txt"
    path.write_bytes(ENCODERS[encoder_name](WESTERN_TEXT.replace("\n", newline)))
    assert read_text(path) == WESTERN_TEXT


def decode_bytes(data, name, encoding=None):
    with open_text(io.BytesIO(data), name, encoding) as text:
        return text.read()


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Привет мир, как дела", "cp1251"),
        ("今天的天气很好我们一起去公园散步", "gbk"),
        ("Młyn stoi nad rzeką. Zbudował go Łukasz w Łodzi.", "cp1250"),
        ("Die Mühle steht am Fluss. Jürgen hat sie gebaut.", "mac-roman"),
        ("Plain words. " * 30_000 + WESTERN_TEXT, "cp1252"),
    ],
    ids=lambda value: value[:9],
)
def test_open_text_detects_a_legacy_encoding_and_warns(text, encoding, caplog):
    assert decode_bytes(text.encode(encoding), "doc", encoding) == text and not caplog.text
    assert decode_bytes(text.encode(encoding), "doc") == text
    assert "doc is not UTF-8, and was read as" in caplog.text


@pytest.mark.parametrize("encoder_name", ["utf-8", "bom", "utf-16-le", "utf-16-be"])
def test_open_text_does_not_warn_for_unicode(encoder_name, caplog):
    text = "abc" + "海" * 100_000  # the sample ends inside a character
    assert decode_bytes(ENCODERS[encoder_name](text), "doc") == text and not caplog.text


@pytest.mark.parametrize(
    ("encoding", "message"),
    [("utf-8", "not utf-8 throughout: byte 0xa3 follows 'René paid '"), ("hex", "no text encoding"), ("?", "no text")],
)
def test_read_text_rejects_a_wrong_or_unknown_encoding(tmp_path, encoding, message):
    (tmp_path / "doc.txt").write_bytes("René paid ".encode() + b"\xa35")
    with pytest.raises(InputError, match=message):
        read_text(tmp_path / "doc.txt", encoding=encoding)


@pytest.mark.parametrize(
    ("name", "data", "format_name"),
    [
        ("a.txt", b"%PDF-1.3\n1 0 obj\n", "PDF"),
        ("a.pdf", b"%PDF-1.3\n%\x93\x8c\x8b\x9e\n\0", "PDF"),
        ("a.doc", b"{\\rtf1\\ansi Rain fell.}", "RTF"),
        ("a.txt", b"\n<!-- saved -->\n<!DOCTYPE html><p>Rain fell.", "HTML"),
        ("a.txt", "<HTML>Rain fell.".encode("utf-16"), "HTML"),
        ("a.txt", b"<div>Rain fell.</div>\n", "HTML"),
        ("a.htm", b"Rain <b>fell</b>.", "HTML"),
        ("a.xml", b'<?xml version="1.0"?>\n<w:wordDocument>', "an office document"),
        ("a.mht", b"MIME-Version: 1.0\r\nContent-Type: multipart/related;", "a saved web page"),
    ],
)
def test_read_text_rejects_formatted_documents(tmp_path, name, data, format_name):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=f"{name} is {format_name}.*, not plain text"):
        read_text(tmp_path / name)


@pytest.mark.parametrize(
    "text",
    ["A page starts with <html>, and a PDF with %PDF-1.4.", '<p align="center">Logo</p>\n# Notes', "a: b\n" * 50_000],
    ids=range(3),
)
def test_open_text_accepts_text_that_mentions_markup(text):
    assert decode_bytes(text.encode(), "doc.txt") == text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed = " + "[" * 2000 + "]" * 2000, "nested too deeply"),
        ("a." * 900 + "a = 1", "nested too deeply"),
        ("seed = " + "9" * 5000, "more than 4300 digits"),
        ("seed = ", "not valid TOML"),
    ],
    ids=["nested arrays", "dotted key", "long integer", "missing value"],
)
def test_read_toml_rejects_an_invalid_file(tmp_path, text, message):
    (tmp_path / "settings").write_text(text)
    with pytest.raises(InputError, match=message):
        read_toml(tmp_path / "settings")


def test_read_toml_accepts_a_bom_and_crlf(tmp_path):
    (tmp_path / "a.toml").write_bytes('[[tasks]]\r\nname = "é"'.encode("utf-8-sig"))
    assert read_toml(tmp_path / "a.toml") == {"tasks": [{"name": "é"}]}


@pytest.mark.parametrize("text", ["é", "x∑≤е", "x😀→±", "©三©", "ภาษาไทย", "{}[]#$%^&*" * 30, "# coding: latin-1\né"])
@pytest.mark.parametrize("encoder_name", ["utf-8", "bom", "utf-16-le"])
def test_open_text_decodes_short_or_ambiguous_unicode(text, encoder_name):
    assert decode_bytes(ENCODERS[encoder_name](text), "doc") == text


@settings(max_examples=60, deadline=None, database=None, derandomize=True)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), min_size=1))
def test_valid_utf8_is_always_read_as_utf8(text):
    assert decode_bytes(text.encode(), "doc") == text


@pytest.mark.parametrize(
    "data",
    [
        b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
        gzip.compress(b"hello" * 100),
        random.Random(1).randbytes(4000),
        "plain words".encode("utf-16-le"),
    ],
    ids=["png", "gzip", "noise", "utf-16 without a BOM"],
)
def test_open_text_rejects_binary_data(data):
    with pytest.raises(InputError, match=r"doc is binary.*Save it as UTF-8"):
        decode_bytes(data, "doc")


@pytest.mark.parametrize("data", [b"", b" \r\n\t", b"\xef\xbb\xbf"])
def test_read_text_rejects_an_empty_file(tmp_path, data):
    (tmp_path / "doc.txt").write_bytes(data)
    with pytest.raises(InputError, match=r"doc\.txt is empty"):
        read_text(tmp_path / "doc.txt")


def test_read_text_names_a_missing_file_or_a_directory(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*absent\.txt: No such file"):
        read_text(tmp_path / "absent.txt")
    with pytest.raises(InputError, match=f"Cannot read .*{tmp_path.name}"):
        read_text(tmp_path)


def test_read_text_rejects_a_file_over_the_limit(tmp_path):
    (tmp_path / "doc.txt").write_text("0123456789")
    assert read_text(tmp_path / "doc.txt", limit=10) == "0123456789"
    with pytest.raises(InputError, match="over the size limit"):
        read_text(tmp_path / "doc.txt", limit=9)


def test_read_text_reads_standard_input_for_a_dash(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(WESTERN_TEXT.encode("cp1252"))))
    assert read_text("-") == WESTERN_TEXT
