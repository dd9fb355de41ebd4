"""Forward and backward hooks on hook points, in plain passes and on documents."""

import pytest
import torch
from transformer_lens import ActivationCache, HookedRootModule

from recontext import InputError, Recipe
from tests.helpers import tiny_models
from tests.helpers.tiny_models import assert_close, run_eager_reference

families = pytest.mark.parametrize("family", tiny_models.FAMILIES)
IDS = list(range(10, 60))
RECIPE = Recipe(heads=tiny_models.HEADS, top_k=2)


def perturb_activation(activation, hook):
    return activation * (1.5 + torch.rand(activation.shape, generator=torch.Generator().manual_seed(0)))


def compute_logprob(document, question="Who swept it?"):
    return float(document.logprob(question, "Oslo"))


@pytest.mark.parametrize("family", ["llama", "gemma3", "granite-4", "gpt2", "gpt-neox"])
def test_cached_activations_match_eager(family):
    backbone = tiny_models.get_backbone(family)
    reference = run_eager_reference(backbone, IDS)
    logits, cache = backbone.run_with_cache(IDS)
    assert isinstance(backbone, HookedRootModule) and isinstance(cache, ActivationCache)
    assert_close(logits, reference.logits)
    for layer in range(backbone.cfg.n_layers):
        assert_close(cache["resid_pre", layer], reference.hidden_states[layer])
        assert_close(cache["pattern", layer], reference.attentions[layer], 1e-5)
        assert_close(cache["attn_scores", layer].softmax(-1), reference.attentions[layer], 1e-5)
        assert_close(
            cache["resid_pre", layer] + cache["attn_out", layer] + cache["mlp_out", layer], cache["resid_post", layer]
        )
    assert_close(backbone.ln_final(cache["resid_post", -1]), reference.hidden_states[-1])


@pytest.mark.parametrize("family", ["llama", "gemma3", "granite-4"])
def test_activation_cache_decompositions_sum_to_total(family):
    backbone = tiny_models.get_backbone(family)
    logits, cache = backbone.run_with_cache(IDS)
    assert_close(cache.logit_attrs(cache.decompose_resid(), 17).sum(0), logits[..., 17])
    assert_close(cache.stack_head_results().sum(0), sum(cache["attn_out", layer] for layer in range(3)))
    assert_close(backbone.unembed(cache.accumulated_resid(apply_ln=True)[-1]), logits)
    probe = torch.nn.Linear(32, 1)
    probe(cache["resid_post", 1]).sum().backward()  # an inference-mode tensor would refuse this
    assert probe.weight.grad.abs().sum() > 0


@families
def test_edit_at_each_hook_point_changes_logits_only_while_active(family):
    backbone = tiny_models.get_backbone(family)
    document = backbone.read(tiny_models.make_item("needle", length=60).context)
    clean_logprob = compute_logprob(document)
    for name in backbone.hook_dict:
        with backbone.hooks(fwd_hooks=[(name, perturb_activation)]):
            assert abs(compute_logprob(document) - clean_logprob) > 1e-5, name
    assert compute_logprob(document) == clean_logprob


def test_hooks_during_read_persist_in_document():
    backbone = tiny_models.get_backbone()
    text = tiny_models.make_item().context
    hooks = [("blocks.0.hook_mlp_out", lambda x, hook: 2 * x)]
    clean_document = backbone.read(text)
    with backbone.hooks(fwd_hooks=hooks):
        document = backbone.read(text)
        ids = document.token_ids("Who?")
        answer = document.prompt.answer_ids("Oslo")
        expected_logprob = (
            backbone(ids + answer)[0, len(ids) - 1 : -1].log_softmax(-1)[range(len(answer)), answer].mean()
        )
        assert_close(compute_logprob(document, "Who?"), expected_logprob)
        assert abs(compute_logprob(clean_document, "Who?") - expected_logprob) > 1e-3
    length = len(document.ids)

    def scale_document_tokens(x, hook):
        return torch.where(hook.ctx["positions"][:, None] < length, 2 * x, x)

    with backbone.hooks(fwd_hooks=[("blocks.0.hook_mlp_out", scale_document_tokens)]):
        expected = backbone(document.token_ids("Who?"))[:, length:]
    assert_close(document.logits("Who?"), expected)
    assert not torch.allclose(clean_document.logits("Who?"), expected, atol=1e-3)


@pytest.mark.parametrize(
    "point", ["attn.hook_v", "attn.hook_rot_k", "mlp.hook_post", "hook_resid_mid", "attn.hook_result"]
)
def test_hook_patches_span_inside_multi_chunk_document(point):
    backbone = tiny_models.get_backbone()
    item = tiny_models.make_item(length=1100)  # longer than a prefill chunk
    name = f"blocks.0.{point}"
    clean_document = backbone.read(item.context)
    evidence_positions = clean_document.positions(item.evidence[0])

    def scale_evidence(x, hook):
        assert len(hook.ctx["positions"]) == x.shape[1]
        x[
            :, (hook.ctx["positions"] >= evidence_positions.start) & (hook.ctx["positions"] < evidence_positions.stop)
        ] *= -3

    with backbone.hooks(fwd_hooks=[(name, scale_evidence)]):
        patched = backbone.read(item.context)
        expected = backbone(clean_document.token_ids(item.question))[:, len(clean_document.ids) :]
    assert_close(patched.logits(item.question), expected)
    assert not torch.allclose(clean_document.logits(item.question), expected, atol=1e-3)


def test_pattern_hook_skips_prefill_and_changes_selection():
    backbone, item = tiny_models.get_backbone(), tiny_models.make_item()
    query_counts = []
    prompt = backbone.read(item.context).prompt

    def attend_to_gold(pattern, hook):
        query_counts.append(pattern.shape[2])
        forced = torch.zeros_like(pattern)
        forced[..., prompt.get_positions(item.evidence[0])[1]] = 1
        return forced

    with backbone.hooks(fwd_hooks=[(lambda name: name.endswith("pattern"), attend_to_gold)]):
        result = backbone.read(item.context).ask(item.question, Recipe(1, 1, heads=tiny_models.HEADS), max_new_tokens=1)
    assert result.rounds[0].evidence == list(item.evidence)
    assert 0 < max(query_counts) < len(prompt.prefix.ids)


def test_document_run_with_cache_returns_one_cache_per_round():
    backbone, item = tiny_models.get_backbone(), tiny_models.make_item()
    document = backbone.read(item.context)
    result, caches = document.run_with_cache(item.question, RECIPE, max_new_tokens=1)
    for pool, cache in zip([[], *(replay_round.pool for replay_round in result.rounds)], caches, strict=True):
        suffix = document.prompt.build_suffix(item.question, pool).ids
        reference = run_eager_reference(backbone, document.prompt.prefix.ids + suffix)
        assert_close(cache["resid_pre", 2], reference.hidden_states[2][:, -len(suffix) :])
        assert_close(cache["pattern", 2], reference.attentions[2][:, :, -len(suffix) :], 1e-5)


@pytest.mark.parametrize("name", ["blocks.0.hook_v", "blocks.0.attn", lambda name: name.endswith("hook_attn_in")])
def test_unknown_hook_point_error_lists_valid_names(name):
    backbone = tiny_models.get_backbone()
    for call in (
        lambda: backbone.run_with_hooks(IDS, fwd_hooks=[(name, perturb_activation)]),
        lambda: backbone.add_hook(name, perturb_activation),
        lambda: backbone.run_with_cache(IDS, names_filter=name),
        lambda: backbone.read("A note.").run_with_cache("What?", RECIPE, name),
    ):
        with pytest.raises(InputError, match=r"hook point.*blocks\.N\.attn\.hook_z"):
            call()
    assert not backbone.get_hooked_points()


def test_hook_on_replaced_module_raises_error():
    backbone = tiny_models.build_backbone()
    backbone.model.model.layers[1].mlp = torch.nn.Identity()
    with pytest.raises(InputError, match=r"blocks\.1\.hook_mlp_out could not run"):
        backbone.run_with_hooks(IDS, fwd_hooks=[("blocks.1.hook_mlp_out", perturb_activation)])


def test_hook_context_has_positions_phase_and_round():
    backbone, item = tiny_models.get_backbone(), tiny_models.make_item()
    hook_calls = []

    def record_context(x, hook):
        assert len(hook.ctx["positions"]) == x.shape[1]
        hook_calls.append(
            (hook.ctx["phase"], hook.ctx["round"], int(hook.ctx["positions"][0]), int(hook.ctx["positions"][-1]) + 1)
        )

    with backbone.hooks(fwd_hooks=[("hook_embed", record_context)]):
        document = backbone.read(item.context)
        result = document.ask(item.question, RECIPE, max_new_tokens=2)
    start = len(document.ids)
    ends = [
        len(document.token_ids(item.question, pool))
        for pool in [[], *(replay_round.pool for replay_round in result.rounds)]
    ]
    assert hook_calls == [
        ("document", 0, 0, start),
        ("readout", 0, start, ends[0]),
        ("readout", 1, start, ends[1]),
        ("answer", 2, start, ends[2]),
        ("decode", 2, ends[2], ends[2] + 1),
    ]


@families
def test_suffix_gradients_match_hf_autograd(family):
    backbone, item = tiny_models.get_backbone(family), tiny_models.make_item(length=120)
    document, steering = backbone.read(item.context), torch.zeros(32, requires_grad=True)
    with backbone.gradients(), backbone.hooks(fwd_hooks=[("blocks.0.hook_resid_post", lambda x, hook: x + steering)]):
        document.logprob(item.question, "Oslo harbour", item.evidence).backward()
    assert all(weight.grad is None and weight.requires_grad for weight in backbone.model.parameters())
    ids, answer = document.token_ids(item.question, item.evidence), document.prompt.answer_ids("Oslo harbour")
    is_suffix = (torch.arange(len(ids + answer)) >= len(document.ids))[:, None]
    with backbone.layers[0].parts.block.register_forward_hook(lambda _, inputs, x: x + is_suffix * steering):
        logits = backbone.model(torch.tensor([ids + answer])).logits[0, len(ids) - 1 : -1]
    (expected,) = torch.autograd.grad(logits.log_softmax(-1)[range(len(answer)), answer].mean(), steering)
    assert expected.norm() > 1e-3
    assert_close(steering.grad, expected, 1e-5)
    assert not document.logprob(item.question, "Oslo").requires_grad


@pytest.mark.parametrize("family", ["llama", "granite-4"])
def test_backward_hooks_run_at_every_hook_point(family):
    backbone, gradients = tiny_models.get_backbone(family), {}
    with backbone.hooks(
        bwd_hooks=[(lambda name: True, lambda gradient, hook: gradients.update({hook.name: gradient}))]
    ):
        backbone(IDS)[0, -1, 17].backward()
    assert gradients.keys() == set(backbone.resolve_hook_names(None))
    reference = backbone.model(torch.tensor([IDS]), output_hidden_states=True)
    embed_gradient, mlp_gradient = torch.autograd.grad(reference.logits[0, -1, 17], reference.hidden_states[:2])
    assert_close(gradients["hook_embed"], embed_gradient, 1e-5)
    assert_close(gradients["blocks.0.hook_mlp_out"], mlp_gradient, 1e-5)
