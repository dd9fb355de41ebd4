"""The record of everything that changes a model's output, and the hash functions that it uses."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch
import xxhash
from torch import Tensor

_ELEMENTS_PER_UPDATE = 2**22  # bounds the memory for converting a tensor or moving it to the CPU


@dataclass(frozen=True, eq=False)
class Identity:
    """Everything about a model that changes its output. `dataclasses.asdict` gives the stored JSON form."""

    weights: str
    """Digest of all parameters, including adapters and which of them are active."""
    buffers: str
    """Digest of the buffers and quantization scales that the config does not determine. Empty if there are none."""
    attributes: dict[str, str]
    """Module attributes, such as an attention layer's `scaling`, that differ from what the config gives."""
    config: dict[str, Any]
    """The config values that are not the library's defaults, by dotted key."""
    config_defaults: dict[str, Any]
    """The remaining config values. A key that only one library version has is ignored in comparisons."""
    tokenizer: str
    template: str
    """Digest of the rendered chat template, which includes whether the model thinks."""
    dtype: str
    training: bool
    torch_hooks: dict[str, str]
    """By module name: a digest of its plain torch hooks."""
    hooks: dict[str, str]
    """By hook point: a digest of its active hooks. Score biases have an entry too."""

    def diff_fields(self, other: "Identity") -> list[str]:
        """Return the names of the fields that differ."""
        names = [name for name in vars(self) if name != "config_defaults"]
        is_equal = {name: getattr(self, name) == getattr(other, name) for name in names}
        is_equal["config"] = self._has_same_config(other)
        return [name for name in names if not is_equal[name]]

    def _has_same_config(self, other: "Identity") -> bool:
        values, other_values = self.config_defaults | self.config, other.config_defaults | other.config
        keys = (values.keys() & other_values.keys()) | self.config.keys() | other.config.keys()
        return all(key in values and key in other_values and values[key] == other_values[key] for key in keys)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and not self.diff_fields(other)

    def __hash__(self) -> int:
        return hash(self.weights)

    @property
    def cache_key(self) -> str:
        """A digest for naming cache entries. It does not change when a library adds a default."""
        return hash_json(asdict(self) | {"config_defaults": None})

    @property
    def has_extra_state(self) -> bool:
        """Whether the output depends on state that format-1 identities did not record."""
        return bool(self.buffers or self.attributes or self.training or self.torch_hooks or self.hooks)


def hash_json(value: Any) -> str:
    """Return the hash of a JSON-serializable value."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


def hash_tensor(hasher: Any, tensor: Tensor, convert: Callable[[Tensor], Tensor] = lambda chunk: chunk) -> None:
    """Update `hasher` with the bytes of `convert(tensor)`. A meta tensor has none."""
    if tensor.is_meta:
        return
    for chunk in tensor.detach().reshape(-1).split(_ELEMENTS_PER_UPDATE):
        hasher.update(convert(chunk).contiguous().view(torch.uint8).cpu().numpy())
