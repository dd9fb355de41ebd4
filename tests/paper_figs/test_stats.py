import numpy as np
import pytest
from scipy import stats

from experiments.report.bundled_results import RESULTS_DIRECTORY
from paper_figs.confidence_level import MIN_CLUSTERS
from paper_figs.stats import average_rank, gain_ratio, mean_interval, paired_difference
from tests.paper_figs.interval_coverage import collect_series

TRIALS = 300


def measure_coverage(draw_interval, true_value):
    generator = np.random.default_rng(0)
    intervals = [draw_interval(generator) for _ in range(TRIALS)]
    return np.mean([interval.low <= true_value <= interval.high for interval in intervals])


def sample_clustered_normal(generator, clusters, size=4):
    labels = np.repeat(np.arange(clusters), size)
    return generator.normal(size=clusters)[labels] + 0.3 * generator.normal(size=len(labels)), labels


@pytest.mark.parametrize("clusters", [30, 60])
def test_mean_interval_covers_clustered_mean(clusters):
    assert (
        0.91
        <= measure_coverage(lambda generator: mean_interval(*sample_clustered_normal(generator, clusters)), 0)
        <= 0.995
    )


def test_mean_interval_undercovers_without_cluster_labels():
    assert measure_coverage(lambda generator: mean_interval(sample_clustered_normal(generator, 40)[0]), 0) < 0.8


@pytest.mark.parametrize("p", [0.02, 0.11, 0.5, 0.9])
def test_mean_interval_covers_rare_rates(p):
    assert measure_coverage(lambda generator: mean_interval(generator.random(30) < p), p) >= 0.93


@pytest.mark.parametrize(("wins", "losses"), [(0.05, 0.0), (0.1, 0.1), (0.3, 0.1)])
def test_paired_difference_covers_rates(wins, losses):
    def draw_interval(generator):
        u = generator.random(30)
        return paired_difference(u < wins, u > 1 - losses)

    assert measure_coverage(draw_interval, wins - losses) >= 0.93


def test_gain_ratio_covers_true_ratio():
    def draw_interval(generator):
        base, labels = sample_clustered_normal(generator, 40)
        gold = base + 3 + sample_clustered_normal(generator, 40)[0]
        return gain_ratio(base + 1.2 + sample_clustered_normal(generator, 40)[0], gold, base, labels)

    assert 0.91 <= measure_coverage(draw_interval, 0.4) <= 0.999


def test_intervals_cover_heavy_tailed_bundled_series():
    def compute_kurtosis(series):
        values = series.columns[0] - (0 if series.kind == "mean" else series.columns[-1])
        return stats.kurtosis(values) if np.ptp(values) else 0

    all_series, generator = (
        collect_series([RESULTS_DIRECTORY / "main-135M"], include_figures=False),
        np.random.default_rng(0),
    )
    for kind in ("mean", "difference", "share"):
        heaviest_tailed = sorted((series for series in all_series if series.kind == kind), key=compute_kurtosis)[-8:]
        for clusters in (MIN_CLUSTERS, 100):
            covered_count, interval_count = sum(
                series.count_covered(clusters, 150, generator) for series in heaviest_tailed
            )
            assert interval_count > 600 and covered_count / interval_count >= 0.9
        assert heaviest_tailed[0].count_covered(MIN_CLUSTERS - 1, 20, generator)[1] == 0


def test_mean_interval_approaches_student_interval_on_normal_data():
    x = np.random.default_rng(1).normal(size=400)
    student = stats.ttest_1samp(x, 0).confidence_interval()
    assert 1 < np.ptp(mean_interval(x)[1:]) / np.ptp(student) < 1.04


def test_mean_interval_ignores_order_and_cluster_names():
    generator = np.random.default_rng(2)
    x, labels = sample_clustered_normal(generator, 40)
    order = generator.permutation(len(x))
    assert mean_interval(x, labels) == mean_interval(x[order], [f"q{-label}" for label in labels[order]])
    assert mean_interval(x, labels).low < mean_interval(x).low


def test_mean_interval_weights_items_equally():
    assert mean_interval([2, 2, 2, 6], "aaab").estimate == 3


def test_mean_interval_uses_wilson_over_clusters_for_constant_outcomes():
    wilson = stats.binomtest(0, 30).proportion_ci(method="wilson")
    assert mean_interval([0] * 90, list(range(30)) * 3) == pytest.approx((0, 0, wilson.high))
    assert mean_interval([1] * 30) == pytest.approx((1, 1 - wilson.high, 1))


def test_paired_difference_includes_zero_with_few_wins():
    difference = paired_difference([0, 1] * 15, [0, 1] * 15)
    assert difference.estimate == 0 and difference.low == -difference.high < -0.08
    assert paired_difference([1] * 4 + [0] * 26, [0] * 30).low < 0  # A sign test gives p = 0.125.
    assert paired_difference([0.5] * 30, [0.5] * 30, rate=True).low < -0.08


def test_paired_difference_cancels_shared_item_variance():
    base, noise = np.random.default_rng(3).normal(size=(2, 40))
    assert paired_difference(10 * base + 0.1 + noise / 1000, 10 * base) == pytest.approx((0.1, 0.1, 0.1), abs=1e-3)


def test_intervals_are_absent_for_constant_values():
    base = np.random.default_rng(3).normal(size=40)
    assert paired_difference(base + 0.1, base)[1:] == mean_interval([0] * 40, rate=False)[1:] == (None, None)


@pytest.mark.parametrize("clusters", [range(2), range(12), range(29), [*range(29)] * 9, [0] * 100 + [*range(40)]])
def test_intervals_are_absent_with_few_effective_clusters(clusters):
    x = np.random.default_rng(4).normal(size=len(clusters))
    zero = np.zeros_like(x)
    intervals = mean_interval(x, clusters), mean_interval(x > 0, clusters), paired_difference(x, zero, clusters)
    assert {interval[1:] for interval in (*intervals, gain_ratio(x, 50 + x, zero, clusters))} == {(None, None)}


def test_gain_ratio_is_none_for_insignificant_denominator():
    assert gain_ratio([1, 1, 1, 1], [3, -2, 2, -1], [0, 0, 0, 0]) is None
    assert gain_ratio([1, 1], [1e-4, 1e-4], [0, 0], least=0.05) is None
    assert gain_ratio([1, 1], [2, 2], [0, 0], "aa") is None
    assert gain_ratio([1, 1], [2, 2], [0, 0]).estimate == 0.5


@pytest.mark.parametrize(("values", "baseline"), [([], []), ([1, np.nan], [1, 1]), ([1, 2], [1])])
def test_paired_difference_rejects_invalid_values(values, baseline):
    with pytest.raises(ValueError, match="finite numbers"):
        paired_difference(values, baseline)


def test_average_rank_averages_ties_and_skips_incomplete_methods():
    columns = [{"a": 0.1 + 0.2, "b": 0.3, "c": 0.1, "d": 1}, {"a": 0.9, "b": 0.1, "c": 0.5}]
    assert average_rank(columns) == {"a": 1.25, "b": 2.25, "c": 2.5}
