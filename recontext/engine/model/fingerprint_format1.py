"""Recognition of the identities and fingerprints that earlier releases stored in documents, runs and head files.

A format-1 identity has five strings: weights, config, tokenizer, template and dtype. Its config digest covers every
key of `config.to_dict()`, so it depends on the version of transformers.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from itertools import combinations
from typing import Any

import numpy as np
from torch import Tensor

from recontext.engine.model.fingerprint import Identity, hash_json
from recontext.engine.model.state_snapshot import ModelStateSnapshot

NO_TEMPLATE_DIGEST = hash_json(("", "\n"))
"""`template` of a base model, and in format 1 also of a model whose template is only in chat_template.json."""

_IGNORED_PREFIXES = ("_", "output_", "return_dict", "use_cache", "transformers_version", "dtype", "architectures")
_SIGN_FINGERPRINT_LENGTH = 16
_MAX_ADDED_DEFAULTS = 2
_ROTARY_FACTOR = "partial_rotary_factor"
_DEFAULT_ROTARY_FACTORS = (0.25, 0.5)
_KEYS_ADDED_AFTER_5_17: dict[str, dict[str, Any]] = {
    "gpt_oss": {"swiglu_alpha": 1.702, "swiglu_limit": 7.0},
    "siglip_vision_model": {"vision_use_head": True},
}
"""By model type. They let transformers 5.17 recognise a digest that a later version wrote."""


def is_format1(stored: Mapping[str, Any]) -> bool:
    """Return whether a stored identity has format 1."""
    return "buffers" not in stored


def _filter_config(values: dict[Any, Any]) -> dict[str, Any]:
    filtered = {str(key): value for key, value in values.items() if not str(key).startswith(_IGNORED_PREFIXES)}
    return {key: _filter_config(value) if isinstance(value, dict) else value for key, value in filtered.items()}


def build_format1_identity(identity: Identity, config: Any) -> dict[str, str]:
    """Return the format-1 identity that this model has under the installed version of transformers."""
    unchanged = {name: getattr(identity, name) for name in ("weights", "tokenizer", "template", "dtype")}
    return unchanged | {"config": hash_json(_filter_config(config.to_dict()))}


def _add_later_defaults(values: dict[str, Any]) -> dict[str, Any]:
    nested = {key: _add_later_defaults(value) for key, value in values.items() if isinstance(value, dict)}
    return _KEYS_ADDED_AFTER_5_17.get(str(values.get("model_type")), {}) | values | nested


def _vary_rotary_factor(values: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield `values` with and without the top-level rotary factor that 5.17 keeps, and which models do not read."""
    yield values
    effective_factor = (values.get("text_config", values).get("rope_parameters") or {}).get(_ROTARY_FACTOR)
    if effective_factor is None:
        return
    for factor in {None, effective_factor, *_DEFAULT_ROTARY_FACTORS}:
        variant = deepcopy(values)
        text_values = variant.get("text_config", variant)
        text_values[_ROTARY_FACTOR] = factor
        if factor is None:
            del text_values[_ROTARY_FACTOR]
        yield variant


def _remove_key(values: dict[str, Any], dotted_key: str) -> dict[str, Any]:
    key, _, remainder = dotted_key.partition(".")
    if remainder and isinstance(values.get(key), dict):
        return values | {key: _remove_key(values[key], remainder)}
    return {name: value for name, value in values.items() if name != dotted_key}


def _iterate_equivalent_configs(identity: Identity, config: Any) -> Iterator[dict[str, Any]]:
    """Yield the dicts that other versions of transformers may give for this config, likeliest first."""
    values = _filter_config(config.to_dict())
    variants = list(_vary_rotary_factor(values))
    yield _add_later_defaults(values)
    for count in range(_MAX_ADDED_DEFAULTS + 1):
        for added_keys in combinations(identity.config_defaults, count):
            for variant in variants:
                for key in added_keys:
                    variant = _remove_key(variant, key)
                yield variant


def compare_format1_identity(
    stored: Mapping[str, Any], identity: Identity, config: Any, hooked_points: set[str]
) -> list[str]:
    """Return the names of the fields in which `stored` is known to differ from `identity`.

    A run of format 1 recorded only the names of its hook points with hooks, which are compared with `hooked_points`.
    """
    current = build_format1_identity(identity, config)
    if any(hash_json(values) == stored.get("config") for values in _iterate_equivalent_configs(identity, config)):
        del current["config"]
    changed_fields = [name for name in vars(identity) if name in current and current[name] != stored.get(name)]
    if "hooked" in stored and set(stored["hooked"]) != hooked_points:
        changed_fields.append("hooks")
    return changed_fields


def matches_earlier_fingerprint(stored: str, snapshot: ModelStateSnapshot, output_weights: Iterable[Tensor]) -> bool:
    """Return whether `stored` is the model's fingerprint in an earlier release.

    One release omitted buffers. The first hashed only some signs of `output_weights`, each attention layer's `W_O`.
    """
    if len(stored) != _SIGN_FINGERPRINT_LENGTH:
        return stored == snapshot.parameter_fingerprint
    samples = [weight[:, :4] for weight in output_weights if not weight.is_meta]
    signs = [np.signbit(sample.float().cpu().numpy()).tobytes() for sample in samples]
    return hashlib.sha256(b"".join(signs)).hexdigest().startswith(stored)
