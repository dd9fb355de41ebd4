"""Stack one array of many records for xarray. If any of them is in an array file, the stack is read on demand."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from xarray.backends import BackendArray
from xarray.core import indexing

from experiments.storage.array_reference import ArrayReference
from experiments.storage.lazy_arrays import get_entries
from paper_figs.ragged_arrays import get_leading_slices

ArraysByIndex = Mapping[tuple[int, ...], Mapping[str, Any]]
"""Each record's `arrays`, by the record's index on the leading axes. Those in memory are float64 NumPy arrays."""


def stack_arrays(sources: ArraysByIndex, name: str, record_shape: tuple[int, ...], array_shape: tuple[int, ...]) -> Any:
    """Return the data of an xarray variable, [*record_shape, *array_shape], of the array `name` in `sources`."""
    stack = _ArrayStack(sources, name, record_shape, array_shape)
    if not any(isinstance(get_entries(arrays)[name], ArrayReference) for arrays in sources.values()):
        return stack.read_selection((slice(None),) * len(stack.shape))
    # These are the wrappers of `xarray.open_dataset`: a variable is read once, and an assignment changes no file.
    lazy_stack: Any = indexing.LazilyIndexedArray(stack)
    return indexing.MemoryCachedArray(indexing.CopyOnWriteArray(lazy_stack))


class _ArrayStack(BackendArray):
    """An xarray backend array that reads only the selected records, and pads with NaN."""

    def __init__(
        self, sources: ArraysByIndex, name: str, record_shape: tuple[int, ...], array_shape: tuple[int, ...]
    ) -> None:
        self._sources = sources
        self._name = name
        self._record_shape = record_shape
        self._array_shape = array_shape
        self.shape = (*record_shape, *array_shape)
        self.dtype = self._resolve_dtype()

    def _resolve_dtype(self) -> np.dtype:
        """Return the dtype of the array files if it holds every value and any padding exactly, and else float64."""
        entries = [get_entries(arrays)[self._name] for arrays in self._sources.values()]
        stored_dtypes = {entry.dtype for entry in entries if isinstance(entry, ArrayReference)}
        dtype = np.result_type(*stored_dtypes or [float])
        needs_padding = len(entries) < np.prod(self._record_shape) or any(
            entry.shape != self._array_shape for entry in entries
        )
        with np.errstate(over="ignore", invalid="ignore"):
            is_exact = all(
                np.array_equal(entry.astype(dtype), entry, equal_nan=True)
                for entry in entries
                if isinstance(entry, np.ndarray)
            )
        return dtype if is_exact and (dtype.kind == "f" or not needs_padding) else np.dtype(float)

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self.read_selection)

    def read_selection(self, key: tuple[Any, ...]) -> np.ndarray:
        """Read the outer selection `key`, which has an integer, a slice or an index array for each axis."""
        record_axis_count = len(self._record_shape)
        indices = [np.arange(size)[axis_key] for size, axis_key in zip(self.shape, key, strict=True)]
        record_indices = [np.atleast_1d(axis_indices).tolist() for axis_indices in indices[:record_axis_count]]
        selected_shape = [len(axis_indices) for axis_indices in indices[record_axis_count:] if axis_indices.ndim]
        rows = list(itertools.product(*record_indices))
        result = np.empty((len(rows), *selected_shape), self.dtype)
        for row, record_index in enumerate(rows):
            has_array = record_index in self._sources
            result[row] = self._read_record(record_index, key[record_axis_count:]) if has_array else np.nan
        return result.reshape([len(axis_indices) for axis_indices in indices if axis_indices.ndim])

    def _read_record(self, record_index: tuple[int, ...], key: tuple[Any, ...]) -> np.ndarray:
        array: np.ndarray = self._sources[record_index][self._name]
        if array.shape != self._array_shape:
            padded = np.full(self._array_shape, np.nan, self.dtype)
            padded[get_leading_slices(array)] = array
            array = padded
        for axis in reversed(range(len(key))):  # An integer removes its axis, which renumbers the later ones.
            array = array[(*[slice(None)] * axis, key[axis])]
        return array
