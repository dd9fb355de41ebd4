"""Pins: the values in run.json that a run's records depend on, such as a data digest or a model's identity.

On disk they are one JSON object with keys such as `options nq / recontext`. Only this module builds or parses a key.
"""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple, Self

from pydantic import Field, InstanceOf, RootModel, model_serializer, model_validator

from experiments.storage.settings_diff import NOT_SET, diff_settings

LEGACY_CONFIG = "config_digest"
"""The field of a model's pin that holds the digest which earlier releases stored under `config`."""

Scope = tuple[str | None, str | None, str | None]
"""The model, task and label of a set of records. None matches any value."""

_SEPARATOR = " / "


class PinKind(StrEnum):
    """The subject of a pin, and the first word of its key."""

    DATA = "data"
    TASK = "task"
    MODEL = "model"
    REVISION = "revision"
    OPTIONS = "options"
    HEADS = "heads"
    DEFAULTS = "defaults"


_KEY_FIELDS = {
    PinKind.DATA: ("task",),
    PinKind.TASK: ("task",),
    PinKind.MODEL: ("model",),
    PinKind.REVISION: ("model",),
    PinKind.OPTIONS: ("task", "label"),
    PinKind.HEADS: ("model", "task", "label"),
    PinKind.DEFAULTS: (),
}


@dataclass(frozen=True)
class PinKey:
    """The key of a pin. Keys are equal if their `text` is."""

    text: str
    """The key in run.json."""
    kind: PinKind | None = field(default=None, compare=False)
    """None for a user-defined key."""
    model: str | None = field(default=None, compare=False)
    task: str | None = field(default=None, compare=False)
    label: str | None = field(default=None, compare=False)

    @classmethod
    def build(cls, kind: PinKind, **names: str) -> Self:
        """Return the key of `kind` for the `model`, `task` and `label` in `names` that this kind requires."""
        subject = _SEPARATOR.join(names[name] for name in _KEY_FIELDS[kind])
        return cls(f"{kind} {subject}" if names else str(kind), kind, **names)

    @classmethod
    def parse(cls, text: str, tasks: Collection[str] = ()) -> Self:
        """Return the key stored as `text`. If a name contains the separator, `tasks` resolves the ambiguity."""
        if text == PinKind.DEFAULTS:
            return cls.build(PinKind.DEFAULTS)
        first_word, _, subject = text.partition(" ")
        if first_word not in PinKind or not subject:
            return cls(text)
        kind = PinKind(first_word)
        splits = list(_split_subject(subject, _KEY_FIELDS[kind]))
        if not splits:
            return cls(text)
        return cls(text, kind, **next((names for names in splits if names.get("task") in tasks), splits[0]))

    @property
    def scope(self) -> Scope:
        """The records that depend on this pin."""
        return self.model, self.task, self.label

    @property
    def identifies_items(self) -> bool:
        """Whether runs that differ in this pin have different items. So do user-defined keys such as `data_hash`."""
        return self.kind is PinKind.TASK or self.text.startswith(PinKind.DATA)


def _split_subject(subject: str, field_names: tuple[str, ...]) -> Iterator[dict[str, str]]:
    """Yield each way to split `subject` at separators into one value for each of `field_names`."""
    if len(field_names) == 1:
        yield {field_names[0]: subject}
    elif field_names:
        parts = subject.split(_SEPARATOR)
        for index in range(1, len(parts)):
            for names in _split_subject(_SEPARATOR.join(parts[index:]), field_names[1:]):
                yield {field_names[0]: _SEPARATOR.join(parts[:index]), **names}


class PinConflict(NamedTuple):
    """A value that two runs pin differently."""

    key: str
    """The pin's key, followed by the dotted path of the value in it."""
    first: str
    second: str
    is_incompatible: bool
    """Whether the runs have different items or a different model, so that their records cannot be paired."""


class Pins(RootModel[dict[InstanceOf[PinKey], Any]]):
    """The JSON value of each `PinKey`, in the order of run.json."""

    root: dict[InstanceOf[PinKey], Any] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _parse_keys(cls, stored: Any) -> Any:
        if not isinstance(stored, dict):
            return stored
        tasks = {key.task for key in map(PinKey.parse, stored) if key.kind is PinKind.DATA and key.task}
        return {PinKey.parse(text, tasks): value for text, value in stored.items()}

    @model_serializer
    def to_json(self) -> dict[str, Any]:
        """Return the pins as run.json stores them."""
        return {key.text: value for key, value in self.root.items()}

    def __contains__(self, key: PinKey) -> bool:
        return key in self.root

    def __getitem__(self, key: PinKey) -> Any:
        return self.root[key]

    def __setitem__(self, key: PinKey, value: Any) -> None:
        self.root[key] = value

    def get_data_digest(self, task: str) -> str | None:
        """Return the digest of the data of `task`, if it is pinned."""
        return self.root.get(PinKey.build(PinKind.DATA, task=task))

    def get_model(self, model: str) -> dict[str, Any] | None:
        """Return the identity of the model with the label `model`, if it is pinned."""
        return self.root.get(PinKey.build(PinKind.MODEL, model=model))

    def get_revision(self, model: str) -> str | None:
        """Return the commit hash of `model` on the Hugging Face Hub, if it is pinned."""
        return self.root.get(PinKey.build(PinKind.REVISION, model=model))

    def get_options(self, task: str) -> dict[str, dict[str, Any]]:
        """Return the options of each label on `task`, including its `name`, `seed` and `code`."""
        return {label: options for key_task, label, options in self._iter_options() if key_task == task}

    def get_matched_labels(self) -> dict[str, str]:
        """Return, by the label of each control, the label of the method that it matches."""
        return {label: options["match"] for _, label, options in self._iter_options() if "match" in options}

    def _iter_options(self) -> Iterator[tuple[str, str, dict[str, Any]]]:
        for key, options in self.root.items():
            if key.kind is PinKind.OPTIONS:
                yield str(key.task), str(key.label), options

    def contradicts(self, other: "Pins") -> bool:
        """Return whether both sides pin some value, and pin it differently."""
        return any(NOT_SET not in values for values in diff_settings(self.to_json(), other.to_json()).values())

    def find_conflicts(self, other: "Pins") -> list[PinConflict]:
        """Return the values that both sides pin differently, in key order. Model pins may be of different releases."""
        conflicts = []
        for key in sorted((key for key in self.root if key in other), key=lambda key: key.text):
            first, second = self[key], other[key]
            if key.kind is PinKind.MODEL:
                first, second = _align_model_pin(first, second), _align_model_pin(second, first)
            for path, values in diff_settings({key.text: first}, {key.text: second}).items():
                is_other_model = key.kind is PinKind.MODEL and not path.endswith(".dtype")
                if NOT_SET not in values:
                    conflicts.append(PinConflict(path, *values, key.identifies_items or is_other_model))
        return conflicts

    def export_provenance(self) -> dict[str, Any]:
        """Return the data and model pins as JSON data, for a file that is derived from the run."""
        return {key.text: value for key, value in self.root.items() if key.kind in (PinKind.DATA, PinKind.MODEL)}

    def matches_provenance(self, stored: object) -> bool:
        """Return whether `stored` is a result of `export_provenance` for this run.

        Models are compared by label only: a model's pin changes its layout when a run of an earlier release resumes,
        and resuming has verified the model.
        """
        if not stored or not isinstance(stored, dict):
            return False
        return all(
            key in self and (key.kind is PinKind.MODEL or self[key] == value)
            for key, value in Pins.model_validate(stored).root.items()
        )


def _align_model_pin(pin: Any, other: Any) -> Any:
    """Return `pin` in a layout that can be compared, field by field, with the model pin `other`."""
    if not isinstance(pin, dict) or LEGACY_CONFIG not in pin:
        return pin
    aligned = dict(pin)
    legacy_config = aligned.pop(LEGACY_CONFIG)
    config_defaults = aligned.pop("config_defaults")
    aligned["config"] = config_defaults | pin["config"] if LEGACY_CONFIG in other else legacy_config
    for name in ("attributes", "hooks", "torch_hooks"):  # As text, so that an entry in only one run is a difference.
        aligned[name] = json.dumps(pin[name], sort_keys=True)
    return aligned
