"""`recontext predict` and `recontext score-predictions`."""

import shutil
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from experiments.analysis.merge_runs import MergedRuns, merge_runs
from experiments.analysis.slot_forecast import Predictions, fit_predictions
from experiments.analysis.slot_forecast_evaluation import evaluate_predictions, iter_predicted_means
from experiments.record import drop_arrays
from experiments.report.table_formats import (
    INTERVALS_NOTE,
    Table,
    format_interval,
    format_unfinished_warning,
    render_tables,
)
from experiments.storage.overwrite_check import check_output, write_output
from paper_figs.forecast_schema import BREAK_EVEN, ForecastError, QuantityMean
from recontext.errors import InputError


def predict(run: Path, /, *, lengths: str, out: Path, pools: str | None = None) -> None:
    """Fit the slot model and its baselines on a run of the dilution probe, and predict other lengths. Needs no model.

    Parameters
    ----------
    run
        A run directory with at least two lengths.
    lengths
        The lengths to predict, in tokens, separated by commas.
    out
        The predictions file to write. An existing file is never replaced.
    pools
        Fit and predict only these pools, separated by commas, such as hit+0,miss+1. Default: all pools of the run.
    """
    predicted_lengths = _parse_lengths(lengths)
    if out.is_file():
        raise InputError(f"{out} exists, and predictions are never replaced. Choose another name.")
    check_output(out, lambda path: False)
    merged_runs = merge_runs([run], drop_arrays)
    pool_names = [] if pools is None else [name.strip() for name in pools.split(",")]
    predictions = fit_predictions(merged_runs.records, predicted_lengths, pool_names)
    write_output(out, predictions.to_json(), lambda path: False)
    table = _build_mean_table(iter_predicted_means(predictions), predictions.lengths)
    _print_tables([table], [f"The predictions are in {out}."], merged_runs)


def score_predictions(predictions: Path, run: Path, /) -> None:
    """Compare predictions with a later run of the dilution probe. Needs no model.

    Parameters
    ----------
    predictions
        A file from recontext predict.
    run
        A run directory with the same model, at some of the predicted lengths.
    """
    forecast = Predictions.load(predictions)
    merged_runs = merge_runs([run], drop_arrays)
    evaluation = evaluate_predictions(forecast, merged_runs.records)
    if evaluation is None:
        raise InputError(
            f"{run} has no predicted pool of {forecast.language_model} at any of {forecast.lengths} tokens. "
            "Run the dilution probe at one of those lengths."
        )
    tables = [_build_mean_table(evaluation.means, evaluation.lengths), _build_error_table(evaluation.errors)]
    _print_tables(tables, [INTERVALS_NOTE], merged_runs)


def _parse_lengths(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and len(part) < 10 for part in parts):
        raise InputError(f"--lengths must be whole numbers, such as 16000,32000, got {text!r}.")
    return [int(part) for part in parts]


def _print_tables(tables: list[Table], notes: list[str], merged_runs: MergedRuns) -> None:
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    warning = format_unfinished_warning(merged_runs.completeness.unfinished)
    sys.stdout.write(render_tables(tables, notes, "table", width, warning))


def _build_mean_table(means: Iterable[QuantityMean], lengths: list[int]) -> Table:
    """Build a table with one row per quantity, pool and length in `lengths`, and one column per source of `means`."""
    cells: dict[tuple[str, str, int], dict[str, str]] = defaultdict(dict)
    for mean in means:
        if mean.length in lengths:
            cells[mean.quantity, mean.pool, mean.length][mean.source] = format_interval(*mean.value)
    sources = list(dict.fromkeys(source for cells_by_source in cells.values() for source in cells_by_source))
    row_keys = sorted(cells, key=lambda key: (key[0] == BREAK_EVEN, key))
    rows = [[*key, *map(cells[key].get, sources)] for key in row_keys]
    return Table("Means", ["quantity", "pool", "length", *sources], rows)


def _build_error_table(errors: Iterable[ForecastError]) -> Table:
    rows = []
    for model, outcome, pool_count, squared_error, excess_over_slot, error_of_means in errors:
        excess = format_interval(*excess_over_slot, "+") if excess_over_slot else ""
        rows.append((outcome, model, pool_count, format_interval(*squared_error), excess, error_of_means))
    columns = ["outcome", "model", "pools", "mean squared error", "minus the slot's", "error of the means"]
    return Table("Held-out error", columns, rows)
