"""The `focused` selector: shortlist sentences, then rerank them by attention in a short context."""

from dataclasses import dataclass
from itertools import batched

import numpy as np

from recontext.engine import Cue
from recontext.errors import InputError
from recontext.method.bridge import build_bridge_cue, compute_bridge_bm25_scores, find_unmasked_sentences
from recontext.method.cues import NULL_QUERY, build_question_cue, build_window_cue
from recontext.method.defaults import DECAY, SHORTLIST
from recontext.method.relevance import RelevanceRequest, compute_shared_relevances
from recontext.method.selector_query import Query
from recontext.method.shortlist import (
    Ranking,
    SentenceSelector,
    compute_bm25_scores,
    rank_new_sentences,
    rerank_shortlists,
    resolve_heads,
)
from recontext.text.prompt import PromptSuffix

PARTS = ("reread", "attention", "question", "null", "words", "passage")
"""The components that `without` can ablate."""


@dataclass(frozen=True)
class FocusedSelector(SentenceSelector):
    """Rank sentences by BM25 and attention, then rerank the best `shortlist`. See `Recipe.focused`."""

    without: str | None = None
    shortlist: int = SHORTLIST
    both_cues: bool = False
    bridge: bool = False

    def __post_init__(self) -> None:
        if self.without not in (None, *PARTS):
            raise InputError(f"focused has no part {self.without!r}. Set without to one of: {', '.join(PARTS)}.")
        if not isinstance(self.shortlist, int) or self.shortlist < 1:
            raise InputError(f"shortlist must be an integer of at least 1, not {self.shortlist!r}.")
        if not self._reranks and self.shortlist != SHORTLIST:
            raise InputError(
                f"With without={self.without!r}, focused does not rerank, so it does not use shortlist. "
                f"Remove shortlist={self.shortlist}."
            )
        for name in ("both_cues", "bridge"):
            if not isinstance(value := getattr(self, name), bool):
                raise InputError(f"{name} must be True or False, not {value!r}.")
        if self.both_cues and not self.reads_document:
            raise InputError(
                f"With without={self.without!r}, focused reads no attention over the document. Remove both_cues=True."
            )

    @property
    def _reranks(self) -> bool:
        return self.without not in ("reread", "attention")

    @property
    def _uses_headings(self) -> bool:
        return self.without != "passage"

    @property
    def reads_document(self) -> bool:
        """Return whether the first stage reads attention over the entire document, which needs its prefill."""
        return self.without not in ("attention", "question")

    def compute_rankings(self, queries: list[Query]) -> list[Ranking]:
        """Run both stages. Sentences outside the shortlist follow it in their first-stage order."""
        gains = self._compute_attention_gains(queries) if self.reads_document else [[] for _ in queries]
        rankings = [self._rank_first_stage(*arguments) for arguments in zip(queries, gains, strict=True)]
        if not self._reranks:
            return rankings
        return rerank_shortlists(queries, [order for order, _ in rankings], self.shortlist, self._uses_headings)

    def _follows_bridge(self, query: Query) -> bool:
        return self.bridge and bool(query.pool)

    def _rank_first_stage(self, query: Query, gains: list[np.ndarray]) -> Ranking:
        """Rank by the sum of the BM25 and attention scores, each divided by its maximum. `gains` is [cue, sentence]."""
        follows_bridge = self._follows_bridge(query)
        is_unmasked = find_unmasked_sentences(query) if follows_bridge else np.ones(len(query.sentences), dtype=bool)
        components = []
        if self.without != "words":
            bridge_scores = compute_bridge_bm25_scores(query, self._uses_headings) if follows_bridge else 0
            components.append(compute_bm25_scores(query, self._uses_headings) + bridge_scores)
        if gains:
            components.append(_sum_normalized(gains, is_unmasked))
        scores = _sum_normalized(components, is_unmasked)
        return [index for index in rank_new_sentences(query, scores) if is_unmasked[index]], scores

    def _compute_attention_gains(self, queries: list[Query]) -> list[list[np.ndarray]]:
        """Return [query, cue, sentence]: the attention from each cue, minus the null query's. All share one pass."""
        requests = [request for query in queries for request in self._build_requests(query)]
        relevances = compute_shared_relevances(queries[0].document, requests, keep_cache=False)
        subtracts_null = self.without != "null"
        gains = []
        for query, query_relevances in zip(queries, batched(relevances, len(requests) // len(queries)), strict=True):
            span_indices = query.candidates.span_indices
            prefix_tokens = len(span_indices)
            token_gains = [
                relevance[:prefix_tokens] - null_relevance[:prefix_tokens] * subtracts_null
                for relevance, null_relevance in batched(query_relevances, 2)
            ]
            gains.append([np.bincount(span_indices + 1, gain, len(query.sentences) + 1)[1:] for gain in token_gains])
        return gains

    def _build_requests(self, query: Query) -> list[RelevanceRequest]:
        """Build two requests for each cue: the question's, then the null query's."""
        document, heads = query.document, resolve_heads(query)
        suffix, null_suffix = (document.build_suffix(question, query.pool) for question in (query.question, NULL_QUERY))

        def build_request(cue_suffix: PromptSuffix, cue: Cue, decay: float | None = None) -> RelevanceRequest:
            ids = document.mark_sequence(cue_suffix.ids, query.sequence)
            return RelevanceRequest(ids, cue, heads, decay, query.readout_compression)

        question_cue = build_bridge_cue(query, suffix) if self._follows_bridge(query) else build_question_cue(suffix)
        requests = [build_request(suffix, question_cue), build_request(null_suffix, build_question_cue(null_suffix))]
        if self.both_cues:
            requests += [build_request(each, build_window_cue(len(each.ids)), DECAY) for each in (suffix, null_suffix)]
        return requests


def _sum_normalized(components: list[np.ndarray], is_unmasked: np.ndarray) -> np.ndarray:
    """Sum `components` [component, sentence], each masked and divided by its maximum, if that is positive."""
    masked_components = [scores * is_unmasked for scores in components]
    return np.sum(
        [scores / scores.max() if scores.max() > 0 else np.zeros(len(scores)) for scores in masked_components], axis=0
    )
