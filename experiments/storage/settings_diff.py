"""Compare nested settings, and build the errors that reject a resumed run."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from recontext.errors import InputError

NOT_SET = "not set"
"""The text for a key that one side lacks."""

SettingsDiff = dict[str, tuple[str, str]]
"""By dotted key, the old and the new value as JSON text."""


def diff_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> SettingsDiff:
    """Return the keys whose values differ between `old` and `new`, in sorted order. Nested keys are dotted."""
    changes: SettingsDiff = {}
    for key in sorted(old.keys() | new.keys()):
        if isinstance(old.get(key), dict) and isinstance(new.get(key), dict):
            for nested_key, values in diff_settings(old[key], new[key]).items():
                changes[f"{key}.{nested_key}"] = values
        elif key not in old or key not in new or old[key] != new[key]:
            changes[key] = _format_value(old, key), _format_value(new, key)
    return changes


def _format_value(settings: Mapping[str, Any], key: str) -> str:
    return json.dumps(settings[key]) if key in settings else NOT_SET


def make_resume_error(run_directory: Path, cause: str, hint: str) -> InputError:
    """Return the error for a run that cannot resume because of `cause`. `hint` is an imperative clause."""
    return InputError(f"{run_directory} holds a different run: {cause}. {hint}, or use a new run directory.")


def make_settings_mismatch_error(run_directory: Path, changes: SettingsDiff) -> InputError:
    """Return the error that lists `changes`, the result of `diff_settings`."""
    cause = "; ".join(f"{key} was {old}, and is now {new}" for key, (old, new) in changes.items())
    return make_resume_error(run_directory, cause, "Restore the stored values")
