"""The probe `second_hop`: the chains that a round cued by a bridge completes, against its controls."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress

from probes.measure import Probe
from probes.measurement import Measurement, create_skipped
from recontext.document import Document
from recontext.errors import InputError
from recontext.method.bridge import find_unmasked_sentences
from recontext.method.focused import FocusedSelector
from recontext.method.recipe import Recipe
from recontext.method.selector_query import Query
from recontext.text.evidence_chain import compute_complete_chain, group_evidence_by_passage
from recontext.text.item import Item, is_gold
from recontext.text.spans import Span

_CONTROLS = ("one_round", "wrong_bridge", "true_bridge")


@dataclass(frozen=True, kw_only=True)
class SecondHop(Probe):
    """Compares two rounds of `focused` with `bridge` with one round at equal tokens, a wrong and the true bridge.

    It generates no answer. See docs/focused.md.
    """

    name: str = "second_hop"
    recipe_options = ("heads", "span_tokens", "readout_compression", "without", "both_cues")
    metrics = (
        *("complete_chain", "replay_tokens", "one_round_tokens"),
        *(f"{control}_chain" for control in _CONTROLS),
        *(f"chain_over_{control}" for control in _CONTROLS),
    )

    without: str | None = None
    """The component of `focused` to ablate."""
    both_cues: bool = False
    """As in `focused`."""
    sentences: int = 2
    """The number of sentences in each round."""

    def check_options(self) -> None:
        """Raise InputError if an option is invalid or has no effect."""
        if self.sentences < 1:
            raise InputError(f"sentences must be at least 1, got {self.sentences}.")
        if not self._selector.reads_document and self.recipe.readout_compression != 1:
            raise InputError(
                f"With without={self.without!r}, {self.label} reads no attention over the document. "
                f"Remove readout_compression={self.recipe.readout_compression}."
            )

    @property
    def _selector(self) -> FocusedSelector:
        return FocusedSelector(self.without, both_cues=self.both_cues, bridge=True)

    @property
    def shares_prefill(self) -> bool:  # type: ignore[override]
        """Return whether the selector reads the document's prefill."""
        return self._selector.reads_document

    def __call__(self, document: Document, item: Item) -> Iterator[Measurement]:
        """Yield whether each pool holds the complete chain, and the paired differences."""
        if len(group_evidence_by_passage(item)) < 2:
            yield create_skipped(self.label, "fewer than two gold passages")
            return
        with document.share_kv_cache():
            rounds, control_pools = self._select_pools(document, item)
        pool = [span for evidence in rounds for span in evidence]
        chain = compute_complete_chain(pool, item) or 0.0
        metrics: dict[str, float | None] = {
            "complete_chain": chain,
            "replay_tokens": document.prompt.count_replay_tokens(pool),
            "one_round_tokens": document.prompt.count_replay_tokens(control_pools["one_round"]),
        }
        for control, control_pool in control_pools.items():
            control_chain = compute_complete_chain(control_pool, item) or 0.0
            metrics |= {f"{control}_chain": control_chain, f"chain_over_{control}": chain - control_chain}
        offsets = [[(span.start, span.end) for span in evidence] for evidence in rounds]
        yield Measurement(self.label, metrics, evidence=offsets)

    def _select_pools(self, document: Document, item: Item) -> tuple[list[list[Span]], dict[str, list[Span]]]:
        """Return the evidence of both rounds, and the pool of each control for which the item has a bridge."""
        recipe = Recipe.focused(
            heads=self.recipe.heads,
            span_tokens=self.recipe.span_tokens,
            readout_compression=self.recipe.readout_compression,
            top_k=self.sentences,
            selector=self._selector,
        )

        def select_round(round_recipe: Recipe, pool: Sequence[Span] = ()) -> list[Span]:
            return document.replay(item.question, round_recipe, pool)[0].evidence

        first = select_round(recipe)
        second = select_round(recipe, first)
        pool_tokens = document.prompt.count_replay_tokens([*first, *second])
        pools = {"one_round": select_round(replace(recipe, top_k=None, pool_tokens=pool_tokens))}

        resolver = document.backbone.head_resolver
        query = Query(document, item.question, [], recipe.span_tokens, recipe.heads, resolver)
        query.readout_compression = recipe.readout_compression
        ranking = self._selector(query)
        if wrong_bridge := _find_wrong_bridge(replace(query, pool=[*first, *item.evidence]), ranking):
            # Only the cue differs: the first round is still scored, and its passages are still masked.
            pools["wrong_bridge"] = [*first, *select_round(recipe, [*first, wrong_bridge])]
        if true_bridge := _find_true_bridge(item, ranking):
            other_spans = [span for span in first if span != true_bridge]
            true_first = [*other_spans[len(other_spans) - len(first) + 1 :], true_bridge]
            pools["true_bridge"] = [*true_first, *select_round(recipe, true_first)]
        return [first, second], pools


def _find_wrong_bridge(query: Query, ranking: Sequence[Span]) -> Span | None:
    """Return the best span of `ranking` outside the passages of the pool of `query`."""
    unmasked_spans = set(compress(query.sentences, find_unmasked_sentences(query))) - set(query.pool)
    return next((span for span in ranking if span in unmasked_spans), None)


def _find_true_bridge(item: Item, ranking: Sequence[Span]) -> Span | None:
    """Return the best span of `ranking` that is gold and contains no answer of `item`."""
    answers = [answer.casefold() for answer in item.answers]
    gold_spans = (span for span in ranking if is_gold(span, item.evidence))
    return next((span for span in gold_spans if not any(answer in span.text.casefold() for answer in answers)), None)
