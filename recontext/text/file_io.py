"""Reading users' text and TOML files."""

import codecs
import contextlib
import io
import logging
import re
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from recontext.errors import InputError

MAX_DOCUMENT_BYTES = 32 * 2**20
_MAX_TOML_BYTES = 2**16
"""Small, because the parser's time is quadratic in the length of a dotted key."""
_SAMPLE_BYTES = 2**17
_WIDE_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_MAX_NESTING_DEPTH = 32
_ENCODING_HINT = "Save it as UTF-8 text, or name its encoding with --encoding."
_LOGGER = logging.getLogger(__name__)

_XML_PROLOG = r"(?:<\?[^>]*>\s*|<!--(?:(?!-->).)*-->\s*)*+"
_FORMAT_SIGNATURES = {
    "PDF": r"%PDF-\d",
    "PostScript": r"%!PS",
    "RTF": r"\{\\rtf",
    "HTML": _XML_PROLOG + r"<(?:!doctype\s+html|(?:html|head|body|meta|title)[\s>])",
    "an office document": _XML_PROLOG + r"<(?:w:wordDocument|w:document|pkg:package|office:document|Workbook)\b",
    "a saved web page or mail": r"(?:[\w-]+:[^\n]*\n|[ \t][^\n]*\n)*?Content-Type:\s*multipart/",
}
"""Patterns for the start of formats that decode as text, but whose source differs from the displayed text."""
_HTML_SUFFIXES = (".html", ".htm", ".xhtml")
_HTML_FRAGMENT = re.compile(r"<(?:p|div|h[1-6]|table|ul|ol|article|section|main|span)[\s>].*</\w+>", re.I | re.S)


class NotTextError(InputError):
    """Report that a file is binary or a formatted document."""


def check_file_signature(path: Path) -> None:
    """Raise NotTextError if the first block of the file at `path` shows that it is not plain text."""
    with open(path, "rb") as file:
        first_block = file.read(_SAMPLE_BYTES)
    if not first_block.startswith(_WIDE_BOMS):
        leading_text = first_block.decode("utf-8-sig", "replace")
        _reject_nul_characters(leading_text, str(path))
        _reject_formatted_document(leading_text, str(path))


@contextlib.contextmanager
def open_text(file: IO[bytes], name: str, encoding: str | None = None, *, quiet: bool = False) -> Iterator[IO[str]]:
    """Decode a binary file as a text stream, with no BOM and with `\\n` line endings.

    Args:
        file: A seekable binary file.
        name: The file's name, for messages and to recognise HTML by its suffix.
        encoding: The encoding to use unless the file is UTF-8 or has a BOM. By default chardet guesses it.
        quiet: Whether to omit the warning that names a guessed encoding.

    Raises:
        InputError: The file is binary, is a formatted document, or cannot be decoded.
    """
    first_block = file.read(_SAMPLE_BYTES)
    _reject_formatted_document(first_block.decode("utf-8-sig", "replace"), name)
    sample = first_block
    while sample and sample.isascii() and b"\0" not in sample:  # ASCII does not distinguish encodings.
        sample = file.read(_SAMPLE_BYTES)
    if encoding:
        _validate_encoding(encoding)
    if not encoding or _is_unicode(first_block, sample):
        encoding = _detect_encoding(sample, name, quiet)
    file.seek(0)
    try:
        with io.TextIOWrapper(file, encoding) as stream:
            leading_text = stream.read(_SAMPLE_BYTES)
            _reject_nul_characters(leading_text, name)
            _reject_formatted_document(leading_text.removeprefix("\ufeff"), name)
            stream.seek(0)
            if leading_text.startswith("\ufeff"):
                stream.read(1)
            yield stream
    except UnicodeError as error:
        cause = _describe_decode_error(error)
        raise InputError(f"{name} is not {encoding} throughout: {cause}. {_ENCODING_HINT}") from error


def _is_utf8(sample: bytes) -> bool:
    try:
        # A full-size sample may end inside a character.
        codecs.getincrementaldecoder("utf-8")().decode(sample, final=len(sample) < _SAMPLE_BYTES)
    except UnicodeDecodeError:
        return False
    return True


def _is_unicode(first_block: bytes, sample: bytes) -> bool:
    """Return whether a file has a BOM or is UTF-8. One `encoding` covers several files, and must not corrupt these."""
    if first_block.startswith(_WIDE_BOMS):
        return True
    # UTF-16 with no BOM (NUL bytes) and ISO-2022 (escape sequences) can be valid UTF-8 too.
    return _is_utf8(sample) and b"\0" not in sample and b"\x1b$" not in first_block


def _detect_encoding(sample: bytes, name: str, quiet: bool) -> str:
    if _is_utf8(sample):
        return "utf-8"
    import chardet

    detection = chardet.detect(sample, prefer_superset=True, no_match_encoding=None)
    encoding = detection["encoding"]
    if encoding is None:
        raise NotTextError(
            f"{name} is binary ({detection['mime_type']}), or its encoding cannot be guessed. {_ENCODING_HINT}"
        )
    is_certain = encoding.lower().startswith("utf") and detection["confidence"] == 1
    if not quiet and not is_certain:
        _LOGGER.warning(
            "%s is not UTF-8, and was read as %s, a guess. If that is wrong, set --encoding.", name, encoding
        )
    return encoding


def _validate_encoding(encoding: str) -> None:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError) as error:
        raise InputError(f"There is no text encoding {encoding!r}. Try utf-8, cp1252, mac-roman or gbk.") from error


def _describe_decode_error(error: UnicodeError) -> str:
    if not isinstance(error, UnicodeDecodeError):
        return str(error)
    preceding_text = error.object[max(0, error.start - 30) : error.start].decode(error.encoding, "ignore")
    return f"byte {error.object[error.start]:#04x} follows {preceding_text!r}"


def _reject_nul_characters(text: str, name: str) -> None:
    if "\0" in text:
        line_number = text.count("\n", 0, text.index("\0")) + 1
        raise NotTextError(
            f"{name} is binary, or UTF-16 with no BOM: line {line_number} contains a NUL character. {_ENCODING_HINT}"
        )


def _detect_document_format(leading_text: str, name: str) -> str | None:
    """Return the name of the format that `leading_text` starts, or None for plain text."""
    leading_text = leading_text.strip()
    for format_name, signature in _FORMAT_SIGNATURES.items():
        if re.match(signature, leading_text, re.IGNORECASE | re.DOTALL):
            return format_name
    suffix = Path(name).suffix.lower()
    if suffix in _HTML_SUFFIXES or (suffix != ".md" and _HTML_FRAGMENT.fullmatch(leading_text)):
        return "HTML"
    return None


def _reject_formatted_document(leading_text: str, name: str) -> None:
    if format_name := _detect_document_format(leading_text, name):
        raise NotTextError(f"{name} is {format_name}, not plain text. Save or export its text as a UTF-8 text file.")


def read_text(
    path: str | Path, limit: int = MAX_DOCUMENT_BYTES, *, encoding: str | None = None, allow_empty: bool = False
) -> str:
    """Return the text of the file at `path`, or of standard input for `-`. See `open_text` for `encoding`.

    Raises:
        InputError: The file is unreadable, over `limit` bytes, not plain text (such as PDF, HTML or RTF), or empty
            without `allow_empty`.
    """
    is_stdin = str(path) == "-"
    name = "Standard input" if is_stdin else str(path)
    try:
        if is_stdin:
            data = sys.stdin.buffer.read(limit + 1)
        else:
            with open(path, "rb") as file:
                data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from error
    if len(data) > limit:
        raise InputError(f"{name} is over the size limit of {limit / 2**20:g} MiB. Split it into smaller files.")
    with open_text(io.BytesIO(data), name, encoding) as stream:
        text = stream.read()
    _reject_nul_characters(text, name)
    if not text.strip() and not allow_empty:
        raise InputError(f"{name} is empty.")
    return text


def read_toml(path: str | Path) -> dict[str, Any]:
    """Return the tables of the TOML file at `path`, or raise InputError if it is unreadable or invalid."""
    text = read_text(path, _MAX_TOML_BYTES)
    too_deep_error = InputError(f"{path} is nested too deeply: over {_MAX_NESTING_DEPTH} levels.")
    try:
        tables = tomllib.loads(text)
    except RecursionError as error:
        raise too_deep_error from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    except ValueError as error:
        raise InputError(f"{path} contains a number of more than {sys.get_int_max_str_digits()} digits.") from error
    if _measure_nesting_depth(tables) > _MAX_NESTING_DEPTH:
        raise too_deep_error
    return tables


def _measure_nesting_depth(value: object) -> int:
    """Count the levels of nested lists and dicts in `value`, without recursion."""
    depth = 0
    level = [value]
    while level:
        children: list[object] = []
        for node in level:
            if isinstance(node, dict | list):
                children += node.values() if isinstance(node, dict) else node
        level = children
        depth += 1
    return depth
