"""A document whose prompt is the harness's own, with the evidence inserted before the question."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np

from recontext.document_base import DocumentBackbone
from recontext.document_replay import DocumentReplay
from recontext.engine import HookedModel
from recontext.immutable import FrozenList, freeze
from recontext.integrations.lm_eval.request_layout import RequestLayout
from recontext.method.defaults import MAX_NEW_TOKENS
from recontext.method.recipe import Recipe
from recontext.method.replay import ReplayRequest, get_final_pool, run_replay
from recontext.text.evidence_copy import PoolEntry
from recontext.text.prompt import Prompt, PromptSuffix, Wording
from recontext.text.tokenization import EncodedText, PromptTokenizer

_WORDING = Wording(question_prefix="")
"""It words the evidence, and a selector's own prompts. The request supplies everything else."""


class TokenizedQuestion(str):
    """A question's text, with the harness's tokens from the end of the prefix to the end of the prompt.

    Equal texts can have different tokens, so equality is identity.
    """

    suffix: PromptSuffix
    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__

    @classmethod
    def from_request(cls, text: str, encoded: EncodedText, layout: RequestLayout, prefix_length: int) -> Self:
        """Create the question of the request `text`, whose tokens are `encoded`."""
        question = cls(text[layout.question.start : layout.question.stop])
        tokens = EncodedText(encoded.ids[prefix_length:], encoded.offsets[prefix_length:])
        question_tokens = tokens.find_tokens(layout.question.start, layout.question.stop)
        reply_start = tokens.find_tokens(layout.message_end, len(text)).start
        question.suffix = PromptSuffix(tokens.ids, question_tokens, [], reply_start)
        return question


def _prepend_tokens(ids: list[int], copies: list[range], suffix: PromptSuffix) -> PromptSuffix:
    """Return `suffix` after `ids`, which contain `copies`."""
    question, *later_copies = (range(len(ids) + r.start, len(ids) + r.stop) for r in (suffix.question, *suffix.copies))
    return PromptSuffix(ids + suffix.ids, question, copies + later_copies, len(ids) + suffix.reply_start)


class _RequestPrompt(Prompt):
    def __init__(self, tokens: PromptTokenizer, text: str, prefix: EncodedText) -> None:
        self._given_prefix = prefix
        super().__init__(tokens, text, _WORDING)
        ends_line = tokens.decode_token(prefix.ids[-1]).endswith("\n")
        self._separator_ids = [] if ends_line else tokens.encode("\n", after=".").ids

    def _encode_prefix(self, preamble: str) -> EncodedText:
        return self._given_prefix

    def tokenize_suffix(self, question: str, pool: Sequence[PoolEntry] = ()) -> PromptSuffix:
        """Tokenize `pool` on lines of its own, and append the request's tokens if `question` has them."""
        if isinstance(question, TokenizedQuestion):
            evidence = super().tokenize_suffix("Q", pool)
            suffix = _prepend_tokens(evidence.ids[: evidence.question.start], evidence.copies, question.suffix)
        else:
            suffix = super().tokenize_suffix(question, pool)
        return _prepend_tokens(self._separator_ids, [], suffix) if pool else suffix


class RequestDocument(DocumentReplay):
    """The tokens that several requests share, of which only the document's are candidates for replay.

    Args:
        backbone: The model.
        text: The text of one of the requests.
        prefix: The tokens before the question, with offsets into `text`.
        document: The offsets of the document in `text`.
        max_length: The maximum number of tokens in a prompt and its answer.
        cache_dir: A directory in which to store the prefill.
    """

    def __init__(
        self,
        backbone: DocumentBackbone,
        text: str,
        prefix: EncodedText,
        document: range,
        max_length: int,
        cache_dir: str | Path | None,
    ) -> None:
        offsets = freeze(np.asfortranarray(prefix.offsets - document.start))
        self._prefix = EncodedText(FrozenList(prefix.ids), offsets)
        self._max_length = max_length
        super().__init__(backbone, text[document.start : document.stop], _WORDING, cache_dir)

    def _create_prompt(self, model: HookedModel, text: str, wording: Wording) -> Prompt:
        return _RequestPrompt(model.tokens, text, self._prefix)

    def count_free_tokens(self) -> int:
        """Count the tokens that can follow the prefix, within the window and `max_length`."""
        return min(super().count_free_tokens(), self._max_length - len(self.ids))

    def select_pools(
        self, questions: Sequence[TokenizedQuestion], answer_token_counts: Sequence[int], recipe: Recipe
    ) -> list[list[PoolEntry]]:
        """Run the rounds of `recipe` for each of `questions`, and leave tokens in the window for its answer."""
        requests = []
        for question, answer_tokens in zip(questions, answer_token_counts, strict=True):
            # A question such as BABILong's, with no template after it, can be shorter than the cue window.
            fitted_recipe = replace(recipe, cue_window=min(recipe.cue_window, len(question.suffix.ids)))
            resolved_recipe = self.resolve_recipe(question, fitted_recipe, answer_tokens, MAX_NEW_TOKENS)
            requests.append(ReplayRequest(question, resolved_recipe))
        return [get_final_pool(rounds) for rounds in run_replay(self, requests, self.backbone.head_resolver)]
