"""A config's effective values, in a form that does not depend on the version of transformers."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from transformers.utils import logging

_IGNORED_KEYS = {
    "architectures",
    "dtype",
    "id2label",
    "label2id",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "return_dict",
    "transformers_version",
    "use_cache",
}


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Suppress warnings about the configs and models that are built only for comparison."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def flatten_config(values: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Return the entries of `config.to_dict()` that can affect the output, by dotted key."""
    # Some versions keep a top-level copy of a RoPE parameter. Models read only `rope_parameters`.
    ignored_keys = _IGNORED_KEYS | set(values.get("rope_parameters") or ())
    flat_values: dict[str, Any] = {}
    for key, value in values.items():
        if key in ignored_keys or str(key).startswith("_"):
            continue
        if isinstance(value, dict):
            flat_values |= flatten_config(value, f"{prefix}{key}.")
        else:
            flat_values[f"{prefix}{key}"] = value
    return flat_values


def _build_values(config: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the values of a config of the same class built from `arguments`, or none if they are invalid."""
    try:
        return type(config)(**deepcopy(arguments)).to_dict()
    except Exception:  # Config validators raise exceptions of several libraries, with no common base class.
        return {}


def _get_defaults(config: Any) -> dict[str, Any]:
    """Return, by dotted key, the value that each setting would have if it were left out."""
    values, defaults = config.to_dict(), _build_values(config, {})
    for key, value in values.items():
        if hasattr(sub_config := vars(config).get(key), "to_dict") and key in config.sub_configs:
            defaults[key] = _get_defaults(sub_config)
        elif value is not None and key not in _IGNORED_KEYS and getattr(type(config), key, False) is None:
            # The class derives this setting from the others, as it does for `head_dim`.
            other_values = {name: other for name, other in values.items() if name != key}
            defaults[key] = _build_values(config, other_values).get(key)
    return flatten_config(defaults)


def split_config(config: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the values that differ from the library's defaults, and those that do not, as JSON holds them."""
    with silence_transformers():
        serialized = json.dumps([flatten_config(config.to_dict()), _get_defaults(config)], default=str)
    values, defaults = json.loads(serialized)
    default_values = {key: value for key, value in values.items() if value == defaults.get(key)}
    return {key: value for key, value in values.items() if key not in default_values}, default_values
