"""Tokenization of requests, with the same ids as in lm-eval's Hugging Face model."""

from typing import Any

import numpy as np

from recontext.text.tokenization import EncodedText

_OVERLAP_TOKENS = 64


class RequestEncoder:
    """Tokenizes a request's whole text, in which a chat template's control tokens are spelled out."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        bos_id = tokenizer.bos_token_id
        self.start_id: int = tokenizer.eos_token_id if bos_id is None else bos_id
        """The token that precedes a text with no context."""
        self._start_text = tokenizer.decode(self.start_id)
        self._appends_tokens = tokenizer.encode("a")[-1] != tokenizer.encode("a", add_special_tokens=False)[-1]

    def encode_variant(self, text: str, known: EncodedText, shared_length: int) -> EncodedText:
        """Return `encode(text)`, given `known`, the tokens of a text with the same first `shared_length` characters.

        It tokenizes only the end of `text`, from two overlaps before the texts differ. If the second overlap does
        not reproduce the tokens of `known`, it tokenizes all of `text`.
        """
        splice_index = known.find_tokens(shared_length, shared_length + 1).start - 2 * _OVERLAP_TOKENS
        if splice_index <= _OVERLAP_TOKENS or self._appends_tokens:
            return self.encode(text)
        start = int(known.offsets[splice_index - _OVERLAP_TOKENS, 0])
        tail = self.encode(text[start:], add_special_tokens=False)
        offsets = tail.offsets + start
        first = int(offsets[:, 0].searchsorted(known.offsets[splice_index, 0]))
        actual, expected = slice(first, first + _OVERLAP_TOKENS), slice(splice_index, splice_index + _OVERLAP_TOKENS)
        if tail.ids[actual] != known.ids[expected] or not np.array_equal(offsets[actual], known.offsets[expected]):
            return self.encode(text)
        all_offsets = np.concatenate([known.offsets[:splice_index], offsets[first:]])
        return EncodedText(known.ids[:splice_index] + tail.ids[first:], np.asfortranarray(all_offsets))

    def encode(self, text: str, add_special_tokens: bool = True) -> EncodedText:
        """Tokenize `text`. The tokenizer adds its special tokens unless `text` already starts with the BOS."""
        add_special_tokens = add_special_tokens and not text.startswith(self._start_text)
        encoding = self._tokenizer(
            text, add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False
        )
        # An added special token has the offsets (0, 0), even at the end.
        offsets = np.maximum.accumulate(np.array(encoding["offset_mapping"], dtype=np.int64).reshape(-1, 2))
        return EncodedText(encoding["input_ids"], np.asfortranarray(offsets))
