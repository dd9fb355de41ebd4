"""Per-item scores, and the estimates that tables and figures both compute from them."""

from collections.abc import Mapping, MutableMapping
from statistics import fmean
from typing import Any, NamedTuple, Protocol

from paper_figs.metric_names import COST_METRICS, DEPTH_RECALL_METRICS
from paper_figs.stats import Interval, mean_interval, paired_difference

RATE_METRICS = (
    *("exact_match", "pair_accuracy", "substring_match", "f1", "evidence_recall", "evidence_precision"),
    *DEPTH_RECALL_METRICS,
)
"""Metrics in [0, 1]."""
UNBOUNDED_METRICS = ("answer_logprob", "answer_margin", "answer_words", "replay_tokens")
"""Metrics that are never rates. A metric in neither tuple is a rate if all its values are 0 or 1."""
TIME_METRIC = "seconds"
_METRICS_WITHOUT_INTERVAL = (*COST_METRICS, "amortised_tflops", "amortised_seconds")
"""A machine's stalls are too rare and too long for a sample to bound, and FLOPs are averaged within a batch."""
_CONTROL_OPTIONS = ("match", "alone", "replay", "pool_from")
"""Options that are unset in a method's base configuration. Records omit the default `replay`."""
_NON_VARIANT_OPTIONS = ("match", "generate", "evidence_only")


class Record(Protocol):
    """The fields of a run's record that statistics and figures read."""

    model: str
    task: str
    item: str
    method: str
    name: str
    options: dict[str, Any]
    arm: str | None
    document: str | None
    cluster: str
    tags: dict[str, Any]
    metrics: dict[str, float | None]
    arrays: MutableMapping[str, Any]
    axes: dict[str, list[str]]

    @property
    def role(self) -> str:
        """Return `method` or `probe`."""


class ItemKey(NamedTuple):
    """The key on which scores are paired: one item, or one pair of claims."""

    task: str
    item: str
    cluster: str


Scores = dict[ItemKey, float]


class MetricEstimate(NamedTuple):
    """A mean or a paired difference over `n` items."""

    interval: Interval
    n: int


def align_scores(*score_sets: Scores) -> tuple[list[list[float]], list[str]]:
    """Return the values of each of `score_sets` on the items that all of them have, and those items' clusters."""
    shared_keys = list(score_sets[0])
    for scores in score_sets[1:]:
        shared_keys = [key for key in shared_keys if key in scores]
    values = [[scores[key] for key in shared_keys] for scores in score_sets]
    return values, [key.cluster for key in shared_keys]


def estimate_metric(metric: str, scores: Scores, baseline_scores: Scores | None = None) -> MetricEstimate:
    """Estimate the mean of `scores`, or its paired difference from `baseline_scores` on the items that both have.

    `metric` selects the kind of interval. There must be at least one item.
    """
    rate = _classify_rate(metric)
    has_interval = metric not in _METRICS_WITHOUT_INTERVAL
    if baseline_scores is None:
        (values,), clusters = align_scores(scores)
        interval = mean_interval(values, clusters, rate=rate) if has_interval else Interval(fmean(values))
    else:
        (values, baseline_values), clusters = align_scores(scores, baseline_scores)
        if not has_interval:
            interval = Interval(fmean(values) - fmean(baseline_values))
        else:
            interval = paired_difference(values, baseline_values, clusters, rate=rate)
    return MetricEstimate(interval, len(clusters))


def _classify_rate(metric: str) -> bool | None:
    """Return whether `metric` is a rate, or None if its values must decide."""
    if metric in RATE_METRICS:
        return True
    return False if metric in UNBOUNDED_METRICS else None


def diff_options(first: Record, second: Record) -> set[str]:
    """Return the names of the options that differ between `first` and `second`, ignoring `match` and `generate`."""
    names = (first.options.keys() | second.options.keys()).difference(_NON_VARIANT_OPTIONS)
    return {name for name in names if first.options.get(name) != second.options.get(name)}


def find_base_label(name: str, methods: Mapping[str, Record]) -> str | None:
    """Find the label of the base configuration of the method `name`, of which its other labels are variants.

    That is the label equal to `name`, or else the one whose options differ least from the other labels' options.
    `methods` maps each label to one of its records. Return None if no method has this name.
    """
    candidates = [record for record in methods.values() if record.role == "method" and record.name == name]
    if not candidates:
        return None
    if any(record.method == name for record in candidates):
        return name

    def get_sort_key(record: Record) -> tuple[int, int, str]:
        control_option_count = sum(bool(record.options.get(option)) for option in _CONTROL_OPTIONS)
        total_distance = sum(len(diff_options(record, other)) for other in candidates)
        return control_option_count, total_distance, record.method

    return min(candidates, key=get_sort_key).method


def find_default_baseline(methods: Mapping[str, Record]) -> str:
    """Find the label of the vanilla method among `methods`. Return "vanilla" if there is none."""
    return find_base_label("vanilla", methods) or "vanilla"
