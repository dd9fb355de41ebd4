"""TransformerLens's forward pass: whole sequences with no document, over all layers or a range of them."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any, NoReturn

import torch
from torch import Tensor

from recontext.engine.attention.segment_layout import SegmentLayout
from recontext.engine.forward.forward_pass import ForwardPass, PassConfig
from recontext.engine.forward.model_patches import set_forward
from recontext.engine.model.hooked_model import HookedModel
from recontext.errors import InputError, NonFiniteError


@dataclass(frozen=True)
class LayerRange:
    """The blocks of `model` from `start` up to `stop`. None includes the embedding, or the final norm and logits."""

    model: HookedModel
    start: int | None
    stop: int | None

    @classmethod
    def from_options(cls, model: HookedModel, start_at_layer: Any, stop_at_layer: Any) -> "LayerRange":
        """Validate TransformerLens's options of these names, in which a negative layer counts from the end."""
        layer_count = model.cfg.n_layers
        start = _resolve_layer("start_at_layer", start_at_layer, layer_count, layer_count - 1)
        stop = _resolve_layer("stop_at_layer", stop_at_layer, layer_count, layer_count)
        if start is not None and stop is not None and stop < start:
            raise InputError(f"stop_at_layer={stop_at_layer} must not come before start_at_layer={start_at_layer}.")
        if start is not None and not model.parts.architecture.is_additive:
            raise InputError(
                f"start_at_layer={start_at_layer} has no meaning for {model.spec.model}: its blocks can read token "
                "embeddings and earlier layers' keys besides the residual stream. Edit hook_resid_pre instead."
            )
        return cls(model, start, stop)

    @cached_property
    def hook_names(self) -> set[str]:
        """The hook points that run in this range, which include the `hook_resid_pre` of the block `stop`."""
        names = list(self.model.hook_dict)
        first_index = 0 if self.start is None else names.index(f"blocks.{self.start}.hook_resid_pre")
        if self.stop is None:
            return set(names[first_index:])
        is_last = self.stop == self.model.cfg.n_layers
        last_name = f"blocks.{self.stop - 1}.hook_resid_post" if is_last else f"blocks.{self.stop}.hook_resid_pre"
        return set(names[first_index : names.index(last_name) + 1])

    def select_hook_names(self, names: list[str], requires_all: bool = False) -> list[str]:
        """Return the `names` in this range. Raise InputError if none is, or with `requires_all`, if any is not."""
        skipped_names = [name for name in names if name not in self.hook_names]
        if skipped_names and (requires_all or len(skipped_names) == len(names)):
            raise InputError(
                f"The hook on {skipped_names[0]} cannot run with start_at_layer={self.start} and "
                f"stop_at_layer={self.stop}. Remove the hook, or widen the range of layers."
            )
        return [name for name in names if name in self.hook_names]


def _resolve_layer(parameter: str, layer: Any, layer_count: int, maximum: int) -> int | None:
    if layer is None:
        return None
    if isinstance(layer, bool) or not isinstance(layer, Integral) or not -layer_count <= int(layer) <= maximum:
        raise InputError(f"{parameter} must be an integer from {-layer_count} to {maximum}, got {layer!r}.")
    return int(layer) + layer_count if int(layer) < 0 else int(layer)


class _StopAtLayer(Exception):
    """Unwinds the Hugging Face forward pass. Its argument is the residual stream."""


def _raise_stop(residual: Tensor, *_: Any, **__: Any) -> NoReturn:
    raise _StopAtLayer(residual)


def run_plain_pass(layers: LayerRange, inputs: Tensor) -> Tensor:
    """Run `layers` on token ids [batch, position], or on the residual stream if they have a `start`.

    Returns:
        Float32 logits, or the residual stream [batch, position, d_model] if `layers` has a `stop`.
    """
    model = layers.model
    config = PassConfig.from_model(model)
    config = replace(config, hooked_points=_select_hooked_points(layers, config.hooked_points))
    with ExitStack() as cleanup:
        ids = inputs if layers.start is None else _inject_residual(cleanup, model, layers.start, inputs)
        if layers.stop == model.cfg.n_layers:
            final_norm = model.parts.final_norm
            cleanup.enter_context(final_norm.register_forward_pre_hook(lambda _, inputs: _raise_stop(*inputs)))
        elif layers.stop is not None:
            set_forward(cleanup, model.parts.blocks[layers.stop].block, _raise_stop)
        layout = SegmentLayout.from_sequence(0, ids.shape[1], model.device)
        try:
            output = model.unembed(ForwardPass(config, layout, "document").run(ids))
        except _StopAtLayer as stop:
            (output,) = stop.args
    if not output.sum(dtype=torch.float32).isfinite():
        raise NonFiniteError("the logits" if layers.stop is None else "the residual stream", model.model.dtype)
    return output


def _select_hooked_points(layers: LayerRange, hooked_points: set[str]) -> set[str]:
    """Return the `hooked_points` in `layers`. Raise InputError for a hook function that has no point there."""
    names_by_hook: dict[int, list[str]] = {}
    for name in sorted(hooked_points):
        point = layers.model.hook_dict[name]
        for handle in (*point.fwd_hooks, *point.bwd_hooks):
            names_by_hook.setdefault(id(handle.user_hook), []).append(name)
    for names in names_by_hook.values():
        layers.select_hook_names(names)
    return hooked_points & layers.hook_names


def _inject_residual(cleanup: ExitStack, model: HookedModel, layer: int, residual: Tensor) -> Tensor:
    """Make `residual` the input of the block `layer`. Return placeholder ids, whose activations it replaces."""
    cleanup.enter_context(
        model.parts.blocks[layer].block.register_forward_pre_hook(
            lambda _, inputs: (residual.to(inputs[0], copy=True), *inputs[1:])
        )
    )
    return torch.zeros(residual.shape[:2], dtype=torch.long, device=model.device)


def validate_residual(model: HookedModel, residual: Any) -> Tensor:
    """Return `residual`, or raise InputError unless it is a residual stream that fits the context window."""
    d_model, max_length = model.cfg.d_model, model.cfg.n_ctx
    is_tensor = isinstance(residual, Tensor)
    if not (is_tensor and residual.is_floating_point() and residual.shape[2:] == (d_model,) and residual.numel()):
        received = f"{residual.dtype} {list(residual.shape)}" if is_tensor else type(residual).__name__
        raise InputError(
            f"With start_at_layer, the input must be a float tensor [batch, position, {d_model}], got {received}."
        )
    if residual.shape[1] > max_length:
        raise InputError(f"The input has {residual.shape[1]} positions, but the context window is {max_length}.")
    return residual
