"""Declarations of the baselines that select sentences without reading the whole document with the model."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from experiments.methods.embedding import DEFAULT_EMBEDDER, EmbeddingScorer, EmbeddingSelector
from experiments.methods.replay_methods import SELECTOR_OPTIONS, ReplayMethod
from recontext.errors import InputError
from recontext.method.recipe import Recipe
from recontext.method.shortlist import RetrieveRerankSelector, compute_bm25_scores

_SENTENCE_RECIPE = Recipe(rounds=1, top_k=2, order="best_last")


@dataclass(frozen=True, kw_only=True)
class Embedding(ReplayMethod):
    """Replays the sentences whose embeddings are nearest to the question's."""

    name: str = "embedding"
    recipe_options = SELECTOR_OPTIONS
    default_recipe = _SENTENCE_RECIPE

    embedder: str = DEFAULT_EMBEDDER

    def build_full_recipe(self) -> Recipe:
        """Return the recipe with the embedding retriever as its selector."""
        return replace(self.recipe, selector=EmbeddingSelector(EmbeddingScorer(self.embedder)))


@dataclass(frozen=True, kw_only=True)
class RetrieveRerank(ReplayMethod):
    """Reranks a retriever's shortlist by attention, and answers from the best sentences, with no prefill.

    `top_k` is a field and not a recipe option, so that `--top-k` for another method leaves this baseline unchanged.
    """

    name: str = "retrieve_rerank"
    recipe_options = ("heads", "span_tokens", "pool_tokens", "replay_labels")
    default_recipe = _SENTENCE_RECIPE

    alone: bool = True
    top_k: int = 2
    """The number of sentences to answer from."""
    shortlist: int = 16
    """The number of retrieved sentences that the model reads."""
    retriever: Literal["bm25", "embedding"] = "bm25"
    embedder: str = DEFAULT_EMBEDDER

    @property
    def options(self) -> dict[str, Any]:
        """Return the options, without `embedder` unless it is the retriever."""
        options = super().options
        if self.retriever != "embedding":
            del options["embedder"]
        return options

    def check_options(self) -> None:
        """Raise InputError unless `top_k` and `shortlist` are positive."""
        for name in ("top_k", "shortlist"):
            if getattr(self, name) < 1:
                raise InputError(f"{name} must be at least 1, got {getattr(self, name)}.")

    def build_full_recipe(self) -> Recipe:
        """Return the recipe with the retriever and the second reading as its selector."""
        score_sentences = EmbeddingScorer(self.embedder) if self.retriever == "embedding" else compute_bm25_scores
        return replace(self.recipe, top_k=self.top_k, selector=RetrieveRerankSelector(self.shortlist, score_sentences))
