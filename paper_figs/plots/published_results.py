"""Figures of the numbers printed in the paper. They contain none of our measurements."""

from collections.abc import Iterator
from typing import Any

from paper_figs.figure_data import FigureSources
from paper_figs.published import SOURCE, published
from paper_figs.rendering.chart import Chart, Panel, Point

_METRIC_LABELS = {"acc": "accuracy (0–1 scale)", "f1": "F1 (0–1 scale)"}


def plot_published_results(sources: FigureSources) -> Iterator[Chart]:
    """Yield three charts of the paper's Tables 1 to 7, if `sources.include_published` is set."""
    if sources.include_published:
        yield _build_chart("main", "methods at 128K tokens", list(_build_main_panels()))
        yield _build_chart("settings", "thinking, 64K tokens and runtime", list(_build_setting_panels()))
        yield _build_chart("ablations", "rounds, K and source", list(_build_ablation_panels()))


def _build_chart(name: str, title: str, panels: list[Panel]) -> Chart:
    return Chart(
        name=f"published-{name}",
        title=f"Published: {title}",
        caption=f"Numbers {SOURCE}. We measured none of them.",
        panels=panels,
        source=f"Not measured here: {SOURCE}",
        intervals="Its tables give no intervals.",
    )


def _build_main_panels() -> Iterator[Panel]:
    for metric, quantity in _METRIC_LABELS.items():
        cells = _load_cells(1, metric)
        for model in dict.fromkeys(cell.model for cell in cells):
            model_cells = [cell for cell in cells if cell.model == model]
            yield _build_method_panel(_format_title(1, model), "task", quantity, model_cells)


def _build_setting_panels() -> Iterator[Panel]:
    for table in (2, 3):
        cells = _load_cells(table, "acc")
        title = _format_title(table, f"{cells[0].model}, {cells[0].setting}")
        yield _build_method_panel(title, "task", _METRIC_LABELS["acc"], cells)
    cells = _load_cells(5, "minutes")
    yield _build_method_panel(_format_title(5, cells[0].model), "timed task", "time (minutes)", cells)


def _build_method_panel(title: str, x_name: str, quantity: str, cells: list[Any]) -> Panel:
    points = [Point(cell.method, cell.task, cell.value) for cell in cells]
    return Panel("forest", title, x_name, quantity, points, reference=0)


def _build_ablation_panels() -> Iterator[Panel]:
    for metric, quantity in _METRIC_LABELS.items():
        for table, x_name in ((6, "rounds, R"), (7, "tokens a round, K"), (4, "source")):
            cells = _load_cells(table, metric)
            is_numeric = x_name != "source"
            points = []
            for cell in cells:
                _, _, setting = cell.setting.partition("=")
                points.append(Point(cell.task, int(setting) if is_numeric else setting, cell.value))
            title = _format_title(table, cells[0].model)
            yield Panel(
                "lines" if is_numeric else "forest", title, x_name, quantity, points, log_x=table == 7, reference=0
            )


def _load_cells(table: int, metric: str) -> list[Any]:
    """Load the cells of `metric` in `table`, with methods in a fixed order so that each keeps its colour."""
    method_order = list(dict.fromkeys(published()["method"]))
    cells: list[Any] = [cell for cell in published(table).itertuples() if cell.metric == metric]
    return sorted(cells, key=lambda cell: method_order.index(cell.method))


def _format_title(table: int, subtitle: str) -> str:
    """Return a title that attributes the numbers to the paper, because an image may be shown without its caption."""
    return f"The paper's Table {table}\n{subtitle}"
