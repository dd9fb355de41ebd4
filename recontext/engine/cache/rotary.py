"""Rotation of cached keys from one position to another, under a model's rotary position embedding (RoPE)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from recontext.engine.hardware.devices import copy_to_device


@dataclass(frozen=True, eq=False)
class RotaryLayout:
    """One layer's RoPE. It rotates the first `2 * len(frequencies)` dimensions of a head."""

    frequencies: Tensor
    """Float32 [pair] on the CPU, in radians per position, after any scaling such as YaRN."""
    is_interleaved: bool
    """Whether a pair is two adjacent dimensions, rather than one from each half of the rotated dimensions."""


RotaryLayouts = Mapping[int, RotaryLayout | None]
"""By attention layer. None stands for a layer with no RoPE."""


class KeyShift:
    """Rotates keys from `source_positions` to `target_positions`, in any layer."""

    def __init__(self, layouts: RotaryLayouts, source_positions: Sequence[int], target_positions: Sequence[float]):
        self._layouts = layouts
        self._positions = torch.tensor([source_positions, target_positions], dtype=torch.float32)
        self._factors: dict[tuple[RotaryLayout, torch.device], Tensor] = {}

    def rotate_keys(self, layer: int, keys: Tensor) -> Tensor:
        """Return `keys` [..., token, d_head] at the target positions."""
        layout = self._layouts.get(layer)
        if layout is None:
            return keys
        cos, sin = self._get_factors(layout, keys.device)
        rotary_width = 2 * len(layout.frequencies)
        pair_shape, pair_axis = ((-1, 2), -1) if layout.is_interleaved else ((2, -1), -2)
        first, second = keys[..., :rotary_width].float().unflatten(-1, pair_shape).unbind(pair_axis)
        rotated = torch.stack([first * cos - second * sin, second * cos + first * sin], pair_axis).flatten(-2)
        return torch.cat([rotated.to(keys.dtype), keys[..., rotary_width:]], dim=-1)

    def _get_factors(self, layout: RotaryLayout, device: torch.device) -> Tensor:
        """Return the cosine and sine of each rotation, [2, token, pair]."""
        if (layout, device) not in self._factors:
            # The model rounds each angle to float32, so the difference of the rounded angles reproduces its keys.
            source_angles, target_angles = (self._positions[..., None] * layout.frequencies).double()
            angles = target_angles - source_angles
            self._factors[layout, device] = copy_to_device(torch.stack([angles.cos(), angles.sin()]).float(), device)
        return self._factors[layout, device]
