"""Span edits, copy edits and batched hooks in the engine, against eager Hugging Face with an edited cache."""

import math
from contextlib import ExitStack

import pytest
import torch

from recontext import InputError
from recontext.engine.attention.prefix_edits import SpanEdit
from recontext.engine.attention.readout import Readout
from recontext.engine.cache.annotated_tokens import CacheSlice, CopyEdit, annotate_copy
from recontext.engine.context import Context
from recontext.engine.forward.generation_state import GenerationState
from tests.helpers import tiny_models
from tests.helpers.edited_reference import EditedReference
from tests.helpers.intervention_cases import ROTARY_FAMILIES, load_rotary_backbone

TOKEN_IDS = [3 + 7 * index % 600 for index in range(100)]
PREFIX, HEADER, QUESTION = TOKEN_IDS[:60], TOKEN_IDS[60:63], TOKEN_IDS[70:76]
SPAN, OTHER_SPAN = range(50, 55), range(10, 14)
COPY_IDS, COPY_START = PREFIX[SPAN.start : SPAN.stop], len(PREFIX) + len(HEADER)
COPY_SHIFT = COPY_START - SPAN.start


def assert_matches_reference(context, suffix, expected):
    """Compare the logits and the last attention row by the fused path, by score hooks, and after decoding steps."""
    backbone, logits = context.model, expected.logits[0, -len(QUESTION) :]
    tiny_models.assert_close(context.observe_suffixes([suffix], len(QUESTION))[0].logits, logits)
    with backbone.hooks(fwd_hooks=[(lambda name: name.endswith("hook_pattern"), lambda pattern, hook: None)]):
        tiny_models.assert_close(context.observe_suffixes([suffix], len(QUESTION))[0].logits, logits)
    layer = backbone.attention_layers[-1]
    cursor, attention = context.create_cursor(suffix[:-1], Readout([(layer, 1)], [{-1: 1.0}]))
    tiny_models.assert_close(attention[0, 0], expected.attentions[-1][0, 1, -2, :-1])
    tiny_models.assert_close(
        backbone.unembed(cursor.append_token(torch.tensor([suffix[-1]])).final_state)[0], logits[-1]
    )
    unedited = Context(backbone, PREFIX).observe_suffixes([list(map(int, suffix))])[0].logits[0]
    assert (unedited - logits[-1]).abs().max() > 2e-3


@pytest.mark.parametrize("family", ROTARY_FAMILIES)
def test_moved_and_biased_spans_match_edited_cache(family):
    backbone = load_rotary_backbone(family)
    heads = frozenset({(backbone.attention_layers[0], 1), (backbone.attention_layers[-1], 2)})
    reference, context = EditedReference(backbone, PREFIX), Context(backbone, PREFIX)
    reference.overwrite_cache("keys", SPAN.start, EditedReference(backbone, PREFIX, first_position=4), SPAN)
    reference.score_biases = [(SPAN, 1.5, heads), (OTHER_SPAN, -math.inf, None)]
    original_keys = {layer: keys.clone() for layer, keys in context.prefill().keys.items()}
    with (
        context.edit_span(SpanEdit(SPAN, shift=4)),
        context.edit_span(SpanEdit(SPAN, bias=1.5, heads=heads)),
        context.edit_span(SpanEdit(OTHER_SPAN, bias=-math.inf)),
    ):
        assert_matches_reference(context, QUESTION, reference.feed_tokens(QUESTION))
    assert all(torch.equal(keys, context.prefill().keys[layer]) for layer, keys in original_keys.items())


@pytest.mark.parametrize("family", [family for family in ROTARY_FAMILIES if family not in tiny_models.HYBRIDS])
def test_cached_copy_matches_edited_cache(family):
    backbone = load_rotary_backbone(family)
    reference, context = EditedReference(backbone, PREFIX + HEADER + COPY_IDS), Context(backbone, PREFIX)
    reference.overwrite_cache("keys", COPY_START, EditedReference(backbone, PREFIX, COPY_SHIFT), SPAN)
    reference.overwrite_cache("values", COPY_START, reference, SPAN)
    original = CacheSlice(context.prefill(), SPAN.start)
    suffix = HEADER + annotate_copy(COPY_IDS, CopyEdit(len(SPAN), original, original)) + QUESTION
    assert_matches_reference(context, suffix, reference.feed_tokens(QUESTION))
    initial_count = backbone.token_layer_count
    context.observe_suffixes([suffix])
    assert backbone.token_layer_count - initial_count == len(HEADER + QUESTION) * backbone.cfg.n_layers


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt-oss"])
@pytest.mark.parametrize("gate", [1.0, 0.3, 0.0])
def test_computed_keys_at_original_position_match_edited_cache(family, gate):
    backbone, token_ids = load_rotary_backbone(family), PREFIX + HEADER + COPY_IDS
    reference, context = EditedReference(backbone, token_ids), Context(backbone, PREFIX)
    copy_positions = range(COPY_START, len(token_ids))
    reference.overwrite_cache("keys", COPY_START, EditedReference(backbone, token_ids, -COPY_SHIFT), copy_positions)
    reference.overwrite_cache("values", COPY_START, reference, SPAN)
    reference.score_biases = [(copy_positions, math.log(gate) if gate else -math.inf, None)]
    edit = CopyEdit(len(SPAN), None, CacheSlice(context.prefill(), SPAN.start), SPAN.start, gate)
    suffix = HEADER + annotate_copy(COPY_IDS, edit) + QUESTION
    assert_matches_reference(context, suffix, reference.feed_tokens(QUESTION))


def generate_and_score(context, suffixes):
    replies = [GenerationState.from_model(context.model, 3 + 2 * (suffix[-1] % 3)) for suffix in suffixes]
    context.generate_replies(suffixes, replies, [[TOKEN_IDS[5:8], TOKEN_IDS[9:10]]] * len(suffixes))
    return [reply.ids for reply in replies], [reply.logprob for reply in replies]


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_per_sequence_interventions_in_batch_match_single_sequences(family):
    backbone = tiny_models.get_backbone(family)
    context, pass_sequences = Context(backbone, PREFIX), []
    original = CacheSlice(context.prefill(), SPAN.start)
    edits = [CopyEdit(5, original, original), CopyEdit(5, key_position=SPAN.start, gate=2.0), CopyEdit(5, original)]
    suffixes = [HEADER + annotate_copy(COPY_IDS, edit) + QUESTION[: 3 + index] for index, edit in enumerate(edits)]
    suffixes += [QUESTION, QUESTION]

    def scale_by_sequence(residual, hook):
        pass_sequences.append(set(hook.ctx["sequence"].tolist()))
        return residual * (1 + 0.1 * hook.ctx["sequence"][:, None])

    with ExitStack() as stack:
        stack.enter_context(context.edit_span(SpanEdit(SPAN, shift=3, sequence=0)))
        stack.enter_context(context.edit_span(SpanEdit(range(48, 52), bias=2.0, sequence=3)))
        stack.enter_context(backbone.hooks(fwd_hooks=[("blocks.1.hook_mlp_out", scale_by_sequence)], batched=True))
        token_ids, logprobs = generate_and_score(context, suffixes)
        assert pass_sequences[0] == set(range(5)) and len(pass_sequences) <= 7
        marked_suffixes = [context.mark_sequence(suffix, index) for index, suffix in enumerate(suffixes)]
        expected = [generate_and_score(context, [suffix]) for suffix in marked_suffixes]
    assert token_ids == [ids for (ids,), _ in expected]
    tiny_models.assert_close(logprobs, [logprob for _, (logprob,) in expected])
    assert abs(logprobs[3] - logprobs[4]) > 1e-3


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt-oss"])
def test_many_short_ranges_match_edited_cache_and_looped_gradients(family, monkeypatch):
    backbone = tiny_models.get_backbone(family)
    reference, context = EditedReference(backbone, PREFIX), Context(backbone, PREFIX)
    reference.score_biases = [(range(start, start + 2), 2.0, None) for start in range(2, 60, 5)]
    gradients = []

    def compute_gradient():
        with backbone.hooks(bwd_hooks=[("hook_embed", lambda gradient, hook: gradients.append(gradient))]):
            context.compute_logprobs([QUESTION], [HEADER])[0].backward()

    with ExitStack() as edits:
        for span, bias, _ in reference.score_biases:
            edits.enter_context(context.edit_span(SpanEdit(span, bias=bias)))
        assert_matches_reference(context, QUESTION, reference.feed_tokens(QUESTION))
        compute_gradient()
        monkeypatch.setattr("recontext.engine.attention.edited_prefix._MAX_LOOPED_RANGES", 99)
        compute_gradient()
    tiny_models.assert_close(*gradients)


def test_edited_copies_in_shared_tree_match_separate_calls():
    context = Context(tiny_models.get_backbone(), PREFIX)
    original = CacheSlice(context.prefill(), SPAN.start)
    edits = [CopyEdit(5, original, original), CopyEdit(5, key_position=SPAN.start, gate=2.0), CopyEdit(5, original)]
    suffixes = [HEADER + ids + QUESTION for ids in (COPY_IDS, *(annotate_copy(COPY_IDS, edit) for edit in edits))]
    expected = [generate_and_score(context, [suffix])[1][0] for suffix in suffixes]
    with context.share_kv_cache():
        context.observe_suffixes(suffixes[:2])
        tiny_models.assert_close(generate_and_score(context, suffixes)[1], expected)
    assert len({round(logprob, 3) for logprob in expected}) == len(suffixes)


def test_unbatched_hook_keeps_one_sequence_in_each_pass():
    backbone, pass_sequences = tiny_models.get_backbone(), []
    context = Context(backbone, PREFIX)
    hook = "hook_embed", lambda embeddings, hook: pass_sequences.append(set(hook.ctx["sequence"].tolist()))
    with backbone.hooks(fwd_hooks=[hook]), backbone.hooks(fwd_hooks=[hook], batched=True):
        context.observe_suffixes([HEADER, QUESTION])
    assert pass_sequences == [{0}, {0}, {1}, {1}]


def test_rotation_of_learned_positions_is_rejected():
    context = Context(tiny_models.get_backbone("gpt2"), PREFIX)
    with context.edit_span(SpanEdit(SPAN, shift=2)), pytest.raises(InputError, match="learned positions"):
        context.observe_suffixes([QUESTION])
