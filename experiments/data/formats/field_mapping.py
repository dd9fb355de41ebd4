"""Converts a record of any layout to records with the standard field names, by the task option `fields`."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from experiments.data.field_paths import LIST_INDEX, MESSAGE_FIELDS, FieldPath, normalise_field_name
from experiments.data.formats.field_names import list_candidate_names
from experiments.data.readers.literal_parser import parse_literal
from experiments.data.readers.raw_record import RawRecord, convert_columns_to_rows

_Scope = dict[FieldPath, Any]
"""The value at each visited path. For a list that a longer path passes through, it is one element."""

_REQUIRED_FIELDS = ("context", "question", "answers", "messages", "content")


class FieldMapper:
    """Maps the records of one file.

    A path that passes through a list has a value for each element. For `question` each gives a record, for `context`
    a passage, and for `content` a message. Other paths through the same list read the same element.
    """

    def __init__(self, paths: Mapping[str, FieldPath]) -> None:
        self._paths = paths
        self._found_fields: set[str] = set()

    def map_record(self, record: RawRecord) -> Iterator[RawRecord]:
        """Yield a record for each question in `record`. Raise `InputError` if a required path has no value."""
        retained_fields = self._drop_replaced_fields(record)
        root: _Scope = {(): record.fields}
        for scope in self._find_elements(record, root, "question") if "question" in self._paths else [root]:
            yield RawRecord(retained_fields | self._read_fields(record, scope), record.location)

    def list_unmatched_fields(self) -> list[str]:
        """List the optional fields whose path has had a value in no record."""
        return [field for field in self._paths if field not in (*self._found_fields, *_REQUIRED_FIELDS)]

    def _drop_replaced_fields(self, record: RawRecord) -> dict[str, Any]:
        """Return the fields of `record` without those that would conflict with a mapped one."""
        replaced_names: set[str] = set()
        for field, path in self._paths.items():
            if field in (*_REQUIRED_FIELDS, "options"):
                replaced_names |= {path[0], *list_candidate_names(record, field)}
        return {name: value for name, value in record.fields.items() if name not in replaced_names}

    def _read_fields(self, record: RawRecord, scope: _Scope) -> dict[str, Any]:
        fields = {field: self._read_value(record, scope, field) for field in self._paths if field not in MESSAGE_FIELDS}
        if "content" in self._paths:
            fields["messages"] = self._read_objects(record, scope, "content", MESSAGE_FIELDS)
        elif isinstance(fields.get("title"), list) and "context" in self._paths:
            passages = self._read_objects(record, scope, "context", ("context", "title"))
            fields["context"] = [{"text": passage["context"], "title": passage["title"]} for passage in passages]
            del fields["title"]
        return fields

    def _read_objects(
        self, record: RawRecord, scope: _Scope, main_field: str, fields: tuple[str, ...]
    ) -> list[dict[str, Any]]:
        """Return an object for each value of `main_field`, with the mapped `fields` that belong to that value."""
        objects = []
        for element_scope in self._find_elements(record, scope, main_field):
            parent = element_scope.get(self._paths[main_field][:-1])
            values = {field: self._read_value(record, element_scope, field) for field in fields if field in self._paths}
            objects.append(_select_scalar_fields(parent) | values)
        return objects

    def _find_elements(self, record: RawRecord, scope: _Scope, field: str) -> Iterator[_Scope]:
        """Yield the scopes of `_find_scopes`. An object of equally long lists, as on the hub, has one for each row."""
        path = self._paths[field]
        for found_scope in self._find_scopes(record, scope, field):
            parent = found_scope.get(path[:-1])
            if isinstance(parent, dict) and isinstance(found_scope[path], list):
                for row in convert_columns_to_rows(parent):
                    yield found_scope | {path[:-1]: row, path: row[path[-1]]}
            else:
                yield found_scope

    def _find_scopes(self, record: RawRecord, scope: _Scope, field: str) -> list[_Scope]:
        """Return a scope for each value of `field` within `scope`. A required field must be in every element."""
        path = self._paths[field]
        scopes = []
        for found_scope in _follow_path(scope, path):
            if path in found_scope:
                scopes.append(found_scope)
            elif field in _REQUIRED_FIELDS:
                _reject_missing_path(record, found_scope, field, path)
        if scopes:
            self._found_fields.add(field)
        return scopes

    def _read_value(self, record: RawRecord, scope: _Scope, field: str) -> Any:
        """Return the value of `field` within `scope`: a flat list if there are several, and None if there is none."""
        values = [found_scope[self._paths[field]] for found_scope in self._find_scopes(record, scope, field)]
        if len(values) <= 1:
            return values[0] if values else None
        return [element for value in values for element in (value if isinstance(value, list) else [value])]


def _select_scalar_fields(message: object) -> dict[str, Any]:
    """Return the scalar fields of `message`, such as a `role` that needs no path."""
    fields = message if isinstance(message, dict) else {}
    return {name: value for name, value in fields.items() if not isinstance(value, list | dict)}


def _follow_path(scope: _Scope, path: FieldPath) -> Iterator[_Scope]:
    """Yield `scope` extended to each value at `path`. Where an element lacks the path, its scope ends early."""
    depth = max(length for length in range(len(path) + 1) if path[:length] in scope)
    if depth == len(path):
        yield scope
        return
    prefix = path[:depth]
    value = _parse_cell(scope[prefix])
    if isinstance(value, list) and not LIST_INDEX.fullmatch(path[depth]):
        for element in value:
            yield from _follow_path(scope | {prefix: element}, path)
    elif isinstance(value, list) and -len(value) <= int(path[depth]) < len(value):
        yield from _follow_path(scope | {path[: depth + 1]: value[int(path[depth])]}, path)
    elif isinstance(value, dict):
        children = {normalise_field_name(name): child for name, child in value.items()}
        # A flattened table has a column such as "qa.question".
        ends = (end for end in range(len(path), depth, -1) if ".".join(path[depth:end]) in children)
        if (end := next(ends, None)) is None:
            yield scope | {prefix: children}
        else:
            yield from _follow_path(scope | {prefix: children, path[:end]: children[".".join(path[depth:end])]}, path)
    else:
        yield scope


def _parse_cell(value: object) -> object:
    """Return the list or object that a table's cell represents, or else `value`."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return parse_literal(value.strip())
    return value


def _reject_missing_path(record: RawRecord, scope: _Scope, field: str, path: FieldPath) -> None:
    prefix = next(path[:length] for length in reversed(range(len(path))) if path[:length] in scope)
    value = scope[prefix]
    content = f"has: {', '.join(value)}" if isinstance(value, dict) else f"is {value!r:.40}"
    parent = repr(".".join(prefix)) if prefix else "the record"
    record.reject_field(".".join(path), f"is missing ({parent} {content}). Correct the path of {field} in fields")
