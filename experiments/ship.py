"""`python -m experiments.ship RUN DEST` copies a run for sharing: numbers only, reduced, and gzipped reproducibly."""

import argparse
import gzip
import hashlib
import io
import json
import re
import sys
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from experiments.record import Record
from experiments.report.figure_inputs import SENTENCE_FEATURES
from experiments.storage.array_files import write_array_file
from experiments.storage.array_reference import ArrayReference
from experiments.storage.lazy_arrays import LazyArrays, get_entries, get_references
from experiments.storage.manifest import FORMAT_VERSION, MANIFEST_FILENAME, Manifest, serialize_manifest
from experiments.storage.record_files import list_record_files
from experiments.storage.shards import has_missing_shards
from experiments.store import read_run
from paper_figs.ragged_arrays import to_nested_lists
from recontext.errors import InputError
from recontext.text.atomic import write_files_atomically

RECORDS_FILENAME = "records.jsonl.gz"

_ALL_LAYER_DECIMALS = {"unembed_first": 4, "null_unembed_first": 4, "lens_logprob": 3}
"""The alignment arrays that keep all their layers, with their number of decimals."""
_LAST_LAYER_DECIMALS = 4
_METRIC_DIGITS = 6
_METRIC_TOLERANCE = 6e-7
_TEXT_TAGS = ("matched", "skipped")
"""The string tags that are kept, because their values never come from the dataset."""
# A directory's name may hold spaces or an equals sign, but not both, which would be the next option of a label.
_DIRECTORY = r"""(?>(?:[^/\\\s]+|[^/\\\s=](?:(?![,;] )[^/\\=\n])*)(?<![\s=,;:'"(\[])[/\\]+)"""
_ROOT = r"(?:file://)?(?:~[\w.-]*|\.\.?|[A-Za-z]:)?(?:/|\\+)"
_DATA_FILE = r"[\w.-]+\.(?:jsonl?|ndjson|csv|tsv|gz|txt|md|toml|py|pt|safetensors)\b"
_DIRECTORIES = re.compile(
    rf"""(?<![\w/\\.~]){_ROOT}{_DIRECTORY}+(?=[.@+~-]*\w)       # /home/ann/ in /home/ann/model
       | (?<![\w/\\.~-])(?:[\w.-]+[/\\])+(?={_DATA_FILE})        # data/ in data/nq.jsonl, but not org/ in org/model
    """,
    re.VERBOSE,
)


def ship(run_directory: Path, destination: Path) -> int:
    """Write a copy of a run that has no text from its data and no directory names.

    Args:
        run_directory: The run to copy.
        destination: The directory of the copy. It may hold an earlier copy of the same run, which is replaced.

    Returns:
        The size of the copy in bytes.

    Raises:
        InputError: If the run is empty or lacks shards, an array file is damaged, or the copy would merge records or
            replace other results.
    """
    run = read_run(run_directory)
    if destination.resolve() == run_directory.resolve():
        raise InputError(f"The copy would replace the run in {run_directory}. Choose another destination.")
    if not run.manifest.planned and has_missing_shards(list_record_files(run_directory)):
        raise InputError(
            f"{run_directory} holds only some of its run's shards, and the copy would hide that. Add the others first."
        )
    records = sorted(run.load_records(reduce_record), key=attrgetter("key"))
    if not records:
        raise InputError(f"There are no records in {run_directory}.")
    if len({record.key for record in records}) < len(records):
        raise InputError(
            f"Two models or methods in {run_directory} differ only in their directories, which a copy omits."
        )
    _check_destination(destination, records)
    array_file_sizes = _copy_array_files(records, destination)
    manifest = _reduce_manifest(run.manifest)
    if array_file_sizes:
        manifest.format_version = FORMAT_VERSION
    contents = {
        # The manifest is renamed first, so that records are never under a format that is too old for them.
        destination / MANIFEST_FILENAME: serialize_manifest(manifest).encode(),
        destination / RECORDS_FILENAME: _compress_records(records),
    }
    write_files_atomically(contents)
    return sum(map(len, contents.values())) + sum(array_file_sizes.values())


def _copy_array_files(records: Sequence[Record], destination: Path) -> dict[str, int]:
    """Write the array files of `records` to `destination`, and return their sizes by name.

    Each record gets its new references as JSON data. Files are encoded again, so they hold only verified arrays.
    """
    file_sizes: dict[str, int] = {}
    for record in records:
        if arrays := {name: record.arrays[name] for name in get_references(record.arrays)}:
            references = write_array_file(destination, arrays)
            file_sizes |= {reference.filename: reference.file_bytes for reference in references.values()}
            stored_references = {name: reference.to_json() for name, reference in references.items()}
            record.arrays = {**get_entries(record.arrays), **stored_references}
    return file_sizes


def strip_directories(value: Any) -> Any:
    """Return `value` with each path, in keys too, reduced to its last component. The texts of a wording are kept."""
    if isinstance(value, dict):
        return {
            strip_directories(key): member if _is_wording(key, member) else strip_directories(member)
            for key, member in value.items()
        }
    if isinstance(value, list):
        return list(map(strip_directories, value))
    if not isinstance(value, str) or not _DIRECTORIES.search(value):
        return value
    return _DIRECTORIES.sub("", value).rstrip("/\\")


def _is_wording(key: str, value: Any) -> bool:
    return key.endswith("wording") and isinstance(value, dict)


def hash_identifier(identifier: str) -> str:
    """Return a hash of `identifier`, which may be text from a dataset. The hash is the same in every run."""
    return hashlib.sha256(identifier.encode(errors="surrogatepass")).hexdigest()[:12]


def reduce_record(record: Record) -> Record:
    """Return a copy of `record` with hashed ids, rounded numbers, and no texts or directory names."""
    reduced = Record(
        model=strip_directories(record.model),
        task=strip_directories(record.task),
        item=hash_identifier(record.item),
        method=strip_directories(record.method),
        role=record.role,
        name=strip_directories(record.name),
        options=strip_directories(record.options),
        arm=strip_directories(record.arm),
        document=record.document and hash_identifier(record.document),
        cluster=hash_identifier(record.cluster),
        kind=record.kind,
        tags=_reduce_tags(record.tags),
        metrics={name: _round_metric(value) for name, value in record.metrics.items()},
        revision=record.revision,
    )
    if record.failed:
        reduced.error = "failed"
    elif record.name != SENTENCE_FEATURES:
        reduced.arrays = _select_numeric_arrays(record.arrays)
        reduced.axes = {name: axes for name, axes in record.axes.items() if name in reduced.arrays}
        if (record.role, record.name) == ("probe", "alignment"):
            _reduce_alignment_arrays(reduced)
    return reduced


def _select_numeric_arrays(arrays: Mapping[str, Any]) -> MutableMapping[str, Any]:
    """Return the `arrays` that hold only numbers, without reading an array file."""
    entries = get_entries(arrays)
    numeric = {
        name: entry for name, entry in entries.items() if isinstance(entry, ArrayReference) or _is_numeric(entry)
    }
    return LazyArrays(arrays.run_directory, numeric) if isinstance(arrays, LazyArrays) else numeric


def _reduce_tags(tags: dict[str, Any]) -> dict[str, Any]:
    reduced = {}
    for name, value in tags.items():
        if _is_numeric(value) or name in _TEXT_TAGS:
            reduced[name] = strip_directories(value)
        elif name == "pair":
            reduced[name] = hash_identifier(str(value))
    return reduced


def _reduce_alignment_arrays(record: Record) -> None:
    """Round each [round, layer] array in place, and keep only the last layer of most."""
    record.arrays = {name: to_nested_lists(table) for name, table in record.arrays.items()}
    for name, table in record.arrays.items():
        if name not in _ALL_LAYER_DECIMALS:
            table = [row[-1:] for row in table]
            record.axes[name] = ["round", "last_layer"]
        record.arrays[name] = _round_values(table, _ALL_LAYER_DECIMALS.get(name, _LAST_LAYER_DECIMALS))


def _round_values(value: Any, decimals: int) -> Any:
    if isinstance(value, list):
        return [_round_values(element, decimals) for element in value]
    return round(value, decimals) if isinstance(value, float) else value


def _round_metric(value: float | None) -> float | None:
    """Round to six decimals, or to six significant digits where that is more precise."""
    if not isinstance(value, float):
        return value
    return round(value, _METRIC_DIGITS) if abs(value) >= 0.1 else float(f"{value:.{_METRIC_DIGITS}g}")


def _is_numeric(value: Any) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, list) else isinstance(value, int | float | None)


def _reduce_manifest(manifest: Manifest) -> Manifest:
    reduced = Manifest.model_validate(strip_directories(manifest.to_json()))
    for part, original_part in zip(reduced.planned, manifest.planned, strict=True):
        part.items = list(map(hash_identifier, original_part.items))
    return reduced


def _compress_records(records: Sequence[Record]) -> bytes:
    """Return gzipped JSON lines whose bytes do not depend on the time or on the order of keys."""
    buffer = io.BytesIO()
    with gzip.GzipFile(fileobj=buffer, mode="wb", mtime=0) as file:
        for record in records:
            file.write(json.dumps(dict(record), separators=(",", ":"), sort_keys=True).encode() + b"\n")
    return buffer.getvalue()


def _check_destination(destination: Path, records: Sequence[Record]) -> None:
    """Raise InputError unless `records` contain every result in `destination`, so that replacing it loses nothing."""
    paths = list_record_files(destination)
    has_manifest = (destination / MANIFEST_FILENAME).exists()
    for path in paths:
        if path.name != RECORDS_FILENAME or not has_manifest:
            raise InputError(f"{destination} holds other records ({path.name}). Choose another destination.")
    if not has_manifest:
        return
    new_records = {record.key: record for record in records}
    stored_results = [record for record in read_run(destination).records() if not record.failed]
    if not paths or not all(_is_preserved(record, new_records.get(record.key)) for record in stored_results):
        raise InputError(f"{destination} holds another run, which the copy would replace. Choose another destination.")


def _is_preserved(stored: Record, new: Record | None) -> bool:
    """Return whether `new` holds the result `stored`. A stored metric with at most six decimals may be rounded."""
    if new is None or new.metrics.keys() != stored.metrics.keys() or replace(new, metrics=stored.metrics) != stored:
        return False
    for name, stored_value in stored.metrics.items():
        new_value = new.metrics[name]
        if stored_value is None or new_value is None or stored_value != round(stored_value, _METRIC_DIGITS):
            if stored_value != new_value:
                return False
        elif abs(stored_value - new_value) > _METRIC_TOLERANCE:
            return False
    return True


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command with `arguments`, which default to the command line."""
    parser = argparse.ArgumentParser(prog="python -m experiments.ship", description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("destination", type=Path)
    options = parser.parse_args(arguments)
    try:
        byte_count = ship(options.run, options.destination)
    except (InputError, OSError) as error:
        sys.exit(f"Error: {error}")
    print(f"Wrote {options.destination} ({byte_count / 1000:,.0f} kB)")


if __name__ == "__main__":
    main()
