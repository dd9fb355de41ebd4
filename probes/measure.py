"""`Measure`: the one interface through which the runner uses every method and probe. See docs/extending.md."""

import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal, Self

from probes.measurement import Measurement, format_error, reraise_termination
from recontext.backbone import Backbone
from recontext.document import Document
from recontext.method.recipe import Recipe
from recontext.text.item import Item

RECIPE_OPTIONS = tuple(recipe_field.name for recipe_field in fields(Recipe) if recipe_field.name != "selector")
"""The fields of `Recipe` that flags and TOML files can set."""
IMPLICIT_OPTIONS = {
    "replay": "text",
    "readout_compression": 1,
    "both_cues": False,
    "bridge": False,
    "replay_labels": True,
}
"""Recipe options that a series omits at these values, since stored runs that predate the option have these values."""

EvidenceOffsets = Sequence[Sequence[Sequence[int]]]
"""One record's evidence, [round, span, (start, end)], as character offsets."""
StoredEvidence = Mapping[str, Mapping[str, EvidenceOffsets]]
"""The evidence of stored records, by label and then by item id."""
OptionsByLabel = Mapping[str, Mapping[str, Any]]
"""The options that a run has stored for each label, including the measure's `name`."""


@dataclass(frozen=True)
class Series:
    """Describes the records that share one label."""

    label: str
    role: Literal["method", "probe"]
    name: str
    options: Mapping[str, Any]
    arm: str | None = None
    code: object = None
    """The function or class that computes the records. User code is pinned, and checked when a run resumes."""


@dataclass(frozen=True, kw_only=True)
class Measure:
    """Base class of methods and probes.

    Subclass `Probe` or `Method` as a frozen dataclass; the fields that the subclass adds are its options. A subclass
    needs only `__call__` (or `Method.answer`), since every other hook has a default.
    """

    role: ClassVar[Literal["method", "probe"]]
    metrics: ClassVar[Sequence[str]] = ()
    """The names of its metrics. If any are declared, an undeclared metric fails the item."""
    axes: ClassVar[Mapping[str, Sequence[str]]] = {}
    """The axis names of each array."""
    recipe_options: ClassVar[Sequence[str]] = ()
    """The fields of `recipe` that it reads. They are options too, and inherit the values of the run's recipe."""
    default_recipe: ClassVar[Recipe] = Recipe()
    """The recipe to which `recipe_options` are applied."""
    shares_prefill: ClassVar[bool] = True
    """False if it prefills a modified document instead of using the shared cache."""
    batched: ClassVar[bool] = False
    """Whether `measure_all` receives a batch of a document's items, instead of one item per call."""
    scores_output: ClassVar[bool] = False
    """Whether the runner scores each measurement's `output` against the item's answers, and adds those metrics."""

    name: str = ""
    """Defaults to the class name. A class in `probes` or `experiments.methods` that sets it is built in."""
    label: str = ""
    """The key of its records. Defaults to `name`."""
    recipe: Recipe = field(default_factory=Recipe)
    seed: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.name or type(self).__name__)
        object.__setattr__(self, "label", self.label or self.name)
        self.check_options()

    # Options and labels

    def check_options(self) -> None:
        """Raise InputError if an option has an invalid value."""

    @classmethod
    def list_option_fields(cls) -> list[str]:
        """List the names of the dataclass fields that the subclass adds to `Measure`."""
        base_names = {base_field.name for base_field in fields(Measure)}
        return [class_field.name for class_field in fields(cls) if class_field.name not in base_names]

    @property
    def options(self) -> dict[str, Any]:
        """Return the value of each option that has an effect. Setting any other option is an error."""
        field_values = {name: getattr(self, name) for name in self.list_option_fields()}
        recipe_names = [name for name in self.recipe_options if name not in field_values]
        return get_recipe_values(self.recipe, recipe_names) | field_values

    @property
    def series(self) -> Sequence[Series]:
        """Return one `Series` for each record that the measure produces per item."""
        options = omit_implicit_options(self.options, keep=self.list_option_fields())
        return [Series(self.label, self.role, self.name, options, code=type(self))]

    @property
    def labels(self) -> list[str]:
        """Return the label of each series."""
        return [series.label for series in self.series]

    def list_recipes(self) -> list[Recipe]:
        """List the recipes that the measure uses, so that a dry run can validate their heads."""
        return [self.recipe]

    # Checks before the prefill

    def prepare(self, backbone: Backbone) -> Mapping[str, Any]:
        """Validate the options against `backbone`, and return by label the heads that a resumed run must match."""
        if "heads" not in self.recipe_options:
            return {}
        return dict.fromkeys(self.labels, backbone.heads_for(self.recipe))

    def check_item(self, document: Document, item: Item) -> None:
        """Raise InputError if `item` is known to fail. Called before the prefill, so it must not run the model."""

    def find_refusals(self, document: Document, item: Item) -> dict[str, str]:
        """Return the error message of each label that is known to fail on `item`. Runs no model."""
        try:
            if self.shares_prefill:
                document.validate_request(item.question, Recipe(rounds=0), 0)
            self.check_item(document, item)
        except Exception as error:  # an exception in a user's `check_item` fails the item, not the run
            reraise_termination(error)
            return dict.fromkeys(self.labels, format_error(error))
        return {}

    def list_prefill_labels(self, item: Item) -> list[str]:
        """List the labels that read the document's shared prefill when measured on `item`."""
        return self.labels if self.shares_prefill else []

    # Resuming a run. The defaults suit a measure that computes its labels together and reads no stored records.

    def exclude_labels(self, labels: Collection[str]) -> Self:
        """Return a measure that may omit `labels`. The runner discards any of their records that it still gets."""
        return self

    def adopt_stored_options(self, stored: OptionsByLabel) -> Self:
        """Return a measure whose controls use the options of the `stored` methods, which the job does not list."""
        return self

    def get_matched_labels(self) -> dict[str, str]:
        """Map each control's label to the label of the method whose stored evidence it can reuse."""
        return {}

    def attach_stored_evidence(self, evidence: StoredEvidence) -> Self:
        """Return a measure that reuses `evidence`, the stored evidence of the methods in `get_matched_labels`."""
        return self

    # Measuring

    def __call__(self, document: Document, item: Item) -> Iterable[Measurement]:
        """Measure one item.

        Args:
            document: The item's context.
            item: The question, its answers and its gold evidence.

        Returns:
            One measurement for each label.
        """
        raise NotImplementedError(f"{self.name} does not implement __call__(document, item). Define it in the class.")

    def measure_all(self, document: Document, items: Sequence[Item]) -> list[list[Measurement]]:
        """Measure a batch of items. Override it together with `batched = True`.

        Args:
            document: The context that all the items share.
            items: The items to measure.

        Returns:
            Measurements, [item, label].

        Raises:
            InputError: If `check_item` rejects an item.
        """
        for item in items:
            self.check_item(document, item)
        return [list(self(document, item)) for item in items]


@dataclass(frozen=True, kw_only=True)
class Probe(Measure):
    """A measure of the model's internals. Reports show its means, and do not compare it with the baseline."""

    role = "probe"


def derive_item_seed(item: Item, seed: int) -> int:
    """Derive a seed from the run's `seed` and the item's id, so that it does not depend on the order of items."""
    return zlib.crc32(f"{seed}/{item.id}".encode())


def omit_implicit_options(options: Mapping[str, Any], keep: Collection[str] = ()) -> dict[str, Any]:
    """Return `options` without those that have their value in `IMPLICIT_OPTIONS`, except for the names in `keep`."""
    return {
        name: value
        for name, value in options.items()
        if name in keep or name not in IMPLICIT_OPTIONS or value != IMPLICIT_OPTIONS[name]
    }


def get_recipe_values(recipe: Recipe, names: Iterable[str]) -> dict[str, Any]:
    """Return the fields `names` of `recipe` as plain data, omitting those that its cue does not use.

    A head file is represented by its heads, so the result does not depend on the file's path.
    """
    unused_names = ("cue_window", "decay") if recipe.cue == "question" else ()
    values = {name: getattr(recipe, name) for name in names if name not in unused_names}
    if values.get("heads") is not None:
        heads = getattr(recipe.heads, "heads", values["heads"])
        values["heads"] = [list(head) for head in heads]
    return values
