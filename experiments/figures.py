"""Draw figures by name, from bundled results or your own runs, and from toy scores or arrays. See docs/figures.md."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from experiments.report.bundled_results import FINDINGS, build_finding_chart, load_bundled_sources
from experiments.report.figure_inputs import read_sources
from paper_figs.plots.toy_model import build_replay_chart
from paper_figs.registry import FIGURE_KINDS, build_charts
from paper_figs.rendering.chart import Chart, Panel, Point
from paper_figs.rendering.render import draw_chart
from recontext.errors import InputError
from toy_memory import Dynamics, ToyInputError, replay


def figure(name: str, *sources: str | Path) -> Figure:
    """Draw one figure in the current matplotlib style.

    Args:
        name: The name of a figure, or a kind of figure of which `sources` give exactly one.
        sources: Run directories, head files, and JSON files of `recontext bench` or `recontext predict`.
            Default: the bundled results.

    Returns:
        A matplotlib figure that is not registered with pyplot.

    Raises:
        InputError: If a source is invalid, or `name` matches no figure or several.
    """
    return draw_chart(_find_single_chart(name, sources))


def caption(name: str, *sources: str | Path) -> str:
    """Return the caption of one figure.

    Args:
        name: As in `figure`.
        sources: As in `figure`.

    Returns:
        The title, a description, the sample sizes, the source of the numbers and the meaning of the intervals.

    Raises:
        InputError: As in `figure`.
    """
    return _find_single_chart(name, sources).full_caption


def plot_toy(
    scores: ArrayLike | Mapping[str, ArrayLike], steps: int = 8, traces: ArrayLike | None = None, **dynamics: Any
) -> Figure:
    """Draw the cosine and the attention on the answer, by replay step, for your own toy memories.

    Args:
        scores: One memory's scores, (n,), with the answer's first; or a mapping from a label to such scores.
        steps: Number of replay steps.
        traces: The traces, (n, dim). Default: orthonormal.
        dynamics: Fields of `toy_memory.Dynamics`. A list sweeps its field, with one series for each combination.

    Returns:
        A matplotlib figure that is not registered with pyplot.

    Raises:
        InputError: If an argument is invalid.
    """
    scores_by_label = scores if isinstance(scores, Mapping) else {"": scores}
    cosines, answer_weights = {}, {}
    try:
        for (label, memory), (sweep_labels, rules) in product(scores_by_label.items(), _iter_dynamics(dynamics)):
            trajectory = replay(memory, steps, rules, traces)
            if trajectory.alignment.ndim != 1:
                raise InputError(f"scores must have shape (n,), got {np.shape(memory)}. Pass several as a dict.")
            series = ", ".join(filter(None, [str(label), *sweep_labels]))
            cosines[series], answer_weights[series] = trajectory.cosine.tolist(), trajectory.answer_weight.tolist()
    except ToyInputError as error:
        raise InputError(str(error)) from error
    if not cosines:
        raise InputError(f"scores and each sweep must not be empty, got {scores!r:.60} and {dynamics!r:.60}.")
    return draw_chart(build_replay_chart(cosines, answer_weights))


def _iter_dynamics(options: Mapping[str, Any]) -> Iterator[tuple[list[str], Dynamics]]:
    """Yield the labels and the `Dynamics` of each combination of the swept values in `options`."""
    field_names = [field.name for field in fields(Dynamics)]
    if unknown_names := options.keys() - field_names:
        raise InputError(f"Dynamics has no field {min(unknown_names)!r}. Choose from {', '.join(field_names)}.")
    sweeps = {
        name: values for name, values in options.items() if isinstance(values, Iterable) and not isinstance(values, str)
    }
    for values in product(*sweeps.values()):
        swept = dict(zip(sweeps, values, strict=True))
        labels = [f"{name} = {format(value, 'g' if isinstance(value, float) else '')}" for name, value in swept.items()]
        yield labels, Dynamics(**{**options, **swept})


def plot_sweep(values: ArrayLike, quantity: str = "effect", x_name: str = "head", y_name: str = "layer") -> Figure:
    """Draw the result of a sweep as a heatmap whose colour scale is centred on 0.

    Args:
        values: A matrix [y, x], such as [layer, head]. NaN leaves a cell blank.
        quantity: The label of the colour bar.
        x_name: The label of the second axis of `values`.
        y_name: The label of its first axis.

    Returns:
        A matplotlib figure that is not registered with pyplot.

    Raises:
        InputError: If `values` is not a matrix of numbers, at least one of them finite.
    """
    matrix = np.asarray(values)
    if matrix.ndim != 2 or matrix.dtype.kind not in "fiub" or not np.isfinite(matrix).any():
        raise InputError(
            f"values must be a matrix with a finite number, got shape {matrix.shape} and dtype {matrix.dtype}. "
            "Index or sum any further axes."
        )
    points = [Point("", x, float(value), y=y) for (y, x), value in np.ndenumerate(matrix)]
    panel = Panel("map", "", x_name, quantity, points, y_name, reference=0)
    return draw_chart(Chart("sweep", quantity, "", [panel], "", column_count=1))


def _find_single_chart(name: str, sources: Sequence[str | Path]) -> Chart:
    charts, skipped_kinds = find_charts(sources, [name])
    matches = [chart for chart in charts if chart.name == name] or charts
    if not matches:
        raise InputError(f"The figure {name} needs {skipped_kinds[name]}.")
    if len(matches) > 1:
        raise InputError(f"{name} gives several figures. Choose from {', '.join(chart.name for chart in matches)}.")
    return matches[0]


def find_charts(
    sources: Sequence[str | Path], requested_names: Sequence[str] = ()
) -> tuple[list[Chart], dict[str, str]]:
    """Build the charts whose name or kind is in `requested_names`, from `sources` or else the bundled results.

    With no `requested_names`, build all that `sources` support, or with no `sources` either the `FINDINGS`.

    Returns:
        The charts, and the requirement of each kind that was skipped for lack of data.
    """
    finding_names = [] if sources else [name for name in requested_names or FINDINGS if name in FINDINGS]
    other_names = [name for name in requested_names if name not in finding_names]
    charts_by_name = {name: build_finding_chart(name) for name in finding_names}
    skipped_kinds: dict[str, str] = {}
    if finding_names and not other_names:
        return list(charts_by_name.values()), skipped_kinds

    figure_sources = read_sources(list(map(Path, sources))) if sources else load_bundled_sources()
    kinds = [name for name in other_names if name in FIGURE_KINDS]
    chart_names = [name for name in other_names if name not in FIGURE_KINDS]
    if kinds or not chart_names:
        charts, skipped_kinds = build_charts(figure_sources, kinds)
        charts_by_name |= {chart.name: chart for chart in charts}
    if chart_names:
        all_charts, _ = build_charts(figure_sources)
        available_charts = {chart.name: chart for chart in all_charts}
        for name in chart_names:
            if name not in available_charts:
                choices = ", ".join(available_charts if sources else FINDINGS)
                raise InputError(
                    f"There is no figure {name!r}. Choose from {choices}; or a kind: {', '.join(FIGURE_KINDS)}."
                )
            charts_by_name[name] = available_charts[name]
    return list(charts_by_name.values()), skipped_kinds
