"""Array files: one safetensors file, named by its content, holds the large arrays of one record."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from experiments.numeric_arrays import MIN_BINARY_ELEMENTS, to_numeric_array
from experiments.storage.array_reference import ARRAY_DIRECTORY, DTYPES, ArrayReference, create_reference
from experiments.storage.manifest import sync_directory
from recontext.errors import InputError
from recontext.text.atomic import replace_atomically


def select_large_arrays(arrays: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Return the members of `arrays` that belong in an array file, as NumPy arrays, without copying them."""
    selected = {}
    for name, values in arrays.items():
        if isinstance(values, np.ma.MaskedArray):  # JSON stores a masked element as null.
            continue
        try:
            array = to_numeric_array(name, values, copy=False)
        except InputError:  # A user's writer may store any JSON value.
            continue
        if array.size >= MIN_BINARY_ELEMENTS and array.dtype.name in DTYPES:
            selected[name] = array
    return selected


def write_array_file(run_directory: Path, arrays: Mapping[str, np.ndarray]) -> dict[str, ArrayReference]:
    """Write `arrays` to one file, which is complete and synced when this returns, and return their references.

    Writers need no lock: files of the same name have the same bytes, and a rename replaces one atomically.

    Raises:
        OSError: If the file cannot be written.
    """
    # safetensors ignores strides, so it would store a transposed or sliced array with wrong values.
    arrays = {name: np.ascontiguousarray(array, array.dtype.name) for name, array in arrays.items()}
    checksums = {name: _compute_checksum(array) for name, array in arrays.items()}
    tensors = {checksums[name]: array for name, array in arrays.items()}
    filename = xxhash.xxh3_128_hexdigest("".join(sorted(tensors)).encode()) + ".safetensors"
    byte_count = _write_tensors(run_directory / ARRAY_DIRECTORY / filename, tensors)
    return {
        name: create_reference(
            filename, file_bytes=byte_count, checksum=checksums[name], dtype=array.dtype.name, shape=array.shape
        )
        for name, array in arrays.items()
    }


def _write_tensors(path: Path, tensors: dict[str, np.ndarray]) -> int:
    """Write and sync the safetensors file `path`, without following a symbolic link, and return its size."""
    if path.parent.is_symlink():
        raise OSError(f"{path.parent} is a symbolic link, and must be a directory")
    if not path.parent.is_dir():
        path.parent.mkdir(parents=True, exist_ok=True)
        sync_directory(path.parent.parent)
    if path.is_symlink():
        path.unlink(missing_ok=True)
    with replace_atomically(path) as temporary_path:
        try:
            save_file(tensors, temporary_path)
        except SafetensorError as error:  # It wraps the operating system's error, such as a full disk.
            raise OSError(str(error)) from error
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        byte_count = temporary_path.stat().st_size
    sync_directory(path.parent)
    return byte_count


def read_array(run_directory: Path, reference: ArrayReference) -> np.ndarray:
    """Read the array of `reference` into memory. Raise InputError if its file is missing or damaged."""
    path = reference.get_path(run_directory)
    if problem := reference.find_file_problem(run_directory):
        raise InputError(f"The array file {path} {problem}. Restore it, or resume the run to measure its item again.")
    hint = "Restore it, or delete it and resume the run to measure its item again."
    try:
        with safe_open(path, framework="numpy") as file:
            array: np.ndarray = file.get_tensor(reference.checksum)
    except (SafetensorError, OSError, TypeError) as error:  # TypeError: the file has a dtype that NumPy lacks.
        raise InputError(f"The array file {path} cannot be read: {error}. {hint}") from error
    description = array.dtype.name, array.shape, _compute_checksum(array)
    if description != (reference.dtype, reference.shape, reference.checksum):
        raise InputError(f"The array file {path} is damaged: it does not match its record's checksum. {hint}")
    return array


def _compute_checksum(array: np.ndarray) -> str:
    hasher = xxhash.xxh3_128(f"{array.dtype.name}{list(array.shape)}".encode())
    hasher.update(array.data)
    return hasher.hexdigest()
