"""The class `Mechanism`, which runs the arms for a batch of items and builds their measurements."""

import random
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import torch

from probes.causal import sample_matched_heads
from probes.common.answer_position import AnswerPosition, LeadingTokensProbe
from probes.common.control_arms import ArmedProbe
from probes.common.logit_lens import compute_cosines
from probes.common.rise_metrics import tokenize_wrong_answers
from probes.measure import derive_item_seed
from probes.measurement import Measurement, create_skipped, round_for_storage, skip_without_gold
from probes.mechanism.arms import ARMS, BIAS_ARMS, GoldEvidence, InapplicableArmError, Intervention, check_model_support
from probes.mechanism.direction_patching import PATCH_PARTS, list_patch_layers, patch_answer_direction
from probes.mechanism.readings import Reading, Trial, run_trials
from recontext.document import Document
from recontext.engine import Head
from recontext.text.item import Item

_REFERENCE_ARMS = ("vanilla", "text")
"""Gains, the matched bias and the patches derive from these, so they are read whichever arms are stored."""
_MIN_BIAS_SLOPE = 0.5
"""The least rise in log-odds per unit of bias that the secant step assumes, which bounds the step."""


@dataclass
class _ItemState:
    """The inputs of one item, and the results of its arms as they arrive."""

    gold: GoldEvidence
    target: AnswerPosition
    tags: dict[str, int]
    wrong_answers: list[list[int]]
    readings: dict[str, Reading] = field(default_factory=dict)
    skip_reasons: dict[str, str] = field(default_factory=dict)
    bias: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Mechanism(LeadingTokensProbe, ArmedProbe):
    """Separates the gain of replaying gold into duplication, distance and re-encoding."""

    name: str = "mechanism"
    known_arms = ARMS
    recipe_options = ("heads",)
    batched = True
    scores_output = True
    metrics = (
        *("logprob", "gain", "first_logprob", "greedy_match", "cosine", "cosine_gain"),
        *("gold_attention", "gold_log_odds", "gold_log_odds_gain", "bias"),
    )
    axes: ClassVar = {
        "head_log_odds": ("attention_layer", "head"),
        "cosine": ("layer",),
        "null_cosine": ("layer",),
        "patch_layers": ("patched_layer",),
        **{f"{part}_{name}": ("patched_layer",) for part in PATCH_PARTS for name in ("gain", "is_top")},
    }

    arms: Sequence[str] = ARMS

    def check_options(self) -> None:
        """Raise InputError if an arm is unknown, or `answer_tokens` is below 1."""
        ArmedProbe.check_options(self)
        LeadingTokensProbe.check_options(self)

    def check_item(self, document: Document, item: Item) -> None:
        """Raise InputError unless the longest pool and the answer fit the window."""
        target, _ = self.build_target(document, item)
        pool = list(item.evidence) * (2 if "text_twice" in self.arms else 1)
        answer_tokens = max(item.max_new_tokens, len(target.answer_ids))
        document.check_context_length(len(target.build_suffix(pool)), answer_tokens=answer_tokens)

    def exclude_labels(self, labels: Collection[str]) -> Self:
        """Return the probe without the arms of `labels`."""
        return replace(self, arms=[arm for arm in self.arms if self.get_arm_label(arm) not in labels] or self.arms)

    def __call__(self, document: Document, item: Item) -> list[Measurement]:
        """Return one measurement per arm."""
        return self.measure_all(document, [item])[0]

    def measure_all(self, document: Document, items: Sequence[Item]) -> list[list[Measurement]]:
        """Return measurements [item, arm]. An item with no gold evidence is skipped."""
        for item in items:
            self.check_item(document, item)
        heads = list(document.backbone.heads_for(self.recipe))
        results = []
        for batch in self._split_items(document, [item for item in items if item.evidence]):
            states = [self._create_state(document, item) for item in batch]
            with document.share_kv_cache():
                self._read_fixed_arms(document, states)
                self._read_bias_arms(document, states, heads)
                results += [[self._measure_arm(arm, state, heads) for arm in self.arms] for state in states]
        measured = iter(results)
        return [next(measured) if item.evidence else list(map(skip_without_gold, self.labels)) for item in items]

    def _split_items(self, document: Document, items: Sequence[Item]) -> Iterator[list[Item]]:
        """Yield batches whose tokens the engine can retain between the scoring pass and the replies."""
        batch: list[Item] = []
        token_count = 0
        for item in items:
            item_tokens = len(self.arms) * len(document.prompt.tokenize_suffix(item.question, item.evidence).ids)
            if batch and token_count + item_tokens > document.batch_token_limit:
                yield batch
                batch, token_count = [], 0
            batch.append(item)
            token_count += item_tokens
        if batch:
            yield batch

    def _create_state(self, document: Document, item: Item) -> _ItemState:
        gold = GoldEvidence(document, item, derive_item_seed(item, self.seed))
        target, tags = self.build_target(document, item)
        return _ItemState(gold, target, tags, tokenize_wrong_answers(target, item, gold.seed))

    def _read_fixed_arms(self, document: Document, states: Sequence[_ItemState]) -> None:
        """Read the arms whose intervention depends on no other arm's result."""
        arms = [arm for arm in dict.fromkeys([*_REFERENCE_ARMS, *self.arms]) if arm not in (*BIAS_ARMS, "patched")]
        requests = []
        for state in states:
            for arm in arms:
                if arm == "alone":
                    _read_passages_alone(state)
                    continue
                try:
                    check_model_support(document.model, arm)
                    requests.append((state, arm, state.gold.build_intervention(arm)))
                except InapplicableArmError as error:
                    state.skip_reasons[arm] = str(error)
        self._read_interventions(document, requests)

    def _read_bias_arms(self, document: Document, states: Sequence[_ItemState], heads: list[Head]) -> None:
        """Read those of `BIAS_ARMS` that the probe has. They add the same bias, in different heads."""
        if not any(arm in self.arms for arm in BIAS_ARMS):
            return
        _match_biases(document, states, heads)
        requests = []
        for state in states:
            control_heads = sample_matched_heads(heads, document.model.all_heads, random.Random(state.gold.seed))
            for arm, biased_heads in zip(BIAS_ARMS, (None, heads, control_heads), strict=True):
                if arm in self.arms:
                    requests.append((state, arm, state.gold.build_bias(state.bias, biased_heads)))
        self._read_interventions(document, requests)

    def _read_interventions(self, document: Document, requests: Sequence[tuple[_ItemState, str, Intervention]]) -> None:
        trials = [Trial(state.gold, state.target, change, arm in self.arms) for state, arm, change in requests]
        for (state, arm, _), reading in zip(requests, run_trials(document, trials), strict=True):
            state.readings[arm] = reading

    def _measure_arm(self, arm: str, state: _ItemState, heads: Sequence[Head]) -> Measurement:
        label = self.get_arm_label(arm)
        if arm in state.skip_reasons:
            return create_skipped(label, state.skip_reasons[arm])
        if arm == "patched":
            return _measure_patches(label, state)
        measurement = _summarise_reading(label, state, state.readings[arm], heads)
        if arm in BIAS_ARMS:
            measurement.metrics["bias"] = state.bias
        measurement.tags |= state.tags
        return measurement


def _match_biases(document: Document, states: Sequence[_ItemState], heads: Sequence[Head]) -> None:
    """Set each item's bias so that, added in all heads, it raises the log-odds of `heads` as the text copy does.

    A bias in early layers changes later queries, so the rise exceeds the bias. One secant step corrects for that.
    """
    layers = document.model.attention_layers

    def compute_rise(state: _ItemState, reading: Reading) -> float:
        vanilla = state.readings["vanilla"]
        return float((reading.select_log_odds(layers, heads) - vanilla.select_log_odds(layers, heads)).mean())

    rises = [compute_rise(state, state.readings["text"]) for state in states]
    trials = [
        Trial(state.gold, state.target, state.gold.build_bias(rise, None), generates=False)
        for state, rise in zip(states, rises, strict=True)
    ]
    for state, rise, reading in zip(states, rises, run_trials(document, trials), strict=True):
        slope = compute_rise(state, reading) / rise if rise else 1.0
        state.bias = rise / max(slope, _MIN_BIAS_SLOPE)


def _read_passages_alone(state: _ItemState) -> None:
    """Read the arm `alone`: no pool, over a document of only the gold passages."""
    long_document = state.gold.document
    long_document.check_prefill_hooks("The arm alone")
    with long_document.use_prefill_hooks():
        gold = state.gold.extract_passages()
    trial = Trial(gold, replace(state.target, document=gold.document), Intervention(), generates=True)
    with gold.document.share_kv_cache():
        (state.readings["alone"],) = run_trials(gold.document, [trial])


def _summarise_reading(label: str, state: _ItemState, reading: Reading, heads: Sequence[Head]) -> Measurement:
    model = state.gold.document.model
    vanilla = state.readings["vanilla"]
    log_odds, vanilla_log_odds = (
        reading.select_log_odds(model.attention_layers, heads),
        vanilla.select_log_odds(model.attention_layers, heads),
    )
    residuals = torch.stack([reading.residuals, vanilla.residuals])
    answers = [state.target.answer_ids, *state.wrong_answers]
    cosines, vanilla_cosines = compute_cosines(model, residuals, answers)["centred_first"]  # [layer, answer]
    metrics: dict[str, float | None] = {
        "logprob": float(reading.token_logprobs.mean()),
        "gain": float((reading.token_logprobs - vanilla.token_logprobs).mean()),
        "first_logprob": float(reading.token_logprobs[0]),
        "greedy_match": float(reading.is_top_token.all()),
        "cosine": float(cosines[-1, 0]),
        "cosine_gain": float(cosines[-1, 0] - vanilla_cosines[-1, 0]),
        "gold_attention": float(log_odds.sigmoid().mean()),
        "gold_log_odds": float(log_odds.mean()),
        "gold_log_odds_gain": float((log_odds - vanilla_log_odds).mean()),
    }
    arrays = {
        "head_log_odds": reading.log_odds.double().numpy().round(1),
        "cosine": cosines[:, 0].astype(float).round(4),
    }
    if state.wrong_answers:
        arrays["null_cosine"] = cosines[:, 1:].mean(-1).astype(float).round(4)
    assert reading.reply is not None
    return Measurement(label, metrics, arrays, output=reading.reply.answer)


def _measure_patches(label: str, state: _ItemState) -> Measurement:
    if not state.wrong_answers:
        return create_skipped(label, "no wrong answer for the control")
    vanilla, text = (state.readings[arm] for arm in _REFERENCE_ARMS)
    logprobs, is_top = patch_answer_direction(
        state.target, vanilla.residuals, text.residuals, state.wrong_answers[0][0]
    )
    arrays: dict[str, object] = {"patch_layers": list_patch_layers(len(vanilla.residuals))}
    for index, part in enumerate(PATCH_PARTS):
        arrays[f"{part}_gain"] = round_for_storage(logprobs[index] - vanilla.token_logprobs[0], 3)
        arrays[f"{part}_is_top"] = is_top[index].int().tolist()
    return Measurement(label, arrays=arrays)
