"""The `cfg` attribute that TransformerLens's tools read."""

from dataclasses import dataclass, field
from typing import Any

import torch

from recontext.engine.model.architectures import get_context_length
from recontext.engine.model.projections import get_execution_device
from recontext.engine.model.submodules import ModelSubmodules


@dataclass
class LensConfig:
    """A model's dimensions under TransformerLens's names. Where layers differ, these are the first layer's."""

    hf_model: Any = field(repr=False, compare=False)
    model_name: str
    n_layers: int
    n_heads: int
    n_key_value_heads: int
    d_head: int
    d_model: int
    d_mlp: int | None
    d_vocab: int
    n_ctx: int
    normalization_type: str
    parallel_attn_mlp: bool
    attn_only: bool = False
    use_attn_result: bool = True
    """Whether a cache with no `names_filter` includes `hook_result`."""
    use_split_qkv_input: bool = False
    """Whether filters select `hook_q_input`, `hook_k_input` and `hook_v_input`."""
    use_hook_mlp_in: bool = False
    """Whether filters select `hook_mlp_in`."""

    @classmethod
    def from_model(cls, hf_model: Any, parts: ModelSubmodules, model_name: str, norm_centres: bool) -> "LensConfig":
        """Read the dimensions of `hf_model`. `norm_centres` is whether its final norm subtracts the mean."""
        text_config = hf_model.config.get_text_config()
        first_block = parts.blocks[0]
        first_attention = next(block.heads for block in parts.blocks if block.heads)
        return cls(
            hf_model=hf_model,
            model_name=model_name,
            n_layers=len(parts.blocks),
            n_heads=text_config.num_attention_heads,
            n_key_value_heads=first_attention.kv_head_count,
            d_head=first_attention.d_head,
            d_model=text_config.hidden_size,
            d_mlp=first_block.neurons.out.input_width if first_block.neurons else None,
            d_vocab=text_config.vocab_size,
            n_ctx=get_context_length(hf_model.config),
            normalization_type="LN" if norm_centres else "RMS",
            parallel_attn_mlp=first_block.parallel,
        )

    @property
    def device(self) -> torch.device:
        """The device of the input embedding."""
        return get_execution_device(self.hf_model.get_input_embeddings())

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the weights."""
        return self.hf_model.dtype
