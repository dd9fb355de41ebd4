"""The paper's three model configs at 128K tokens, traced through the CUDA path on the `meta` device."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module

from experiments.bench.cost_model import CostModel
from experiments.bench.dry_run import JobSize
from experiments.bench.intervention_cases import INTERVENTION_CASES
from experiments.bench.model_configs import SHAPES, build_random_backbone
from experiments.bench.workload import Workload, generate_document_text
from experiments.methods import amem, embedding, reranker
from experiments.plan.catalogue import METHODS, PROBES
from probes.sweeps import Asked, patch_layers
from recontext import Backbone, Document, EvidenceCopy, InputError, Recipe, Wording
from recontext.engine.attention.readout import Readout
from recontext.engine.context import Context
from recontext.engine.model.hooked_model import HookedModel
from recontext.engine.model.spec import ModelSpec
from recontext.text.spans import split_sentences
from tests.helpers import tiny_models
from tests.helpers.meta_device_trace import create_trace

MEMORY_LIMIT = 72e9
META = torch.device("meta")
MODEL_NAMES = [name.partition("/")[2] for name in SHAPES]
FUSED_KERNELS = {"cudnn", "flash", "flash by segment"}
# The trace's fake attention is flat, and DAC and A-MEM run one pass per stage or batch of notes, so these are reduced.
MEASURE_OPTIONS = {
    "selfelicit": {"threshold": 1.0},
    "dac": {"keep": 0.999},
    "amem": {"field_tokens": 1, "note_tokens": 64},
    "mechanism": {"arms": ["cached", "moved", "patched"]},
}


@cache
def get_document_text(token_count):
    return generate_document_text(build_meta_backbone("Qwen3-4B"), token_count)


def build_meta_backbone(name, **options):
    return build_random_backbone(ModelSpec(name, "meta", "bfloat16", **options))


@pytest.fixture(scope="module", params=MODEL_NAMES)
def traced_setup(request):
    """Prefill a document with one model config, and keep the trace active for the tests."""
    backbone = build_meta_backbone(request.param)
    workload = Workload.build(backbone, get_document_text(124_000), 100, new_tokens=2)
    with pytest.MonkeyPatch.context() as patch, create_trace(patch, backbone) as trace:
        document = backbone.read(workload.text, Wording.named("paper"))
        assert 120_000 < len(document.ids) < 131_072
        prefill = SimpleNamespace(peak_bytes=trace.peak_bytes, flops=trace.flops, passes=list(trace.passes))
        cost_model = CostModel.from_config(backbone.model.config, META, torch.bfloat16)
        yield SimpleNamespace(workload=workload, document=document, trace=trace, prefill=prefill, cost_model=cost_model)


def trace_measures(traced_setup, item_count=1, new_tokens=2, **measures):
    traced_setup.trace.reset_counters()
    traced_setup.workload.run_measures(
        traced_setup.document,
        [replace(item, max_new_tokens=new_tokens) for item in traced_setup.workload.items[:item_count]],
        **measures,
    )
    return traced_setup.trace


def test_prefill_is_fused_and_matches_cost_model(traced_setup):
    token_count, cost_model = len(traced_setup.document.ids), traced_setup.cost_model
    assert all(
        traced_pass.kernels.keys() <= FUSED_KERNELS and not traced_pass.sync_count
        for traced_pass in traced_setup.prefill.passes
    )
    assert traced_setup.prefill.flops == pytest.approx(cost_model.shape.estimate_prefill_flops(token_count), rel=0.01)
    estimate = (
        cost_model.weight_bytes
        + cost_model.compute_cache_bytes(token_count)
        + cost_model.estimate_activation_bytes(token_count, 0)
    )
    assert traced_setup.prefill.peak_bytes == pytest.approx(estimate, rel=0.05)


def test_batched_decoding_uses_flash_and_matches_cost_model(traced_setup):
    trace, layer_count = (
        trace_measures(traced_setup, 100, 3, methods=["recontext"]),
        traced_setup.cost_model.shape.layer_count,
    )
    decode_passes = [traced_pass for traced_pass in trace.passes if traced_pass.phase == "decode"]
    assert sum(traced_pass.row_count for traced_pass in decode_passes) == 200 and len(decode_passes) <= 8
    assert all(
        traced_pass.kernels == {"flash": layer_count, "flash by segment": layer_count} for traced_pass in decode_passes
    )
    assert not trace.mixed_device_operators and not any(traced_pass.sync_count for traced_pass in trace.passes)
    job_size = JobSize(100, 1, len(traced_setup.document.ids), ["recontext"])
    estimated_bytes = sum(job_size.estimate_memory(traced_setup.cost_model))
    assert 0.85 * estimated_bytes < trace.peak_bytes < 1.05 * estimated_bytes < MEMORY_LIMIT
    assert 0.5 < (traced_setup.prefill.flops + trace.flops) / job_size.estimate_flops(traced_setup.cost_model) < 1.5


@pytest.mark.parametrize("method", ["vanilla", "dysco"])
def test_decoding_step_synchronizes_once(traced_setup, method):
    baseline_sync_count = trace_measures(traced_setup, 2, 2, methods=[method]).sync_count
    sequential_reply_count = 2 if method == "dysco" else 1
    assert (
        trace_measures(traced_setup, 2, 4, methods=[method]).sync_count - baseline_sync_count
        == 2 * sequential_reply_count
    )


@pytest.mark.parametrize("name", [*METHODS, *PROBES])
def test_measure_fits_in_memory_and_stays_on_device(traced_setup, name, monkeypatch):
    embedder = SimpleNamespace(encode=lambda texts, **_: np.eye(4)[[len(text) % 4 for text in texts]])
    monkeypatch.setattr(embedding, "load_embedder", lambda name: embedder)
    cross_encoder = SimpleNamespace(score_texts=lambda question, texts, **_: np.array([len(text) for text in texts]))
    monkeypatch.setattr(reranker, "load_cross_encoder", lambda name: cross_encoder)
    monkeypatch.setattr(reranker.Reranker, "check_question", lambda *_: None)
    split_into_notes = amem.AMem.split_into_notes
    monkeypatch.setattr(
        amem.AMem, "split_into_notes", lambda method, document: split_into_notes(method, document)[:120]
    )
    if name == "second_hop":  # It skips an item with one gold passage.
        item = traced_setup.workload.items[0]
        chain_item = replace(item, evidence=(*item.evidence, split_sentences(item.context[:5000])[-2]))
        monkeypatch.setattr(traced_setup, "workload", replace(traced_setup.workload, items=[chain_item]))
    trace = trace_measures(
        traced_setup, **{"methods" if name in METHODS else "probes": [{"name": name} | MEASURE_OPTIONS.get(name, {})]}
    )
    assert trace.passes and trace.peak_bytes < MEMORY_LIMIT and not trace.mixed_device_operators
    assert not any(traced_pass.sync_count for traced_pass in trace.passes)
    decode_passes = [traced_pass for traced_pass in trace.passes if traced_pass.phase == "decode"]
    assert bool(decode_passes) == (name in (*METHODS, "mechanism"))
    if name not in ("dysco", "mechanism"):  # Their score biases and span edits need masks or materialised scores.
        assert all(traced_pass.kernels.keys() == {"flash"} for traced_pass in decode_passes)
    if name == "attnsharp":
        assert trace.peak_bytes == pytest.approx(
            sum(JobSize(1, 1, len(traced_setup.document.ids), [name]).estimate_memory(traced_setup.cost_model)),
            rel=0.05,
        )


@pytest.mark.parametrize("traced_setup", MODEL_NAMES[:1], indirect=True)
@pytest.mark.parametrize("case", INTERVENTION_CASES, ids=lambda case: case.name)
def test_intervention_is_fused_and_never_copies_the_cache(traced_setup, case):
    is_batched = "unbatched" not in case.name
    item_count = 12 if is_batched else 2
    resident_bytes = traced_setup.trace.live_bytes
    trace = trace_measures(traced_setup, item_count, methods=[case.method])
    assert not trace.mixed_device_operators and not any(traced_pass.sync_count for traced_pass in trace.passes)
    cache_bytes = traced_setup.cost_model.compute_cache_bytes(len(traced_setup.document.ids))
    assert trace.peak_bytes - resident_bytes < cache_bytes / 4
    decode_passes = [traced_pass for traced_pass in trace.passes if traced_pass.phase == "decode"]
    # Each edited copy is a segment of its own, so the limit on padded segments splits those cases into two batches.
    batch_count = 1 if is_batched and "replay" not in case.name else 2
    assert len(decode_passes) == batch_count
    assert sum(traced_pass.row_count for traced_pass in decode_passes) == item_count
    assert all(("flash by segment" in traced_pass.kernels) == is_batched for traced_pass in decode_passes)


@pytest.mark.parametrize("traced_setup", MODEL_NAMES[:1], indirect=True)
@pytest.mark.parametrize(("item_count", "operator_limit"), [(1, 62), (12, 65)])
def test_decoding_step_has_bounded_operator_count(traced_setup, item_count, operator_limit):
    operators = trace_measures(traced_setup, item_count, methods=["vanilla"]).passes[-1].operators
    # Each of a layer's four norms is eight operators on `meta`, which has no fused kernel for it.
    assert 40 < operators.total() / traced_setup.cost_model.shape.layer_count < operator_limit, operators


@pytest.mark.parametrize("traced_setup", MODEL_NAMES[:1], indirect=True)
@pytest.mark.parametrize("name", ["compression", "sampling", "gate and position", "patched keys"])
def test_other_intervention_fits_in_memory_and_stays_on_device(traced_setup, name, monkeypatch):
    create_generator = torch.Generator
    monkeypatch.setattr(torch, "Generator", lambda device=None: create_generator())  # `meta` has no generator.
    document, trace = traced_setup.document, traced_setup.trace
    sentence = document.prompt.candidates(128).spans[0]
    asked = Asked(document, "Who?", [EvidenceCopy(sentence, position="original", gate=0.5)])
    calls = {
        "compression": lambda: document.replay("Who?", Recipe(rounds=1, readout_compression=8)),
        "sampling": lambda: document.ask("Who?", Recipe(rounds=0), 2, temperature=0.7, top_p=0.9),
        "gate and position": lambda: document.ask("Who?", Recipe(rounds=0), 2, pool=asked.pool),
        "patched keys": lambda: patch_layers(asked, Asked(document, "Where?"), "Ada", "k", last=1),
    }
    trace.reset_counters()
    calls[name]()
    assert trace.passes and trace.peak_bytes < MEMORY_LIMIT and not trace.mixed_device_operators
    assert not any(traced_pass.sync_count for traced_pass in trace.passes)


def test_score_hooks_and_caches_fit_or_raise_before_allocating(traced_setup):
    document, trace, backbone = traced_setup.document, traced_setup.trace, traced_setup.document.backbone
    sentences, pattern = document.prompt.candidates(128).spans, "blocks.3.attn.hook_pattern"
    trace.reset_counters()
    with backbone.hooks(fwd_hooks=[(pattern, lambda x, hook: None)]):
        document.logprob("Who?", "Ada", sentences[:25])
        assert trace.passes[0].row_count > 500 and trace.peak_bytes < MEMORY_LIMIT
        with pytest.raises(InputError, match=r"hook_pattern, would take \d+\.\d GB.*block_attention"):
            document.logprob("Who?", "Ada", sentences[:150])
    assert trace.passes[1].row_count > 3000 and not trace.passes[1].kernels
    with pytest.raises(InputError, match=r"would take \d+\.\d GB.*names_filter"):
        document.run_with_cache("Who?", Recipe(rounds=1), max_new_tokens=1)
    _, caches = document.run_with_cache("Who?", Recipe(rounds=1), pattern, max_new_tokens=1)
    assert len(caches) == 2 and trace.peak_bytes < MEMORY_LIMIT


def test_hooked_256k_prefill_fits_in_memory(monkeypatch):
    backbone = build_meta_backbone("Qwen3-4B", yarn_factor=8.25)
    document = Document(backbone, get_document_text(124_000))
    ids, row_counts = (document.ids * 3)[: 256 * 1024], []
    with (
        create_trace(monkeypatch, backbone) as trace,
        backbone.hooks(fwd_hooks=[("blocks.9.hook_resid_post", lambda x, hook: row_counts.append(x.shape[1]))]),
    ):
        Context(backbone, ids).observe_suffixes([ids[:300]])
    assert row_counts == [256 * 1024, 300] and trace.peak_bytes < MEMORY_LIMIT


@pytest.mark.parametrize("family", ["qwen3.5", "lfm2"])
def test_hybrid_pass_does_not_synchronize(family, monkeypatch):
    backbone = Backbone(tiny_models.build_model(family).to(META, torch.bfloat16), tiny_models.build_tokenizer())
    with create_trace(monkeypatch, backbone) as trace:
        document = backbone.read(tiny_models.make_item().context)
        document.ask_many(["Who?", "Who left?"], Recipe(heads=[(1, 0)], rounds=1), max_new_tokens=3)
    assert {traced_pass.phase for traced_pass in trace.passes} == {"document", "readout", "answer", "decode"}
    assert not trace.mixed_device_operators and not any(traced_pass.sync_count for traced_pass in trace.passes)


def test_trace_detects_transfers_and_mixed_devices(monkeypatch):
    with create_trace(monkeypatch, tiny_models.get_backbone()) as trace:
        device_tensor = torch.empty(1000, device=META)
        device_tensor.sum().item(), device_tensor.cpu(), device_tensor[[1, 2]], torch.ones(3).to(META)
        with pytest.raises(RuntimeError):
            device_tensor + torch.ones(1000)
    assert (trace.sync_count, trace.mixed_device_operators) == (
        4,
        ["aten.add.Tensor"],
    ) and 4000 < trace.peak_bytes < 4100


def test_two_device_model_keeps_tensors_on_their_layer_device(monkeypatch):
    hf_model = tiny_models.build_model()
    for module in (*hf_model.model.layers[1:], hf_model.model.norm, hf_model.lm_head):
        add_hook_to_module(module.to(META), AlignDevicesHook(execution_device=META))
    model, devices = HookedModel(hf_model, tiny_models.build_tokenizer()), {}
    with create_trace(monkeypatch, model) as trace:
        context, suffixes = Context(model, range(3, 90)), [[5, 6, 7], [5, 9]]
        assert context.read_attention(suffixes, [Readout(model.all_heads, [{-1: 1.0}], mean=True)] * 2)[1].shape == (
            1,
            89,
        )
        with model.hooks(
            fwd_hooks=[(lambda name: "blocks.1" in name, lambda x, hook: devices.update({hook.name: x.device}))]
        ):
            context.observe_suffixes(suffixes)
    assert not trace.mixed_device_operators and len(devices) == 23 and set(devices.values()) == {META}
