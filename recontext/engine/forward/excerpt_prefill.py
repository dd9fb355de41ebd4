"""Keys and values of excerpts of a prefix, each computed after only the first tokens of that prefix."""

from collections.abc import Sequence
from dataclasses import replace

from recontext.engine.cache.annotated_tokens import CacheSlice
from recontext.engine.cache.kv_cache import KVCache
from recontext.engine.cache.prefix_tree import PrefixTree, TokenIds, group_suffixes
from recontext.engine.forward.forward_pass import PassConfig
from recontext.engine.forward.prefill import prefill_prefix
from recontext.engine.forward.suffix_pass import compute_suffixes
from recontext.engine.hardware.batch_limits import get_batch_limits

Excerpt = tuple[int, range]
"""The prefix position at which an excerpt starts, and the last positions of it, whose keys and values are returned."""


def prefill_excerpts(
    config: PassConfig, ids: TokenIds, preamble_length: int, excerpts: Sequence[Excerpt], token_limit: int
) -> list[CacheSlice]:
    """Compute each of `excerpts` after `ids[:preamble_length]`, in batches of at most `token_limit` tokens.

    `config.prefix` is the cache of `ids`. Every pass uses the LongRoPE factors of that cache.
    """
    slices: dict[int, CacheSlice] = {}
    short_indices = []
    max_length = 0 if config.hooked_points else get_batch_limits(config.model.device).prefill_tokens
    for index, (start, positions) in enumerate(excerpts):
        if start == preamble_length:  # Attention is causal, so the prefill has already computed this excerpt.
            slices[index] = CacheSlice(config.prefix, positions.start)
        elif positions.stop - start <= max_length:
            short_indices.append(index)
        else:  # A prefill has chunks for a long excerpt, and shows hooks one whole prompt.
            prompt_ids = [*ids[:preamble_length], *ids[start : positions.stop]]
            cache = prefill_prefix(config.model, prompt_ids, config.temperature, rope_length=len(ids))
            slices[index] = _select_last_slots(cache, range(cache.length), 0, len(positions))

    batch_config = replace(config, prefix=config.prefix.slice_slots(0, preamble_length), prefill_length=len(ids))
    suffixes = [ids[excerpts[index][0] : excerpts[index][1].stop] for index in short_indices]
    for group in group_suffixes(suffixes, [0] * len(suffixes), [1] * len(suffixes), token_limit):
        batch_suffixes = [suffixes[member] for member in group]
        batch = compute_suffixes(batch_config, PrefixTree(), batch_suffixes, [1] * len(group), "document")
        for member, nodes in zip(group, batch.nodes, strict=True):
            index = short_indices[member]
            slices[index] = _select_last_slots(batch.tree.cache, nodes.path, preamble_length, len(excerpts[index][1]))
    return [slices[index] for index in range(len(excerpts))]


def _select_last_slots(cache: KVCache, path: Sequence[int], first_position: int, count: int) -> CacheSlice:
    """Copy the last `count` slots of `path`, which starts at `first_position`, so that `cache` can be freed."""
    selected, _ = cache.select_paths([path[-count:]])
    return CacheSlice(selected, 0, first_position + len(path) - count)
