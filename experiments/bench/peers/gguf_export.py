"""Write a Hugging Face model as a GGUF file, with float16 matrices and no tokenizer, for llama.cpp."""

from pathlib import Path
from typing import Any

from torch import Tensor

_MODEL_TYPES = ("llama", "qwen3")
"""The model types whose name is also their architecture in llama.cpp."""


def find_export_problem(config: Any) -> str | None:
    """Return why a model with `config` cannot be exported, or None if it can."""
    if config.model_type not in _MODEL_TYPES:
        return f"only the model types {' and '.join(_MODEL_TYPES)} are exported to GGUF, got {config.model_type}"
    if (rope_type := config.rope_parameters["rope_type"]) != "default":
        return f"only the default RoPE is exported to GGUF, got {rope_type}"
    return None


def _interleave_rotary_pairs(weight: Tensor, d_head: int) -> Tensor:
    """Reorder each head's rows for llama.cpp's Llama, whose RoPE pairs adjacent dimensions and not the two halves."""
    return weight.unflatten(0, (-1, 2, d_head // 2)).transpose(1, 2).flatten(0, 2)


def write_gguf(model: Any, path: Path) -> None:
    """Write `model`, for which `find_export_problem` returns None, to `path`."""
    import gguf

    config = model.config
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    tensor_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach().cpu()
        if config.model_type == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
            weight = _interleave_rotary_pairs(weight, config.head_dim)
        values = weight.half() if weight.ndim > 1 else weight.float()
        writer.add_tensor(tensor_names.get_name(name, try_suffixes=(".weight", ".bias")), values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
