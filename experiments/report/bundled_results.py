"""Load the results that are bundled with the package, and build the figures of the findings from them."""

from dataclasses import replace
from pathlib import Path

import paper_figs
from experiments.analysis.sort_keys import get_model_size_sort_key
from experiments.report.figure_inputs import build_toy_tables, read_sources
from paper_figs.figure_data import FigureSources
from paper_figs.registry import build_charts
from paper_figs.rendering.chart import Chart
from recontext.method.head_set import BUNDLED_HEAD_SET_DIRECTORY

RESULTS_DIRECTORY = Path(paper_figs.__file__).parent / "results"

FINDINGS: dict[str, tuple[str, tuple[str, ...]]] = {
    "mechanism": ("mechanism", ("mechanism-350M-2K", "mechanism-350M-8K", "mechanism-350M-30K")),
    "mechanism-layers": ("mechanism-by-layer", ("mechanism-350M-30K",)),
    "replay-by-length": ("methods-by-length", ("granite-350M-2K", "granite-350M-8K", "granite-350M-30K")),
    "replay-at-30K": ("methods", ("granite-350M-30K",)),
    "replay-at-128K": ("methods", ("granite-1B-128K",)),
    "alignment": ("alignment-by-layer", ("alignment-30K",)),
    "gain-by-length": ("by-length", ("dilution-short", "dilution-long")),
    "replay-by-model": ("overview", ("main-135M", "main-360M")),
    "theorem-tested": ("theorem", ("controls",)),
    "evidence-heads": ("head-map", (str(BUNDLED_HEAD_SET_DIRECTORY / "granite-4.0-350m.json"), "heads-30K")),
    "causal-tests": ("causal", ("causal-30K",)),
    "relevance": ("concentration", ("relevance-128K", "controls")),
    "slot-model": ("predictions", ("dilution-long", "predictions.json")),
    "toy-replay": ("toy-trajectories", ()),
}
"""For each figure, its kind and its sources, relative to `RESULTS_DIRECTORY`. A toy figure has no sources."""


def build_finding_chart(name: str) -> Chart:
    """Build the chart of the entry `name` of `FINDINGS`."""
    kind, source_names = FINDINGS[name]
    if source_names:
        sources = read_sources([RESULTS_DIRECTORY / source_name for source_name in source_names])
    else:
        sources = FigureSources(toy_tables=build_toy_tables())
    charts, _ = build_charts(sources, [kind])
    return replace(charts[0], name=name)


def load_bundled_sources() -> FigureSources:
    """Load all bundled runs, head files, benchmarks and predictions, with the toy tables and the paper's numbers."""
    run_directories = sorted(path.parent for path in RESULTS_DIRECTORY.glob("*/run.json"))
    head_paths = sorted(BUNDLED_HEAD_SET_DIRECTORY.glob("*.json"), key=lambda path: get_model_size_sort_key(path.stem))
    benchmark_paths = sorted(RESULTS_DIRECTORY.glob("bench*.json"))
    prediction_paths = sorted(RESULTS_DIRECTORY.glob("predictions*.json"), key=lambda path: path.stem)
    sources = read_sources([*run_directories, *head_paths, *benchmark_paths, *prediction_paths])
    model_results = sorted(sources.model_results, key=lambda results: get_model_size_sort_key(results.model))
    return replace(sources, model_results=model_results, toy_tables=build_toy_tables(), include_published=True)
