"""The table of tested architectures, and rejection of models that the engine would compute incorrectly."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from recontext.errors import InputError


@dataclass(frozen=True)
class RecurrenceSpec:
    """The layers of a hybrid that carry a state from token to token, in place of attention."""

    name: str
    """The name of the recurrent module, in its block and among the hook points."""
    layer_type: str
    """The entry for such a layer in the config's `layer_types`."""
    cache_argument: str
    """The keyword through which the module's `forward` receives its state."""


@dataclass(frozen=True)
class ArchitectureSpec:
    """The module names, config keys and special cases of one model type. The defaults are Llama's."""

    ln1: str | None = "input_layernorm"
    ln2: str | None = "post_attention_layernorm"
    """`ln1` and `ln2` are the norms before the attention and before the MLP."""
    ln1_post: str | None = None
    ln2_post: str | None = None
    """`ln1_post` and `ln2_post` are the norms on the outputs of the attention and of the MLP."""
    norm_offset: float = 0.0
    """A constant that a norm adds to its stored weight."""
    norm_centres: bool = False
    """Whether the norms subtract the mean although they are not torch's `LayerNorm`."""
    has_plain_rms_norms: bool = False
    """Whether every norm is `x / rms(x) * weight`, so that one fused kernel can replace it."""
    parallel: bool | str = False
    """Whether the MLP reads the block's input, in parallel with the attention; or the config key that holds this."""
    is_additive: bool = True
    """Whether a block's output is its input plus the outputs of its attention and its MLP."""

    qkv: str | None = None
    """The name of a fused projection that replaces `q_proj`, `k_proj` and `v_proj`."""
    qkv_by_head: bool = False
    """Whether the output of `qkv` is ordered by head first."""
    gated_query: bool = False
    """Whether `q_proj` gives each head's query followed by a gate on that head's output."""
    rotary: bool = True
    """Whether queries and keys get a rotary embedding."""
    window: Literal["stated", "config", "unknown"] = "stated"
    """The source of a sliding window's size: the layer's call to the attention function, the config, or neither."""
    has_sinks: bool = False
    """Whether each head has an attention sink, which takes probability from the tokens."""
    long_rope: bool = False
    """Whether RoPE may be `longrope`, which has one set of factors for short prompts and one for long."""
    positions_from_cache: bool = False
    """Whether attention computes positions from its cache's length, rather than from `position_ids`."""
    recurrence: RecurrenceSpec | None = None

    mlp: tuple[str, ...] = ("mlp", "block_sparse_moe", "feed_forward")
    """The possible names of a block's MLP. If empty, the MLP's projections are children of the block."""
    mlp_gate: str | None = "gate_proj"
    mlp_in: str = "up_proj"
    """If it equals `mlp_gate`, the gate is the first half of its output."""
    mlp_out: str = "down_proj"

    # Config keys of scalar factors.
    embedding_multiplier: str | None = None
    residual_multiplier: str | None = None
    logit_multiplier: str | None = None
    logit_divisor: str | None = None

    is_listed: bool = True
    """If false, inner module names are not trusted, and the only hook points are those that the load check verifies."""


def _make_ungated_spec(mlp_in: str, mlp_out: str, **options: Any) -> ArchitectureSpec:
    return ArchitectureSpec(mlp_gate=None, mlp_in=mlp_in, mlp_out=mlp_out, **options)


_DEFAULT = ArchitectureSpec()
_LLAMA = ArchitectureSpec(has_plain_rms_norms=True)
_SANDWICH = ArchitectureSpec(
    ln1_post="post_attention_layernorm", ln2="pre_feedforward_layernorm", ln2_post="post_feedforward_layernorm"
)
_POST_NORM = replace(_SANDWICH, ln1=None, ln2=None)
_GEMMA2 = replace(_SANDWICH, norm_offset=1.0)
_GLM = ArchitectureSpec(mlp_gate="gate_up_proj", mlp_in="gate_up_proj")
_COHERE = ArchitectureSpec(ln2=None, parallel=True, norm_centres=True, logit_multiplier="logit_scale")
_GRANITE = replace(
    _LLAMA,
    embedding_multiplier="embedding_multiplier",
    residual_multiplier="residual_multiplier",
    logit_divisor="logits_scaling",
)
_DELTA_NET = ArchitectureSpec(
    norm_offset=1.0, gated_query=True, recurrence=RecurrenceSpec("linear_attn", "linear_attention", "cache_params")
)
_LFM2 = ArchitectureSpec(
    ln1="operator_norm",
    ln2="ffn_norm",
    recurrence=RecurrenceSpec("conv", "conv", "past_key_values"),
    mlp_gate="w1",
    mlp_in="w3",
    mlp_out="w2",
)
ARCHITECTURES = {
    "cohere": _COHERE,
    "cohere2": _COHERE,
    "exaone4": _POST_NORM,
    "gemma": ArchitectureSpec(norm_offset=1.0),
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA2,
    "gemma4_text": replace(_SANDWICH, is_additive=False),
    "gemma4_unified_text": replace(_SANDWICH, is_additive=False),
    "glm": _GLM,
    "glm4": replace(_GLM, ln1_post="post_self_attn_layernorm", ln2_post="post_mlp_layernorm"),
    "glm4_moe": _DEFAULT,
    "gpt2": _make_ungated_spec("c_fc", "c_proj", ln1="ln_1", ln2="ln_2", qkv="c_attn", rotary=False),
    "gpt_neox": _make_ungated_spec(
        "dense_h_to_4h", "dense_4h_to_h", qkv="query_key_value", qkv_by_head=True, parallel="use_parallel_residual"
    ),
    "gpt_oss": ArchitectureSpec(has_sinks=True),
    "granite": _GRANITE,
    "granitemoe": _GRANITE,
    "granitemoehybrid": replace(
        _GRANITE, mlp=("shared_mlp",), mlp_gate="input_linear", mlp_in="input_linear", mlp_out="output_linear"
    ),
    "lfm2": _LFM2,
    "lfm2_moe": _LFM2,
    "llama": _LLAMA,
    "llama4_text": ArchitectureSpec(positions_from_cache=True),
    "ministral": _LLAMA,
    "ministral3": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": _LLAMA,
    "nemotron": _make_ungated_spec("up_proj", "down_proj", norm_offset=1.0),
    "olmo": ArchitectureSpec(norm_centres=True),
    "olmo2": _POST_NORM,
    "olmo3": _POST_NORM,
    "olmoe": ArchitectureSpec(window="unknown"),
    "opt": _make_ungated_spec("fc1", "fc2", mlp=(), ln1="self_attn_layer_norm", ln2="final_layer_norm", rotary=False),
    "phi": _make_ungated_spec("fc1", "fc2", ln2=None, parallel=True),
    "phi3": replace(_GLM, qkv="qkv_proj", long_rope=True),
    "qwen2": _LLAMA,
    "qwen2_moe": replace(_LLAMA, window="config"),
    "qwen3": _LLAMA,
    "qwen3_5_moe_text": _DELTA_NET,
    "qwen3_5_text": _DELTA_NET,
    "qwen3_moe": _LLAMA,
    "qwen3_next": _DELTA_NET,
    "seed_oss": _DEFAULT,
    "smollm3": _LLAMA,
    "stablelm": ArchitectureSpec(parallel="use_parallel_residual"),
    "starcoder2": _make_ungated_spec("c_fc", "c_proj"),
}
"""By model type. The tests compare each with eager Hugging Face, on inputs longer than its sliding window."""
_UNLISTED_ARCHITECTURE = ArchitectureSpec(ln1=None, ln2=None, window="unknown", is_listed=False)
_ATTENTION_LAYER_TYPES = {"attention", "full_attention", "sliding_attention", "chunked_attention"}
_LOCAL_ATTENTION_KEYS = ("sliding_window", "attention_chunk_size", "window_size")


def get_architecture(model_type: str) -> ArchitectureSpec:
    """Return the spec of `model_type`, or a minimal one if it is not in `ARCHITECTURES`."""
    return ARCHITECTURES.get(model_type, _UNLISTED_ARCHITECTURE)


def make_unsupported_model_error(name: str, config: Any, reason: str) -> InputError:
    """Return the error for the unsupported model `name`, with `reason` and the tested model types."""
    return InputError(f"{name} ({config.model_type}) is not supported: {reason}. Tested: {', '.join(ARCHITECTURES)}.")


def _list_rope_parameters(text_config: Any) -> list[dict[str, Any]]:
    """Return the rotary embedding's parameters: one dict, or one for each layer type."""
    rope = getattr(text_config, "rope_parameters", None) or {}
    return [value for value in rope.values() if isinstance(value, dict)] or [rope]


def get_context_length(config: Any) -> int:
    """Return the context window of `config` in tokens, including any YaRN scaling."""
    text_config = config.get_text_config()
    rope = getattr(text_config, "rope_parameters", None) or {}
    yarn_length = 0
    if rope.get("rope_type") == "yarn":
        yarn_length = int((rope.get("factor") or 0) * rope.get("original_max_position_embeddings", 0))
    return max(text_config.max_position_embeddings, yarn_length)


def get_longrope_threshold(config: Any) -> int | None:
    """Return the length of the longest prompt that gets LongRoPE's short factors, or None without LongRoPE."""
    rope = _list_rope_parameters(config.get_text_config())[0]
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def validate_architecture(config: Any, name: str) -> None:
    """Raise InputError if the model `name` has an unsupported feature that the load check is too short to detect."""
    if reason := _find_unsupported_feature(config.get_text_config()):
        raise make_unsupported_model_error(name, config, reason)


def _find_unsupported_feature(text_config: Any) -> str | None:
    architecture = get_architecture(text_config.model_type)
    unsupported_rope_types = ("dynamic",) if architecture.long_rope else ("dynamic", "longrope")
    if any(rope.get("rope_type") in unsupported_rope_types for rope in _list_rope_parameters(text_config)):
        return "its rotary embedding changes with length, which makes a cached document stale"
    layer_types = set(getattr(text_config, "layer_types", None) or ())
    recurrent_types = {architecture.recurrence.layer_type} if architecture.recurrence else set()
    if unsupported_types := layer_types - _ATTENTION_LAYER_TYPES - recurrent_types:
        return f"it has {min(unsupported_types)} layers"
    if layer_types and layer_types.isdisjoint(_ATTENTION_LAYER_TYPES):
        return "it has no attention layer"
    has_local_attention = any(getattr(text_config, key, None) for key in _LOCAL_ATTENTION_KEYS)
    if has_local_attention and architecture.window == "unknown":
        return "it attends within a window or chunk, which a short check cannot verify"
    if not getattr(text_config, "max_position_embeddings", None):
        return "its config has no max_position_embeddings"
    return None
