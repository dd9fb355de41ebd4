"""Fused attention over a prefix that has moved or biased spans."""

from collections.abc import Iterator
from functools import reduce

import torch
from torch import Tensor

from recontext.engine.attention import kernels
from recontext.engine.attention.autograd import attend_constant_keys
from recontext.engine.attention.eager import PromptKeys
from recontext.engine.attention.kernels import MASK_BIAS, PartialAttention
from recontext.engine.attention.prefix_edits import EditedSegment
from recontext.engine.attention.score_config import build_mask
from recontext.engine.attention.segment_layout import SegmentLayout

_MAX_LOOPED_RANGES = 8
_MIN_LOOPED_RANGE_LENGTH = 256
"""On a CPU, more and shorter unedited ranges than these take longer in a call each than in one masked call."""


def attend_edited_prefix(query: Tensor, keys: PromptKeys, values: Tensor, layout: SegmentLayout) -> PartialAttention:
    """Compute the attention of `query` [1, head, row, d_head] over the prefix, under each row's span edits."""
    assert keys.prefix is not None
    selection = keys.editor.get_segment(layout.sequences) if keys.editor else None
    if selection is None:
        return layout.attend_prefix(query, keys.prefix, values, keys.score_config, keys.score_offset)
    segment, set_indices = selection
    edited = _attend_segment(query, keys, values, layout, segment, layout.repeat_by_row(set_indices))
    unedited = _attend_unedited(query, keys, values, layout, segment)
    return reduce(kernels.merge_partials, unedited, PartialAttention(edited.z.float(), edited.log_mass))


def _attend_unedited(
    query: Tensor, keys: PromptKeys, values: Tensor, layout: SegmentLayout, segment: EditedSegment
) -> Iterator[PartialAttention]:
    """Yield attention results that together cover the positions outside `segment`."""
    prefix, score_config, score_offset = keys.prefix, keys.score_config, keys.score_offset
    assert prefix is not None
    if score_config.window and not score_config.window.covers_range(-keys.prefix_length, max(layout.lengths)):
        yield layout.attend_prefix(query, prefix, values, score_config, score_offset, segment.positions)
    elif query.is_cpu and _is_fragmented(segment, keys.prefix_length):
        mask = torch.zeros(keys.prefix_length).index_fill_(0, segment.positions.cpu(), MASK_BIAS)
        bias = mask.expand(1, 1, query.shape[2], -1)
        yield attend_constant_keys(query, prefix, values, score_config, bias, score_offset)
    else:
        for positions in segment.unedited_ranges:
            slots = slice(positions.start, positions.stop)
            offset = None if score_offset is None else score_offset[:, slots]
            yield attend_constant_keys(query, prefix[:, :, slots], values[:, :, slots], score_config, None, offset)


def _is_fragmented(segment: EditedSegment, prefix_length: int) -> bool:
    range_count = len(segment.unedited_ranges)
    return range_count > _MAX_LOOPED_RANGES and prefix_length < range_count * _MIN_LOOPED_RANGE_LENGTH


def _attend_segment(
    query: Tensor, keys: PromptKeys, values: Tensor, layout: SegmentLayout, segment: EditedSegment, row_sets: Tensor
) -> PartialAttention:
    """Compute attention over the edited columns, in bands of rows that bound the size of the bias."""
    assert keys.prefix is not None
    score_config = keys.score_config
    positions = segment.positions.to(query.device)
    segment_keys = segment.select_keys(keys.layer, keys.prefix)
    segment_values = values.index_select(2, positions)
    table = segment.get_bias_table(keys.layer, query.shape[1]).to(query.device).clamp(min=MASK_BIAS)
    if keys.score_offset is not None:
        table = table + keys.score_offset.index_select(1, positions)

    band_height = kernels.get_band_height(query, len(positions))
    bands = zip(query.split(band_height, 2), row_sets.split(band_height), layout.depths.split(band_height), strict=True)
    partials = []
    for band_query, band_sets, depths in bands:
        bias = table.index_select(0, band_sets).transpose(0, 1)
        if score_config.window:
            bias = torch.where(build_mask(depths, positions - keys.prefix_length, score_config.window), MASK_BIAS, bias)
        partials.append(
            kernels.compute_attention(
                band_query,
                segment_keys,
                segment_values,
                score_config.scale,
                bias.contiguous()[None],
                cap=score_config.cap,
            )
        )
    return kernels.concatenate_rows(partials)
