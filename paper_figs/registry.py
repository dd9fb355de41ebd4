"""The registry of figure kinds. The content of the records selects figures; a directory's name never does."""

import re
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from typing import NamedTuple

from paper_figs.figure_data import FigureSources
from paper_figs.plots import (
    alignment,
    attention,
    causal,
    context_length,
    default,
    dilution,
    forecasts,
    mechanism,
    method_comparison,
    method_cost,
    parameter_sweeps,
    published_results,
    runtime,
    theorem,
    toy_model,
)
from paper_figs.rendering.chart import Chart, drop_empty_panels, share_axis_limits

_MAX_NAME_LENGTH = 60
_BUNDLED_RESULTS = "the shipped results (name no sources)"


class FigureKind(NamedTuple):
    """The function that builds the charts of one kind, and a description of the data that it requires."""

    build_charts: Callable[[FigureSources], Iterator[Chart]]
    requirement: str


FIGURE_KINDS = {
    "overview": FigureKind(
        method_comparison.plot_overview,
        "two models with vanilla, recontext, random and gold on one task, at one length",
    ),
    "methods": FigureKind(method_comparison.plot_methods, "a run of recontext eval"),
    "controls": FigureKind(method_comparison.plot_controls, "random or bm25, with the method that it matches"),
    "variants": FigureKind(method_comparison.plot_variants, "a method both with and without options"),
    "rounds-and-k": FigureKind(parameter_sweeps.plot_rounds_and_k, "recontext at three settings of R and K"),
    "methods-by-length": FigureKind(
        context_length.plot_methods_by_length, "the same methods and questions at several lengths"
    ),
    "length-by-depth": FigureKind(parameter_sweeps.plot_length_by_depth, "a task swept over length or depth"),
    "mechanism": FigureKind(mechanism.plot_arms, "the mechanism probe"),
    "mechanism-by-layer": FigureKind(mechanism.plot_by_layer, "the mechanism probe"),
    "alignment-by-round": FigureKind(alignment.plot_by_round, "the alignment probe"),
    "alignment-by-layer": FigureKind(alignment.plot_by_layer, "the alignment probe"),
    "theorem": FigureKind(theorem.plot_theorem, "the theorem probe"),
    "toy-against-model": FigureKind(theorem.plot_toy_against_model, "the copies probe"),
    "assumptions": FigureKind(theorem.plot_assumptions, "the assumptions probe"),
    "concentration": FigureKind(attention.plot_concentration, "the concentration probe"),
    "head-map": FigureKind(attention.plot_head_map, "a head file with scores, or a run that scored heads"),
    "head-recall": FigureKind(attention.plot_head_recall, "a head file or a run of recontext heads"),
    "causal": FigureKind(causal.plot_causal_tests, "the causal probe"),
    "dilution": FigureKind(dilution.plot_dilution, "the dilution probe"),
    "by-length": FigureKind(dilution.plot_by_length, "the dilution probe at several lengths"),
    "predictions": FigureKind(forecasts.plot_forecasts, "a predictions file, and the dilution probe at its lengths"),
    "custom": FigureKind(default.plot_custom_measures, "a probe or method of your own"),
    "runtime": FigureKind(runtime.plot_runtime, "the JSON of recontext bench"),
    "runtime-by-method": FigureKind(method_cost.plot_runtime_by_method, "a run of recontext eval with two methods"),
    "toy-trajectories": FigureKind(toy_model.plot_trajectories, _BUNDLED_RESULTS),
    "toy-phases": FigureKind(toy_model.plot_phase_diagrams, _BUNDLED_RESULTS),
    "toy-top-k": FigureKind(toy_model.plot_top_k, _BUNDLED_RESULTS),
    "published": FigureKind(published_results.plot_published_results, _BUNDLED_RESULTS),
}


def build_charts(sources: FigureSources, kinds: list[str] | None = None) -> tuple[list[Chart], dict[str, str]]:
    """Build every chart of `kinds` (default: all kinds) that `sources` has data for.

    Returns:
        The charts, with unique names that are valid file names, and the requirement of each kind that has no chart.
    """
    charts_by_name: dict[str, Chart] = {}
    skipped_kinds = {}
    for kind in kinds or FIGURE_KINDS:
        charts = [chart for chart in FIGURE_KINDS[kind].build_charts(sources) if drop_empty_panels(chart.panels)]
        if not charts:
            skipped_kinds[kind] = FIGURE_KINDS[kind].requirement
        for chart in charts:
            name = _make_unique_file_name(chart.name, charts_by_name)
            charts_by_name[name.casefold()] = replace(chart, name=name, panels=share_axis_limits(chart.panels))
    return list(charts_by_name.values()), skipped_kinds


def _make_unique_file_name(chart_name: str, used_names: Container[str]) -> str:
    """Convert `chart_name` to a file name. `used_names` are case-folded, because some file systems ignore case."""
    stem = re.sub(r"[^\w-]+", "-", chart_name.replace(".", "_")).strip("-")[:_MAX_NAME_LENGTH]
    name = stem
    number = 1
    while name.casefold() in used_names:
        number += 1
        name = f"{stem}-{number}"
    return name
