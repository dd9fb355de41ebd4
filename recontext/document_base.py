"""The calls of a document that take a given pool: its tokens, scores and relevance, and edits of its spans."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from numbers import Integral, Real
from pathlib import Path
from typing import Protocol, Self, cast

import numpy as np
import torch
from torch import Tensor

from recontext.engine import Head, HookedModel, KVCache, SpanEdit, compute_score_gradients
from recontext.errors import InputError
from recontext.method.attention_selector import build_relevance_request
from recontext.method.attribution import Attribution
from recontext.method.cues import make_sentence_reducer
from recontext.method.defaults import SPAN_TOKENS
from recontext.method.document_context import DocumentContext, validate_question
from recontext.method.head_resolver import HeadResolver
from recontext.method.head_set import HeadSet
from recontext.method.recipe import Recipe
from recontext.method.relevance import compute_relevances
from recontext.text.evidence_copy import PoolEntry, require_document_span, validate_pool
from recontext.text.prompt import PromptSuffix, Wording
from recontext.text.segments import DocumentSource, extend_document_text
from recontext.text.spans import Span


class DocumentBackbone(Protocol):
    """The members that `Document` needs from `Backbone`, in addition to those of `HookedModel`."""

    head_resolver: HeadResolver

    def heads_for(self, recipe: Recipe) -> Sequence[Head]:
        """Return the (layer, head) pairs that `recipe` reads on this model."""


def _is_index(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


class DocumentBase(DocumentContext):
    """The part of `Document` that neither selects evidence nor generates. See `Document` for the parameters."""

    def __init__(
        self,
        backbone: DocumentBackbone,
        text: str,
        wording: Wording | None = None,
        cache_dir: str | Path | None = None,
        cache: KVCache | None = None,
    ) -> None:
        # Python's typing has no intersection of a class and a protocol.
        super().__init__(cast(HookedModel, backbone), text, wording, cache_dir, cache)
        self.backbone = backbone

    def append(self, text: DocumentSource) -> Self:
        """Read this document followed by more text, and prefill only the new tokens. See docs/contexts.md.

        Args:
            text: A string or segments. A string continues a plain document with no separator, and is a new segment of
                one that has segments.

        Returns:
            A new document, as if the longer text had been read under this one's prefill hooks. This one is unchanged.

        Raises:
            InputError: The longer text does not fit, a span is edited, or the prefill hooks are no longer active.
        """
        self.reject_span_edits("append")
        self.check_prefill_hooks("append")
        longer_text = extend_document_text(self.text, text)
        with self.use_prefill_hooks():  # Under hooks, which see all positions at once, construction prefills it all.
            longer = type(self)(self.backbone, longer_text, self.prompt.wording)
        longer.check_question_fits()
        if not self.prefill_hooks:
            longer.prefill_from(self)
        longer.prefill()
        return longer

    def token_ids(self, question: str, pool: Sequence[PoolEntry] = ()) -> list[int]:
        """Tokenize the entire prompt [C; E; q].

        Args:
            question: The question, q.
            pool: The evidence to replay before it, E.

        Returns:
            The token ids of the prefix, `self.ids`, followed by those of the suffix.

        Raises:
            InputError: `question` is empty, or `pool` is not a list of this document's spans and copies.
        """
        return self.ids + self._tokenize_suffix(question, pool).ids

    def get_copy_positions(self, question: str, pool: Sequence[PoolEntry]) -> list[range]:
        """Locate the replayed copies in the prompt.

        Args:
            question: The question.
            pool: The evidence to replay before it.

        Returns:
            For each entry of `pool`, the indices into `token_ids` of its tokens. Hooks see them as `ctx["positions"]`.

        Raises:
            InputError: `question` is empty, or `pool` is not a list of this document's spans and copies.
        """
        offset = len(self.ids)
        return [range(offset + copy.start, offset + copy.stop) for copy in self._tokenize_suffix(question, pool).copies]

    def positions(self, span: Span) -> range:
        """Locate a span's tokens in the document.

        Args:
            span: A slice of `self.text`.

        Returns:
            The indices into `token_ids` of the tokens that overlap `span`.

        Raises:
            InputError: `span` is not a slice of this document.
        """
        require_document_span(self.text, span, "span")
        return self.prompt.get_positions(span)

    def logits(self, question: str, pool: Sequence[PoolEntry] = ()) -> Tensor:
        """Compute the logits at every position after the document.

        Args:
            question: The question.
            pool: The evidence to replay before it.

        Returns:
            A float32 tensor [1, suffix position, vocabulary].

        Raises:
            InputError: An argument is invalid, or the prompt exceeds the window.
        """
        self.check_sequence_count(1)
        suffix_ids = self.build_suffix(question, pool).ids
        return self.observe_suffixes([suffix_ids], len(suffix_ids))[0].logits[None]

    def encode_for_scoring(
        self, question: str, answer: str, pool: Sequence[PoolEntry] = ()
    ) -> tuple[list[int], list[int]]:
        """Tokenize a question and an answer for teacher forcing.

        Args:
            question: The question.
            answer: The answer to score.
            pool: The evidence to replay before the question.

        Returns:
            The token ids of the suffix, and those that continue it with `answer`.

        Raises:
            InputError: An argument is empty or invalid, or the model thinks before it answers.
        """
        if self.model.spec.thinking:
            raise InputError("An answer has no log-probability when a thought precedes it. Turn thinking off.")
        if not answer.strip():
            raise InputError(f"The answer is empty: {answer!r:.60}. Pass an answer with text.")
        return self.build_suffix(question, pool).ids, self.prompt.answer_ids(answer)

    def logprob(self, question: str, answer: str, pool: Sequence[PoolEntry] = ()) -> Tensor:
        """Compute the mean log-probability of an answer's tokens.

        Args:
            question: The question.
            answer: The answer to score.
            pool: The evidence to replay before the question.

        Returns:
            A scalar tensor, which is differentiable inside `Backbone.gradients`.

        Raises:
            InputError: An argument is invalid, the prompt exceeds the window, or the model thinks.
        """
        self.check_sequence_count(1)
        suffix_ids, answer_ids = self.encode_for_scoring(question, answer, pool)
        return self.compute_logprobs([suffix_ids], [answer_ids])[0]

    def attribution(
        self, question: str, answer: str, pool: Sequence[PoolEntry] = (), span_tokens: int = SPAN_TOKENS
    ) -> Attribution:
        """Compute the effect on `logprob` of every head's attention to every sentence and copy, in one backward pass.

        Args:
            question: The question.
            answer: The answer to score.
            pool: The evidence to replay before the question.
            span_tokens: The maximum number of tokens in a sentence. A longer one is split.

        Returns:
            The scores of the sentences and of the pool's copies, by layer and head, and the answer's log-probability.

        Raises:
            InputError: An argument is invalid, the prompt exceeds the window, or the model thinks.
        """
        self.check_sequence_count(1)
        pool = validate_pool(self.text, pool)
        suffix_ids, answer_ids = self.encode_for_scoring(question, answer, pool)
        candidates = self.prompt.candidates(Recipe(span_tokens=span_tokens).span_tokens)  # Recipe validates it.
        reducer, copies = make_sentence_reducer(candidates), self._tokenize_suffix(question, pool).copies
        logprob, scores, copy_scores = compute_score_gradients(self, suffix_ids, answer_ids, reducer, copies)
        return Attribution(list(candidates.spans), scores.numpy(), logprob, copy_scores.numpy())

    def relevance(self, question: str, pool: Sequence[PoolEntry] = (), recipe: Recipe | None = None) -> np.ndarray:
        """Compute the paper's relevance r over the prompt [C; E; q].

        Args:
            question: The question, q.
            pool: The evidence to replay before it, E.
            recipe: Supplies `heads`, `cue`, `cue_window`, `decay` and `readout_compression`. Default: `Recipe()`.

        Returns:
            An array [prompt token], aligned with `token_ids`, that sums to 1.

        Raises:
            InputError: An argument is invalid, or the prompt exceeds the window.
        """
        self.check_sequence_count(1)
        recipe = recipe or Recipe()
        suffix = self.build_suffix(question, pool)
        request = build_relevance_request(suffix, recipe, self.backbone.heads_for(recipe))
        return compute_relevances(self, [request])[0]

    def move_span(self, span: Span, distance: int = 0, sequence: int | None = None) -> AbstractContextManager[None]:
        """Rotate a span's cached keys to another position, for the calls inside this context.

        The cache is not modified. The span's values, all other tokens, and layers with no RoPE are unchanged.

        Args:
            span: A slice of `self.text`.
            distance: The number of positions between the span's last token and the end of the prefix, `self.ids`.
            sequence: The index of the one question of `ask_many` to which it applies. Default: all.

        Raises:
            InputError: An argument is invalid, the model has no RoPE, or `span` overlaps another edited span.
        """
        positions = self._locate_edited_span(span, sequence)
        max_distance = len(self.ids) - len(positions)
        if not _is_index(distance) or distance > max_distance:
            raise InputError(
                f"distance must be an integer from 0 to {max_distance}, at which the span starts at position 0, "
                f"not {distance!r:.60}."
            )
        self.check_rotation_support()
        shift = len(self.ids) - int(distance) - positions.stop
        return self.edit_span(SpanEdit(positions, shift=shift, sequence=sequence))

    def bias_span(
        self, span: Span, bias: float, heads: Sequence[Head] | HeadSet | None = None, sequence: int | None = None
    ) -> AbstractContextManager[None]:
        """Add a bias to the attention scores on a span, for the calls inside this context.

        It acts on the tokens after the document. The cache is not modified.

        Args:
            span: A slice of `self.text`.
            bias: The value to add. Minus infinity blocks the span.
            heads: The (layer, head) pairs that add it. Default: all.
            sequence: The index of the one question of `ask_many` to which it applies. Default: all.

        Raises:
            InputError: An argument is invalid, or `span` overlaps another edited span.
        """
        positions = self._locate_edited_span(span, sequence)
        is_number = isinstance(bias, Real) and not isinstance(bias, bool)
        if not is_number or not -math.inf <= bias <= torch.finfo(torch.float32).max:
            raise InputError(f"bias must be a finite float32 number, or -inf to block the span, not {bias!r:.60}.")
        if not isinstance(heads, Sequence | HeadSet | None):
            raise InputError(f"heads must be a list of (layer, head) pairs, a HeadSet or None, not {heads!r:.60}.")
        head_set = None if heads is None else frozenset(self.backbone.head_resolver.resolve_heads(heads))
        return self.edit_span(SpanEdit(positions, bias=float(bias), heads=head_set, sequence=sequence))

    def _locate_edited_span(self, span: Span, sequence: int | None) -> range:
        """Validate the arguments that all span edits have, and return the positions of `span`."""
        if sequence is not None and not _is_index(sequence):
            raise InputError(f"sequence must be a question's index in ask_many, or None, not {sequence!r:.60}.")
        positions = self.positions(span)
        if not span.text:
            raise InputError(f"span is empty: {span!r}. Pass a span with text.")
        return positions

    def _tokenize_suffix(self, question: str, pool: Sequence[PoolEntry]) -> PromptSuffix:
        validate_question(question)
        return self.prompt.tokenize_suffix(question, validate_pool(self.text, pool))
