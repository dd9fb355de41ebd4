"""Generator markers. Each output names the command that wrote it, and only that command may overwrite it."""

import csv
import io
import re
from pathlib import Path
from typing import Literal

from experiments.storage.overwrite_check import OutputPredicate

Generator = Literal["recontext report", "recontext figures", "recontext ask"]
REPORT: Generator = "recontext report"
FIGURES: Generator = "recontext figures"
ASK: Generator = "recontext ask"

KEY = "generator"
"""The first key of a JSON output, and the last column of a CSV output."""

_DOCTYPE = "<!doctype html>\n"
_TEXT_PREFIXES = {
    "table": "{}\n\n",
    "markdown": "<!-- {} -->\n\n",
    "latex": "% {}\n",
    "html": _DOCTYPE + "<!-- {} -->\n",
}
_IMAGE_MARKERS = {
    b"\x89PNG": "tEXtSoftware\0{}",
    b"%PDF": "/Creator ({})",
    b"<?xml": "<dc:title>{}</dc:title>",
}
"""By file signature: how matplotlib stores the `creator` that `paper_figs.rendering.render.render` is given."""
_HEAD_BYTES = 1 << 16


def add_marker(text: str, format: str, generator: Generator) -> str:
    """Return `text` with the marker at its start. `format` is table, markdown, latex or html."""
    return _build_prefix(format, generator) + (text.lstrip().removeprefix(_DOCTYPE) if format == "html" else text)


def _build_prefix(format: str, generator: Generator) -> str:
    return _TEXT_PREFIXES[format].format(f"{KEY}: {generator}")


def build_marker_check(generator: Generator) -> OutputPredicate:
    """Return a predicate for whether a file of any format has the marker of `generator` at the expected position."""

    def has_marker(path: Path) -> bool:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        for signature, marker in _IMAGE_MARKERS.items():
            if head.startswith(signature):
                return marker.format(generator).encode() in path.read_bytes()
        text = head.decode(errors="replace").replace("\r\n", "\n")
        return (
            any(text.startswith(_build_prefix(format, generator)) for format in _TEXT_PREFIXES)
            or re.match(rf'\{{\s*"{KEY}": "{generator}"', text) is not None
            or _read_csv_generator(text) == generator
        )

    return has_marker


def _read_csv_generator(text: str) -> str | None:
    """Return the marker in the first row, if the last column is the marker's."""
    rows = csv.reader(io.StringIO(text, newline=""))
    header, first_row = next(rows, []), next(rows, [])
    return first_row[-1] if header[-1:] == [KEY] and first_row else None
