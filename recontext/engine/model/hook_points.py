"""TransformerLens's tree of hook points over a Hugging Face model's modules, with the attributes its tools read."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from recontext.engine.model.architectures import ArchitectureSpec
from recontext.engine.model.lens_config import LensConfig
from recontext.engine.model.projections import Projection, get_execution_device, get_parameter_tensor
from recontext.engine.model.submodules import AttentionSubmodules, BlockSubmodules, MLPProjections, ModelSubmodules
from recontext.errors import InputError

HookVisitor = Callable[[HookPoint, Tensor], Tensor]
"""Runs a hook point's hooks on an activation, and returns the activation to continue with."""
SCORE_POINTS = ("hook_attn_scores", "hook_pattern")
"""The hook points whose activations are [batch, head, query, key], and so need attention to be materialized."""
_INTERCHANGE_MODULE = "transformer_lens.tools.analysis.interchange"


class SizedHookPoint(HookPoint):
    """A hook point with `width` values for each token, or for scores and patterns, for each token and key."""

    def __init__(self, width: int, is_float32: bool = False, position_dim: int = -2) -> None:
        super().__init__()
        self.width = width
        self.is_float32 = is_float32
        self.position_dim = position_dim

    def __call__(self, activation: Tensor) -> Tensor:
        """Run the forward hooks. The backward hooks later get this call's `ctx`, even if other passes ran since."""
        output = super().__call__(activation)
        if self._backward_hooks and output.requires_grad:
            forward_context = dict(self.ctx)
            output.register_hook(lambda _: self.ctx.update(forward_context))
        return output

    def has_interchange_hook(self) -> bool:
        """Return whether a forward hook is from TransformerLens's interchange tools, which train through it."""
        return any(getattr(handle.user_hook, "__module__", None) == _INTERCHANGE_MODULE for handle in self.fwd_hooks)

    def count_bytes(self, token_count: int, key_count: int, dtype: torch.dtype) -> int:
        """Return the size of the activation of `token_count` tokens, in a model whose weights are `dtype`."""
        value_count = token_count * self.width * (key_count if self.name.endswith(SCORE_POINTS) else 1)
        return value_count * (torch.float32 if self.is_float32 else dtype).itemsize


class HookedNorm(nn.Module):
    """A Hugging Face norm, computed in float32 as `subtract_mean(x) / compute_scale(x) * w + b`."""

    def __init__(self, hf_module: nn.Module, architecture: ArchitectureSpec, width: int) -> None:
        super().__init__()
        self.hf_module: Any
        # Not registered as a submodule, since `HookedRootModule.setup` would write a name into it.
        object.__setattr__(self, "hf_module", hf_module)
        self.centres = architecture.norm_centres or isinstance(hf_module, nn.LayerNorm)
        self.uses_rms_norm = not self.centres
        self._weight_offset = architecture.norm_offset
        self._width = width
        self.hook_scale = SizedHookPoint(1, is_float32=True)
        self.hook_normalized = SizedHookPoint(width, is_float32=True)

    @property
    def w(self) -> Tensor:
        """The effective weight, [d_model]. It is all ones for a norm with no weight, such as OLMo's."""
        weight = get_parameter_tensor(self.hf_module, "weight")
        return torch.ones(self._width) if weight is None else weight.float() + self._weight_offset

    @property
    def b(self) -> Tensor:
        """The bias, [d_model]. It is zero for a norm with no bias."""
        bias = get_parameter_tensor(self.hf_module, "bias")
        return torch.zeros_like(self.w) if bias is None else bias.float()

    # TransformerLens's tools use both spellings.
    weight = w
    bias = b

    def subtract_mean(self, x: Tensor) -> Tensor:
        """Return `x` [..., d_model] in float32, minus its mean unless this is an RMS norm."""
        x = x.float()
        return x - x.mean(-1, keepdim=True) if self.centres else x

    def compute_scale(self, x: Tensor) -> Tensor:
        """Return the divisor [..., 1] that normalizes `x` [..., d_model]."""
        epsilon = getattr(self.hf_module, "variance_epsilon", None) or getattr(self.hf_module, "eps", 1e-5)
        return (self.subtract_mean(x).square().mean(-1, keepdim=True) + epsilon).sqrt()

    def forward(self, x: Tensor, visit: HookVisitor = lambda _, activation: activation) -> Tensor:
        """Normalize `x` [..., d_model], and pass the scale and the normalized value through `visit`."""
        weight = get_parameter_tensor(self.hf_module, "weight")
        if weight is not None:
            x = x.to(weight.device)
        normalized = visit(self.hook_normalized, self.subtract_mean(x) / visit(self.hook_scale, self.compute_scale(x)))
        return normalized if weight is None else normalized * self.w + self.b


def _make_qkv_property(letter: str, attribute_name: str) -> Any:
    return property(lambda attention: getattr(attention.get_projection(letter), attribute_name))


class HookedAttention(nn.Module):
    """One attention layer. `W_Q`, `W_K` and `W_V` are [head, d_model, d_head], and their biases [head, d_head]."""

    def __init__(
        self, parts: AttentionSubmodules, post_norm: nn.Module | None, model_parts: ModelSubmodules, cfg: LensConfig
    ) -> None:
        super().__init__()
        architecture = model_parts.architecture
        self.parts = parts
        self.head_count = cfg.n_heads
        self._result_contribution_scale = model_parts.residual_multiplier  # `ActivationCache` reads this by name.
        self._post_norm: HookedNorm | None
        # Not registered as a submodule, since the block has this norm's hook points.
        object.__setattr__(self, "_post_norm", post_norm and HookedNorm(post_norm, architecture, cfg.d_model))
        query_width = cfg.n_heads * parts.d_head
        kv_width = parts.kv_head_count * parts.d_head
        for letter in parts.qkv:
            head_count = cfg.n_heads if letter == "q" else parts.kv_head_count
            self.add_module(f"hook_{letter}_input", SizedHookPoint(head_count * cfg.d_model, position_dim=-3))
        for letter in parts.qkv:
            width = query_width if letter == "q" else kv_width
            self.add_module(f"hook_{letter}", SizedHookPoint(width, position_dim=-3))
        if architecture.is_listed and architecture.rotary:
            self.hook_rot_q = SizedHookPoint(query_width, position_dim=-3)
            self.hook_rot_k = SizedHookPoint(kv_width, position_dim=-3)
        self.hook_attn_scores = SizedHookPoint(cfg.n_heads, is_float32=True)
        self.hook_pattern = SizedHookPoint(cfg.n_heads, is_float32=True)
        self.hook_z = SizedHookPoint(parts.output_projection.input_width, position_dim=-3)
        self.hook_result = SizedHookPoint(cfg.n_heads * cfg.d_model, is_float32=True, position_dim=-3)

    def get_projection(self, letter: str) -> Projection:
        """Return the projection for `letter`, which is "q", "k" or "v". Raise InputError if this layer has none."""
        if letter not in self.parts.qkv:
            raise InputError(
                f"{self.name} has no W_{letter.upper()}: it reuses another projection, "
                "or its architecture is not a tested one."
            )
        return self.parts.qkv[letter]

    W_Q = _make_qkv_property("q", "weight")
    W_K = _make_qkv_property("k", "weight")
    W_V = _make_qkv_property("v", "weight")
    b_Q = _make_qkv_property("q", "bias")
    b_K = _make_qkv_property("k", "bias")
    b_V = _make_qkv_property("v", "bias")

    @property
    def W_O(self) -> Tensor:
        """The output projection's weight, [head, d_head, d_model]."""
        return self.parts.output_projection.weight.unflatten(0, (self.head_count, -1))

    @property
    def b_O(self) -> Tensor:
        """The output projection's bias, [d_model]."""
        return self.parts.output_projection.bias

    def project_heads(self, z: Tensor) -> Tensor:
        """Apply each head's part of `W_O` to `z` [..., head, d_head]. Return float32 [..., head, d_model]."""
        weight = self.W_O.float()
        return torch.einsum("...hd,hdm->...hm", z.to(weight), weight)

    def compute_head_results(self, z: Tensor) -> Tensor:
        """Return each head's addition to the residual stream, [..., head, d_model], for `z` [..., head, d_head]."""
        head_outputs = self.project_heads(z)
        return self._scale_to_residual(head_outputs, head_outputs.sum(-2, keepdim=True))

    def compute_bias_result(self, z: Tensor) -> Tensor:
        """Return the addition of `b_O` to the residual stream, [..., d_model], for `z` [..., head, d_head]."""
        head_sum = self.project_heads(z).sum(-2)
        return self._scale_to_residual(self.b_O.float().expand_as(head_sum), head_sum)

    def _scale_to_residual(self, component: Tensor, head_sum: Tensor) -> Tensor:
        """Apply the multiplier and any post-norm, whose scale depends on `head_sum`, to one term of the output."""
        if norm := self._post_norm:
            component = norm.subtract_mean(component) / norm.compute_scale(head_sum + self.b_O) * norm.w
        return component * self._result_contribution_scale


class HookedRecurrence(nn.Module):
    """The recurrent mixer that a hybrid's layer has in place of attention."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.hook_out = SizedHookPoint(width)


class HookedMLP(nn.Module):
    """One MLP. `projections` is None for a mixture of experts, which exposes no neurons or weights."""

    def __init__(self, projections: MLPProjections | None, architecture: ArchitectureSpec, d_model: int) -> None:
        super().__init__()
        self._projections = projections
        if architecture.is_listed:
            self.hook_in = SizedHookPoint(d_model)
        if projections:
            d_mlp = projections.out.input_width
            self.hook_pre = SizedHookPoint(d_mlp)
            if projections.linear:
                self.hook_pre_linear = SizedHookPoint(d_mlp)
            self.hook_post = SizedHookPoint(d_mlp)
        if architecture.is_listed:
            self.hook_out = SizedHookPoint(d_model)

    def _get_projections(self) -> MLPProjections:
        if self._projections is None:
            raise InputError(
                f"{self.name} exposes no neurons: it is a mixture of experts, or its architecture is not a tested one. "
                "Use the block's hook_mlp_out."
            )
        return self._projections

    def _get_input_projection(self) -> Projection:
        projections = self._get_projections()
        return projections.linear or projections.pre

    @property
    def W_in(self) -> Tensor:
        """The input weight, [d_model, d_mlp]."""
        return self._get_input_projection().weight

    @property
    def b_in(self) -> Tensor:
        """The input bias, [d_mlp]."""
        return self._get_input_projection().bias

    @property
    def W_gate(self) -> Tensor | None:
        """The gate's weight, [d_model, d_mlp], or None if the MLP is not gated."""
        projections = self._get_projections()
        return projections.pre.weight if projections.linear else None

    @property
    def W_out(self) -> Tensor:
        """The output weight, [d_mlp, d_model]."""
        return self._get_projections().out.weight

    @property
    def b_out(self) -> Tensor:
        """The output bias, [d_model]."""
        return self._get_projections().out.bias


class HookedBlock(nn.Module):
    """One decoder layer. Its hook points are registered in the order in which they run."""

    hook_out_is_single_residual_stream = True

    def __init__(self, parts: BlockSubmodules, model_parts: ModelSubmodules, cfg: LensConfig) -> None:
        super().__init__()
        architecture = model_parts.architecture
        self.parts = parts
        self.mlp_input_includes_attn = not parts.parallel
        self.residual_contribution_scale = model_parts.residual_multiplier

        def add_norm(role: str) -> None:
            if role in parts.norms:
                self.add_module(role, HookedNorm(parts.norms[role], architecture, cfg.d_model))

        self.hook_resid_pre = SizedHookPoint(cfg.d_model)
        add_norm("ln1")
        if parts.heads:
            self.attn = HookedAttention(parts.heads, parts.norms.get("ln1_post"), model_parts, cfg)
        elif architecture.recurrence:
            self.add_module(architecture.recurrence.name, HookedRecurrence(cfg.d_model))
        add_norm("ln1_post")
        self.hook_attn_out = SizedHookPoint(cfg.d_model)
        if architecture.is_listed and not parts.parallel:
            self.hook_resid_mid = SizedHookPoint(cfg.d_model)
        if architecture.is_listed and parts.has_mlp_branch:
            self.hook_mlp_in = SizedHookPoint(cfg.d_model)
        add_norm("ln2")
        self.mlp = HookedMLP(parts.neurons, architecture, cfg.d_model)
        add_norm("ln2_post")
        self.hook_mlp_out = SizedHookPoint(cfg.d_model)
        self.hook_resid_post = SizedHookPoint(cfg.d_model)

    @property
    def submodules(self) -> dict[str, nn.Module]:
        """The children by name. With `hook_aliases`, it lets TransformerLens's path patching detect a post-norm."""
        return dict(self.named_children())

    @property
    def hook_aliases(self) -> dict[str, str]:
        """The bridge's name for `hook_attn_out`, if that is the output of a post-norm."""
        return {"hook_attn_out": "ln1_post.hook_out"} if "ln1_post" in self.parts.norms else {}

    @property
    def output_bias(self) -> Tensor | None:
        """The attention's `b_O`, or None for a recurrent layer, whose bias counts as part of its output."""
        return self.attn.b_O if self.parts.heads else None

    @property
    def device(self) -> torch.device:
        """The device on which this layer computes."""
        return get_execution_device(self.parts.block)
