"""Declarations of the methods that only choose a pool. Each builds an `Arm`, and `Replays` runs a job's arms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from experiments.methods.arm import Arm
from experiments.methods.outcome import METRICS
from experiments.methods.reranker import Reranker
from probes.measure import RECIPE_OPTIONS, Measure, Series, omit_implicit_options
from recontext.errors import InputError
from recontext.method.defaults import SHORTLIST
from recontext.method.focused import FocusedSelector
from recontext.method.recipe import Recipe

SELECTOR_OPTIONS = ("rounds", "top_k", "span_tokens", "pool_tokens", "order", "replay", "replay_labels")
"""The fields of a recipe that the replay loop reads with any selector."""


@dataclass(frozen=True, kw_only=True)
class ReplayMethod(Measure):
    """Base class of methods that declare the options of an `Arm`. They are never called directly."""

    role = "method"
    metrics = METRICS

    generate: bool = True
    """If False, only the log-probability and the evidence are measured, which is faster."""
    alone: bool = False
    """Whether the pool replaces the document."""
    evidence_only: bool = False
    """If True, only the pool is measured: the model runs only to select it."""

    @property
    def series(self) -> Sequence[Series]:
        """Return the method's series. It omits `evidence_only` at its default, as stored runs do."""
        (series,) = super().series
        options = {name: value for name, value in series.options.items() if name != "evidence_only" or value}
        return [replace(series, options=options)]

    def build_full_recipe(self) -> Recipe:
        """Return the recipe with the method's selector."""
        return self.recipe

    def build_arm(self, peers: Mapping[str, "ReplayMethod"]) -> Arm:
        """Build the method's arm. `peers` are the methods, by label, that a control can match."""
        recipe = self.build_full_recipe()
        return Arm(
            self.label,
            recipe,
            generate=self.generate,
            declared=self.series[0],
            alone=self.alone,
            evidence_only=self.evidence_only,
        )


@dataclass(frozen=True, kw_only=True)
class Vanilla(ReplayMethod):
    """The baseline: answers with no replay."""

    name: str = "vanilla"

    def build_full_recipe(self) -> Recipe:
        """Return a recipe with no rounds."""
        return Recipe(rounds=0)


@dataclass(frozen=True, kw_only=True)
class Header(Vanilla):
    """Adds the evidence header with no sentences, to measure the effect of the format alone."""

    name: str = "header"

    def build_arm(self, peers: Mapping[str, ReplayMethod]) -> Arm:
        """Build the vanilla arm with the evidence header."""
        return replace(super().build_arm(peers), header=True)


@dataclass(frozen=True, kw_only=True)
class ClosedBook(Vanilla):
    """Asks the question with no document, to measure the model's prior knowledge."""

    name: str = "closed_book"
    alone: bool = True

    @classmethod
    def list_option_fields(cls) -> list[str]:
        """List the options without `alone`, which is fixed."""
        return ["generate"]


@dataclass(frozen=True, kw_only=True)
class ReContext(ReplayMethod):
    """The paper's method: replays the sentences that hold the most attended tokens."""

    name: str = "recontext"
    recipe_options = RECIPE_OPTIONS


@dataclass(frozen=True, kw_only=True)
class Focused(ReplayMethod):
    """Replays the sentences that the focused selector ranks highest. See docs/focused.md."""

    name: str = "focused"
    recipe_options = (*SELECTOR_OPTIONS, "heads", "readout_compression", "without", "both_cues", "bridge")
    default_recipe = Recipe.focused()

    without: str | None = None
    """The component of the selector to ablate."""
    shortlist: int = SHORTLIST
    """The number of sentences that are read again."""
    both_cues: bool = False
    """Whether the shortlist uses the attention from the prompt's last tokens too."""
    bridge: bool = False
    """Whether later rounds search for a second hop."""

    def check_options(self) -> None:
        """Raise InputError if `bridge` has no later round, or a later round cannot read the pool's edited copies."""
        rounds, replay = self.recipe.rounds, self.recipe.replay
        if self.bridge and rounds < 2:
            raise InputError(
                f"{self.label} has bridge=true, which acts from round 2 on, got rounds={rounds}. Raise it."
            )
        if replay == "text" or rounds < 2:
            return
        if self.bridge:
            raise InputError(f"{self.label} has bridge=true, so replay must be 'text', got {replay!r}.")
        if self.without != "reread":
            raise InputError(
                f"{self.label} cannot read its shortlist after a pool with replay={replay!r}, so rounds "
                f"must be 1, got {rounds}. Set rounds=1, or without='reread'."
            )

    @property
    def options(self) -> dict[str, Any]:
        """Return the options, without `readout_compression` if the selector reads no attention over the document."""
        options = super().options
        if not self._build_selector().reads_document:
            del options["readout_compression"]
        return options

    @property
    def series(self) -> Sequence[Series]:
        """Return the method's series. It omits `both_cues` and `bridge` at their defaults, as stored runs do."""
        (series,) = super().series
        return [replace(series, options=omit_implicit_options(series.options))]

    def build_full_recipe(self) -> Recipe:
        """Return the recipe with the focused selector."""
        selector = self._build_selector()
        compression = self.recipe.readout_compression if selector.reads_document else 1
        return replace(self.recipe, selector=selector, readout_compression=compression)

    def _build_selector(self) -> FocusedSelector:
        return FocusedSelector(self.without, self.shortlist, self.both_cues, self.bridge)


@dataclass(frozen=True, kw_only=True)
class Rerank(ReplayMethod):
    """Replays the sentences that an external retriever selects: BM25, then a cross-encoder."""

    name: str = "rerank"
    recipe_options = SELECTOR_OPTIONS
    default_recipe = Recipe(rounds=1, top_k=2, order="best_last")

    shortlist: int = 32
    """The number of BM25's top sentences that the cross-encoder ranks."""
    reranker: str = "cross-encoder/ms-marco-MiniLM-L6-v2"

    def check_options(self) -> None:
        """Raise InputError unless `shortlist` is positive."""
        if self.shortlist < 1:
            raise InputError(f"shortlist must be at least 1, got {self.shortlist}.")

    def build_full_recipe(self) -> Recipe:
        """Return the recipe with the reranker as its selector."""
        return replace(self.recipe, selector=Reranker(self.reranker, self.shortlist))


@dataclass(frozen=True, kw_only=True)
class Control(ReplayMethod):
    """Base class of methods that replay as many tokens as another method does on the same item."""

    control: ClassVar[Literal["gold", "random", "bm25"]]

    match: str | None = None
    """The matched method's label. Defaults to `focused` if the job lists it, else to `recontext`, listed or not."""

    def get_matched_label(self, peers: Mapping[str, ReplayMethod]) -> str | None:
        """Return the label of the method to match, given the job's `peers`."""
        return self.match or ("focused" if "focused" in peers else "recontext")

    def build_arm(self, peers: Mapping[str, ReplayMethod]) -> Arm:
        """Build an arm with the matched method's recipe, or raise InputError if `peers` lacks that method."""
        matched_label = self.get_matched_label(peers)
        arm = replace(super().build_arm(peers), control=self.control)
        if matched_label is None:
            return arm
        if matched_label not in peers:
            choices = ", ".join(peers) or "recontext"
            raise InputError(f"{self.label} cannot match {matched_label!r}. Set match to one of: {choices}.")
        matched = peers[matched_label]
        # The control's records depend on the matched method's options and code, so its series includes both.
        matched_options = replace(matched, evidence_only=False).series[0].options
        options = {**matched_options, **self.series[0].options, "match": matched.label}
        series = replace(self.series[0], options=options, code=matched.series[0].code)
        return replace(arm, recipe=matched.build_full_recipe(), matched=matched.label, declared=series)


@dataclass(frozen=True, kw_only=True)
class Gold(Control):
    """Replays the gold sentences. With `match`, random sentences pad them to the matched method's token count."""

    name: str = "gold"
    control = "gold"
    recipe_options = ("pool_tokens", "replay", "replay_labels")

    @property
    def options(self) -> dict[str, Any]:
        """Return the options, without `recipe_options` if the matched method sets them."""
        options = super().options
        if self.match:
            del options["pool_tokens"], options["replay"], options["replay_labels"]
        return options

    def build_full_recipe(self) -> Recipe:
        """Return the recipe with one round."""
        return replace(self.recipe, rounds=1)

    def get_matched_label(self, peers: Mapping[str, ReplayMethod]) -> str | None:
        """Return `match`, since gold is unmatched by default."""
        return self.match or None


@dataclass(frozen=True, kw_only=True)
class Random(Control):
    """Replays seeded random sentences."""

    name: str = "random"
    control = "random"


@dataclass(frozen=True, kw_only=True)
class BM25(Control):
    """Replays the sentences that BM25 ranks highest."""

    name: str = "bm25"
    control = "bm25"
