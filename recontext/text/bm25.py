"""BM25 scores between a question and parts of a document."""

import importlib
import sys
from collections.abc import Sequence
from functools import cache
from types import ModuleType

import numpy as np

from recontext.text.word_segmentation import split_terms


def _import_bm25s() -> ModuleType:
    """Import bm25s with JAX hidden. bm25s would initialise JAX, which allocates three quarters of the GPU's memory."""
    lax_module = sys.modules.get("jax.lax")
    sys.modules["jax.lax"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("bm25s")
    finally:
        del sys.modules["jax.lax"]
        if lax_module:
            sys.modules["jax.lax"] = lax_module


_bm25s = _import_bm25s()


@cache
def get_stopwords(name: str) -> frozenset[str]:
    """Return a stopword list of bm25s by `name`, such as `en`, `en_plus` or `german`."""
    return frozenset(getattr(_bm25s.stopwords, f"STOPWORDS_{name.upper()}"))


_STOPWORDS = get_stopwords("en")
COMMON_WORDS = get_stopwords("en_plus")
"""A longer stopword list than the one that `BM25Index` uses."""


def _split_content_terms(text: str) -> list[str]:
    return [term for term in split_terms(text) if term not in _STOPWORDS]


class BM25Index:
    """Index `texts` once, to score them against many questions."""

    def __init__(self, texts: Sequence[str]) -> None:
        corpus = [_split_content_terms(text) for text in texts]
        self._text_count = len(texts)
        self._index = _bm25s.BM25() if any(corpus) else None
        if self._index is not None:
            self._index.index(corpus, show_progress=False)

    def compute_scores(self, question: str) -> np.ndarray:
        """Return the BM25 score of each indexed text for `question`, with shape [text]."""
        query_terms = _split_content_terms(question)
        if not query_terms or self._index is None:
            return np.zeros(self._text_count)
        return self._index.get_scores(query_terms)
