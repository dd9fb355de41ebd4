"""Measure the coverage of the intervals by resampling the bundled records, which serve as the population.

    python -m tests.paper_figs.interval_coverage [CLUSTERS ...]

It uses every series from which `report` or `figures` makes an interval, if it has at least 40 questions.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

import numpy as np

from experiments.report.bundled_results import RESULTS_DIRECTORY
from experiments.report.figure_inputs import read_sources
from experiments.summary import summarise
from paper_figs import stats
from paper_figs.registry import build_charts

PATCH_TARGETS = {
    "paper_figs.item_scores.mean_interval": "mean",
    "paper_figs.figure_data.mean_interval": "mean",
    "paper_figs.item_scores.paired_difference": "difference",
    "experiments.summary.gain_ratio": "share",
}
ESTIMATORS = {"mean": stats.mean_interval, "difference": stats.paired_difference, "share": stats.gain_ratio}
OTHER_BASELINES = ("recontext", "random match=recontext")


@dataclass
class Series:
    """The per-item values that one estimator was called with."""

    kind: str
    columns: np.ndarray
    estimator: Callable

    def count_covered(self, cluster_count, trial_count, generator, groups=None):
        """Return the number of intervals that cover the population's value, and the number of intervals."""
        true_value, covered_count, interval_count = self.estimator(*self.columns).estimate, 0, 0
        for _ in range(trial_count):
            if groups is None:
                indices, labels = generator.integers(self.columns.shape[1], size=cluster_count), None
            else:
                sampled_groups = [groups[index] for index in generator.integers(len(groups), size=cluster_count)]
                indices, labels = (
                    np.concatenate(sampled_groups),
                    np.repeat(range(cluster_count), list(map(len, sampled_groups))).tolist(),
                )
            interval = self.estimator(*self.columns[:, indices], labels)
            if interval and interval.low is not None:
                interval_count += 1
                covered_count += interval.low <= true_value <= interval.high
        return np.array([covered_count, interval_count])

    def make_correlated_groups(self, generator):
        """Partition the items into clusters of 1 to 8 with similar values, like the questions about one story."""
        values = self.columns[0] - (0 if self.kind == "mean" else self.columns[-1])
        order = np.argsort(values + values.std() * generator.normal(size=len(values)))
        ends = generator.integers(1, 9, size=len(order)).cumsum()
        return np.split(order, ends[ends < len(order)])


def collect_series(run_directories, include_figures=True):
    """Collect the arguments of every estimator call that summaries, and optionally figures, of these runs make."""
    series_by_key = {}

    def record_call(kind, *arguments, **options):
        *columns, clusters = arguments
        estimator = partial(ESTIMATORS[kind], **options)
        if len(set(clusters)) == len(clusters) >= 40 and estimator(*columns):
            columns = np.array(columns, dtype=float)
            series_by_key[kind, columns.tobytes()] = Series(kind, columns, estimator)
        return estimator(*arguments)

    patches = [patch(target, partial(record_call, kind)) for target, kind in PATCH_TARGETS.items()]
    for patcher in patches:
        patcher.start()
    try:
        for run_directory in run_directories:
            labels = {row.method for row in summarise(run_directory).rows}
            for baseline in labels.intersection(OTHER_BASELINES) if include_figures else ():
                summarise(run_directory, baseline=baseline)
        build_charts(read_sources(run_directories if include_figures else []))
    finally:
        patch.stopall()
    return [series_by_key[key] for key in sorted(series_by_key)]


def estimate_coverage(series, cluster_count, generator, groups):
    """Draw up to 10,000 samples, and stop once the coverage is three standard errors above 0.92."""
    total = np.zeros(2)
    for batch in range(100):
        total += series.count_covered(cluster_count, 100, generator, groups)
        covered_count, interval_count = total
        if not interval_count and batch:
            return None
        if (
            interval_count and covered_count / interval_count - 3 * math.sqrt(0.92 * 0.08 / interval_count) > 0.92
        ) or covered_count == interval_count >= 60:
            break
    return total[0] / total[1]


def main(sizes):
    all_series = collect_series(sorted(path.parent for path in RESULTS_DIRECTORY.glob("*/run.json")))
    generator = np.random.default_rng(0)
    print("clusters  grouped  kind        series  lowest  median  under 0.90")
    for size in sizes:
        cluster_count, grouped = int(size.rstrip("g")), size.endswith("g")
        for kind in ESTIMATORS:
            coverages = []
            for series in all_series:
                if series.kind == kind:
                    groups = series.make_correlated_groups(generator) if grouped else None
                    coverages.append(estimate_coverage(series, cluster_count, generator, groups))
            rates = np.array([rate for rate in coverages if rate is not None])
            statistics = f"{len(rates):6}  {rates.min():6.3f}  {np.median(rates):6.3f}  {(rates < 0.9).sum():10}"
            print(f"{cluster_count:8}  {grouped!s:7}  {kind:10}  {statistics}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["30", "50", "100", "200", "50g"])
