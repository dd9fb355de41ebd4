"""The replay loop, which every selector shares."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from recontext.engine import Head
from recontext.errors import InputError
from recontext.immutable import FrozenList
from recontext.method.attention_selector import build_relevance_request, select_by_attention
from recontext.method.document_context import DocumentContext
from recontext.method.head_resolver import HeadResolver
from recontext.method.pool import PoolBuilder
from recontext.method.recipe import Recipe
from recontext.method.relevance import compute_shared_relevances
from recontext.method.selector_query import BatchSelector, Query
from recontext.text.evidence_copy import PoolEntry
from recontext.text.spans import Span

_ResolvedHeads = dict[int, Sequence[Head]]
"""Validated heads by `id(recipe.heads)`, since a recipe's heads need not be hashable."""


@dataclass(frozen=True)
class Round:
    """The result of one round of replay."""

    evidence: list[Span]
    """The spans that this round added, in pool order."""
    pool: list[PoolEntry]
    """The evidence of this round and all earlier ones, as it is replayed: each is a span or an `EvidenceCopy`."""
    over_budget: int = 0
    """The number of selected spans that did not fit the pool's token budget."""
    relevance: np.ndarray | None = field(default=None, repr=False, compare=False)
    """[prefix token]: the relevance, if the selector provides one."""


class ReplayRequest(NamedTuple):
    """A question for which to select evidence."""

    question: str
    recipe: Recipe
    pool: Sequence[PoolEntry] = ()
    """The initial evidence."""
    sequence: int | None = None
    """The index that hooks and span edits see. Default: the request's index in its list."""


def run_replay(
    document: DocumentContext, requests: Sequence[ReplayRequest], head_resolver: HeadResolver
) -> list[list[Round]]:
    """Run the replay loop, with one batch for each round.

    Args:
        document: The document that all requests are about.
        requests: The requests. Their recipes must have `pool_tokens` resolved.
        head_resolver: Resolves each recipe's `heads`.

    Returns:
        The rounds of each request.
    """
    recipes = [request.recipe for request in requests]
    recipe_heads = {id(recipe.heads): recipe.heads for recipe in recipes if recipe.rounds and recipe.selector is None}
    resolved_heads = {key: head_resolver.resolve_heads(heads) for key, heads in recipe_heads.items()}
    rounds_by_request: list[list[Round]] = [[] for _ in requests]
    with document.share_kv_cache():
        for round_index in range(max((recipe.rounds for recipe in recipes), default=0)):
            active_indices = [index for index, recipe in enumerate(recipes) if round_index < recipe.rounds]
            queries = []
            for index in active_indices:
                question, recipe, initial_pool, sequence = requests[index]
                pool = FrozenList(rounds_by_request[index][-1].pool if round_index else initial_pool)
                sequence = document.resolve_sequence(index) if sequence is None else sequence
                query = Query(document, question, pool, recipe.span_tokens, recipe.heads, head_resolver)
                queries.append(replace(query, sequence=sequence, readout_compression=recipe.readout_compression))
            with document.use_round(round_index):
                rounds = _run_round(document, queries, [recipes[index] for index in active_indices], resolved_heads)
            for index, replay_round in zip(active_indices, rounds, strict=True):
                rounds_by_request[index].append(replay_round)
    return rounds_by_request


def get_final_pool(rounds: Sequence[Round]) -> list[PoolEntry]:
    """Return the pool after the last of `rounds`, or an empty pool if there are none."""
    return rounds[-1].pool if rounds else []


def _run_round(
    document: DocumentContext, queries: list[Query], recipes: list[Recipe], resolved_heads: _ResolvedHeads
) -> list[Round]:
    relevances = _compute_round_relevances(document, queries, recipes, resolved_heads)
    batch_rankings = _run_batch_selectors(queries, recipes)
    rounds = []
    for index, (query, recipe) in enumerate(zip(queries, recipes, strict=True)):
        if recipe.selector is None:  # Here top_k limits tokens, not spans.
            rounds.append(_extend_pool(query, recipe, select_by_attention(query, recipe, relevances[index]), None))
        else:
            with document.use_sequence(query.sequence):  # A selector may be a generator that runs the model.
                ranked_spans = batch_rankings[index] if index in batch_rankings else recipe.selector(query)
                rounds.append(_extend_pool(query, recipe, ranked_spans, recipe.top_k))
    return rounds


def _compute_round_relevances(
    document: DocumentContext, queries: list[Query], recipes: list[Recipe], resolved_heads: _ResolvedHeads
) -> dict[int, np.ndarray]:
    """Compute in one batch the relevance of the `queries` that use the paper's selector, by query index."""
    indices = [index for index, recipe in enumerate(recipes) if recipe.selector is None]
    suffixes = document.build_suffixes([(queries[index].question, queries[index].pool) for index in indices])
    requests = {}
    for index, suffix in zip(indices, suffixes, strict=True):
        request = build_relevance_request(suffix, recipes[index], resolved_heads[id(recipes[index].heads)])
        requests[index] = request._replace(ids=document.mark_sequence(request.ids, queries[index].sequence))
    # The answer needs the pool's keys and values in every layer, and computing them now saves a second pass.
    keep_cache = any(query.pool for query in queries)
    relevances = compute_shared_relevances(document, list(requests.values()), keep_cache)
    return dict(zip(requests, relevances, strict=True))


def _run_batch_selectors(queries: list[Query], recipes: list[Recipe]) -> dict[int, list[Span]]:
    """Return the rankings of the `queries` whose recipe has a `BatchSelector`, by query index."""
    indices_by_selector = defaultdict(list)
    for index, recipe in enumerate(recipes):
        if isinstance(recipe.selector, BatchSelector):
            indices_by_selector[recipe.selector].append(index)
    rankings: dict[int, list[Span]] = {}
    for selector, indices in indices_by_selector.items():
        rankings.update(zip(indices, selector.rank_spans([queries[index] for index in indices]), strict=True))
    return rankings


def _extend_pool(query: Query, recipe: Recipe, ranked_spans: Iterable[Span], max_spans: int | None) -> Round:
    """Add up to `max_spans` new spans of `ranked_spans` in order, and count those that exceed the pool's budget."""
    if isinstance(ranked_spans, str) or not isinstance(ranked_spans, Iterable):
        raise InputError(f"A selector must return spans of the document, best first, not {ranked_spans!r:.60}.")
    text = query.document.text
    visited_texts = {span.dedup_key for span in query.pool}
    builder = PoolBuilder(query.document.prompt, query.pool, recipe)
    over_budget = 0
    for span in ranked_spans:
        if len(builder) == max_spans:
            break
        if not isinstance(span, Span) or not span.text.strip() or text[span.start : span.end] != span.text:
            raise InputError(f"A selector must return spans that are slices of the document, not {span!r:.80}.")
        stripped_span = Span.of(text, span.start, span.end)
        if stripped_span.dedup_key not in visited_texts:
            visited_texts.add(stripped_span.dedup_key)
            if not builder.try_add(stripped_span):
                over_budget += 1
    evidence = builder.get_added_spans()
    return Round(evidence, [*query.pool, *map(recipe.create_pool_entry, evidence)], over_budget, query.relevance)
