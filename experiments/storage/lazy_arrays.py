"""The `arrays` of a stored record that has an array file. NumPy is imported only when an array is read."""

from collections.abc import Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any

from experiments.record import Record
from experiments.storage.array_reference import ArrayReference, is_stored_reference, parse_reference


class LazyArrays(MutableMapping[str, Any]):
    """Arrays by name. Each access to a large array reads it from its file, as a NumPy array, and nothing is cached.

    Args:
        run_directory: The run that has the array files.
        entries: By name, an `ArrayReference`, or the nested lists of a small array.
    """

    def __init__(self, run_directory: Path, entries: dict[str, Any]) -> None:
        self.run_directory = run_directory
        self.entries = entries

    def __getitem__(self, name: str) -> Any:
        from experiments.storage.array_files import read_array

        entry = self.entries[name]
        return read_array(self.run_directory, entry) if isinstance(entry, ArrayReference) else entry

    def __setitem__(self, name: str, values: Any) -> None:
        self.entries[name] = values

    def __delitem__(self, name: str) -> None:
        del self.entries[name]

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __eq__(self, other: object) -> bool:
        """Compare large arrays by their references, which include checksums, without reading them."""
        return self.entries == (other.entries if isinstance(other, LazyArrays) else other)

    def __repr__(self) -> str:
        return f"LazyArrays({self.entries!r})"

    def get_stored_shape(self, name: str) -> tuple[int, ...] | None:
        """Return the shape of the array `name` without reading it, or None if it is not in an array file."""
        entry = self.entries[name]
        return entry.shape if isinstance(entry, ArrayReference) else None


def attach_array_files(record: Record, run_directory: Path) -> Record:
    """Make the arrays of the parsed `record` lazy, if it has references. Raise ValueError for an invalid one."""
    if any(map(is_stored_reference, record.arrays.values())):
        entries = {
            name: parse_reference(name, value) if is_stored_reference(value) else value
            for name, value in record.arrays.items()
        }
        record.arrays = LazyArrays(run_directory, entries)
    return record


def get_entries(arrays: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return `arrays` with an `ArrayReference` for each array that is in a file. No file is read."""
    return arrays.entries if isinstance(arrays, LazyArrays) else arrays


def get_references(arrays: Mapping[str, Any]) -> dict[str, ArrayReference]:
    """Return the reference of each of `arrays` that is in a file."""
    return {name: entry for name, entry in get_entries(arrays).items() if isinstance(entry, ArrayReference)}


def has_intact_array_files(record: Record) -> bool:
    """Return whether each array file of `record` exists and has its stored size. Contents are not verified."""
    arrays = record.arrays
    if not isinstance(arrays, LazyArrays):
        return True
    references = {reference.filename: reference for reference in get_references(arrays).values()}
    return not any(reference.find_file_problem(arrays.run_directory) for reference in references.values())
