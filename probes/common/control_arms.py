"""The recipes of the controls that replay is compared with, and the base class of probes with one record per arm."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from probes.common.answer_position import AnswerProbe
from probes.measure import RECIPE_OPTIONS, Series, omit_implicit_options
from recontext.document import Document
from recontext.errors import InputError
from recontext.method.control_selectors import (
    make_budget_recipe,
    make_fixed_selector,
    make_random_selector,
    select_by_bm25,
)
from recontext.method.recipe import Recipe
from recontext.method.selector_query import Query
from recontext.text.evidence_copy import PoolEntry
from recontext.text.item import Item, is_gold
from recontext.text.spans import Span


def build_gold_recipe(item: Item, pool_tokens: int | None) -> Recipe:
    """Build a recipe that replays only the item's gold sentences, up to `pool_tokens`."""
    return make_budget_recipe(make_fixed_selector(item.evidence), pool_tokens)


def count_missing_gold(item: Item, pool: Sequence[PoolEntry]) -> int:
    """Count the distinct gold sentences that `pool` lacks."""
    return len({span.text.strip() for span in item.evidence} - {span.text for span in pool})


def build_matched_recipe(
    control: str, document: Document, item: Item, seed: int, matched_pool: Sequence[PoolEntry], matched_recipe: Recipe
) -> Recipe:
    """Build a recipe that replays a control's sentences, up to the token count of `matched_pool`.

    `control` is `random`, `bm25`, `distractor` (BM25's ranking without gold) or `gold` (padded with random sentences).
    The span length and the order come from `matched_recipe`.
    """
    rank_sentences = select_by_bm25 if control in ("bm25", "distractor") else make_random_selector(seed)

    def select_without_gold(query: Query) -> list[Span]:
        return [span for span in rank_sentences(query) if not is_gold(span, item.evidence)]

    def select_gold_first(query: Query) -> list[Span]:
        return [*item.evidence, *select_without_gold(query)]

    selectors = {
        "random": rank_sentences,
        "bm25": rank_sentences,
        "distractor": select_without_gold,
        "gold": select_gold_first,
    }
    return make_budget_recipe(selectors[control], document.prompt.count_replay_tokens(matched_pool), matched_recipe)


@dataclass(frozen=True, kw_only=True)
class ArmedProbe(AnswerProbe):
    """Base class of probes that compare several pools, with one record for each of `arms`."""

    known_arms: ClassVar[Sequence[str]]
    recipe_options = RECIPE_OPTIONS

    arms: Sequence[str] = ()

    def check_options(self) -> None:
        """Raise InputError if `arms` is empty or has an unknown arm, or if the recipe has no rounds."""
        choices = ", ".join(self.known_arms)
        if not self.arms:
            raise InputError(f"The probe {self.name} has no arm to run: arms is empty. Choose from: {choices}.")
        for arm in self.arms:
            if arm not in self.known_arms:
                raise InputError(f"The probe {self.name} has no arm {arm!r}. Choose from: {choices}.")
        if not self.recipe.rounds:
            raise InputError(f"The probe {self.name} compares rounds, so rounds must be at least 1, got 0.")

    def get_arm_label(self, arm: str) -> str:
        """Return the label of the records of `arm`."""
        return f"{self.label} {arm}"

    def get_arm_options(self, arm: str) -> dict[str, Any]:
        """Return the options that affect `arm`. They exclude `arms`, so that a run can be extended with more arms."""
        return {name: value for name, value in super().options.items() if name != "arms"}

    @property
    def options(self) -> dict[str, Any]:
        """Return `arms`, and each option that affects any of them."""
        options: dict[str, Any] = {"arms": self.arms}
        for arm in self.arms:
            options |= self.get_arm_options(arm)
        return options

    @property
    def series(self) -> Sequence[Series]:
        """Return one series per arm."""
        return [
            Series(
                self.get_arm_label(arm),
                self.role,
                self.name,
                omit_implicit_options(self.get_arm_options(arm)),
                arm,
                type(self),
            )
            for arm in self.arms
        ]
