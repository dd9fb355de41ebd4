"""Validation of tables from users' JSON and TOML files against dataclasses.

In each function, `location` names the table in error messages.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Any, get_type_hints

from recontext.errors import InputError


def parse_dataclass[T](dataclass_type: type[T], values: Mapping[str, Any], location: str) -> T:
    """Build a `dataclass_type` from `values`, or raise InputError that names `location` and the key."""
    field_names = [field.name for field in fields(dataclass_type)]  # type: ignore[arg-type]
    reject_unknown_keys(values, field_names, location)
    return _validate_value(dataclass_type, parse_field_values(dataclass_type, values, location), location)


def reject_unknown_keys(values: Mapping[str, Any], known_keys: Collection[str], location: str) -> None:
    """Raise InputError if `values` has a key that is not in `known_keys`."""
    unknown_keys = sorted(values.keys() - set(known_keys))
    if unknown_keys:
        raise InputError(f"{location} has no option {unknown_keys[0]!r}. It has: {', '.join(known_keys) or 'none'}.")


def parse_field_values(dataclass_type: type, values: Mapping[str, Any], location: str) -> dict[str, Any]:
    """Convert each of `values` to the type of the field of `dataclass_type` with the same name.

    Raises:
        InputError: A value has the wrong type, is a boolean for a numeric field, or is not finite.
    """
    field_types = get_type_hints(dataclass_type)
    parsed_values = {}
    for name, value in values.items():
        parsed = _validate_value(field_types[name], value, f"{location}, {name}")
        if isinstance(value, bool) and not isinstance(parsed, bool):
            raise InputError(f"{location}, {name}: write a number, not {str(value).lower()}.")
        if isinstance(parsed, float) and not math.isfinite(parsed):
            raise InputError(f"{location}, {name}: write a finite number, not {value}.")
        parsed_values[name] = parsed
    return parsed_values


def _validate_value(expected_type: Any, value: Any, location: str) -> Any:
    from pydantic import TypeAdapter, ValidationError

    try:
        return TypeAdapter(expected_type).validate_python(value)
    except ValidationError as error:
        first_error = error.errors()[0]
        if first_error["type"] == "missing":
            location += f", {first_error['loc'][0]}"
        raise InputError(f"{location}: {first_error['msg'].removeprefix('Value error, ')}") from error
