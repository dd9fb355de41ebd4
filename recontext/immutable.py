"""Read-only containers for state that several selectors, probes or methods share.

They subclass `list` and `dict`, so concatenation, comparison and JSON encoding work as for the built-in types.
"""

from typing import Any, NoReturn

import numpy as np


def _reject_mutation(self: object, *args: object, **kwargs: object) -> NoReturn:
    raise TypeError(
        f"This {type(self).__name__} is shared with other methods and is read-only. "
        "Modify a copy: use sorted(...), list(...) or dict(...)."
    )


class FrozenList[T](list[T]):
    """A list whose mutating methods raise TypeError. Slices, sums and copies are plain lists."""

    __slots__ = ()
    append = extend = insert = remove = pop = clear = sort = reverse = _reject_mutation
    __setitem__ = __delitem__ = __imul__ = _reject_mutation

    def __iadd__(self, other: Any) -> Any:  # type: ignore[misc]
        """Rebind the name to a new list, as `+=` does for a tuple."""
        return [*self, *other]

    def __reduce__(self) -> tuple[type, tuple[list[T]]]:
        return type(self), (list(self),)

    def __copy__(self) -> list[T]:
        return list(self)


class FrozenDict[K, V](dict[K, V]):
    """A dict whose mutating methods raise TypeError. Unions and copies are plain dicts."""

    __slots__ = ()
    pop = popitem = clear = update = setdefault = _reject_mutation
    __setitem__ = __delitem__ = _reject_mutation

    def __ior__(self, other: Any) -> Any:  # type: ignore[misc]
        """Rebind the name to a new dict."""
        return self | dict(other)

    def __reduce__(self) -> tuple[type, tuple[dict[K, V]]]:
        return type(self), (dict(self),)

    def __copy__(self) -> dict[K, V]:
        return dict(self)


def freeze(value: Any) -> Any:
    """Return a read-only equivalent of nested lists, tuples, dicts, sets and NumPy arrays. Other types pass through."""
    if isinstance(value, np.ndarray):
        view = value.view()
        view.flags.writeable = False
        return view
    if type(value) is list:
        return FrozenList(map(freeze, value))
    if type(value) is tuple:
        return tuple(map(freeze, value))
    if type(value) is dict:
        return FrozenDict({key: freeze(member) for key, member in value.items()})
    return frozenset(value) if type(value) is set else value
