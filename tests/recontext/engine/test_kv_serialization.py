"""Saved documents and cache directories."""

import os
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from recontext import HeadSet, InputError, Recipe, Wording
from recontext.engine.cache import serialization
from recontext.engine.forward import prefill
from recontext.engine.hardware import batch_limits
from tests.helpers import tiny_models

ITEM = tiny_models.make_item(length=500)
CHUNK_TOKENS = 128
RECIPE = Recipe(heads=tiny_models.HEADS)


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(
        prefill,
        "get_batch_limits",
        lambda device: replace(batch_limits.get_batch_limits(device), prefill_tokens=CHUNK_TOKENS),
    )


def count_prefilled_tokens(backbone, function):
    """Return the result of `function`, and the number of tokens that it prefilled."""
    count_before = backbone.token_layer_count
    result = function()
    return result, (backbone.token_layer_count - count_before) // (backbone.cfg.n_layers - 1)


def test_saved_document_opens_without_prefill(tmp_path):
    backbone, path = tiny_models.get_backbone(), tmp_path / "new" / "book.safetensors"
    with backbone.hooks(fwd_hooks=[("blocks.0.hook_mlp_out", lambda x, hook: 2 * x)]):
        document = backbone.read(ITEM.context + " Café 海.", Wording(reply="So:"))
    document.save(path)
    document.save(path)
    other_backbone = tiny_models.build_backbone()
    opened, token_count = count_prefilled_tokens(other_backbone, lambda: other_backbone.open(path))
    assert token_count == 0 and opened.text == document.text
    assert torch.equal(opened.logits(ITEM.question), document.logits(ITEM.question))
    assert opened.ask(ITEM.question, RECIPE, 4) == document.ask(ITEM.question, RECIPE, 4)
    assert path.stat().st_size < 1.05 * len(document.ids) * backbone.cache_bytes_per_token


def flip_bit(path):
    data = bytearray(path.read_bytes())
    data[-100] ^= 1
    path.write_bytes(data)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-100])


def test_open_rejects_other_model_or_damaged_file(tmp_path):
    backbone, path = tiny_models.get_backbone(), tmp_path / "book.safetensors"
    backbone.read(ITEM.context).save(path)
    with pytest.raises(InputError, match=r"another model.*weights"):
        tiny_models.build_backbone(seed=1).open(path)
    for damage, message in (
        (flip_bit, "checksum"),
        (truncate_file, "truncated"),
        (lambda path: path.unlink(), "Cannot read"),
    ):
        damage(path)
        with pytest.raises(InputError, match=message):
            backbone.open(path)


def test_save_does_not_replace_unrelated_file(tiny_model_directory, tmp_path):
    weights = shutil.copy(f"{tiny_model_directory}/model.safetensors", tmp_path / "model.safetensors")
    original_content = weights.read_bytes()
    with pytest.raises(InputError, match="not a saved document"):
        tiny_models.get_backbone().read("A note.").save(weights)
    assert weights.read_bytes() == original_content


def test_prefill_resumes_from_last_chunk(tmp_path, monkeypatch, capsys):
    backbone = tiny_models.get_backbone()
    clean = backbone.read(ITEM.context)
    read_chunk = prefill._read_chunk

    def interrupt_third_chunk(pass_config, *args):
        if pass_config.prefix.length == 2 * CHUNK_TOKENS:
            raise KeyboardInterrupt
        read_chunk(pass_config, *args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(prefill, "_read_chunk", interrupt_third_chunk)
        backbone.read(ITEM.context, cache_dir=tmp_path)
    assert f"prefill of {len(clean.ids)} tokens" in capsys.readouterr().err
    for expected in (len(clean.ids) - 2 * CHUNK_TOKENS, 0):
        document, token_count = count_prefilled_tokens(
            backbone, lambda: backbone.read(ITEM.context, cache_dir=tmp_path)
        )
        assert token_count == expected and torch.equal(document.logits("Who?"), clean.logits("Who?"))


@pytest.mark.parametrize(
    "damage", [flip_bit, truncate_file, lambda path: shutil.copy(path.with_name("0.safetensors"), path)]
)
def test_damaged_chunk_is_recomputed(tmp_path, damage):
    backbone = tiny_models.get_backbone()
    clean = backbone.read(ITEM.context, cache_dir=tmp_path)
    damage(next(tmp_path.glob(f"*/{CHUNK_TOKENS}.safetensors")))
    document, token_count = count_prefilled_tokens(backbone, lambda: backbone.read(ITEM.context, cache_dir=tmp_path))
    assert token_count >= CHUNK_TOKENS and torch.equal(document.logits("Who?"), clean.logits("Who?"))


def test_cache_directory_is_keyed_by_model_text_and_wording(tmp_path):
    backbone, other_backbone = tiny_models.get_backbone(), tiny_models.build_backbone(seed=1)
    with backbone.hooks(fwd_hooks=[("hook_embed", lambda x, hook: 2 * x)]):
        backbone.read(ITEM.context, cache_dir=tmp_path)
    for model, text, wording in [
        (backbone, ITEM.context, None),
        (other_backbone, ITEM.context, None),
        (backbone, "So. " + ITEM.context, None),
        (backbone, ITEM.context, Wording(instruction="Read.")),
    ]:
        document = model.read(text, wording, cache_dir=tmp_path)
        assert torch.equal(document.logits("Who?"), model.read(text, wording).logits("Who?"))
    assert len(list(tmp_path.iterdir())) == 4


def test_insufficient_disk_space_is_rejected_before_prefill(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    count_before = tiny_models.get_backbone().token_layer_count
    with pytest.raises(InputError, match=r"take .* GB, and .* free"):
        tiny_models.get_backbone().read(ITEM.context, cache_dir=tmp_path)
    assert tiny_models.get_backbone().token_layer_count == count_before


def test_load_cache_rejects_flipped_bit_in_any_header_byte(tmp_path):
    backbone, path = tiny_models.get_backbone(), tmp_path / "note.safetensors"
    backbone.read("A note.").save(path)
    content, identity = path.read_bytes(), backbone.identity
    header_length = 8 + int.from_bytes(content[:8], "little")
    assert header_length > 1000
    for index in range(header_length):
        damaged = bytearray(content)
        damaged[index] ^= 1
        path.write_bytes(damaged)
        with pytest.raises(InputError):
            serialization.load_cache(path, backbone, identity)


@pytest.mark.parametrize("word", [b"format", b"weights", b"checksum", b"keys.1"])
def test_chunk_with_damaged_header_is_recomputed(tmp_path, word):
    backbone = tiny_models.get_backbone()
    clean = backbone.read("A note.", cache_dir=tmp_path)
    (path,) = tmp_path.rglob("*.safetensors")
    content = bytearray(path.read_bytes())
    content[content.index(word)] ^= 1
    path.write_bytes(content)
    document, token_count = count_prefilled_tokens(backbone, lambda: backbone.read("A note.", cache_dir=tmp_path))
    assert token_count >= len(clean.ids) and torch.equal(document.logits("Who?"), clean.logits("Who?"))


def test_new_files_respect_umask(tmp_path):
    previous_umask = os.umask(0o002)
    try:
        tiny_models.get_backbone().read("A note.", cache_dir=tmp_path).save(tmp_path / "note.safetensors")
        HeadSet("tiny", tiny_models.HEADS, "qr", "none").save(tmp_path / "heads.json")
    finally:
        os.umask(previous_umask)
    assert [path.stat().st_mode & 0o777 for path in tmp_path.rglob("*.*")] == [0o664] * 4


def test_failed_write_preserves_existing_file(tmp_path, monkeypatch):
    document, path = tiny_models.get_backbone().read("A note."), tmp_path / "note.safetensors"
    document.save(path)
    content = path.read_bytes()

    def fill_disk(tensors, temporary_path, metadata):
        temporary_path.write_bytes(b"partial")
        raise OSError("No space left on device")

    monkeypatch.setattr(serialization, "save_file", fill_disk)
    with pytest.raises(InputError, match=r"Cannot write.*No space"):
        document.save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == content
