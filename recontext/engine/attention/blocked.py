"""Attention of many segments as padded batches with explicit masks, where the variable-length kernel does not apply.

A band is a run of one segment's rows. A block is a batch of bands of similar size, which bounds the padding.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recontext.engine.attention import kernels
from recontext.engine.attention.kernels import MASK_BIAS, PartialAttention
from recontext.engine.attention.score_config import AttentionScoreConfig, AttentionWindow, build_mask
from recontext.engine.hardware.devices import copy_to_device

_BAND_ROWS = 128
_BLOCK_SLOTS = 2**16
_MIN_BAND_WIDTH = 64
"""Narrower bands are grouped with those of this width, since their padding costs less than another kernel call."""


class _RowBand(NamedTuple):
    """`height` rows of `segment` from `first_row` on, which attend to the depths `start_depth` to `stop_depth`."""

    segment: int
    first_row: int
    height: int
    start_depth: int
    stop_depth: int


@dataclass(frozen=True)
class _PaddedBlock:
    rows: Tensor
    """[band, row]"""
    slots: Tensor
    """[band, slot]"""
    bias: Tensor
    """[band, 1, row, slot]"""


@dataclass(frozen=True)
class BlockPlan:
    """The blocks of one pass, which all layers with the same window share."""

    blocks: list[_PaddedBlock]
    row_order: Tensor | None
    """[row]: the index of each row of the pass among the blocks' rows. None if one block has exactly those rows."""


def _split_into_bands(
    lengths: Sequence[int], row_counts: Sequence[int], window: AttentionWindow | None
) -> Iterator[_RowBand]:
    first_row = 0
    for segment, (length, row_count) in enumerate(zip(lengths, row_counts, strict=True)):
        for depth in range(length - row_count, length, _BAND_ROWS):
            height = min(_BAND_ROWS, length - depth)
            start_depth = 0 if window is None else max(0, depth - window.size + 1)
            yield _RowBand(segment, first_row, height, start_depth, depth + height)
            first_row += height


def _group_bands(bands: Iterator[_RowBand]) -> Iterator[list[_RowBand]]:
    """Yield groups of bands whose heights and widths agree within a factor of 2, of at most `_BLOCK_SLOTS` slots."""
    bands_by_size = defaultdict(list)
    for band in bands:
        width = max(_MIN_BAND_WIDTH, band.stop_depth - band.start_depth)
        bands_by_size[(band.height - 1).bit_length(), width.bit_length()].append(band)
    for (_, width_bits), similar_bands in bands_by_size.items():
        band_limit = max(1, _BLOCK_SLOTS >> width_bits)
        for start in range(0, len(similar_bands), band_limit):
            yield similar_bands[start : start + band_limit]


def plan_blocks(
    paths: Tensor, lengths: Sequence[int], row_counts: Sequence[int], depths: Tensor, window: AttentionWindow | None
) -> BlockPlan:
    """Plan the blocks for the attributes of a `SegmentLayout`, under `window`."""
    device = paths.device
    blocks = []
    row_order = np.zeros(sum(row_counts), dtype=np.int64)
    padded_row_count = 0
    for bands in _group_bands(_split_into_bands(lengths, row_counts, window)):
        segments, first_rows, heights, start_depths, stop_depths = np.array(bands).T[:, :, None]
        # Padding rows repeat a band's last row. Padding slots are deeper than all its rows, so they are masked.
        rows = first_rows + np.minimum(np.arange(heights.max()), heights - 1)
        row_order[rows] = padded_row_count + np.arange(rows.size).reshape(rows.shape)
        padded_row_count += rows.size
        device_rows = copy_to_device(rows, device)
        key_depths = copy_to_device(start_depths + np.arange((stop_depths - start_depths).max()), device)
        slots = paths[copy_to_device(segments, device), key_depths.clamp(max=paths.shape[1] - 1)]
        bias = MASK_BIAS * build_mask(depths[device_rows], key_depths, window)[:, None]
        blocks.append(_PaddedBlock(device_rows, slots, bias))
    is_in_order = len(blocks) == 1 and padded_row_count == len(row_order)
    return BlockPlan(blocks, None if is_in_order else copy_to_device(row_order, device))


def _split_bands(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Reshape `tensor` [batch, head, band * index, ...] to [batch * band, head, index, ...], given their `shape`."""
    return torch.unflatten(tensor, 2, shape).transpose(1, 2).flatten(0, 1)


def _gather_bands(tensor: Tensor, indices: Tensor) -> Tensor:
    """Gather `indices` [band, index] from `tensor` [batch, head, index, ...] into [batch * band, head, index, ...]."""
    return _split_bands(tensor.index_select(2, indices.flatten()), indices.shape)


def _flatten_bands(tensor: Tensor, batch_size: int) -> Tensor:
    """Reshape `tensor` [batch * band, head, row, ...] to [batch, head, band * row, ...]."""
    return tensor.unflatten(0, (batch_size, -1)).transpose(1, 2).flatten(2, 3)


def attend_blocks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_config: AttentionScoreConfig,
    plan: BlockPlan,
    slot_bias: Tensor | None,
) -> PartialAttention:
    """Compute attention with one kernel call per block of `plan`. `slot_bias` [head or 1, slot] is added to scores."""
    batch_size = len(query)
    partials = []
    for block in plan.blocks:
        bias = block.bias if batch_size == 1 else block.bias.repeat(batch_size, 1, 1, 1)
        if slot_bias is not None:
            bias = (bias + slot_bias[:, block.slots].transpose(0, 1)[:, :, None]).contiguous()
        keys, values = _gather_bands(key, block.slots), _gather_bands(value, block.slots)
        rows = _split_bands(query, block.rows.shape) if plan.row_order is None else _gather_bands(query, block.rows)
        z, log_mass = kernels.compute_attention(rows, keys, values, score_config.scale, bias, cap=score_config.cap)
        partials.append(PartialAttention(_flatten_bands(z, batch_size), _flatten_bands(log_mass, batch_size)))
    if plan.row_order is None:
        return partials[0]
    z, log_mass = kernels.concatenate_rows(partials)
    return PartialAttention(z.index_select(2, plan.row_order), log_mass.index_select(2, plan.row_order))
