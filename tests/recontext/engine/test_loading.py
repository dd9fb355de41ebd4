"""Loading from directories, wrappers and offloading, and the models that the load check rejects."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
import transformers
from accelerate import disk_offload, dispatch_model
from huggingface_hub.errors import GatedRepoError

from recontext import Backbone, InputError, Recipe
from recontext.engine.attention import kernels
from recontext.engine.model.architectures import ARCHITECTURES
from recontext.engine.relative_error import compute_relative_error
from tests.helpers import tiny_models
from tests.helpers.tiny_models import assert_close, run_eager_reference

LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}


@pytest.mark.parametrize(
    ("model_type", "overrides", "reason"),
    [
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}},
            "changes with length",
        ),
        ("llama", {"rope_parameters": LONGROPE | {"original_max_position_embeddings": 64}}, "changes with length"),
        ("phimoe", {"sliding_window": 512, "num_local_experts": 2}, "window or chunk"),
        ("olmoe", {"sliding_window": 512, "num_experts": 8}, "window or chunk"),
        ("lfm2", {"layer_types": ["conv"] * 5}, "no attention layer"),
        ("minimax", {"num_local_experts": 2}, "linear_attention layers"),
        ("diffllama", {}, "attends more than once"),
        ("gptj", {"rotary_dim": 4}, "supported"),
    ],
)
def test_unsupported_model_error_names_type_and_reason(model_type, overrides, reason):
    with pytest.raises(InputError, match=reason) as error_info:
        tiny_models.build_backbone(model_type, **overrides)
    assert f"({model_type})" in str(error_info.value)


def test_load_check_detects_wrong_attention(monkeypatch):
    compute_attention = kernels.compute_attention
    monkeypatch.setattr(
        kernels,
        "compute_attention",
        lambda q, k, v, *args, **options: compute_attention(q, k.flip(1), v, *args, **options),
    )
    with pytest.raises(InputError, match="logits differ"):
        tiny_models.build_backbone()


@pytest.mark.parametrize("model_type", ["arcee", "persimmon", "flex_olmo"])
def test_unlisted_architecture_matches_eager(model_type):
    backbone = tiny_models.build_backbone(model_type)
    ids = list(range(5, 200))
    assert_close(backbone(ids), run_eager_reference(backbone, ids).logits)


def test_load_supports_multimodal_gemma(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=tiny_models.build_config("gemma3").to_dict(),
        vision_config=vision | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    tiny_models.build_random_model(config).save_pretrained(tmp_path)
    tiny_models.build_tokenizer().save_pretrained(tmp_path)
    backbone = Backbone.load(tmp_path, dtype="float32", device="cpu")
    ids = list(range(5, 200))
    assert type(backbone.model).__name__ == "Gemma3ForConditionalGeneration"
    assert_close(backbone(ids), backbone.model(input_ids=torch.tensor([ids])).logits.detach())


def test_yarn_extends_context_window(tmp_path):
    model_directory = tiny_models.save_model(tmp_path, "qwen3", max_position_embeddings=32)
    ids = list(range(5, 200))
    extended = Backbone.load(model_directory, dtype=torch.float32, yarn_factor=64, device_map="cpu")
    assert extended.cfg.n_ctx == 2048
    assert_close(extended(ids), run_eager_reference(tiny_models.get_backbone("qwen3-yarn"), ids).logits)
    assert not torch.allclose(extended(ids), tiny_models.get_backbone("qwen3")(ids), atol=1e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_load_check_result_is_independent_of_dtype(dtype, monkeypatch):
    hf_model = tiny_models.build_model("gemma3", final_logit_softcapping=2.0).to(dtype)
    capped = Backbone(hf_model, tiny_models.build_tokenizer())
    ids = list(range(5, 60))
    tolerance = 1e-5 if dtype == torch.float32 else 0.05
    assert compute_relative_error(capped(ids), run_eager_reference(capped, ids).logits) < tolerance
    assert 1.5 < capped(ids).abs().max() < 2
    monkeypatch.setitem(ARCHITECTURES, "cohere", replace(ARCHITECTURES["cohere"], logit_multiplier=None))
    with pytest.raises(InputError, match="unembedding"):
        Backbone(tiny_models.build_model("cohere", logit_scale=0.95).to(dtype), tiny_models.build_tokenizer())
    monkeypatch.setitem(ARCHITECTURES, "gemma2", replace(ARCHITECTURES["gemma2"], norm_offset=0.0))
    with pytest.raises(InputError, match="heads do not add up"):
        Backbone(tiny_models.build_model("gemma2").to(dtype), tiny_models.build_tokenizer())


def test_load_check_detects_wrong_decoding(monkeypatch):
    compute_attention = kernels.compute_attention
    monkeypatch.setattr(
        kernels,
        "compute_attention",
        lambda q, k, v, *args, **options: compute_attention(q, k, -v if q.shape[2] == 1 else v, *args, **options),
    )
    with pytest.raises(InputError, match="decoded tokens differ"):
        tiny_models.build_backbone()


def test_head_results_sum_to_attention_output_with_adapter():
    adapted = tiny_models.add_lora(tiny_models.build_model(), "o_proj")
    ids = list(range(5, 60))
    backbone = Backbone(adapted, tiny_models.build_tokenizer())
    logits, cache = backbone.run_with_cache(ids)
    assert_close(logits, adapted(torch.tensor([ids])).logits.detach())
    assert_close(cache.stack_head_results().sum(0), sum(cache["attn_out", layer] for layer in range(3)))
    assert not torch.allclose(backbone.W_O, tiny_models.get_backbone().W_O, atol=1e-2)


def test_compiled_model_supports_hooks():
    backbone = Backbone(torch.compile(tiny_models.build_model(), backend="eager"), tiny_models.build_tokenizer())
    ids = list(range(5, 60))
    edit = [("blocks.1.hook_mlp_out", lambda x, hook: 2 * x)]
    backbone.model.compile(backend="eager")
    backbone.model.model.layers[1].compile(backend="eager")
    assert_close(backbone(ids), tiny_models.get_backbone()(ids))
    assert_close(
        backbone.run_with_hooks(ids, fwd_hooks=edit), tiny_models.get_backbone().run_with_hooks(ids, fwd_hooks=edit)
    )


def test_load_applies_adapter_directory_to_base_model(tmp_path, tiny_model_directory):
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_model_directory)
    adapted = tiny_models.add_lora(base, "v_proj").eval()
    ids = list(range(5, 60))
    adapted.save_pretrained(tmp_path)
    backbone = Backbone.load(tmp_path, dtype="float32", device="cpu")
    assert_close(backbone(ids), adapted(torch.tensor([ids])).logits.detach())
    assert not torch.allclose(backbone(ids), tiny_models.get_backbone()(ids), atol=1e-2)
    assert backbone.fingerprint != tiny_models.get_backbone().fingerprint


def test_load_rejects_adapter_without_base_model(tmp_path):
    tiny_models.add_lora(tiny_models.build_model(), "q_proj").save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"PEFT adapter.*merge_and_unload"):
        Backbone.load(tmp_path)


def test_load_supports_multimodal_mistral(tmp_path):
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "head_dim": 8,
    }
    config = transformers.Mistral3Config(
        text_config=tiny_models.build_config("mistral").to_dict(), vision_config=vision | {"image_size": 28}
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    tiny_models.build_tokenizer().save_pretrained(tmp_path)
    backbone = Backbone.load(tmp_path, dtype="float32", device="cpu")
    ids = list(range(5, 200))
    assert_close(backbone(ids), backbone.model(input_ids=torch.tensor([ids])).logits.detach(), 1e-5)


def test_fingerprint_depends_on_weights_not_dtype(tiny_model_directory):
    assert Backbone.load(tiny_model_directory, dtype="bfloat16").fingerprint == tiny_models.get_backbone().fingerprint
    assert tiny_models.build_backbone(seed=1).fingerprint != tiny_models.get_backbone().fingerprint


def test_load_errors_name_their_cause(tmp_path, tiny_model_directory, monkeypatch):
    with pytest.raises(InputError, match=r"Cannot load the model .*nowhere"):
        Backbone.load(tmp_path / "nowhere")
    with pytest.raises(InputError, match="device 'abacus'"):
        Backbone.load(tiny_model_directory, device="abacus")
    with pytest.raises(InputError, match="YaRN needs"):
        Backbone.load(tiny_models.save_model(tmp_path / "gpt2", "gpt2"), yarn_factor=2)
    tiny_models.build_model().model.save_pretrained(tmp_path / "headless")
    with pytest.raises(InputError, match=r"lacks 1 .* lm_head"):
        Backbone.load(tmp_path / "headless")
    gated = OSError("You are trying to access a gated repo.")
    gated.__cause__ = GatedRepoError("403", response=Mock())
    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", Mock(side_effect=gated))
    with pytest.raises(InputError, match="owner/name: it is gated"):
        Backbone.load("owner/name")


def test_out_of_memory_error_gives_remedy(monkeypatch):
    document = tiny_models.get_backbone().read("A short note.")
    monkeypatch.setattr(kernels, "compute_attention", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(InputError, match=r"Out of memory\. Reduce the document"):
        document.ask("What?", Recipe(rounds=0))


@pytest.mark.parametrize("family", ["llama", "gpt2", "lfm2"])
@pytest.mark.parametrize("is_fully_offloaded", [False, True])
def test_offloaded_model_matches_resident_model(family, is_fully_offloaded, tmp_path):
    """Offload to disk either the is_fully_offloaded model, or its embedding, final norm and unembedding."""
    hf_model, resident = tiny_models.build_model(family), tiny_models.get_backbone(family)
    if is_fully_offloaded:
        disk_offload(hf_model, tmp_path, execution_device="cpu")
    else:
        module_names = [f"{hf_model.base_model_prefix}.{name}" for name, _ in hf_model.base_model.named_children()]
        device_map = {
            name: "disk" if name.endswith(("norm", "ln_f", "wte", "embed_tokens")) else "cpu" for name in module_names
        }
        dispatch_model(hf_model, device_map | {"lm_head": "disk"}, main_device="cpu", offload_dir=tmp_path)
    backbone, text = Backbone(hf_model, tiny_models.build_tokenizer()), tiny_models.make_item(length=100).context
    assert hf_model.lm_head.weight.is_meta and backbone.parts.final_norm.weight.is_meta
    for compute in (
        lambda model: model.read(text).logits("Who?"),
        lambda model: model.read(text).attribution("Who?", "Ada").scores,
        lambda model: model.run_with_cache(text)[1].get_full_resid_decomposition(pos_slice=-1, apply_ln=True),
        lambda model: model.get_logit_directions(7) + model.W_E[7] + model.b_U[7],
    ):
        assert_close(compute(backbone), compute(resident), 1e-5)
    assert backbone.fingerprint == resident.fingerprint


def test_load_check_covers_fully_offloaded_model(tmp_path, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "llama", replace(ARCHITECTURES["llama"], norm_offset=1.0))
    with pytest.raises(InputError, match="unembedding"):
        Backbone(
            disk_offload(tiny_models.build_model(), tmp_path, execution_device="cpu"), tiny_models.build_tokenizer()
        )
