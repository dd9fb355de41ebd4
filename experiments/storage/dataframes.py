"""Convert a run's records to a pandas DataFrame, and their arrays to an xarray Dataset."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from experiments.record import KEY_FIELDS, Record
from experiments.storage.lazy_arrays import get_entries, get_references
from experiments.storage.stacked_arrays import stack_arrays
from paper_figs.ragged_arrays import compute_enclosing_shape, get_axis_names, to_float_array
from recontext.errors import InputError

_LEADING_COLUMNS = (*KEY_FIELDS, "role", "name", "arm", "document", "cluster", "kind")
_TRAILING_COLUMNS = ("output", "error")


def build_dataframe(records: Sequence[Record]) -> pd.DataFrame:
    """Return one row for each of `records`. See `Run.to_pandas`."""
    used_names = {*_LEADING_COLUMNS, *_TRAILING_COLUMNS}
    frames: dict[str, Any] = {}
    for field in ("metrics", "tags", "options"):  # In a name collision, the earlier field keeps the unprefixed name.
        frame = pd.DataFrame([record[field] for record in records], dtype=float if field == "metrics" else None)
        frames[field] = frame.rename(columns={name: f"{field}.{name}" for name in used_names})
        used_names.update(frames[field].columns)
    leading = pd.DataFrame({name: [record[name] for record in records] for name in _LEADING_COLUMNS})
    trailing = pd.DataFrame({name: [record[name] for record in records] for name in _TRAILING_COLUMNS})
    return pd.concat([leading, frames["options"], frames["tags"], frames["metrics"], trailing], axis=1)


def build_dataset(all_records: Iterable[Record], name: str) -> xr.Dataset:
    """Return the arrays of the records whose name or label is `name`. See `Run.to_xarray`."""
    records = _select_records(all_records, name)
    record_axes = _get_record_axes(records)
    record_indices = [pd.factorize(pd.Series(values))[0] for values in record_axes.values()]
    coordinates: dict[str, Any] = {axis: list(dict.fromkeys(values)) for axis, values in record_axes.items()}
    record_shape = tuple(map(len, coordinates.values()))

    clusters = {(record.task, record.item): record.cluster for record in records}
    coordinates["item"] = [item_id for _, item_id in clusters]
    coordinates["task"] = ("item", [task for task, _ in clusters])
    coordinates["cluster"] = ("item", list(clusters.values()))

    array_names = list(dict.fromkeys(array_name for record in records for array_name in record.arrays))
    array_axes, axis_sizes = _resolve_array_axes(records, array_names, reserved_names={*coordinates, *array_names})
    variables = {}
    for array_name, axes in array_axes.items():
        sources = {
            tuple(index): record.arrays
            for record, *index in zip(records, *record_indices, strict=True)
            if array_name in record.arrays
        }
        stacked = stack_arrays(sources, array_name, record_shape, tuple(axis_sizes[axis] for axis in axes))
        variable_name = f"arrays.{array_name}" if array_name in coordinates else array_name
        variables[variable_name] = ([*record_axes, *axes], stacked)
    coordinates |= {axis: np.arange(size) for axis, size in axis_sizes.items()}
    return xr.Dataset(variables, coordinates)


def _select_records(records: Iterable[Record], name: str) -> list[Record]:
    """Return the records of `name` that have arrays. Lists become NumPy arrays at once, at a quarter of the memory."""
    selected = []
    other_names = set()
    for record in records:
        if record.failed or not record.arrays:
            continue
        if name not in (record.name, record.method):
            other_names.add(record.name)
            continue
        references = get_references(record.arrays)
        for array_name in [array_name for array_name in record.arrays if array_name not in references]:
            record.arrays[array_name] = to_float_array(record.arrays[array_name])
            if record.arrays[array_name] is None:
                raise InputError(f"The array {array_name} of item {record.item} is not a rectangular array of numbers.")
        selected.append(record)
    if not selected:
        available = ", ".join(sorted(other_names)) or "none"
        raise InputError(f"No record of {name!r} has arrays. Names with arrays: {available}.")
    return selected


def _get_record_axes(records: Sequence[Record]) -> dict[str, list[Any]]:
    """Return the axes that index the records, with each record's coordinate on them."""
    axes: dict[str, list[Any]] = {
        "model": [record.model for record in records],
        "item": [(record.task, record.item) for record in records],
    }
    arms = [record.arm for record in records]
    labels = [record.method for record in records]
    if None not in arms and len(set(arms)) == len(set(labels)):
        axes["arm"] = arms
    elif len(set(labels)) > 1:
        axes["method"] = labels
    return axes


def _resolve_array_axes(
    records: Sequence[Record], array_names: list[str], reserved_names: set[str]
) -> tuple[dict[str, list[str]], dict[str, int]]:
    """Return the axis names of each array, and the maximum size of each axis. A name in use gets an underscore."""
    array_axes: dict[str, list[str]] = {}
    axis_sizes: dict[str, int] = {}
    for array_name in array_names:
        matches = [record for record in records if array_name in record.arrays]
        shape = compute_enclosing_shape([get_entries(record.arrays)[array_name].shape for record in matches])
        if shape is None:
            raise InputError(f"The array {array_name} has more axes in some records than in others.")
        axes = array_axes[array_name] = []
        for axis, size in zip(get_axis_names(array_name, matches[0].axes, len(shape)), shape, strict=True):
            while axis in reserved_names or axis in axes:
                axis += "_"
            axes.append(axis)
            axis_sizes[axis] = max(size, axis_sizes.get(axis, 0))
    return array_axes, axis_sizes
