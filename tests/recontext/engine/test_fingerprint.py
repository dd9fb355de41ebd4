"""A model's identity and fingerprint, and detection of changes to the model."""

from dataclasses import asdict, replace
from datetime import datetime

import pytest
import torch
from transformers import LlamaConfig

from recontext import Backbone, HeadSet, InputError, Recipe
from recontext.engine.model.spec import ModelSpec
from tests.helpers import tiny_models
from tests.helpers.tiny_models import assert_close


def build_backbone(model=None, template=True, **options):
    return Backbone(
        model or tiny_models.build_model(), tiny_models.build_tokenizer(template), ModelSpec("tiny", **options)
    )


def build_with_edited_weight(name):
    model = tiny_models.build_model()
    model.get_parameter(name).data.view(-1)[5] *= 1.5
    return build_backbone(model)


def build_with_added_token():
    tokenizer = tiny_models.build_tokenizer()
    tokenizer.add_tokens(["baker swept"])
    return Backbone(tiny_models.build_model(), tokenizer)


@pytest.mark.parametrize(
    ("build_other", "changed_fields"),
    [
        (build_backbone, []),
        (lambda: build_with_edited_weight("model.layers.1.self_attn.q_proj.weight"), ["weights"]),
        (lambda: build_with_edited_weight("model.norm.weight"), ["weights"]),
        (lambda: build_backbone(tiny_models.add_lora(tiny_models.build_model(), "v_proj")), ["weights"]),
        (
            lambda: build_backbone(
                tiny_models.build_model(rope_parameters={"rope_type": "default", "rope_theta": 5e3})
            ),
            ["config"],
        ),
        (lambda: build_backbone(template=tiny_models.CHAT_TEMPLATE.replace("brief", "kind")), ["template"]),
        (lambda: build_backbone(thinking=True), ["template"]),
        (build_with_added_token, ["tokenizer"]),
        (lambda: build_backbone(tiny_models.build_model().bfloat16()), ["weights", "buffers", "dtype"]),
    ],
)
def test_identity_diff_names_changed_fields(build_other, changed_fields):
    assert tiny_models.get_backbone().identity.diff_fields(build_other().identity) == changed_fields


def test_identity_is_independent_of_model_location(tiny_model_directory):
    assert Backbone.load(tiny_model_directory, dtype="float32").identity == tiny_models.get_backbone().identity


def test_fine_tuned_model_rejects_base_head_set():
    base, tuned = (
        build_backbone(),
        build_backbone(tiny_models.add_lora(tiny_models.build_model(), "q_proj", "v_proj").merge_and_unload()),
    )
    assert base.head_set.scores != tuned.head_set.scores
    with pytest.raises(InputError, match="made for the weights"):
        tuned.heads_for(Recipe(heads=base.head_set))


def test_head_set_with_sign_fingerprint_matches_only_its_model():
    released = HeadSet("tiny", tiny_models.HEADS, "qr", "none", fingerprint="009bfae7a161bd88")
    assert tiny_models.get_backbone().heads_for(Recipe(heads=released)) == tiny_models.HEADS
    assert not released.matches_model(tiny_models.build_backbone(seed=1))
    assert not replace(released, fingerprint="0").matches_model(build_backbone())


def test_prompt_is_independent_of_date():
    dated = build_backbone(template="Today is {{ strftime_now('%d %B %Y') }}. " + tiny_models.CHAT_TEMPLATE)
    prompt = dated.tokens.decode(dated.read("A note.").ids)
    assert "26 July 2024" in prompt and str(datetime.now().year) not in prompt


def zero_head(backbone, _):
    backbone.model.model.layers[0].self_attn.o_proj.weight.data[:, 8:16] = 0


def change_one_value(backbone, _):
    with torch.no_grad():
        backbone.model.model.layers[0].mlp.up_proj.weight[3, 7] += 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda _, adapted: adapted.base_model.disable_adapter_layers(), "adapters"),
        (lambda _, adapted: adapted.merge_adapter(), "adapters"),
        (
            lambda backbone, _: backbone.model.model.layers[0].register_forward_hook(
                lambda module, inputs, output: 2 * output
            ),
            "torch hooks",
        ),
        (lambda backbone, _: backbone.model.bfloat16(), "dtype"),
        (lambda backbone, _: backbone.model.train(), "training"),
        (zero_head, "weights"),
        (change_one_value, "weights"),
    ],
)
def test_document_rejects_changed_model(change, cause):
    adapted = tiny_models.add_lora(tiny_models.build_model(), "k_proj")
    backbone = Backbone(adapted, tiny_models.build_tokenizer())
    document = backbone.read("The baker swept the west steps.")
    change(backbone, adapted)
    with pytest.raises(InputError, match=f"model has changed.*{cause}"):
        document.logits("Who swept?")
    new_document = backbone.read("The baker swept the west steps.")
    if cause != "dtype":
        assert_close(
            new_document.logits("Who?"),
            tiny_models.run_eager_reference(backbone, new_document.token_ids("Who?")).logits[
                :, len(new_document.ids) :
            ],
        )


def test_document_accepts_reverted_model_change():
    adapted = tiny_models.add_lora(tiny_models.build_model(), "k_proj")
    backbone = Backbone(adapted, tiny_models.build_tokenizer())
    document = backbone.read("The baker swept the west steps.")
    expected = document.logits("Who swept?")
    with (
        adapted.disable_adapter(),
        backbone.model.model.layers[0].register_forward_hook(lambda module, inputs, output: 2 * output),
    ):
        with pytest.raises(InputError, match="model has changed"):
            document.logits("Who swept?")
        backbone([5, 6, 7])
    tiny_models.run_eager_reference(backbone, [5, 6, 7])
    assert torch.equal(document.logits("Who swept?"), expected)


@pytest.mark.parametrize(
    ("family", "suffix"),
    [
        ("glm4-moe", "e_score_correction_bias"),
        ("lfm2-moe", "expert_bias"),
        ("gemma4-shared", "layer_scalar"),
        ("llama", "inv_freq"),
        ("gemma3", "embed_scale"),
    ],
)
def test_models_with_different_buffers_share_no_cache(family, suffix, tmp_path):
    model, text = tiny_models.build_model(family), tiny_models.make_item(length=100).context
    for name, buffer in model.named_buffers():
        if name.endswith(suffix):
            buffer.copy_(torch.linspace(0.5, 1.5, buffer.numel()).view(buffer.shape))
    original, edited = tiny_models.get_backbone(family), build_backbone(model)
    assert original.identity.diff_fields(edited.identity) == ["buffers"]
    original.read(text, cache_dir=tmp_path)
    assert torch.equal(edited.read(text, cache_dir=tmp_path).logits("Who?"), edited.read(text).logits("Who?"))


def test_fingerprint_covers_saved_buffers():
    model = tiny_models.build_model("gemma4-shared")
    model.model.layers[0].layer_scalar.fill_(0.5)
    assert not build_backbone(model).has_fingerprint(tiny_models.get_backbone("gemma4-shared").fingerprint)


def test_identity_detects_cast_rope_frequencies_but_not_rounding(tiny_model_directory):
    cast = build_backbone(tiny_models.build_model().bfloat16())
    assert Backbone.load(tiny_model_directory, dtype="bfloat16").identity.diff_fields(cast.identity) == ["buffers"]
    model = tiny_models.build_model()
    model.model.rotary_emb.inv_freq = model.model.rotary_emb.inv_freq.nextafter(torch.tensor(9.0))
    assert build_backbone(model).identity == tiny_models.get_backbone().identity


@pytest.mark.parametrize(("path", "name", "value"), [("self_attn", "scaling", 0.1), ("mlp", "act_fn", torch.nn.ReLU())])
def test_edited_module_attribute_changes_the_identity(path, name, value):
    backbone = build_backbone()
    document = backbone.read("A note.")
    setattr(backbone.model.model.layers[0].get_submodule(path), name, value)
    assert backbone.identity.diff_fields(tiny_models.get_backbone().identity) == ["attributes"]
    with pytest.raises(InputError, match=r"model has changed.*attributes"):
        document.logits("Who?")


def test_identity_detects_single_value_edit_through_data():
    backbone = build_backbone()
    original_identity = backbone.identity
    backbone.model.model.layers[0].mlp.up_proj.weight.data[3, 7] += 1
    assert backbone.identity.diff_fields(original_identity) == ["weights"]


def test_identity_ignores_new_config_default(monkeypatch, tmp_path):
    original_identity = build_backbone().identity
    build_backbone().read("A note.").save(tmp_path / "note.safetensors")
    to_dict = LlamaConfig.to_dict
    monkeypatch.setattr(LlamaConfig, "to_dict", lambda config: {"new_option": 3} | to_dict(config))
    upgraded = build_backbone()
    assert upgraded.identity.config_defaults["new_option"] == 3
    assert upgraded.identity == original_identity and upgraded.identity.cache_key == original_identity.cache_key
    assert upgraded.open(tmp_path / "note.safetensors").text == "A note."
    assert build_backbone(tiny_models.build_model(new_option=4)).identity.diff_fields(original_identity) == ["config"]


def test_identity_detects_changed_config_default():
    stored = asdict(tiny_models.get_backbone().identity)
    stored["config_defaults"] = stored["config_defaults"] | {"rms_norm_eps": 0.1}
    assert tiny_models.get_backbone().compare_identity(stored) == ["config"]
