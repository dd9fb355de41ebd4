"""The report's tables of the main metrics, with one row for each method."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Any

from experiments.analysis.summary_schema import SummaryRow
from experiments.report.table_formats import Table, format_interval
from experiments.report.text_summary import ACCURACY_METRIC
from paper_figs.stats import Interval

HEADLINE_METRICS = (
    *(ACCURACY_METRIC, "exact_match", "pair_accuracy", "f1", "starts_with_answer", "answer_logprob"),
    *("evidence_recall", "complete_chain", "replay_tokens"),
)
LEAD_METRICS = (ACCURACY_METRIC, "pair_accuracy", "answer_logprob", "evidence_recall", "replay_tokens")
"""The columns of the table under the findings, which starts with the metric of their verdicts."""
_METRICS_WITHOUT_DIFFERENCE = ("evidence_recall", "replay_tokens")  # Vanilla replays nothing.


@dataclass(frozen=True)
class _HeadlineCell:
    """A formatted mean, and its difference from the baseline."""

    mean: str
    difference: str = ""
    excludes_zero: bool = False
    """Whether the interval of the difference excludes zero."""


def build_headline_tables(
    rows: Sequence[SummaryRow], labels: Sequence[str], metric_names: Sequence[str] = HEADLINE_METRICS
) -> Iterator[Table]:
    """Yield a table of `metric_names` for each model and task in `rows`, with methods in the order of `labels`."""
    for (model, task), task_rows in groupby(rows, attrgetter("model", "task")):
        row_index = {(row.method, row.metric): row for row in task_rows}
        available_metrics = {metric for _, metric in row_index}
        metrics = [metric for metric in metric_names if metric in available_metrics]
        table_rows: list[list[Any]] = []
        for label in labels:
            label_rows = [row_index.get((label, metric)) for metric in metrics]
            if any(label_rows):
                max_n = max(row.n for row in label_rows if row)
                table_rows.append([label, max_n, *(row and _build_headline_cell(row, max_n) for row in label_rows)])
        if table_rows:
            yield Table(f"{model}, {task}", ["method", "n", *metrics], table_rows)


def _build_headline_cell(row: SummaryRow, table_n: int) -> _HeadlineCell:
    """Format `row`. Its sample sizes are shown only where they differ from `table_n`, the value in the n column."""
    mean = format_interval(row.mean, row.mean_low, row.mean_high)
    if row.n != table_n:
        mean += f" (n = {row.n})"
    if row.delta is None or row.metric in _METRICS_WITHOUT_DIFFERENCE:
        return _HeadlineCell(mean)
    difference = f"Δ {format_interval(row.delta, row.low, row.high, '+')}"
    if row.n_paired != row.n:
        difference += f" ({row.n_paired} pairs)"
    return _HeadlineCell(mean, difference, excludes_zero=Interval(row.delta, row.low, row.high).sign != 0)
