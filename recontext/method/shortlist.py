"""Retrieve and rerank: shortlist sentences, then rank them by attention in a short context."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from recontext.engine import Head
from recontext.method.cues import build_window_cue
from recontext.method.defaults import DECAY
from recontext.method.relevance import RelevanceRequest, compute_relevances
from recontext.method.selector_query import BatchSelector, Query
from recontext.text.bm25 import BM25Index
from recontext.text.passages import PassageIndex
from recontext.text.prompt import Prompt
from recontext.text.spans import Span

Ranking = tuple[list[int], np.ndarray]
"""Sentence indices, best first, and the scores [sentence]."""


class SentenceSelector(BatchSelector):
    """Base class of hashable selectors that score whole sentences. Equal queries in a batch share one ranking."""

    @abstractmethod
    def compute_rankings(self, queries: list[Query]) -> list[Ranking]:
        """Rank the sentences that are not in the pool, for each of `queries`."""

    def rank_spans(self, queries: Sequence[Query]) -> list[list[Span]]:
        """Return the new sentences for each of `queries`, best first, and set each query's `relevance`."""
        keys = [(self, *_build_memo_key(query)) for query in queries]
        rankings = queries[0].document.memoize_while_sharing(
            keys, lambda indices: self.compute_rankings([queries[index] for index in indices])
        )
        ranked_spans = []
        for query, (order, scores) in zip(queries, rankings, strict=True):
            candidates = query.candidates
            score_per_token = scores.clip(min=0) / candidates.token_counts.clip(min=1)
            query.relevance = np.append(score_per_token, 0)[candidates.span_indices]  # Span index -1 selects the 0.
            ranked_spans.append([candidates.spans[index] for index in order])
        return ranked_spans


def resolve_heads(query: Query) -> tuple[Head, ...]:
    """Return the (layer, head) pairs of the recipe of `query`."""
    return tuple(query.head_resolver.resolve_heads(query.heads))


def _build_memo_key(query: Query) -> tuple[Hashable, ...]:
    sequence = query.sequence if query.document.separates_sequences else None
    return (
        query.question,
        tuple(query.pool),
        query.span_tokens,
        resolve_heads(query),
        query.readout_compression,
        sequence,
    )


def get_passage_index(query: Query, use_headings: bool = True) -> PassageIndex:
    """Return the passages of the sentences of `query`, which are indexed once per document."""
    document = query.document
    return document.memoize_for_document(
        ("passages", query.span_tokens, use_headings),
        lambda: PassageIndex.from_sentences(document.text, query.sentences, use_headings),
    )


def get_bm25_index(query: Query, use_headings: bool = True) -> BM25Index:
    """Return the index of the sentences of `query`, each with its passage's heading. It is built once per document."""
    return query.document.memoize_for_document(
        ("bm25", query.span_tokens, use_headings),
        lambda: BM25Index(get_passage_index(query, use_headings).get_texts_with_headings()),
    )


def compute_bm25_scores(query: Query, use_headings: bool = True) -> np.ndarray:
    """Return [sentence]: the BM25 score of each sentence, with its passage's heading, for the question of `query`."""
    return get_bm25_index(query, use_headings).compute_scores(query.question)


def rank_new_sentences(query: Query, scores: np.ndarray) -> list[int]:
    """Return sentence indices by descending `scores`, without duplicate texts or those in the pool of `query`."""
    sentences = query.sentences
    best_index_by_text: dict[str, int] = {}
    for index in np.argsort(-scores, kind="stable").tolist():
        best_index_by_text.setdefault(sentences[index].dedup_key, index)
    pool_texts = {span.dedup_key for span in query.pool}
    return [index for text, index in best_index_by_text.items() if text not in pool_texts]


def compute_rerank_scores(
    queries: Sequence[Query], shortlists: Sequence[list[int]], use_headings: bool = True
) -> list[np.ndarray]:
    """Return [sentence] for each query: the paper's relevance in a prompt whose document is its shortlist."""
    document = queries[0].document
    requests = []
    positions_by_query = []
    for query, shortlist in zip(queries, shortlists, strict=True):
        excerpt, excerpt_spans = get_passage_index(query, use_headings).build_excerpt(shortlist)
        prompt = Prompt(document.prompt.tokens, excerpt, document.prompt.wording)
        suffix_ids = prompt.build_suffix(query.question, query.pool).ids
        cue = build_window_cue(len(suffix_ids))
        ids = document.mark_sequence(prompt.prefix.ids + suffix_ids, query.sequence)
        requests.append(RelevanceRequest(ids, cue, resolve_heads(query), DECAY))
        positions_by_query.append([prompt.get_positions(span) for span in excerpt_spans])
    relevances = compute_relevances(document.create_empty_context(), requests)

    scores_by_query = []
    for query, shortlist, sentence_positions, relevance in zip(
        queries, shortlists, positions_by_query, relevances, strict=True
    ):
        scores = np.zeros(len(query.sentences))
        scores[shortlist] = [relevance[positions].sum() for positions in sentence_positions]
        scores_by_query.append(scores)
    return scores_by_query


def rerank_shortlists(
    queries: Sequence[Query], orders: Sequence[list[int]], shortlist_size: int, use_headings: bool = True
) -> list[Ranking]:
    """Rerank the first `shortlist_size` sentence indices of each of `orders`. The others follow in their order."""
    shortlists = [order[:shortlist_size] for order in orders]
    rerank_scores = compute_rerank_scores(queries, shortlists, use_headings)
    rankings = []
    for order, shortlist, scores in zip(orders, shortlists, rerank_scores, strict=True):
        reranked = sorted(shortlist, key=lambda index: -scores[index])
        rankings.append((reranked + order[shortlist_size:], scores))
    return rankings


@dataclass(frozen=True)
class RetrieveRerankSelector(SentenceSelector):
    """Rerank the best `shortlist` sentences of a retriever. It is a fixed baseline, and needs no prefill."""

    reads_document: ClassVar[bool] = False

    shortlist: int
    score_sentences: Callable[[Query], np.ndarray] = compute_bm25_scores
    """The retriever, which is hashable and returns scores [sentence]."""

    def compute_rankings(self, queries: list[Query]) -> list[Ranking]:
        """Retrieve and rerank for each of `queries`."""
        orders = [rank_new_sentences(query, self.score_sentences(query)) for query in queries]
        return rerank_shortlists(queries, orders, self.shortlist)
