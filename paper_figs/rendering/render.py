"""Render a chart with matplotlib. Avoiding pyplot means that no display is needed and no global state changes."""

import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from matplotlib import rc_context, rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from paper_figs.rendering import panel_plots
from paper_figs.rendering.chart import Chart, Panel
from paper_figs.rendering.fonts import select_font_families
from paper_figs.rendering.style import (
    SeriesStyle,
    assign_marker_styles,
    assign_series_styles,
    format_label,
    get_default_style,
    get_figure_width,
    get_font_scale,
)

_METADATA_WITHOUT_DATE: dict[str, dict[str, Any]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}
_CHARACTERS_PER_INCH = 16  # At the default font size.
_LEGEND_LINE_INCHES = 0.17
_ROW_LABEL_CHARACTERS = 30


class MissingFontWarning(UserWarning):
    """No installed font has a glyph for some character of a label."""


def draw_chart(chart: Chart) -> Figure:
    """Draw `chart` in the current matplotlib style. The figure keeps that style after the style's context ends."""
    with _apply_style(chart, embeds_glyphs=True):
        figure = _build_figure(chart)
        figure.draw_without_rendering()  # Ticks are created, and read rcParams, only at the first draw.
    return figure


def render_chart(chart: Chart, formats: Sequence[str], creator: str | None = None) -> dict[str, bytes]:
    """Render `chart` to reproducible bytes in each of `formats`. `creator` replaces matplotlib's name in metadata."""
    images = {}
    with _apply_style(chart, embeds_glyphs=set(formats) != {"svg"}):
        figure = _build_figure(chart)
        for image_format in formats:
            buffer = io.BytesIO()
            figure.savefig(buffer, format=image_format, metadata=_build_metadata(image_format, creator))
            figure.set_layout_engine(None)  # Layout takes half of the time, so later formats reuse the first one.
            images[image_format] = buffer.getvalue()
    return images


def _build_metadata(image_format: str, creator: str | None) -> dict[str, Any] | None:
    metadata = dict(_METADATA_WITHOUT_DATE.get(image_format, {}))
    if creator:
        metadata["Software" if image_format == "png" else "Creator"] = creator
    return metadata or None


@contextmanager
def _apply_style(chart: Chart, embeds_glyphs: bool) -> Iterator[None]:
    """Apply the default style and the fonts that `chart` needs. Replace matplotlib's per-glyph warnings with one."""
    with rc_context(get_default_style()):
        families, missing_characters = select_font_families(chart.label_text)
        rcParams["font.family"] = families
        if missing_characters and (embeds_glyphs or rcParams["svg.fonttype"] != "none"):
            message = (
                f"No font that matplotlib knows has {missing_characters[:20]}, so {chart.name} shows boxes for them. "
                "Install one, such as Noto Sans CJK, and delete matplotlib's font cache; or use SVG."
            )
            warnings.warn(message, MissingFontWarning, stacklevel=4)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
            yield


def _build_figure(chart: Chart) -> Figure:
    column_count = min(chart.column_count, len(chart.panels))
    panel_rows = [chart.panels[start : start + column_count] for start in range(0, len(chart.panels), column_count)]
    row_heights = [max(_compute_panel_height(panel, row) for panel in row) for row in panel_rows]
    width = get_figure_width(column_count)
    font_scale = get_font_scale()
    line_characters = width * _CHARACTERS_PER_INCH / font_scale
    # With a single column, the row labels of a forest plot can take half of the width.
    title_characters = line_characters * min(0.5, 0.72 / column_count)

    styles = _assign_styles(chart.panels)
    legend_handles: dict[str, Any] = {
        series: Line2D([], [], **style.get_line_properties()) for series, style in styles.items()
    }

    figure = Figure()
    figure.set_layout_engine("constrained", h_pad=0.06, w_pad=0.06)
    grid = figure.add_gridspec(len(panel_rows), column_count, height_ratios=[height - 0.7 for height in row_heights])
    for index, (title_prefix, panel) in enumerate(chart.iter_lettered_panels()):
        row_index, column_index = divmod(index, column_count)
        axes = figure.add_subplot(grid[row_index, column_index])
        _draw_panel(axes, panel, panel_rows[row_index], styles)
        axes.set_title(title_prefix + format_label(panel.title, title_characters))
        handles, labels = axes.get_legend_handles_labels()
        legend_handles.update(zip(labels, handles, strict=True))

    legend_handles.pop("", None)
    legend_line_count = _add_legend(figure, legend_handles, line_characters) if legend_handles else 0
    figure.set_size_inches(width, font_scale * (sum(row_heights) + _LEGEND_LINE_INCHES * legend_line_count))
    return figure


def _assign_styles(panels: Sequence[Panel]) -> dict[str, SeriesStyle]:
    """Assign a style to each series of `panels`: a colour and a marker, or only a marker where rows have colours."""
    series_panels = [panel for panel in panels if panel.kind in ("lines", "scatter", "forest")]
    row_series = [point.series for panel in series_panels if panel.has_method_rows for point in panel.points]
    points = [point for panel in series_panels if not panel.has_method_rows for point in panel.points]
    methods_by_series = {point.series: point.method for point in points if point.method}
    coloured_styles = assign_series_styles((point.series for point in points), methods_by_series)
    return assign_marker_styles(row_series) | coloured_styles


def _find_forest_rows(panel: Panel, panel_row: Sequence[Panel]) -> tuple[list[float | str], bool]:
    """Return the rows of the forest plot `panel`, and whether it shows their labels.

    The forest plots in `panel_row` with the same `x_name` share their rows, and only the first shows the labels.
    """
    sharing_panels = [other for other in panel_row if other.kind == "forest" and other.x_name == panel.x_name]
    if panel.omits_empty_rows:
        own_rows = {point.x for point in panel.points}
        sharing_panels = [other for other in sharing_panels if {point.x for point in other.points} == own_rows]
    rows = dict.fromkeys(point.x for other in sharing_panels for point in other.points)
    return list(rows), sharing_panels[0] is panel


def _compute_panel_height(panel: Panel, panel_row: Sequence[Panel]) -> float:
    """Compute the height that `panel` needs in inches, at the default font size."""
    if panel.kind != "forest":
        return 1.9 if panel.kind == "lines" else 2.2
    rows, _ = _find_forest_rows(panel, panel_row)
    series_count = len({point.series for point in panel.points})
    has_wrapped_label = any("\n" in format_label(row, _ROW_LABEL_CHARACTERS) for row in rows)
    label_height = 0.27 if has_wrapped_label else 0.18
    return 0.9 + len(rows) * max(label_height, 0.05 + 0.055 * series_count)


def _draw_panel(axes: Axes, panel: Panel, panel_row: Sequence[Panel], styles: dict[str, SeriesStyle]) -> None:
    if panel.kind == "lines":
        panel_plots.draw_lines(axes, panel, styles)
    elif panel.kind == "scatter":
        panel_plots.draw_scatter(axes, panel, styles)
    elif panel.kind == "forest":
        rows, shows_labels = _find_forest_rows(panel, panel_row)
        row_labels = [format_label(row, _ROW_LABEL_CHARACTERS, max_lines=2) for row in rows] if shows_labels else []
        panel_plots.draw_forest(axes, panel, styles, rows, row_labels)
    else:
        draw_heatmap = panel_plots.draw_heatmap if panel.kind == "map" else panel_plots.draw_cells
        colour_bar = axes.figure.colorbar(draw_heatmap(axes, panel), ax=axes, pad=0.02, aspect=25)
        colour_bar.set_label(format_label(panel.quantity, 30))
        colour_bar.ax.locator_params(nbins=4)


def _add_legend(figure: Figure, handles: dict[str, Any], line_characters: float) -> int:
    """Add a legend of `handles` above `figure`, in lines of `line_characters`. Return its number of lines."""
    # Matplotlib hides a label that starts with an underscore, so each label starts with a no-break space.
    labels = ["\N{NO-BREAK SPACE}" + format_label(series, line_characters - 8, max_lines=1) for series in handles]
    column_count = max(1, int(line_characters / (7 + max(map(len, labels)))))
    figure.legend(handles.values(), labels, loc="outside upper left", ncols=column_count, borderpad=0, labelspacing=0.3)
    return math.ceil(len(labels) / column_count)
