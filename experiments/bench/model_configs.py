"""Configs of the paper's three models, for random weights and memory estimates without a download."""

import copy
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast, Qwen3Config

from recontext import tasks
from recontext.backbone import Backbone
from recontext.engine.hardware.devices import explain_out_of_memory, resolve_device, resolve_dtype
from recontext.engine.model.loading import apply_yarn_scaling
from recontext.engine.model.spec import ModelSpec
from recontext.errors import InputError

_COMMON = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 131072}
_YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 32768}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 8192}
_QWEN = {"num_hidden_layers": 36, "vocab_size": 151936, "rope_parameters": _YARN}
_LLAMA = {
    "num_hidden_layers": 32,
    "vocab_size": 128256,
    "rope_parameters": _LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
}
SHAPES: dict[str, tuple[Any, dict[str, Any]]] = {
    "Qwen/Qwen3-4B": (
        Qwen3Config,
        _QWEN | {"hidden_size": 2560, "intermediate_size": 9728, "tie_word_embeddings": True},
    ),
    "Qwen/Qwen3-8B": (Qwen3Config, _QWEN | {"hidden_size": 4096, "intermediate_size": 12288}),
    "meta-llama/Llama-3.1-8B-Instruct": (LlamaConfig, _LLAMA | {"hidden_size": 4096, "intermediate_size": 14336}),
}


def build_shape_config(name: str, spec: ModelSpec, **overrides: Any) -> Any:
    """Build the config of `SHAPES[name]` with `overrides`. Its context window is 128K, unless `spec` sets YaRN."""
    config_class, values = SHAPES[name]
    return apply_yarn_scaling(config_class(**copy.deepcopy(_COMMON | values | overrides)), spec)


@cache
def _train_tokenizer() -> str:
    """Train a BPE tokenizer on the built-in tasks, so that their token counts are realistic, and return its JSON."""
    tokenizer = ByteLevelBPETokenizer()
    items = (tasks.generate(kind, 0, seed=0, length=20_000, depth=0, count_tokens=len) for kind in tasks.KINDS)
    tokenizer.train_from_iterator([item.context for item in items], vocab_size=2000, show_progress=False)
    return tokenizer.to_str()


def build_task_tokenizer() -> Any:
    """Build a Hugging Face tokenizer with 2,000 tokens, trained on the built-in tasks."""
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(_train_tokenizer()))


def build_random_backbone(spec: ModelSpec, **overrides: Any) -> Backbone:
    """Build the model of `SHAPES` that `spec.model` names, with config `overrides` and the paper's head set.

    The weights are random, so the model is valid for timings and numerics, but not for accuracy.
    """
    names = [name for name in SHAPES if name.partition("/")[2].casefold().startswith(spec.model.casefold())]
    if len(names) != 1:
        raise InputError(f"There is no shape {spec.model!r}. Choose from Qwen3-4B, Qwen3-8B and Llama-3.1-8B.")
    device = resolve_device(spec.device)
    torch.manual_seed(0)
    with explain_out_of_memory(), device:
        model = AutoModelForCausalLM.from_config(
            build_shape_config(names[0], spec, **overrides), dtype=resolve_dtype(spec.dtype, device)
        )
    return Backbone(model, build_task_tokenizer(), replace(spec, model=names[0]))
