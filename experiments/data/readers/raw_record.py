"""One record of a data file, with typed field accessors whose errors give the file, line and field."""

import contextlib
import math
import re
import reprlib
from collections.abc import Mapping
from typing import Any, NoReturn

from experiments.data.field_paths import MAPPED_FIELDS, normalise_field_name
from experiments.data.readers.literal_parser import parse_literal
from recontext.errors import InputError

# The accepted names of each field, in order of precedence.
CONTEXT_FIELDS = ("context", "document", "passage", "contexts", "passages", "text")
QUESTION_FIELDS = ("question", "input", "query")
ANSWER_FIELDS = ("answers", "answer", "ground_truth", "answerkey")
OPTION_FIELDS = ("options", "choices", "answer_choices", "answer_options")

BOOLEAN_ANSWERS = {"true": ("true", "yes"), "false": ("false", "no")}
MAX_RECORD_CHARACTERS = 2**27

_BOOLEAN_VALUES = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_AMBIGUOUS_LIST = re.compile(r"\||^\[(?:[^\[\],]*,[^\[\]]*|[\d.-]+(?: +[\d.-]+)+)\]$")  # a|b, [a, b] or [1 2]


def make_record_too_large_error(location: str) -> InputError:
    """Return the error for a record at `location` that exceeds `MAX_RECORD_CHARACTERS`."""
    return InputError(
        f"{location}: one record is over the limit of {MAX_RECORD_CHARACTERS:,} characters. "
        "Save the data as JSON lines with one question per line. The number of lines is unlimited."
    )


class RawRecord:
    """An object with normalised field names. A field that is null or blank counts as missing.

    An accessor raises `InputError` if its field has the wrong type, or is missing and has no default.

    Args:
        value: The decoded object.
        location: The file and line of the top-level record.
        path: The path of a nested object within that record, such as `ctxs[0]`.
    """

    def __init__(self, value: object, location: str, path: str = "") -> None:
        self.location = location
        self._path = path
        if not isinstance(value, Mapping):
            self.reject_record(f"must be an object with named fields, got {_abbreviate_value(value)}")
        self.fields: dict[str, Any] = {normalise_field_name(name): content for name, content in value.items()}
        if len(self.fields) < len(value):
            field_names = ", ".join(map(str, value))
            self.reject_record(f"has two fields with the same name except for case or spacing: {field_names}")

    def reject_field(self, name: str, problem: str) -> NoReturn:
        """Raise `InputError` for the field `name`. `problem` completes a sentence whose subject is that field."""
        path = self._get_field_path(name)
        subject = f"field {path!r}" if path else "the record"
        raise InputError(f"{self.location}: {subject} {problem}.")

    def reject_record(self, problem: str) -> NoReturn:
        """Raise `InputError` for this object. `problem` completes a sentence whose subject is the object."""
        self.reject_field("", problem)

    def __contains__(self, name: str) -> bool:
        value = self.fields.get(name)
        if isinstance(value, str):
            return bool(value) and not value.isspace()
        return value is not None

    def resolve_name(self, names: tuple[str, ...]) -> str:
        """Return the first of the synonyms `names` that has a value, else the first that is present, else the first."""
        non_blank_names = [name for name in names if name in self]
        present_names = [name for name in names if name in self.fields]
        return (non_blank_names or present_names or names)[0]

    def get_value(self, name: str) -> Any:
        """Return the field `name` as it was decoded."""
        if name not in self:
            problem = "is empty" if name in self.fields else f"is missing (found: {', '.join(self.fields)})"
            if name in MAPPED_FIELDS and name not in self.fields and not self._path:
                problem += f". If it has another name or is nested, give its path: --fields {name}=outer.inner"
            self.reject_field(name, problem)
        return self.fields[name]

    def get_parsed_value(self, name: str) -> Any:
        """Return the field `name`. A string that represents a list or an object is parsed."""
        value = self.get_value(name)
        try:
            return parse_literal(value.strip()) if isinstance(value, str) else value
        except ValueError:
            self.reject_field(name, f'is {_abbreviate_value(value)}, which is not a valid list. Write ["one", "two"]')

    def convert_to_text(self, name: str, value: object, context: str = "") -> str:
        """Convert `value`, a string or a number from the field `name`, to text.

        A number keeps its source text. Tables export 1901 as 1901.0, so ".0" is removed unless `context` contains it.
        """
        is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
        if isinstance(value, bool) or not (is_number or isinstance(value, str)):
            self.reject_field(name, f"must be text, got {_abbreviate_value(value)}")
        text = str(value)
        if is_number and text not in context:
            return text.removesuffix(".0")
        try:
            text.encode()
        except UnicodeEncodeError:
            self.reject_field(name, "contains half of a surrogate pair, which is not valid Unicode")
        return text

    def get_raw_text(self, name: str) -> str:
        """Return the field `name` as text, with its surrounding whitespace, which character offsets include."""
        return self.convert_to_text(name, self.get_value(name))

    def get_text(self, name: str, default: str | None = None) -> str:
        """Return the field `name` as stripped text, or `default` if it is missing."""
        if default is not None and name not in self:
            return default
        return self.get_raw_text(name).strip()

    def get_passage_text(self, name: str) -> str:
        """Return the field `name` as text. It is required, but may be blank, as some retrieved passages are."""
        is_string = isinstance(self.fields.get(name), str)
        return self.get_text(name, default="" if is_string else None)

    def get_texts(self, name: str, context: str = "") -> tuple[str, ...]:
        """Return the non-blank texts of the optional field `name`, which is a list or a single value.

        `context` is passed to `convert_to_text`.
        """
        parsed_value = self.get_parsed_value(name) if name in self else []
        values = parsed_value if isinstance(parsed_value, list) else [parsed_value]
        texts = [self.convert_to_text(name, value, context).strip() for value in values]
        return tuple(filter(None, texts))

    def is_boolean(self, name: str) -> bool:
        """Return whether the field `name` is a JSON boolean, or a list of exactly one."""
        value = self.fields.get(name)
        return isinstance(value[0] if isinstance(value, list) and len(value) == 1 else value, bool)

    def get_answers(self, name: str, context: str = "") -> tuple[str, ...]:
        """Return the accepted answers in the field `name`, at least one. `context` is passed to `convert_to_text`."""
        value = self.get_value(name)
        if self.is_boolean(name):
            return BOOLEAN_ANSWERS["true" if value in (True, [True]) else "false"]
        answers = self.get_texts(name, context)
        if not answers:
            self.reject_field(name, "contains no answer")
        is_unparsed_string = isinstance(value, str) and answers == (value.strip(),)
        if is_unparsed_string and _AMBIGUOUS_LIST.search(answers[0]):
            self.reject_field(
                name,
                f'is {_abbreviate_value(value)}, which may be one answer or several. Write ["one", "two"], or ["a|b"]',
            )
        return answers

    def get_number(self, name: str) -> float:
        """Return the field `name` as a finite float."""
        text = self.get_text(name)
        with contextlib.suppress(ValueError):
            if math.isfinite(float(text)):
                return float(text)
        self.reject_field(name, f"must be a number, got {_abbreviate_value(self.get_value(name))}")

    def get_index(self, name: str) -> int:
        """Return the field `name` as a non-negative integer."""
        number = self.get_number(name)
        if number < 0 or not number.is_integer():
            self.reject_field(name, f"must be a non-negative integer, got {number:g}")
        return int(number)

    def get_boolean(self, name: str, default: bool | None = None) -> bool:
        """Return the field `name` as a bool, or `default` if it is missing."""
        if default is not None and name not in self:
            return default
        value = self.get_value(name)
        text = str(value).strip().lower()
        if text not in _BOOLEAN_VALUES:
            self.reject_field(name, f"must be true or false, got {_abbreviate_value(value)}")
        return _BOOLEAN_VALUES[text]

    def get_child(self, name: str) -> "RawRecord":
        """Return the object in the field `name`."""
        return RawRecord(self.get_parsed_value(name), self.location, self._get_field_path(name))

    def get_children(self, name: str, columns: tuple[str, ...] = (), string_field: str = "") -> list["RawRecord"]:
        """Return the objects in the field `name`: a list of objects, or an object of equally long lists, as on the hub.

        An element may also be a list of the values of `columns`, or a string that is the value of `string_field`.
        """
        value = self.get_parsed_value(name)
        rows = convert_columns_to_rows(value) if isinstance(value, dict) else value
        if not isinstance(rows, list):
            self.reject_field(name, f"must be a list, got {_abbreviate_value(rows)}")
        children = []
        for index, row in enumerate(rows):
            if columns and isinstance(row, list):
                row = dict(zip(columns, row, strict=False))
            elif string_field and isinstance(row, str):
                row = {string_field: row}
            children.append(RawRecord(row, self.location, f"{self._get_field_path(name)}[{index}]"))
        return children

    def _get_field_path(self, name: str) -> str:
        return ".".join(filter(None, (self._path, name)))


def convert_columns_to_rows(columns: dict[str, Any]) -> list[dict[str, Any]]:
    """Transpose `columns` if its values are equally long lists. Any other object is a single row."""
    lengths = {len(column) if isinstance(column, list) else None for column in columns.values()}
    if len(lengths) != 1 or None in lengths:
        return [columns]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _abbreviate_value(value: object) -> str:
    """Return the `repr` of `value`, in at most 40 characters."""
    text = repr(value[:40]) if isinstance(value, str) else reprlib.repr(value)
    return text if len(text) <= 40 else text[:37] + "..."
