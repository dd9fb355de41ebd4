"""One token of the gated delta rule on a CPU, which updates the recurrent state in place.

The reference implementation in transformers allocates five tensors of the state's size for each token. For a batch,
the page faults of those allocations take longer than the rest of the layer.
"""

from typing import Any

import torch
from torch import Tensor

_NORM_EPSILON = 1e-6


def _normalize_heads(tensor: Tensor) -> Tensor:
    return tensor * (tensor.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt()


def step_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor,
    use_qk_l2norm_in_kernel: bool,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """Compute S = exp(g) S + k delta^T with delta = beta (v - exp(g) S^T k), and the output S^T q / sqrt(d_key).

    The parameters have the names of the kernel that this replaces.

    Args:
        query: [sequence, 1, key head, d_key].
        key: [sequence, 1, key head, d_key].
        value: [sequence, 1, head, d_value].
        g: The logarithm of the decay, [sequence, 1, head].
        beta: The step size, [sequence, 1, head].
        initial_state: S, [sequence, head, d_key, d_value]. It is overwritten if it is float32.
        use_qk_l2norm_in_kernel: Whether to normalise the queries and keys.

    Returns:
        The output [sequence, 1, head, d_value], and the new state in float32.
    """
    state = initial_state.float()
    vectors = torch.stack([key[:, 0], query[:, 0]], dim=2).float()
    if use_qk_l2norm_in_kernel:
        vectors = _normalize_heads(vectors)
    vectors = vectors.repeat_interleave(value.shape[2] // key.shape[2], dim=1)
    keys, queries = vectors.unbind(2)
    decay = g[:, 0, :, None, None].float().exp()

    key_reads, query_reads = (vectors @ state * decay).unbind(2)
    delta = beta[:, 0, :, None] * (value[:, 0] - key_reads)
    state.mul_(decay).addcmul_(keys[..., :, None], delta[..., None, :])
    output = (query_reads + (queries * keys).sum(-1, keepdim=True) * delta) / key.shape[-1] ** 0.5
    return output[:, None].to(query.dtype), state
