"""Detection of each layer's RoPE from the keys that the model computes.

A token alone attends only to itself, so its hidden states do not depend on its position, and its keys at two positions
differ by the rotation alone. That identifies, and verifies, every layer's frequencies and pairing.
"""

from dataclasses import replace

import torch
from torch import Tensor

from recontext.engine.attention.segment_layout import SegmentLayout
from recontext.engine.cache.kv_cache import KVCache
from recontext.engine.cache.rotary import KeyShift, RotaryLayout, RotaryLayouts
from recontext.engine.forward.forward_pass import ForwardPass, PassConfig
from recontext.engine.hardware.devices import copy_to_device
from recontext.engine.model.hooked_model import HookedModel
from recontext.errors import InputError

_MAX_TEST_POSITION = 1000
_TOLERANCE = 0.02


def detect_rotary_layouts(model: HookedModel, prefix_length: int) -> RotaryLayouts:
    """Return each attention layer's RoPE for a prefix of `prefix_length` tokens, which selects LongRoPE's factors."""
    if model.parts.position_embedding is not None:
        raise InputError(
            f"{model.spec.model} has learned positions, so its keys cannot be rotated to another position. "
            "Use a model with rotary position embeddings (RoPE)."
        )
    position = max(1, min(_MAX_TEST_POSITION, prefix_length))
    with model.without_hooks():
        config = replace(PassConfig.from_model(model), prefill_length=prefix_length)
    source_keys, target_keys = _compute_keys(config, 0), _compute_keys(config, position)
    all_candidates = _list_candidates(model)
    layouts = {}
    for layer, expected in target_keys.items():
        candidates = [None, *(layout for layout in all_candidates if 2 * len(layout.frequencies) <= expected.shape[-1])]
        shifts = [KeyShift({layer: candidate}, [0], [position]) for candidate in candidates]
        errors = [float((shift.rotate_keys(layer, source_keys[layer]) - expected).norm()) for shift in shifts]
        if not min(errors) <= _TOLERANCE * expected.norm():
            raise InputError(
                f"The keys of layer {layer} of {model.spec.model} depend on their position in another way than a "
                "rotary embedding (RoPE), so they cannot be moved to another position."
            )
        layouts[layer] = candidates[errors.index(min(errors))]
    return layouts


def _compute_keys(config: PassConfig, position: int) -> dict[int, Tensor]:
    """Return each layer's float32 keys, on the CPU, for one token alone at `position`."""
    model = config.model
    layout = SegmentLayout.from_sequence(0, 1, model.device)
    layout.depths = copy_to_device([position], model.device)
    cache, buffer = KVCache().create_extension(1)
    token_ids = model.tokens.encode("The").ids[:1]
    ForwardPass(config, layout, "document", buffer).run(copy_to_device([token_ids], model.device))
    return {layer: keys.cpu().float() for layer, keys in cache.keys.items()}


def _list_candidates(model: HookedModel) -> list[RotaryLayout]:
    """List both pairings for each table of frequencies that the model holds."""
    tables = [
        buffer.cpu().to(torch.float32, copy=True)
        for name, buffer in model.model.named_buffers()
        if name.endswith("inv_freq") and not name.endswith("original_inv_freq")
    ]
    return [RotaryLayout(table, is_interleaved) for table in tables for is_interleaved in (False, True)]
