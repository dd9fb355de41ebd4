"""Render the report as one self-contained HTML file. Each run is summarised separately."""

import base64
import json
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined, Template

from experiments.analysis.merge_runs import MergedRuns
from experiments.analysis.sort_keys import get_method_sort_key
from experiments.analysis.summary_schema import Summary, SummaryRow
from experiments.record import Record
from experiments.report.changed_answers import find_changed_answers
from experiments.report.figure_inputs import build_toy_tables, load_run_for_page, open_runs, split_by_model
from experiments.report.headline_tables import LEAD_METRICS, build_headline_tables
from experiments.report.marker import REPORT, add_marker
from experiments.report.mechanism_summary import build_arm_table, describe_causes
from experiments.report.method_descriptions import list_method_definitions
from experiments.report.paper_comparison import CAVEAT, build_paper_tables
from experiments.report.report_writer import make_no_records_error, write_report_file
from experiments.report.table_formats import (
    INTERVALS_NOTE,
    build_evidence_table,
    build_pivot_tables,
    build_summary_tables,
    format_cell,
    format_sample_sizes,
    format_unfinished_warning,
)
from experiments.report.text_summary import (
    describe_alignment,
    describe_findings,
    describe_heads,
    describe_task_findings,
    describe_theorem_probe,
)
from experiments.report.theorem_summary import (
    CLAIM_SYMBOLS,
    SYMBOLS,
    build_claims_table,
    describe_theorem_status,
    format_verdict_counts,
)
from experiments.store import Run
from experiments.summary import summarise_merged_runs
from paper_figs.arm_table import list_arm_tables
from paper_figs.figure_data import FigureSources, ModelResults
from paper_figs.registry import FIGURE_KINDS, build_charts
from paper_figs.rendering.chart import Chart
from paper_figs.rendering.render import render_chart
from recontext.errors import InputError

_KINDS_BY_SECTION = {
    "mechanism": ["mechanism", "mechanism-by-layer"],
    "theorem": ["theorem", "toy-against-model", "assumptions"],
    "alignment": ["alignment-by-round", "alignment-by-layer"],
    "heads": ["head-map", "head-recall", "concentration", "causal"],
}
_KINDS_BY_SECTION["other"] = [
    kind for kind in FIGURE_KINDS if not any(kind in kinds for kinds in _KINDS_BY_SECTION.values())
]


def write_report(
    path: Path, runs: Sequence[Path], *, verdicts: list[dict] | None = None, notes: Sequence[str] = ()
) -> None:
    """Write the HTML report of `runs`.

    Args:
        path: The output file. An existing file is replaced only if it is an earlier report.
        runs: The run directories.
        verdicts: The result of `toy_memory.verdicts()`, which adds the claims and the figures of the toy model.
        notes: Paragraphs to show at the top of the page.

    Raises:
        InputError: If a run is invalid or has no records, or `path` cannot be written.
    """
    write_report_file(path, render_report_page(runs, verdicts=verdicts, notes=notes))


def render_report_page(
    runs: Sequence[Path],
    *,
    verdicts: list[dict] | None = None,
    notes: Sequence[str] = (),
    baseline: str | None = None,
) -> str:
    """Return the HTML of the report. `baseline` is as in `summarise`, and the other arguments as in `write_report`."""
    run_sections, model_results = _load_run_sections(runs, baseline)
    sources = FigureSources(model_results)
    arm_tables = [table for results in model_results for table in list_arm_tables(results)]
    page = _load_template().render(
        notes=notes,
        runs=run_sections,
        intervals_note=INTERVALS_NOTE,
        paper_caveat=CAVEAT,
        figures={section: _render_figures(sources, kinds) for section, kinds in _KINDS_BY_SECTION.items()},
        alignment_sentences=[sentence for results in model_results for sentence in describe_alignment(results)],
        head_sentences=[sentence for results in model_results for sentence in describe_heads(results)],
        mechanism=[(describe_causes(table), build_arm_table(table)) for table in arm_tables],
        theorem_status=describe_theorem_status(verdicts or ()),
        theorem_sentences=[sentence for results in model_results for sentence in describe_theorem_probe(results)],
        symbols=SYMBOLS,
        toy=_build_toy_section(verdicts) if verdicts else None,
    )
    return add_marker(page, "html", REPORT)


def _load_template() -> Template:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters["format_cell"] = format_cell
    return environment.from_string(files("experiments").joinpath("templates/report.html").read_text(encoding="utf-8"))


def _load_run_sections(
    run_directories: Sequence[Path], baseline: str | None
) -> tuple[list[dict[str, Any]], list[ModelResults]]:
    """Return the template variables of each run, and the results of all their models."""
    sections = []
    all_model_results: list[ModelResults] = []
    all_labels: set[str] = set()
    for run_name, run in open_runs(run_directories).items():
        content = load_run_for_page(run, run_name)
        if not content.records:
            raise make_no_records_error([run.directory], content.completeness.unfinished)
        labels = {record.method for record in content.records}
        all_labels |= labels
        # A run of probes alone need not have the baseline.
        uses_baseline = baseline in labels or any(record.role == "method" for record in content.records)
        summary = summarise_merged_runs(content, baseline if uses_baseline else None)
        model_results = FigureSources(split_by_model(run_name, run, content, summary.baseline)).model_results
        sections.append(_build_run_section(run_name, run, content, summary, model_results))
        all_model_results += model_results
    if baseline is not None and baseline not in all_labels:
        choices = ", ".join(sorted(all_labels))
        raise InputError(f"The baseline {baseline!r} is in none of these runs, which have: {choices}.")
    return sections, all_model_results


def _build_run_section(
    run_name: str, run: Run, content: MergedRuns, summary: Summary, model_results: Sequence[ModelResults]
) -> dict[str, Any]:
    baseline = summary.baseline
    method_rows = [row for row in summary.rows if row.role == "method"]
    probe_rows = [row for row in summary.rows if row.role == "probe"]
    notes = [*map(format_sample_sizes, summary.bases), *summary.notes]
    paper_table = run.manifest.settings.get("paper_table")
    paper_tables = list(build_paper_tables(method_rows, content.records, paper_table))
    if paper_table and not paper_tables:
        notes.append(f"No task and method of this run has the name of one in the paper's Table {paper_table}.")
    manifest = {key: value for key, value in run.manifest.to_json().items() if key != "planned"}
    examples = _sort_method_examples(content.records, baseline)
    labels = [record.method for record in examples]
    lead_rows = _select_lead_rows(method_rows, content.records, labels)
    return {
        "name": run_name,
        "unfinished": format_unfinished_warning(summary.unfinished),
        "findings": [sentences for results in model_results for sentences in describe_findings(results)],
        "task_findings": [sentences for results in model_results for sentences in describe_task_findings(results)],
        "definitions": list_method_definitions(examples),
        "lead_tables": list(build_headline_tables(lead_rows, labels, LEAD_METRICS)),
        "pivot_tables": list(build_pivot_tables(lead_rows)),
        "changes": [changes for results in model_results for changes in find_changed_answers(results)],
        "baseline": baseline,
        "headline_tables": list(build_headline_tables(method_rows, labels)),
        "failure_tables": list(build_summary_tables(Summary(baseline, failures=summary.failures))),
        "evidence_table": build_evidence_table(summary.evidence_counts),
        "notes": notes,
        "paper_tables": paper_tables,
        "method_tables": list(build_summary_tables(Summary(baseline, method_rows, summary.ranks, summary.gold_shares))),
        "probe_tables": list(build_summary_tables(Summary(baseline, probe_rows))),
        "manifest": json.dumps(manifest, indent=2, ensure_ascii=False),
    }


def _sort_method_examples(records: Sequence[Record], baseline: str) -> list[Record]:
    """Return one of `records` for each method's label, with that of `baseline` first."""
    examples = {record.method: record for record in records if record.role == "method"}
    return sorted(examples.values(), key=lambda record: (record.method != baseline, get_method_sort_key(record)))


def _select_lead_rows(rows: Sequence[SummaryRow], records: Sequence[Record], labels: Sequence[str]) -> list[SummaryRow]:
    """Return each model's pooled `rows`, or all its rows if it has none, with methods in the order of `labels`."""
    single_tasks = {(record.model, record.task) for record in records}
    pooled_models = {row.model for row in rows if (row.model, row.task) not in single_tasks}
    lead_rows = []
    for (model, task), task_rows in groupby(rows, attrgetter("model", "task")):
        if model not in pooled_models or (model, task) not in single_tasks:
            lead_rows += sorted(task_rows, key=lambda row: labels.index(row.method))
    return lead_rows


def _render_figures(sources: FigureSources, kinds: list[str] | None = None) -> list[dict[str, Any]]:
    charts, _ = build_charts(sources, kinds)
    figures = []
    for chart in charts:
        is_narrow = min(chart.column_count, len(chart.panels)) == 1
        one_column_url = None if is_narrow else _render_data_url(replace(chart, column_count=1))
        figures.append({"chart": chart, "url": _render_data_url(chart), "one_column_url": one_column_url})
    return figures


def _render_data_url(chart: Chart) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(render_chart(chart, ['svg'])['svg']).decode()}"


def _build_toy_section(verdicts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    refuted_claims = [claim for claim in verdicts if claim["counterexample"]]
    return {
        "verdict_counts": format_verdict_counts(verdicts),
        "symbols": CLAIM_SYMBOLS,
        "claims_table": build_claims_table(verdicts),
        "counterexamples": {claim["id"]: json.dumps(claim["counterexample"]) for claim in refuted_claims},
        "figures": _render_figures(FigureSources(toy_tables=build_toy_tables())),
    }
