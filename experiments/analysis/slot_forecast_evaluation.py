"""Evaluate a predictions file on a held-out run of the `dilution` probe."""

from collections.abc import Iterable, Iterator
from itertools import product

import numpy as np

from experiments.analysis.slot_forecast import Predictions, ReplayRecords
from experiments.record import Record
from paper_figs.forecast_schema import BREAK_EVEN, MEASURED, ForecastError, ForecastEvaluation, QuantityMean
from paper_figs.item_scores import ItemKey, Scores, align_scores
from paper_figs.plots.dilution import HIT_POOL, MISS_POOL
from paper_figs.stats import Interval, gain_ratio, mean_interval, paired_difference
from toy_memory.model import slot_predictors
from toy_memory.model.slot_predictors import MODELS, OUTCOMES

_QUANTITIES = ("log_pool_before", *OUTCOMES)


def evaluate_predictions(predictions: Predictions, records: Iterable[Record]) -> ForecastEvaluation | None:
    """Compare `predictions` with `records`. Return None if no record has their language model, pools and lengths."""
    replays = ReplayRecords.from_records(record for record in records if record.model == predictions.language_model)
    held_out_records: list[Record] = []
    for length, pool in product(predictions.lengths, predictions.exponents):
        held_out_records += replays.select_subset(length, pool).records
    if not held_out_records:
        return None
    held_out = ReplayRecords(held_out_records)
    return ForecastEvaluation(
        fitted_lengths=predictions.fitted_lengths,
        lengths=held_out.distinct_lengths,
        pools=held_out.pool_names,
        means=[*iter_predicted_means(predictions), *_iter_measured_means(replays)],
        errors=list(_iter_errors(predictions, held_out)),
    )


def iter_predicted_means(predictions: Predictions) -> Iterator[QuantityMean]:
    """Yield every quantity that `predictions` forecasts, then each predictor's break-even hit rates."""
    for forecast in predictions.forecasts:
        for quantity in _QUANTITIES:
            value = Interval(getattr(forecast, quantity))
            yield QuantityMean(forecast.model, quantity, forecast.pool, forecast.length, value)
    lengths = sorted({forecast.length for forecast in predictions.forecasts})
    for length, model in product(lengths, MODELS):
        hit_rate = predictions.compute_break_even(model, length)
        if hit_rate is not None:
            yield QuantityMean(model, BREAK_EVEN, "", length, Interval(hit_rate))


def _iter_measured_means(replays: ReplayRecords) -> Iterator[QuantityMean]:
    for length in replays.distinct_lengths:
        for pool in replays.select_subset(length).pool_names:
            subset = replays.select_subset(length, pool)
            for quantity, values in zip(_QUANTITIES, (subset.pools.log_attention, *subset.outcomes.T), strict=True):
                interval = mean_interval(values, subset.clusters, rate=False)
                yield QuantityMean(MEASURED, quantity, pool, length, interval, len(values))
        gains = [_get_gains(replays.select_subset(length, pool)) for pool in (HIT_POOL, MISS_POOL)]
        (hit_gains, miss_gains), clusters = align_scores(*gains)
        # The break-even hit rate is (0 - miss) / (hit - miss), because not replaying gains 0.
        hit_rate = gain_ratio(np.zeros(len(clusters)), hit_gains, miss_gains, clusters) if clusters else None
        if hit_rate is not None:
            yield QuantityMean(MEASURED, BREAK_EVEN, "", length, hit_rate, len(clusters))


def _get_gains(replays: ReplayRecords) -> Scores:
    return {
        ItemKey(record.task, record.item, record.cluster): record.metrics["gain"] or 0.0 for record in replays.records
    }


def _iter_errors(predictions: Predictions, held_out: ReplayRecords) -> Iterator[ForecastError]:
    squared_errors = {}
    for model in MODELS:
        predicted_outcomes = slot_predictors.predict_outcomes(model, predictions.parameters[model], held_out.pools)
        squared_errors[model] = (predicted_outcomes - held_out.outcomes) ** 2
    clusters = held_out.clusters
    for (index, outcome), model in product(enumerate(OUTCOMES), MODELS):
        errors = squared_errors[model][:, index]
        slot_errors = squared_errors["slot"][:, index]
        yield ForecastError(
            model=model,
            outcome=outcome,
            n=len(errors),
            squared=mean_interval(errors, clusters, rate=False),
            over_slot=None if model == "slot" else paired_difference(errors, slot_errors, clusters, rate=False),
            of_forecasts=_compute_forecast_rmse(predictions, held_out, model, outcome),
        )


def _compute_forecast_rmse(predictions: Predictions, held_out: ReplayRecords, model: str, outcome: str) -> float:
    """Compute the root mean square error of the means of `outcome` that `model` forecasts, over lengths and pools."""
    errors = []
    for forecast in predictions.forecasts:
        subset = held_out.select_subset(forecast.length, forecast.pool)
        if forecast.model == model and subset.records:
            measured_mean = subset.outcomes[:, OUTCOMES.index(outcome)].mean()
            errors.append(getattr(forecast, outcome) - measured_mean)
    return float(np.sqrt(np.mean(np.square(errors))))
