"""Monkey patches of the Hugging Face model for one pass. Each is undone when its `cleanup` stack exits."""

import sys
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from recontext.engine.cache.delta_rule import step_gated_delta_rule
from recontext.engine.cache.recurrent_state import MixerCall
from recontext.engine.hardware.batch_limits import get_batch_limits
from recontext.engine.hardware.devices import has_flash
from recontext.engine.model.hooked_model import HookedModel

_DELTA_RULE_STEP = "torch_recurrent_gated_delta_rule"


def set_attribute(cleanup: ExitStack, target: Any, name: str, value: Any) -> None:
    """Set the attribute `name` of `target` to `value`, until `cleanup` exits."""
    cleanup.callback(setattr, target, name, getattr(target, name))
    setattr(target, name, value)


def set_forward(cleanup: ExitStack, module: nn.Module, forward: Callable[..., Any]) -> None:
    """Replace the `forward` of `module`, until `cleanup` exits. Its torch hooks still run."""
    attributes = vars(module)
    if "forward" in attributes:  # accelerate sets one on the instance when a model is spread over devices.
        cleanup.callback(attributes.update, forward=attributes["forward"])
    else:
        cleanup.callback(attributes.pop, "forward")
    attributes["forward"] = forward


def _run_in_chunks(forward: Callable[[Tensor], Any], chunk_size: int, inputs: Tensor) -> Any:
    output = torch.empty_like(inputs)
    for start in range(0, inputs.shape[1], chunk_size):
        rows = slice(start, start + chunk_size)
        result = forward(inputs[:, rows])
        has_routing = isinstance(result, tuple)  # A mixture of experts may also return its router's scores.
        output_chunk = output[:, rows]
        output_chunk.copy_((result[0] if has_routing else result).view(output_chunk.shape))
    return (output, None) if has_routing else output


def chunk_mlps(cleanup: ExitStack, model: HookedModel, row_count: int, active_points: Collection[str]) -> None:
    """Run the MLPs in chunks of rows, since their hidden layer is the largest tensor of a long pass.

    An MLP with a hook point for neurons in `active_points` is not chunked, because a hook receives all rows at once.
    """
    chunk_size = get_batch_limits(model.device).mlp_rows
    if row_count <= chunk_size:
        return
    for block in model.layers:
        neuron_points = (point for name, point in block.mlp.named_children() if name not in ("hook_in", "hook_out"))
        is_hooked = any(point.name in active_points for point in neuron_points)
        if block.parts.mlp is not None and not is_hooked:
            set_forward(cleanup, block.parts.mlp, partial(_run_in_chunks, block.parts.mlp.forward, chunk_size))


def _apply_fused_norm(norm: Any, inputs: Tensor) -> Tensor:
    return torch.rms_norm(inputs, norm.weight.shape, norm.weight, norm.variance_epsilon)


def fuse_norms(cleanup: ExitStack, model: HookedModel, is_decoding: bool) -> None:
    """Replace each RMS norm's seven or more calls by one, in half precision on a GPU and for decoding on a CPU."""
    if not model.parts.architecture.has_plain_rms_norms:
        return
    is_float32 = model.model.dtype == torch.float32
    if (is_decoding and model.device.type == "cpu") if is_float32 else has_flash(model.device):
        for norm in model.block_norms:
            if "forward" not in vars(norm):
                set_forward(cleanup, norm, partial(_apply_fused_norm, norm))


class _PositionOffsetCache:
    """A stub of a Hugging Face cache that stores nothing. Its length is each row's position minus its row index."""

    def __init__(self, positions: Tensor) -> None:
        self._offsets = positions - torch.arange(len(positions), device=positions.device)

    def inject_cache(self, attention: nn.Module, inputs: Any, options: dict[str, Any]) -> Any:
        """Pass this cache to `attention`, as a forward pre-hook."""
        self._offsets = self._offsets.to(options["hidden_states"].device)
        return inputs, options | {"past_key_values": self}

    def get_seq_length(self, _: int) -> Tensor:
        return self._offsets

    def update(self, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        return key, value


def patch_position_ids(cleanup: ExitStack, model: HookedModel, positions: Tensor) -> None:
    """Supply `positions` [row] to attention layers that derive positions from the length of their cache."""
    if model.parts.architecture.positions_from_cache:
        cache = _PositionOffsetCache(positions)
        for block in model.layers:
            cleanup.enter_context(block.parts.mixer.register_forward_pre_hook(cache.inject_cache, with_kwargs=True))


def patch_recurrent_layers(
    cleanup: ExitStack, model: HookedModel, run_layer: Callable[[MixerCall, int, Tensor], Tensor]
) -> None:
    """Replace each recurrent layer by `run_layer`, which receives the Hugging Face mixer, the layer and its input."""
    recurrence = model.parts.architecture.recurrence
    if recurrence is None:
        return

    def forward(hf_forward: Callable[..., Tensor], layer: int, hidden_states: Tensor, **options: Any) -> Tensor:
        def run_mixer(inputs: Tensor, cache: Any) -> Tensor:
            return hf_forward(inputs, **options | {recurrence.cache_argument: cache})

        return run_layer(run_mixer, layer, hidden_states)

    for layer, block in enumerate(model.parts.blocks):
        if not block.heads:
            set_forward(cleanup, block.mixer, partial(forward, block.mixer.forward, layer))


def patch_delta_rule(cleanup: ExitStack, model: HookedModel) -> None:
    """Make gated delta layers on a CPU update their state in place for a single token. It has no gradient."""
    if model.is_hybrid and all(block.device.type == "cpu" for block in model.layers):
        module = sys.modules[type(model.parts.blocks[0].mixer).__module__]
        if hasattr(module, _DELTA_RULE_STEP):
            set_attribute(cleanup, module, _DELTA_RULE_STEP, step_gated_delta_rule)


def pin_longrope_factors(cleanup: ExitStack, model: HookedModel, prefix_length: int) -> None:
    """Make LongRoPE select its factors as if the pass reached at least the position `prefix_length`.

    It selects them by a pass's largest position, and a chunk of a prefix must get those of the whole prompt.
    """
    rotary = model.parts.long_rope
    if rotary is None:
        return
    hf_forward = rotary.forward

    def forward(hidden_states: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = hf_forward(hidden_states, nn.functional.pad(position_ids, (0, 1), value=prefix_length))
        return cos[:, :-1], sin[:, :-1]

    set_forward(cleanup, rotary, forward)


def record_gradients(cleanup: ExitStack, model: HookedModel) -> None:
    """Freeze the weights of `model`, and start the autograd graph at the output of its embedding."""
    for weight in model.model.parameters():
        if weight.requires_grad:
            set_attribute(cleanup, weight, "requires_grad", False)
    handle = model.parts.embedding.register_forward_hook(
        lambda _, inputs, output: output.detach().requires_grad_().clone()
    )
    cleanup.enter_context(handle)
