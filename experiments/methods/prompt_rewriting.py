"""Controls that rewrite the prompt instead of replaying: repeating the question, or marking evidence in place."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from experiments.methods.method import Method, count_answer_tokens
from experiments.methods.outcome import ScoredReply, answer_from_text, answer_in
from recontext.document import Document
from recontext.engine import Readout
from recontext.errors import InputError
from recontext.method.cues import make_sentence_reducer
from recontext.method.recipe import Recipe
from recontext.text.item import Item
from recontext.text.prompt import Prompt, Wording
from recontext.text.spans import Span

_MAX_REPEATS = 1000
_OPEN_MARKER = "<important>"
_CLOSE_MARKER = "</important>"
_MARKER_INSTRUCTION = f" Key sentences are between {_OPEN_MARKER} and {_CLOSE_MARKER}."


@dataclass(frozen=True, kw_only=True)
class Reread(Method):
    """Repeats the question `repeats` more times."""

    name: str = "reread"

    repeats: int = 1

    def check_options(self) -> None:
        """Raise InputError if `repeats` is out of range."""
        if not 0 <= self.repeats <= _MAX_REPEATS:
            raise InputError(f"repeats must be from 0 to {_MAX_REPEATS}, got {self.repeats}.")

    def check_item(self, document: Document, item: Item) -> None:
        """Raise InputError unless the repeated question and its answer fit the window."""
        document.resolve_recipe(self._repeat_question(item), Recipe(rounds=0), count_answer_tokens(document, item))

    def answer(self, document: Document, item: Item, reply: ScoredReply) -> None:
        """Fill `reply` with the answer to the repeated question."""
        answer_in(document, self._repeat_question(item), reply)

    def _repeat_question(self, item: Item) -> str:
        return item.question + f"\nRead the question again: {item.question}" * self.repeats


def compute_elicit_scores(document: Document, question: str, span_tokens: int) -> np.ndarray:
    """Compute the last token's mean attention per token on each sentence, [sentence].

    The upper half of the layers is averaged, after renormalising each layer over the document's tokens.
    """
    model = document.model
    prompt = document.prompt
    upper_heads = [head for head in model.all_heads if head[0] >= model.cfg.n_layers // 2]
    readout = Readout(upper_heads, [{-1: 1.0}], lambda rows: rows.mean(0))
    (attention_by_layer,) = document.read_attention([prompt.build_suffix(question).ids], [readout])

    positions = prompt.document_tokens
    document_mass = attention_by_layer[:, positions.start : positions.stop].sum(-1, keepdim=True)
    shares = attention_by_layer / document_mass.clamp(min=torch.finfo().tiny)
    candidates = prompt.candidates(span_tokens)
    return make_sentence_reducer(candidates)(shares.mean(0)).numpy() / candidates.token_counts.clip(min=1)


def _mark_spans(text: str, spans: Sequence[Span]) -> str:
    """Return `text` with markers around `spans`, which are in document order."""
    parts = []
    offset = 0
    for span in spans:
        parts += [text[offset : span.start], _OPEN_MARKER, span.text, _CLOSE_MARKER]
        offset = span.end
    return "".join([*parts, text[offset:]])


def _count_markable_spans(document: Document, item: Item, wording: Wording, ranked: Sequence[Span]) -> int:
    """Count the leading spans of `ranked` whose markers fit the window. The first is always counted."""
    model = document.model
    available_tokens = model.cfg.n_ctx - count_answer_tokens(document, item)

    def exceeds_window(span_count: int) -> bool:
        text = _mark_spans(document.text, sorted(ranked[:span_count]))
        prompt = Prompt(model.tokens, text, wording, model.spec.thinking)
        return len(prompt.prefix.ids) + len(prompt.build_suffix(item.question).ids) > available_tokens

    if len(ranked) <= 1 or not exceeds_window(len(ranked)):
        return len(ranked)
    return bisect_left(range(len(ranked)), True, lo=2, key=exceeds_window) - 1


@dataclass(frozen=True, kw_only=True)
class SelfElicit(Method):
    """Marks the most attended sentences in the document, and answers from the marked document."""

    name: str = "selfelicit"
    recipe_options = ("span_tokens",)

    threshold: float = 0.5
    """Sentences that reach this fraction of the highest score are marked."""

    def check_item(self, document: Document, item: Item) -> None:
        """Raise InputError unless the prompt fits the window with the fewest markers that it can have."""
        super().check_item(document, item)
        if self.threshold <= 1:  # at least the top sentence is marked
            marker_tokens = document.model.tokens.count(_MARKER_INSTRUCTION + _OPEN_MARKER + _CLOSE_MARKER)
            suffix_tokens = len(document.prompt.build_suffix(item.question).ids)
            answer_tokens = count_answer_tokens(document, item)
            document.check_context_length(suffix_tokens + marker_tokens, answer_tokens=answer_tokens)

    def answer(self, document: Document, item: Item, reply: ScoredReply) -> list[Span]:
        """Fill `reply` from the marked document, and return the marked sentences: the best whose markers fit."""
        scores = compute_elicit_scores(document, item.question, self.recipe.span_tokens)
        sentences = document.prompt.candidates(self.recipe.span_tokens).spans
        min_score = self.threshold * scores.max()
        ranked = [sentences[index] for index in np.argsort(-scores, kind="stable") if scores[index] >= min_score]
        wording = document.prompt.wording
        if ranked:
            wording = replace(wording, instruction=wording.instruction + _MARKER_INSTRUCTION)
        marked = sorted(ranked[: _count_markable_spans(document, item, wording, ranked)])
        reply.over_budget = len(ranked) - len(marked)
        answer_from_text(document, _mark_spans(document.text, marked), wording, item, reply)
        return marked
