"""The probe `gain_prediction`, against the interventions that it predicts."""

import math
from dataclasses import replace

import pytest
import torch

from probes.common.answer_position import AnswerPosition
from probes.gain_prediction import PREDICTED_ARMS, GainPrediction, compute_log_odds, forecast_gains
from probes.mechanism.arms import GoldEvidence
from recontext import EvidenceCopy, InputError, Recipe, Wording
from recontext.engine import CacheSlice, KeyRange, linearize_attention
from recontext.text.item import Item
from tests.helpers import tiny_models
from tests.helpers.intervention_cases import ANSWER, FERRY, MILL, QUESTION, RIVER, TEXT
from tests.helpers.tiny_models import HEADS, assert_close

ITEM = Item("mill", TEXT, QUESTION, (ANSWER,), (FERRY, MILL))
PROBE = GainPrediction(recipe=Recipe(heads=HEADS))
PAPER_WORDING = Wording.named("paper")
"""It is short enough for a sliding window to include a part of the last copy."""


def build_forecast(document, spans):
    item = replace(ITEM, evidence=spans)
    return forecast_gains(AnswerPosition.from_item(document, item), GoldEvidence(document, item, 0))


def compute_summed_log_odds(document, suffix_ids, answer_ids):
    (observation,) = document.observe_suffixes([[*suffix_ids, *answer_ids[:-1]]], len(answer_ids))
    return float(compute_log_odds(observation.logits, answer_ids).sum())


@pytest.mark.parametrize("family", ["smollm3", "granite-moe", "gemma2", "gpt-oss", "llama4"])
def test_key_terms_of_original_are_gradient_of_its_scores(family):
    document = tiny_models.get_backbone(family).read(TEXT, PAPER_WORDING)
    document.prefill()
    suffix_ids, answer_ids = document.encode_for_scoring(QUESTION, ANSWER)
    positions = document.positions(FERRY)
    source = CacheSlice(document.prefill(), positions.start)

    def compute_readout(logits):
        return compute_log_odds(logits, answer_ids).sum()

    linearization = linearize_attention(document, suffix_ids, answer_ids, compute_readout)
    terms = linearization.compute_key_terms([KeyRange(source, len(positions), positions.start, positions.start)])

    biases = torch.zeros(3, 4, len(answer_ids), requires_grad=True)

    def add_bias(scores, hook):
        scores[0, :, -len(answer_ids) :, positions.start : positions.stop] += biases[hook.layer(), ..., None]

    hooks = [(lambda name: name.endswith("hook_attn_scores"), add_bias)]
    with document.backbone.gradients(), document.backbone.hooks(fwd_hooks=hooks):
        (observation,) = document.observe_suffixes([[*suffix_ids, *answer_ids[:-1]]], len(answer_ids))
        compute_readout(observation.logits).backward()
    assert abs(biases.grad).max() > 1e-3
    assert_close(terms.log_weights.exp() * terms.slopes, biases.grad, 5e-6)


def test_moved_terms_are_first_order_effect_of_move_span():
    """With one layer the queries do not change, so only the readout's curvature separates the two."""
    document = tiny_models.build_backbone("granite", num_hidden_layers=1, residual_multiplier=0.02).read(TEXT)
    suffix_ids, answer_ids = document.encode_for_scoring(QUESTION, ANSWER)
    forecast = build_forecast(document, [RIVER, MILL])
    with document.move_span(RIVER, len(document.positions(MILL))), document.move_span(MILL):
        moved = compute_summed_log_odds(document, suffix_ids, answer_ids)
    expected = moved - compute_summed_log_odds(document, suffix_ids, answer_ids)
    assert abs(expected) > 1e-4
    assert float(forecast.compute_shifts("moved").sum()) == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("source", ["cached", "isolated"])
def test_copy_bonus_equals_replayed_scores_in_first_layer(source):
    """The first layer's queries depend on their tokens alone, so its Δ is exact."""
    document, spans = tiny_models.get_backbone().read(TEXT), [MILL, FERRY]
    forecast = build_forecast(document, spans)

    def compute_log_weights(pool, position_ranges):
        name, suffix_ids = "blocks.0.attn.hook_attn_scores", document.build_suffix(QUESTION, pool).ids
        scores = document.observe_suffixes([suffix_ids], hook_names=[name])[0].activations[name][0]
        return scores[:, [position for positions in position_ranges for position in positions]].logsumexp(-1)

    pool = [EvidenceCopy(span, keys=source, values=source) for span in spans]
    replayed = compute_log_weights(pool, document.get_copy_positions(QUESTION, pool))
    expected = replayed - compute_log_weights([], map(document.positions, spans))
    assert abs(expected).max() > 0.1
    assert_close(forecast.copy_bonuses[source][0], expected)


def test_layer_without_rope_has_no_cached_bonus():
    (measurement,) = PROBE(tiny_models.get_backbone("smollm3").read(TEXT), ITEM)
    bonuses = measurement.arrays["head_bonus"]
    assert not bonuses[1].any() and bonuses[0].all()
    assert measurement.metrics["cached_bonus"] == pytest.approx(bonuses[0, 1] / len(HEADS), abs=1e-3)


def test_probe_scores_first_tokens_and_runs_no_replay_pass():
    backbone = tiny_models.get_backbone()
    document, item = backbone.read(TEXT), replace(ITEM, evidence=(RIVER,))
    suffix_ids, answer_ids = document.encode_for_scoring(QUESTION, ANSWER)
    expected_logprob = float(document.compute_logprobs([suffix_ids], [answer_ids[:2]])[0])
    document.get_rotary_layouts()
    initial_count = backbone.token_layer_count
    (measurement,) = replace(PROBE, answer_tokens=2)(document, item)
    assert backbone.token_layer_count - initial_count == (len(suffix_ids) + 1) * backbone.cfg.n_layers
    assert measurement.metrics["vanilla_logprob"] == pytest.approx(expected_logprob, abs=1e-5)
    assert measurement.tags["unscored_tokens"] == len(answer_ids) - 2 > 0
    assert set(measurement.metrics) == set(PROBE.metrics) and set(measurement.arrays) == set(PROBE.axes)
    for arm in PREDICTED_ARMS:
        log_odds = torch.tensor(measurement.arrays["log_odds"] + measurement.arrays[f"{arm}_shift"])
        expected_gain = float(log_odds.sigmoid().log().mean()) - expected_logprob
        assert measurement.metrics[f"{arm}_prediction"] == pytest.approx(expected_gain, abs=1e-4)


def test_probe_skips_item_without_gold():
    (measurement,) = PROBE(tiny_models.get_backbone().read(TEXT), replace(ITEM, evidence=()))
    assert measurement.tags == {"skipped": "no gold evidence"}


def test_probe_rejects_unsupported_models_and_interventions():
    with pytest.raises(InputError, match="answer_tokens must be at least 1"):
        GainPrediction(answer_tokens=0)
    for family, message in (("lfm2", "recurrent layers"), ("gpt2", "position")):
        with pytest.raises(InputError, match=message):
            PROBE.measure_all(tiny_models.get_backbone(family).read(TEXT), [ITEM])
    document = tiny_models.get_backbone().read(TEXT)
    document.prefill()
    hooks = [("blocks.1.attn.hook_pattern", lambda pattern, hook: None)]
    with document.backbone.hooks(fwd_hooks=hooks), pytest.raises(InputError, match="hook on scores or patterns"):
        PROBE.measure_all(document, [ITEM])
    with document.bias_span(MILL, -math.inf), pytest.raises(InputError, match="would ignore"):
        PROBE.measure_all(document, [ITEM])
