"""Figures of the toy memory: trajectories, phase diagrams and top-K rounds."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from paper_figs.figure_data import FigureSources
from paper_figs.rendering.chart import Chart, Panel, Point

_SOURCE = "Toy memory"
_EXACT = "Exact: no sampling."
_PHASE_DIAGRAMS = (
    ("size", "orthonormal", "Size", "traces"),
    ("temperature", "orthonormal", "Temperature", "inverse temperature"),
    ("coherence", "shared", "Coherence, shared direction", "coherence"),
    ("coherence", "random", "Coherence, random directions", "coherence"),
)
"""The diagram, geometry, title and y-axis label of each panel."""


def plot_trajectories(sources: FigureSources) -> Iterator[Chart]:
    """Yield one chart of replay in two memories, with a series for each copy bonus, from `sources.toy_tables`."""
    confident_rows = _select_rows(sources, "trajectories", cue="hidden", traces=8, gap=4)
    long_rows = _select_rows(sources, "trajectories", cue="query", traces=131_072)
    increments = [
        Point(_format_bonus(row), row["step"], row["log_odds"] - previous_row["log_odds"])
        for previous_row, row in pairwise(long_rows)
        if row["step"]
    ]
    panels = [
        _build_cosine_panel("Hidden cue, 8 traces", confident_rows),
        _build_cosine_panel("Query cue, 131,072 traces", long_rows),
        Panel("lines", "What each copy adds in (b)", "copy", "log-odds added", increments, reference=0),
    ]
    caption = (
        "Each step appends a copy of the most attended trace, whose score is its original's plus the bonus. (a) The "
        "answer's score leads by 4. In the paper's toy the cosine falls at first, against Theorem 1; a large enough "
        "bonus prevents that. (b) It leads by 0.5 in a long context, where duplication alone does little. (c) The "
        "bonus goes to the first copy: each later one adds less than ln 2."
    )
    yield Chart("toy-trajectories", "Replay in the toy memory, by copy bonus", caption, panels, _SOURCE, _EXACT)


def build_replay_chart(cosines: Mapping[str, Sequence[float]], answer_weights: Mapping[str, Sequence[float]]) -> Chart:
    """Build a chart of `cosines` and `answer_weights`, each of which maps a series' label to its values by step."""
    panels = []
    for title, values_by_series in ("Cosine to the answer", cosines), ("Attention on the answer", answer_weights):
        points = [
            Point(series, step, value)
            for series, values in values_by_series.items()
            for step, value in enumerate(values)
        ]
        panels.append(Panel("lines", title, "replay step", title.lower(), points))
    return Chart("toy-replay", "Replay in the toy memory", "", panels, _SOURCE, _EXACT, column_count=2)


def _format_bonus(row: Mapping[str, Any]) -> str:
    return f"copy bonus {row['copy_bonus']:g}" if row["copy_bonus"] else "no bonus (paper)"


def _build_cosine_panel(title: str, rows: Sequence[Mapping[str, Any]]) -> Panel:
    points = [Point(_format_bonus(row), row["step"], row["cosine"]) for row in rows]
    return Panel("lines", title, "replay step", "cosine to the answer", points, independent_scale=True)


def plot_phase_diagrams(sources: FigureSources) -> Iterator[Chart]:
    """Yield one chart of where the cosine rises monotonically, with proved boundaries, from `sources.toy_tables`."""
    panels = []
    for diagram, geometry, title, y_name in _PHASE_DIAGRAMS:
        rows = _select_rows(sources, "phase_diagrams", diagram=diagram, geometry=geometry)
        boundary_rows = _select_rows(sources, "phase_boundaries", diagram=diagram, geometry=geometry)
        panel = Panel(
            kind="map",
            title=f"{title}\n{boundary_rows[0]['kind']} boundary" if boundary_rows else title,
            x_name="score gap",
            quantity="share monotone",
            points=[Point("", row["gap"], row["share"], row["low"], row["high"], row["n"], row["y"]) for row in rows],
            y_name=y_name,
            log_y=diagram != "coherence",
            limits=(0, 1),
            boundary=[Point("proved boundary", row["gap"], None, y=row["y"]) for row in boundary_rows],
        )
        panels.append(panel)
    caption = (
        "The share of sampled memories whose cosine rises at every step under the hidden cue. An exact boundary is "
        "proved for equal gaps, and the sampled gaps vary around the one shown. A sufficient boundary encloses a "
        "region that is monotone in every geometry."
    )
    title = "Where replay improves at every step"
    intervals = "n counts memories in a cell; Wilson 95% intervals are in the CSV."
    yield Chart("toy-phases", title, caption, panels, _SOURCE, intervals, column_count=2)


def plot_top_k(sources: FigureSources) -> Iterator[Chart]:
    """Yield one chart of each round's gain by the answer's rank, with a panel per pool, from `sources.toy_tables`."""
    rows = _select_rows(sources, "top_k_rounds", cue="hidden")
    points_by_pool: dict[str, list[Point]] = {}
    for row in rows:
        gain_interval = row["gain"], row["gain_low"], row["gain_high"]
        point = Point(f"round {row['round']}", row["answer_rank"], *gain_interval, n=row["n"])
        points_by_pool.setdefault(row["pool"], []).append(point)
    panels = []
    for pool, points in points_by_pool.items():
        title = f"{pool}, K = {rows[0]['top_k']}"
        panels.append(Panel("lines", title, "rank of the answer's score", "change in cosine", points, reference=0))
    caption = (
        "The change that each round makes under the hidden cue, when K traces are copied a round, by kind of pool."
    )
    intervals = "n counts memories; Student's 95% intervals."
    yield Chart("toy-top-k", "When a round helps, and when it dilutes", caption, panels, _SOURCE, intervals)


def _select_rows(sources: FigureSources, table_name: str, **conditions: str | float) -> list[Mapping[str, Any]]:
    """Return the rows of the toy table `table_name` whose columns have the values in `conditions`."""
    rows = sources.toy_tables.get(table_name, ())
    return [row for row in rows if all(row[column] == value for column, value in conditions.items())]
