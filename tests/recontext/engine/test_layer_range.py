"""`start_at_layer` and `stop_at_layer` of a plain pass. test_transformer_lens.py compares them with the bridge."""

import pytest
import torch

from recontext import InputError
from tests.helpers import tiny_models

IDS = torch.tensor([[10, 11, 12, 10], [20, 21, 22, 23]])
RESIDUAL = torch.ones(2, 4, 32)


def double_in_place(activation, hook):
    activation *= 2


@pytest.mark.parametrize("family", tiny_models.ALL_FAMILIES)
def test_stopping_then_starting_equals_whole_pass(family):
    backbone = tiny_models.get_backbone(family)
    logits, cache = backbone.run_with_cache(IDS, lambda name: "hook_resid" in name)
    residual = backbone(IDS, stop_at_layer=1)
    assert torch.equal(residual, cache["resid_pre", 1])
    assert torch.equal(backbone(IDS, stop_at_layer=backbone.cfg.n_layers), cache["resid_post", -1])
    if backbone.parts.architecture.is_additive:
        tiny_models.assert_close(backbone(residual, start_at_layer=1), logits, 1e-5)
    else:
        with pytest.raises(InputError, match="start_at_layer=1 has no meaning"):
            backbone(residual, start_at_layer=1)


def test_stop_at_layer_skips_later_layers():
    backbone = tiny_models.get_backbone()
    initial_count = backbone.token_layer_count
    backbone(IDS, stop_at_layer=1)
    assert backbone.token_layer_count - initial_count == IDS.shape[1]


def test_hooks_run_only_inside_range():
    backbone, names = tiny_models.get_backbone(), []
    hooks = [(lambda name: name.endswith("resid_pre"), lambda _, hook: names.append(hook.name))]
    backbone.run_with_hooks(RESIDUAL, fwd_hooks=hooks, start_at_layer=1, stop_at_layer=-1)
    assert names == ["blocks.1.hook_resid_pre", "blocks.2.hook_resid_pre"]
    _, cache = backbone.run_with_cache(RESIDUAL, lambda name: name.endswith("hook_z"), start_at_layer=-1)
    assert list(cache) == ["blocks.2.attn.hook_z"]


def test_in_place_hook_leaves_input_residual_unchanged():
    backbone, residual = tiny_models.get_backbone(), RESIDUAL.clone()
    hooks = [("blocks.1.hook_resid_pre", double_in_place)]
    output = backbone.run_with_hooks(residual, fwd_hooks=hooks, start_at_layer=1, stop_at_layer=1)
    assert torch.equal(output, 2 * RESIDUAL) and torch.equal(residual, RESIDUAL)


def test_gradient_reaches_input_residual():
    backbone = tiny_models.get_backbone()
    _, cache = backbone.run_with_cache(IDS, "blocks.1.hook_resid_pre", incl_bwd=True, return_type="loss")
    residual = cache["blocks.1.hook_resid_pre"].clone().requires_grad_()
    with backbone.gradients():
        backbone.loss_fn(backbone(residual, start_at_layer=1), IDS).backward()
    assert residual.grad.abs().max() > 1e-3
    tiny_models.assert_close(residual.grad, cache["blocks.1.hook_resid_pre_grad"], 1e-6)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (IDS, {"stop_at_layer": 4}, "stop_at_layer must be an integer from -3 to 3, got 4"),
        (IDS, {"stop_at_layer": 1.0}, "got 1.0"),
        (RESIDUAL, {"start_at_layer": 3}, "start_at_layer must be an integer from -3 to 2, got 3"),
        (RESIDUAL, {"start_at_layer": 2, "stop_at_layer": 1}, "must not come before"),
        (IDS, {"start_at_layer": 1}, r"\[batch, position, 32\], got torch.int64 \[2, 4\]"),
        ("The mill.", {"start_at_layer": 1}, "got str"),
        (torch.ones(1, 1, 32).expand(1, 10**6, 32), {"start_at_layer": 1}, "context window"),
        (RESIDUAL, {"start_at_layer": 1, "return_type": "loss"}, "needs token ids"),
        (IDS, {"stop_at_layer": 1, "fwd_hooks": [("blocks.1.hook_mlp_out", double_in_place)]}, "cannot run"),
        (RESIDUAL, {"start_at_layer": 1, "fwd_hooks": [("hook_embed", double_in_place)]}, "hook_embed cannot run"),
    ],
)
def test_invalid_range_or_input_is_rejected(inputs, options, message):
    with pytest.raises(InputError, match=message):
        tiny_models.get_backbone().run_with_hooks(inputs, **options)


def test_cache_rejects_name_outside_range():
    with pytest.raises(InputError, match=r"blocks\.2\.hook_mlp_out cannot run"):
        tiny_models.get_backbone().run_with_cache(IDS, ["hook_embed", "blocks.2.hook_mlp_out"], stop_at_layer=1)
