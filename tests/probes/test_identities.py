"""Identities that the probes must satisfy for any weights."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
from torch.nn.functional import cosine_similarity

import toy_memory
from probes.alignment import ARMS, align, build_arm_pools
from probes.assumptions import compute_coherence, measure_assumptions
from probes.causal import run_causal_tests, sample_matched_heads
from probes.common.answer_position import AnswerPosition, split_answer_tokens
from probes.common.logit_lens import compute_lens_logits
from probes.common.rise_metrics import tokenize_wrong_answers
from probes.concentration import compute_top_share, measure_concentration
from probes.copies import predict_with_toy_model, replay_copies
from probes.direct_logit_attribution import attribute_logit
from probes.interventions import ablate, block_attention, patch
from recontext import Recipe, Wording
from recontext.text.item import Item, is_gold
from tests.helpers import tiny_models
from tests.helpers.tiny_models import assert_close, run_eager_reference

FAMILIES = ["llama", "qwen3-moe", "gemma3", "granite-4", "gpt2", "gpt-neox"]
ITEM = tiny_models.make_item()
(GOLD,) = ITEM.evidence
RECIPE = Recipe(top_k=4, heads=tiny_models.HEADS, backfill=True)
HEAD_GRID = [(layer, head) for layer in range(6) for head in range(4)]


def build_target(family="llama"):
    return AnswerPosition.from_item(tiny_models.get_backbone(family).read(ITEM.context), ITEM)


def run_reference(target, pool, **options):
    """Run the prompt with `pool` through the Hugging Face model."""
    document = target.document
    return run_eager_reference(document.backbone, document.ids + target.build_suffix(pool), **options)


def compute_reference_logprob(target, pool, **options):
    return run_reference(target, pool, **options).logits[0, -1].log_softmax(-1)[target.answer_ids[0]]


@pytest.mark.parametrize("family", FAMILIES)
def test_logit_lens_of_last_layer_equals_model_logits(family):
    target = build_target(family)
    (residuals,) = target.compute_residuals([[GOLD]])
    lens_logits = compute_lens_logits(target.document.backbone, residuals)
    assert_close(lens_logits[-1], run_reference(target, [GOLD]).logits[0, -1])


@pytest.mark.parametrize("family", FAMILIES)
def test_direct_attribution_sums_to_logit(family):
    target = build_target(family)
    answer_id = target.answer_ids[0]
    pools = [[], [GOLD]]
    attribution = attribute_logit(target, pools)
    total = attribution.heads.sum((1, 2)) + attribution.mlps.sum(1) + attribution.remainder
    assert_close(total, [float(run_reference(target, pool).logits[0, -1, answer_id]) for pool in pools])
    if family == "llama":  # it has no biases, so the remainder must be the embedding's contribution alone
        backbone = target.document.backbone
        direction = backbone.tokens_to_residual_directions(answer_id)
        scale = backbone.ln_final.compute_scale(target.compute_residuals(pools)[:, -1])[:, 0]
        assert_close(attribution.remainder, backbone.W_E[target.build_suffix([])[-1]] @ direction / scale)


@pytest.mark.parametrize("family", FAMILIES)
def test_patch_of_last_layer_reproduces_source_logits(family):
    target = build_target(family)
    (source_residuals,) = target.compute_residuals([[GOLD]])
    with patch(target.document.backbone, 2, source_residuals[2][None]):
        patched_logits, _ = target.observe_pools([[]])
    assert_close(patched_logits[0], run_reference(target, [GOLD]).logits[0, -1])
    vanilla_logits, _ = target.observe_pools([[]])
    assert not torch.allclose(patched_logits, vanilla_logits, atol=1e-3)


def test_block_attention_zeroes_pattern_in_given_layers():
    target = build_target()
    hook_names = [f"blocks.{layer}.attn.hook_pattern" for layer in range(3)]
    positions = list(target.document.positions(GOLD))
    with block_attention(target.document.backbone, [1, 2], positions, last_rows=5):
        _, patterns = target.observe_pools([[]], hook_names)
    assert [bool(patterns[name][..., positions].sum() > 0) for name in hook_names] == [True, False, False]
    assert_close(patterns[hook_names[1]].sum(-1), torch.ones(1, 4))


@pytest.mark.parametrize(("values", "expected"), [(None, 0), ({1: torch.full((4, 8), 0.5)}, 0.5)])
def test_ablate_replaces_only_given_heads(values, expected):
    target = build_target()
    hook_name = "blocks.1.attn.hook_z"
    intact_logits, intact = target.observe_pools([[]], [hook_name])
    with ablate(target.document.backbone, [(1, 2)], values):
        ablated_logits, ablated = target.observe_pools([[]], [hook_name])
    assert (ablated[hook_name][0, 2] == expected).all()
    assert_close(ablated[hook_name][0, [0, 1, 3]], intact[hook_name][0, [0, 1, 3]])
    assert not torch.allclose(ablated_logits, intact_logits, atol=1e-3)


def test_sample_matched_heads_is_uniform_over_layer_range():
    heads = [(2, 0), (2, 1), (2, 2), (4, 0)]
    samples = [sample_matched_heads(heads, HEAD_GRID, random.Random(seed)) for seed in range(400)]
    counts = Counter(head for sample in samples for head in sample)
    assert {len(set(sample)) for sample in samples} == {4}
    assert counts.keys() == {head for head in HEAD_GRID if 2 <= head[0] <= 4} - set(heads)
    assert all(160 < count < 240 for count in counts.values())


def test_sample_matched_heads_falls_back_to_nearest_layers():
    sample = sample_matched_heads([(2, 0), (2, 1), (2, 2)], HEAD_GRID, random.Random(0))
    assert len(sample) == 3 and sample[0] == (2, 3)
    assert {layer for layer, _ in sample[1:]} <= {1, 3}
    assert sample_matched_heads([[2, 0], [2, 1], [2, 2]], HEAD_GRID, random.Random(0)) == sample


def test_causal_tests_match_reference():
    target = build_target()
    document = target.document
    measurement = run_causal_tests(document, ITEM, [GOLD], tiny_models.HEADS)
    replay_logprob = compute_reference_logprob(target, [GOLD])
    assert_close(measurement.metrics["replay_gain"], replay_logprob - compute_reference_logprob(target, []))
    assert_close(measurement.arrays["patch"][-1], replay_logprob)
    assert measurement.arrays["bands"] == [[0, 0], [1, 1], [2, 2], [0, 2]]

    (copy_range,) = document.prompt.build_suffix(ITEM.question, [GOLD]).copies
    copy_start = len(document.ids) + copy_range.start
    copy_end = len(document.ids) + copy_range.stop
    length = len(document.ids) + len(target.build_suffix([GOLD]))
    mask = torch.full((length, length), -torch.inf).triu(1)
    mask[copy_end:, copy_start:copy_end] = -torch.inf
    blocked_logprob = compute_reference_logprob(target, [GOLD], attention_mask=mask[None, None])
    assert_close(measurement.metrics["block_copy"], blocked_logprob - replay_logprob)


def test_align_computes_each_suffix_at_most_once():
    target = build_target()
    document = target.document
    backbone = document.backbone
    suffixes = [target.build_suffix(pool) for pool in build_arm_pools(document, ITEM, RECIPE, "recontext", 0)]
    start_count = backbone.token_layer_count
    list(align(document, ITEM, RECIPE, ["recontext"]))
    assert 0 < backbone.token_layer_count - start_count <= backbone.cfg.n_layers * sum(map(len, suffixes))


def test_align_matches_reference():
    target = build_target()
    backbone = target.document.backbone
    (measurement,) = align(target.document, ITEM, RECIPE, ["recontext"])
    unembedding = backbone.W_U.T
    answer_id = target.answer_ids[0]
    wrong_ids = [ids[0] for ids in tokenize_wrong_answers(target, ITEM, 0)]
    assert len(wrong_ids) == 8 and answer_id not in wrong_ids

    cosines = []
    for round_index, pool in enumerate(build_arm_pools(target.document, ITEM, RECIPE, "recontext", 0)):
        output = run_reference(target, pool)
        state = output.hidden_states[-1][0, -1]
        logits = output.logits[0, -1]
        cosines.append(cosine_similarity(state, unembedding[answer_id], 0))
        expected = {
            "unembed_first": cosines[-1],
            "centred_mean": cosine_similarity(state, unembedding[target.answer_ids].mean(0) - unembedding.mean(0), 0),
            "embed_first": cosine_similarity(state, backbone.W_E[answer_id], 0),
            "null_unembed_first": cosine_similarity(state[None], unembedding[wrong_ids]).mean(),
            "lens_logprob": logits.log_softmax(-1)[answer_id],
            "lens_rank": 1 + (logits > logits[answer_id]).sum(),
        }
        for name, value in expected.items():
            assert_close(measurement.arrays[name][round_index, -1], value)
        first_layer_state = backbone.model.model.norm(output.hidden_states[1][0, -1]).detach()
        first_layer_cosine = cosine_similarity(first_layer_state, unembedding[answer_id], 0)
        assert_close(measurement.arrays["unembed_first"][round_index, 0], first_layer_cosine)
    assert measurement.metrics["rises_every_round"] == float(cosines[0] < cosines[1] < cosines[2])


def test_alignment_arms_match_in_length_and_differ_in_gold():
    document = build_target().document
    count_tokens = document.prompt.count_replay_tokens
    pools_by_arm = {arm: build_arm_pools(document, ITEM, RECIPE, arm, 0) for arm in ARMS}
    for arm, pools in pools_by_arm.items():
        for pool, matched_pool in zip(pools[1:], pools_by_arm["recontext"][1:], strict=True):
            assert 0 <= count_tokens(matched_pool) - count_tokens(pool) < 18, arm
    assert GOLD in pools_by_arm["gold"][1]
    assert not any(is_gold(span, ITEM.evidence) for span in pools_by_arm["distractor"][-1])


def test_align_does_not_count_unchanged_prompt_as_rise():
    item = Item("one", "Ada keeps the key.", "Who keeps it?", ("Ada",))
    document = tiny_models.get_backbone().read(item.context)
    measurements = {measurement.method: measurement for measurement in align(document, item, RECIPE)}
    replayed = measurements["alignment recontext"]
    assert (replayed.arrays["unembed_first"][1] == replayed.arrays["unembed_first"][2]).all()
    assert replayed.metrics["rises_every_round"] == 0 and not replayed.tags["grew_every_round"]
    assert measurements["alignment gold"].tags == {"skipped": "no gold evidence"}


def test_split_answer_tokens_separates_leading_space():
    document = tiny_models.get_backbone().read(ITEM.context, Wording.named("paper"))
    parts = split_answer_tokens(document, "¤42")
    assert [document.backbone.tokens.decode(ids) for ids in parts] == [" ", "¤42"]


def test_copies_attention_shares_match_reference():
    target = build_target()
    prompt = target.document.prompt
    arrays = replay_copies(target.document, ITEM, tiny_models.HEADS, copies=3).arrays
    patterns = run_reference(target, [GOLD] * 2).attentions
    attention = torch.stack([patterns[layer][0, head, -1] for layer, head in tiny_models.HEADS]).mean(0)
    prefix_attention, suffix_attention = attention.tensor_split([len(prompt.prefix.ids)])
    copy_ranges = prompt.build_suffix("?", [GOLD] * 2).copies
    copy_mass = sum(suffix_attention[list(copy_range)].sum() for copy_range in copy_ranges)
    total = copy_mass + prefix_attention[prompt.candidates(128).span_indices >= 0].sum()
    assert_close(arrays["copies_share"][2], copy_mass / total)
    assert_close(arrays["original_share"][2], attention[list(prompt.get_positions(GOLD))].sum() / total)
    assert arrays["copies_share"][0] == 0 and arrays["toy_share"][0] == arrays["original_share"][0]


def test_predict_with_toy_model_matches_toy_memory():
    shares = np.array([0.4, 0.3, 0.2, 0.1])
    _, cosines = predict_with_toy_model(shares[0], shares[1:], 4)
    assert_close(cosines, toy_memory.replay(np.log(shares), 4, toy_memory.Dynamics(cue="query")).cosine, 1e-6)


def test_compute_coherence_returns_largest_and_mean_cosine():
    vectors = torch.tensor([[1.0, 0], [0, 2], [-3, 3]])
    assert compute_coherence(vectors) == pytest.approx((0.5**0.5, 2 * 0.5**0.5 / 3))


def test_assumptions_match_reference():
    target = build_target()
    prompt = target.document.prompt
    metrics = measure_assumptions(target.document, ITEM, [(1, 3)]).metrics
    output = run_reference(target, [])
    positions_by_span = {span: list(prompt.get_positions(span)) for span in prompt.candidates(128).spans}

    masses = {span: output.attentions[1][0, 3, -1, positions].sum() for span, positions in positions_by_span.items()}
    gold_mass = masses.pop(GOLD)
    assert_close(metrics["score_gap"], (gold_mass / max(masses.values())).log())

    keys = output.past_key_values.layers[1].keys[0, 1]
    traces = torch.stack([keys[positions].mean(0) for positions in positions_by_span.values()])
    assert_close(metrics["key_coherence"], compute_coherence(traces)[0])


def test_compute_top_share_interpolates_within_token():
    assert compute_top_share(np.array([1.0, 6, 1, 2]), [0.125, 0.25, 0.5, 1]) == pytest.approx([0.3, 0.6, 0.8, 1])


def test_concentration_separates_planted_attention_sink():
    document = build_target().document

    def plant_sink(pattern, hook):
        return (pattern + (torch.arange(pattern.shape[-1]) == 0) * 9) / 10

    with document.backbone.hooks(fwd_hooks=[(lambda name: name.endswith("pattern"), plant_sink)]):
        measurement = measure_concentration(document, ITEM.question, RECIPE)
    assert measurement.metrics["sink_share"] == pytest.approx(0.9, abs=0.01)
    index = measurement.arrays["fractions"].index(0.01)
    assert measurement.arrays["context"][index] > 0.9
    assert max(measurement.arrays["without_sink"][index], measurement.arrays["document"][index]) < 0.5
