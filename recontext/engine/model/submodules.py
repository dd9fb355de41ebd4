"""Lookup of a Hugging Face model's attention, MLP and norm modules, by the names in its `ArchitectureSpec`."""

from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from recontext.engine.model.architectures import ArchitectureSpec, get_architecture, get_longrope_threshold
from recontext.engine.model.projections import Projection

_FINAL_NORM_NAMES = ("norm", "ln_f", "final_layer_norm", "final_layernorm", "embedding_norm")


@dataclass(frozen=True)
class MLPProjections:
    """A dense MLP, `out(activation(pre(x)) * linear(x))`. Only a gated one has `linear`."""

    pre: Projection
    linear: Projection | None
    out: Projection


@dataclass(frozen=True)
class AttentionSubmodules:
    """The projections and sizes of one attention layer."""

    kv_head_count: int
    d_head: int
    qkv: dict[str, Projection]
    """By "q", "k" and "v". A layer that reuses other keys or values lacks those entries."""
    output_projection: Projection
    window: int | None
    """The size of a sliding window that the layer does not pass to the attention function."""
    chunk: int | None
    """If set, a token attends only within its own chunk of this many tokens."""


@dataclass(frozen=True)
class BlockSubmodules:
    """The modules of one decoder layer."""

    block: nn.Module
    mixer: nn.Module
    """The attention module, or the recurrent module that replaces it."""
    heads: AttentionSubmodules | None
    """None for a recurrent layer."""
    mlp: nn.Module | None
    """None if the MLP's projections are children of `block`."""
    neurons: MLPProjections | None
    """None for a mixture of experts or an unlisted architecture."""
    norms: dict[str, nn.Module]
    """By role: whichever of ln1, ln2, ln1_post and ln2_post the layer has."""
    parallel: bool
    """Whether the MLP reads the block's input, in parallel with the attention."""

    @property
    def attention_out(self) -> nn.Module:
        """The module whose output is the attention's addition to the residual stream: the mixer, or its post-norm."""
        return self.norms.get("ln1_post", self.mixer)

    @property
    def mlp_endpoints(self) -> tuple[nn.Module, nn.Module]:
        """The module whose input is the MLP's input, and the module whose output is the MLP's output."""
        if self.mlp is None and self.neurons:
            return self.neurons.pre.module, self.neurons.out.module
        return self.mlp or self.block, self.mlp or self.block

    @property
    def mlp_out(self) -> nn.Module:
        """The module whose output is the MLP's addition to the residual stream."""
        return self.norms.get("ln2_post", self.mlp_endpoints[1])

    @property
    def resid_mid_consumer(self) -> nn.Module | None:
        """The module whose input is the residual stream after the attention."""
        return self.norms.get("ln2", self.mlp)

    @property
    def has_mlp_branch(self) -> bool:
        """Whether only the MLP reads the input of `resid_mid_consumer`, which is false if it shares `ln1`."""
        return "ln2" in self.norms or not self.parallel


@dataclass(frozen=True)
class ModelSubmodules:
    """The modules of a decoder-only model, and the multipliers that it applies between them."""

    architecture: ArchitectureSpec
    embedding: nn.Module
    position_embedding: nn.Module | None
    blocks: list[BlockSubmodules]
    final_norm: nn.Module
    long_rope: nn.Module | None
    """The rotary embedding, if it is LongRoPE."""
    embedding_multiplier: float
    residual_multiplier: float
    logit_multiplier: float
    logit_cap: float | None


def _has_child(module: nn.Module, name: str | None) -> bool:
    return name is not None and getattr(module, name, None) is not None


def _find_child_name(module: nn.Module, *candidates: str) -> str:
    for name in candidates:
        if _has_child(module, name):
            return name
    raise LookupError(f"its {type(module).__name__} has no {candidates[0]}")


def _find_child(module: nn.Module, *candidates: str) -> Any:
    return getattr(module, _find_child_name(module, *candidates))


def _get_head_dimensions(attention: Any, text_config: Any) -> tuple[int, int]:
    """Return the key/value head count and d_head. Layers can differ, so the module's values override the config's."""
    head_count = text_config.num_attention_heads
    if queries_per_kv_head := getattr(attention, "num_key_value_groups", None):
        kv_head_count = head_count // queries_per_kv_head
    else:
        kv_head_count = getattr(text_config, "num_key_value_heads", None) or head_count
    d_head = getattr(attention, "head_dim", None) or getattr(text_config, "head_dim", None)
    return kv_head_count, d_head or text_config.hidden_size // head_count


def _find_qkv_projections(
    attention: nn.Module, architecture: ArchitectureSpec, head_counts: dict[str, int], d_head: int
) -> dict[str, Projection]:
    projections = {}
    start = 0
    for letter, head_count in head_counts.items():
        if architecture.qkv:
            stop = start + (d_head if architecture.qkv_by_head else head_count * d_head)
            columns, start = (start, stop), stop
            projections[letter] = Projection(attention, architecture.qkv, columns, head_count, architecture.qkv_by_head)
        elif letter == "q" and architecture.gated_query:
            projections[letter] = Projection(attention, "q_proj", (0, d_head), head_count, is_head_major=True)
        elif _has_child(attention, f"{letter}_proj"):  # Some of Gemma 4's layers reuse other keys or values.
            projections[letter] = Projection(attention, f"{letter}_proj", head_count=head_count)
    return projections


def _find_mlp_projections(owner: nn.Module, architecture: ArchitectureSpec) -> MLPProjections | None:
    if not _has_child(owner, architecture.mlp_out):  # a mixture of experts
        return None
    up, down = Projection(owner, architecture.mlp_in), Projection(owner, architecture.mlp_out)
    if architecture.mlp_gate is None:
        return MLPProjections(up, None, down)
    if architecture.mlp_gate != architecture.mlp_in:
        return MLPProjections(Projection(owner, architecture.mlp_gate), up, down)
    d_mlp = down.input_width
    return MLPProjections(replace(up, columns=(0, d_mlp)), replace(up, columns=(d_mlp, 2 * d_mlp)), down)


def _find_attention_submodules(
    attention: nn.Module, layer_type: str | None, architecture: ArchitectureSpec, text_config: Any
) -> AttentionSubmodules:
    kv_head_count, d_head = _get_head_dimensions(attention, text_config)
    head_counts = {"q": text_config.num_attention_heads, "k": kv_head_count, "v": kv_head_count}
    has_config_window = architecture.window == "config" and layer_type == "sliding_attention"
    return AttentionSubmodules(
        kv_head_count=kv_head_count,
        d_head=d_head,
        qkv=_find_qkv_projections(attention, architecture, head_counts, d_head) if architecture.is_listed else {},
        output_projection=Projection(attention, _find_child_name(attention, "o_proj", "c_proj", "dense", "out_proj")),
        window=text_config.sliding_window if has_config_window else None,
        chunk=text_config.attention_chunk_size if layer_type == "chunked_attention" else None,
    )


def _find_norms(block: nn.Module, architecture: ArchitectureSpec) -> dict[str, nn.Module]:
    if not architecture.is_listed and _has_child(block, "post_feedforward_layernorm"):
        architecture = replace(architecture, ln1_post="post_attention_layernorm", ln2_post="post_feedforward_layernorm")
    names = {role: getattr(architecture, role) for role in ("ln1", "ln2", "ln1_post", "ln2_post")}
    return {role: getattr(block, name) for role, name in names.items() if _has_child(block, name)}


def _find_block_submodules(
    block: nn.Module, layer: int, architecture: ArchitectureSpec, text_config: Any
) -> BlockSubmodules:
    layer_type = text_config.layer_types[layer] if getattr(text_config, "layer_types", None) else None
    if architecture.recurrence and layer_type == architecture.recurrence.layer_type:
        mixer = _find_child(block, architecture.recurrence.name)
        heads = None
    else:
        mixer = _find_child(block, "self_attn", "attn", "attention")
        heads = _find_attention_submodules(mixer, layer_type, architecture, text_config)
    mlp = _find_child(block, *architecture.mlp) if architecture.mlp else None
    parallel = architecture.parallel
    return BlockSubmodules(
        block=block,
        mixer=mixer,
        heads=heads,
        mlp=mlp,
        norms=_find_norms(block, architecture),
        neurons=_find_mlp_projections(mlp or block, architecture) if architecture.is_listed else None,
        parallel=getattr(text_config, parallel) if isinstance(parallel, str) else parallel,
    )


def find_submodules(model: Any) -> ModelSubmodules:
    """Locate the modules of `model`. Raise LookupError unless it is structured as a decoder-only transformer."""
    text_config = model.config.get_text_config()
    architecture = get_architecture(text_config.model_type)
    decoder = model.base_model
    for child_name in ("language_model", "model", "decoder"):
        decoder = getattr(decoder, child_name, decoder)
    blocks = _find_child(decoder, "layers", "h")
    # Gemma 3's multimodal class ignores the cap in its text config, while Gemma 4's reads it there.
    cap_config = model.config if text_config.model_type == "gemma3_text" else text_config

    def get_multiplier(config_key: str | None) -> float:
        return getattr(text_config, config_key) if config_key else 1.0

    return ModelSubmodules(
        architecture=architecture,
        embedding=model.get_input_embeddings(),
        position_embedding=getattr(decoder, "wpe", None) or getattr(decoder, "embed_positions", None),
        blocks=[_find_block_submodules(block, layer, architecture, text_config) for layer, block in enumerate(blocks)],
        final_norm=_find_child(decoder, *_FINAL_NORM_NAMES),
        long_rope=decoder.rotary_emb if get_longrope_threshold(text_config) else None,
        embedding_multiplier=get_multiplier(architecture.embedding_multiplier),
        residual_multiplier=get_multiplier(architecture.residual_multiplier),
        logit_multiplier=get_multiplier(architecture.logit_multiplier) / get_multiplier(architecture.logit_divisor),
        logit_cap=getattr(cap_config, "final_logit_softcapping", None),
    )
