"""The shortest possible time of a pass: its arithmetic at the matrix rate, or its reads at the memory bandwidth."""

from dataclasses import dataclass

import torch

from experiments.bench.cost_model import count_weight_bytes, measure_matmul_rate
from experiments.bench.timing import time_call
from recontext.backbone import Backbone

_BANDWIDTH_BYTES = 2**29
"""The size of the tensor that is read to measure the bandwidth. It exceeds a processor's caches."""


def measure_memory_bandwidth() -> float:
    """Return the best bytes per second of three sums over a large tensor on the CPU."""
    tensor = torch.ones(_BANDWIDTH_BYTES // 4)
    return tensor.nbytes / min(time_call(tensor.sum) for _ in range(3))


@dataclass(frozen=True)
class Floors:
    """Lower bounds on the seconds of `backbone`'s passes, in its dtype, if every token goes through every layer."""

    backbone: Backbone
    flops_per_second: float
    bytes_per_second: float

    @classmethod
    def measure(cls, backbone: Backbone) -> "Floors":
        """Measure the matrix rate and the memory bandwidth of the CPU."""
        return cls(backbone, measure_matmul_rate(backbone.device, backbone.model.dtype), measure_memory_bandwidth())

    def estimate_prefill(self, length: int) -> float:
        """Return the floor of a prefill of `length` tokens."""
        return self.backbone.dimensions.estimate_prefill_flops(length) / self.flops_per_second

    def estimate_pass(self, length: int, token_count: int, output_count: int) -> float:
        """Return the floor of `token_count` tokens after `length` others, with logits for `output_count` of them."""
        backbone = self.backbone
        flops = token_count * backbone.dimensions.estimate_token_flops(length) + output_count * 2 * backbone.W_U.numel()
        byte_count = count_weight_bytes(backbone) + length * backbone.cache_bytes_per_token
        if backbone.W_E.data_ptr() != backbone.W_U.data_ptr():  # A pass reads only a few rows of the embedding.
            byte_count -= backbone.W_E.nbytes
        return max(flops / self.flops_per_second, byte_count / self.bytes_per_second)
