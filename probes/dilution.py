"""The probe `dilution`: what the slot model predicts, the attention on gold and on a pool, and the answer's gain."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from probes.common.answer_attention import AnswerAttention, SentenceAttention, is_distractor
from probes.common.answer_position import AnswerPosition, AnswerProbe
from probes.common.window_check import check_pool
from probes.measure import Series, derive_item_seed
from probes.measurement import Measurement, create_skipped, round_for_storage, skip_without_gold
from recontext.document import Document
from recontext.errors import InputError
from recontext.text.item import Item
from recontext.text.spans import Span

BIN_FLOORS = (0.0, 0.003, 0.01, 0.03, 0.1, 0.3)
"""The lower edges of the bins of sentences, by share of attention."""
_CONTROLS = ("random", "bias gold", "bias random", "masked")
_MAX_BIAS = 20


class Condition(NamedTuple):
    """An arm and, for `hit` and `miss`, the number of distractors in its pool."""

    arm: str
    distractor_count: int | None = None


_BASELINE = Condition("none")


@dataclass(frozen=True)
class _ItemExperiment:
    """Builds and measures the conditions of one item, relative to its baseline without replay."""

    attention: AnswerAttention
    baseline: SentenceAttention
    distractor_shares: dict[Span, float]
    """Each distractor's share of attention in the baseline, highest first."""
    seed: int

    @classmethod
    def from_item(cls, attention: AnswerAttention, item: Item, seed: int) -> "_ItemExperiment":
        """Measure the baseline and rank the distractors, or raise InputError if gold receives no attention."""
        baseline = attention.measure_baseline()
        if not baseline.gold_share:
            raise InputError(
                f"heads {list(attention.heads)} give gold no attention, as happens outside a sliding window. "
                "Set heads to others."
            )
        sentences = attention.sentences
        distractor_shares = {}
        for index in np.argsort(-baseline.other_shares, kind="stable"):
            if baseline.other_shares[index] > 0 and is_distractor(sentences[index], item):
                distractor_shares[sentences[index]] = float(baseline.other_shares[index])
        return cls(attention, baseline, distractor_shares, seed)

    def sample_distractor(self) -> Span:
        """Return the seeded distractor that the arms `random` and `bias random` share."""
        return random.Random(self.seed).choice(sorted(self.distractor_shares))

    def has_enough_distractors(self, condition: Condition) -> bool:
        """Return whether the document has as many distractors as `condition` needs."""
        required_count = 1 if condition.arm in ("random", "bias random") else condition.distractor_count or 0
        return len(self.distractor_shares) >= required_count

    def build_pool(self, condition: Condition) -> list[Span]:
        """Build the pool of `condition`. The slot model ignores order, so the order is random and seeded."""
        if condition.arm == "random":
            return [self.sample_distractor()]
        rng = random.Random(self.seed)
        pool = list(self.distractor_shares)[: condition.distractor_count]
        rng.shuffle(pool)
        if condition.arm == "hit":
            gold_index = rng.randint(0, len(pool))
            pool[gold_index:gold_index] = self.attention.gold
        return pool

    def build_score_edit(self, arm: str, bias: float) -> tuple[list[int], float]:
        """Return the document's positions whose attention scores `arm` biases or masks, and the value that it adds."""
        attention = self.attention
        if arm == "bias random":
            return attention.get_positions([self.sample_distractor()]), bias
        gold_positions = attention.get_positions(attention.gold)
        if arm == "bias gold":
            return gold_positions, bias
        other_positions = set(attention.target.document.prompt.document_tokens) - set(gold_positions)
        return sorted(other_positions), -math.inf

    def compare_with_baseline(self, result: SentenceAttention, pool: Sequence[Span] = ()) -> dict[str, float | None]:
        """Compute the metrics of `result`, which was measured with `pool`."""
        is_gold_copy = np.array([span in self.attention.gold for span in pool], dtype=bool)
        gold_share = result.gold_share + result.copy_shares[is_gold_copy].sum()
        metrics = _compute_absolute_metrics(result, gold_share)
        metrics["gain"] = result.logprob - self.baseline.logprob
        metrics["attention_gain"] = math.log(gold_share / self.baseline.gold_share)
        if pool:
            original_gold_share = self.baseline.gold_share * is_gold_copy.any()
            original_distractor_share = sum(self.distractor_shares.get(span, 0) for span in pool)
            pool_share = result.copy_shares.sum()
            metrics["log_pool_before"] = math.log(original_gold_share + original_distractor_share)
            metrics["pool_share"] = float(pool_share)
            metrics["pool_log_odds"] = math.log(pool_share / (result.gold_share + result.other_shares.sum()))
        return metrics


def _compute_absolute_metrics(result: SentenceAttention, gold_share: float) -> dict[str, float | None]:
    return {
        "logprob": result.logprob,
        "first_token_right": float(result.is_correct),
        "gold_share": gold_share,
        "log_gold_share": math.log(gold_share),
    }


def _build_baseline_measurement(label: str, baseline: SentenceAttention) -> Measurement:
    """Bin the sentences by attention. If it is calibrated, `bin_attention` and `bin_gold` have equal means."""
    shares = np.append(baseline.gold_share, baseline.other_shares)
    bin_indices = np.searchsorted(BIN_FLOORS, shares, "right") - 1
    arrays = {
        "bin_floors": BIN_FLOORS,
        "bin_attention": round_for_storage(np.bincount(bin_indices, shares, len(BIN_FLOORS))),
        "bin_gold": np.bincount(bin_indices[:1], minlength=len(BIN_FLOORS)),
    }
    calibration = {"gold_on_top": float(baseline.gold_on_top), "top_share": float(shares.max())}
    return Measurement(label, _compute_absolute_metrics(baseline, baseline.gold_share) | calibration, arrays)


@dataclass(frozen=True, kw_only=True)
class Dilution(AnswerProbe):
    """Measures pools of distractors with gold (`hit`) and without (`miss`), and controls that edit attention."""

    name: str = "dilution"
    recipe_options = ("heads", "span_tokens")
    metrics = (
        *("logprob", "first_token_right", "gold_share", "log_gold_share", "gold_on_top", "top_share"),
        *("gain", "attention_gain", "log_pool_before", "pool_share", "pool_log_odds"),
    )
    axes = dict.fromkeys(("bin_floors", "bin_attention", "bin_gold"), ("bin",))

    distractors: Sequence[int] = (0, 1, 4, 16)
    """The numbers of distractors in a pool."""
    controls: Sequence[str] = _CONTROLS
    bias: float = 2.0
    """The value that `bias gold` and `bias random` add to the attention scores on a sentence."""

    def check_options(self) -> None:
        """Raise InputError if `distractors`, `controls` or `bias` is invalid."""
        if min(self.distractors, default=0) < 0 or len(set(self.distractors)) < len(self.distractors):
            raise InputError(f"distractors must be distinct counts of 0 or more, got {list(self.distractors)}.")
        if not set(self.controls) <= set(_CONTROLS) or len(set(self.controls)) < len(self.controls):
            raise InputError(f"controls must be distinct, and among {', '.join(_CONTROLS)}, got {list(self.controls)}.")
        if abs(self.bias) > _MAX_BIAS:
            raise InputError(f"bias must be from -{_MAX_BIAS} to {_MAX_BIAS}, got {self.bias}.")

    def list_conditions(self) -> list[Condition]:
        """List the conditions, in the order of the labels."""
        hits = [Condition("hit", count) for count in self.distractors]
        misses = [Condition("miss", count) for count in self.distractors if count]
        return [_BASELINE, *hits, *misses, *map(Condition, self.controls)]

    def get_condition_label(self, condition: Condition) -> str:
        """Return the label of the records of `condition`."""
        label = f"{self.label} {condition.arm}"
        return label if condition.distractor_count is None else f"{label} distractors={condition.distractor_count}"

    @property
    def options(self) -> dict[str, object]:
        """Return the options, without `bias` if no control uses it."""
        uses_bias = any(arm.startswith("bias") for arm in self.controls)
        return {name: value for name, value in super().options.items() if name != "bias" or uses_bias}

    @property
    def series(self) -> Sequence[Series]:
        """Return one series per condition, with only its own options, so that a run can be extended with more."""
        recipe_values = {name: self.options[name] for name in self.recipe_options}
        series = []
        for condition in self.list_conditions():
            options = dict(recipe_values)
            if condition.arm.startswith("bias"):
                options["bias"] = self.bias
            if condition.distractor_count is not None:
                options["distractors"] = condition.distractor_count
            label = self.get_condition_label(condition)
            series.append(Series(label, self.role, self.name, options, condition.arm, type(self)))
        return series

    def check_item(self, document: Document, item: Item) -> None:
        """Raise InputError unless a pool of the gold sentences fits the window."""
        if item.evidence and self.distractors:
            check_pool(document, item, item.evidence)

    def __call__(self, document: Document, item: Item) -> Iterator[Measurement]:
        """Yield one measurement per condition. Those that edit scores are one batch, and those with a pool another."""
        if not item.evidence:
            yield from map(skip_without_gold, self.labels)
            return
        heads = document.backbone.heads_for(self.recipe)
        target = AnswerPosition.from_item(document, item)
        attention = AnswerAttention(target, heads, item.evidence, self.recipe.span_tokens)
        experiment = _ItemExperiment.from_item(attention, item, derive_item_seed(item, self.seed))

        pools_by_label, edits_by_label = {}, {}
        for condition in self.list_conditions():
            label = self.get_condition_label(condition)
            if condition == _BASELINE:
                yield _build_baseline_measurement(label, experiment.baseline)
            elif not experiment.has_enough_distractors(condition):
                yield create_skipped(label, "too few distractors")
            elif condition.arm in ("hit", "miss", "random"):
                pool = experiment.build_pool(condition)
                if len(document.ids) + len(target.build_suffix(pool)) > document.model.cfg.n_ctx:
                    yield create_skipped(label, "pool exceeds the window")
                else:
                    pools_by_label[label] = pool
            else:
                edits_by_label[label] = experiment.build_score_edit(condition.arm, self.bias)

        results = attention.measure_with_biases(list(edits_by_label.values())) if edits_by_label else []
        for label, result in zip(edits_by_label, results, strict=True):
            yield Measurement(label, experiment.compare_with_baseline(result))

        results = attention.measure_pools(list(pools_by_label.values())) if pools_by_label else []
        for (label, pool), result in zip(pools_by_label.items(), results, strict=True):
            yield Measurement(label, experiment.compare_with_baseline(result, pool))
