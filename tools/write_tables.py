"""Write docs/tables.md from the shipped records: `python -m tools.write_tables`, from the repository's root."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import mode

from experiments.report.bundled_results import RESULTS_DIRECTORY
from experiments.report.figure_inputs import read_sources
from experiments.report.table_formats import INTERVALS_NOTE, Cell, Table, format_interval, render_tables
from paper_figs.figure_data import ModelResults
from paper_figs.item_scores import MetricEstimate, align_scores, estimate_metric
from paper_figs.stats import gain_ratio
from tools.table_sections import SECTIONS, Comparison, Section

PAGE_PATH = Path("docs/tables.md")
_ACCURACY = "substring_match"
_OUTCOME_METRICS = (_ACCURACY, "exact_match", "f1", "answer_logprob", "answer_margin", "evidence_recall")
_MEAN_METRICS = (*_OUTCOME_METRICS, "replay_tokens", "starts_with_answer")
_INTRODUCTION = f"""\
# Appendix: tables

`python -m tools.write_tables` generates this page from the records in `paper_figs/results`,
with one section for each run. [The mechanism study's tables](mechanism.md#results) are on its own page.
[The appendix's notes](appendix.md) give the methods and limits.
[Experiments](experiments.md#metrics) and [probes](probes.md) define the metrics.

{INTERVALS_NOTE} A cell gives its own n where that differs from its column's.
Planned comparisons are those of [the study's plan](../studies/long/README.md).
None is corrected for multiple comparisons.
"""


@dataclass(frozen=True)
class _Row:
    """The mean of `label` in `results`, or its paired difference from `baseline` in `baseline_results`."""

    title: str
    results: ModelResults
    label: str
    baseline_results: ModelResults | None = None
    baseline: str = ""

    def estimate_metric(self, metric: str, task: str | None = None) -> MetricEstimate | None:
        """Estimate `metric` on `task`, or on all tasks if it is None. Return None if no item has it."""
        scores = self.results.get_scores(self.label, metric, task)
        if self.baseline_results is None:
            return estimate_metric(metric, scores) if scores else None
        baseline_scores = self.baseline_results.get_scores(self.baseline, metric, task)
        return estimate_metric(metric, scores, baseline_scores) if scores.keys() & baseline_scores else None


def render_page() -> str:
    """Return the Markdown of the page."""
    blocks = [_INTRODUCTION]
    for section in SECTIONS:
        blocks.append(f"## {section.run}\n\n{section.description}\n")
        for results in _load_run(section.run):
            tables = [*_build_method_tables(section, results), _build_probe_table(section, results)]
            blocks.append(f"{results.source}.\n")
            blocks.append(render_tables([table for table in tables if table.rows], [], "markdown", None))
    return "\n".join(blocks)


@cache
def _load_run(run: str) -> Sequence[ModelResults]:
    return read_sources([RESULTS_DIRECTORY / run]).model_results


def _build_difference_rows(results: ModelResults, comparisons: Sequence[Comparison], labels: list[str]) -> list[_Row]:
    """Build a row for each of `comparisons` whose label is in `labels`."""
    rows = []
    for label, baseline, baseline_run in comparisons:
        (baseline_results,) = _load_run(baseline_run) if baseline_run else [results]
        title = f"{label} − {baseline}" + (f" of {baseline_run}" if baseline_run else "")
        if label in labels:
            rows.append(_Row(title, results, label, baseline_results, baseline))
    return rows


def _build_method_tables(section: Section, results: ModelResults) -> Iterator[Table]:
    labels = sorted(results.methods, key=lambda label: (label != "vanilla", label))
    means = [_Row(label, results, label) for label in labels]
    if not section.pool_tasks:
        cells = {
            f"{row.title}, {task}": [row.estimate_metric(metric, task) for metric in _MEAN_METRICS]
            for row in means
            for task in sorted(results.tasks)
        }
        yield _build_table("Means", _MEAN_METRICS, cells)
        return
    planned = _build_difference_rows(results, section.planned, labels)
    exploratory = _build_difference_rows(results, section.exploratory, labels)
    yield _build_metric_table("Means", means, _MEAN_METRICS)
    yield _build_metric_table("Planned comparisons", planned, _OUTCOME_METRICS)
    yield _build_metric_table("Exploratory comparisons", exploratory, _OUTCOME_METRICS)
    if section.planned and {"gold", "vanilla"} <= set(labels):
        yield _build_gold_share_table(results, [label for label in labels if label not in ("gold", "vanilla")])
    if len(tasks := sorted(results.tasks)) > 1:
        rows = [*means, *planned, *exploratory]
        cells = {row.title: [row.estimate_metric(_ACCURACY, task) for task in tasks] for row in rows}
        yield _build_table("Substring match by task", tasks, cells)


def _build_metric_table(title: str, rows: Sequence[_Row], metrics: Sequence[str]) -> Table:
    return _build_table(title, metrics, {row.title: list(map(row.estimate_metric, metrics)) for row in rows})


def _build_gold_share_table(results: ModelResults, labels: Sequence[str]) -> Table:
    metrics = (_ACCURACY, "answer_logprob")
    cells = {label: [_estimate_gold_share(results, label, metric) for metric in metrics] for label in labels}
    return _build_table("Share of gold's gain", metrics, cells)


def _estimate_gold_share(results: ModelResults, label: str, metric: str) -> MetricEstimate | None:
    score_sets = [results.get_scores(name, metric) for name in (label, "gold", "vanilla")]
    (values, gold_values, vanilla_values), clusters = align_scores(*score_sets)
    share = gain_ratio(values, gold_values, vanilla_values, clusters)
    return MetricEstimate(share, len(clusters)) if share else None


def _build_probe_rows(section: Section, results: ModelResults, labels: list[str]) -> list[_Row]:
    means = [_Row(label, results, label) for label in labels]
    return means + _build_difference_rows(results, [*section.planned, *section.exploratory], labels)


def _build_probe_table(section: Section, results: ModelResults) -> Table:
    rows = _build_probe_rows(section, results, sorted(results.records_by_label.keys() - results.methods.keys()))
    if section.subgroups:
        records = [record for record in results.records if record.tags.get(section.subgroups.get(record.method, ""))]
        for row in _build_probe_rows(section, replace(results, records=records), list(section.subgroups)):
            rows.append(replace(row, title=f"{row.title}, if {section.subgroups[row.label]}"))
    tasks: Sequence[str | None] = [None] if section.pool_tasks else sorted(results.tasks)
    cells = {}
    for row in rows:
        metrics = {metric for record in results.records_by_label[row.label] for metric in record.metrics}
        for metric in sorted(filter(re.compile(section.probe_metric_pattern).search, metrics)):
            cells[f"{row.title}: {metric}"] = [row.estimate_metric(metric, task) for task in tasks]
    return _build_table("Probes", [task or "estimate" for task in tasks], cells)


def _build_table(title: str, columns: Sequence[str], cells: dict[str, list[MetricEstimate | None]]) -> Table:
    """Build a table of `cells`, which maps a row's title to its estimates. Empty rows and columns are omitted."""
    cells = {row_title: estimates for row_title, estimates in cells.items() if any(estimates)}
    headings = ["measure"]
    rows: list[list[Cell]] = [[row_title] for row_title in cells]
    for index, column in enumerate(columns):
        estimates = [row_estimates[index] for row_estimates in cells.values()]
        if any(estimates):
            column_n = mode(estimate.n for estimate in estimates if estimate)
            headings.append(f"{column}, n = {column_n}")
            for row, estimate in zip(rows, estimates, strict=True):
                row.append(_format_estimate(estimate, column_n))
    return Table(title, headings, rows)


def _format_estimate(estimate: MetricEstimate | None, column_n: int) -> str:
    if estimate is None:
        return ""
    return format_interval(*estimate.interval) + ("" if estimate.n == column_n else f" (n = {estimate.n})")


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
