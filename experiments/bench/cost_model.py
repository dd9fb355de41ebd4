"""FLOP and memory estimates for a model at a document length, computed from its dimensions alone.

The tests compare these estimates with a trace of the real code on the `meta` device.
"""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM

from recontext.backbone import Backbone
from recontext.engine.hardware.batch_limits import get_batch_limits
from recontext.engine.hardware.devices import get_hardware_name, get_synchronized_time
from recontext.engine.model.dimensions import ModelDimensions


def describe_machine(device: torch.device) -> dict[str, Any]:
    """Return the type and hardware name of `device`, and the versions of torch and transformers."""
    return {
        "device": device.type,
        "hardware": get_hardware_name(device),
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
    }


def count_weight_bytes(backbone: Backbone) -> int:
    """Return the size of the parameters of `backbone`."""
    return sum(weight.nbytes for weight in backbone.model.parameters())


def measure_matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Return the best FLOP/s of five large square matrix multiplications on `device` in `dtype`."""
    size = 1536 if device.type == "cpu" else 8192
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    best_seconds = float("inf")
    for _ in range(5):
        start = get_synchronized_time()
        torch.nn.functional.linear(matrix, matrix)
        best_seconds = min(best_seconds, get_synchronized_time() - start)
    return 2 * size**3 / best_seconds


@dataclass(frozen=True)
class CostModel:
    """Memory estimates for one model, dtype and device type."""

    shape: ModelDimensions
    parameter_count: int
    itemsize: int
    device: torch.device

    @classmethod
    def from_config(cls, config: Any, device: torch.device, dtype: torch.dtype) -> "CostModel":
        """Build the cost model of a Hugging Face `config` on `device` in `dtype`, without allocating weights."""
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config)
        return cls(ModelDimensions.from_model(model), model.num_parameters(), dtype.itemsize, device)

    @property
    def weight_bytes(self) -> int:
        """The size of the parameters."""
        return self.parameter_count * self.itemsize

    def compute_cache_bytes(self, token_count: int) -> int:
        """Return the size of the keys and values of `token_count` tokens."""
        return token_count * self.shape.cache_values_per_token * self.itemsize

    def estimate_activation_bytes(self, document_tokens: int, suffix_tokens: int) -> float:
        """Return the peak memory beyond the weights and the document's cache.

        It is the larger of the peaks for one prefill chunk of `document_tokens` and for a batch of `suffix_tokens`.
        """
        limits = get_batch_limits(self.device)
        prefill_bytes = self._estimate_pass_bytes(min(document_tokens, limits.prefill_tokens))
        batch_tokens = limits.get_batch_tokens(self.compute_cache_bytes(1))
        suffix_pass_bytes = self._estimate_pass_bytes(min(suffix_tokens, batch_tokens))
        # While suffixes are extended, there are two copies of their keys and values.
        suffix_cache_bytes = 2 * self.compute_cache_bytes(min(suffix_tokens, 3 * batch_tokens))
        return max(prefill_bytes, suffix_pass_bytes + suffix_cache_bytes)

    def _estimate_pass_bytes(self, token_count: int) -> float:
        """Return one layer's peak for `token_count` tokens, which occurs in the rotary embedding or in the MLP."""
        shape = self.shape
        rotary_values = token_count * (3 * shape.d_model + 6 * shape.attention_width)
        mlp_rows = min(token_count, get_batch_limits(self.device).mlp_rows)
        mlp_hidden_values = mlp_rows * shape.active_weights_per_layer / shape.d_model
        mlp_values = token_count * 4 * shape.d_model + mlp_hidden_values
        return self.itemsize * max(rotary_values, mlp_values)
