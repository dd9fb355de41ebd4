"""Hook points, weights and TransformerLens's own tools, against `TransformerBridge` on the same weights."""

from contextlib import contextmanager
from functools import cache

import pytest
import torch
from transformer_lens import head_detector, patching
from transformer_lens.model_bridge.sources import build_bridge_from_module
from transformer_lens.tools.analysis import interchange
from transformer_lens.tools.analysis.attribution_patching import EdgeAttributionConfig, attribution_patch

from recontext import Backbone, InputError
from tests.helpers import tiny_models
from tests.helpers.tiny_models import assert_close

CLEAN, CORRUPT = torch.tensor([[10, 11, 12, 10], [20, 21, 22, 23]]), torch.tensor([[10, 31, 12, 40], [20, 41, 22, 23]])
DAS_POINT, LAST_POSITIONS = "blocks.1.hook_resid_post", torch.tensor([3, 3])
BRIDGE_FAMILIES = ["llama", "qwen3", "gemma3", "granite", "gpt2", "gpt-neox", "olmo2", "phi3"]
families = pytest.mark.parametrize("family", BRIDGE_FAMILIES)
two_families = pytest.mark.parametrize("family", ["llama", "gpt2"])


@cache
def get_bridge(family):
    hf_model = tiny_models.build_model(family)
    bridge = build_bridge_from_module(
        hf_model,
        type(hf_model).__name__,
        hf_config=hf_model.config,
        tokenizer=tiny_models.build_tokenizer(),
        dtype=torch.float32,
        device="cpu",
    )
    bridge.set_use_attn_result(True)
    return bridge.eval()


def apply_to_both(family, function):
    """Return `function` of the backbone, and of the bridge."""
    with torch.no_grad():
        return function(tiny_models.get_backbone(family)), function(get_bridge(family))


def is_gated_query(family, name):
    """Return whether the bridge's activation at `name` has each head's gate as an extra head."""
    return family == "qwen3.5" and name.endswith("hook_q")


def compute_metric(logits):
    return logits[:, -1, 17].mean()


@pytest.mark.parametrize("family", [*BRIDGE_FAMILIES, "qwen3.5", "lfm2"])
def test_activations_match_bridge(family):
    (logits, activations), (bridge_logits, bridge_activations) = apply_to_both(
        family, lambda model: model.run_with_cache(CLEAN)
    )
    assert_close(logits, bridge_logits)
    assert len(activations) >= 3 * 17
    for name, activation in activations.items():
        if name.endswith("hook_attn_out") and int(name.split(".")[1]) not in activations.model.attention_layers:
            continue  # the bridge has only the mixer's hook_out
        expected = bridge_activations[name]
        if is_gated_query(family, name):
            expected = expected[:, :, ::2]
        assert_close(activation.clamp(min=-1e4), expected.clamp(min=-1e4))


def scale_unevenly(activation, hook):
    """Scale each element by a seeded random factor, since a norm would cancel a uniform one."""
    return activation * (1.5 + torch.rand(activation.shape, generator=torch.Generator().manual_seed(0)))


def scale_bridge_queries(activation, hook):
    """Apply `scale_unevenly` to the queries in the bridge's gated `hook_q`, and leave the gates unchanged."""
    edited = activation.clone()
    edited[:, :, ::2] = scale_unevenly(activation[:, :, ::2], hook)
    return edited


@pytest.mark.parametrize("family", [*BRIDGE_FAMILIES, "qwen3.5", "lfm2"])
def test_edit_at_each_hook_point_matches_bridge(family):
    backbone = tiny_models.get_backbone(family)
    clean_logits = backbone(CLEAN)
    # In the bridge, an edit of hook_resid_mid reaches the MLP but leaves the residual stream unchanged.
    for name in backbone.resolve_hook_names(lambda name: "blocks.1" in name and "resid_mid" not in name):
        bridge_hook = scale_bridge_queries if is_gated_query(family, name) else scale_unevenly
        with torch.no_grad():
            actual = backbone.run_with_hooks(CLEAN, fwd_hooks=[(name, scale_unevenly)])
            expected = get_bridge(family).run_with_hooks(CLEAN, fwd_hooks=[(name, bridge_hook)])
        assert torch.allclose(actual, expected, atol=2e-4), name
        assert not torch.allclose(actual, clean_logits, atol=1e-3), name


@contextmanager
def enable_input_points(*models):
    for model in models:
        model.set_use_split_qkv_input(True)
        model.set_use_hook_mlp_in(True)
    try:
        yield
    finally:
        for model in models:
            model.set_use_split_qkv_input(False)
            model.set_use_hook_mlp_in(False)


@families
def test_input_points_match_bridge_in_value_edit_and_gradient(family):
    backbone, bridge = tiny_models.get_backbone(family), get_bridge(family)
    names = [f"blocks.1.attn.hook_{letter}_input" for letter in "qkv"] + ["blocks.1.hook_mlp_in"]
    with enable_input_points(bridge):
        for name in names:
            actual, expected = apply_to_both(
                family, lambda model, name=name: model.run_with_hooks(CLEAN, fwd_hooks=[(name, scale_unevenly)])
            )
            assert_close(actual, expected)
            assert not torch.allclose(actual, backbone(CLEAN), atol=1e-3), name
        actual, expected = (
            model.run_with_cache(CLEAN, names_filter=[*names, "hook_embed"], incl_bwd=True, return_type="loss")[1]
            for model in (backbone, bridge)
        )
    for name in actual:
        assert actual[name].abs().max() > 0
        assert_close(actual[name], expected[name], 2e-5)
    assert torch.equal(backbone.run_with_cache(CLEAN, names)[0], backbone(CLEAN))


def test_filters_select_input_points_only_when_enabled():
    backbone = tiny_models.get_backbone()
    default_names = set(backbone.run_with_cache(CLEAN)[1])
    with backbone.hooks(fwd_hooks=[(lambda name: "1.attn.hook_v" in name, scale_unevenly)]):
        assert backbone.get_hooked_points() == {"blocks.1.attn.hook_v"}
    with pytest.raises(InputError, match=r"set_use_split_qkv_input\(True\)"):
        backbone.run_with_cache(CLEAN, lambda name: name.endswith("hook_k_input"))
    with enable_input_points(backbone):
        added_names = set(backbone.run_with_cache(CLEAN)[1]) - default_names
    expected_points = {"hook_q_input", "hook_k_input", "hook_v_input", "hook_mlp_in"}
    assert {name.rpartition(".")[2] for name in added_names} == expected_points


def patch_direct_path(model, component="q"):
    clean_cache, corrupt_cache = (model.run_with_cache(tokens)[1] for tokens in (CLEAN, CORRUPT))
    return patching.get_act_patch_direct_path(
        model, CORRUPT, clean_cache, corrupt_cache, compute_metric, 0, 1, component, verbose=False
    )


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "gpt-neox", "phi3"])
@pytest.mark.parametrize("component", "qkv")
def test_direct_path_patching_matches_bridge(family, component):
    actual, expected = apply_to_both(family, lambda model: patch_direct_path(model, component))
    assert_close(actual, expected, 2e-5)
    assert actual[1:].std() > 1e-3
    assert not tiny_models.get_backbone(family).cfg.use_split_qkv_input


def test_direct_path_patching_from_all_sources_matches_bridge():
    def run(model):
        caches = (model.run_with_cache(tokens)[1] for tokens in (CLEAN, CORRUPT))
        return patching.get_act_patch_direct_path_all_sources(model, CORRUPT, *caches, compute_metric, "v", False)

    actual, expected = apply_to_both("llama", run)
    assert_close(actual, expected, 2e-5)
    assert actual[0, :, 1].std() > 1e-3


@pytest.mark.parametrize(
    ("family", "cause"),
    [
        ("gemma3", "ln1_post"),
        ("olmo2", "ln1_post"),
        ("granite", "scales its attention output by 0.3"),
        ("lfm2", "has no `attn`"),
    ],
)
def test_direct_path_patching_error_gives_cause(family, cause):
    with pytest.raises(ValueError, match=cause):
        patch_direct_path(tiny_models.get_backbone(family))


def test_edge_attribution_patching_matches_bridge():
    config = EdgeAttributionConfig(granularity="edge")
    actual, expected = (
        attribution_patch(model, CLEAN, CORRUPT, compute_metric, config=config).edge_scores
        for model in (tiny_models.get_backbone("gpt2"), get_bridge("gpt2"))
    )
    assert_close([actual[edge] for edge in expected], list(expected.values()))
    assert max(map(abs, actual.values())) > 0.01


def make_task_logits(model):
    return lambda tokens: model(tokens)[:, -1, [17, 18]]


@pytest.mark.parametrize("family", ["llama", "gpt2", "lfm2"])
def test_interchange_gradient_matches_bridge(family):
    def compute_basis_gradient(model):
        basis = interchange.random_basis(32, 4, seed=0).requires_grad_()
        task_logits, options = make_task_logits(model), {"positions": LAST_POSITIONS}
        sources = interchange.collect_activations(model, DAS_POINT, CORRUPT, task_logits, **options)
        swap = interchange.SubspaceInterchange(basis)
        logits = interchange.run_with_intervention(model, DAS_POINT, swap, CLEAN, sources, task_logits, **options)
        return torch.autograd.grad(logits.sum(), basis)[0]

    actual = compute_basis_gradient(tiny_models.get_backbone(family))
    assert actual.abs().max() > 0.01
    assert_close(actual, compute_basis_gradient(get_bridge(family)), 2e-5)


@pytest.mark.parametrize("family", ["llama", "gpt2", "lfm2"])
def test_fit_das_matches_bridge(family):
    def fit(model):
        positions = {"base_positions": LAST_POSITIONS, "source_positions": LAST_POSITIONS}
        targets, task_logits = torch.tensor([0, 1]), make_task_logits(model)
        # Adam turns round-off in the zero gradient of rotations within the subspace into steps of size lr.
        return interchange.fit_das(
            model, DAS_POINT, CLEAN, CORRUPT, targets, task_logits, rank=4, epochs=5, lr=1e-3, **positions
        )

    backbone = tiny_models.get_backbone(family)
    actual, expected = fit(backbone), fit(get_bridge(family))
    assert_close(actual.losses, expected.losses)
    assert_close(actual.basis @ actual.basis.T, expected.basis @ expected.basis.T)
    assert actual.losses[-1] < actual.losses[0] - 1e-3
    assert not backbone(CLEAN).requires_grad


@pytest.mark.parametrize("family", [*BRIDGE_FAMILIES, "lfm2"])
@pytest.mark.parametrize("layer", [0, 1, -1, 3])
def test_stop_at_layer_matches_bridge(family, layer):
    (residual, activations), (expected, bridge_activations) = apply_to_both(
        family, lambda model: model.run_with_cache(CLEAN, stop_at_layer=layer)
    )
    assert_close(residual, expected)
    for name in ("hook_embed", "blocks.0.hook_resid_post", "blocks.2.hook_mlp_out", "ln_final.hook_scale"):
        assert (name in activations) == (name in bridge_activations), name


@families
def test_start_at_layer_matches_bridge(family):
    residual = torch.randn(2, 4, 32, generator=torch.Generator().manual_seed(0))
    assert_close(*apply_to_both(family, lambda model: model(residual, start_at_layer=1)))


def test_zeroing_hook_result_equals_zeroing_hook_z():
    def zero_head(x, hook):
        x[:, :, 2] = 0

    for family in ("gemma3", "granite", "gpt2"):
        run = tiny_models.get_backbone(family).run_with_hooks
        result, z = (run(CLEAN, fwd_hooks=[(f"blocks.1.attn.hook_{name}", zero_head)]) for name in ("result", "z"))
        assert_close(result, z)
        assert not torch.allclose(z, run(CLEAN), atol=1e-3)


@two_families
@pytest.mark.parametrize("sweep", ["get_act_patch_block_every", "get_act_patch_attn_head_all_pos_every"])
def test_patching_sweeps_match_bridge(family, sweep):
    def run(model):
        return getattr(patching, sweep)(model, CORRUPT, model.run_with_cache(CLEAN)[1], compute_metric)

    actual, expected = apply_to_both(family, run)
    assert_close(actual, expected)
    assert actual.std() > 0.01


@two_families
def test_activation_cache_methods_match_bridge(family):
    def call_cache_methods(model):
        _, activations = model.run_with_cache(CLEAN)
        return [
            activations.logit_lens(incl_mid=True).values,
            activations.accumulated_resid(incl_mid=True, apply_ln=True),
            activations.decompose_resid(layer=2, mlp_input=True, apply_ln=True),
            activations.get_full_resid_decomposition(pos_slice=-1, apply_ln=True),
            activations.apply_slice_to_batch_dim(1).stack_head_results(),
        ]

    for actual, expected in zip(*apply_to_both(family, call_cache_methods), strict=True):
        assert_close(actual, expected)


@two_families
def test_head_detector_and_attribution_patching_match_bridge(family):
    text, backbone = "The mill. The mill. The mill.", tiny_models.get_backbone(family)
    actual = head_detector.detect_head(backbone, text, "induction_head")
    assert_close(actual, head_detector.detect_head(get_bridge(family), text, "induction_head"))
    actual, expected = (
        attribution_patch(model, CLEAN, CORRUPT, compute_metric).node_scores for model in (backbone, get_bridge(family))
    )
    assert_close([actual[node] for node in expected], list(expected.values()))
    assert max(map(abs, actual.values())) > 0.01


@families
def test_loss_gradients_match_bridge(family):
    names = tiny_models.get_backbone(family).resolve_hook_names(
        lambda name: name.endswith(("_q", "_v", "pattern", "mlp.hook_post"))
    )
    actual, expected = (
        model.run_with_cache(CLEAN, names_filter=names, incl_bwd=True, return_type="loss")[1]
        for model in (tiny_models.get_backbone(family), get_bridge(family))
    )
    for name in names:
        assert actual[f"{name}_grad"].abs().max() > 0
        assert_close(actual[f"{name}_grad"], expected[f"{name}_grad"], 1e-5)


@families
def test_weights_match_bridge(family):
    names = ["W_Q", "W_K", "W_V", "W_O", "W_in", "W_out", "W_E", "W_U", "b_U"]
    names += ["b_Q", "b_K", "b_V", "b_O", "b_in", "b_out"] if family.startswith("gpt") else ["W_gate"]
    for name in names + ["W_pos"] * (family == "gpt2"):
        assert_close(*apply_to_both(family, lambda model, name=name: getattr(model, name)))
    assert_close(*apply_to_both(family, lambda model: torch.stack([model.QK.AB, model.OV.AB])))


def test_loss_head_labels_and_dict_cache_match_bridge():
    assert_close(*apply_to_both("llama", lambda model: model(CLEAN, return_type="loss", loss_per_token=True)))
    actual, expected = apply_to_both("llama", lambda model: model.all_head_labels)
    assert actual == expected
    assert type(tiny_models.get_backbone().run_with_cache(CLEAN, return_cache_object=False)[1]) is dict


def test_weights_include_unmerged_adapter():
    adapted = tiny_models.add_lora(tiny_models.build_model(), "v_proj", "down_proj")
    backbone = Backbone(adapted, tiny_models.build_tokenizer())
    unmerged_weights = backbone.W_V, backbone.W_out
    merged = Backbone(adapted.merge_and_unload(), tiny_models.build_tokenizer())
    assert_close(unmerged_weights[0], merged.W_V)
    assert_close(unmerged_weights[1], merged.W_out)
    assert not torch.allclose(unmerged_weights[0], tiny_models.get_backbone().W_V, atol=1e-2)


def test_token_conversions_match_bridge():
    backbone, texts = tiny_models.get_backbone(), ["The mill by the river.", "A mill."]
    for convert in (
        lambda model: model.to_tokens(texts[0]).tolist(),
        lambda model: model.to_tokens(texts[0], prepend_bos=False).tolist(),
        lambda model: model.to_str_tokens(texts),
        lambda model: model.to_string(CLEAN),
        lambda model: model.to_single_str_token(300),
        lambda model: model.get_token_position(" the", texts[0], mode="last"),
    ):
        actual, expected = apply_to_both("llama", convert)
        assert actual == expected
    short_logits = backbone(texts[1])
    assert_close(backbone(texts)[1:, : short_logits.shape[1]], short_logits)
    assert backbone.to_tokens("mill " * 3000).shape[1] > backbone.cfg.n_ctx
    for invalid_call in (
        lambda: backbone.to_tokens(texts, padding_side="left"),
        lambda: backbone(texts, return_type="loss"),
    ):
        with pytest.raises(InputError, match="padding"):
            invalid_call()


def test_pos_slice_uses_position_axis_of_each_hook_point():
    backbone = tiny_models.get_backbone()
    (_, full_cache), (_, sliced_cache) = (
        backbone.run_with_cache(CLEAN[:, :3]),
        backbone.run_with_cache(CLEAN[:, :3], pos_slice=-1),
    )
    for name, activation in sliced_cache.items():
        axis = 2 if name.endswith(("scores", "pattern")) else 1
        assert torch.equal(activation.squeeze(), full_cache[name].select(axis, -1).squeeze()), name
