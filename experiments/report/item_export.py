"""Export the scores and output of every item, in place of a summary."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from itertools import groupby
from operator import attrgetter

from experiments.analysis.evidence_counts import count_evidence
from experiments.analysis.merge_runs import MergedRuns
from experiments.analysis.sort_keys import get_metric_sort_key, get_natural_sort_key
from experiments.record import KEY_FIELDS, Record, to_json_value
from experiments.report import marker
from experiments.report.table_formats import (
    Cell,
    OutputFormat,
    Table,
    build_evidence_table,
    format_unfinished_warning,
    render_csv,
    render_tables,
)

_IDENTIFYING_FIELDS = (*KEY_FIELDS, "cluster", "kind", "role", "name", "arm", "document")


def export_items(runs: MergedRuns, format: OutputFormat, width: int | None = None) -> str:
    """Format each record of `runs` as one row, in any `format` but HTML. JSON contains the complete records.

    `width` is as in `render_tables`.
    """
    get_cached_sort_key = cache(get_natural_sort_key)
    records = sorted(runs.records, key=lambda record: list(map(get_cached_sort_key, record.key)))
    if format == "json":
        return _render_json(records, runs)
    metrics = sorted({metric for record in records for metric in record.metrics}, key=get_metric_sort_key)
    if format == "csv":
        return render_csv(_build_csv_table(records, metrics, runs), marker.REPORT)
    tables = []
    for (model, task), task_records in groupby(records, attrgetter("model", "task")):
        rows = [[record.item, record.method, *_get_result_cells(record, metrics)] for record in task_records]
        tables.append(Table(f"{model}, {task}", ["item", "method", *metrics, "output", "error"], rows))
    if evidence_counts := count_evidence(records):
        tables.append(build_evidence_table(evidence_counts))
    scoring_notes = [f"{task} is under {scoring} scoring." for task, scoring in runs.scoring.items()]
    warning = format_unfinished_warning(runs.completeness.unfinished)
    return render_tables(tables, [*scoring_notes, *runs.notes], format, width, warning)


def _render_json(records: Sequence[Record], runs: MergedRuns) -> str:
    content = {
        marker.KEY: marker.REPORT,
        "items": list(map(dict, records)),
        "complete": runs.completeness.complete,
        "unfinished": runs.completeness.unfinished,
        "scoring": runs.scoring,
        "notes": runs.notes,
        "evidence_counts": list(map(asdict, count_evidence(records))),
    }
    # `default` reads the array files, one record at a time.
    return json.dumps(content, default=to_json_value) + "\n"


def _get_result_cells(record: Record, metrics: Sequence[str]) -> list[Cell]:
    """Return the values of `metrics` in `record`, then its output and its error."""
    texts = [None if text is None else str(text) for text in (record.output, record.error)]
    return [*map(record.metrics.get, metrics), *texts]


def _build_csv_table(records: Sequence[Record], metrics: Sequence[str], runs: MergedRuns) -> Table:
    tags = sorted({tag for record in records for tag in record.tags})
    get_identifying_cells = attrgetter(*_IDENTIFYING_FIELDS)
    unfinished = runs.completeness.unfinished
    rows = []
    for record in records:
        cells = [*get_identifying_cells(record), *map(record.tags.get, tags), *_get_result_cells(record, metrics)]
        rows.append([*cells, runs.scoring.get(record.task), unfinished])
    tag_columns = [f"tags.{tag}" for tag in tags]
    return Table("", [*_IDENTIFYING_FIELDS, *tag_columns, *metrics, "output", "error", "scoring", "unfinished"], rows)
