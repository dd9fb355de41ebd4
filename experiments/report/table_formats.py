"""Format tables and summaries as terminal text, JSON, CSV, Markdown or LaTeX. All text is escaped for its format."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, fields
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import Literal

from experiments.analysis.evidence_counts import DESCRIPTIONS
from experiments.analysis.summary_schema import EvidenceCount, SampleSizes, Summary, SummaryRow
from experiments.report import marker
from experiments.report.terminal_table import format_columns, wrap_text
from paper_figs.confidence_level import MIN_CLUSTERS, format_cluster_counts
from paper_figs.metric_names import COST_METRICS, DEPTH_RECALL_METRICS

OutputFormat = Literal["table", "json", "csv", "markdown", "latex", "html"]
Cell = str | int | float | None

INTERVALS_NOTE = (
    "Brackets are 95% intervals over clusters of questions, and differences are paired, item by item. There is no "
    f"interval from fewer than {MIN_CLUSTERS} clusters (large ones count for less), for costs, or for an amount "
    "that never varies."
)

_PIVOT_TABLES = {
    "Evidence recall by the evidence's depth in the document": dict(
        zip(DEPTH_RECALL_METRICS, ("first third", "middle third", "last third"), strict=True)
    ),
    "Cost of one question with its prefill, and amortised over the questions about a document": {
        "tflops": "TFLOPs",
        "amortised_tflops": "amortised TFLOPs",
        "seconds": "seconds",
        "amortised_seconds": "amortised seconds",
    },
}
"""By title, the metrics of a table with one row for each method, and their column headings."""
_PIVOTED_METRICS = {*COST_METRICS, *(metric for columns in _PIVOT_TABLES.values() for metric in columns)} - {"seconds"}
"""The table of means keeps `seconds`, which is the only cost in an earlier release's records."""

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_FORMULA_PREFIX = re.compile(r"\t|\s*[=+\-@＝＋－＠]")
# An underscore inside a word is never emphasis, and a bracket opens a link only before ( [ or :.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*|~$#]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[:]|:(?=//)|(?<=www)\.|@")
_HTML_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "\n": "<br>"})
_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    # Without braces, a [ or * at the start of a row would be parsed as an argument of the preceding \\.
    | {character: "{" + character + "}" for character in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\textasciigrave{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "\n": " "}
)
_LATEX_PREAMBLE_COMMENT = r"% Needs \usepackage{booktabs,longtable} and \usepackage[T1]{fontenc}."
_LATEX_WRAPPED_COLUMNS = ("output", "error", "commonest error")


@dataclass(frozen=True)
class Table:
    """A table whose cells are not yet formatted or escaped."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]


def export_summary(summary: Summary, format: OutputFormat, width: int | None = None) -> str:
    """Format `summary` in any `format` but HTML. `width` is as in `render_tables`."""
    if format == "json":
        return json.dumps({marker.KEY: marker.REPORT, **asdict(summary)}, indent=2) + "\n"
    if format == "csv":
        return render_csv(_build_csv_table(summary), marker.REPORT)
    notes = [INTERVALS_NOTE, *map(format_sample_sizes, summary.bases), *summary.notes]
    warning = format_unfinished_warning(summary.unfinished)
    return render_tables(build_summary_tables(summary), notes, format, width, warning)


def format_unfinished_warning(progress: str | None) -> str | None:
    """Return the warning for an incomplete run's `progress`, or None if `progress` is None."""
    return progress and f"Unfinished: {progress}."


def format_sample_sizes(sizes: SampleSizes) -> str:
    """Return a sentence with the item, document and cluster counts of `sizes`, and its scoring rules."""
    counts = format_cluster_counts(sizes.documents, sizes.clusters)
    scoring = f", under {sizes.scoring} scoring" if sizes.scoring else ""
    return f"{sizes.model}, {sizes.task}: n = {sizes.items}, in {counts}{scoring}."


def build_summary_tables(summary: Summary) -> Iterator[Table]:
    """Yield the means of `summary` by model, task and role, then one table for each of its other parts."""
    mean_rows = [row for row in summary.rows if row.role != "method" or row.metric not in _PIVOTED_METRICS]
    for (model, task, role), group in groupby(mean_rows, attrgetter("model", "task", "role")):
        title = f"{model}, {task}: probes" if role == "probe" else f"{model}, {task}"
        yield _build_means_table(title, role, list(group), summary.baseline)
    yield from build_pivot_tables(summary.rows)
    rows: list[list[Cell]]
    if summary.gold_shares:
        rows = [
            [share.model, share.task, share.method, share.n, format_interval(share.share, share.low, share.high)]
            for share in summary.gold_shares
        ]
        yield Table("Share of gold replay's gain in answer_logprob", ["model", "task", "method", "n", "share"], rows)
    if summary.ranks:
        rows = [[rank.model, rank.method, rank.columns, f"{rank.average_rank:.2f}"] for rank in summary.ranks]
        yield Table("Average rank (1 is best)", ["model", "method", "columns", "rank"], rows)
    if summary.failures:
        columns = ["model", "task", "method", "failed", "of", "commonest error"]
        yield Table("Failed items, left out of every mean", columns, list(map(astuple, summary.failures)))
    if summary.evidence_counts:
        yield build_evidence_table(summary.evidence_counts)


def build_evidence_table(counts: Iterable[EvidenceCount]) -> Table:
    """Build a table with one row for each of `counts`."""
    rows: list[list[Cell]] = []
    for count in counts:
        description = f"{DESCRIPTIONS[count.tag]} ({count.tag})"
        affected_items = f"{count.affected_items} of {count.items}"
        rows.append([count.model, count.task, count.method or "all", count.total, description, affected_items])
    return Table("Limits of the evidence", ["model", "task", "method", "count", "of", "items affected"], rows)


def _build_means_table(title: str, role: str, rows: Sequence[SummaryRow], baseline: str) -> Table:
    has_differences = any(row.n_paired for row in rows)
    columns = ["metric", role, "n", "mean"]
    if has_differences:
        columns += [f"vs {baseline}", "pairs"]
    table_rows = []
    for row in rows:
        cells: list[Cell] = [row.metric, row.method, row.n, format_interval(row.mean, row.mean_low, row.mean_high)]
        if has_differences:
            cells += [format_interval(row.delta, row.low, row.high, "+"), row.n_paired]
        table_rows.append(cells)
    return Table(title, columns, table_rows)


def build_pivot_tables(rows: Sequence[SummaryRow]) -> Iterator[Table]:
    """Yield the tables of recall by depth and of costs, if the methods in `rows` have those metrics."""
    for title, headings in _PIVOT_TABLES.items():
        if (table := _build_pivot_table(title, headings, rows)).rows:
            yield table


def _build_pivot_table(title: str, headings: Mapping[str, str], rows: Sequence[SummaryRow]) -> Table:
    """Build a table of the methods in `rows`, with a column for each metric in `headings` that any of them has."""
    cells_by_method: dict[tuple[str, str, str], dict[str, str]] = {}
    for row in rows:
        if row.role == "method":
            cells = cells_by_method.setdefault((row.model, row.task, row.method), {})
            if row.metric in headings:
                count = f" (n = {row.n})" if row.metric in DEPTH_RECALL_METRICS else ""
                cells[row.metric] = format_interval(row.mean, row.mean_low, row.mean_high) + count
    # An earlier release's seconds omit a stored prefill, so they are not listed as a total cost.
    cells_by_method = {key: cells for key, cells in cells_by_method.items() if cells.keys() - {"seconds"}}
    metrics = [metric for metric in headings if any(metric in cells for cells in cells_by_method.values())]
    columns = ["model, task", "method", *(headings[metric] for metric in metrics)]
    table_rows = [
        [f"{model}, {task}", method, *map(cells.get, metrics)]
        for (model, task, method), cells in cells_by_method.items()
    ]
    if len({row[0] for row in table_rows}) == 1:
        return Table(f"{title}: {table_rows[0][0]}", columns[1:], [row[1:] for row in table_rows])
    return Table(title, columns, table_rows)


def _build_csv_table(summary: Summary) -> Table:
    """Flatten `summary` into one table in which each row is self-contained."""
    task_metadata = {(sizes.model, sizes.task): (sizes.documents, sizes.scoring) for sizes in summary.bases}
    table_rows = []
    for row in (*summary.rows, *_iter_derived_rows(summary)):
        document_count, scoring = task_metadata.get((row.model, row.task), (None, None))
        table_rows.append([*vars(row).values(), summary.baseline, document_count, scoring, summary.unfinished])
    row_fields = [field.name for field in fields(SummaryRow)]
    return Table("", [*row_fields, "baseline", "documents", "scoring", "unfinished"], table_rows)


def _iter_derived_rows(summary: Summary) -> Iterator[SummaryRow]:
    """Yield the gold shares, ranks, failure rates and evidence counts of `summary` as rows of pseudo-metrics."""
    for share in summary.gold_shares:
        interval = share.share, share.low, share.high
        yield SummaryRow(share.model, share.task, share.method, "gold_share", share.n, *interval)
    for rank in summary.ranks:
        yield SummaryRow(rank.model, "", rank.method, "average_rank", rank.columns, rank.average_rank)
    roles = {description.method: description.role for description in summary.measured}
    for failure in summary.failures:
        rate = failure.failed / failure.attempted
        role = roles[failure.method]
        yield SummaryRow(
            failure.model, failure.task, failure.method, "failure_rate", failure.attempted, rate, role=role
        )
    for count in summary.evidence_counts:
        role = roles[count.method] if count.method else "data"
        for metric, value in ((f"{count.tag}_total", count.total), (f"{count.tag}_items", count.affected_items)):
            yield SummaryRow(count.model, count.task, count.method or "", metric, count.items, value, role=role)


def format_interval(value: float | None, low: float | None, high: float | None, sign: str = "") -> str:
    """Return "value [low, high]" at one precision, omitting what is None. `sign` is a format option, such as "+"."""
    if value is None:
        return ""
    magnitude = max(abs(value), abs(low or 0), abs(high or 0))
    spec = sign + ("z.1f" if abs(value) >= 20 else _choose_precision(magnitude))
    return f"{value:{spec}}" if low is None else f"{value:{spec}} [{low:{spec}}, {high:{spec}}]"


def _choose_precision(magnitude: float) -> str:
    """Return the format of three decimals, or of two significant digits where three decimals would hold fewer."""
    return "z.2g" if 0 < magnitude < 0.005 else "z.3f"


def escape_control_characters(text: str) -> str:
    """Replace the control characters, direction overrides and lone surrogates in `text` by escape sequences."""
    if text.isprintable():
        return text
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def format_cell(cell: Cell) -> str:
    """Convert `cell` to printable text. A float is rounded, and None becomes empty."""
    if isinstance(cell, float):
        return format(cell, _choose_precision(abs(cell)))
    return "" if cell is None else escape_control_characters(str(cell))


def render_csv(table: Table, generator: marker.Generator) -> str:
    """Return `table` as CSV, with the marker of `generator` as its last column."""
    buffer = io.StringIO()
    # All text is quoted: in a spreadsheet that also splits at semicolons, `a;=1` would otherwise start a formula.
    writer = csv.writer(buffer, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow([*map(_escape_csv_cell, table.columns), marker.KEY])
    writer.writerows([*map(_escape_csv_cell, row), generator] for row in table.rows)
    return buffer.getvalue()


def _escape_csv_cell(cell: Cell) -> Cell:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if not isinstance(cell, str):
        return cell
    text = escape_control_characters(cell)
    return f"'{text}" if _FORMULA_PREFIX.match(text) else text


def render_tables(
    tables: Iterable[Table], notes: Sequence[str], format: OutputFormat, width: int | None, warning: str | None = None
) -> str:
    """Render `warning`, `tables` and `notes`, in that order, as terminal text, Markdown or LaTeX.

    `width` is the number of terminal columns at which the table `format` wraps. None disables wrapping.
    """
    warnings = [warning] if warning else []
    if format == "markdown":
        blocks = [*map(_escape_markdown, warnings), *map(_render_markdown_table, tables), *map(_escape_markdown, notes)]
        return "\n\n".join(blocks) + "\n"
    if format == "latex":
        blocks = [*map(_escape_latex, warnings), *map(_render_latex_table, tables), *map(_escape_latex, notes)]
        return "\n\n".join([_LATEX_PREAMBLE_COMMENT, *blocks]) + "\n"
    lines = [*wrap_text(format_cell(warning), width), ""] if warning else []
    for table in tables:
        lines += [*wrap_text(format_cell(table.title), width), *_render_terminal_table(table, width), ""]
    for note in notes:
        lines += wrap_text(format_cell(note), width)
    return "".join(line.rstrip() + "\n" for line in lines)


def _render_terminal_table(table: Table, width: int | None) -> Iterator[str]:
    """Return the lines of `table`. A first cell that equals the one above it is left blank."""
    rows = []
    for first_cell, group in groupby(table.rows, itemgetter(0)):
        for index, row in enumerate(group):
            rows.append(["" if index else format_cell(first_cell), *map(format_cell, row[1:])])
    return format_columns(list(map(format_cell, table.columns)), rows, width)


def _escape_markdown(cell: Cell) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", format_cell(cell)).translate(_HTML_ESCAPES)


def _render_markdown_table(table: Table) -> str:
    header, *body = ("| " + " | ".join(map(_escape_markdown, row)) + " |" for row in (table.columns, *table.rows))
    separator = "|" + "---|" * len(table.columns)
    return "\n".join([f"### {_escape_markdown(table.title)}", "", header, separator, *body])


def _escape_latex(cell: Cell) -> str:
    """Escape special characters, and separate consecutive hyphens so that they do not form a dash."""
    return re.sub(r"-(?=-)", "-{}", format_cell(cell).translate(_LATEX_ESCAPES))


def _render_latex_table(table: Table) -> str:
    header, *body = (" & ".join(map(_escape_latex, row)) + r" \\" for row in (table.columns, *table.rows))
    column_spec = "".join(r"p{0.25\linewidth}" if name in _LATEX_WRAPPED_COLUMNS else "l" for name in table.columns)
    header_lines = [r"\toprule", header, r"\midrule"]
    lines = [
        r"{\footnotesize\setlength{\tabcolsep}{4pt}",
        rf"\begin{{longtable}}{{{column_spec}}}",
        rf"\caption{{{_escape_latex(table.title)}}} \\",
        *header_lines,
        r"\endfirsthead",
        *header_lines,
        r"\endhead",
        *body,
        r"\bottomrule",
        r"\end{longtable}}",
    ]
    return "\n".join(lines)
