"""Keys and values by layer: preallocated for a prefix, and extended by copy for the suffixes after it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from recontext.engine.cache.recurrence_plan import RecurrencePlan
from recontext.engine.hardware.devices import copy_to_device

RecurrentSnapshot = dict[str, Tensor]
"""A recurrent layer's states [sequence, ...]: `conv`, its latest inputs, and `recurrent`, if it has such a state."""


@dataclass(frozen=True)
class KVWriteBuffer:
    """The interface through which a pass reads the state of earlier suffix tokens, and writes that of its rows."""

    append_layer: Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]] = lambda layer, key, value: (key, value)
    """Takes a layer and the keys and values of the pass's rows, and returns those of all suffix slots."""
    snapshots: dict[int, RecurrentSnapshot] = field(default_factory=dict)
    """By recurrent layer. The pass replaces them."""
    slot_biases: dict[int, float] = field(default_factory=dict)
    """See `KVCache.slot_biases`."""
    recurrence_plan: RecurrencePlan | None = None
    """For a hybrid's pass whose rows form a tree."""
    owns_snapshots: bool = False
    """Whether no other cache reads the tensors in `snapshots`, so that the pass may overwrite them."""


@dataclass(eq=False)
class KVCache:
    """The keys and values of each attention layer, [1, key/value head, slot, d_head], after QK-norm and RoPE."""

    length: int = 0
    keys: dict[int, Tensor] = field(default_factory=dict)
    values: dict[int, Tensor] = field(default_factory=dict)
    snapshots: dict[int, RecurrentSnapshot] = field(default_factory=dict)
    """By recurrent layer, the state after the last filled slot, or one for each sequence that can be continued."""
    slot_biases: dict[int, float] = field(default_factory=dict)
    """By slot, the bias that every head adds to its score. Only the slots of gated copies have one."""
    restored_seconds: float = 0.0
    """The time in which the slots that were read from a `cache_dir` were computed. NaN if it was not stored."""
    checkpoint: tuple[int, dict[int, RecurrentSnapshot]] | None = None
    """The first slot of a prefill's last chunk, and the snapshots before it."""

    def slice_slots(self, start: int, stop: int) -> "KVCache":
        """Return a view of the slots `start` to `stop`. Its snapshots are valid only if no later slot is filled."""
        keys = {layer: tensor[:, :, start:stop] for layer, tensor in self.keys.items()}
        values = {layer: tensor[:, :, start:stop] for layer, tensor in self.values.items()}
        return KVCache(stop - start, keys, values, dict(self.snapshots))

    def slice_resumable(self, max_length: int) -> "KVCache":
        """Return a view of the most leading slots, up to `max_length`, after which the recurrent state is known."""
        if not self.snapshots or max_length >= self.length:
            return self.slice_slots(0, min(max_length, self.length))
        if self.checkpoint is None or self.checkpoint[0] > max_length:
            return KVCache()
        length, snapshots = self.checkpoint
        return replace(self.slice_slots(0, length), snapshots=dict(snapshots))

    def write_chunk(self, start: int, chunk: "KVCache") -> None:
        """Copy `chunk` into the slots from `start` on, which follow the filled ones."""
        for layer in chunk.keys:
            self.write_layer(start, layer, chunk.keys[layer], chunk.values[layer])
        self.checkpoint = start, self.snapshots
        self.snapshots = dict(chunk.snapshots)

    def select_paths(self, paths: Sequence[Sequence[int]]) -> tuple["KVCache", list[list[int]]]:
        """Return a compact cache of the slots in `paths`, and `paths` renumbered for it."""
        slots = sorted(set().union(*paths))
        new_slots = {slot: index for index, slot in enumerate(slots)}
        devices = {tensor.device for tensor in self.keys.values()}
        indices = {device: copy_to_device(slots, device) for device in devices}
        keys = {layer: tensor.index_select(2, indices[tensor.device]) for layer, tensor in self.keys.items()}
        values = {layer: tensor.index_select(2, indices[tensor.device]) for layer, tensor in self.values.items()}
        new_paths = [[new_slots[slot] for slot in path] for path in paths]
        slot_biases = {new_slots[slot]: bias for slot, bias in self.slot_biases.items() if slot in new_slots}
        return KVCache(len(slots), keys, values, dict(self.snapshots), slot_biases), new_paths

    def select_snapshots(self, indices: Sequence[int]) -> "KVCache":
        """Return the cache with a copy of the recurrent states of the sequences `indices`, in that order."""
        snapshots = {
            layer: {name: torch.stack([state[index] for index in indices]) for name, state in snapshot.items()}
            for layer, snapshot in self.snapshots.items()
        }
        return replace(self, snapshots=snapshots)

    def write_layer(self, start: int, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Write `key` and `value` in place from the slot `start` on, and return them, as a prefill's `append_layer`."""
        for tensors, chunk in ((self.keys, key), (self.values, value)):
            if layer not in tensors:
                tensors[layer] = chunk.new_empty(*chunk.shape[:2], self.length, chunk.shape[3])
            tensors[layer][:, :, start : start + chunk.shape[2]] = chunk
        return key, value

    def create_extension(self, slot_count: int) -> tuple["KVCache", KVWriteBuffer]:
        """Return a cache with `slot_count` more slots, and the buffer that fills it. This cache is never modified."""
        extended = KVCache(self.length + slot_count, snapshots=dict(self.snapshots), slot_biases=dict(self.slot_biases))

        def append_layer(layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            if self.length:
                key = torch.cat([self.keys[layer], key], dim=2)
                value = torch.cat([self.values[layer], value], dim=2)
            extended.keys[layer], extended.values[layer] = key, value
            return key, value

        return extended, KVWriteBuffer(append_layer, extended.snapshots, extended.slot_biases)
