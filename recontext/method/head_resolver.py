"""Resolve a recipe's `heads` on one model."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from platformdirs import user_cache_path

from recontext.engine import Head, HookedModel, suspend_torch_hooks
from recontext.errors import InputError
from recontext.immutable import FrozenList
from recontext.method.head_profiling import profile_heads
from recontext.method.head_set import HeadSet, find_bundled_head_set, validate_model_heads
from recontext.text.item import Item


class HeadResolver:
    """Find, profile and validate the heads of one model.

    Args:
        model: The model.
        generate_items: Takes a seed, and returns the items on which to profile a model that has no head set.
    """

    def __init__(self, model: HookedModel, generate_items: Callable[[int], Iterable[Item]]) -> None:
        self._model = model
        self._generate_items = generate_items
        self.assigned: HeadSet | None = None
        """The user's head set, which overrides the bundled and profiled ones."""
        self._bundled_by_fingerprint: dict[str, HeadSet | None] = {}
        self._profiled_by_cache_key: dict[str, HeadSet] = {}

    def get_default_head_set(self) -> HeadSet:
        """Return the first that exists of the assigned set, the set bundled for these weights, and a profiled set."""
        if self.assigned is not None:
            return self.assigned
        fingerprint = self._model.fingerprint
        if fingerprint not in self._bundled_by_fingerprint:
            self._bundled_by_fingerprint[fingerprint] = find_bundled_head_set(self._model)
        return self._bundled_by_fingerprint[fingerprint] or self.get_profiled_head_set()

    def get_profiled_head_set(self) -> HeadSet:
        """Return the profile of the model without any hooks, from the user's cache directory if it is there."""
        with self._model.without_hooks():
            cache_key = replace(self._model.identity, training=False, torch_hooks={}).cache_key
        if cache_key not in self._profiled_by_cache_key:
            path = user_cache_path("recontext-lab") / "heads" / f"{cache_key}.json"
            self._profiled_by_cache_key[cache_key] = self._load_or_profile(path)
        return self._profiled_by_cache_key[cache_key]

    def _load_or_profile(self, path: Path) -> HeadSet:
        with suppress(InputError):  # The file is missing, unreadable or damaged.
            return HeadSet.load(path)
        with suspend_torch_hooks(self._model.model):
            head_set = profile_heads(self._model, self._generate_items)
        with suppress(OSError):  # With a read-only cache directory, the next process profiles again.
            head_set.save(path)
        return head_set

    def resolve_heads(self, heads: Sequence[Head] | HeadSet | None) -> Sequence[Head]:
        """Return `heads`, or the default set for None, as read-only (layer, head) pairs.

        Raises:
            InputError: `heads` is a set for other weights, or has a head that the model does not.
        """
        if heads is None:
            heads = self.get_default_head_set()
        if isinstance(heads, HeadSet):
            heads.validate_model(self._model)
            heads = heads.heads
        validate_model_heads(self._model, heads)
        return FrozenList((layer, head) for layer, head in heads)
