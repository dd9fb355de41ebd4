"""`Document.append`, against reading the longer text."""

import pytest
import torch

from recontext import InputError, Segment, Span
from recontext.engine.forward import prefill
from recontext.text.spans import split_sentences
from tests.helpers.tiny_models import HYBRIDS, assert_close, build_backbone, get_backbone

TEXT = "The mill closed early. The ferry left at noon, and the river rose. The bridge was repai"
QUESTION = "What closed?"
RESIDUAL = "blocks.0.hook_resid_post"


@pytest.fixture
def chunk_lengths(monkeypatch):
    """Record the token count of each chunk that is prefilled."""
    lengths, read_chunk = [], prefill._read_chunk

    def record_chunk(config, cache, ids):
        lengths.append(len(ids))
        read_chunk(config, cache, ids)

    monkeypatch.setattr(prefill, "_read_chunk", record_chunk)
    return lengths


def assert_equals_fresh_read(document, source):
    expected = document.backbone.read(source)
    assert document.text == expected.text
    assert document.ids == expected.ids
    assert_close(document.logits(QUESTION), expected.logits(QUESTION))


@pytest.mark.parametrize("family", ["llama", "phi3", "qwen3.5", "lfm2"])
def test_append_prefills_only_the_end_and_equals_a_fresh_read(family, chunk_lengths):
    backbone = get_backbone(family)
    document = backbone.read(TEXT)
    logits = document.logits(QUESTION)
    longer, text = document, TEXT
    for addition in ("red. It rained.", "\n\nThe mill opened.", " Again."):  # In a word, and after a blank line.
        chunk_lengths.clear()
        previous_length = len(longer.ids)
        longer, text = longer.append(addition), text + addition
        recomputed_count = sum(chunk_lengths) - (len(longer.ids) - previous_length)
        assert 0 <= recomputed_count <= (16 if family in HYBRIDS else 4)
        assert_equals_fresh_read(longer, text)
    assert document.text == TEXT
    assert torch.equal(document.logits(QUESTION), logits)


@pytest.mark.parametrize("storage", ["file", "cache_dir"])
def test_a_stored_hybrid_document_can_be_extended(storage, tmp_path, chunk_lengths):
    backbone = get_backbone("lfm2")
    backbone.read(TEXT, cache_dir=tmp_path).save(tmp_path / "saved")
    document = backbone.open(tmp_path / "saved") if storage == "file" else backbone.read(TEXT, cache_dir=tmp_path)
    chunk_lengths.clear()
    longer = document.append("red.")
    assert (sum(chunk_lengths) == len(longer.ids)) == (storage == "file")
    assert_equals_fresh_read(longer, TEXT + "red.")


def test_append_across_the_longrope_threshold_equals_a_fresh_read():
    threshold = 250
    backbone = build_backbone("phi3-longrope", original_max_position_embeddings=threshold)
    document = backbone.read(TEXT)
    addition = " The river rose." * 50
    longer = document.append(addition)
    assert len(document.ids) < threshold < len(longer.ids)
    assert_equals_fresh_read(longer, TEXT + addition)


def test_appended_segments_have_their_labels():
    first, second = Segment("I live in Porto.", "Caroline"), Segment("I left.", "Olaf")
    longer = get_backbone().read([first]).append([second]).append("Nobody said this.")
    assert [span.label for span in split_sentences(longer.text)] == ["Caroline", "Olaf", ""]
    assert_equals_fresh_read(longer, [first, second, "Nobody said this."])
    assert_equals_fresh_read(get_backbone().read(TEXT).append(second), [TEXT, second])


def subtract_mean(activation, hook):
    return activation - activation.mean(1, keepdim=True)


def test_append_uses_the_hooks_of_the_prefill_and_no_others():
    backbone = get_backbone()
    plain = backbone.read(TEXT)
    with backbone.hooks(fwd_hooks=[(RESIDUAL, subtract_mean)]):
        hooked = backbone.read(TEXT)
        assert_equals_fresh_read(hooked.append("red."), TEXT + "red.")
        longer_plain = plain.append("red.")
    assert_equals_fresh_read(longer_plain, TEXT + "red.")
    with pytest.raises(InputError, match="needs exactly the hooks"):
        hooked.append("red.")


def test_invalid_append_is_rejected_before_a_prefill(chunk_lengths):
    document = get_backbone().read(TEXT)
    chunk_lengths.clear()
    with pytest.raises(InputError, match="window is 2048"):
        document.append(" word" * 3000)
    with pytest.raises(InputError, match="list of Segment"):
        document.append(None)
    with document.bias_span(Span.of(TEXT, 0, 8), 1.0), pytest.raises(InputError, match="would ignore"):
        document.append("red.")
    assert chunk_lengths == []
