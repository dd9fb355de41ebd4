"""The prefill of a prefix: in chunks, which a directory can store, or in one pass if hooks are active."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from recontext.engine.attention.segment_layout import SegmentLayout
from recontext.engine.cache import serialization
from recontext.engine.cache.kv_cache import KVCache, KVWriteBuffer
from recontext.engine.forward.forward_pass import ForwardPass, PassConfig
from recontext.engine.hardware.batch_limits import get_batch_limits
from recontext.engine.hardware.devices import copy_to_device, get_synchronized_time, require_memory
from recontext.engine.model.architectures import get_longrope_threshold
from recontext.engine.model.fingerprint import hash_json
from recontext.engine.model.fingerprint_format1 import build_format1_identity
from recontext.engine.model.hook_points import SCORE_POINTS
from recontext.engine.model.hooked_model import HookedModel
from recontext.engine.relative_error import compute_relative_error
from recontext.errors import InputError, NonFiniteError
from recontext.progress import report_progress
from recontext.text.atomic import write_atomically

_TAIL_TOKENS = 16
"""A hybrid's last chunk is this short, so that a longer text whose tokens differ at the join can resume before it."""
_SAMPLE_TOKENS = 64
_SAMPLE_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.05}


class _ChunkDirectory:
    """The stored chunks of one prefix under one model. Each file is named after its first position."""

    def __init__(self, root: Path, model: HookedModel, ids: Sequence[int], temperature: float) -> None:
        self._root = root
        self._model = model
        self._ids = list(ids)
        self._temperature = temperature
        self._identity = replace(model.identity, hooks={})  # No hook that is active now acts on a prefill.
        self._key = hash_json([self._identity.cache_key, self._ids, temperature])

    def restore_cache(self, cache: KVCache) -> int:
        """Fill `cache` with the valid chunks, and return their token count."""
        token_count = self._load_chunks(self._key, cache, 0)
        if token_count == 0 and not self._identity.has_extra_state:
            token_count = self._load_chunks(self._key, cache, self._restore_format1(cache))
        return token_count

    def check_disk_space(self, token_count: int, chunk_size: int) -> None:
        """Print the size of `token_count` more tokens, or raise `InputError` if they exceed the free disk space."""
        snapshot_bytes = (math.ceil(token_count / chunk_size) + 1) * _measure_snapshot_bytes(self._model)
        byte_count = token_count * self._model.cache_bytes_per_token + snapshot_bytes
        path = self._root / self._key
        serialization.require_disk_space(path, byte_count)
        message = f"Keeping the prefill of {token_count} tokens in {path} takes {byte_count / 1e6:,.0f} MB."
        print(message, file=sys.stderr)

    def write_chunk(self, chunk: KVCache, start: int, seconds: float) -> None:
        """Store `chunk`, whose first position is `start`, and the `seconds` in which it was computed."""
        notes = {"key": self._key, "start": start}
        serialization.save_cache(self._get_path(self._key, start), chunk, self._identity, notes)
        write_atomically(self._get_path(self._key, start).with_suffix(".seconds"), f"{seconds:.6f}")

    def _restore_format1(self, cache: KVCache) -> int:
        """Load the chunks of format 1 if this model reproduces them, since their key did not cover buffers."""
        identity = build_format1_identity(self._identity, self._model.model.config)
        token_count = self._load_chunks(hash_json([identity, self._ids, self._temperature]), cache, 0)
        loaded_cache = cache.slice_slots(0, token_count)
        if token_count and reproduces_cache(self._model, self._ids, loaded_cache, self._temperature):
            return token_count
        cache.snapshots, cache.restored_seconds = {}, 0.0
        return 0

    def _load_chunks(self, key: str, cache: KVCache, start: int) -> int:
        """Copy consecutive chunks from position `start` into `cache`, and return the position after them."""
        while start < cache.length and (path := self._get_path(key, start)).exists():
            try:
                stored = serialization.load_cache(path, self._model, self._identity)
            except InputError:
                break
            if stored.notes != {"key": key, "start": start}:
                break
            cache.write_chunk(start, stored.cache)
            cache.restored_seconds += _read_seconds(path.with_suffix(".seconds"))
            start += stored.cache.length
        return start

    def _get_path(self, key: str, start: int) -> Path:
        return self._root / key / f"{start}.safetensors"


def _read_seconds(path: Path) -> float:
    try:
        return float(path.read_text())
    except (OSError, ValueError):
        return math.nan


def _measure_snapshot_bytes(model: HookedModel) -> int:
    snapshots = prefill_prefix(model, [0] * 8).snapshots.values() if model.is_hybrid else ()
    return sum(state.nbytes for snapshot in snapshots for state in snapshot.values())


def prefill_prefix(
    model: HookedModel,
    ids: Sequence[int],
    temperature: float = 1.0,
    cache_dir: Path | None = None,
    chunk_size: int | None = None,
    rope_length: int | None = None,
    reused: KVCache | None = None,
) -> KVCache:
    """Compute the keys and values of `ids`, in chunks of `chunk_size` tokens that are stored in `cache_dir`.

    Active hooks, except those on scores and patterns, become part of the result. They receive all tokens in one pass,
    and nothing is stored on disk. LongRoPE selects its factors for `rope_length` tokens, by default those of `ids`.
    `reused` has the keys and values of leading tokens, which are copied. It excludes hooks and `cache_dir`.
    """
    length = len(ids)
    config = _build_prefill_config(model, rope_length or length, temperature)
    _check_cache_memory(model, length)
    chunk_size = length if config.hooked_points else chunk_size or get_batch_limits(model.device).prefill_tokens

    cache = KVCache(length)
    start, directory = 0, None
    model_state = model.get_state_snapshot()
    if reused is not None and reused.length:
        cache.write_chunk(0, reused)
        start = reused.length
    elif cache_dir is not None and not (config.hooked_points or model_state.torch_hooks or model_state.training):
        directory = _ChunkDirectory(cache_dir, model, ids, temperature)
        start = directory.restore_cache(cache)
        if start < length:
            directory.check_disk_space(length - start, chunk_size)

    tail_start = length - _TAIL_TOKENS if model.is_hybrid and not config.hooked_points else 0
    estimate_flops = model.dimensions.estimate_prefill_flops
    with report_progress(f"Reading {length} tokens", estimate_flops(length), estimate_flops(start)) as update_progress:
        while start < length:
            stop = min(start + chunk_size, tail_start if start < tail_start else length)
            cache.checkpoint = start, dict(cache.snapshots)
            start_time = get_synchronized_time()
            layer_flops = np.linspace(estimate_flops(start), estimate_flops(stop), model.cfg.n_layers + 1)
            on_layer = partial(_report_layer, update_progress, layer_flops.tolist())
            _read_chunk(replace(config, prefix=cache.slice_slots(0, start), on_layer=on_layer), cache, ids[start:stop])
            if directory:
                directory.write_chunk(cache.slice_slots(start, stop), start, get_synchronized_time() - start_time)
            start = stop
            update_progress(estimate_flops(start))
    return cache


def _report_layer(update_progress: Callable[[float], object], layer_flops: Sequence[float], layer_count: int) -> None:
    """Advance the progress bar inside a chunk, which can take minutes on a CPU."""
    update_progress(layer_flops[layer_count])


def find_reusable_slots(model: HookedModel, ids: Sequence[int], cache: KVCache, new_ids: Sequence[int]) -> KVCache:
    """Return the leading slots of `cache`, the prefill of `ids`, that a prefill of `new_ids` would compute again."""
    threshold = get_longrope_threshold(model.model.config)
    if threshold and (len(ids) < threshold) != (len(new_ids) < threshold):  # Every key is rotated by other factors.
        return KVCache()
    mismatches = (index for index, (old_id, new_id) in enumerate(zip(ids, new_ids, strict=False)) if old_id != new_id)
    return cache.slice_resumable(next(mismatches, min(len(ids), len(new_ids))))


def reproduces_cache(model: HookedModel, ids: Sequence[int], cache: KVCache, temperature: float = 1.0) -> bool:
    """Return whether `model`, without hooks on hook points, computes the first and last tokens of `cache` as stored.

    `ids` is the whole prefix, of which `cache` may hold only the start. A hybrid has no recurrent state from before
    the last tokens, so only its first tokens are compared.
    """
    token_count = min(_SAMPLE_TOKENS, cache.length)
    tolerance = _SAMPLE_TOLERANCES.get(model.model.dtype, _SAMPLE_TOLERANCES[torch.float32])
    with model.without_hooks():
        config = replace(PassConfig.from_model(model, temperature=temperature), prefill_length=len(ids))
    for start in {0} if model.is_hybrid else {0, cache.length - token_count}:
        stop = start + token_count
        stored, computed = cache.slice_slots(start, stop), KVCache(token_count)
        prefix = cache.slice_slots(0, start) if start else KVCache()
        _compute_keys_and_values(replace(config, prefix=prefix), computed, 0, ids[start:stop])
        for layer in model.attention_layers:
            key_error = _compute_token_error(computed.keys[layer], stored.keys[layer])
            value_error = _compute_token_error(computed.values[layer], stored.values[layer])
            if not max(key_error, value_error) <= tolerance:
                return False
    return True


def _compute_token_error(actual: Tensor, expected: Tensor) -> float:
    """Compute the median relative error per token of keys or values [1, group, slot, d_head]."""
    return compute_relative_error(actual.transpose(1, 2).flatten(2), expected.transpose(1, 2).flatten(2))


def _build_prefill_config(model: HookedModel, length: int, temperature: float) -> PassConfig:
    config = PassConfig.from_model(model, temperature=temperature)
    hooked_points = {name for name in config.hooked_points if not name.endswith(SCORE_POINTS)}
    return replace(config, hooked_points=hooked_points, biases=(), records_gradients=False, prefill_length=length)


def _check_cache_memory(model: HookedModel, length: int) -> None:
    """Check that the cache of `length` tokens fits, if all layers are on one device."""
    if len({block.device for block in model.layers}) == 1:
        description = f"The keys and values of {length} tokens"
        remedy = "Shorten the document, or spread the model with device_map."
        require_memory(length * model.cache_bytes_per_token, model.device, description, remedy)


def _compute_keys_and_values(config: PassConfig, cache: KVCache, first_slot: int, ids: Sequence[int]) -> None:
    """Compute the keys and values of `ids` after `config.prefix`, and write them to `cache` from `first_slot` on."""
    model = config.model
    layout = SegmentLayout.from_sequence(0, len(ids), model.device)
    no_rows = copy_to_device([], model.device, torch.long)
    buffer = KVWriteBuffer(partial(cache.write_layer, first_slot), cache.snapshots)
    forward_pass = ForwardPass(config, layout, "document", buffer, no_rows, last_layer=model.cfg.n_layers - 1)
    forward_pass.run(copy_to_device([ids], model.device))


def _read_chunk(config: PassConfig, cache: KVCache, ids: Sequence[int]) -> None:
    """Prefill the chunk `ids`, which follows `config.prefix`, into `cache`, and check the result."""
    model, start = config.model, config.prefix.length
    _compute_keys_and_values(config, cache, start, ids)
    if len(cache.keys) != len(model.attention_layers):
        raise NotImplementedError("not all of its layers use transformers' attention interface")
    # A non-finite value in any layer propagates through the residual stream, so checking the last layer suffices.
    last_layer = model.cfg.n_layers - 1
    chunk = cache.slice_slots(start, start + len(ids))
    if last_layer in cache.snapshots:
        tensors = list(cache.snapshots[last_layer].values())
    else:
        tensors = [chunk.keys[last_layer], chunk.values[last_layer]]
    if not torch.stack([tensor.isfinite().all() for tensor in tensors]).all().cpu():
        raise NonFiniteError("the document's keys and values", model.model.dtype)
