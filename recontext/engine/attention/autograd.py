"""Differentiable attention over a constant prefix. The forward pass is fused, and saves no scores for the backward."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import linear

from recontext.engine.attention import kernels
from recontext.engine.attention.kernels import PartialAttention
from recontext.engine.attention.score_config import AttentionScoreConfig
from recontext.engine.hardware.devices import is_gpu

# The number of scores in one block of the backward pass. On a CPU a block should fit in the processor cache.
_CPU_SCORES = 2**18
_GPU_SCORES = 2**26


def _compute_group_gradients(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    d_z: Tensor,
    log_mass: Tensor,
    offset: Tensor,
    cap: float | None,
    bias: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Compute the gradients of the heads that share one key/value head: d score = pattern * (d_z . value + offset).

    `queries`, which are scaled, and `d_z` have the shape [head, row, d_head]. Return the gradient of `queries`, and
    the gradient of the scores summed over rows, [head, slot].
    """
    head_count, dtype = len(queries), queries.dtype
    # `linear` adds its bias before it rounds, so bfloat16 is precise enough where the pattern is large.
    shift = -log_mass.flatten().to(dtype)
    rounding_correction = (-log_mass.flatten() - shift).exp()
    queries = queries.flatten(0, 1)
    d_z = (d_z.flatten(0, 1) * rounding_correction[:, None]).to(dtype)
    offset = (offset.flatten() * rounding_correction).to(dtype)

    d_queries = torch.zeros_like(queries, dtype=torch.float32)
    d_score_blocks = []
    block_length = max(1, (_GPU_SCORES if is_gpu(queries.device) else _CPU_SCORES) // len(queries))
    for start in range(0, len(keys), block_length):
        slots = slice(start, start + block_length)
        block_keys, block_values = keys[slots].to(dtype), values[slots].to(dtype)
        if cap is None:
            scores = linear(block_keys, queries, shift)
        else:
            tanh_scores = torch.tanh(linear(block_keys, queries) / cap)
            scores = cap * tanh_scores + shift
        if bias is not None:
            # In a fully masked row, the mask bias and the shift do not cancel exactly, hence the clamp.
            scores = (scores + bias[:, slots].T.repeat(1, head_count)).clamp_(max=0)
        d_scores = scores.exp_().mul_(linear(block_values, d_z, offset))
        d_score_blocks.append(d_scores.unflatten(1, (head_count, -1)).sum(-1))
        d_queries += (d_scores if cap is None else d_scores * (1 - tanh_scores.square())).T @ block_keys
    return d_queries.unflatten(0, (head_count, -1)), torch.cat(d_score_blocks).T.float()


class _ConstantKeyAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        _score_offset: Tensor | None,
        key: Tensor,
        value: Tensor,
        score_config: AttentionScoreConfig,
        bias: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        z, log_mass = kernels.compute_attention(query, key, value, score_config.scale, bias, cap=score_config.cap)
        ctx.save_for_backward(query, z, log_mass)
        ctx.constants = key, value, score_config, bias
        return z, log_mass

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_z: Tensor, d_log_mass: Tensor) -> tuple[Tensor | None, ...]:
        query, z, log_mass = ctx.saved_tensors
        key, value, score_config, bias = ctx.constants
        offset = d_log_mass - (d_z.float() * z.float()).sum(-1)
        keeps_bfloat16 = query.dtype == torch.bfloat16 and score_config.cap is None and bias is None
        queries = (query if keeps_bfloat16 else query.float()) * score_config.scale
        group_count = key.shape[1]
        queries, d_z, log_mass, offset = (
            tensor[0].unflatten(0, (group_count, -1)) for tensor in (queries, d_z, log_mass, offset)
        )
        bias = None if bias is None else bias[0, 0]
        compute_gradients = partial(_compute_group_gradients, cap=score_config.cap, bias=bias)
        d_queries, d_scores = [], []
        for group_inputs in zip(queries, key[0], value[0], d_z, log_mass, offset, strict=True):
            group_d_queries, group_d_scores = compute_gradients(*group_inputs)
            d_queries.append(group_d_queries)
            d_scores.append(group_d_scores)
        d_query = (torch.cat(d_queries)[None] * score_config.scale).to(query.dtype)
        d_score_offset = torch.cat(d_scores) if ctx.needs_input_grad[1] else None
        return d_query, d_score_offset, None, None, None, None


def attend_constant_keys(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_config: AttentionScoreConfig,
    bias: Tensor | None,
    score_offset: Tensor | None,
) -> PartialAttention:
    """Compute attention for a batch of one, with gradients for `query` and `score_offset` only.

    `score_offset` is a tensor of zeros [head, slot]. Its gradient is that of the scores, summed over rows.
    """
    if score_offset is None and not kernels.needs_gradients(query):
        return kernels.compute_attention(query, key, value, score_config.scale, bias, cap=score_config.cap)
    return PartialAttention(*_ConstantKeyAttention.apply(query, score_offset, key, value, score_config, bias))
