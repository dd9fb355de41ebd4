"""Check the tables and numbers of docs/mechanism.md against the bundled records."""

import math
from pathlib import Path

import numpy as np
from scipy.special import expit

from experiments.analysis.gain_calibration import evaluate_runs
from experiments.analysis.mechanism_predictions import Outcome
from experiments.report.mechanism_study import BUNDLED_RUNS, render_study_tables
from paper_figs.arm_table import list_arm_tables
from paper_figs.stats import Interval, gain_ratio, mean_interval
from recontext.method.head_set import BUNDLED_HEAD_SET_DIRECTORY, HeadSet
from tests.helpers.bundled_results import format_estimate, load_results

PAGE = (Path(__file__).parents[2] / "docs" / "mechanism.md").read_text(encoding="utf-8")
LONG_RUN, MEDIUM_RUN, SHORT_RUN = (path.name for path in BUNDLED_RUNS)


def stack_arrays(records, name):
    return np.array([record.arrays[name] for record in records], dtype=float)


def generate_head_claims(table):
    (vanilla, duplicate, cached, text), clusters = table.align_records("vanilla", "duplicate", "cached", "text")
    is_selected = np.zeros((28, 16), bool)
    is_selected[tuple(np.array(HeadSet.load(BUNDLED_HEAD_SET_DIRECTORY / "granite-4.0-350m.json").heads).T)] = True

    predictions = {record.item: record for record in load_results(LONG_RUN).records_by_label["gain_prediction"]}
    bonuses = stack_arrays([predictions[record.item] for record in cached], "head_bonus")
    direct_rises = np.logaddexp(0, bonuses) - math.log(2)
    rises = stack_arrays(cached, "head_log_odds") - stack_arrays(duplicate, "head_log_odds")
    for title, heads in (("H", is_selected), ("The other 432", ~is_selected)):
        cells = (
            format_estimate(mean_interval(values[:, heads].mean(1), clusters), 1) for values in (direct_rises, rises)
        )
        yield f"| {title} | {' | '.join(cells)} |"

    added = expit(stack_arrays(text, "head_log_odds")) - expit(stack_arrays(vanilla, "head_log_odds"))
    share = gain_ratio(added[:, is_selected].sum(1), added.sum((1, 2)), np.zeros(len(added)), clusters)
    yield f"H has {format_estimate(share, 0)} of the attention"
    yield f"and {is_selected.flat[np.argsort(-added.mean(0), axis=None)[:16]].sum()} of the 16 heads that add most"


def generate_layer_claims(table):
    (vanilla, text, twice), clusters = table.align_records("vanilla", "text", "text_twice")
    cosines = np.array([[record.metrics["cosine"] for record in records] for records in (vanilla, text, twice)])
    first_rises, second_rises = np.diff(cosines, axis=0) > 0
    yield f"raises the last layer's cosine for {format_estimate(mean_interval(first_rises, clusters), 0)} of questions"
    yield f"both copies do for {format_estimate(mean_interval(first_rises & second_rises, clusters), 0)}"

    (patched,), clusters = table.align_records("patched")
    for layer in (21, 23, 27):
        index = list(patched[0].arrays["patch_layers"]).index(layer)
        cells = [
            format_estimate(mean_interval(stack_arrays(patched, f"{part}_{name}")[:, index], clusters), decimals)
            for name, decimals in (("gain", 2), ("is_top", 0))
            for part in ("whole", "along", "orthogonal")
        ]
        yield f"| {layer} | {' | '.join(cells)} |"


def generate_arm_claims(table):
    for metric in ("substring_match", "logprob"):
        yield format_estimate(table.estimate_difference("isolated", "text", metric).interval)
    for metric in ("logprob", "gold_log_odds"):
        yield format_estimate(table.estimate_difference("biased", "text", metric).interval)
    (right,), clusters = table.align_metric("substring_match", "vanilla")
    yield f"`vanilla` has {format_estimate(mean_interval(right, clusters), 0)} of its answers right"
    yield f"n = {len(clusters)}"


def generate_claims_at_8k():
    (table,) = list_arm_tables(load_results(MEDIUM_RUN))
    for metric in ("substring_match", "logprob"):
        yield format_estimate(table.estimate_difference("isolated", "text", metric).interval)
    for arm in ("isolated_keys", "isolated_values"):
        yield format_estimate(table.estimate_difference(arm, "cached").interval)
    yield f"At 8K (n = {table.estimate_difference('moved', 'vanilla').n})"


def generate_predictor_claims():
    evaluation = evaluate_runs(load_results(SHORT_RUN).records, load_results(LONG_RUN).records)["text"]
    yield f"fitted on {evaluation.fitted_count} questions"
    yield f"vanilla's log-probability alone has {format_estimate(evaluation.scores['vanilla_logprob'].spearman)}"


def generate_claims():
    (table,) = list_arm_tables(load_results(LONG_RUN))
    for generate in (generate_head_claims, generate_layer_claims, generate_arm_claims):
        yield from generate(table)
    yield from generate_claims_at_8k()
    yield from generate_predictor_claims()


def test_tables_are_those_of_the_bundled_runs():
    assert [table for table in render_study_tables(*BUNDLED_RUNS) if table not in PAGE] == []


def test_numbers_match_bundled_records():
    page = " ".join(PAGE.split())
    assert [claim for claim in generate_claims() if claim not in page] == []


def test_prediction_holds_by_its_estimate_or_its_whole_interval():
    estimate = Interval(0.3, -0.1, 0.7)
    assert Outcome("P", "", estimate, low=0).holds is True
    assert Outcome("P", "", estimate, low=0, needs_interval=True).holds is False
    assert Outcome("P", "", Interval(0.3), low=0, needs_interval=True).holds is False
    assert Outcome("P", "", estimate, high=0.2).holds is False
    assert Outcome("P", "", None).holds is None
