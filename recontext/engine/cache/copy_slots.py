"""Cache slots that hold the edited keys and values of copies, beside the slots that a pass computes."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from recontext.engine.cache.annotated_tokens import CacheSlice, CopyEdit
from recontext.engine.cache.kv_cache import KVCache, KVWriteBuffer
from recontext.engine.cache.rotary import KeyShift, RotaryLayouts
from recontext.engine.hardware.devices import copy_to_device


@dataclass(frozen=True)
class CopySlots:
    """The slots of one edited copy in the suffix cache."""

    edit: CopyEdit
    depth: int
    """The index of its first token in the suffix."""
    slots: range
    computed_slots: Sequence[int]
    """The slots of its unedited tokens. Empty if they are not computed."""


@dataclass(frozen=True)
class _Transfer:
    """Copies keys or values from one cache into the suffix cache. A `source_cache` of None is the suffix cache."""

    source_cache: KVCache | None
    source_slots: Tensor
    target_slots: Tensor
    key_shift: KeyShift | None

    def write_layer(self, layer: int, target: Tensor, is_key: bool) -> None:
        source = target
        if self.source_cache is not None:
            source = (self.source_cache.keys if is_key else self.source_cache.values)[layer]
        selected = source.index_select(2, self.source_slots.to(target.device))
        if self.key_shift:
            selected = self.key_shift.rotate_keys(layer, selected)
        target.index_copy_(2, self.target_slots.to(target.device), selected)


def _plan_transfers(
    copies: Sequence[CopySlots],
    is_key: bool,
    prefix_length: int,
    get_rotary_layouts: Callable[[], RotaryLayouts],
    device: torch.device,
) -> list[_Transfer]:
    """Plan one transfer of keys or values for each source cache."""
    tokens_by_cache: dict[KVCache | None, list[tuple[int, int, int, int]]] = defaultdict(list)
    for copy in copies:
        source: CacheSlice | None = copy.edit.keys if is_key else copy.edit.values
        replay_position = prefix_length + copy.depth
        source_position = source.key_position if source else replay_position
        target_position = replay_position if copy.edit.key_position is None else copy.edit.key_position
        for offset, target_slot in enumerate(copy.slots):
            source_slot = source.start + offset if source else copy.computed_slots[offset]
            token = source_slot, target_slot, source_position + offset, target_position + offset
            tokens_by_cache[source.cache if source else None].append(token)
    transfers = []
    for cache, tokens in tokens_by_cache.items():
        source_slots, target_slots, source_positions, target_positions = zip(*tokens, strict=True)
        needs_rotation = is_key and source_positions != target_positions
        key_shift = KeyShift(get_rotary_layouts(), source_positions, target_positions) if needs_rotation else None
        transfers.append(
            _Transfer(cache, copy_to_device(source_slots, device), copy_to_device(target_slots, device), key_shift)
        )
    return transfers


def add_copy_slots(
    buffer: KVWriteBuffer,
    slot_rows: Sequence[int],
    copies: Sequence[CopySlots],
    prefix_length: int,
    get_rotary_layouts: Callable[[], RotaryLayouts],
    device: torch.device,
) -> KVWriteBuffer:
    """Return a buffer that also fills the slots of `copies`, and record their gates in `buffer.slot_biases`.

    `slot_rows` gives the pass's row for each new slot. A copy's slot may have any row, as it is overwritten.
    """
    row_indices = copy_to_device(slot_rows, device)
    key_transfers = _plan_transfers(copies, True, prefix_length, get_rotary_layouts, device)
    value_transfers = _plan_transfers(copies, False, prefix_length, get_rotary_layouts, device)
    for copy in copies:
        if copy.edit.gate != 1:
            bias = math.log(copy.edit.gate) if copy.edit.gate else -math.inf
            buffer.slot_biases.update(dict.fromkeys(copy.slots, bias))

    def append_layer(layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        rows = row_indices.to(key.device)
        keys, values = buffer.append_layer(layer, key.index_select(2, rows), value.index_select(2, rows))
        for transfer in key_transfers:
            transfer.write_layer(layer, keys, is_key=True)
        for transfer in value_transfers:
            transfer.write_layer(layer, values, is_key=False)
        return keys, values

    return replace(buffer, append_layer=append_layer)
