"""Head files, saved documents and caches that earlier releases wrote. See fixtures/stored/write_fixtures.py."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from recontext import Backbone, HeadSet, InputError, Recipe, Wording
from tests.helpers import tiny_models
from tests.helpers.portable_model import TEXT, WORDING, build_model, build_tokenizer

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "stored"
MODEL_TYPES = ["llama", "phi", "gpt_oss", "qwen3_5_text", "gemma4_text"]


def build_backbone(model_type="llama"):
    return Backbone(build_model(model_type), build_tokenizer())


def read_text(backbone, **options):
    return backbone.read(TEXT, Wording(**WORDING), **options)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_format1_document_from_transformers_5_17_opens_whole(model_type, tmp_path):
    backbone, path = build_backbone(model_type), FIXTURE_DIRECTORY / f"{model_type}.safetensors"
    document = backbone.open(path)
    assert (document.text, document.prompt.wording, document.prefill_hooks) == (TEXT, Wording(**WORDING), {})
    tiny_models.assert_close(document.logits("Who?"), read_text(backbone).logits("Who?"))
    document.save(tmp_path / "resaved.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "resaved.safetensors"), load_file(path), rtol=0, atol=0)
    assert backbone.open(tmp_path / "resaved.safetensors").text == TEXT


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@pytest.mark.parametrize("version", ["5.17", "5.23"])
def test_format1_identity_matches_only_its_model(model_type, version):
    stored = json.loads((FIXTURE_DIRECTORY / f"identities-{version}.json").read_text())[model_type]
    backbone = build_backbone(model_type)
    assert backbone.compare_identity(stored | {"hooked": []}) == []
    assert backbone.compare_identity(stored | {"hooked": ["hook_embed"]}) == ["hooks"]
    backbone.model.config.max_position_embeddings = 256
    assert backbone.compare_identity(stored) == ["config"]


def test_format1_identity_rejects_an_added_key_with_another_value():
    stored = json.loads((FIXTURE_DIRECTORY / "identities-5.17.json").read_text())["gpt_oss"]
    backbone = build_backbone("gpt_oss")
    backbone.model.config.swiglu_limit = 3.0
    assert backbone.compare_identity(stored) == ["config"]


def test_format1_document_is_rejected_by_a_model_with_other_buffers():
    backbone = build_backbone("gemma4_text")
    backbone.model.model.layers[0].layer_scalar.fill_(-0.5)
    with pytest.raises(InputError, match="another model"):
        backbone.open(FIXTURE_DIRECTORY / "gemma4_text.safetensors")


def test_format1_document_read_under_hooks_opens_and_is_not_read_again():
    backbone = build_backbone()
    document = backbone.open(FIXTURE_DIRECTORY / "llama-hooked.safetensors")
    with backbone.hooks(fwd_hooks=[("blocks.0.attn.hook_v", lambda values, hook: 0 * values)]):
        expected = read_text(backbone)
    tiny_models.assert_close(document.logits("Who?"), expected.logits("Who?"))
    with pytest.raises(InputError, match="needs exactly the hooks"):
        document.prefill_variant(document.ids)


def test_format1_document_without_its_processor_template_is_read_again(tmp_path):
    tokenizer = build_tokenizer()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": tokenizer.chat_template}))
    tokenizer.chat_template, tokenizer.name_or_path = None, str(tmp_path)
    with pytest.warns(UserWarning, match="read again"):
        document = Backbone(build_model(), tokenizer).open(FIXTURE_DIRECTORY / "llama-no-template.safetensors")
    tiny_models.assert_close(document.logits("Who?"), read_text(build_backbone()).logits("Who?"))
    with pytest.raises(InputError, match="differ in template"):
        build_backbone().open(FIXTURE_DIRECTORY / "llama-no-template.safetensors")


def test_format1_cache_is_reused_only_by_a_model_with_standard_buffers(tmp_path):
    cache_directory = shutil.copytree(FIXTURE_DIRECTORY / "cache", tmp_path / "cache")
    backbone = build_backbone()
    tiny_models.assert_close(
        read_text(backbone, cache_dir=cache_directory).logits("Who?"), read_text(backbone).logits("Who?")
    )
    assert len(list(cache_directory.iterdir())) == 1
    backbone.model.model.rotary_emb.inv_freq *= 0.5
    tiny_models.assert_close(
        read_text(backbone, cache_dir=cache_directory).logits("Who?"), read_text(backbone).logits("Who?")
    )
    assert len(list(cache_directory.iterdir())) == 2


@pytest.mark.parametrize("word", [b"format", b"weights", b"checksum", b"notes", b"keys.1", b"values.0"])
def test_format1_document_with_a_flipped_bit_is_rejected(word, tmp_path):
    content = bytearray((FIXTURE_DIRECTORY / "llama.safetensors").read_bytes())
    content[content.index(word)] ^= 1
    (tmp_path / "damaged.safetensors").write_bytes(content)
    with pytest.raises(InputError):
        build_backbone().open(tmp_path / "damaged.safetensors")


@pytest.mark.parametrize(("commit", "model_type"), [("1ef1a57", "llama"), ("15ded27", "gemma4_text")])
def test_head_file_opens_whole(commit, model_type, tmp_path):
    path = FIXTURE_DIRECTORY / f"heads-{commit}.json"
    head_set = HeadSet.load(path)
    assert build_backbone(model_type).heads_for(Recipe(heads=head_set)) == [(1, 0), (0, 1)]
    assert not head_set.matches_model(tiny_models.get_backbone())
    assert asdict(head_set)["details"] == {"items": 4}
    head_set.save(tmp_path / "resaved.json")
    assert json.loads((tmp_path / "resaved.json").read_text()) == json.loads(path.read_text())
