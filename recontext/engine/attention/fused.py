"""One layer's attention by fused kernels: over the suffix and over the prefix, merged by their log-sum-exp."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from recontext.engine.attention import kernels
from recontext.engine.attention.eager import PromptKeys
from recontext.engine.attention.edited_prefix import attend_edited_prefix
from recontext.engine.attention.segment_layout import SegmentLayout
from recontext.engine.model.score_bias import ScoreBias

AttentionObserver = Callable[[PromptKeys, Tensor, kernels.PartialAttention], None]


def attend_fused(
    query: Tensor,
    keys: PromptKeys,
    prefix_values: Tensor | None,
    values: Tensor,
    layout: SegmentLayout,
    observer: AttentionObserver | None,
) -> Tensor:
    """Compute z [batch, head, row, d_head]. Only rows with a score bias have materialised scores, in bands."""
    layout = layout.to_device(query.device)
    if not keys.biases:
        return _attend_unbiased(query, keys, prefix_values, values, layout, observer)
    outputs = []
    unbiased_count = max(0, layout.row_count - max(bias.last_rows for bias in keys.biases))
    if unbiased_count:
        outputs.append(_attend_unbiased(query, keys, prefix_values, values, layout, observer)[:, :, :unbiased_count])
    band_height = kernels.get_band_height(query, keys.length)
    for start in range(unbiased_count, layout.row_count, band_height):
        rows = slice(start, start + band_height)
        depths = layout.depths[rows]
        pattern = keys.score_config.compute_pattern(keys.compute_scores(query[:, :, rows], depths))
        outputs.append(keys.mix_values(pattern, depths, prefix_values, values))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=2)


def attend_biased_segments(
    query: Tensor,
    keys: PromptKeys,
    prefix_values: Tensor | None,
    values: Tensor,
    layout: SegmentLayout,
    segment_biases: Sequence[Sequence[ScoreBias]],
) -> Tensor:
    """Compute `attend_fused` for each segment as a suffix of its own, under its entry of `segment_biases`."""
    outputs = []
    segments = layout.to_device(query.device).split_segments()
    for (rows, path, segment_layout), biases in zip(segments, segment_biases, strict=True):
        segment_keys = keys.select_path(path, segment_layout.sequences[0])
        segment_keys = replace(segment_keys, biases=[bias for bias in biases if keys.layer in bias.layers])
        segment_values = values.index_select(2, path)
        outputs.append(
            attend_fused(query[:, :, rows], segment_keys, prefix_values, segment_values, segment_layout, None)
        )
    return torch.cat(outputs, dim=2)


def _attend_unbiased(
    query: Tensor,
    keys: PromptKeys,
    prefix_values: Tensor | None,
    values: Tensor,
    layout: SegmentLayout,
    observer: AttentionObserver | None,
) -> Tensor:
    score_config = keys.score_config
    attention = layout.attend_suffix(query, keys.suffix, values, score_config, keys.slot_bias)
    if prefix_values is not None:
        prefix_attention = attend_edited_prefix(query, keys, prefix_values, layout)
        if observer is None and score_config.sinks is None:  # Nothing reads the merged log-sum-exp.
            return kernels.merge_outputs(attention, prefix_attention)
        attention = kernels.merge_partials(attention, prefix_attention)
    if observer is not None:
        observer(keys, query, attention)
    return score_config.apply_sinks(attention)
