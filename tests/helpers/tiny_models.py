"""Tiny seeded models of each family, with a tokenizer trained on the built-in tasks."""

from copy import deepcopy
from functools import cache

import pytest
import torch
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from recontext import Backbone, tasks

CHAT_TEMPLATE = (
    "<|im_start|>system\nBe brief. Zebras are striped.<|im_end|>\n"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
VOCABULARY_SIZE = 640
HEADS = [(0, 1), (1, 0), (1, 3)]

_COMMON = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_GROUPED = {"num_key_value_heads": 2, "intermediate_size": 48}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 64.0, "original_max_position_embeddings": 32}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LAYERS = ["sliding_attention", "full_attention", "sliding_attention"]
_MULTIPLIERS = {"embedding": 3.0, "residual": 0.3, "attention": 0.2}
_GRANITE = _GROUPED | {f"{name}_multiplier": value for name, value in _MULTIPLIERS.items()} | {"logits_scaling": 4.0}
_ONLY_ATTENTION = {
    "layer_types": ["attention"] * 3,
    "position_embedding_type": "rope",
    "num_local_experts": 0,
    "shared_intermediate_size": 48,
    "mamba_n_heads": 4,
}
_SLIDING = _GROUPED | {"sliding_window": 24, "layer_types": _LAYERS}
_LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
_HALF_ROTARY = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0, 1.1, 1.2],
    "long_factor": [1.0, 3.0, 9.0],
}
_GEMMA4 = _SLIDING | {
    "head_dim": 8,
    "global_head_dim": 16,
    "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    "vocab_size_per_layer_input": VOCABULARY_SIZE,
    "final_logit_softcapping": 3.0,
}
_LLAMA4 = {
    "head_dim": 8,
    "intermediate_size_mlp": 48,
    "attention_chunk_size": 24,
    "floor_scale": 16,
    "attn_scale": 0.5,
    "no_rope_layers": [1, 0, 1],
    "interleave_moe_layer_step": 2,
    "num_local_experts": 4,
}
FAMILIES = {
    "llama": ("llama", _GROUPED),
    "llama3-rope": ("llama", _GROUPED | {"rope_parameters": _LLAMA3}),
    "qwen2": ("qwen2", _GROUPED | {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 2}),
    "qwen3": ("qwen3", _GROUPED | {"head_dim": 16}),
    "qwen3-yarn": ("qwen3", _GROUPED | {"head_dim": 16, "rope_parameters": _YARN}),
    "qwen3-moe": ("qwen3_moe", _GROUPED | _EXPERTS),
    "mistral": ("mistral", _GROUPED | {"sliding_window": 24}),
    "gemma3": ("gemma3_text", _SLIDING | {"head_dim": 16}),
    "gemma": ("gemma", _GROUPED | {"head_dim": 16}),
    "smollm3": ("smollm3", _GROUPED | {"no_rope_layers": [1, 0, 1]}),
    "granite": ("granite", _GRANITE),
    "granite-moe": ("granitemoe", _GRANITE | _LOCAL),
    "granite-4": ("granitemoehybrid", _GRANITE | _ONLY_ATTENTION),
    "gpt2": ("gpt2", {}),
    "gpt-neox": ("gpt_neox", {"intermediate_size": 48}),
    "gemma2": ("gemma2", _SLIDING | {"head_dim": 16, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0}),
    "gpt-oss": ("gpt_oss", _SLIDING | _LOCAL | {"head_dim": 8, "rope_parameters": _YARN}),
    "llama4": ("llama4_text", _GROUPED | _LLAMA4),
}
"""One model for each attention variant. Most tests of the engine run on all of these."""
MORE_FAMILIES = {
    "cohere": ("cohere", _GROUPED | {"use_qk_norm": True, "logit_scale": 0.25}),
    "cohere2": ("cohere2", _SLIDING | {"logit_scale": 0.25}),
    "exaone4": ("exaone4", _SLIDING),
    "gemma4-shared": ("gemma4_text", _GEMMA4 | {"hidden_size_per_layer_input": 8, "num_kv_shared_layers": 1}),
    "gemma4-moe": (
        "gemma4_text",
        _GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    ),
    "gemma4-unified": ("gemma4_unified_text", _GEMMA4),
    "glm": ("glm", _GROUPED | {"head_dim": 8}),
    "glm4": ("glm4", _GROUPED | {"head_dim": 8}),
    "glm4-moe": (
        "glm4_moe",
        _GROUPED | {"head_dim": 8, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    ),
    "gpt-neox-serial": ("gpt_neox", {"intermediate_size": 48, "use_parallel_residual": False}),
    "ministral": ("ministral", _SLIDING | {"head_dim": 8}),
    "ministral3": ("ministral3", _GROUPED | {"head_dim": 8, "rope_parameters": _YARN | {"llama_4_scaling_beta": 0.5}}),
    "mixtral": ("mixtral", _GROUPED | _LOCAL | {"sliding_window": 24}),
    "nemotron": ("nemotron", _GROUPED),
    "olmo": ("olmo", _GROUPED | {"clip_qkv": 1.0}),
    "olmo2": ("olmo2", _GROUPED),
    "olmo3": ("olmo3", _SLIDING | {"rope_scaling": _YARN}),
    "olmoe": ("olmoe", _GROUPED | {"num_experts": 4, "num_experts_per_tok": 2}),
    "opt": ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 32}),
    "phi": ("phi", _GROUPED),
    "phi3": ("phi3", _GROUPED | {"sliding_window": 24}),
    "phi3-longrope": (
        "phi3",
        _GROUPED
        | {"original_max_position_embeddings": 32, "rope_parameters": _LONGROPE | {"partial_rotary_factor": 0.75}},
    ),
    "qwen2-moe": (
        "qwen2_moe",
        _SLIDING
        | _EXPERTS
        | {"use_sliding_window": True, "shared_expert_intermediate_size": 16, "mlp_only_layers": [1]},
    ),
    "seed-oss": ("seed_oss", _GROUPED | {"head_dim": 16}),
    "stablelm": ("stablelm", _GROUPED | {"rope_parameters": _HALF_ROTARY}),
    "stablelm-parallel": ("stablelm", _GROUPED | {"use_parallel_residual": True, "qk_layernorm": True}),
    "starcoder2": ("starcoder2", _GROUPED | {"sliding_window": 24}),
}
_DELTA_NET = _GROUPED | {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 16}
_MROPE = {"rope_parameters": _HALF_ROTARY | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}}
_SHORT_CONV = _GROUPED | {"num_hidden_layers": 5, "layer_types": ["conv", "full_attention"] * 2 + ["conv"]}
HYBRIDS = {
    "qwen3-next": ("qwen3_next", _DELTA_NET | _SHARED_EXPERT),
    "qwen3.5": ("qwen3_5_text", _DELTA_NET | _MROPE),
    "qwen3.5-moe": ("qwen3_5_moe_text", _DELTA_NET | _MROPE | _SHARED_EXPERT),
    "lfm2": ("lfm2", _SHORT_CONV | {"block_multiple_of": 16, "conv_bias": True}),
    "lfm2-moe": ("lfm2_moe", _SHORT_CONV | _EXPERTS),
}
"""Layers 1 and 3 have attention."""
ALL_FAMILIES = FAMILIES | MORE_FAMILIES | HYBRIDS


def make_item(kind="lookalike", index=0, length=260):
    """Generate a seeded synthetic item of about `length` tokens."""
    return tasks.generate(kind, index, seed=7, length=length, depth=None, count_tokens=count_tokens)


def count_tokens(text):
    """Count the tokens of `text` under the tiny models' tokenizer."""
    return len(_train_tokenizer().encode(text))


@cache
def _train_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    items = [
        tasks.generate(kind, index, seed=0, length=1500, depth=0, count_tokens=len)
        for kind in tasks.KINDS
        for index in range(9)
    ]
    texts = [f"{item.context}\n\nQuestion: {item.question}\nAnswer: {item.answers[0]}" for item in items]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY_SIZE - 2,
        special_tokens=["<s>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_tokens([AddedToken("<think>", special=False), AddedToken("</think>", special=False)])
    return tokenizer


def build_tokenizer(template=True):
    """Build a new tokenizer. `template` is True for `CHAT_TEMPLATE`, False for none, or the text of another."""
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_train_tokenizer().to_str()),
        bos_token="<s>",
        eos_token="<|im_end|>",
        add_bos_token=True,
        chat_template=CHAT_TEMPLATE if template is True else template or None,
    )


def build_config(family, **overrides):
    """Build the config of `family`, a key of `ALL_FAMILIES` or a model type. Skip the test if transformers lacks it."""
    model_type, options = ALL_FAMILIES.get(family, (family, _GROUPED))
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    return transformers.AutoConfig.for_model(model_type, **deepcopy(_COMMON | options | overrides))


def build_random_model(config, seed=0):
    """Build a model with weights large enough for uneven attention.

    Its norms' weights are random too, since all ones would hide a norm that is applied at the wrong point.
    """
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            is_scale = weight.ndim == 1 and name.endswith("weight")
            weight.copy_(is_scale + 0.2 * torch.randn(weight.shape, generator=generator))
            if name.endswith("A_log"):  # so that a recurrent state lasts for dozens of tokens
                weight -= 3
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.fill_(0.8)
    return model


def build_model(family="llama", seed=0, **overrides):
    """Build a new Hugging Face model of `family`, with `overrides` in its config."""
    return build_random_model(build_config(family, **overrides), seed)


def add_lora(model, *target_modules):
    """Wrap `model` in an unmerged LoRA adapter that changes its output."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=8, target_modules=list(target_modules), init_lora_weights=False)
    return get_peft_model(model, config)


def build_backbone(family="llama", seed=0, **overrides):
    """Build a new backbone, which a test may modify."""
    return Backbone(build_model(family, seed, **overrides), build_tokenizer())


@cache
def get_backbone(family="llama", template=True):
    """Return a backbone that all tests share, and none may modify."""
    return Backbone(build_model(family), build_tokenizer(template))


def save_model(directory, family="llama", **overrides):
    """Save a model and the tokenizer in `directory`, and return its path as a string."""
    build_model(family, **overrides).save_pretrained(directory)
    build_tokenizer().save_pretrained(directory)
    return str(directory)


def run_eager_reference(backbone, ids, **options):
    """Run the Hugging Face forward pass on `ids`, with attention matrices and hidden states in its output."""
    with torch.no_grad():
        return backbone.model(torch.tensor([ids]), output_attentions=True, output_hidden_states=True, **options)


def assert_close(actual, expected, tolerance=2e-4):
    """Assert equality in float32, with the absolute `tolerance` and a relative one of 1e-4."""
    torch.testing.assert_close(
        torch.as_tensor(actual).float(), torch.as_tensor(expected).float(), atol=tolerance, rtol=1e-4
    )
