"""The estimators of all tables and figures: means, paired differences and ratios with 95% intervals over clusters.

An interval is returned only under conditions where its coverage was measured: see docs/runs.md. No result depends
on the order of the data.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import scipy  # `scipy.stats` is slow to import, and loads on first use.
from numpy.typing import ArrayLike, NDArray
from scipy.special import stdtrit

from paper_figs.confidence_level import CONFIDENCE_LEVEL, MIN_CLUSTERS

Vector = NDArray[np.float64]
Clusters = Iterable[Hashable] | None

_ROUNDING_TOLERANCE = 1e-9
# These three were tuned to give every series of the bundled records a coverage of 0.9, with little excess width.
_DEGREES_OF_FREEDOM_PER_CLUSTER = 0.5
_MIN_DEGREES_OF_FREEDOM = 4.0
_RATIO_WIDTH_FACTOR = 1.15


class Interval(NamedTuple):
    """An estimate with its confidence interval. `low` and `high` are None if the data cannot bound the estimate."""

    estimate: float
    low: float | None = None
    high: float | None = None

    @property
    def sign(self) -> int:
        """Return 1 or -1 if the whole interval lies above or below zero, and 0 otherwise."""
        if self.low is None or self.high is None:
            return 0
        return (self.low > 0) - (self.high < 0)


def mean_interval(values: ArrayLike, clusters: Clusters = None, *, rate: bool | None = None) -> Interval:
    """Estimate the mean of `values`.

    Args:
        values: One finite number per item, [n].
        clusters: One label per item, [n]. Items with the same label may be dependent. None makes all independent.
        rate: Whether the values are scores in [0, 1]. None infers True if all values are 0 or 1.

    Returns:
        The mean and its interval. There is no interval below `MIN_CLUSTERS` effective clusters, or for constant
        values that are not rates.

    Raises:
        ValueError: If `values` is empty or not finite, or `clusters` has another length.
    """
    (scores,) = _validate_vectors(values=values)
    mean = math.fsum(scores) / len(scores)
    totals, sizes = _sum_by_cluster([scores], clusters)
    if _has_too_few_clusters(sizes):
        return Interval(mean)
    if not _is_rate(rate, scores):
        return _compute_unbounded_interval(mean, totals, sizes)
    low, high = _compute_rate_bounds(mean, totals, sizes, lower_limit=0.0)
    if _is_binary(scores):
        # Constant values do not reveal the correlation within clusters, so count each cluster as one trial.
        trial_count = len(scores) if np.ptp(scores) else len(sizes)
        wilson_low, wilson_high = _compute_wilson_bounds(round(mean * trial_count), trial_count)
        low, high = min(low, wilson_low), max(high, wilson_high)
    return Interval(mean, low, high)


def paired_difference(
    values: ArrayLike, baseline: ArrayLike, clusters: Clusters = None, *, rate: bool | None = None
) -> Interval:
    """Estimate the mean of `values - baseline`.

    Args:
        values: One finite number per item, [n].
        baseline: The baseline's number for the same items, [n].
        clusters: As in `mean_interval`.
        rate: As in `mean_interval`, for both `values` and `baseline`.

    Returns:
        The mean difference and its interval, which is absent under the same conditions as in `mean_interval`.

    Raises:
        ValueError: If the inputs are empty, not finite or of different lengths.
    """
    scores, baseline_scores = _validate_vectors(values=values, baseline=baseline)
    differences = scores - baseline_scores
    mean = math.fsum(differences) / len(differences)
    totals, sizes = _sum_by_cluster([differences], clusters)
    if _has_too_few_clusters(sizes):
        return Interval(mean)
    if _is_rate(rate, np.concatenate([scores, baseline_scores])):
        return Interval(mean, *_compute_rate_bounds(mean, totals, sizes, lower_limit=-1.0))
    return _compute_unbounded_interval(mean, totals, sizes)


def gain_ratio(
    values: ArrayLike, reference: ArrayLike, baseline: ArrayLike, clusters: Clusters = None, *, least: float = 0.0
) -> Interval | None:
    """Estimate mean(`values - baseline`) / mean(`reference - baseline`), with Fieller's interval.

    Args:
        values: One finite number per item, [n].
        reference: The numbers whose gain is the denominator, [n].
        baseline: The numbers that both gains are measured from, [n].
        clusters: As in `mean_interval`.
        least: The threshold that the denominator must exceed.

    Returns:
        The ratio and its interval. None if the denominator is at most `least` or not significantly positive, because
        a ratio whose denominator may be zero is unbounded.

    Raises:
        ValueError: If the inputs are empty, not finite or of different lengths.
    """
    scores, reference_scores, baseline_scores = _validate_vectors(values=values, reference=reference, baseline=baseline)
    gains = scores - baseline_scores
    reference_gains = reference_scores - baseline_scores
    numerator = math.fsum(gains) / len(gains)
    denominator = math.fsum(reference_gains) / len(gains)
    numerator_totals, denominator_totals, sizes = _sum_by_cluster([gains, reference_gains], clusters)
    if len(sizes) < 2 or denominator <= least:
        return None
    denominator_errors = _compute_cluster_errors(denominator, denominator_totals, sizes)
    quantile = _compute_student_quantile(len(sizes) - 1)
    if denominator <= quantile * np.linalg.norm(denominator_errors):
        return None
    ratio = numerator / denominator
    errors = _compute_cluster_errors(numerator, numerator_totals, sizes) - ratio * denominator_errors
    if _has_too_few_clusters(sizes) or np.linalg.norm(errors) <= _ROUNDING_TOLERANCE * denominator:
        return Interval(ratio)
    # The interval is the set of offsets d from `ratio` with (d denominator)² <= quantile² |errors - d
    # denominator_errors|², which expands to a d² + 2 b d <= c.
    a = denominator**2 - quantile**2 * float(denominator_errors @ denominator_errors)
    b = quantile**2 * float(errors @ denominator_errors)
    c = quantile**2 * float(errors @ errors)
    root = math.sqrt(b**2 + a * c)
    # Widen after solving: a larger quantile would make the interval unbounded in exactly the samples with an outlier.
    width_factor = _RATIO_WIDTH_FACTOR * _compute_critical_value(errors) / quantile
    return Interval(ratio, ratio - width_factor * (root + b) / a, ratio + width_factor * (root - b) / a)


def has_enough_clusters(clusters: Sequence[Hashable]) -> bool:
    """Return whether items with the labels `clusters`, one for each, are enough for an interval."""
    return bool(clusters) and not _has_too_few_clusters(np.array(list(Counter(clusters).values()), dtype=float))


def average_rank(columns: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Rank the methods in each column, highest score first with ties averaged, and average the ranks over columns.

    Args:
        columns: For each column, the score of each method.

    Returns:
        The average rank of each method that is in every column. 1 is best.
    """
    columns = list(columns)
    if not columns:
        return {}
    methods = sorted(set.intersection(*map(set, columns)))
    scores = np.array([[column[method] for method in methods] for column in columns])
    # Rounding makes equal means tie, whatever their order of summation.
    ranks = scipy.stats.rankdata(-scores.round(12), axis=1)
    return dict(zip(methods, ranks.mean(axis=0).tolist(), strict=True))


def _validate_vectors(**arrays: ArrayLike) -> list[Vector]:
    """Convert `arrays` to float vectors of one length. The keywords name the parameters in errors."""
    vectors = [np.asarray(array, dtype=float) for array in arrays.values()]
    for name, vector in zip(arrays, vectors, strict=True):
        if vector.ndim != 1 or not vector.size or vector.shape != vectors[0].shape or not np.isfinite(vector).all():
            raise ValueError(
                f"{name} must be a non-empty list of finite numbers, one per item; got shape {vector.shape} with "
                f"{np.count_nonzero(~np.isfinite(vector))} non-finite entries, for {vectors[0].size} items."
            )
    return vectors


def _is_binary(values: Vector) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def _is_rate(declared_rate: bool | None, values: Vector) -> bool:
    if declared_rate is None:
        return _is_binary(values)
    return declared_rate and bool(values.min() >= 0 and values.max() <= 1)


def _sum_by_cluster(columns: list[Vector], clusters: Clusters) -> Vector:
    """Sum each of `columns` within `clusters`. Return [len(columns) + 1, cluster], whose last row is the cluster sizes.

    Items and clusters are sorted by value, so that neither their order nor their labels affect rounding.
    """
    table = np.array([*columns, np.ones_like(columns[0])])
    labels = None if clusters is None else list(clusters)
    if labels is not None and len(labels) != table.shape[1]:
        raise ValueError(f"clusters must have one label per value, got {len(labels)} for {table.shape[1]} values.")
    if labels is not None and len(set(labels)) < len(labels):
        index_by_label = {label: index for index, label in enumerate(dict.fromkeys(labels))}
        item_order = np.lexsort(table)
        cluster_indices = np.array([index_by_label[label] for label in labels])[item_order]
        table = np.array([np.bincount(cluster_indices, row) for row in table[:, item_order]])
    return table[:, np.lexsort(table)]


def _compute_effective_count(weights: Vector) -> float:
    """Compute Kish's effective sample size of `weights`."""
    return float(weights.sum() ** 2 / (weights @ weights))


def _has_too_few_clusters(sizes: Vector) -> bool:
    return _compute_effective_count(sizes) < MIN_CLUSTERS


def _compute_cluster_errors(mean: float, totals: Vector, sizes: Vector) -> Vector:
    """Compute each cluster's contribution to the error of `mean`, scaled so that their norm is the standard error."""
    cluster_count = len(sizes)
    return (totals - mean * sizes) / sizes.sum() * math.sqrt(cluster_count / (cluster_count - 1))


def _compute_student_quantile(degrees_of_freedom: float) -> float:
    return float(stdtrit(degrees_of_freedom, (1 + CONFIDENCE_LEVEL) / 2))


def _compute_critical_value(errors: Vector) -> float:
    """Compute the half-width of an interval in standard errors, from the cluster `errors`.

    It is Student's quantile, with degrees of freedom from the effective number of clusters that carry the variance,
    plus the Cornish-Fisher term for skewness (Johnson, 1978). That term is added on both sides, because the skewness
    of a sample can have the wrong sign.
    """
    unit_errors = errors / np.linalg.norm(errors)
    degrees_of_freedom = _DEGREES_OF_FREEDOM_PER_CLUSTER * _compute_effective_count(unit_errors**2)
    quantile = _compute_student_quantile(max(_MIN_DEGREES_OF_FREEDOM, degrees_of_freedom))
    skewness = abs(float((unit_errors**3).sum()))
    normal_quantile = _compute_student_quantile(math.inf)
    return quantile + skewness * (2 * normal_quantile**2 + 1) / 6


def _compute_unbounded_interval(mean: float, totals: Vector, sizes: Vector) -> Interval:
    errors = _compute_cluster_errors(mean, totals, sizes)
    standard_error = float(np.linalg.norm(errors))
    if standard_error <= _ROUNDING_TOLERANCE * abs(mean):  # Constant values do not bound the size of an outlier.
        return Interval(mean)
    half_width = _compute_critical_value(errors) * standard_error
    return Interval(mean, mean - half_width, mean + half_width)


def _compute_rate_bounds(mean: float, totals: Vector, sizes: Vector, lower_limit: float) -> tuple[float, float]:
    """Compute Student's interval after adding pseudo-clusters at `lower_limit` and at 1, for unobserved outcomes.

    On paired 0/1 values this is close to the interval of Bonett and Price (2012).
    """
    mean_size = sizes.mean()
    totals = np.append(totals, [lower_limit * mean_size, mean_size])
    sizes = np.append(sizes, [mean_size, mean_size])
    centre = float(totals.sum() / sizes.sum())
    standard_error = float(np.linalg.norm(_compute_cluster_errors(centre, totals, sizes)))
    half_width = _compute_student_quantile(_compute_effective_count(sizes) - 1) * standard_error
    return max(lower_limit, min(centre - half_width, mean)), min(1.0, max(centre + half_width, mean))


@lru_cache(maxsize=4096)
def _compute_wilson_bounds(success_count: int, trial_count: int) -> tuple[float, float]:
    low, high = scipy.stats.binomtest(success_count, trial_count).proportion_ci(CONFIDENCE_LEVEL, method="wilson")
    return float(low), float(high)
