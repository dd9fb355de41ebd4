"""The record: the result of one method or probe on one item. docs/runs.md describes its stored form."""

import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import field, fields
from typing import Any, Literal

from pydantic import SkipValidation, TypeAdapter, ValidationError, ValidationInfo, field_validator
from pydantic.dataclasses import dataclass

Role = Literal["method", "probe"]
RecordKey = tuple[str, str, str, str]
"""The values of `KEY_FIELDS`."""
JsonObject = dict[SkipValidation[str], Any]

KEY_FIELDS = ("model", "task", "item", "method")
REVISION = 1
"""The revision of the measuring code. It increases when a fix changes records, so that resuming replaces them."""

_STORED_CONTEXT = "stored"
_NUMBER_TYPES = (float, int)
_MAX_FLOAT = sys.float_info.max


@dataclass(eq=False)
class Record(Mapping[str, Any]):
    """The result of one method or probe on one item, validated by pydantic.

    A field can be read as an attribute or by key: `record.metrics` is `record["metrics"]`. The mapping omits optional
    fields that are empty, so `"error" in record` tests for a failure.

    This is a pydantic dataclass and not a `BaseModel`, to keep the positional constructor and `dataclasses.replace`.
    Fields with `SkipValidation` were never validated, so a stored run may hold any JSON value in them.
    """

    model: str
    task: str
    item: str
    method: str
    """The label. It is part of the key and is displayed, but is never parsed."""
    role: Role = "method"
    name: str = ""
    """The name of the method or probe, such as `recontext`, `alignment` or `mine:norms`. Default: the label."""
    options: JsonObject = field(default_factory=dict)
    """The options of the method or probe, such as `{"rounds": 3, "top_k": 8}`."""
    arm: str | None = None
    """The experimental condition, for a probe that has several."""
    document: str | None = None
    """The id of the context, which is shared by the items that have the same context."""
    cluster: str = ""
    """The id of a group of dependent items, which an interval treats as one unit. Default: the item's id."""
    kind: str = "qa"
    tags: JsonObject = field(default_factory=dict)
    metrics: dict[SkipValidation[str], SkipValidation[float | None]] = field(default_factory=dict)
    arrays: MutableMapping[SkipValidation[str], Any] = field(default_factory=dict)
    """Arrays by name. A stored record gives a small one as nested lists, and reads a large one as a NumPy array."""
    axes: dict[str, list[str]] = field(default_factory=dict)
    """The axis names of each array."""
    output: SkipValidation[str | None] = None
    evidence: SkipValidation[list[Any] | None] = None
    """`[start, end]` character offsets, by round."""
    texts: JsonObject = field(default_factory=dict)
    """A method's `question`, `answers`, `gold` sentences, and `replayed`: `[text, is gold]` pairs by round."""
    error: SkipValidation[str | None] = None
    revision: SkipValidation[int | None] = None
    """The `REVISION` that measured it. None for a record of an earlier release, or of a user's writer."""
    extra: JsonObject = field(default_factory=dict, repr=False)
    """User-defined fields, which are stored at the top level of the JSON object."""

    def __post_init__(self) -> None:
        self.name = self.name or self.method
        self.cluster = self.cluster or self.item
        self.kind = self.kind or "qa"

    @field_validator("arrays", mode="wrap")
    @classmethod
    def _keep_lazy_arrays(cls, arrays: Any, validate: Callable[[Any], Any]) -> Any:
        """Keep a custom mapping as it is, since validation would read every array of a stored record."""
        is_custom_mapping = not isinstance(arrays, dict) and isinstance(arrays, MutableMapping)
        return arrays if is_custom_mapping else validate(arrays)

    @field_validator("metrics")
    @classmethod
    def _validate_stored_metrics(cls, metrics: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        """Require finite numbers in a stored record. A new record may hold NaN or a tensor, which `write` converts."""
        if info.context == _STORED_CONTEXT:
            for name, value in metrics.items():
                if value is not None and not (isinstance(value, _NUMBER_TYPES) and abs(value) <= _MAX_FLOAT):
                    raise ValueError(f"metric {name} is not a number, got {value!r:.40}")
        return metrics

    @property
    def key(self) -> RecordKey:
        """The model, task, item and label, which identify the record in a run."""
        return self.model, self.task, self.item, self.method

    @property
    def failed(self) -> bool:
        """Whether the record has an error instead of a result."""
        return self.error is not None

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name) if name in _FIELDS else self.extra[name]

    def __contains__(self, name: object) -> bool:
        if name in _OPTIONAL_FIELDS:
            value = getattr(self, str(name))
            return value is not None and value != {}
        return name in _FIELDS or name in self.extra

    def __iter__(self) -> Iterator[str]:
        return (name for name in (*_FIELDS, *self.extra) if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def get(self, name: str, default: Any = None) -> Any:
        """Return the field `name`, or `default` if it is unknown, or optional and empty."""
        return self[name] if name in self else default  # noqa: SIM401


_FIELDS = dict.fromkeys(record_field.name for record_field in fields(Record) if record_field.name != "extra")
_OPTIONAL_FIELDS = {"options", "arm", "document", "arrays", "axes", "output", "evidence", "texts", "error", "revision"}
_RECORD_ADAPTER = TypeAdapter(Record)


def parse_record(stored: Any) -> Record:
    """Return the record in the JSON value `stored`, or raise a ValueError that names the invalid field."""
    if not isinstance(stored, dict):
        raise ValueError(f"a record must be a JSON object, got {stored!r:.40}")
    values = {name: value for name, value in stored.items() if value is not None and name in _FIELDS}
    if len(values) < len(stored):
        values["extra"] = {name: value for name, value in stored.items() if name not in _FIELDS}
    try:
        return _RECORD_ADAPTER.validate_python(values, context=_STORED_CONTEXT)
    except ValidationError as error:
        raise ValueError(describe_validation_error(error)) from error


def describe_validation_error(error: ValidationError) -> str:
    """Return one line with the first invalid field of `error` and its value."""
    details = error.errors()[0]
    location = ".".join(map(str, details["loc"]))
    if details["type"] == "missing":
        return f"{location} is missing"
    if details["type"] == "value_error":
        return str(details["ctx"]["error"])
    return f"{location} is invalid ({details['msg']}), got {details['input']!r:.40}"


def drop_arrays(record: Record) -> Record:
    """Clear the arrays, texts and evidence of `record` in place, and return it. They are most of a run's size."""
    record.arrays = {}
    record.axes = {}
    record.texts = {}
    record.evidence = None
    return record


def to_json_value(value: Any) -> Any:
    """Convert `value` to strict JSON data: arrays and tuples to lists, paths to strings, and NaN to None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, list | tuple):
        return [to_json_value(element) for element in value]
    if isinstance(value, Mapping):
        return {str(key): to_json_value(member) for key, member in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value
