"""Normalises field names, and parses the task option `fields`, which gives a path to each field of another layout."""

import functools
import re
from collections.abc import Mapping

from recontext.errors import InputError

MAPPED_FIELDS = (
    *("context", "question", "answers", "evidence", "title", "options", "cluster", "demo"),
    *("require_all_answers", "messages", "question_date"),
)
"""The fields of a record to which the task option `fields` can give a path."""
MESSAGE_FIELDS = ("content", "role", "name", "date", "has_answer")

FieldPath = tuple[str, ...]
"""Normalised field names and list indices, from the record inwards."""

LIST_INDEX = re.compile(r"-?\d+")
_ENTRY_SEPARATOR = re.compile(r",(?=[^,=]*=)")  # A column's name may contain a comma.
_SUBSCRIPT = re.compile(r"\[(-?\d+)\]")
_WILDCARD = re.compile(r"\[\*?\]")


@functools.lru_cache(maxsize=1024)
def normalise_field_name(name: object) -> str:
    """Convert `name` to lower case, with underscores for spaces and hyphens."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def format_field_paths(paths: Mapping[str, str]) -> str:
    """Convert a TOML table or a dict of `paths` to the text of the flag."""
    return ",".join(f"{field}={path}" for field, path in paths.items())


def parse_field_paths(text: str | None) -> dict[str, FieldPath]:
    """Parse `text`, such as `question=qa.q,answers=qa.gold[0]`. Raise `InputError` if it is invalid."""
    paths: dict[str, FieldPath] = {}
    for entry in [] if text is None else _ENTRY_SEPARATOR.split(text):
        name, _, path = entry.partition("=")
        field = normalise_field_name(name)
        field = "answers" if field == "answer" else field
        if not path.strip():
            raise InputError(f"fields has {entry!r}, which is not FIELD=PATH. Write it as question=qa.text.")
        if field not in (*MAPPED_FIELDS, *MESSAGE_FIELDS):
            raise InputError(
                f"fields has {entry!r}, but {field!r} is not a field. Write FIELD=PATH, with one of these on the left: "
                f"{', '.join((*MAPPED_FIELDS, *MESSAGE_FIELDS))}."
            )
        if field in paths:
            raise InputError(f"fields gives {field} twice, in {text!r}. Remove one.")
        keys = _SUBSCRIPT.sub(r".\1", _WILDCARD.sub("", path.strip())).split(".")
        paths[field] = tuple(key if LIST_INDEX.fullmatch(key) else normalise_field_name(key) for key in keys)
    if "content" not in paths and (message_fields := [field for field in MESSAGE_FIELDS if field in paths]):
        raise InputError(f"fields gives {message_fields[0]}, which belongs to a message. Add content=PATH, its text.")
    if len(context_fields := [field for field in ("context", "messages", "content") if field in paths]) > 1:
        raise InputError(f"fields gives both {' and '.join(context_fields[:2])} as the context. Remove one.")
    return paths
