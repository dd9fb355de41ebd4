"""Rotation of a prefix's distant keys toward its end, for one call. The cache is never written."""

import torch
from torch import Tensor

from recontext.engine.cache.rotary import KeyShift, RotaryLayouts

UNCOMPRESSED_DISTANCE = 256
"""Keys at most this far from the first token after the prefix keep their positions."""
_BLOCK_TOKENS = 4096
"""The number of keys that are rotated at a time, which bounds the float32 temporaries."""


class DistanceCompression:
    """Moves a key at the distance d > 256 from the prefix's end to the distance 256 + (d - 256) / `factor`."""

    def __init__(self, layouts: RotaryLayouts, prefix_length: int, factor: float) -> None:
        self._layouts = layouts
        self._boundary = boundary = max(0, prefix_length - UNCOMPRESSED_DISTANCE)
        self._blocks: list[tuple[slice, KeyShift]] = []
        for start in range(0, boundary, _BLOCK_TOKENS):
            sources = range(start, min(start + _BLOCK_TOKENS, boundary))
            targets = [boundary - (boundary - source) / factor for source in sources]
            self._blocks.append((slice(sources.start, sources.stop), KeyShift(layouts, sources, targets)))

    def rotate_keys(self, layer: int, keys: Tensor) -> Tensor:
        """Return one layer's `keys` [batch, group, position, d_head] at their compressed positions."""
        if self._layouts.get(layer) is None or not self._blocks:
            return keys
        rotated = torch.empty_like(keys)
        rotated[:, :, self._boundary :] = keys[:, :, self._boundary :]
        for positions, shift in self._blocks:
            rotated[:, :, positions] = shift.rotate_keys(layer, keys[:, :, positions])
        return rotated
