"""Test fitting, forecasting and evaluation on synthetic records and on the bundled ones."""

import math
from pathlib import Path

import pytest

from experiments.analysis.slot_forecast import Predictions, fit_predictions
from experiments.analysis.slot_forecast_evaluation import evaluate_predictions
from experiments.report.bundled_results import RESULTS_DIRECTORY
from experiments.report.figure_inputs import read_sources
from experiments.store import read_run
from paper_figs.registry import build_charts
from recontext import InputError
from tests.experiments.synthetic_dilution_records import EXPONENT, GAMMA, generate_dilution_records
from toy_memory import break_even


@pytest.mark.parametrize(
    ("model", "true_parameters"), [("slot", {"share": 0.3}), ("recency", {"bonus": math.log(5)}), ("toy", {})]
)
def test_fit_recovers_generating_model(model, true_parameters):
    predictions = fit_predictions(generate_dilution_records(model, [100, 400]), [3200])
    assert predictions.parameters[model] == pytest.approx(true_parameters | {"gamma": GAMMA})
    assert list(predictions.exponents.values()) == pytest.approx([EXPONENT] * 3)
    errors = evaluate_predictions(predictions, generate_dilution_records(model, [3200])).errors
    assert len(errors) == 12
    for error in errors:
        # The slot's share is a constant, and the toy is a recency bonus of 0.
        is_tied = (model, error.model, error.outcome) == ("slot", "constant", "pool_log_odds")
        is_exact = error.model == model or is_tied or (model, error.model) == ("toy", "recency")
        assert (error.squared.estimate < 1e-12, error.of_forecasts < 1e-6) == (is_exact, is_exact), error


def test_evaluation_uses_only_predicted_lengths_and_model():
    predictions = fit_predictions(generate_dilution_records("slot", [100, 400]), [3200])
    evaluation = evaluate_predictions(
        predictions, generate_dilution_records("slot", [3200], seed=1) + generate_dilution_records("toy", [100])
    )
    assert (
        evaluation.lengths == [3200] and evaluation.errors[0].n == 96 and evaluation.errors[0].squared.estimate < 1e-12
    )
    other_model_records = generate_dilution_records("slot", [3200])
    for record in other_model_records:
        record.model = "another"
    assert evaluate_predictions(predictions, other_model_records) is None


def test_break_even_matches_slot_model():
    records = generate_dilution_records("slot", [100, 400, 3200], questions=1)
    expected = break_even(math.exp(records[-3].metrics["log_pool_before"]), 0.3)
    assert fit_predictions(records[:6], [3200]).compute_break_even("slot", 3200) == pytest.approx(expected)
    predictions = fit_predictions(generate_dilution_records("slot", [100, 400]), [3200])
    (measured,) = (
        mean
        for mean in evaluate_predictions(predictions, generate_dilution_records("slot", [3200])).means
        if mean[:2] == ("measured", "break_even")
    )
    assert measured.value.estimate == pytest.approx(predictions.compute_break_even("slot", 3200))


@pytest.mark.parametrize(
    ("records", "lengths", "message"),
    [
        (generate_dilution_records("slot", [100]), [3200], "two lengths"),
        (generate_dilution_records("slot", [100, 400]), [400], "other than those of the run"),
        (
            [record for record in generate_dilution_records("slot", [100, 400]) if record.arm == "hit"],
            [3200],
            "pools without",
        ),
        ([], [3200], "0 models"),
    ],
)
def test_fit_rejects_invalid_input(records, lengths, message):
    with pytest.raises(InputError, match=message):
        fit_predictions(records, lengths)


def test_predict_commands_run_end_to_end(cli, tiny_model_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for run, lengths in (("short", [100, 160]), ("long", [300])):
        Path("plan.toml").write_text(
            'probes = [{ name = "dilution", distractors = [0, 1], heads = "0-1,1-3" }]\n'
            f'tasks = [{{ data = "builtin:needle", limit = 2, length = {lengths} }}]'
        )
        cli("eval", "plan.toml", "--model", tiny_model_directory, "--out", run)
    assert "break_even" in cli("predict", "short", "--lengths", "300", "--out", "p.json")
    assert "Held-out error" in cli("score-predictions", "p.json", "long")
    assert {"dilution-long", "predictions-long"} == {
        chart.name for chart in build_charts(read_sources([Path("p.json"), Path("long")]))[0]
    }
    Path("damaged.json").write_text(Path("p.json").read_text().replace('"share"', '"other"'))
    for command, message in (
        (("predict", "short", "--lengths", "500", "--out", "p.json"), "never replaced"),
        (("predict", "short", "--lengths", "16K", "--out", "q.json"), "whole numbers"),
        (("predict", "short", "--lengths", "500", "--pools", "hit+7", "--out", "q.json"), "no pool 'hit.7'"),
        (("score-predictions", "p.json", "short"), "no predicted pool"),
        (("score-predictions", "damaged.json", "long"), "is damaged"),
        (("score-predictions", "plan.toml", "long"), "not a predictions file"),
    ):
        with pytest.raises(SystemExit, match=message):
            cli(*command)


@pytest.mark.parametrize("name", ["predictions.json", "predictions-selected.json"])
def test_bundled_predictions_match_refit_on_short_run(name):
    bundled = Predictions.load(RESULTS_DIRECTORY / name)
    refitted = fit_predictions(
        read_run(RESULTS_DIRECTORY / "dilution-short").records(), bundled.lengths, list(bundled.exponents)
    )
    for model, parameters in bundled.parameters.items():
        assert refitted.parameters[model] == pytest.approx(parameters, abs=1e-5)
    assert [forecast.gain for forecast in refitted.forecasts] == pytest.approx(
        [forecast.gain for forecast in bundled.forecasts], abs=1e-5
    )
