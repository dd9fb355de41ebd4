"""The figure of the slot model's held-out error against that of its baselines."""

from collections.abc import Iterable, Iterator

from paper_figs.confidence_level import INTERVALS_CAPTION
from paper_figs.figure_data import FigureSources
from paper_figs.forecast_schema import ForecastEvaluation
from paper_figs.rendering.chart import Chart, Panel, Point

_OUTCOME_TITLES = {
    "pool_log_odds": "Attention on the copies",
    "attention_gain": "Attention on gold",
    "gain": "The answer's gain",
}


def plot_forecasts(sources: FigureSources) -> Iterator[Chart]:
    """Yield a chart of each baseline's error minus the slot model's, for each forecast evaluation in `sources`."""
    caption = (
        "Each baseline's mean squared error on single held-out pools, minus the slot model's. Left of zero, the "
        "baseline predicts better. The outcomes are the copies' log-odds, the change in the log of gold's attention, "
        "and the change in the log-probability of the answer's first token."
    )
    for results in sources.model_results:
        for evaluation in results.forecast_evaluations:
            intervals = (
                f"Fitted at {_format_lengths(evaluation.fitted_lengths)} tokens. Errors are at "
                f"{_format_lengths(evaluation.lengths)}, over the pools {', '.join(evaluation.pools)}. "
                f"{INTERVALS_CAPTION}"
            )
            panels = list(_build_error_panels(evaluation))
            name = f"predictions {results.name}"
            yield Chart(name, "The slot model against its baselines", caption, panels, results.source, intervals)


def _format_lengths(lengths: Iterable[int]) -> str:
    return ", ".join(f"{length:,}" for length in lengths)


def _build_error_panels(evaluation: ForecastEvaluation) -> Iterator[Panel]:
    for outcome, title in _OUTCOME_TITLES.items():
        points = [
            Point("", error.model, *error.over_slot, error.n)
            for error in evaluation.errors
            if error.outcome == outcome and error.over_slot
        ]
        quantity = "error minus the slot model's"
        yield Panel("forest", title, "baseline", quantity, points, reference=0, independent_scale=True)
