"""Sweeps by part and position, and path patching, against eager Hugging Face with torch hooks or an edited cache."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from probes.sweeps import Asked, ablate_heads, ablate_layers, differentiate_gate, patch_heads, patch_layers, patch_paths
from recontext import Backbone, EvidenceCopy, InputError
from recontext.engine import Patch, PatchRunner, prefix_state
from recontext.engine.cache.annotated_tokens import scale_copy_gates
from recontext.engine.hardware.batch_limits import get_batch_limits
from tests.helpers import tiny_models
from tests.helpers.edited_reference import EditedReference
from tests.helpers.intervention_cases import ANSWER, FERRY, MILL, QUESTION, RIVER, TEXT, read_document
from tests.helpers.tiny_models import assert_close

CACHED_MILL = EvidenceCopy(MILL, keys="cached", values="cached")


@pytest.fixture(autouse=True)
def _use_small_batches(monkeypatch):
    monkeypatch.setattr(
        prefix_state, "get_batch_limits", lambda device: replace(get_batch_limits(device), suffix_tokens=600)
    )


def build_prompts(family):
    """Return a prompt, and a source with the same suffix after a longer document."""
    backbone = tiny_models.get_backbone(family)
    texts = TEXT, TEXT + "\n\nOlaf Berg built the mill in 1902."
    return [Asked(backbone.read(text), QUESTION, [MILL]) for text in texts]


def compute_logprob(asked):
    return float(asked.document.logprob(asked.question, ANSWER, asked.pool))


def get_positions(asked, at):
    suffix = asked.document.build_suffix(asked.question, asked.pool)
    indices = {"copy": suffix.copies[0], "question": suffix.question, "last": [len(suffix.ids) - 1]}[at]
    return [len(asked.document.ids) + index for index in indices]


def score_answer(logits, answer_ids):
    return logits[0, -len(answer_ids) :].log_softmax(-1)[range(len(answer_ids)), answer_ids].mean()


def run_eager(asked, edits=()):
    """Return the answer's log-probability. Each edit is (module, "input" or "output", an in-place function)."""
    answer_ids = asked.document.prompt.answer_ids(ANSWER)
    token_ids = asked.document.token_ids(asked.question, asked.pool) + answer_ids[:-1]

    def apply_edit(side, edit, module, inputs, output=None):
        edit((inputs[0] if side == "input" else output)[0])

    with ExitStack() as stack:
        for module, side, edit in edits:
            register = module.register_forward_pre_hook if side == "input" else module.register_forward_hook
            stack.enter_context(register(partial(apply_edit, side, edit)))
        return score_answer(tiny_models.run_eager_reference(asked.document.backbone, token_ids).logits, answer_ids)


def record_eager(asked, module, side, edits=()):
    recordings = []
    run_eager(asked, [*edits, (module, side, lambda tensor: recordings.append(tensor.clone()))])
    return recordings[0]


def locate_part(asked, layer, part):
    attention = asked.document.backbone.model.model.layers[layer].self_attn
    return (attention.o_proj, "input") if part == "z" else (getattr(attention, f"{part}_proj"), "output")


def overwrite_head(positions, head, values, tensor):
    """Set one head's columns of `tensor` [position, width] at `positions` to those of `values` [token, width]."""
    columns = slice(head.start, head.stop)
    tensor[positions, columns] = values[:, columns]


def get_head_columns(asked, layer, head):
    d_head = asked.document.backbone.layers[layer].attn.parts.d_head
    return range(head * d_head, (head + 1) * d_head)


@pytest.mark.parametrize(
    ("family", "part", "at"),
    [
        *(("llama", part, "copy") for part in "qkvz"),
        ("qwen3-yarn", "k", "copy"),
        ("smollm3", "k", "question"),
        ("gemma2", "v", "question"),
        ("gpt-oss", "q", "last"),
        ("lfm2", "k", "question"),
    ],
)
def test_patch_heads_matches_eager_hooks(family, part, at):
    asked, source = build_prompts(family)
    if at != "copy":
        source = source._replace(pool=[RIVER, FERRY])
    result = patch_heads(asked, source, ANSWER, part=part, at=at)
    assert result.effects.shape[1] == (2 if part in "kv" else 4) and abs(result.effects).max() > 5e-4
    assert_close(result.logprob, run_eager(asked))
    for layer in asked.document.backbone.attention_layers:
        module, side = locate_part(asked, layer, part)
        values = record_eager(source, module, side)[get_positions(source, at)]
        for head, effect in enumerate(result.effects[layer]):
            edit = partial(overwrite_head, get_positions(asked, at), get_head_columns(asked, layer, head), values)
            assert_close(effect, run_eager(asked, [(module, side, edit)]) - result.logprob, 1e-5)


@pytest.mark.parametrize("mean", [False, True])
@pytest.mark.parametrize("part", "qkv")
def test_ablate_heads_at_ranges_matches_eager_hooks(part, mean):
    asked, _ = build_prompts("llama")
    copy_range = asked.document.get_copy_positions(QUESTION, asked.pool)[0]
    result = ablate_heads(asked, ANSWER, mean, part=part, at=[copy_range, range(-3, -1), -1])
    length = len(asked.document.token_ids(QUESTION, asked.pool))
    positions = [*copy_range, *range(length - 3, length)]
    module, side = locate_part(asked, 1, part)
    values = mean * record_eager(asked, module, side)[positions].mean(0, keepdim=True)
    for head, effect in enumerate(result.effects[1]):
        edit = partial(overwrite_head, positions, get_head_columns(asked, 1, head), values)
        assert_close(effect, run_eager(asked, [(module, side, edit)]) - result.logprob, 1e-5)
    assert abs(result.effects[1]).max() > 1e-3


@pytest.mark.parametrize(("part", "name"), [("k", "keys"), ("v", "values")])
def test_patch_heads_into_cached_copy_matches_edited_cache(part, name):
    document = read_document()
    backbone, answer_ids = document.backbone, document.prompt.answer_ids(ANSWER)
    asked = Asked(document, QUESTION, [CACHED_MILL])
    token_ids, original = document.token_ids(QUESTION, asked.pool), document.positions(MILL)
    (copy,) = document.get_copy_positions(QUESTION, asked.pool)
    source = asked._replace(pool=[EvidenceCopy(MILL, **{"keys": "cached", "values": "cached", name: "computed"})])
    result = patch_heads(asked, source, ANSWER, part=part, at="copy")

    computed = EditedReference(backbone, token_ids[: copy.stop])
    shifted = EditedReference(backbone, document.ids, copy.start - original.start)
    for layer, group in np.ndindex(result.effects.shape):
        reference = EditedReference(backbone, token_ids[: copy.stop])
        reference.overwrite_cache("keys", copy.start, shifted, original)
        reference.overwrite_cache("values", copy.start, computed, original)
        computed_slots = getattr(computed.cache.layers[layer], name)[:, group, copy.start :]
        getattr(reference.cache.layers[layer], name)[:, group, copy.start :] = computed_slots
        expected = score_answer(reference.feed_tokens(token_ids[copy.stop :] + answer_ids[:-1]).logits, answer_ids)
        assert_close(result.effects[layer, group], expected - result.logprob, 1e-5)
    assert abs(result.effects).max() > 1e-3


def test_patch_layers_reads_edited_keys_and_values_of_source():
    document = tiny_models.build_backbone(num_hidden_layers=1).read(TEXT)
    asked = Asked(document, QUESTION, [EvidenceCopy(MILL, gate=3.0)])
    source = asked._replace(pool=[EvidenceCopy(MILL, position="original", gate=3.0)])
    result = patch_layers(asked, source, ANSWER, "k", at="copy")
    assert_close(result.logprob + result.effects[0], compute_logprob(source), 1e-5)
    assert abs(result.effects[0]) > 1e-3


@pytest.mark.parametrize("batched", [None, False, True])
def test_sweep_respects_edited_copies_span_edits_and_hooks(batched):
    document = read_document()
    backbone, passes = document.backbone, []
    pool = [EvidenceCopy(RIVER, position="original", gate=2.0), CACHED_MILL, FERRY]
    asked = Asked(document, QUESTION, pool)
    start = document.get_copy_positions(QUESTION, pool)[0].start + 2  # The fork lies inside an edited copy.
    positions = range(start, len(document.token_ids(QUESTION, pool)))

    def add_by_position(z, hook):
        passes.append(len(hook.ctx["positions"]))
        return z + 0.3 * hook.ctx["positions"].sin()[:, None, None]

    def zero_head(head, z, hook):
        z[:, positions.start - len(document.ids) : positions.stop - len(document.ids), head] = 0

    with ExitStack() as stack:
        stack.enter_context(document.move_span(RIVER, 2))
        stack.enter_context(document.bias_span(MILL, 2.0))
        if batched is not None:
            stack.enter_context(backbone.hooks(fwd_hooks=[("blocks.0.attn.hook_z", add_by_position)], batched=batched))
        result = ablate_heads(asked, ANSWER, at=positions)
        assert len(passes) == {None: 0, False: 13, True: 5}[batched]
        assert_close(result.logprob, compute_logprob(asked), 1e-5)
        for head in range(4):
            with backbone.hooks(fwd_hooks=[("blocks.1.attn.hook_z", partial(zero_head, head))]):
                assert_close(result.effects[1, head], compute_logprob(asked) - result.logprob, 1e-5)
        for part in "kz":  # A hook at the patched point must not be applied twice.
            assert abs(patch_heads(asked, asked, ANSWER, part=part).effects).max() < 1e-5
    assert abs(result.logprob - compute_logprob(asked._replace(pool=[RIVER, MILL, FERRY]))) > 1e-3


@pytest.mark.parametrize("family", ["gpt2", "gemma4-shared", "gemma4-moe"])
def test_key_ablation_covers_learned_positions_and_reused_keys(family):
    asked, source = build_prompts(family)
    backbone = asked.document.backbone
    assert abs(patch_heads(asked, asked, ANSWER, part="k", at="copy").effects).max() < 1e-5
    assert abs(patch_heads(asked, source, ANSWER, part="k", at="copy").effects[-1]).max() > 1e-5
    positions = get_positions(asked, "copy")

    def zero_scores(scores, hook):
        scores[..., positions] = torch.where(scores[..., positions].isinf(), -torch.inf, 0.0)

    result = ablate_layers(asked, ANSWER, "k", at="copy")
    with backbone.hooks(fwd_hooks=[("blocks.2.attn.hook_attn_scores", zero_scores)]):
        assert_close(result.effects[2], compute_logprob(asked) - result.logprob, 1e-5)


def compute_eager_path_effect(asked, source, sender, receivers, part, at, through_mlps):
    """Add the sender's change to the receivers' residual stream by hand, and patch the projections that result."""
    blocks, (layer, head) = asked.document.backbone.model.model.layers, sender
    positions, columns = get_positions(asked, at), list(get_head_columns(asked, layer, head))
    projection, _ = locate_part(asked, layer, "z")
    source_z = record_eager(source, projection, "input")[get_positions(source, at)]
    z_change = source_z - record_eager(asked, projection, "input")[positions]
    change = z_change[:, columns] @ projection.weight[:, columns].T
    edits = []
    for index in range(layer, max(receivers)[0] + 1):
        norm = blocks[index].input_layernorm
        for receiver_head in (head for receiver_layer, head in receivers if receiver_layer == index > layer):
            module, side = locate_part(asked, index, part)
            values = module(norm(record_eager(asked, norm, "input")[positions] + change))
            group = receiver_head if part == "q" else receiver_head // 2
            edit = partial(overwrite_head, positions, get_head_columns(asked, index, group), values)
            edits.append((module, side, edit))
        if through_mlps:
            norm, mlp = blocks[index].post_attention_layernorm, blocks[index].mlp
            residual = record_eager(asked, norm, "input")[positions]
            change = change + mlp(norm(residual + change)) - mlp(norm(residual))
    return run_eager(asked, edits) - run_eager(asked)


@pytest.mark.parametrize(
    ("family", "part", "at", "receivers", "through_mlps"),
    [
        ("llama", "q", "last", [(2, 1)], False),
        ("llama", "k", "copy", [(2, 3)], False),
        ("qwen3", "v", "copy", [(2, 0)], True),
        ("smollm3", "q", "last", [(1, 0), (2, 2), (2, 3)], True),
    ],
)
@torch.no_grad()
def test_patch_paths_matches_eager_residual_arithmetic(family, part, at, receivers, through_mlps):
    asked, source = build_prompts(family)
    if at == "last":
        source = source._replace(question="Who ran the ferry?", pool=[FERRY])
    result = patch_paths(asked, source, ANSWER, receivers, part, at=at, through_mlps=through_mlps)
    for sender in np.ndindex(2, 4):
        expected = compute_eager_path_effect(asked, source, sender, receivers, part, at, through_mlps)
        assert_close(result.effects[sender], expected, 5e-6)
    assert abs(result.effects).max() > 2e-4 and not result.effects[2].any()


@pytest.mark.parametrize("family", ["glm4", "olmo2", "granite", "gpt-neox", "qwen3.5"])
def test_patch_paths_matches_hook_on_query_input(family):
    asked, source = build_prompts(family)
    backbone = asked.document.backbone
    first_layer, last_layer = backbone.attention_layers[0], backbone.attention_layers[-1]
    result = patch_paths(asked, source, ANSWER, [(last_layer, 1)])
    z_name, output_name = f"blocks.{first_layer}.attn.hook_z", f"blocks.{first_layer}.hook_attn_out"

    def record_activation(prompt, name, hooks=()):
        recordings = []
        with backbone.hooks(fwd_hooks=[*hooks, (name, lambda activation, hook: recordings.append(activation))]):
            compute_logprob(prompt)
        return recordings[0]

    def patch_sender(z, hook):
        z[:, :, 2] = source_z[:, :, 2]

    def add_change(residuals, hook):
        residuals[:, :, 1] += change

    source_z = record_activation(source, z_name)
    change = record_activation(asked, output_name, [(z_name, patch_sender)]) - record_activation(asked, output_name)
    with backbone.hooks(fwd_hooks=[(f"blocks.{last_layer}.attn.hook_q_input", add_change)]):
        assert_close(result.effects[first_layer, 2], compute_logprob(asked) - result.logprob, 3e-6)
    assert abs(result.effects[first_layer, 2]) > 2e-5


def test_hybrid_sweep_keeps_gate_of_copy():
    document = tiny_models.get_backbone("qwen3.5").read(TEXT)
    suffix, answer_ids = document.build_suffix(QUESTION, [MILL, FERRY]), document.prompt.answer_ids(ANSWER)
    gated_ids = scale_copy_gates(suffix.ids, suffix.copies, 5.0)
    runner = PatchRunner(document, gated_ids, answer_ids, suffix.copies[1])
    logprob, effects = runner.compute_effects([[Patch("blocks.1.attn.hook_z", 0.0, head)] for head in range(4)])

    def zero_head(z, hook):
        z[:, list(suffix.copies[1]), 3] = 0

    assert_close(logprob, differentiate_gate(Asked(document, QUESTION, [MILL, FERRY]), ANSWER, 5.0).value, 1e-5)
    with document.backbone.hooks(fwd_hooks=[("blocks.1.attn.hook_z", zero_head)]):
        assert_close(effects[3], document.compute_logprobs([gated_ids], [answer_ids])[0] - logprob, 1e-5)
    assert abs(effects[3]) > 1e-4


def test_bfloat16_sweeps_and_gate_approximate_float32():
    results = []
    for dtype in (torch.float32, torch.bfloat16):
        backbone = Backbone(tiny_models.build_model().to(dtype), tiny_models.build_tokenizer())
        asked = Asked(backbone.read(TEXT), QUESTION, [CACHED_MILL])
        ablated = ablate_heads(asked, ANSWER, mean=True, part="k")
        results.append((ablated.effects, differentiate_gate(asked, ANSWER, 3.0).terms))
    for expected, actual in zip(*results, strict=True):
        assert np.linalg.norm(actual - expected) < 0.2 * np.linalg.norm(expected)


def test_sweeps_reject_invalid_parts_positions_and_receivers():
    asked = Asked(read_document(), QUESTION, [MILL])
    vanilla, other = asked._replace(pool=()), asked._replace(pool=[RIVER])
    two_copies, swapped = asked._replace(pool=[MILL, RIVER]), asked._replace(pool=[RIVER, MILL])
    calls_by_message = {
        "part must be": lambda: ablate_heads(asked, ANSWER, part="keys"),
        "at must be 'copy'.*'copies'": lambda: ablate_heads(asked, ANSWER, at="copies"),
        "non-empty range": lambda: ablate_heads(asked, ANSWER, at=range(0)),
        "got .*Span": lambda: ablate_heads(asked, ANSWER, at=[MILL]),
        "To edit the document": lambda: ablate_heads(asked, ANSWER, at=asked.document.positions(MILL)),
        "position 9999": lambda: ablate_heads(asked, ANSWER, at=9999),
        "more than once": lambda: ablate_heads(asked, ANSWER, at=[-1, range(-2, 0)]),
        "either at or last": lambda: ablate_heads(asked, ANSWER, last=1, at="copy"),
        "pool of source is empty": lambda: patch_heads(asked, vanilla, ANSWER, at="copy"),
        "The selection has": lambda: patch_heads(asked, other, ANSWER, at="copy"),
        "The copies have": lambda: patch_heads(two_copies, swapped, ANSWER, at="copy"),
        "Pass source_at": lambda: patch_heads(asked, vanilla, ANSWER, at=len(asked.document.ids)),
        "source must be Asked": lambda: patch_heads(asked, QUESTION, ANSWER),
        "list of \\(layer, head\\)": lambda: patch_paths(asked, asked, ANSWER, (2, 1)),
        "receivers has \\(0, 1\\)": lambda: patch_paths(asked, asked, ANSWER, [(0, 1)]),
        "receivers has \\(2, 4\\)": lambda: patch_paths(asked, asked, ANSWER, [(2, 4)]),
    }
    for message, call in calls_by_message.items():
        with pytest.raises(InputError, match=message):
            call()
    with asked.document.bias_span(MILL, 1.0, sequence=2), pytest.raises(InputError, match="sequence=2"):
        ablate_heads(asked, ANSWER)


def test_source_at_aligns_copies_at_different_indices():
    asked = Asked(read_document(), QUESTION, [MILL])
    source = asked._replace(pool=[MILL, RIVER])
    copy = source.document.get_copy_positions(QUESTION, source.pool)[0]
    assert abs(patch_heads(asked, source, ANSWER, part="v", at="copy", source_at=copy).effects).max() < 1e-5
    assert abs(patch_heads(asked, source, ANSWER, part="v", at=copy).effects).max() > 1e-3
