"""Tabulate a run's results next to the numbers that the paper prints for the same model, task and method."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from experiments.analysis.summary_schema import SummaryRow
from experiments.record import Record
from experiments.report.table_formats import Cell, Table, format_interval
from paper_figs.figure_data import get_short_name
from paper_figs.item_scores import diff_options, find_base_label
from paper_figs.published import SOURCE, published

CAVEAT = (
    f"The paper's columns are {SOURCE}; we measured none of them. Its acc is set beside exact_match, and beside "
    "pair_accuracy on claims. Rows are matched by name alone, so check that the model, the data and the context length "
    "are the paper's, and that the scoring is helmet, before comparing."
)
_COLUMNS = ("task", "metric", "method", "n", "this run", "the paper", "the paper's setting")
_MAIN_TABLE = 1
_THINKING_TABLE = 2
_OPTION_BY_SYMBOL = {"R": "rounds", "K": "top_k", "source": "source"}
"""The options that the paper's ablations vary, by its names for them."""


def build_paper_tables(
    rows: Sequence[SummaryRow], records: Iterable[Record], paper_table: int | None
) -> Iterator[Table]:
    """Yield a comparison table for each model in `rows` that the paper reports, or for any if `paper_table` is set.

    `records` supply the options of each method.
    """
    methods_by_task: dict[str, dict[str, Record]] = defaultdict(dict)
    for record in records:
        methods_by_task[record.task][record.method] = record
    rows_by_model: dict[str, dict[str, list[SummaryRow]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        rows_by_model[row.model][row.task].append(row)
    for model, rows_by_task in rows_by_model.items():
        table_number = paper_table or (_THINKING_TABLE if model.endswith(" thinking") else _MAIN_TABLE)
        table_rows: list[list[Cell]] = []
        for cell in _load_published_cells(model, table_number, allow_other_models=bool(paper_table)):
            for task, task_rows in rows_by_task.items():
                if task.partition(" ")[0].lower() == cell.task:
                    matching_rows = _find_matching_rows(cell, task_rows, methods_by_task[task])
                    table_rows += [_format_comparison(cell, row) for row in matching_rows]
        if table_rows:
            table_rows.sort(key=lambda cells: (str(cells[0]), str(cells[1])))
            yield Table(f"{model} beside the paper's Table {table_number}", _COLUMNS, table_rows)


def _load_published_cells(model: str, table_number: int, allow_other_models: bool) -> list[Any]:
    """Load the cells of `model` in one table. If it has none and `allow_other_models` is set, load all cells."""
    cells = [cell for cell in published().itertuples() if cell.table == table_number]
    model_cells = [cell for cell in cells if _is_published_model(model, str(cell.model))]
    return model_cells or (cells if allow_other_models else [])


def _is_published_model(model_label: str, published_name: str) -> bool:
    name = re.split("[ @]", get_short_name(model_label))[0]
    return re.fullmatch(f"(meta-)?{re.escape(published_name)}(-instruct)?", name, re.IGNORECASE) is not None


def _find_matching_rows(cell: Any, rows: Sequence[SummaryRow], methods: Mapping[str, Record]) -> list[SummaryRow]:
    """Find the `rows` with the method, metric and setting of `cell` that change the fewest other options."""
    base_label = find_base_label(cell.method, methods)
    if base_label is None:
        return []
    symbol, _, setting_value = cell.setting.partition("=")
    swept_option = _OPTION_BY_SYMBOL.get(symbol, symbol)
    accuracy_metric = "pair_accuracy" if any(row.metric == "pair_accuracy" for row in rows) else "exact_match"
    metric = {"acc": accuracy_metric, "minutes": "seconds"}.get(cell.metric, cell.metric)
    rows_by_change_count = defaultdict(list)
    for row in rows:
        record = methods[row.method]
        has_setting = not setting_value or str(record.options.get(swept_option)) == setting_value
        if record.name == cell.method and row.metric == metric and has_setting:
            change_count = len(diff_options(record, methods[base_label]) - {swept_option})
            rows_by_change_count[change_count].append(row)
    return rows_by_change_count[min(rows_by_change_count, default=0)]


def _format_comparison(cell: Any, row: SummaryRow) -> list[Cell]:
    """Return the `_COLUMNS` for the published `cell` and the measured `row`."""
    is_time = cell.metric == "minutes"
    scale = row.n / 60 if is_time else 1  # The paper reports minutes per task; records hold seconds per item.
    mean, low, high = (None if value is None else value * scale for value in (row.mean, row.mean_low, row.mean_high))
    measured_value = format_interval(mean, low, high)
    published_value = f"{cell.value:g}" if is_time else f"{cell.value:.2f}"
    return [row.task, cell.metric, row.method, row.n, measured_value, published_value, f"{cell.model}, {cell.setting}"]
