import csv
import io
import json
import re

import pytest
from markdown_it import MarkdownIt
from rich.cells import cell_len

from experiments.analysis.merge_runs import MergedRuns
from experiments.report import item_export
from experiments.report.table_formats import Table, export_summary, format_interval, render_tables
from tests.experiments.fixtures.fake_worker import METHODS, build_record
from tests.experiments.report.summary_helpers import summarise_records

SPECIAL_TEXTS = [
    "a | b \\| c \\",
    "<script>alert(1)</script> &amp;",
    "![x](y.png) [a][b] [c]: d",
    "**bold** _it_ a_b `code` ~~gone~~ $x$ #",
    "[red]markup[/blue] :smile:",
    'say "hi", then; =1+1',
    "\\input{x} 100% & ^",
]


def build_text_records(text):
    return [build_record(0, "vanilla", method=text, task=text, output=text)]


def export_items(records, format):
    return item_export.export_items(MergedRuns(records), format)


def export_items_and_summary(text, format):
    return export_items(build_text_records(text), format), export_summary(
        summarise_records(build_text_records(text)), format
    )


@pytest.fixture(scope="module")
def summary():
    records = [build_record(index, method) for index in range(60) for method in METHODS]
    return summarise_records([*records, build_record(60, "gold", metrics={}, error="too long")])


def test_csv_matches_json_without_rounding(summary):
    rows = json.loads(export_summary(summary, "json"))["rows"]
    csv_rows = list(csv.DictReader(io.StringIO(export_summary(summary, "csv"))))
    run_columns = {
        "baseline": "vanilla",
        "documents": "",
        "scoring": "",
        "unfinished": "",
        "generator": "recontext report",
    }
    for row, csv_row in zip(rows, csv_rows[: len(rows)], strict=True):
        assert csv_row == {name: "" if value is None else str(value) for name, value in row.items()} | run_columns
    assert {csv_row["metric"] for csv_row in csv_rows[len(rows) :]} == {"gold_share", "average_rank", "failure_rate"}


@pytest.mark.parametrize("format", ["table", "markdown", "latex"])
def test_text_formats_show_intervals_failures_and_match(summary, format):
    text = export_summary(summary, format).replace("{[}", "[").replace("{]}", "]")
    gold = summary.rows[1]
    assert f"{gold.delta:+.3f} [{gold.low:+.3f}, {gold.high:+.3f}]" in text
    assert "too long" in text
    assert "random was given the replay tokens of recontext" in text


def test_terminal_table_wraps_without_truncating(summary):
    narrow, wide = (export_summary(summary, "table", width) for width in (60, None))
    assert max(map(len, narrow.splitlines())) <= 60
    assert sorted(re.findall(r"\d", narrow)) == sorted(re.findall(r"\d", wide))


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\tx", "\n=1"])
def test_csv_escapes_formulas(text):
    items, summary = (next(csv.DictReader(io.StringIO(export))) for export in export_items_and_summary(text, "csv"))
    assert items["output"] == items["task"] == summary["method"] == f"'{text}"
    assert float(items["answer_logprob"]) < 0


@pytest.mark.parametrize("text", SPECIAL_TEXTS)
def test_text_round_trips_through_csv_json_and_table(text):
    assert next(csv.DictReader(io.StringIO(export_items(build_text_records(text), "csv"))))["output"] == text
    assert json.loads(export_items(build_text_records(text), "json"))["items"] == build_text_records(text)
    assert export_items(build_text_records(text), "table").count(text) == 3


@pytest.mark.parametrize("text", SPECIAL_TEXTS)
def test_markdown_renders_text_literally(text):
    for export in export_items_and_summary(text, "markdown"):
        tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(export)
        cells = [token.children for token in tokens if token.type == "inline"]
        assert {part.type for cell in cells for part in cell} == {"text"}
        texts = ["".join(part.content for part in cell) for cell in cells]
        assert text in texts and f"no-model, {text}" in texts


def test_markdown_keeps_newline_inside_cell():
    assert "| a<br><br>b |" in export_items(build_text_records("a\n\r\nb"), "markdown")


def test_latex_escapes_special_characters():
    escaped = r"{[}\textbackslash{}input\{x\} 5\% \& \$a\_b\textasciicircum{}\$ \#\textasciitilde{}\textless{}-{}-  z"
    for export in export_items_and_summary("[\\input{x} 5% & $a_b^$ #~<--\n\nz", "latex"):
        assert f"& {escaped} &" in export
        assert rf"\caption{{no-model, {escaped}}}" in export


@pytest.mark.parametrize("format", ["table", "csv", "markdown", "latex", "json"])
def test_exports_escape_control_characters(format):
    for export in export_items_and_summary("\x1b[2J\x00\ud800", format):
        assert not re.search("[\x1b\x00\ud800]", export)
        assert "ud800" in export


@pytest.mark.parametrize("width", [None, 24])
def test_terminal_table_aligns_wide_characters_and_newlines(width):
    rows = [["日本語日本語日本語日本語", "x"], ["a\nb", "x"], ["c", "x"]]
    lines = render_tables([Table("", ["text", "mark"], rows)], [], "table", width).splitlines()
    assert len({cell_len(line) for line in lines if line.endswith("x")}) == 1
    assert "b" in lines and "".join(lines).count("語") == 4
    assert max(map(cell_len, lines)) == (width or 30)


def test_format_interval_keeps_significant_digits():
    assert format_interval(0.00042, 0.0001, 0.00074, "+") == "+0.00042 [+0.0001, +0.00074]"
