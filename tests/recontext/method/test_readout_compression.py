"""`readout_compression` against eager Hugging Face, whose own RoPE places each distant key."""

import numpy as np
import pytest
import torch
from transformers import DynamicCache

from recontext import InputError, Recipe
from recontext.engine.cache import distance_compression
from recontext.method.replay import ReplayRequest
from recontext.text.spans import split_sentences
from tests.helpers.edited_reference import EditedReference
from tests.helpers.tiny_models import HEADS, assert_close, get_backbone, make_item

ITEM = make_item(length=400)
COMPRESSED = Recipe(heads=HEADS, readout_compression=8)


def read_short_document(family, monkeypatch):
    """Return a document of which about 40 tokens are compressed, in three blocks."""
    document = get_backbone(family).read(ITEM.context[:40])
    monkeypatch.setattr(distance_compression, "UNCOMPRESSED_DISTANCE", len(document.ids) - 40)
    monkeypatch.setattr(distance_compression, "_BLOCK_TOKENS", 16)
    return document


def compute_reference_relevance(document, question, factor, uncompressed_distance):
    """Take each distant key from a pass over the prefix in which all positions have that key's shift."""
    prefix_length = len(document.ids)
    distances = torch.arange(prefix_length, uncompressed_distance, -1)
    shifts = distances - (uncompressed_distance + (distances - uncompressed_distance) / factor)
    shifted_cache = DynamicCache()
    with torch.no_grad():
        document.backbone.model(
            torch.tensor([list(document.ids[: len(shifts)])] * len(shifts)),
            position_ids=torch.arange(len(shifts)) + shifts[:, None],
            past_key_values=shifted_cache,
            use_cache=True,
        )
    reference = EditedReference(document.backbone, document.ids)
    for layer, shifted_layer in zip(reference.cache.layers, shifted_cache.layers, strict=True):
        layer.keys[0, :, : len(shifts)] = shifted_layer.keys.diagonal(dim1=0, dim2=2).permute(0, 2, 1)
    patterns = reference.feed_tokens(document.build_suffix(question).ids).attentions
    relevance = 0
    for row in np.mean([patterns[layer][0, head, -8:].numpy() for layer, head in HEADS], axis=0):
        relevance = row + 0.75 * relevance
        relevance /= relevance.sum()
    return relevance


def test_distances_beyond_256_tokens_are_divided():
    document = get_backbone().read(ITEM.context)
    assert len(document.ids) > 300
    relevance = document.relevance(ITEM.question, recipe=COMPRESSED)
    np.testing.assert_allclose(relevance, compute_reference_relevance(document, ITEM.question, 8, 256), rtol=2e-3)
    assert not np.allclose(relevance, document.relevance(ITEM.question, recipe=Recipe(heads=HEADS)), rtol=0.05)


@pytest.mark.parametrize("family", ["qwen3-yarn", "smollm3", "granite-4", "gemma3", "gemma2", "gpt-oss", "glm"])
def test_relevance_matches_hugging_face(family, monkeypatch):
    document = read_short_document(family, monkeypatch)
    heads_recipe = Recipe(heads=HEADS, readout_compression=2.5)
    relevance = document.relevance(ITEM.question, recipe=heads_recipe)
    expected = compute_reference_relevance(document, ITEM.question, 2.5, len(document.ids) - 40)
    np.testing.assert_allclose(relevance, expected, rtol=2e-3, atol=1e-7)
    assert not np.allclose(relevance, document.relevance(ITEM.question, recipe=Recipe(heads=HEADS)), rtol=0.02)


def test_one_batch_can_mix_factors(monkeypatch):
    document = read_short_document("llama", monkeypatch)
    recipes = [Recipe(rounds=1, heads=HEADS, readout_compression=factor) for factor in (8, 1, 2)]
    requests = [ReplayRequest(question, recipe) for question in (ITEM.question, "Who?") for recipe in recipes]
    for request, (replay_round,) in zip(requests, document.replay_many(requests), strict=True):
        expected = document.relevance(request.question, recipe=request.recipe)[: len(document.ids)]
        np.testing.assert_allclose(replay_round.relevance, expected, rtol=1e-3)


def test_readout_shares_no_keys_with_the_answer_and_leaves_the_cache_unchanged():
    document = get_backbone().read(ITEM.context)
    original_keys = {layer: keys.clone() for layer, keys in document.prefill().keys.items()}
    with document.share_kv_cache():
        first_round, second_round = document.replay(ITEM.question, COMPRESSED)
        shared_logprob = document.logprob(ITEM.question, "Oslo", first_round.pool)
    with document.share_kv_cache():
        document.logprob(ITEM.question, "Oslo", first_round.pool)
        relevance_after_answer = document.relevance(ITEM.question, first_round.pool, COMPRESSED)
    assert_close(shared_logprob, document.logprob(ITEM.question, "Oslo", first_round.pool), 1e-6)
    np.testing.assert_allclose(relevance_after_answer[: len(document.ids)], second_round.relevance, rtol=1e-4)
    assert all(torch.equal(keys, original_keys[layer]) for layer, keys in document.prefill().keys.items())


def test_learned_positions_are_rejected_before_the_prefill():
    document = get_backbone("gpt2").read(ITEM.context)
    with pytest.raises(InputError, match="learned positions"):
        document.validate_request(ITEM.question, COMPRESSED, 4)


def test_validation_does_not_run_the_model():
    document = get_backbone().read(ITEM.context)
    token_layer_count = document.model.token_layer_count
    document.validate_request(ITEM.question, COMPRESSED, 4)
    assert document.model.token_layer_count == token_layer_count


def test_moved_span_is_rejected():
    document = get_backbone().read(ITEM.context)
    with document.move_span(ITEM.evidence[0]), pytest.raises(InputError, match="readout_compression=8 and move_span"):
        document.replay(ITEM.question, COMPRESSED)


@pytest.mark.parametrize("factor", [0, 0.5, float("inf"), float("nan"), "8", None, True])
def test_invalid_factor_is_rejected(factor):
    with pytest.raises(InputError, match="readout_compression must be"):
        Recipe(readout_compression=factor)


def test_focused_shortlists_by_compressed_attention():
    document = get_backbone().read(ITEM.context)
    recipes = [Recipe.focused("words", heads=HEADS, readout_compression=factor, top_k=None) for factor in (1, 8)]
    plain, compressed = document.replay_many([ReplayRequest(ITEM.question, recipe) for recipe in recipes])
    question_recipe = Recipe(heads=HEADS, cue="question", readout_compression=8)
    relevance, null_relevance = (document.relevance(text, recipe=question_recipe) for text in (ITEM.question, "N/A"))
    gain = relevance[: len(document.ids)] - null_relevance[: len(document.ids)]
    ranking = sorted(split_sentences(document.text), key=lambda span: -gain[document.positions(span)].sum())
    expected_texts = list(dict.fromkeys(span.text for span in ranking))
    assert {span.text for span in compressed[0].evidence[-16:]} == set(expected_texts[:16])
    assert compressed[0].evidence != plain[0].evidence
