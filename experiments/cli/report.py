"""`recontext report`."""

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from experiments.cli.arguments import Switch, split_names
from experiments.report.marker import REPORT, add_marker
from experiments.report.report_writer import check_report_path, make_no_records_error, write_report_file
from experiments.report.table_formats import OutputFormat, escape_control_characters, export_summary
from recontext.errors import InputError

_FORMATS_BY_EXTENSION: dict[str, OutputFormat] = {
    ".txt": "table",
    ".json": "json",
    ".csv": "csv",
    ".md": "markdown",
    ".tex": "latex",
    ".html": "html",
}


def report(
    *runs: Path,
    baseline: str | None = None,
    metrics: str | None = None,
    items: Switch = False,
    format: OutputFormat | None = None,
    json: Switch = False,
    out: Path | None = None,
) -> None:
    """Summarise runs with 95% intervals. Needs no model.

    Parameters
    ----------
    runs
        Run directories. Those that share a model and a task must have the same items and settings,
        except in HTML, which reports each directory separately.
    baseline
        The method that the others are compared with. Default: vanilla.
    metrics
        Show only these metrics, separated by commas.
    items
        List every item's scores and output, instead of the summary.
    format
        Default: the format of the extension of --out, or else a table. html is one offline page, with figures.
    json
        Short for --format json.
    out
        Write to this file (.txt, .json, .csv, .md, .tex or .html), instead of standard output. Only a previous
        report is replaced.
    """
    if not runs:
        raise InputError("Name a run directory: recontext report DIR.")
    output_format = _resolve_format(format, json, out)
    if out is not None:
        check_report_path(out)
    width = shutil.get_terminal_size().columns if out is None and sys.stdout.isatty() else None
    notes: list[str] = []
    if output_format == "html":
        if items or metrics:
            raise InputError("The HTML report contains every metric and no items: leave out --items and --metrics.")
        from experiments.page import render_report_page

        text = render_report_page(runs, baseline=baseline)
    elif items:
        if baseline is not None:
            raise InputError(f"--items lists scores, not differences: leave out --baseline {baseline}.")
        text, notes = _render_items(runs, metrics, output_format, width)
    else:
        text, notes = _render_summary(runs, baseline, metrics, output_format, width)

    # JSON, CSV and HTML already contain the generator marker. A table in the terminal needs none.
    if output_format in ("markdown", "latex") or (output_format == "table" and out is not None):
        text = add_marker(text, output_format, REPORT)
    if out is None:
        sys.stdout.write(text)
    else:
        write_report_file(out, text)
        print(f"Wrote {out}", file=sys.stderr)
    if output_format == "csv":  # the other formats contain their notes
        for note in notes:
            print(escape_control_characters(note), file=sys.stderr)


def _render_items(
    runs: Sequence[Path], metrics: str | None, output_format: OutputFormat, width: int | None
) -> tuple[str, list[str]]:
    """Return the per-item listing of `runs`, and its notes."""
    from experiments.analysis.merge_runs import merge_runs
    from experiments.record import drop_arrays
    from experiments.report.item_export import export_items

    merged_runs = merge_runs(runs, None if output_format == "json" else drop_arrays)
    if not merged_runs.records:
        raise make_no_records_error(runs, merged_runs.completeness.unfinished)
    if metrics:
        available_metrics = {name for record in merged_runs.records for name in record.metrics}
        selected_metrics = _select_metrics(metrics, available_metrics)
        for record in merged_runs.records:
            record.metrics = {name: value for name, value in record.metrics.items() if name in selected_metrics}
    return export_items(merged_runs, output_format, width), merged_runs.notes


def _render_summary(
    runs: Sequence[Path], baseline: str | None, metrics: str | None, output_format: OutputFormat, width: int | None
) -> tuple[str, list[str]]:
    """Return the summary of `runs`, and its notes."""
    from experiments.summary import summarise

    summary = summarise(*runs, baseline=baseline)
    if not summary.bases:
        raise make_no_records_error(runs, summary.unfinished)
    selected_metrics = _select_metrics(metrics, {row.metric for row in summary.rows})
    summary.rows = [row for row in summary.rows if row.metric in selected_metrics]
    return export_summary(summary, output_format, width), summary.notes


def _resolve_format(format: OutputFormat | None, json: bool, out: Path | None) -> OutputFormat:
    if json and format not in (None, "json"):
        raise InputError(f"--json and --format {format} disagree. Give one of them.")
    if json:
        return "json"
    if format or out is None:
        return format or "table"
    extension = out.suffix.lower()
    if extension not in _FORMATS_BY_EXTENSION:
        raise InputError(
            f"Cannot infer the format of --out {out}. "
            f"Use one of the extensions {', '.join(_FORMATS_BY_EXTENSION)}, or give --format."
        )
    return _FORMATS_BY_EXTENSION[extension]


def _select_metrics(metrics: str | None, available_metrics: set[str]) -> set[str]:
    """Return the names in the comma-separated `metrics`, or all `available_metrics` if there are none."""
    requested_metrics = set(split_names(metrics))
    if unknown_metrics := sorted(requested_metrics - available_metrics):
        raise InputError(
            f"This run has no metric {unknown_metrics[0]!r}. It has: {', '.join(sorted(available_metrics))}."
        )
    return requested_metrics or available_metrics
