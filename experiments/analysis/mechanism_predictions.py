"""Score the predictions of studies/mechanism/README.md that concern Granite 4.0 350M at 2K to 30K tokens."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from experiments.analysis.gain_calibration import ArmEvaluation
from paper_figs.arm_table import ARM_DESCRIPTIONS, CAUSES, ArmTable
from paper_figs.figure_data import get_array
from paper_figs.stats import Interval, gain_ratio, paired_difference


class Outcome(NamedTuple):
    """One quantity of a prediction, with the range in which it was predicted to lie."""

    prediction: str
    quantity: str
    estimate: Interval | None
    """None if the records cannot give it, such as a share of a gain that is not clear."""
    low: float = -math.inf
    high: float = math.inf
    needs_interval: bool = False
    """Whether the whole interval must lie in the range."""

    @property
    def holds(self) -> bool | None:
        """Whether the estimate is in the range, or None if there is none."""
        if self.estimate is None:
            return None
        values = self.estimate[1:] if self.needs_interval else self.estimate[:1]
        return all(value is not None and self.low <= value <= self.high for value in values)


def score_predictions(
    long: ArmTable, medium: ArmTable, short: ArmTable, evaluations: Mapping[str, ArmEvaluation]
) -> list[Outcome]:
    """Score the predictions on the tables at 30K, 8K and 2K, and on `evaluations` of the predictor from 2K to 30K."""
    outcomes = [
        *_score_causes(long, short),
        *_score_further_arms(medium),
        *_score_mediator(long),
        *_score_alignment(long),
        *_score_patches(long),
        *_score_predictor(evaluations),
    ]
    return sorted(outcomes, key=lambda outcome: (outcome.prediction[0], int(outcome.prediction[1:])))


def _get_difference(table: ArmTable, arm: str, baseline: str, metric: str = "logprob") -> Interval | None:
    estimate = table.estimate_difference(arm, baseline, metric)
    return estimate and estimate.interval


def _score_causes(long: ArmTable, short: ArmTable) -> Iterator[Outcome]:
    yield Outcome("C1", "Gain of `text`", _get_difference(long, "text", "vanilla"), 0, needs_interval=True)
    for arm in ("header", "wrong"):
        yield Outcome("C2", f"Share of `{arm}`", long.estimate_share(arm, "vanilla"), -0.2, 0.15)
    yield Outcome("P1", "Share of duplication", long.estimate_share(*CAUSES["duplication"]), 0.1, 0.4)
    yield Outcome("P2", "Share of distance", long.estimate_share(*CAUSES["distance"]), 0.4, 0.8)
    (header, duplicate, cached), clusters = long.align_metric("logprob", "header", "duplicate", "cached")
    lead = paired_difference(cached - duplicate, duplicate - header, clusters, rate=False)
    yield Outcome("P2", "Distance minus duplication", lead, 0, needs_interval=True)
    yield Outcome("P3", "Share of re-encoding", long.estimate_share(*CAUSES["re-encoding"]), -0.1, 0.3)
    yield Outcome("P4", "Share of `moved`", long.estimate_share("moved", "vanilla"), 0.5)

    paired_long, paired_short = long.select_shared_items(short), short.select_shared_items(long)
    for cause, low, high in (("distance", 0, math.inf), ("duplication", -math.inf, 0)):
        long_share, short_share = (table.estimate_share(*CAUSES[cause]) for table in (paired_long, paired_short))
        change = Interval(long_share.estimate - short_share.estimate) if long_share and short_share else None
        yield Outcome("P5", f"Share of {cause}, 30K minus 2K", change, low, high)


def _score_further_arms(table: ArmTable) -> Iterator[Outcome]:
    (gains,), _ = table.align_metric("gain", "zero_rotation")
    yield Outcome("C3", "8K: largest change from `zero_rotation`", Interval(float(np.abs(gains).max())), high=0.001)
    for near, far in (("moved", "moved_256"), ("moved_256", "moved_4096")):
        yield Outcome("P6", f"8K: `{near}` minus `{far}`", _get_difference(table, near, far), 0)
    for arm, low, high in (("biased_heads", 0.4, math.inf), ("biased_control", -math.inf, 0.15)):
        (values, biased, vanilla), clusters = table.align_metric("logprob", arm, "biased", "vanilla")
        yield Outcome("P12", f"8K: `{arm}` over `biased`", gain_ratio(values, biased, vanilla, clusters), low, high)


def _score_mediator(table: ArmTable) -> Iterator[Outcome]:
    rise = _get_difference(table, "duplicate", "header", "gold_log_odds")
    yield Outcome("P9", "Log-odds, `duplicate` minus `header`", rise, 0.6, 1.3)
    gains, rises = (table.align_metric(name, *ARM_DESCRIPTIONS)[0].mean(1) for name in ("logprob", "gold_log_odds"))
    yield Outcome("P10", "Correlation over arms", Interval(float(np.corrcoef(gains, rises)[0, 1])), 0.9)
    yield Outcome("P11", "Share of `biased`", table.estimate_share("biased", "vanilla"), 0.75, 1.25)


def _score_alignment(table: ArmTable) -> Iterator[Outcome]:
    cosine_gain = _get_difference(table, "text", "wrong", "cosine")
    yield Outcome("P13", "Cosine, `text` minus `wrong`", cosine_gain, 0, needs_interval=True)
    yield Outcome("P14", "Share of a second copy", table.estimate_share("text_twice", "text"), high=0.2)
    rise = _get_difference(table, "text_twice", "text", "gold_log_odds")
    yield Outcome("P14", "Log-odds of a second copy", rise, high=math.log(2))


def _score_patches(table: ArmTable) -> Iterator[Outcome]:
    (records,), clusters = table.align_records("patched")
    whole, along, wrong = (
        np.array([get_array(record, f"{part}_gain") for record in records]).T for part in ("whole", "along", "wrong")
    )  # Each is [layer, item].
    layers = get_array(records[0], "patch_layers")
    halfway = int(np.argmax(whole.mean(1) >= whole[-1].mean() / 2))
    for index, along_range in ((halfway, (-math.inf, 0.5)), (-1, (0.8, math.inf))):
        for name, gains, bounds in (("the answer", along, along_range), ("a wrong answer", wrong, (-math.inf, 0.2))):
            share = gain_ratio(gains[index], whole[index], np.zeros(len(records)), clusters)
            yield Outcome("P15", f"Layer {layers[index]}: share along {name}", share, *bounds)


def _score_predictor(evaluations: Mapping[str, ArmEvaluation]) -> Iterator[Outcome]:
    for arm, evaluation in evaluations.items():
        yield Outcome("P16", f"Predicted over measured, `{arm}`", evaluation.scores["calibrated"].mean_ratio, 0.8, 1.2)
    scores = evaluations["text"].scores
    yield Outcome("P17", "Spearman correlation with `text`", scores["calibrated"].spearman, 0.85)
    yield Outcome("P18", "A constant's error minus ours", scores["constant"].excess_error, 0)
    yield Outcome("P18", "The vanilla fit's error minus ours", scores["vanilla_logprob"].excess_error, 0)
