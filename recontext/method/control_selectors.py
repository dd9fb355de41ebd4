"""Selectors that do not read attention: the controls against which replay is measured."""

import random
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from recontext.method.recipe import Recipe
from recontext.method.selector_query import Query, Selector
from recontext.text.bm25 import BM25Index
from recontext.text.spans import Span

if TYPE_CHECKING:  # This module imports torch.
    from recontext.method.document_context import DocumentContext


def rank_by_bm25(document: "DocumentContext", question: str, span_tokens: int) -> list[Span]:
    """Return the sentences of `document`, split to `span_tokens`, by descending BM25 score for `question`."""
    sentences = document.prompt.candidates(span_tokens).spans
    texts = (span.labelled_text for span in sentences)
    index = document.memoize_for_document(("bm25", span_tokens), lambda: BM25Index(list(texts)))
    return [sentences[position] for position in np.argsort(-index.compute_scores(question), kind="stable")]


def select_by_bm25(query: Query) -> list[Span]:
    """Return the sentences of `query` by descending BM25 score for its question."""
    return rank_by_bm25(query.document, query.question, query.span_tokens)


def make_random_selector(seed: int) -> Selector:
    """Return a selector that shuffles the sentences with `seed`."""
    return lambda query: random.Random(seed).sample(query.sentences, len(query.sentences))


def make_fixed_selector(spans: Sequence[Span]) -> Selector:
    """Return a selector that always returns `spans`."""
    return lambda query: spans


def make_budget_recipe(selector: Selector, pool_tokens: int | None, base_recipe: Recipe | None = None) -> Recipe:
    """Return a one-round recipe that adds the spans of `selector` up to `pool_tokens`.

    It copies `span_tokens`, `order`, `replay` and `replay_labels` from `base_recipe`.
    """
    base_recipe = base_recipe or Recipe()
    return Recipe(
        rounds=1,
        top_k=None,
        selector=selector,
        pool_tokens=pool_tokens,
        span_tokens=base_recipe.span_tokens,
        order=base_recipe.order,
        replay=base_recipe.replay,
        replay_labels=base_recipe.replay_labels,
    )
