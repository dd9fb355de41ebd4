"""Models with recurrent layers. test_architectures.py also compares them with the Hugging Face model."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from experiments.measuring import measure_items
from experiments.plan.catalogue import METHODS, PROBES, build_measures
from probes.interventions import ablate, block_attention
from probes.sweeps import Asked, ablate_layers
from recontext import Backbone, HeadSet, InputError, Recipe
from recontext.engine import CopyEdit, GenerationState, annotate_copy
from recontext.engine.attention.readout import Readout
from recontext.engine.cache import recurrent_state
from recontext.engine.context import Context
from recontext.engine.forward import prefill
from recontext.engine.hardware import batch_limits
from tests.helpers import tiny_models
from tests.helpers.tiny_models import assert_close, run_eager_reference

parametrize_hybrids = pytest.mark.parametrize("family", ["qwen3.5", "lfm2"])
ITEM = tiny_models.make_item(length=150)
ANSWER = "Oslo harbour"
HEADS = [(1, 0), (3, 2)]
TOKEN_IDS = torch.randint(3, tiny_models.VOCABULARY_SIZE, (90,), generator=torch.Generator().manual_seed(0)).tolist()


def compute_hf_logprob(document):
    answer = document.prompt.answer_ids(ANSWER)
    logits = document.backbone.model(torch.tensor([document.token_ids(ITEM.question) + answer[:-1]])).logits
    return logits[0, -len(answer) :].log_softmax(-1)[range(len(answer)), answer].mean()


@parametrize_hybrids
@pytest.mark.parametrize(("prefix_length", "chunk_size"), [(0, 1), (1, 1), (7, 2), (81, 40)])
def test_chunked_prefill_matches_hf_logits(family, prefix_length, chunk_size, monkeypatch):
    monkeypatch.setattr(
        recurrent_state, "get_batch_limits", lambda device: replace(batch_limits.get_batch_limits(device), mlp_rows=13)
    )
    backbone = tiny_models.get_backbone(family)
    cache = prefill.prefill_prefix(backbone, TOKEN_IDS[:prefix_length], chunk_size=chunk_size)
    context = Context(backbone, TOKEN_IDS[:prefix_length], cache=cache)
    expected_logits = run_eager_reference(backbone, TOKEN_IDS).logits[0]
    with context.share_kv_cache():
        for end in (90, prefix_length + 1, 85):
            assert_close(
                context.observe_suffixes([TOKEN_IDS[prefix_length:end]])[0].logits[0], expected_logits[end - 1]
            )


@parametrize_hybrids
def test_cursor_branches_from_recurrent_snapshot(family):
    backbone = tiny_models.get_backbone(family)
    context, expected_logits = Context(backbone, TOKEN_IDS[:80]), run_eager_reference(backbone, TOKEN_IDS).logits[0]
    cursor, _ = context.create_cursor(TOKEN_IDS[80:88], Readout(HEADS, [{-1: 1.0}]))
    cursor.append_token(torch.tensor([5]))
    assert_close(
        backbone.unembed(cursor.append_token(torch.tensor(TOKEN_IDS[88:89])).final_state)[0], expected_logits[88]
    )
    stateless_context = Context(backbone, TOKEN_IDS[:80], cache=replace(context.prefill(), snapshots={}))
    assert not torch.allclose(
        stateless_context.observe_suffixes([TOKEN_IDS[80:81]])[0].logits[0], expected_logits[80], atol=1e-2
    )


@parametrize_hybrids
def test_saved_document_and_cache_directory_restore_recurrent_state(family, tmp_path):
    backbone = tiny_models.get_backbone(family)
    document = backbone.read(ITEM.context)
    document.save(tmp_path / "book.safetensors")
    assert torch.equal(backbone.open(tmp_path / "book.safetensors").logits("Who?"), document.logits("Who?"))
    original_cache = prefill.prefill_prefix(backbone, TOKEN_IDS, cache_dir=tmp_path / "cache", chunk_size=30)
    (last_chunk_path,) = (tmp_path / "cache").glob("*/60.safetensors")
    last_chunk_path.unlink()
    for uncached_count in (30, 0):
        initial_count = backbone.token_layer_count
        restored_cache = prefill.prefill_prefix(backbone, TOKEN_IDS, cache_dir=tmp_path / "cache", chunk_size=30)
        assert backbone.token_layer_count - initial_count <= (uncached_count + 8) * backbone.cfg.n_layers * bool(
            uncached_count
        )
        torch.testing.assert_close(restored_cache.snapshots, original_cache.snapshots, atol=0, rtol=0)


@parametrize_hybrids
def test_ask_many_matches_hf_generate(family):
    document, recipe = tiny_models.get_backbone(family).read(ITEM.context), Recipe(heads=HEADS, top_k=2)
    questions = [ITEM.question, ITEM.question + " And when?"]
    for question, result in zip(questions, document.ask_many(questions, recipe, 4), strict=True):
        ids = torch.tensor([document.token_ids(question, result.rounds[-1].pool)])
        expected_ids = document.backbone.model.generate(ids, max_new_tokens=4, do_sample=False)[0, ids.shape[1] :]
        assert result.answer and result.answer == document.backbone.tokens.decode(expected_ids.tolist()).strip()


@parametrize_hybrids
@pytest.mark.parametrize("prefix_length", [0, 40])
def test_branching_replies_share_passes_and_match_hf_model(family, prefix_length):
    backbone, prefix = tiny_models.get_backbone(family), TOKEN_IDS[:prefix_length]
    # A duplicate, a suffix that ends inside another, branches of equal and unequal lengths, and a separate root.
    suffixes = [[5, 6, 7, 8], [5, 6, 7, 8], [5, 6], [5, 6, 9, 10], [5, 11, 12, 13, 14, 15], [16]]
    gold, budgets = [20, 21, 22], [2, 4, 1, 5, 0, 3]
    replies = [GenerationState(backbone.tokens, budget) for budget in budgets]
    context, passes = Context(backbone, prefix), []
    context.prefill()
    with backbone.hooks(fwd_hooks=[("hook_embed", lambda x, hook: passes.append(x.shape[1]))], batched=True):
        context.generate_replies([context.mark_sequence(ids, 0) for ids in suffixes], replies, [[gold]] * len(suffixes))
    assert passes == [12 + 2 * 5, 4, 3, 2, 1]
    for suffix, reply, budget in zip(suffixes, replies, budgets, strict=True):
        logits = run_eager_reference(backbone, prefix + suffix + reply.ids).logits[0, prefix_length + len(suffix) - 1 :]
        assert reply.ids == logits[:budget].argmax(-1).tolist()
        logprobs = run_eager_reference(backbone, prefix + suffix + gold[:-1]).logits[0, -3:].log_softmax(-1)
        assert reply.logprob == pytest.approx(float(logprobs[range(3), gold].mean()), abs=2e-4)


@parametrize_hybrids
def test_gated_copies_in_one_batch_match_separate_passes(family):
    context = Context(tiny_models.get_backbone(family), TOKEN_IDS[:40])
    suffixes = [[5, *annotate_copy([6, 7], CopyEdit(2, gate=gate)), 8, 9] for gate in (0.0, 30.0)] + [[5, 6, 7, 8, 9]]
    logits = [observation.logits for observation in context.observe_suffixes(suffixes)]
    assert not torch.allclose(logits[0], logits[1], atol=1e-3)
    for suffix, actual in zip(suffixes, logits, strict=True):
        assert_close(actual, context.observe_suffixes([suffix])[0].logits)


@parametrize_hybrids
def test_hooks_and_gradients_match_hf_model(family):
    backbone = Backbone(tiny_models.build_model(family), tiny_models.build_tokenizer())
    with torch.inference_mode():
        document = backbone.read(ITEM.context)
    steering, hf_steering = (torch.full((32,), 0.1, requires_grad=True) for _ in range(2))
    name = f"blocks.0.{backbone.parts.architecture.recurrence.name}.hook_out"
    with backbone.gradients(), backbone.hooks(fwd_hooks=[(name, lambda x, hook: x + steering)]):
        actual = document.logprob(ITEM.question, ANSWER)
    with backbone.hooks(fwd_hooks=[(name, lambda x, hook: 2 * x)]):
        doubled_logprob = backbone.read(ITEM.context).logprob(ITEM.question, ANSWER)

    def steer_suffix(_, inputs, output):
        return output + hf_steering * (torch.arange(output.shape[1]) >= len(document.ids))[:, None]

    mixer = backbone.parts.blocks[0].mixer
    with mixer.register_forward_hook(steer_suffix):
        expected = compute_hf_logprob(document)
    with mixer.register_forward_hook(lambda _, inputs, output: 2 * output):
        assert_close(doubled_logprob, compute_hf_logprob(document).detach())
    (actual + expected).backward()
    assert_close(actual.detach(), expected.detach())
    assert_close(steering.grad, hf_steering.grad, 1e-5)
    assert steering.grad.abs().max() > 1e-2


def test_recurrent_layers_have_no_heads():
    backbone = tiny_models.get_backbone("lfm2")
    document = backbone.read(ITEM.context)
    sweep_input = Asked(document, ITEM.question)
    for table in (
        document.attribution(ITEM.question, ANSWER).scores,
        ablate_layers(sweep_input, ANSWER, "attn.hook_z").effects,
    ):
        assert [bool(np.any(row)) for row in table] == [False, True, False, True, False]
    assert ablate_layers(sweep_input, ANSWER).effects.all()
    for invalid_call in (
        lambda: document.ask(ITEM.question, Recipe(heads=[(2, 0)])),
        lambda: ablate(backbone, [(2, 0)]),
        lambda: block_attention(backbone, [2], [5], 1),
        lambda: backbone.run_with_cache(TOKEN_IDS, "blocks.2.attn.hook_z"),
    ):
        with pytest.raises(InputError, match=r"attention: 1, 3|only in 1, 3"):
            invalid_call()
    with pytest.raises(InputError, match=r"blocks\[1\].attn.W_Q"):
        _ = backbone.QK


def test_all_methods_and_probes_run_on_hybrid(monkeypatch):
    monkeypatch.setattr("recontext.backbone._PROFILED_ITEMS", 2)
    backbone = Backbone(tiny_models.build_model("qwen3.5"), tiny_models.build_tokenizer())
    methods = [name for name in METHODS if name not in ("amem", "embedding", "rerank")]  # These need a second model.
    measures = build_measures(methods=methods, probes=list(PROBES))
    records = list(measure_items(backbone.read(ITEM.context), [replace(ITEM, max_new_tokens=2)], measures))
    assert {record.name for record in records} == {*methods, *PROBES}
    failures = {record.name: record.error for record in records if record.failed}
    assert "recurrent layers" in failures.pop("gain_prediction") and not failures
    assert {layer for layer, _ in backbone.head_set.heads} <= {1, 3}


def test_head_profiling_skips_recurrent_layers(cli, tmp_path):
    model_directory = tiny_models.save_model(tmp_path / "model", "lfm2")
    output_path = tmp_path / "heads.json"
    data_flags = ["--data", "builtin:needle", "--length", 120, "--limit", 3]
    cli("heads", "--model", model_directory, *data_flags, "--out", output_path)
    head_set = HeadSet.load(output_path)
    assert sorted(head_set.heads) == [(layer, head) for layer in (1, 3) for head in range(4)]
    assert {row["of"] for row in head_set.details["overlap"]} == {8}


def test_bench_times_sweeps_and_rejects_hf_baseline(cli, tmp_path):
    arguments = ["bench", "--model", tiny_models.save_model(tmp_path, "lfm2"), "--tokens", 200, "--repeats", 1]
    assert "sweep of 8 heads" in cli(*arguments, "--sweeps")
    with pytest.raises(SystemExit, match="is a hybrid, so the Hugging Face baseline cannot"):
        cli(*arguments)
