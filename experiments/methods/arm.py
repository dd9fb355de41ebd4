"""`Arm`: how one method of a `Replays` selects its pool and builds its prompt."""

import copy
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Literal

from experiments.methods.cost import MethodCost, measure_cost
from experiments.methods.embedding import EmbeddingScorer
from experiments.methods.method import count_answer_tokens
from experiments.methods.reranker import Reranker
from experiments.methods.steering import SteeringMethod
from experiments.storage.source_hash import compute_code_pin
from probes.common.control_arms import build_gold_recipe, build_matched_recipe, count_missing_gold
from probes.measure import (
    RECIPE_OPTIONS,
    EvidenceOffsets,
    Series,
    derive_item_seed,
    get_recipe_values,
    omit_implicit_options,
)
from recontext.document import Document
from recontext.errors import InputError
from recontext.method.focused import FocusedSelector
from recontext.method.recipe import Recipe
from recontext.method.replay import ReplayRequest, Round, get_final_pool
from recontext.method.shortlist import RetrieveRerankSelector
from recontext.text.evidence_copy import PoolEntry
from recontext.text.item import Item
from recontext.text.prompt import Prompt
from recontext.text.spans import Span


@dataclass(frozen=True)
class Arm:
    """One method of a `Replays`: the label of its records, and the recipe that selects its pool."""

    label: str
    recipe: Recipe = field(default_factory=Recipe)
    control: Literal["gold", "random", "bm25"] | None = None
    """`gold` replays the gold evidence. `random` and `bm25` replay as many tokens as `recipe` does on the item."""
    matched: str | None = None
    """For a control, the label of the method that owns `recipe`. If set, `gold` is padded to its token count too."""
    generate: bool = True
    """If False, only the log-probability and the evidence are measured, which is faster."""
    declared: Series | None = None
    """The series of its records, if the arm was built from a method's name and options."""
    alone: bool = False
    """Whether the pool replaces the document."""
    header: bool = False
    """Whether the evidence header precedes the question even if the pool is empty."""
    steering: SteeringMethod | None = None
    """The method that answers after the pool. `declared` then describes the method that selects the pool."""
    evidence_only: bool = False
    """If True, only the pool is measured."""

    def __post_init__(self) -> None:
        if self.alone and self.recipe.replay != "text":
            raise InputError(
                f"{self.label} has alone=true, so its pool is read as a document, and cannot have "
                f"replay={self.recipe.replay!r}. Remove one of them."
            )

    def attach_steering(self, method: SteeringMethod) -> "Arm":
        """Return the arm in which `method` answers after this arm's pool, or raise InputError if it cannot."""
        if self.alone or self.header:
            raise InputError(
                f"{method.label} cannot have pool_from={self.label!r}, which changes the prompt in another way than by "
                "replay. Set pool_from to a method that replays its pool after the document."
            )
        method.check_pool_recipe(self.recipe)
        return replace(self, label=method.label, generate=True, evidence_only=False, steering=method)

    @property
    def is_unmatched_gold(self) -> bool:
        """Return whether the arm replays only the gold evidence, and so never runs its recipe's selector."""
        return self.control == "gold" and not self.matched

    @property
    def needs_prefill(self) -> bool:
        """Return whether the arm answers from the document, or has a selector that may read the document's cache."""
        if not (self.alone or self.evidence_only):
            return True
        if self.recipe.rounds == 0 or self.is_unmatched_gold:
            return False
        return getattr(self.recipe.selector, "reads_document", True)

    @property
    def uses_heads(self) -> bool:
        """Return whether the arm runs a built-in selector that reads the attention of the recipe's heads."""
        selects_by_attention = isinstance(self.recipe.selector, FocusedSelector | RetrieveRerankSelector | None)
        return selects_by_attention and self.recipe.rounds > 0 and not self.is_unmatched_gold

    def load_encoder(self) -> None:
        """Load the selector's cross-encoder or embedder, if it has one."""
        scorer = _get_scorer(self.recipe)
        if isinstance(scorer, Reranker | EmbeddingScorer):
            scorer.load_encoder()

    @cached_property
    def series(self) -> Series:
        """Return the series of its records. With `steering`, the pool's options have the prefix `pool.`."""
        pool_series = self.declared or self._infer_series()
        if self.steering is None:
            return pool_series
        pool_options = {"name": pool_series.name, "code": compute_code_pin(pool_series.code), **pool_series.options}
        (series,) = self.steering.series
        prefixed_options = {
            f"pool.{name}": value
            for name, value in pool_options.items()
            if name not in ("generate", "alone", "evidence_only")
        }
        return replace(series, options={**series.options, **prefixed_options})

    def _infer_series(self) -> Series:
        selector = self.recipe.selector
        options = omit_implicit_options(get_recipe_values(self.recipe, RECIPE_OPTIONS))
        if isinstance(selector, FocusedSelector):
            options |= omit_implicit_options(asdict(selector))
        options |= {"generate": self.generate, "alone": self.alone, "header": self.header}
        return Series(self.label, "method", self._infer_method_name(), options, code=selector)

    def _infer_method_name(self) -> str:
        if self.control:
            return self.control
        if not self.recipe.rounds:
            return "vanilla"
        if self.recipe.selector is None:
            return "recontext"
        return "focused" if isinstance(self.recipe.selector, FocusedSelector) else self.label

    def skips_item(self, item: Item) -> bool:
        """Return whether the arm replays gold evidence and `item` has none."""
        return self.control == "gold" and not item.evidence

    def resolve_recipe(self, document: Document, item: Item, reserved_tokens: int = 0) -> Recipe:
        """Return the recipe with its pool budget for `item`, or raise InputError if the arm cannot fit the window."""
        answer_tokens = count_answer_tokens(document, item)
        recipe = document.resolve_recipe(item.question, self.recipe, answer_tokens, reserved_tokens)
        if self.header and not self.alone:
            suffix_ids = _build_header_suffix(document.prompt, item.question)
            document.check_context_length(len(suffix_ids), answer_tokens=answer_tokens)
        if recipe.rounds and isinstance(recipe.selector, Reranker):
            recipe.selector.check_question(document, item.question, recipe.span_tokens)
        return recipe

    def select_evidence(
        self,
        document: Document,
        items: Sequence[Item],
        recipes: Sequence[Recipe],
        seed: int,
        matched_evidence: Mapping[str, EvidenceOffsets],
    ) -> tuple[list[list[Round]], MethodCost]:
        """Return each item's rounds, and the cost per item of selection in a run of this method alone.

        `recipes` come from `resolve_recipe`. `matched_evidence` is the matched method's stored evidence, by item id.
        """
        if self.is_unmatched_gold:
            recipes = [
                replace(
                    build_gold_recipe(item, recipe.pool_tokens),
                    replay=recipe.replay,
                    replay_labels=recipe.replay_labels,
                )
                for item, recipe in zip(items, recipes, strict=True)
            ]
        elif self.control:
            pools = _get_matched_pools(document, items, recipes, matched_evidence)
            recipes = [
                self._build_control_recipe(document, item, recipe, pools[item.id], seed)
                for item, recipe in zip(items, recipes, strict=True)
            ]
        requests = [ReplayRequest(item.question, recipe) for item, recipe in zip(items, recipes, strict=True)]
        with measure_cost(document) as cost:
            # Embedded first, since a ranking that another arm has memoized does not tell which steps it included.
            if isinstance(scorer := _get_scorer(recipes[0]), EmbeddingScorer) and recipes[0].rounds:
                scorer.embed_sentences(document, recipes[0].span_tokens)
            rounds_by_item = document.replay_many(requests)
        return rounds_by_item, cost.scale_question(1 / len(items))

    def _build_control_recipe(
        self, document: Document, item: Item, recipe: Recipe, matched_pool: Sequence[PoolEntry], seed: int
    ) -> Recipe:
        assert self.control and recipe.pool_tokens is not None
        item_seed = derive_item_seed(item, seed)
        control_recipe = build_matched_recipe(self.control, document, item, item_seed, matched_pool, recipe)
        if self.control != "gold":
            return control_recipe
        # Gold that is longer than the matched pool is not truncated, since it must remain an upper bound.
        gold_tokens = min(document.prompt.count_replay_tokens(item.evidence), recipe.pool_tokens)
        return replace(control_recipe, pool_tokens=max(control_recipe.pool_tokens or 0, gold_tokens))

    def count_over_budget(self, item: Item, rounds: Sequence[Round]) -> int:
        """Count the evidence spans that the pool's budget excluded. A control's filler sentences do not count."""
        if self.control == "gold":
            return count_missing_gold(item, get_final_pool(rounds))
        return 0 if self.control else sum(replay_round.over_budget for replay_round in rounds)

    def build_token_ids(
        self, document: Document, question: str, pool: Sequence[PoolEntry], suffix_ids: list[int]
    ) -> tuple[list[int], int]:
        """Return the token ids to answer after (if `alone`, the full prompt's), and how many of them replay adds.

        `suffix_ids` is the document's suffix for `question` and `pool` or, if `alone`, for `question` alone.
        """
        prompt = document.prompt
        wording = prompt.wording
        vanilla_length = len(prompt.build_suffix(question).ids)
        if self.header and not pool:
            suffix_ids = _build_header_suffix(prompt, question)
        replay_tokens = len(suffix_ids) - vanilla_length
        if not self.alone:
            return suffix_ids, replay_tokens

        pool_text = "\n".join(span.labelled_text for span in pool)
        pool_prompt = Prompt(prompt.tokens, pool_text, wording, document.model.spec.thinking)
        if pool:
            replay_tokens += len(pool_prompt.document_tokens)
        return pool_prompt.prefix.ids + suffix_ids, replay_tokens


def _get_scorer(recipe: Recipe) -> object:
    """Return the retriever inside the selector of `recipe`, or else the selector."""
    return getattr(recipe.selector, "score_sentences", recipe.selector)


def _build_header_suffix(prompt: Prompt, question: str) -> list[int]:
    """Return the token ids of the suffix with the evidence header and no evidence."""
    wording = prompt.wording
    prompt = copy.copy(prompt)  # a shallow copy, so that the prefix is not tokenised again
    prompt.wording = replace(wording, question_prefix=f"{wording.evidence_header}\n\n{wording.question_prefix}")
    return prompt.build_suffix(question).ids


def _get_matched_pools(
    document: Document,
    items: Sequence[Item],
    recipes: Sequence[Recipe],
    matched_evidence: Mapping[str, EvidenceOffsets],
) -> dict[str, list[PoolEntry]]:
    """Return the matched method's pool by item id: from its stored record, or else selected now."""
    pools = {}
    requests = {}
    for item, recipe in zip(items, recipes, strict=True):
        if item.id in matched_evidence:
            offsets = itertools.chain.from_iterable(matched_evidence[item.id])
            pools[item.id] = [recipe.create_pool_entry(Span.of(document.text, start, end)) for start, end in offsets]
        else:
            requests[item.id] = ReplayRequest(item.question, recipe)
    rounds_by_item = document.replay_many(list(requests.values()))
    for item_id, rounds in zip(requests, rounds_by_item, strict=True):
        pools[item_id] = get_final_pool(rounds)
    return pools
