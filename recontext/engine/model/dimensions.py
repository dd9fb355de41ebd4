"""A model's dimensions and FLOP estimates. They need no weights, so a model on the meta device has them too."""

import math
from dataclasses import dataclass
from typing import Any

from torch import nn

from recontext.engine.model.submodules import find_submodules


def _count_active_weights(block: nn.Module, text_config: Any) -> float:
    """Count the matrix weights of `block` that one token uses. In a mixture of experts, that is its routed experts'."""
    weight_count = 0.0
    for weight in block.parameters():
        if (quantization_state := getattr(weight, "quant_state", None)) is not None:  # packed by bitsandbytes
            weight_count += math.prod(quantization_state.shape)
        elif weight.ndim == 3:  # [expert, ...]
            weight_count += weight[0].numel() * getattr(text_config, "num_experts_per_tok", len(weight))
        elif weight.ndim == 2:
            weight_count += weight.numel()
    return weight_count


@dataclass(frozen=True)
class ModelDimensions:
    """The sizes that determine a model's compute and cache memory."""

    layer_count: int
    attention_layer_count: int
    d_model: int
    attention_width: int
    """The combined width of all query heads."""
    active_weights_per_layer: float
    """The number of weights that one token uses in one layer."""
    cache_values_per_token: int
    """The number of elements in one token's keys and values, over all layers."""

    @classmethod
    def from_model(cls, model: Any) -> "ModelDimensions":
        """Read the dimensions of the Hugging Face `model`."""
        text_config = model.config.get_text_config()
        blocks = find_submodules(model).blocks
        attentions = [block.heads for block in blocks if block.heads]
        return cls(
            layer_count=len(blocks),
            attention_layer_count=len(attentions),
            d_model=text_config.hidden_size,
            attention_width=text_config.num_attention_heads * attentions[-1].d_head,
            active_weights_per_layer=_count_active_weights(blocks[-1].block, text_config),
            cache_values_per_token=sum(2 * attention.kv_head_count * attention.d_head for attention in attentions),
        )

    def estimate_token_flops(self, length: float) -> float:
        """Estimate the FLOPs of one token after `length` others. A sliding window would need fewer."""
        weight_flops = 2 * self.layer_count * self.active_weights_per_layer
        attention_flops = 4 * self.attention_layer_count * self.attention_width * length
        return weight_flops + attention_flops

    def estimate_suffix_flops(self, prefix_length: int, token_count: int, last_layer: int | None = None) -> float:
        """Estimate the FLOPs of `token_count` tokens after a prefix, in a pass that stops at `last_layer`'s keys."""
        layer_fraction = 1 if last_layer is None else last_layer / self.layer_count
        return token_count * self.estimate_token_flops(prefix_length + token_count / 2) * layer_fraction

    def estimate_prefill_flops(self, length: int) -> float:
        """Estimate the FLOPs of a prefill of `length` tokens, which stops at the last layer's keys."""
        return length * self.estimate_token_flops(length / 2) * (self.layer_count - 1) / self.layer_count
