"""Convert the nested lists of records to arrays, whose shapes may differ between items."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np


@runtime_checkable
class _LazyArrays(Protocol):
    def get_stored_shape(self, name: str) -> tuple[int, ...] | None:
        """Return the shape of the array `name` without reading it, or None if it is not in a file."""


def get_array_shape(arrays: Mapping[str, Any], name: str) -> tuple[int, ...] | None:
    """Return the shape of `arrays[name]` without reading a file, or None if it is ragged or not numeric."""
    if isinstance(arrays, _LazyArrays) and (shape := arrays.get_stored_shape(name)) is not None:
        return shape
    array = to_float_array(arrays[name])
    return None if array is None else array.shape


def to_nested_lists(values: Any) -> Any:
    """Return an array as a record's JSON holds it: as nested lists, with None for a value that is not finite."""
    if not isinstance(values, np.ndarray):
        return values
    elements = values.astype(object)
    elements[~np.isfinite(values)] = None
    return elements.tolist()


def to_float_array(values: Any) -> np.ndarray | None:
    """Convert nested lists to an array, with None as NaN. Return None if `values` is ragged or not numeric."""
    try:
        return np.asarray(values, dtype=float)
    except (TypeError, ValueError, OverflowError):
        return None


def get_axis_names(array_name: str, declared_axes: Mapping[str, Sequence[str]], axis_count: int) -> list[str]:
    """Return the axis names of `array_name` in `declared_axes`, or numbered names unless there are `axis_count`."""
    names = declared_axes.get(array_name, ())
    if len(names) == axis_count:
        return list(names)
    return [f"{array_name}_{index}" for index in range(axis_count)]


def compute_enclosing_shape(array_shapes: Iterable[tuple[int, ...]]) -> tuple[int, ...] | None:
    """Compute the smallest shape that contains each of `array_shapes`, or None if their numbers of axes differ."""
    shapes = set(array_shapes)
    if len({len(shape) for shape in shapes}) != 1:
        return None
    return tuple(max(sizes) for sizes in zip(*shapes, strict=True))


def get_leading_slices(array: np.ndarray) -> tuple[slice, ...]:
    """Return the index of the region that `array` occupies in a larger array that is padded at the end."""
    return tuple(slice(size) for size in array.shape)


def stack_padded(arrays: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Pad each of `arrays` to `shape` with NaN, and stack them to [len(arrays), *shape]."""
    stacked = np.full((len(arrays), *shape), np.nan)
    for index, array in enumerate(arrays):
        stacked[index][get_leading_slices(array)] = array
    return stacked
