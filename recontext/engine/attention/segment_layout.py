"""The layout of a forward pass: which suffix slots each row attends to.

A row is a token that the pass computes. A slot is an index into the suffix cache. A depth is a token's index in its
suffix.
"""

from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recontext.engine.attention import kernels
from recontext.engine.attention.autograd import attend_constant_keys
from recontext.engine.attention.blocked import attend_blocks, plan_blocks
from recontext.engine.attention.kernels import MASK_BIAS, PartialAttention
from recontext.engine.attention.score_config import AttentionScoreConfig, AttentionWindow, build_mask
from recontext.engine.hardware.devices import copy_to_device


class SegmentLayout:
    """The rows of one pass, as segments. A segment is the last tokens of a suffix, and may share earlier tokens.

    Attributes:
        paths: [segment, depth]: the slots of each segment's suffix, padded at the end. On the model's device.
        lengths: The length of each path.
        row_counts: How many tokens at the end of each path are rows of this pass.
        device_lengths: `lengths` as an int32 tensor on the device.
        depths: [row]: the depth of each row, on the device.
        sequences: The sequence index of each segment.
    """

    def __init__(
        self,
        paths: Tensor,
        lengths: list[int],
        row_counts: list[int],
        device_lengths: Tensor,
        depths: Tensor,
        sequences: Sequence[int] = (),
    ) -> None:
        self.paths = paths
        self.lengths = lengths
        self.row_counts = row_counts
        self.device_lengths = device_lengths
        self.depths = depths
        self.sequences = list(sequences) or [0] * len(lengths)
        self.row_count = sum(row_counts)
        self._memo: dict[Hashable, Any] = {}  # Values that are derived from the layout, and shared by all layers.

    @classmethod
    def from_segments(
        cls, paths: Sequence[Sequence[int]], row_counts: list[int], device: torch.device, sequences: Sequence[int] = ()
    ) -> "SegmentLayout":
        """Build the layout in which the last `row_counts` slots of each of `paths` are rows."""
        lengths = [len(path) for path in paths]
        padded_paths = np.zeros((len(paths), max(lengths)), dtype=np.int64)
        for padded_path, path in zip(padded_paths, paths, strict=True):
            padded_path[: len(path)] = path
        depths = np.concatenate([np.arange(end - count, end) for end, count in zip(lengths, row_counts, strict=True)])
        device_lengths = copy_to_device(lengths, device, torch.int32)
        device_paths = copy_to_device(padded_paths, device)
        return cls(device_paths, lengths, row_counts, device_lengths, copy_to_device(depths, device), sequences)

    @classmethod
    def from_sequence(
        cls, cached_count: int, row_count: int, device: torch.device, sequence: int = 0
    ) -> "SegmentLayout":
        """Build the layout of one suffix, in which `row_count` rows follow `cached_count` computed tokens."""
        length = cached_count + row_count
        slots = torch.arange(length, device=device)
        return cls(slots[None], [length], [row_count], slots[-1:].int() + 1, slots[cached_count:], [sequence])

    def select_segments(self, segments: list[int]) -> "SegmentLayout":
        """Return the layout of a decoding step, restricted to the indices `segments`."""
        indices = copy_to_device(segments, self.paths.device)
        return SegmentLayout(
            self.paths[indices],
            [self.lengths[index] for index in segments],
            [1] * len(segments),
            self.device_lengths[indices],
            self.depths[indices],
            [self.sequences[index] for index in segments],
        )

    def append_step(self, first_slot: int) -> "SegmentLayout":
        """Return the layout with one new row for each segment, in the slots from `first_slot` on, with no transfer."""
        lengths = [length + 1 for length in self.lengths]
        depths = self.device_lengths.long()
        slots = torch.arange(first_slot, first_slot + len(lengths), device=depths.device)
        paths = torch.nn.functional.pad(self.paths, (0, max(lengths) - self.paths.shape[1]))
        paths = paths.scatter(1, depths[:, None], slots[:, None])
        return SegmentLayout(paths, lengths, [1] * len(lengths), self.device_lengths + 1, depths, self.sequences)

    def to_device(self, device: torch.device) -> "SegmentLayout":
        """Return the layout on `device`. The copy for each device is made once."""
        if device == self.paths.device:
            return self
        if device not in self._memo:
            paths, lengths, depths = (tensor.to(device) for tensor in (self.paths, self.device_lengths, self.depths))
            self._memo[device] = SegmentLayout(paths, self.lengths, self.row_counts, lengths, depths, self.sequences)
        return self._memo[device]

    def split_segments(self) -> list[tuple[slice, Tensor, "SegmentLayout"]]:
        """Return for each segment its rows, its path, and its layout as one suffix whose slots are that path."""
        if "segments" not in self._memo:
            self._memo["segments"] = []
            fields = zip(
                self.paths, self.lengths, self.row_counts, accumulate(self.row_counts), self.sequences, strict=True
            )
            for path, length, row_count, stop, sequence in fields:
                layout = SegmentLayout.from_sequence(length - row_count, row_count, path.device, sequence)
                self._memo["segments"].append((slice(stop - row_count, stop), path[:length], layout))
        return self._memo["segments"]

    def repeat_by_row(self, segment_values: Sequence[int]) -> Tensor:
        """Return [row]: each row's entry of `segment_values`."""
        memo_key = "by row", tuple(segment_values)
        if memo_key not in self._memo:
            self._memo[memo_key] = copy_to_device(np.repeat(segment_values, self.row_counts), self.paths.device)
        return self._memo[memo_key]

    def get_row_slots(self) -> Tensor:
        """Return [row, depth]: the slots that each row attends to, for one sequence whose last segment ends it."""
        depths = torch.arange(self.paths.shape[1], device=self.paths.device)
        paths = torch.where(depths < self.device_lengths[:, None], self.paths, self.paths[-1])
        return paths[self.repeat_by_row(range(len(self.row_counts)))]

    def attend_prefix(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        score_config: AttentionScoreConfig,
        score_offset: Tensor | None,
        excluded_positions: Tensor | None = None,
    ) -> PartialAttention:
        """Compute attention over the prefix. Only a window needs a mask, which also masks `excluded_positions`."""
        prefix_length, window = key.shape[2], score_config.window
        if window is None or window.covers_range(-prefix_length, max(self.lengths)):
            assert excluded_positions is None
            return attend_constant_keys(query, key, value, score_config, None, score_offset)
        start = max(0, prefix_length - window.size)
        if ("prefix", window) not in self._memo:
            key_depths = torch.arange(start - prefix_length, 0, device=query.device)
            is_masked = build_mask(self.depths, key_depths, window)
            if excluded_positions is not None:
                is_masked |= torch.isin(key_depths + prefix_length, excluded_positions.to(query.device))
            self._memo["prefix", window] = MASK_BIAS * is_masked[None, None]
        bias = self._memo["prefix", window]
        score_offset = None if score_offset is None else score_offset[:, start:]
        return attend_constant_keys(query, key[:, :, start:], value[:, :, start:], score_config, bias, score_offset)

    def attend_suffix(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        score_config: AttentionScoreConfig,
        slot_bias: Tensor | None = None,
    ) -> PartialAttention:
        """Compute each row's attention over its suffix, at a cost that is linear in the number of segments.

        `slot_bias` [head or 1, slot] is added to the scores.
        """
        scale, cap, window = score_config.scale, score_config.cap, score_config.window
        if window is not None and window.covers_range(0, max(self.lengths)):
            window = None
        if slot_bias is not None:
            return self._attend_in_blocks(query, key, value, score_config, window, slot_bias.clamp(min=MASK_BIAS))
        # If one suffix has all slots, its rows need no gathered keys, and its last row needs no mask either.
        if window is None and self.lengths == [key.shape[2]] and self.row_count in (1, key.shape[2]):
            return kernels.compute_attention(query, key, value, scale, causal=self.row_count == key.shape[2], cap=cap)
        window_size, chunk_origin = window or (None, None)
        if len(query) == 1 and kernels.can_use_flash(query, key, value) and cap is None and chunk_origin is None:
            keys, values = (tensor[0].transpose(0, 1)[self.paths] for tensor in (key, value))
            starts, max_row_count = (self._get_row_starts(), self._get_key_starts()), max(self.row_counts)
            return kernels.attend_flash_segments(
                query, keys, values, scale, *starts, max_row_count, self.device_lengths, window_size
            )
        return self._attend_in_blocks(query, key, value, score_config, window)

    def _get_row_starts(self) -> Tensor:
        """Return int32 [segment + 1]: the first row of each segment, followed by `row_count`."""
        if "row starts" not in self._memo:
            device = self.paths.device
            if self.row_count == len(self.row_counts):
                self._memo["row starts"] = torch.arange(self.row_count + 1, dtype=torch.int32, device=device)
            else:
                self._memo["row starts"] = copy_to_device([0, *accumulate(self.row_counts)], device, torch.int32)
        return self._memo["row starts"]

    def _get_key_starts(self) -> Tensor:
        """Return int32 [segment + 1]: the boundaries of the padded paths."""
        if "key starts" not in self._memo:
            stop, step = self.paths.numel() + 1, self.paths.shape[1]
            self._memo["key starts"] = torch.arange(0, stop, step, dtype=torch.int32, device=self.paths.device)
        return self._memo["key starts"]

    def _attend_in_blocks(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        score_config: AttentionScoreConfig,
        window: AttentionWindow | None,
        slot_bias: Tensor | None = None,
    ) -> PartialAttention:
        if ("blocks", window) not in self._memo:
            self._memo["blocks", window] = plan_blocks(self.paths, self.lengths, self.row_counts, self.depths, window)
        return attend_blocks(query, key, value, score_config, self._memo["blocks", window], slot_bias)
