"""Requests that share a document are tokenized only from near its end."""

import pytest

from recontext.integrations.lm_eval.encoding import RequestEncoder
from tests.helpers import tiny_models


@pytest.mark.parametrize(
    ("document", "is_spliced"),
    [(tiny_models.make_item(length=600).context, True), ("语言模型" * 100, None), (" " * 900, None), ("Short.", False)],
    ids=["prose", "split characters", "whitespace", "short"],
)
def test_variant_equals_whole_encoding(document, is_spliced, monkeypatch):
    encoder = RequestEncoder(tiny_models.build_tokenizer())
    known, text = encoder.encode(document + "\nWho?"), document + "s and where?"
    expected, lengths, encode = encoder.encode(text), [], encoder.encode
    monkeypatch.setattr(encoder, "encode", lambda part, **options: lengths.append(len(part)) or encode(part, **options))
    actual = encoder.encode_variant(text, known, len(document))
    assert actual.ids == expected.ids
    assert actual.offsets.tolist() == expected.offsets.tolist()
    assert is_spliced in (None, len(text) not in lengths)
