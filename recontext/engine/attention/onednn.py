"""CPU attention as two oneDNN matrix products per block, with no elementwise pass over the scores between them.

oneDNN can fuse a sigmoid into a product's float32 output, but not an exponential. For very negative x the two agree:
sigmoid(x) = exp(x) / (1 + exp(x)). So each row's scores are shifted into that range, and the sum of the weights then
verifies that all of them were.
"""

import math

import torch
from torch import Tensor

from recontext.engine.hardware.devices import get_cpu_features

# PyTorch's fused CPU kernel multiplies through MKL, which runs at a third of this rate on AMD's AVX-512 cores.
IS_PREFERRED = bool(
    "AMD" in get_cpu_features().get("cpu_name", "")
    and get_cpu_features().get("avx512_bf16")
    and torch.backends.mkldnn.is_available()
)
_MIN_ROW_COUNT = 32
"""With fewer rows, reading the keys takes longer than multiplying them."""
_MIN_KEY_COUNT = 16384
"""With this many keys, even a few rows amortise one call for each head."""

_BAND_ROWS = 512
_BLOCK_SCORES = 2**19
_SCORE_SHIFT = 50.0
_SAMPLED_KEY_COUNT = 16
_MAX_MASS = {torch.float32: math.exp(-17), torch.bfloat16: math.exp(-7)}
"""Below this sum of weights, sigmoid equals exp within the rounding of the dtype."""
_MIN_MASS = math.exp(-60)
"""Above this sum of weights, those that underflow, at exp(-87), are negligible."""


def should_use_onednn(row_count: int, key_count: int) -> bool:
    """Return whether one head of this size is faster with oneDNN than with PyTorch's fused kernel."""
    return row_count >= _MIN_ROW_COUNT or key_count >= _MIN_KEY_COUNT


def _apply_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "none") -> Tensor:
    """Compute `activation(inputs @ weight.T + bias)`. On a matrix that is not dense, oneDNN is 100 times slower."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, activation, [], "")


def attend_head(rows: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor] | None:
    """Compute z [row, d_head] and the log-sum-exp [row] of one head, from scaled queries `rows` [row, d_head].

    Each row's shift is estimated from the first and last keys. Return None if some row's maximum score lies too far
    above that estimate for the result to be exact.
    """
    rows, keys = rows.contiguous(), keys.contiguous()
    d_head = values.shape[1]
    sampled_keys = torch.cat([keys[:_SAMPLED_KEY_COUNT], keys[-_SAMPLED_KEY_COUNT:]])
    offsets = -_SCORE_SHIFT - _apply_linear(rows, sampled_keys).amax(-1)
    compute_sums = _compute_sums_in_blocks if len(rows) >= _MIN_ROW_COUNT else _compute_sums_unblocked
    sums = compute_sums(rows, offsets, keys, values)
    mass = sums[:, d_head]
    if not _MIN_MASS < mass.min() <= mass.max() < _MAX_MASS[rows.dtype]:
        return None
    return (sums[:, :d_head] / mass[:, None]).to(values.dtype), mass.log() - offsets


def _compute_sums_in_blocks(rows: Tensor, offsets: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Compute float32 [row, d_head + 1]: the sum of the weighted values, followed by the sum of the weights."""
    d_head = values.shape[1]
    sums = torch.zeros(math.ceil(len(rows) / _BAND_ROWS), d_head + 1, min(len(rows), _BAND_ROWS))
    bands = list(zip(rows.split(_BAND_ROWS), offsets.split(_BAND_ROWS), sums, strict=True))
    block_length = _BLOCK_SCORES // sums.shape[2]
    for block_keys, block_values in zip(keys.split(block_length), values.split(block_length), strict=True):
        augmented_values = block_values.new_ones(d_head + 1, len(block_values))  # The row of ones sums the weights.
        augmented_values[:d_head] = block_values.T
        for band_rows, band_offsets, band_sums in bands:
            weights = _apply_linear(block_keys, band_rows, band_offsets, "sigmoid")
            band_sums[:, : len(band_rows)] += _apply_linear(augmented_values, weights.T)
    return sums.transpose(1, 2).flatten(0, 1)[: len(rows)]


def _compute_sums_unblocked(rows: Tensor, offsets: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Compute the result of `_compute_sums_in_blocks` for a few rows, by transposing the weights and not the values."""
    weights = _apply_linear(keys, rows, offsets, "sigmoid").T.contiguous()
    value_sums = _apply_linear(weights, values.contiguous().T)
    return torch.cat([value_sums.float(), weights.sum(-1, keepdim=True, dtype=torch.float32)], dim=1)
