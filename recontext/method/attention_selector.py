"""The paper's selector: the sentences that contain the tokens with the most relevance."""

from collections.abc import Sequence

import numpy as np

from recontext.engine import Head
from recontext.errors import InputError
from recontext.method.cues import build_question_cue, build_window_cue
from recontext.method.recipe import Recipe
from recontext.method.relevance import RelevanceRequest
from recontext.method.selector_query import Query
from recontext.text.prompt import PromptSuffix
from recontext.text.spans import Span

_MASKED = -1
"""The span index of a token that cannot be selected, as in `CandidateSpans.span_indices`."""
NO_EVIDENCE = -2
"""The span index of a token that competes for the top K, but is not part of the document."""


def build_relevance_request(suffix: PromptSuffix, recipe: Recipe, heads: Sequence[Head]) -> RelevanceRequest:
    """Request the attention of `heads` from the tokens of `suffix` that `recipe` uses as cues."""
    validate_cue_window(recipe, len(suffix.ids))
    if recipe.cue == "question":
        return RelevanceRequest(suffix.ids, build_question_cue(suffix), heads, None, recipe.readout_compression)
    cue = build_window_cue(len(suffix.ids), recipe.cue_window, recipe.decay)
    return RelevanceRequest(suffix.ids, cue, heads, recipe.decay, recipe.readout_compression)


def validate_cue_window(recipe: Recipe, suffix_tokens: int) -> None:
    """Raise InputError if `recipe.cue_window` exceeds `suffix_tokens`, the number of tokens after the document."""
    if recipe.cue_window > suffix_tokens:
        raise InputError(
            f"cue_window is {recipe.cue_window}, but only {suffix_tokens} tokens follow the document. Lower it."
        )


def select_by_attention(query: Query, recipe: Recipe, relevance: np.ndarray) -> list[Span]:
    """Return the new sentences that `recipe` selects from `relevance` [prompt token], and set `query.relevance`."""
    candidates = query.candidates
    prefix_tokens = len(candidates.span_indices)
    query.relevance = relevance[:prefix_tokens].copy()
    suffix_span_indices = np.full(len(relevance) - prefix_tokens, _MASKED)
    if recipe.source == "prompt":
        suffix = query.document.prompt.tokenize_suffix(query.question, query.pool)
        for token_range in (*suffix.copies, suffix.question):
            suffix_span_indices[token_range.start : token_range.stop] = NO_EVIDENCE
    span_indices = np.concatenate([candidates.span_indices, suffix_span_indices])
    span_texts = [span.dedup_key for span in candidates.spans]
    pool_texts = {span.dedup_key for span in query.pool}
    selected_indices = select_span_indices(relevance, span_indices, span_texts, pool_texts, recipe)
    return [candidates.spans[index] for index in selected_indices]


def select_span_indices(
    relevance: np.ndarray, span_indices: np.ndarray, span_texts: list[str], pool_texts: set[str], recipe: Recipe
) -> list[int]:
    """Select the most relevant tokens, and map them to spans.

    Args:
        relevance: [token], each token's relevance.
        span_indices: [token], the index of each token's span; -1 to mask the token, or `NO_EVIDENCE`.
        span_texts: The `dedup_key` of each span. Spans with equal keys count as one.
        pool_texts: The keys that are already in the pool, and are skipped.
        recipe: Supplies `top_k`, `top_p` and `backfill`.

    Returns:
        The indices of the new spans that contain a selected token, best first.
    """
    ranked_positions = _rank_positions(relevance, np.flatnonzero(span_indices != _MASKED), recipe)
    token_count = _count_selected_tokens(relevance[ranked_positions], recipe)
    indices_by_text: dict[str, int] = {}

    def add_spans(positions: np.ndarray) -> None:
        for index in span_indices[positions].tolist():
            if index != NO_EVIDENCE and span_texts[index] not in pool_texts:
                indices_by_text.setdefault(span_texts[index], index)

    add_spans(ranked_positions[:token_count])
    if recipe.backfill:
        redundant_count = token_count - len(indices_by_text)
        add_spans(ranked_positions[token_count : token_count + redundant_count])
    return list(indices_by_text.values())


def _rank_positions(relevance: np.ndarray, positions: np.ndarray, recipe: Recipe) -> np.ndarray:
    """Sort `positions` by descending `relevance`, omitting those that `recipe` cannot select."""
    if recipe.top_p is None and recipe.top_k and 2 * recipe.top_k < len(positions):
        max_rank = 2 * recipe.top_k  # Back-fill at most doubles the selection.
        threshold = np.partition(relevance[positions], -max_rank)[-max_rank]
        positions = positions[relevance[positions] >= threshold]
    return positions[np.argsort(-relevance[positions], kind="stable")]


def _count_selected_tokens(sorted_relevance: np.ndarray, recipe: Recipe) -> int:
    """Count the leading tokens of `sorted_relevance` that satisfy both `recipe.top_k` and `recipe.top_p`."""
    token_count = min(recipe.top_k or len(sorted_relevance), len(sorted_relevance))
    if recipe.top_p is None:
        return token_count
    cumulative_mass = sorted_relevance.cumsum(dtype=np.float64)
    return min(token_count, int(cumulative_mass.searchsorted(recipe.top_p * cumulative_mass[-1])) + 1)
