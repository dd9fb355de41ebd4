"""Figures of parameter sweeps: rounds by K, and context length by the depth of the gold passage."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from paper_figs.confidence_level import INTERVALS_CAPTION
from paper_figs.figure_data import METRIC_AXIS_LABELS, FigureSources, ModelResults, measure_length
from paper_figs.item_scores import diff_options, find_base_label
from paper_figs.rendering.chart import Chart, Panel, Point, drop_empty_panels

_MIN_GRID_SIZE = 3
_LabelGrid = dict[tuple[int, int], str]
"""Method labels by (rounds, top_k)."""


class SweepCell(NamedTuple):
    """The requested context length and gold depth of one task."""

    length: int | None
    depth: float | None


def plot_rounds_and_k(sources: FigureSources) -> Iterator[Chart]:
    """Yield a chart of gain and recall by R and K for each run in `sources`, with a row of panels for each task."""
    for results in sources.model_results:
        baseline = results.baseline if results.baseline in results.methods else None
        panels: list[Panel] = []
        column_count = 2
        for task in results.tasks:
            grid = _find_label_grid(results, task)
            if len(grid) >= _MIN_GRID_SIZE:
                task_panels = _build_grid_panels(results, task, grid, baseline)
                panels += drop_empty_panels(task_panels)
                column_count = max(column_count, len(task_panels))
        yield Chart(
            name=f"rounds-and-k {results.name}",
            title="Rounds and K",
            caption="recontext by its number of rounds and of tokens chosen a round.",
            panels=panels,
            source=results.source,
            intervals=(f"Δ is against {baseline}, item by item. " if baseline else "") + INTERVALS_CAPTION,
            column_count=column_count,
        )


def _find_label_grid(results: ModelResults, task: str) -> _LabelGrid:
    """Find the labels of recontext on `task` that differ from its base label only in R and K. The base is first."""
    methods = {record.method: record for record in results.records if record.task == task}
    base_label = find_base_label("recontext", methods)
    if not base_label:
        return {}
    grid: _LabelGrid = {}
    for label in (base_label, *methods):
        record = methods[label]
        if record.name != "recontext" or not diff_options(record, methods[base_label]) <= {"rounds", "top_k"}:
            continue
        rounds, top_k = record.options.get("rounds"), record.options.get("top_k")
        if isinstance(rounds, int) and isinstance(top_k, int) and top_k:  # K = 0 means no limit.
            grid.setdefault((rounds, top_k), label)
    return grid


def _build_grid_panels(results: ModelResults, task: str, grid: _LabelGrid, baseline: str | None) -> list[Panel]:
    metric = results.choose_main_metric()
    quantity = ("Δ " if baseline else "") + METRIC_AXIS_LABELS[metric]
    recall_quantity = METRIC_AXIS_LABELS["evidence_recall"]
    reference = 0 if baseline else None
    # The curve over R uses the K that was run at the most values of R. A tie goes to the K of the base label.
    top_k_counts = Counter(top_k for _, top_k in grid)
    main_top_k, _ = top_k_counts.most_common()[0]

    scores_by_rounds, recall_by_rounds, scores_by_k, recall_by_k = [], [], [], []
    for (rounds, top_k), method in sorted(grid.items()):
        scores_by_k += results.estimate_points(f"R = {rounds}", top_k, method, metric, task, baseline)
        recall_by_k += results.estimate_points(f"R = {rounds}", top_k, method, "evidence_recall", task)
        if top_k == main_top_k:
            scores_by_rounds += results.estimate_points(f"K = {top_k}", rounds, method, metric, task, baseline)
            recall_by_rounds += results.estimate_points(f"K = {top_k}", rounds, method, "evidence_recall", task)

    rounds_panel = Panel("lines", task, "rounds, R", quantity, scores_by_rounds, reference=reference)
    if len(top_k_counts) == 1:
        return [rounds_panel, Panel("lines", task, "rounds, R", recall_quantity, recall_by_rounds)]
    return [
        rounds_panel,
        Panel("lines", task, "tokens a round, K", quantity, scores_by_k, log_x=True, reference=reference),
        Panel("lines", task, "tokens a round, K", recall_quantity, recall_by_k, log_x=True),
    ]


def find_swept_tasks(results: ModelResults) -> dict[str, dict[str, SweepCell]]:
    """Map each data set that `results` has at several lengths or depths to its tasks' cells, in ascending order."""
    cells_by_sweep: dict[str, dict[str, SweepCell]] = defaultdict(dict)
    for task in results.tasks:
        settings = results.task_settings.get(task, {})
        sweep = settings.get("sweep") or task
        cells_by_sweep[sweep][task] = SweepCell(settings.get("length"), settings.get("depth"))
    return {
        sweep: dict(sorted(cells.items(), key=_get_cell_sort_key))
        for sweep, cells in cells_by_sweep.items()
        if len(set(cells.values())) > 1
    }


def _get_cell_sort_key(entry: tuple[str, SweepCell]) -> tuple[float, float]:
    _, cell = entry
    return cell.length or 0, cell.depth or 0


def plot_length_by_depth(sources: FigureSources) -> Iterator[Chart]:
    """Yield a chart of heatmaps over length and depth for each sweep in `sources`: gains, then selectors' recall."""
    caption = "Each cell gives its mean above the ends of any interval. Differences are paired, item by item."
    for results in sources.model_results:
        metric = results.choose_main_metric()
        baseline = results.baseline if results.baseline in results.methods else None
        selector_labels = [find_base_label(name, results.methods) for name in ("recontext", "focused")]
        for sweep, cells in find_swept_tasks(results).items():
            panels = [
                _build_cell_panel(results, cells, method, metric, None if method == baseline else baseline)
                for method in results.methods
            ]
            for method in filter(None, selector_labels):
                recall_panel = _build_cell_panel(results, cells, method, "evidence_recall", None)
                panels.append(replace(recall_panel, limits=(0, 1)))
            yield Chart(
                name=f"length-by-depth {results.name} {sweep}",
                title=f"Length by depth on {sweep}",
                caption=caption,
                panels=drop_empty_panels(panels),
                source=results.source,
                column_count=2,
            )


def _build_cell_panel(
    results: ModelResults, cells: dict[str, SweepCell], method: str, metric: str, baseline: str | None
) -> Panel:
    """Build a heatmap over `cells` of the mean `metric` of `method`, or of its difference from `baseline`."""
    points: list[Point] = []
    for task, (length, depth) in cells.items():
        column_tasks = {name for name, cell in cells.items() if cell.length == length}
        column_records = (record for record in results.records if record.task in column_tasks)
        x = measure_length(column_records, length) if length else "whole"
        y = "seeded" if depth is None else depth
        points += [point._replace(y=y) for point in results.estimate_points(method, x, method, metric, task, baseline)]
    return Panel(
        kind="cells",
        title=f"{results.format_method_label(method)} − {baseline}" if baseline else method,
        x_name="context length (tokens)",
        quantity=("Δ " if baseline else "") + METRIC_AXIS_LABELS[metric],
        points=points,
        y_name="gold depth (0 is first)",
        reference=0 if baseline else None,
    )
