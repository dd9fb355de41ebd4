"""Draw one panel on one set of matplotlib axes. There is one function for each kind of panel."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.patheffects import withStroke
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator, NullLocator
from matplotlib.transforms import ScaledTranslation

from paper_figs.rendering.chart import Panel, Point
from paper_figs.rendering.style import SeriesStyle, format_label, get_method_colour

_TICK_STEPS = (1, 2, 5, 10)
_MAX_TICKS = 7
_MAX_POINTS_WITH_ERROR_BARS = 5
"""A longer line gets a shaded band."""
_REFERENCE_LINE_STYLE: Any = {"color": "0.55", "linewidth": 0.6, "zorder": 0}
_HIGHLIGHT_STYLE: Any = {"markersize": 3, "markeredgecolor": "white", "markeredgewidth": 0.5}


def draw_lines(axes: Axes, panel: Panel, styles: Mapping[str, SeriesStyle]) -> None:
    """Draw each series of `panel` on `axes` as a line with intervals, in its entry of `styles`."""
    points_by_series = _group_by_series(panel)
    series_count = len(points_by_series)
    if panel.log_x:
        axes.set_xscale("log")
    for index, (series, points) in enumerate(points_by_series.items()):
        sorted_points = sorted(points, key=lambda point: point.x)
        x, value, low, high = _extract_columns(sorted_points, "x", "value", "low", "high")
        colour = styles[series].colour
        (line,) = axes.plot(x, value, **styles[series].get_line_properties(), markevery=1 + len(x) // 14)
        if len(x) > _MAX_POINTS_WITH_ERROR_BARS:
            axes.fill_between(x, low, high, color=colour, alpha=0.17, linewidth=0)
        elif np.isfinite(low).any():
            error_bars = axes.vlines(x, low, high, color=colour, linewidth=0.9)
            # Offset each series horizontally, so that error bars do not overlap.
            offset_inches = (index - (series_count - 1) / 2) / 40
            transform = axes.transData + ScaledTranslation(offset_inches, 0, axes.figure.dpi_scale_trans)
            line.set_transform(transform)
            error_bars.set_transform(transform)
            axes.margins(x=0.05 + series_count / 100)
    (all_x,) = _extract_columns(panel.points, "x")
    _set_ticks(axes.xaxis, all_x, panel.log_x)
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=_TICK_STEPS))
    if panel.reference is not None:
        axes.axhline(panel.reference, **_REFERENCE_LINE_STYLE)
    if panel.limits:
        axes.set_ylim(*panel.limits)
    axes.set(xlabel=format_label(panel.x_name, 36), ylabel=format_label(panel.quantity, 26))


def draw_scatter(axes: Axes, panel: Panel, styles: Mapping[str, SeriesStyle]) -> None:
    """Draw the points of `panel` on `axes` with their intervals, and label those of the last series."""
    points_by_series = _group_by_series(panel)
    for series, points in points_by_series.items():
        x, value, low, high = _extract_columns(points, "x", "value", "low", "high")
        style = styles[series]
        axes.vlines(x, low, high, color=style.colour, linewidth=0.9, alpha=0.4)
        axes.plot(x, value, linestyle="", color=style.colour, marker=style.marker)
    _label_points(axes, list(points_by_series.values())[-1])
    if panel.reference is not None:
        axes.axhline(panel.reference, **_REFERENCE_LINE_STYLE)
    axes.margins(x=0.1)
    axes.set(xlabel=format_label(panel.x_name, 36), ylabel=format_label(panel.quantity, 26))


def _label_points(axes: Axes, points: Sequence[Point]) -> None:
    """Write the `y` of each of `points` beside it, on the side that faces away from its nearest neighbour."""
    positions = np.stack(_extract_columns(points, "x", "value"), axis=1)
    scaled_positions = positions / np.maximum(np.ptp(positions, axis=0), 1e-12)
    distances = np.linalg.norm(scaled_positions[:, None] - scaled_positions, axis=-1)
    np.fill_diagonal(distances, np.inf)
    for point, (x, value), neighbour in zip(points, positions, distances.argmin(1), strict=True):
        alignment, offset = ("right", -4) if positions[neighbour, 0] > x else ("left", 4)
        label = format_label(point.y or "")
        axes.annotate(label, (x, value), (offset, 0), textcoords="offset points", ha=alignment, va="center")


def draw_forest(
    axes: Axes, panel: Panel, styles: Mapping[str, SeriesStyle], rows: Sequence[float | str], row_labels: Sequence[str]
) -> None:
    """Draw `panel` on `axes` as a forest plot. `rows` lists the x values from the top; `row_labels` may be empty.

    `panel.log_x` makes the axis of the values logarithmic.
    """
    points_by_series = _group_by_series(panel)
    series_count = len(points_by_series)
    for index, (series, points) in enumerate(points_by_series.items()):
        offset = (index - (series_count - 1) / 2) * min(0.3, 0.8 / series_count)
        for method in dict.fromkeys(point.method for point in points):
            method_points = [point for point in points if point.method == method]
            y = [rows.index(point.x) + offset for point in method_points]
            value, low, high = _extract_columns(method_points, "value", "low", "high")
            style = styles[series]._replace(colour=get_method_colour(method)) if method else styles[series]
            axes.hlines(y, low, high, color=style.colour, linewidth=1.3 if style.is_filled else 0.6)
            marker_properties: dict[str, Any] = style.get_line_properties() | {"linestyle": ""}
            axes.plot(value, y, **marker_properties)
    for row in range(0, len(rows), 2):
        axes.axhspan(row - 0.5, row + 0.5, color=rcParams["text.color"], alpha=0.045, linewidth=0, zorder=-1)
    if panel.reference is not None:
        axes.axvline(panel.reference, **_REFERENCE_LINE_STYLE)
    if panel.limits:
        axes.set_xlim(*panel.limits)
    axes.set_yticks(range(len(row_labels)), row_labels)
    axes.tick_params(axis="y", length=0)
    if panel.log_x:
        axes.set_xscale("log")
        axes.xaxis.set(major_formatter="{x:,g}", minor_locator=NullLocator())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=_TICK_STEPS))
    axes.spines["left"].set_visible(False)
    axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel=format_label(panel.quantity, 30))


def draw_heatmap(axes: Axes, panel: Panel) -> ScalarMappable:
    """Draw `panel` on `axes` as a heatmap over numeric coordinates. Return the artist for the colour bar."""
    x_values, y_values = map(np.unique, _extract_columns(panel.points, "x", "y"))
    x_edges = _compute_cell_edges(x_values, panel.log_x)
    y_edges = _compute_cell_edges(y_values, panel.log_y)
    grid = _build_value_grid(panel, x_values.tolist(), y_values.tolist())
    mesh = axes.pcolormesh(x_edges, y_edges, grid, rasterized=True, **_choose_colour_scale(panel))
    axes.grid(False)
    if panel.boundary:
        outline = [withStroke(linewidth=2.6, foreground="white")]
        x, y = _extract_columns(panel.boundary, "x", "y")
        axes.plot(x, y, "k-", path_effects=outline, label=panel.boundary[0].series)
    if panel.highlights:
        x, y = _extract_columns(panel.highlights, "x", "y")
        axes.plot(x, y, "ko", label=panel.highlights[0].series, **_HIGHLIGHT_STYLE)
    if panel.log_y:
        axes.set_yscale("log")
    _set_ticks(axes.xaxis, x_values, panel.log_x)
    _set_ticks(axes.yaxis, y_values, panel.log_y)
    axes.set(xlim=x_edges[[0, -1]], ylim=y_edges[[0, -1]], xlabel=panel.x_name, ylabel=panel.y_name)
    return mesh


def draw_cells(axes: Axes, panel: Panel) -> ScalarMappable:
    """Draw `panel` on `axes` as a categorical heatmap with printed values. Return the artist for the colour bar."""
    x_values = list(dict.fromkeys(point.x for point in panel.points))
    y_values = list(dict.fromkeys(point.y for point in panel.points))
    grid = _build_value_grid(panel, x_values, y_values)
    image = axes.imshow(grid, aspect="auto", interpolation="nearest", **_choose_colour_scale(panel))
    axes.grid(False)
    font_size = 6 if len(x_values) <= 4 else 24 / len(x_values)
    for point in panel.points:
        red, green, blue, _ = image.to_rgba(np.array([point.value]))[0]
        luminance = 0.3 * red + 0.59 * green + 0.11 * blue
        text_colour = "white" if luminance < 0.5 else "black"
        text = f"{point.value:z.2f}"
        if point.low is not None:
            text += f"\n{point.low:z.2f}, {point.high:z.2f}"
        column, row = x_values.index(point.x), y_values.index(point.y)
        axes.text(column, row, text, ha="center", va="center", color=text_colour, fontsize=font_size)
    axes.set_xticks(range(len(x_values)), map(format_label, x_values))
    axes.set_yticks(range(len(y_values)), map(format_label, y_values))
    axes.set(xlabel=panel.x_name, ylabel=panel.y_name)
    return image


def _group_by_series(panel: Panel) -> dict[str, list[Point]]:
    points_by_series: dict[str, list[Point]] = {}
    for point in panel.points:
        points_by_series.setdefault(point.series, []).append(point)
    return points_by_series


def _extract_columns(points: Sequence[Point], *field_names: str) -> list[np.ndarray]:
    """Return one float array for each of `field_names`, with None as NaN."""
    return [np.array([getattr(point, name) for point in points], dtype=float) for name in field_names]


def _set_ticks(axis: Axis, values: np.ndarray, is_log_scale: bool) -> None:
    """Set ticks at round numbers, or on a log scale at a subset of the plotted `values`."""
    distinct_values = np.unique(values)
    if is_log_scale:
        while len(distinct_values) > _MAX_TICKS:
            stride = 2 if len(distinct_values) < 2 * _MAX_TICKS else 3
            distinct_values = distinct_values[::stride]
        axis.set_major_locator(FixedLocator(distinct_values.tolist()))
        axis.set_minor_locator(NullLocator())
    else:
        all_integers = bool((distinct_values % 1 == 0).all())
        axis.set_major_locator(MaxNLocator(_MAX_TICKS, steps=_TICK_STEPS, integer=all_integers, min_n_ticks=1))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))


def _choose_colour_scale(panel: Panel) -> dict[str, Any]:
    """Return matplotlib keywords for a sequential scale, or for a diverging scale centred on `panel.reference`."""
    (values,) = _extract_columns(panel.points, "value")
    low, high = panel.limits or (np.nanmin(values), np.nanmax(values))
    if panel.reference is None:
        return {"norm": Normalize(low, high)}
    half_width = max(abs(low - panel.reference), abs(high - panel.reference)) or 1
    return {"cmap": "RdBu", "norm": Normalize(panel.reference - half_width, panel.reference + half_width)}


def _build_value_grid(panel: Panel, x_values: Sequence[Any], y_values: Sequence[Any]) -> np.ndarray:
    """Return the values of `panel` as [y, x], with NaN where it has no point."""
    values = {(point.x, point.y): point.value for point in panel.points}
    return np.array([[values.get((x, y)) for x in x_values] for y in y_values], dtype=float)


def _compute_cell_edges(centres: np.ndarray, is_log_scale: bool) -> np.ndarray:
    """Compute the n + 1 edges of the cells around n sorted `centres`."""
    positions = np.log(centres) if is_log_scale else centres
    half_gaps = np.diff(positions) / 2 if len(positions) > 1 else np.array([0.5])
    inner_edges = positions[:-1] + half_gaps[: len(positions) - 1]
    edges = np.concatenate([positions[:1] - half_gaps[0], inner_edges, positions[-1:] + half_gaps[-1]])
    return np.exp(edges) if is_log_scale else edges
