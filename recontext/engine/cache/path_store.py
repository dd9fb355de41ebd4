"""The keys and values of whole suffixes, kept between calls so that a later suffix can extend one."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from recontext.engine.cache.kv_cache import KVCache
from recontext.engine.cache.prefix_tree import PrefixTree, TokenIds

_ROOT = -1


class TreePath(NamedTuple):
    """A run of tokens from the root of a `PrefixTree`, with one slot of `cache` for each."""

    token_ids: list[int]
    cache: KVCache


def _find_slots(tree: PrefixTree, token_ids: TokenIds) -> list[int]:
    """Return the slots of the longest prefix of `token_ids` that `tree` has. It ends before any edited copy."""
    slots = [_ROOT]
    for token_id in token_ids:
        if (slot := tree.children.get((slots[-1], token_id))) is None:
            break
        slots.append(slot)
    return slots[1:]


def insert_paths(tree: PrefixTree, paths: Iterable[TreePath]) -> None:
    """Add to `tree` the tokens of `paths` that it lacks."""
    caches = [tree.cache] if tree.cache.length else []
    length = tree.cache.length
    tree.children = dict(tree.children)
    for token_ids, cache in paths:
        slots = [_ROOT, *_find_slots(tree, token_ids)]
        caches.append(cache.slice_slots(len(slots) - 1, cache.length))
        node = slots[-1]
        for token_id in token_ids[len(slots) - 1 :]:
            tree.children[node, token_id] = length
            node, length = length, length + 1
    if length > tree.cache.length:
        keys = {layer: torch.cat([cache.keys[layer] for cache in caches], dim=2) for layer in caches[0].keys}
        values = {layer: torch.cat([cache.values[layer] for cache in caches], dim=2) for layer in caches[0].values}
        tree.cache = replace(tree.cache, length=length, keys=keys, values=values)


class PathStore:
    """Paths by key. Past `token_limit` tokens it evicts the least recently used, but never the newest."""

    def __init__(self, token_limit: int) -> None:
        self._token_limit = token_limit
        self._token_count = 0
        self._paths: OrderedDict[Hashable, TreePath] = OrderedDict()

    def find_path(self, keys: Iterable[Hashable]) -> TreePath | None:
        """Return the path of the first of `keys` that has one."""
        for key in keys:
            if key in self._paths:
                self._paths.move_to_end(key)
                return self._paths[key]
        return None

    def store_path(self, key: Hashable, tree: PrefixTree, token_ids: Sequence[int]) -> None:
        """Copy from `tree` the longest prefix of `token_ids` that it has, and store it under `key`."""
        slots = _find_slots(tree, token_ids)
        if not slots:
            return
        if key in self._paths:
            self._token_count -= self._paths.pop(key).cache.length
        self._paths[key] = TreePath(list(token_ids[: len(slots)]), tree.cache.select_paths([slots])[0])
        self._token_count += len(slots)
        while self._token_count > self._token_limit and len(self._paths) > 1:
            self._token_count -= self._paths.popitem(last=False)[1].cache.length
