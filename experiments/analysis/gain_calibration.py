"""Calibration of the probe `gain_prediction` on one set of questions, and its evaluation on another.

See docs/prediction.md.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.stats import spearmanr

from experiments.record import Record
from paper_figs.confidence_level import CONFIDENCE_LEVEL, MIN_CLUSTERS
from paper_figs.stats import Interval, Vector, gain_ratio, mean_interval, paired_difference

PREDICTION_METRICS = {
    "duplicate": "duplicate_prediction",
    "cached": "cached_prediction",
    "text": "cached_prediction",
    "isolated": "isolated_prediction",
    "moved": "moved_prediction",
}
"""For each arm of `mechanism`, the metric of `gain_prediction` that is its uncalibrated prediction."""
_RESAMPLE_COUNT = 2000


@dataclass(frozen=True)
class GainSample:
    """One arm's values on a set of questions. Each field is [question]."""

    predictions: Vector
    """Uncalibrated: see `PREDICTION_METRICS`."""
    vanilla_logprobs: Vector
    gains: Vector
    """The metric `gain` of `mechanism`."""
    clusters: Sequence[Hashable] | None = None
    """Questions with one label may be dependent. None makes all independent."""

    def __post_init__(self) -> None:
        for name in ("predictions", "vanilla_logprobs", "gains"):
            values = np.asarray(getattr(self, name), dtype=float)
            if values.shape != (len(self.gains),) or not np.isfinite(values).all():
                raise ValueError(f"{name} must hold {len(self.gains)} finite numbers, got {values!r:.60}.")
            object.__setattr__(self, name, values)


class PredictorScores(NamedTuple):
    """One predictor's results on held-out questions, with intervals over clusters."""

    mean_prediction: Interval
    mean_ratio: Interval | None
    """The mean prediction over the mean gain. None unless the mean gain is significantly positive."""
    spearman: Interval | None
    """The rank correlation with the gain. None if either is constant."""
    absolute_error: Interval
    excess_error: Interval
    """`absolute_error` minus that of the calibrated prediction, paired by question."""


class ArmEvaluation(NamedTuple):
    """One arm's calibration, and its results on the evaluated run."""

    fitted_count: int
    evaluated_count: int
    """The numbers of questions that have both a prediction and a gain."""
    coefficients: dict[str, Vector]
    mean_gain: Interval
    scores: dict[str, PredictorScores]


def evaluate_runs(fitted: Iterable[Record], evaluated: Iterable[Record]) -> dict[str, ArmEvaluation]:
    """Fit each arm on the records `fitted`, and score it on the records `evaluated`. Tasks are pooled.

    Returns:
        The evaluation of each arm that has questions in both runs.

    Raises:
        ValueError: A run has two records of one arm for a question, or `fitted` does not determine the coefficients.
    """
    fitted_samples, evaluations = collect_samples(fitted), {}
    for arm, sample in collect_samples(evaluated).items():
        if arm in fitted_samples:
            coefficients = fit_coefficients(fitted_samples[arm])
            evaluations[arm] = ArmEvaluation(
                len(fitted_samples[arm].gains),
                len(sample.gains),
                coefficients,
                mean_interval(sample.gains, sample.clusters, rate=False),
                evaluate_coefficients(coefficients, sample),
            )
    return evaluations


def collect_samples(records: Iterable[Record]) -> dict[str, GainSample]:
    """Pair each arm's `mechanism` records with the `gain_prediction` records of the same questions.

    A question is omitted if either record is missing, failed or skipped. The clusters are documents if there are
    `MIN_CLUSTERS` of them, and otherwise the records' clusters.

    Raises:
        ValueError: Two records give one arm's gain, or the prediction, for the same question.
    """
    records_by_arm: dict[str | None, dict[tuple[str, str], Record]] = {}
    for record in records:
        is_prediction = record.name == "gain_prediction" and "vanilla_logprob" in record.metrics
        if is_prediction or (record.name == "mechanism" and record.metrics.get("gain") is not None):
            by_question = records_by_arm.setdefault(record.arm, {})
            if by_question.setdefault((record.task, record.item), record) is not record:
                raise ValueError(
                    f"records has two results of {record.method!r} for the item {record.item!r} of {record.task!r}. "
                    "Pass the records of one model, with one label for each probe."
                )
    predictions = records_by_arm.get(None, {})
    samples = {}
    for arm, metric in PREDICTION_METRICS.items():
        measured = records_by_arm.get(arm, {})
        if questions := sorted(measured.keys() & predictions.keys()):
            samples[arm] = _build_sample([(predictions[key], measured[key]) for key in questions], metric)
    return samples


def _build_sample(pairs: Sequence[tuple[Record, Record]], metric: str) -> GainSample:
    """Build the sample of (prediction, measurement) `pairs`, in which the prediction is `metric`."""
    documents = [f"{record.task}/{record.document}" for _, record in pairs]
    clusters = [f"{record.task}/{record.cluster}" for _, record in pairs]
    return GainSample(
        np.array([record.metrics[metric] for record, _ in pairs]),
        np.array([record.metrics["vanilla_logprob"] for record, _ in pairs]),
        np.array([record.metrics["gain"] for _, record in pairs]),
        documents if len(set(documents)) >= MIN_CLUSTERS else clusters,
    )


def fit_coefficients(sample: GainSample) -> dict[str, Vector]:
    """Fit the calibration and its two baselines by least squares.

    Returns:
        For `calibrated`, (a, b) in a * prediction - b * vanilla_logprob. For `constant`, the mean gain. For
        `vanilla_logprob`, (c, b) in c - b * vanilla_logprob.

    Raises:
        ValueError: The questions are too few or too similar to determine the coefficients.
    """
    coefficients = {}
    for predictor, features in _build_features(sample).items():
        coefficients[predictor], _, rank, _ = np.linalg.lstsq(features, sample.gains)
        if rank < features.shape[1]:
            raise ValueError(
                f"The {len(sample.gains)} questions of sample do not determine the coefficients of {predictor!r}. "
                "Fit on more questions, with different predictions and log-probabilities."
            )
    return coefficients


def predict_gains(coefficients: dict[str, Vector], sample: GainSample) -> dict[str, Vector]:
    """Return each predictor's gains [question]. `sample.gains` is not read."""
    gains = {predictor: features @ coefficients[predictor] for predictor, features in _build_features(sample).items()}
    for predictor in ("calibrated", "vanilla_logprob"):  # No gain can raise a log-probability above 0.
        gains[predictor] = np.minimum(gains[predictor], -sample.vanilla_logprobs)
    return gains


def evaluate_coefficients(coefficients: dict[str, Vector], sample: GainSample) -> dict[str, PredictorScores]:
    """Score each predictor on `sample`, which should not be the sample of the fit."""
    gains, clusters = sample.gains, sample.clusters
    predicted_gains = predict_gains(coefficients, sample)
    calibrated_errors = abs(predicted_gains["calibrated"] - gains)
    scores = {}
    for predictor, predicted in predicted_gains.items():
        errors = abs(predicted - gains)
        scores[predictor] = PredictorScores(
            mean_interval(predicted, clusters, rate=False),
            gain_ratio(predicted, gains, np.zeros_like(gains), clusters),
            estimate_spearman(predicted, gains, clusters),
            mean_interval(errors, clusters, rate=False),
            paired_difference(errors, calibrated_errors, clusters, rate=False),
        )
    return scores


def estimate_spearman(first: Vector, second: Vector, clusters: Iterable[Hashable] | None = None) -> Interval | None:
    """Estimate Spearman's correlation, with a seeded percentile bootstrap over `clusters`.

    Returns:
        None if either vector is constant. There is no interval below `MIN_CLUSTERS` clusters.
    """
    if not (np.ptp(first) and np.ptp(second)):
        return None
    estimate = float(spearmanr(first, second).statistic)
    indices_by_cluster: dict[Hashable, list[int]] = {}
    labels = list(range(len(first)) if clusters is None else clusters)
    for index in np.lexsort((second, first)):  # Sorted by value, so that the questions' order has no effect.
        indices_by_cluster.setdefault(labels[index], []).append(int(index))
    groups = [np.array(indices) for indices in indices_by_cluster.values()]
    if len(groups) < MIN_CLUSTERS:
        return Interval(estimate)

    correlations = []
    for draws in np.random.default_rng(0).integers(len(groups), size=(_RESAMPLE_COUNT, len(groups))):
        indices = np.concatenate([groups[draw] for draw in draws])
        correlations.append(spearmanr(first[indices], second[indices]).statistic)
    low, high = np.nanquantile(correlations, [(1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2])
    return Interval(estimate, float(low), float(high))


def _build_features(sample: GainSample) -> dict[str, Vector]:
    """Return each predictor's design matrix, [question, coefficient]."""
    losses, ones = -sample.vanilla_logprobs, np.ones_like(sample.predictions)
    return {
        "calibrated": np.column_stack([sample.predictions, losses]),
        "constant": ones[:, None],
        "vanilla_logprob": np.column_stack([ones, losses]),
    }
