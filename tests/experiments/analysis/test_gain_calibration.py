"""The calibration of predicted gains, on synthetic questions with a known relation."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import spearmanr

from experiments.analysis import gain_calibration
from experiments.analysis.gain_calibration import (
    GainSample,
    collect_samples,
    estimate_spearman,
    evaluate_coefficients,
    evaluate_runs,
    fit_coefficients,
    predict_gains,
)
from experiments.record import Record
from probes.gain_prediction import GainPrediction


@pytest.fixture(autouse=True)
def _reduce_resample_count(monkeypatch):
    monkeypatch.setattr(gain_calibration, "_RESAMPLE_COUNT", 100)


def generate_sample(seed, scale=1.0, prediction_weight=0.7):
    rng = np.random.default_rng(seed)
    losses = scale * (0.5 + rng.exponential(size=200))
    predictions = losses * rng.uniform(-0.5, 1, size=200)
    return GainSample(predictions, -losses, prediction_weight * predictions + 0.2 * losses + rng.normal(0, 0.1, 200))


def test_calibration_transfers_to_larger_gains_and_beats_baselines():
    coefficients = fit_coefficients(generate_sample(0))
    assert coefficients["calibrated"] == pytest.approx([0.7, 0.2], abs=0.02)
    scores = evaluate_coefficients(coefficients, generate_sample(1, scale=3.0))
    assert scores["calibrated"].mean_ratio.estimate == pytest.approx(1, abs=0.02)
    assert scores["calibrated"].spearman.low > 0.9 > scores["vanilla_logprob"].spearman.high
    assert scores["constant"].spearman is None
    assert scores["constant"].mean_ratio.low < 1 / 3 < scores["constant"].mean_ratio.high < 1
    assert scores["constant"].excess_error.sign == scores["vanilla_logprob"].excess_error.sign == 1


def test_uninformative_prediction_has_same_error_as_vanilla_logprob():
    coefficients = fit_coefficients(generate_sample(0, prediction_weight=0))
    scores = evaluate_coefficients(coefficients, generate_sample(1, prediction_weight=0))
    noise_error = 0.1 * np.sqrt(2 / np.pi)
    for predictor in ("calibrated", "vanilla_logprob"):
        assert scores[predictor].absolute_error.estimate == pytest.approx(noise_error, rel=0.1)
    assert scores["constant"].excess_error.sign == 1


def test_predicted_logprob_is_at_most_zero():
    coefficients = {"calibrated": [2.0, 0.0], "constant": [1.5], "vanilla_logprob": [1.5, 0.0]}
    gains = predict_gains(coefficients, GainSample([0.9, 0.9], [-1.0, -3.0], [0.0, 0.0]))
    assert [values.tolist() for values in gains.values()] == [[1.0, 1.8], [1.5, 1.5], [1.0, 1.5]]


def test_spearman_interval_resamples_clusters_in_any_order():
    sample = generate_sample(0)
    first, second = sample.vanilla_logprobs[:40], sample.gains[:40]
    interval = estimate_spearman(first, second)
    assert interval.low < interval.estimate == spearmanr(first, second).statistic < interval.high
    assert estimate_spearman(first[::-1], second[::-1]) == pytest.approx(interval)
    repeated = np.tile(first, 9), np.tile(second, 9)
    assert estimate_spearman(*repeated, list(range(40)) * 9) == pytest.approx(interval)
    assert estimate_spearman(first, second, [0, 1] * 20).low is None


def test_invalid_samples_are_rejected():
    sample = generate_sample(0)
    with pytest.raises(ValueError, match="predictions must hold 200 finite numbers"):
        replace(sample, predictions=sample.predictions * np.nan)
    with pytest.raises(ValueError, match="do not determine the coefficients of 'calibrated'"):
        fit_coefficients(replace(sample, predictions=sample.vanilla_logprobs))


def build_records(sample, questions_per_document=1):
    records = []
    for index, (prediction, logprob, gain) in enumerate(
        zip(sample.predictions, sample.vanilla_logprobs, sample.gains, strict=True)
    ):
        question = Record("model", "task", f"q{index}", "", "probe", document=f"d{index // questions_per_document}")
        metrics = dict.fromkeys(GainPrediction.metrics, prediction) | {"vanilla_logprob": logprob}
        records.append(replace(question, method="gain_prediction", name="gain_prediction", metrics=metrics))
        for arm, factor in (("text", 1), ("duplicate", 0.5), ("header", 0)):
            arm_metrics = {"gain": factor * gain}
            records.append(replace(question, method=f"mechanism {arm}", name="mechanism", arm=arm, metrics=arm_metrics))
    return records


def test_runs_are_paired_by_question_without_missing_and_failed_records():
    fitted, evaluated = build_records(generate_sample(0)), build_records(generate_sample(1, scale=3.0))
    evaluated[5] = replace(evaluated[5], metrics={}, error="The arm failed.")
    evaluations = evaluate_runs(fitted[::-1], evaluated[1:])
    assert {arm: evaluation.evaluated_count for arm, evaluation in evaluations.items()} == {
        "duplicate": 199,
        "text": 198,
    }
    assert evaluations["duplicate"].coefficients["calibrated"] == pytest.approx([0.35, 0.1], abs=0.01)
    assert evaluations["text"].scores["calibrated"].spearman.low > 0.9
    with pytest.raises(ValueError, match="two results of 'gain_prediction'"):
        evaluate_runs(fitted + evaluated, evaluated)


@pytest.mark.parametrize(("questions_per_document", "cluster_count"), [(5, 40), (50, 200)])
def test_clusters_are_documents_if_there_are_enough(questions_per_document, cluster_count):
    samples = collect_samples(build_records(generate_sample(0), questions_per_document))
    assert len(set(samples["text"].clusters)) == cluster_count
