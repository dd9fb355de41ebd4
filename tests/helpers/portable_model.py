"""Tiny models and a tokenizer that are bit-identical on every CPU and in every library version.

The files in fixtures/stored were written for them, so they must not change. This module imports nothing from the
project, so that earlier releases can run it.
"""

from copy import deepcopy

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TEXT = "The mill stands by the river. Greta Norby built it in 1871. Zoë sold the flour in Oslo."
WORDING = {"instruction": "Read this.", "reply": "So:"}

_COMMON = {
    "vocab_size": 258,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 512,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 0,
}
_OPTIONS = {
    "llama": {},
    "phi": {},
    "gpt_oss": {"head_dim": 4, "num_local_experts": 2, "num_experts_per_tok": 2},
    "gemma4_text": {
        "head_dim": 4,
        "global_head_dim": 8,
        "hidden_size_per_layer_input": 0,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "qwen3_5_text": {
        "head_dim": 8,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 4,
        "linear_value_head_dim": 4,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
    },
}
_TEMPLATE = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<s>{% endif %}"


def build_model(model_type="llama"):
    """Build a model whose weights are multiples of 1/128, from integer arithmetic on their names and indices."""
    config = transformers.AutoConfig.for_model(model_type, **deepcopy(_COMMON | _OPTIONS[model_type]))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            indices = torch.arange(weight.numel()) + sum(name.encode())
            values = (indices**2 * 7919 % 10007 % 127 - 63) / 128
            weight.copy_(values.view(weight.shape) + (weight.ndim == 1 and name.endswith("weight")))
    return model


def build_tokenizer():
    """Build a tokenizer with one token for each byte."""
    vocabulary = {
        token: index for index, token in enumerate(["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())])
    }
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=_TEMPLATE
    )
