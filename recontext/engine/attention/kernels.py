"""Attention by the fastest kernel that the device supports, in memory that is linear in the number of keys.

Queries are [batch, head, row, d_head]. Keys and values are [batch, group, slot, d_head], with one group for each
key/value head, and are never repeated across query heads.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from recontext.engine.attention import onednn
from recontext.engine.hardware.devices import has_flash, prefers_cudnn

MASK_BIAS = -1e30
"""The score bias of a masked key. It is finite, so that a fully masked row has zero weight in a merge, not NaN."""

# On an H200, cuDNN runs at 610 TFLOP/s and flash at 350, but cuDNN takes 0.04 s to plan each new shape.
# Over 32 layers, a product of this size amortises that.
_CUDNN_MIN_FLOPS = 1e12
_MAX_EXPLICIT_SCORES = 2**26
_MAX_CAUSAL_ROWS = 256
"""With oneDNN, causal attention over more rows than this is bisected."""

aten = torch.ops.aten
_cpu_flash = aten._scaled_dot_product_flash_attention_for_cpu


class PartialAttention(NamedTuple):
    """Attention over a subset of the keys."""

    z: Tensor
    """[batch, head, row, d_head]"""
    log_mass: Tensor
    """[batch, head, row]: the log-sum-exp of the scores, in float32."""


def merge_outputs(first: PartialAttention, second: PartialAttention) -> Tensor:
    """Return the `z` of `merge_partials`."""
    second_weight = torch.sigmoid(second.log_mass - first.log_mass).unsqueeze(-1)
    return torch.lerp(first.z, second.z.to(first.z.dtype), second_weight.to(first.z.dtype))


def merge_partials(first: PartialAttention, second: PartialAttention) -> PartialAttention:
    """Merge attention over two disjoint sets of keys into attention over their union."""
    return PartialAttention(merge_outputs(first, second), torch.logaddexp(first.log_mass, second.log_mass))


def concatenate_rows(partials: Sequence[PartialAttention]) -> PartialAttention:
    """Concatenate `partials` along the row axis."""
    if len(partials) == 1:
        return partials[0]
    z = torch.cat([partial.z for partial in partials], dim=2)
    return PartialAttention(z, torch.cat([partial.log_mass for partial in partials], dim=2))


def needs_gradients(*tensors: Tensor) -> bool:
    """Return whether autograd would record an operation on `tensors`."""
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def can_use_flash(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Return whether the CUDA flash kernels support the dtype, head width and device of these tensors."""
    d_head = query.shape[-1]
    is_supported = query.dtype != torch.float32 and d_head % 8 == 0 and d_head <= 256 and value.shape[-1] == d_head
    return is_supported and has_flash(query.device) and not needs_gradients(query, key, value)


def _fold_heads(tensor: Tensor, group_count: int) -> Tensor:
    """Reshape the heads that share a key/value head into additional rows of one head."""
    return tensor.reshape(tensor.shape[0], group_count, -1, tensor.shape[-1])


def _unfold_heads(z: Tensor, log_mass: Tensor, query: Tensor) -> PartialAttention:
    return PartialAttention(z.reshape(*query.shape[:3], -1), log_mass.reshape(query.shape[:3]))


def compute_scores(query: Tensor, key: Tensor, scale: float, cap: float | None = None) -> Tensor:
    """Compute float32 scores [batch, head, row, slot], soft-capped at `cap`."""
    folded_query = _fold_heads(query, key.shape[1])
    if can_use_flash(query, key, key):  # These GPUs can output their float32 accumulators, so `key` is not upcast.
        scores = torch.bmm(folded_query.flatten(0, 1), key.flatten(0, 1).mT, out_dtype=torch.float32).mul_(scale)
    else:
        scores = (folded_query.float() * scale) @ key.float().mT
    if cap is not None:
        scores = cap * torch.tanh(scores / cap)
    return scores.view(*query.shape[:3], -1)


def mix_values(pattern: Tensor, value: Tensor) -> Tensor:
    """Weight `value` by `pattern` [batch, head, row, slot], and return float32 [batch, head, row, d_head]."""
    return (_fold_heads(pattern, value.shape[1]).float() @ value.float()).view(*pattern.shape[:3], -1)


def get_band_height(query: Tensor, slot_count: int) -> int:
    """Return how many rows of `query` may have materialised scores over `slot_count` keys at a time."""
    return max(1, _MAX_EXPLICIT_SCORES // (query.shape[0] * query.shape[1] * slot_count))


def compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    bias: Tensor | None = None,
    causal: bool = False,
    cap: float | None = None,
) -> PartialAttention:
    """Compute the attention of `query` over `key` and `value`.

    `bias` is float32 [batch or 1, head or 1, row, slot]. With `causal`, rows and slots must be the same tokens.
    """
    if cap is not None:  # No fused kernel supports a soft cap.
        return _attend_unfused(query, key, value, scale, bias, causal, cap)
    if bias is None and can_use_flash(query, key, value):
        return _attend_on_gpu(query, key, value, scale, causal)
    if query.device.type != "cpu" or needs_gradients(query, key, value) or value.shape[-1] != key.shape[-1]:
        return _attend_unfused(query, key, value, scale, bias, causal)
    return _attend_on_cpu(query, key, value, scale, bias, causal)


def _attend_on_cpu(
    query: Tensor, key: Tensor, value: Tensor, scale: float, bias: Tensor | None, causal: bool
) -> PartialAttention:
    can_use_onednn = onednn.IS_PREFERRED and query.dtype != torch.float16 and bias is None
    if can_use_onednn and causal and query.shape[2] > _MAX_CAUSAL_ROWS:
        return _bisect_causal_attention(query, key, value, scale)
    rows = query if causal or bias is not None else _fold_heads(query, key.shape[1])
    if can_use_onednn and not causal and onednn.should_use_onednn(rows.shape[2], key.shape[2]):
        inputs_by_head = zip(rows.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1), strict=True)
        outputs_by_head = [_attend_one_head(*inputs, scale) for inputs in inputs_by_head]
        z, log_mass = map(torch.stack, zip(*outputs_by_head, strict=True))
    else:
        z, log_mass = _cpu_flash(rows, key, value, 0.0, causal, attn_mask=bias, scale=scale)
    return _unfold_heads(z, log_mass, query)


def _attend_one_head(rows: Tensor, keys: Tensor, values: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    if onednn_output := onednn.attend_head(rows * scale, keys, values):
        return onednn_output
    z, log_mass = _cpu_flash(rows[None, None], keys[None, None], values[None, None], scale=scale)
    return z[0, 0], log_mass[0, 0]


def _bisect_causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> PartialAttention:
    """Split the tokens in half, so that only small diagonal blocks need the slower causal kernel."""
    midpoint = query.shape[2] // 2
    queries, keys, values = (tensor.tensor_split([midpoint], dim=2) for tensor in (query, key, value))
    first_diagonal = compute_attention(queries[0], keys[0], values[0], scale, causal=True)
    second_diagonal = compute_attention(queries[1], keys[1], values[1], scale, causal=True)
    off_diagonal = compute_attention(queries[1], keys[0], values[0], scale)
    return concatenate_rows([first_diagonal, merge_partials(second_diagonal, off_diagonal)])


def _attend_on_gpu(query: Tensor, key: Tensor, value: Tensor, scale: float, causal: bool) -> PartialAttention:
    flops = 4 * query.numel() * key.shape[2] / (2 if causal else 1)
    if flops >= _CUDNN_MIN_FLOPS and prefers_cudnn(query.device) and query.shape[-1] <= 128:
        outputs = aten._scaled_dot_product_cudnn_attention(query, key, value, None, True, 0.0, causal, scale=scale)
    else:
        # With folded heads, a few rows read each key once, and the kernel splits the keys among the multiprocessors.
        rows = query if causal else _fold_heads(query, key.shape[1])
        outputs = aten._scaled_dot_product_flash_attention(rows, key, value, 0.0, causal, scale=scale)
    return _unfold_heads(outputs[0], outputs[1], query)


def attend_flash_segments(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    row_starts: Tensor,
    key_starts: Tensor,
    max_row_count: int,
    lengths: Tensor,
    window_size: int | None,
) -> PartialAttention:
    """Compute causal attention for several sequences in one call of the variable-length kernel, with no mask tensor.

    The rows of `query` are the last tokens of each sequence, and `row_starts` holds their boundaries. `key` and
    `value` are [sequence, slot, group, d_head], of which each sequence uses the first `lengths` slots, and
    `key_starts` holds their boundaries.
    """
    max_length = key.shape[1]
    if max_row_count == 1 and window_size is None:
        # This window masks nothing, but it stops the kernel from regrouping the heads and their log-sum-exp.
        window_size = max_length
    z, log_mass, *_ = aten._flash_attention_forward(
        *(query[0].transpose(0, 1), key.flatten(0, 1), value.flatten(0, 1)),
        *(row_starts, key_starts, max_row_count, max_length),
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
        window_size_left=None if window_size is None else window_size - 1,
        window_size_right=None if window_size is None else 0,
        seqused_k=lengths,
    )
    return PartialAttention(z.transpose(0, 1)[None], log_mass.reshape(query.shape[:3]))


def _attend_unfused(
    query: Tensor, key: Tensor, value: Tensor, scale: float, bias: Tensor | None, causal: bool, cap: float | None = None
) -> PartialAttention:
    """Compute attention by matrix products, one band of rows at a time. This is portable and differentiable."""

    def attend_band(start: int, rows: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        stop = start + rows.shape[2]
        if causal:
            key, value = key[:, :, :stop], value[:, :, :stop]
        scores = compute_scores(rows, key, scale, cap)
        if causal:
            scores = scores + scores.new_full(scores.shape[2:], MASK_BIAS).triu(start + 1)
        if bias is not None:
            scores = scores + bias[:, :, start:stop]
        return mix_values(scores.softmax(-1), value).to(value.dtype), scores.logsumexp(-1)

    band_height = get_band_height(query, key.shape[2])
    partials = []
    for start in range(0, query.shape[2], band_height):
        inputs = start, query[:, :, start : start + band_height], key, value
        if needs_gradients(query, key, value):
            # The backward pass recomputes the scores, since those of all layers would not fit in memory.
            outputs = checkpoint(attend_band, *inputs, use_reentrant=False)
        else:
            outputs = attend_band(*inputs)
        partials.append(PartialAttention(*outputs))
    return concatenate_rows(partials)
