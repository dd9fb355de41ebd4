"""Adapters and quantized checkpoints match Hugging Face, or are rejected."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from recontext import Backbone, InputError, Recipe
from tests.helpers import tiny_models

TEXT = "Greta built the mill."
ALORA_OPTIONS = {"target_modules": ["v_proj"], "task_type": "CAUSAL_LM", "alora_invocation_tokens": [1, 9]}


def assert_matches_model(backbone, model):
    document = backbone.read(TEXT)
    with torch.no_grad():
        expected = model(input_ids=torch.tensor([document.token_ids("Who?")])).logits[:, len(document.ids) :]
    tiny_models.assert_close(document.logits("Who?"), expected)
    assert len(document.ask("Who?", Recipe(heads=tiny_models.HEADS, rounds=1), 2).rounds) == 1


def test_activated_lora_is_rejected_with_or_without_its_wrapper():
    model = peft.get_peft_model(tiny_models.build_model(), peft.LoraConfig(**ALORA_OPTIONS))
    for candidate in (model, model.get_base_model()):
        with pytest.raises(InputError, match="activated LoRA"):
            Backbone(candidate, tiny_models.build_tokenizer())


def test_activated_lora_is_rejected_when_enabled():
    model = tiny_models.add_lora(tiny_models.build_model(), "v_proj")
    model.add_adapter("activated", peft.LoraConfig(**ALORA_OPTIONS))
    backbone = Backbone(model, tiny_models.build_tokenizer())
    model.set_adapter("activated")
    with pytest.raises(InputError, match="activated LoRA"):
        backbone.read(TEXT)


def test_adapter_that_needs_arguments_from_its_wrapper_is_rejected():
    model = peft.get_peft_model(
        tiny_models.build_model(), peft.PolyConfig(target_modules=["v_proj"], task_type="CAUSAL_LM")
    )
    with pytest.raises(InputError, match="peft_type=POLY"):
        Backbone(model, tiny_models.build_tokenizer())


@pytest.mark.parametrize("names", [["gate_up_proj"], ["down_proj", "gate_up_proj"]])
def test_lora_on_experts_runs_with_a_stable_identity(names):
    targets = [f"mlp.experts.{name}" for name in names]
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=[], target_parameters=targets, init_lora_weights=False)
    model = peft.get_peft_model(tiny_models.build_model("qwen3-moe"), config)
    backbone = Backbone(model, tiny_models.build_tokenizer())
    identity = backbone.identity
    assert_matches_model(backbone, model)
    assert Backbone(model, tiny_models.build_tokenizer()).identity == identity
    assert not torch.allclose(backbone(TEXT), tiny_models.get_backbone("qwen3-moe")(TEXT), atol=1e-2)


def rewrite_checkpoint(path, edit_weights):
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    save_file(edit_weights(weights), path, {"format": "pt"})


def test_adapter_with_unloaded_tensors_is_rejected(tmp_path, tiny_model_directory):
    tiny_models.add_lora(
        transformers.AutoModelForCausalLM.from_pretrained(tiny_model_directory), "v_proj"
    ).save_pretrained(tmp_path)
    rewrite_checkpoint(
        tmp_path / "adapter_model.safetensors",
        lambda weights: {name.replace("layers", "blocks"): weight for name, weight in weights.items()},
    )
    with pytest.raises(InputError, match="does not fit"):
        Backbone.load(tmp_path)


def quantize_to_fp8(weights):
    name = "model.layers.0.mlp.gate_proj.weight"
    scale = weights[name].abs().max() / 448
    return weights | {name: (weights[name] / scale).to(torch.float8_e4m3fn), f"{name}_scale_inv": scale.view(1, 1)}


def test_fp8_weights_whose_scales_would_be_dropped_are_rejected(tmp_path):
    tiny_models.save_model(tmp_path)
    rewrite_checkpoint(tmp_path / "model.safetensors", quantize_to_fp8)
    with pytest.raises(InputError, match=r"would ignore.*weight_scale_inv"):
        Backbone.load(tmp_path, dtype="float32")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    with pytest.raises(InputError, match="scales were dropped"):
        Backbone(model, tiny_models.build_tokenizer())


@pytest.mark.parametrize(
    ("name", "is_rejected"),
    [
        ("lm_head.weight_scale", True),
        ("model.layers.1.self_attn.q_proj.bias", True),
        ("model.layers.1.self_attn.q_norm.weight", True),
        ("model.layers.1.self_attn.rotary_emb.inv_freq", False),
        ("model.layers.3.mlp.up_proj.weight", False),
        ("v_head.summary.weight", False),
    ],
)
def test_unused_tensor_is_rejected_only_in_a_loaded_module(name, is_rejected, tmp_path):
    tiny_models.save_model(tmp_path)
    rewrite_checkpoint(tmp_path / "model.safetensors", lambda weights: weights | {name: torch.ones(4)})
    if is_rejected:
        with pytest.raises(InputError, match=name):
            Backbone.load(tmp_path, dtype="float32")
    else:
        assert Backbone.load(tmp_path, dtype="float32").identity == tiny_models.get_backbone().identity


class IntegerLinear(nn.Linear):
    """A layer with no floating-point parameter, as in bitsandbytes."""

    def forward(self, x):
        return x @ (self.weight.to(x.dtype) / 64).T


@pytest.mark.parametrize("family", ["llama", "granite-4"])
def test_model_with_integer_weights_runs(family):
    model = tiny_models.build_model(family)
    for module in model.model.layers.modules():
        if type(module) is nn.Linear:
            module.__class__ = IntegerLinear
            module.weight = nn.Parameter((module.weight * 64).to(torch.int8), requires_grad=False)
    assert_matches_model(Backbone(model, tiny_models.build_tokenizer()), model)


@pytest.mark.parametrize("family", ["llama", "granite-4"])
def test_bitsandbytes_4_bit_model_runs_and_identity_covers_scales(family, tmp_path):
    pytest.importorskip("bitsandbytes")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "shared_intermediate_size": 128}
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tiny_models.save_model(tmp_path, family, **sizes), device_map="cpu", quantization_config=config
    )
    backbone = Backbone(model, tiny_models.build_tokenizer())
    assert_matches_model(backbone, model)
    identity = backbone.identity
    model.model.layers[0].self_attn.v_proj.weight.quant_state.absmax *= 2
    assert Backbone(model, tiny_models.build_tokenizer()).identity.diff_fields(identity) == ["buffers"]
