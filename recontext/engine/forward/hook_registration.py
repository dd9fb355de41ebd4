"""Torch hooks that route the inputs and outputs of Hugging Face modules through a pass's active hook points."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from recontext.engine.model.hook_points import HookedAttention, HookedBlock, HookedNorm, HookedRecurrence, HookVisitor
from recontext.engine.model.hooked_model import HookedModel
from recontext.engine.model.projections import Projection


def _merge_hook_edits(hf_output: Tensor, unedited: Tensor, edited: Tensor) -> Tensor:
    """Return `edited` where it differs from `unedited`, and the exact bits of `hf_output` elsewhere.

    `unedited` and `edited` are the engine's recomputation of `hf_output`, without and with hooks. Gradients flow
    through `edited`.
    """
    merged = torch.where(edited == unedited, hf_output, edited.to(hf_output.dtype)).detach()
    return merged + (edited - edited.detach()).to(hf_output.dtype) if edited.requires_grad else merged


@dataclass(frozen=True)
class HookRegistrar:
    """Registers a torch hook for each of `active_points`, which calls `visit_point`, until `cleanup` exits."""

    cleanup: ExitStack
    active_points: Collection[str]
    visit_point: HookVisitor
    row_count: int

    def register_model(self, model: HookedModel) -> None:
        """Register the hooks of the embeddings and blocks of `model`."""
        submodules = model.parts
        self._register_output(submodules.embedding, model.hook_embed, submodules.embedding_multiplier)
        if submodules.position_embedding is not None:
            self._register_output(submodules.position_embedding, model.hook_pos_embed)
        for block in model.layers:
            self._register_block(block, submodules.residual_multiplier)

    def _register_block(self, block: HookedBlock, multiplier: float) -> None:
        submodules = block.parts
        if self._is_active(block.hook_resid_pre):
            # This runs before accelerate moves the input, which the hook must receive on the block's device.
            self._add_input_hook(
                submodules.block, lambda residual: self.visit_point(block.hook_resid_pre, residual.to(block.device))
            )
        for norm_name, hf_norm in submodules.norms.items():
            norm = getattr(block, norm_name)
            if self._is_active(norm.hook_scale) or self._is_active(norm.hook_normalized):
                self._add_output_hook(hf_norm, partial(self._recompute_norm, norm))
        for child in block.children():
            if isinstance(child, HookedAttention):
                self._register_head_inputs(block)
                self._register_attention(child, multiplier)
            elif isinstance(child, HookedRecurrence):
                self._register_output(submodules.mixer, child.hook_out)
        self._register_output(submodules.attention_out, block.hook_attn_out, multiplier)
        if self._is_active(getattr(block, "hook_resid_mid", None)) and submodules.resid_mid_consumer:
            # The block later adds the MLP's output to this same tensor, so only an in-place write reaches both uses.
            self._add_input_hook(
                submodules.resid_mid_consumer,
                lambda residual: residual.copy_(self.visit_point(block.hook_resid_mid, residual.clone())),
            )
        self._register_mlp(block)
        self._register_output(submodules.mlp_out, block.hook_mlp_out, multiplier)
        self._register_output(submodules.block, block.hook_resid_post)

    def _register_mlp(self, block: HookedBlock) -> None:
        first_module, last_module = block.parts.mlp_endpoints
        self._register_input(block.parts.resid_mid_consumer or first_module, getattr(block, "hook_mlp_in", None))
        self._register_input(first_module, getattr(block.mlp, "hook_in", None))
        self._register_neurons(block)
        self._register_output(last_module, getattr(block.mlp, "hook_out", None))

    def _register_neurons(self, block: HookedBlock) -> None:
        projections = block.parts.neurons
        if not projections:
            return
        self._register_projection(projections.pre, block.mlp.hook_pre)
        if projections.linear:
            self._register_projection(projections.linear, block.mlp.hook_pre_linear)
        if self._is_active(block.mlp.hook_post):
            self._add_input_hook(projections.out.module, partial(self.visit_point, block.mlp.hook_post))

    def _register_head_inputs(self, block: HookedBlock) -> None:
        """Give each head's query, key and value a separate copy of the residual stream, before any input norm."""
        projections = block.attn.parts.qkv
        points = {letter: getattr(block.attn, f"hook_{letter}_input") for letter in projections}
        active_letters = [letter for letter, point in points.items() if self._is_active(point)]
        if not active_letters:
            return
        block_inputs: list[Tensor] = []
        self.cleanup.enter_context(
            block.parts.block.register_forward_pre_hook(lambda _, inputs: block_inputs.append(inputs[0]))
        )
        self.cleanup.enter_context(block.parts.block.register_forward_hook(lambda *_: block_inputs.clear()))
        normalize = getattr(block, "ln1", Tensor.float)

        def add_input_effect(projection: Projection, point: HookPoint, output: Tensor) -> Tensor:
            # The projection is linear, so adding the effect of the edit leaves the other heads bit-identical.
            residuals = block_inputs[0].to(output.device)[:, :, None].repeat(1, 1, output.shape[2], 1)
            unedited = normalize(residuals.clone())
            difference = normalize(self.visit_point(point, residuals)) - unedited
            return output + torch.einsum("bphm,hmd->bphd", difference, projection.weight.to(difference))

        for letter in active_letters:
            self._add_slice_hook(projections[letter], partial(add_input_effect, projections[letter], points[letter]))

    def _register_attention(self, attention: HookedAttention, multiplier: float) -> None:
        """Register all but the rotated queries and keys, the scores and the pattern, which `ForwardPass` visits."""
        for letter, projection in attention.parts.qkv.items():
            self._register_projection(projection, getattr(attention, f"hook_{letter}"))
        output_module = attention.parts.output_projection.module
        if self._is_active(attention.hook_z):
            self._add_input_hook(
                output_module, lambda z: self.visit_point(attention.hook_z, z.unflatten(-1, (attention.head_count, -1)))
            )
        if self._is_active(attention.hook_result):
            self._add_output_hook(output_module, partial(self._recompute_from_head_results, attention, multiplier))

    def _register_input(self, module: nn.Module, point: HookPoint | None) -> None:
        """Route a copy of the input of `module` to `point`, so that an in-place edit reaches no other module."""
        if self._is_active(point):
            self._add_input_hook(module, lambda inputs: self.visit_point(point, inputs.clone()))

    def _register_output(self, module: nn.Module, point: HookPoint | None, multiplier: float = 1.0) -> None:
        """Route the output of `module` times `multiplier`, which is what reaches the residual stream, to `point`."""

        def edit_output(_: Any, output: Tensor) -> Tensor:
            if multiplier == 1:
                return self.visit_point(point, output)
            scaled = output * multiplier
            unedited = scaled.float() / multiplier
            return _merge_hook_edits(output, unedited, self.visit_point(point, scaled).float() / multiplier)

        if self._is_active(point):
            self._add_output_hook(module, edit_output)

    def _register_projection(self, projection: Projection, point: HookPoint) -> None:
        """Route the output columns of `projection`, whose module may be fused with others, to `point`."""
        if self._is_active(point):
            self._add_slice_hook(projection, partial(self.visit_point, point))

    def _add_slice_hook(self, projection: Projection, edit: Callable[[Tensor], Tensor]) -> None:
        def edit_output(_: Any, output: Tensor) -> Tensor:
            edited = output.clone()
            columns = projection.slice_output(edited)
            columns.copy_(edit(projection.slice_output(output).contiguous()))
            return edited

        self._add_output_hook(projection.module, edit_output)

    def _is_active(self, point: HookPoint | None) -> bool:
        return point is not None and point.name in self.active_points

    def _unflatten_rows(self, tensor: Tensor) -> Tensor:
        """Return `tensor` as [batch, row, width]. Some models flatten the first two axes in their MLPs."""
        return tensor.view(-1, self.row_count, tensor.shape[-1]) if tensor.ndim == 2 else tensor

    def _add_input_hook(self, module: nn.Module, edit: Callable[[Tensor], Tensor]) -> None:
        def edit_inputs(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
            return edit(self._unflatten_rows(inputs[0])).reshape(inputs[0].shape), *inputs[1:]

        self.cleanup.enter_context(module.register_forward_pre_hook(edit_inputs))

    def _add_output_hook(self, module: nn.Module, edit: Callable[[tuple[Any, ...], Tensor], Tensor]) -> None:
        def edit_outputs(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
            if isinstance(output, tuple):
                return edit_outputs(module, inputs, output[0]), *output[1:]
            return edit(inputs, self._unflatten_rows(output)).reshape(output.shape)

        self.cleanup.enter_context(module.register_forward_hook(edit_outputs))

    def _recompute_norm(self, norm: HookedNorm, inputs: tuple[Any, ...], output: Tensor) -> Tensor:
        residual = self._unflatten_rows(inputs[0])
        return _merge_hook_edits(output, norm(residual.detach()), norm(residual, self.visit_point))

    def _recompute_from_head_results(
        self, attention: HookedAttention, multiplier: float, inputs: tuple[Any, ...], output: Tensor
    ) -> Tensor:
        head_results = attention.project_heads(inputs[0].unflatten(-1, (attention.head_count, -1))) * multiplier
        bias = attention.b_O
        unedited = head_results.sum(-2) / multiplier + bias
        edited = self.visit_point(attention.hook_result, head_results).sum(-2) / multiplier + bias
        return _merge_hook_edits(output, unedited, edited)
