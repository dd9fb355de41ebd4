"""The generic figure of a probe or method without a dedicated one: its metrics, and its arrays along their axes."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from paper_figs.figure_data import FigureSources, ModelResults
from paper_figs.item_scores import Record
from paper_figs.plots.method_comparison import select_task_series
from paper_figs.ragged_arrays import (
    compute_enclosing_shape,
    get_array_shape,
    get_axis_names,
    get_leading_slices,
    stack_padded,
)
from paper_figs.rendering.chart import Chart, Panel, Point
from paper_figs.stats import mean_interval

_PROBES_WITH_FIGURES = (
    *("alignment", "theorem", "copies", "assumptions", "concentration"),
    *("causal", "dilution", "heads", "head recall", "mechanism"),
)
_MAX_CELLS = 20_000
"""The limit on the product of an array's first two dimensions."""
_MAX_PANELS_PER_CHART = 12


def plot_custom_measures(sources: FigureSources) -> Iterator[Chart]:
    """Yield charts for each user-defined method in `sources`, and for each probe without a dedicated figure."""
    for results in sources.model_results:
        labels_by_measure = defaultdict(list)
        for label, records in results.records_by_label.items():
            if _needs_generic_figure(records[0]):
                labels_by_measure[records[0].role, records[0].name].append(label)
        for (role, name), labels in labels_by_measure.items():
            yield from _build_charts(results, role, name, labels)


def _needs_generic_figure(record: Record) -> bool:
    if record.role == "probe":
        return record.name not in _PROBES_WITH_FIGURES
    return ":" in record.name  # A user's method is named module:name.


def _build_charts(results: ModelResults, role: str, name: str, labels: Sequence[str]) -> Iterator[Chart]:
    array_panels, skipped_arrays = _build_array_panels(results, labels)
    metric_panels = _build_metric_panels(results, role, labels)
    panels = [replace(panel, independent_scale=True) for panel in (*metric_panels, *array_panels)]
    source = results.source
    if array_panels:
        source += f", arrays over {results.format_pooled_title(results.records_by_label[labels[0]])}"
    if skipped_arrays:
        source += f". Not drawn, being empty, uneven or over {_MAX_CELLS:,} cells: {', '.join(skipped_arrays)}"
    for start in range(0, len(panels), _MAX_PANELS_PER_CHART):
        chart_panels = panels[start : start + _MAX_PANELS_PER_CHART]
        yield Chart(
            name=f"custom {name} {results.name}",
            title=f"The {role} {name}",
            caption="The mean of each metric, and of each array along its axes. Maps have no intervals.",
            panels=chart_panels,
            source=source,
            column_count=3 if len(chart_panels) > 4 else 2,
        )


def _build_metric_panels(results: ModelResults, role: str, labels: Sequence[str]) -> Iterator[Panel]:
    """Yield a forest plot for each metric of `labels`. The baseline gets the first row if `role` is "method"."""
    records = [record for label in labels for record in results.records_by_label[label]]
    metrics = dict.fromkeys(metric for record in records for metric in record.metrics)
    task_series = select_task_series(results)
    estimate_points = results.estimate_method_points if role == "method" else results.estimate_points
    row_labels = list(labels)
    if role == "method" and results.baseline not in labels:
        row_labels.insert(0, results.baseline)
    for metric in metrics:
        points: list[Point] = []
        for label in row_labels:
            for series, task in task_series.items():
                points += estimate_points(series, label, label, metric, task)
        if points:
            yield Panel("forest", metric, role, "mean", points)


def _build_array_panels(results: ModelResults, labels: Sequence[str]) -> tuple[list[Panel], list[str]]:
    """Return panels for the plottable arrays of `labels`, and the names of the skipped arrays."""
    records_by_array: dict[tuple[str, str], list[Record]] = defaultdict(list)
    for label in labels:
        for record in results.records_by_label[label]:
            for array_name in record.arrays:
                records_by_array[array_name, label].append(record)
    line_points: dict[tuple[str, str], list[Point]] = defaultdict(list)
    heatmap_panels = []
    skipped_arrays = []
    for (array_name, label), records in records_by_array.items():
        shape = _get_drawable_shape(records, array_name) or ()
        arrays = (_read_leading_axes(record, array_name) for record in records)
        axis_names = get_axis_names(array_name, records[0].axes, len(shape))
        points: list[Point] = []
        if len(shape) == 1:
            clusters = np.array([record.cluster for record in records])
            if points := list(_compute_line_points(label, stack_padded(list(arrays), shape), clusters)):
                line_points[array_name, axis_names[0]] += points
        elif shape and (points := _compute_heatmap_points(arrays, shape[:2])):
            heatmap_panels.append(_build_heatmap_panel(f"{array_name}\n{label}", points, axis_names))
        if not points:
            skipped_arrays.append(array_name)
    line_panels = [Panel("lines", name, axis, "mean", points) for (name, axis), points in line_points.items()]
    return line_panels + heatmap_panels, list(dict.fromkeys(skipped_arrays))


def _get_drawable_shape(records: Sequence[Record], array_name: str) -> tuple[int, ...] | None:
    """Return the shape that encloses the array `array_name` of `records`, without reading an array file.

    Return None if it is ragged within a record, not numeric, empty, too large, or varies in its number of axes.
    """
    shapes = []
    for record in records:
        record_shape = get_array_shape(record.arrays, array_name)
        if record_shape is None:
            return None
        shapes.append(record_shape or (1,))
    shape = compute_enclosing_shape(shapes)
    return shape if shape and 0 < math.prod(shape[:2]) <= _MAX_CELLS else None


def _read_leading_axes(record: Record, array_name: str) -> np.ndarray:
    """Return the array `array_name` of `record`, with its finite values averaged over all but the first two axes."""
    array = np.atleast_1d(np.asarray(record.arrays[array_name], dtype=float))
    trailing_axes = tuple(range(2, array.ndim))
    is_finite = np.isfinite(array)
    counts = is_finite.sum(trailing_axes)
    return np.where(is_finite, array, 0).sum(trailing_axes) / np.where(counts, counts, np.nan)


def _compute_line_points(series: str, stacked: np.ndarray, clusters: np.ndarray) -> Iterator[Point]:
    """Yield the mean of the finite values in each column of `stacked`, [record, x]."""
    for x, column in enumerate(stacked.T):
        is_finite = np.isfinite(column)
        if is_finite.any():
            interval = mean_interval(column[is_finite], clusters[is_finite].tolist())
            yield Point(series, x, *interval, int(is_finite.sum()))


def _compute_heatmap_points(arrays: Iterable[np.ndarray], shape: tuple[int, ...]) -> list[Point]:
    """Return the mean of the finite values in each cell of `shape`, [x, y]. `arrays` are held one at a time."""
    sums, counts = np.zeros(shape), np.zeros(shape, dtype=int)
    for array in arrays:
        is_finite = np.isfinite(array)
        sums[get_leading_slices(array)] += np.where(is_finite, array, 0)
        counts[get_leading_slices(array)] += is_finite
    cells = np.argwhere(counts).tolist()
    return [Point("", x, float(sums[x, y] / counts[x, y]), n=int(counts[x, y]), y=y) for x, y in cells]


def _build_heatmap_panel(title: str, points: list[Point], axis_names: Sequence[str]) -> Panel:
    """Build a heatmap of `points` over the first two `axis_names`. The other axes have been averaged."""
    x_name, y_name, *averaged_axes = axis_names
    quantity = f"mean over {', '.join(averaged_axes)}" if averaged_axes else "mean"
    means = np.array([point.value for point in points])
    has_both_signs = (means < 0).any() and (means > 0).any()
    return Panel("map", title, x_name, quantity, points, y_name, reference=0 if has_both_signs else None)
