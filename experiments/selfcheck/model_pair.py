"""A small random model on the device under test, paired with its float32 reference on the CPU."""

import copy
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from experiments.bench.model_configs import build_task_tokenizer
from recontext.backbone import Backbone
from recontext.engine.model.spec import ModelSpec

PREFIX_LENGTH = 700
SUFFIX_LENGTH = 150
_COMMON_CONFIG = {
    "vocab_size": 2000,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "full attention": ("qwen3", {"head_dim": 128}),
    "sliding window": ("mistral", {"head_dim": 64, "sliding_window": 96}),
}
HYBRID = "hybrid"
_HYBRID_CONFIG = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 64,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "mlp_only_layers": [0, 1, 2],
}


@cache
def _build_hf_model(name: str) -> Any:
    """Build the float32 Hugging Face model `MODELS[name]`, or the one named `HYBRID`, with eager attention.

    Its weights make attention non-uniform. They are exact in bfloat16, so every dtype runs the same model.
    """
    model_type, overrides = ("qwen3_next", _HYBRID_CONFIG) if name == HYBRID else MODELS[name]
    config = AutoConfig.for_model(model_type, **_COMMON_CONFIG, **overrides)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    generator = torch.Generator().manual_seed(0)
    for parameter_name, weight in model.requires_grad_(False).named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        values = 1.3 + 0.1 * noise if weight.ndim == 1 else noise / weight.shape[1] ** 0.5
        if name == HYBRID and weight.ndim == 1:
            # Its norms add 1 to their weights. A low A_log makes a state decay slowly, so that a wrong one matters.
            values -= 5 if parameter_name.endswith("A_log") else 1
        weight.copy_(values.bfloat16())
    return model.eval()


@cache
def get_reference_backbone(name: str) -> Backbone:
    """Return the float32 CPU backbone of `MODELS[name]`."""
    return Backbone(_build_hf_model(name), build_task_tokenizer(), ModelSpec(name))


def generate_token_ids(count: int, seed: int = 0) -> list[int]:
    """Generate `count` random token ids from `seed`."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, _COMMON_CONFIG["vocab_size"], (count,), generator=generator).tolist()


@dataclass(frozen=True)
class ModelPair:
    """The `backbone` under test, with access to the reference model of the same `name`."""

    name: str
    backbone: Backbone

    @classmethod
    def from_name(cls, name: str, device: torch.device, dtype: torch.dtype) -> "ModelPair":
        """Copy the model `MODELS[name]` to `device`, with its parameters in `dtype`."""
        model = copy.deepcopy(_build_hf_model(name)).to(device)
        for weight in model.parameters():  # as in a loaded model, the rotary frequencies stay in float32
            weight.data = weight.data.to(dtype)
        return cls(name, Backbone(model, build_task_tokenizer(), ModelSpec(name)))

    @property
    def hf_model(self) -> Any:
        """The Hugging Face reference model, in float32 on the CPU."""
        return _build_hf_model(self.name)

    def run_eager_reference(self, ids: list[int], **options: Any) -> Any:
        """Run the reference model on `ids` with eager attention, passing `options` to its forward method."""
        return self.hf_model(torch.tensor([ids]), use_cache=False, **options)

    def build_attention_mask(self, length: int) -> Tensor:
        """Build the reference's additive causal mask [length, length], with its sliding window."""
        mask = torch.full((length, length), -torch.inf)
        return mask.triu(1) + mask.tril(-(self.hf_model.config.sliding_window or length))

    def scale_suffix_mlp(self, factor: float) -> AbstractContextManager[Any]:
        """Return a context in which the output of the reference's first MLP is scaled by `factor` after the prefix."""

        def scale_output(module: Any, inputs: Any, output: Tensor) -> Tensor:
            return torch.cat([output[:, :PREFIX_LENGTH], factor * output[:, PREFIX_LENGTH:]], dim=1)

        return self.hf_model.model.layers[0].mlp.register_forward_hook(scale_output)
