"""Keys and values on disk, in safetensors, with the identity of the model that computed them and checksums.

Format 2 added the fields of `Identity` that format 1 lacks, and checksums over the header and the tensors' names.
"""

import json
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from recontext.engine.cache.kv_cache import KVCache
from recontext.engine.model.fingerprint import Identity, hash_json, hash_tensor
from recontext.engine.model.hooked_model import HookedModel
from recontext.errors import InputError
from recontext.text.atomic import replace_atomically

_FORMAT_VERSION = 2
_METADATA_KEY = "recontext"
_HEADER_TYPES = {"format": int, "identity": dict, "notes": dict, "checksum": str}


@dataclass(frozen=True)
class StoredCache:
    """The contents of one file."""

    cache: KVCache
    notes: dict[str, Any]
    """The metadata that was passed to `save_cache`."""
    identity: dict[str, Any]
    """The identity in its stored format, for `HookedModel.compare_identity`."""


def _compute_checksum(tensors: Mapping[str, Tensor], notes: Mapping[str, Any], format_version: int) -> str:
    hasher = xxhash.xxh3_128(json.dumps(notes, sort_keys=True).encode())
    for name in sorted(tensors):
        if format_version > 1:
            hasher.update(f"{name} {tensors[name].dtype} {list(tensors[name].shape)}".encode())
        hash_tensor(hasher, tensors[name])
    return hasher.hexdigest()


def _build_damage_error(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is damaged: {cause}. Read the text again.")


def require_disk_space(directory: Path, byte_count: int) -> None:
    """Create `directory`, and raise InputError unless it has `byte_count` bytes free."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create the directory {directory}: {error.strerror}.") from error
    if byte_count > (free_bytes := shutil.disk_usage(directory).free):
        raise InputError(
            f"The keys and values take {byte_count / 1e9:.2f} GB, and {directory} has {free_bytes / 1e9:.2f} GB free. "
            "Free some space, or choose another directory."
        )


def _read_metadata(path: Path) -> str:
    try:
        with safe_open(path, "pt") as file:
            return (file.metadata() or {})[_METADATA_KEY]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (SafetensorError, KeyError) as error:
        raise InputError(f"{path} is not a saved document, or it is truncated. Read the text again.") from error


def _read_header(path: Path) -> dict[str, Any]:
    try:
        header = json.loads(_read_metadata(path))
    except json.JSONDecodeError as error:
        raise _build_damage_error(path, "its header is not valid JSON") from error
    if not isinstance(header, dict) or not isinstance(header.get("format"), int):
        raise _build_damage_error(path, "its header has no format number")
    if header["format"] > _FORMAT_VERSION:
        raise InputError(f"{path} was written by a later release of recontext-lab. Upgrade to open it.")
    if not all(isinstance(header.get(name), expected_type) for name, expected_type in _HEADER_TYPES.items()):
        raise _build_damage_error(path, "its header is incomplete")
    if header["format"] != 1 and header.pop("header_checksum", None) != hash_json(header):
        raise _build_damage_error(path, "its header's checksum is wrong")
    return header


def read_identity(path: Path) -> dict[str, Any]:
    """Return the identity in a file's header, as stored."""
    return _read_header(path)["identity"]


def require_replaceable(path: Path) -> None:
    """Raise InputError if `path` exists and was not written by `save`."""
    if path.exists():
        try:
            _read_metadata(path)
        except InputError as error:
            raise InputError(f"{path} exists, and is not a saved document. Choose another name.") from error


def save_cache(path: Path, cache: KVCache, identity: Identity, notes: Mapping[str, Any]) -> None:
    """Write `cache` to `path` atomically. `notes` must be JSON-serializable."""
    tensors = {f"keys.{layer}": keys for layer, keys in cache.keys.items()}
    tensors |= {f"values.{layer}": values for layer, values in cache.values.items()}
    for layer, snapshot in cache.snapshots.items():
        tensors |= {f"{name}.{layer}": state for name, state in snapshot.items()}
    require_disk_space(path.parent, sum(tensor.nbytes for tensor in tensors.values()))
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    checksum = _compute_checksum(tensors, notes, _FORMAT_VERSION)
    header = {"format": _FORMAT_VERSION, "identity": asdict(identity), "notes": notes, "checksum": checksum}
    metadata = {_METADATA_KEY: json.dumps(header | {"header_checksum": hash_json(header)})}
    try:
        with replace_atomically(path) as temporary_path:
            save_file(tensors, temporary_path, metadata)
    except (SafetensorError, OSError) as error:
        raise InputError(f"Cannot write {path}: {error}") from error


def load_cache(path: Path, model: HookedModel, identity: Identity) -> StoredCache:
    """Read a file, and put each layer on its device. Raise InputError if it is damaged or from another model.

    Hooks on hook points are not compared, since their effect is part of the stored keys and values.
    """
    header = _read_header(path)
    changed_fields = [name for name in model.compare_identity(header["identity"], identity) if name != "hooks"]
    if changed_fields:
        raise InputError(
            f"{path} was saved by another model than this {model.spec.model}: "
            f"they differ in {', '.join(changed_fields)}. Load the model that read it, or read the text again."
        )
    with safe_open(path, "pt") as file:
        # Copied, as a mapped file could change under a live document.
        tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
    if _compute_checksum(tensors, header["notes"], header["format"]) != header["checksum"]:
        raise _build_damage_error(path, "its checksum is wrong")
    try:
        return StoredCache(_build_cache(tensors, model), header["notes"], header["identity"])
    except KeyError as error:  # The checksum of format 1 does not cover the tensors' names.
        raise _build_damage_error(path, f"it has no tensor {error}") from error


def _build_cache(tensors: dict[str, Tensor], model: HookedModel) -> KVCache:
    cache = KVCache(tensors[f"keys.{model.attention_layers[0]}"].shape[2])
    for layer, block in enumerate(model.layers):
        names = [name for name in tensors if name.endswith(f".{layer}")]
        layer_tensors = {name.partition(".")[0]: tensors.pop(name).to(block.device) for name in names}
        if block.parts.heads:
            cache.keys[layer], cache.values[layer] = layer_tensors["keys"], layer_tensors["values"]
        else:
            cache.snapshots[layer] = layer_tensors
    return cache
