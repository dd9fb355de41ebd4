"""`move_span`, `bias_span` and sequence indices through the public interface."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from recontext import Document, EvidenceCopy, InputError, Recipe, Span
from tests.helpers import tiny_models
from tests.helpers.edited_reference import EditedReference
from tests.helpers.intervention_cases import (
    ANSWER,
    FERRY,
    MILL,
    QUESTION,
    RIVER,
    ROTARY_FAMILIES,
    TEXT,
    load_rotary_backbone,
    read_document,
)
from tests.helpers.tiny_models import HEADS, assert_close

RECIPE = Recipe(heads=HEADS, top_k=2)
RESIDUAL = "blocks.0.hook_resid_post"


def select_by_relevance(query):
    """A user's selector that runs the model on one question at a time."""
    query.relevance = query.document.relevance(query.question, query.pool, RECIPE)[: len(query.document.ids)]
    return query.ranked([query.relevance[query.document.positions(span)].sum() for span in query.sentences])


@pytest.mark.parametrize("family", ROTARY_FAMILIES)
def test_moved_and_biased_spans_match_edited_cache(family):
    backbone = load_rotary_backbone(family)
    document, heads = backbone.read(TEXT), [(backbone.attention_layers[-1], 2)]
    positions = document.positions(MILL)
    reference = EditedReference(backbone, document.ids)
    shifted = EditedReference(backbone, document.ids, first_position=len(document.ids) - 3 - positions.stop)
    reference.overwrite_cache("keys", positions.start, shifted, positions)
    reference.score_biases = [(positions, 2.0, heads), (document.positions(FERRY), -math.inf, None)]
    expected = reference.feed_tokens(document.token_ids(QUESTION)[len(document.ids) :]).logits
    with document.move_span(MILL, 3), document.bias_span(MILL, 2.0, heads), document.bias_span(FERRY, -math.inf):
        assert_close(document.logits(QUESTION), expected)
    assert (document.logits(QUESTION) - expected).abs().max() > 2e-3


def test_move_to_greater_distance_matches_edited_cache():
    document = read_document()
    positions = document.positions(FERRY)
    reference = EditedReference(document.backbone, document.ids)
    shifted = EditedReference(document.backbone, document.ids, first_position=-positions.start)
    reference.overwrite_cache("keys", positions.start, shifted, positions)
    expected = reference.feed_tokens(document.token_ids(QUESTION)[len(document.ids) :]).logits
    with document.move_span(FERRY, len(document.ids) - len(positions)):
        assert_close(document.logits(QUESTION), expected)


def test_attribution_under_edits_matches_finite_differences():
    document, pool = read_document(), [EvidenceCopy(FERRY, keys="isolated", gate=0.5)]

    def compute_logprob(bias):
        with document.bias_span(MILL, bias):
            return document.logprob(QUESTION, ANSWER, pool)

    with document.move_span(MILL):
        with document.bias_span(MILL, 1.0):
            attribution = document.attribution(QUESTION, ANSWER, pool)
        expected = (compute_logprob(1.02) - compute_logprob(0.98)) / 0.04
    assert expected.abs() > 2e-3
    assert_close(attribution.by_sentence[attribution.sentences.index(MILL)], expected, 1e-4)


class CacheAccessRecorder(TorchDispatchMode):
    """Records the operations that copy at least half of a cached tensor, and counts all that read one."""

    COPYING_OPERATIONS = ("cat", "clone", "copy_", "_to_copy", "index", "index_select", "index_copy", "gather", "stack")

    def __init__(self, tensors):
        super().__init__()
        self.addresses = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        self.min_size = tensors[0].numel() // 2
        self.copies, self.read_count = [], 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        output = operation(*args, **kwargs or {})
        inputs = [value for value in torch.utils._pytree.tree_leaves(args) if isinstance(value, torch.Tensor)]
        if any(tensor.untyped_storage().data_ptr() in self.addresses for tensor in inputs):
            self.read_count += 1
            if operation.overloadpacket.__name__ in self.COPYING_OPERATIONS and output.numel() >= self.min_size:
                self.copies.append(operation)
        return output


def test_interventions_neither_copy_nor_write_cache():
    document = tiny_models.get_backbone().read("\n\n".join([TEXT] * 6))
    tensors = [*document.prefill().keys.values(), *document.prefill().values.values()]
    expected = [tensor.clone() for tensor in tensors]
    pool = [EvidenceCopy(MILL, keys="cached", values="isolated", gate=2), EvidenceCopy(RIVER, keys="isolated")]
    with document.move_span(MILL), document.bias_span(FERRY, 2.0, sequence=1):
        with CacheAccessRecorder(tensors) as recorder:
            document.ask_many([QUESTION] * 2, max_new_tokens=3, pools=[pool, []])
        with CacheAccessRecorder(tensors) as edited_recorder:
            document.ask_many([QUESTION] * 2, RECIPE, 3, pools=[pool, []])
    assert recorder.read_count and not recorder.copies
    # A readout gathers its heads' keys in one layer at a time, with or without interventions.
    with CacheAccessRecorder(tensors) as unedited_recorder:
        document.ask_many([QUESTION] * 2, RECIPE, 3)
    assert edited_recorder.copies == unedited_recorder.copies != []
    assert all(map(torch.equal, tensors, expected))


@pytest.mark.parametrize(
    "recipe", [RECIPE, Recipe(top_k=1, selector=select_by_relevance), Recipe.focused("reread", heads=HEADS)]
)
def test_edit_applies_only_to_its_question_in_every_batch(recipe, monkeypatch):
    monkeypatch.setattr(Document, "question_batch_size", 3)
    document = read_document()
    unedited = document.ask(QUESTION, recipe, 5)
    with document.bias_span(RIVER, 6.0):
        biased = document.ask(QUESTION, recipe, 5)
    with document.move_span(MILL):
        moved = document.ask(QUESTION, recipe, 5)
    with document.bias_span(RIVER, 6.0, sequence=1), document.move_span(MILL, sequence=3):
        results = document.ask_many([QUESTION] * 5, recipe, 5)
    expected_results = [unedited, biased, unedited, moved, unedited]
    assert results == expected_results and biased.answer != unedited.answer
    assert abs(moved.rounds[0].relevance - unedited.rounds[0].relevance).max() > 1e-4
    for result, expected in zip(results, expected_results, strict=True):
        assert_close(result.rounds[-1].relevance, expected.rounds[-1].relevance, 1e-5)


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("recipe", [RECIPE, Recipe(top_k=1, selector=select_by_relevance), Recipe.focused(heads=HEADS)])
def test_hooks_see_index_in_question_list_in_every_phase(recipe, batched, monkeypatch):
    monkeypatch.setattr(Document, "question_batch_size", 2)
    document = read_document()

    def ask_with_hook(questions, get_scale):
        def scale_residual(residual, hook):
            return residual * get_scale(hook.ctx["sequence"])[:, None]

        with document.backbone.hooks(fwd_hooks=[(RESIDUAL, scale_residual)], batched=batched):
            return document.ask_many(questions, recipe, 4)

    results = ask_with_hook([QUESTION] * 3, lambda sequence: 1.0 - sequence * 0.8)
    assert len({result.answer for result in results}) == 3
    for index, result in enumerate(results):
        (expected,) = ask_with_hook([QUESTION], lambda sequence, index=index: 1.0 - (sequence + index) * 0.8)
        assert result == expected
        assert_close(result.rounds[-1].relevance, expected.rounds[-1].relevance, 1e-5)


def test_shared_block_reuses_nothing_across_edits():
    document = read_document()
    with document.bias_span(RIVER, 6.0):
        expected = document.replay(QUESTION, RECIPE)
    with document.share_kv_cache():
        unedited = document.replay(QUESTION, RECIPE)
        with document.bias_span(RIVER, 6.0):
            assert document.replay(QUESTION, RECIPE) == expected != unedited
        assert document.replay(QUESTION, RECIPE) == unedited


def test_calls_that_cannot_apply_edit_raise(tmp_path):
    document = read_document()
    with document.bias_span(MILL, 1.0):
        for call in (
            lambda: document.save(tmp_path / "document.safetensors"),
            lambda: document.prefill_variant(document.ids),
            lambda: document.ask(QUESTION, Recipe.focused(heads=HEADS)),
        ):
            with pytest.raises(InputError, match="would ignore the move_span or bias_span"):
                call()
    with document.bias_span(MILL, 1.0, sequence=2):
        for call in (lambda: document.logprob(QUESTION, ANSWER), lambda: document.ask_many([QUESTION] * 2, RECIPE)):
            with pytest.raises(InputError, match="sequence=2"):
                call()
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        *(("bias_span", (MILL, bias), "bias must be") for bias in (math.nan, math.inf, 1e39, "3", torch.ones(()))),
        ("bias_span", (MILL, 1.0, [(3, 0)]), "Head 3-0 is out of range"),
        ("bias_span", (MILL, 1.0, (0, 1)), "pair of integers"),
        ("bias_span", (MILL, 1.0, 2), "heads must be"),
        ("bias_span", (MILL, 1.0, None, -1), "sequence must be"),
        ("bias_span", (Span(0, 5, "Other"), 1.0), "span is not a slice.*Other"),
        ("bias_span", (Span(3, 3, ""), 1.0), "span is empty"),
        *(("move_span", (MILL, distance), "distance must be") for distance in (-1, 10_000, 1.5, None)),
        ("move_span", (MILL.text,), "span is not a slice"),
        ("move_span", (FERRY,), "overlaps"),
        ("bias_span", (Span.of(TEXT, MILL.start, FERRY.start + 3), 1.0), "overlaps"),
    ],
)
def test_invalid_edit_is_rejected_on_entry(method, arguments, message):
    document = read_document()
    with document.move_span(FERRY), pytest.raises(InputError, match=message), getattr(document, method)(*arguments):
        pass
    assert not document.has_interventions


def test_model_without_rope_can_bias_but_not_move():
    backbones = {
        "learned positions": tiny_models.get_backbone("gpt2"),
        "No layer": tiny_models.build_backbone("smollm3", no_rope_layers=[0, 0, 0]),
    }
    for message, backbone in backbones.items():
        document = backbone.read(TEXT)
        with pytest.raises(InputError, match=message):
            document.move_span(MILL)
        with pytest.raises(InputError, match=message):
            document.logits(QUESTION, [EvidenceCopy(MILL, position="original")])
        with document.bias_span(MILL, -math.inf):
            assert document.relevance(QUESTION, recipe=RECIPE)[document.positions(MILL)].sum() == 0
