"""Write one shard of a run: durable appends to its record file, and locked updates of run.json."""

import json
import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from filelock import FileLock

from experiments.record import Record, RecordKey, to_json_value
from experiments.storage.array_reference import is_stored_reference
from experiments.storage.expected_records import PlannedPart, add_part, filter_labels
from experiments.storage.manifest import (
    FORMAT_VERSION,
    MANIFEST_FILENAME,
    Manifest,
    create_manifest,
    read_manifest,
    sync_directory,
    write_manifest,
)
from experiments.storage.migration_v1 import RecordParser, upgrade_manifest
from experiments.storage.pins import PinKey, Pins, Scope
from experiments.storage.record_files import list_record_files, repair_partial_last_line
from experiments.storage.run_reader import Run, read_run
from experiments.storage.settings_diff import diff_settings, make_settings_mismatch_error
from experiments.storage.shards import Shard, find_active_shards, format_shard_name, has_overlap, parse_shard
from recontext.errors import InputError

if TYPE_CHECKING:
    import numpy as np

_LOCK_DIRECTORY = ".locks"
_MANIFEST_LOCK = "folder.lock"  # Earlier releases lock the same file.


class RunWriter:
    """A context manager that starts or resumes one shard of a run.

    Args:
        run_directory: The directory of the run, which is created if it does not exist.
        settings: All values that change the records. A resumed run must have the stored values.
        shard: The index of this writer's shard, and the number of shards.
        extensible_keys: The keys of `settings` that may differ from the stored values. They are stored only by
            `update_settings`, which the caller calls after its own checks have passed.

    Raises:
        InputError: On entry, if the directory holds a different run or files that would be read as records, or if
            another process is writing an overlapping shard.
    """

    def __init__(
        self,
        run_directory: str | Path,
        settings: Mapping[str, Any],
        shard: Shard = (0, 1),
        extensible_keys: Collection[str] = (),
    ) -> None:
        self.directory = Path(run_directory)
        self.settings = to_json_value(settings)
        self.shard = parse_shard(f"{shard[0]}/{shard[1]}")
        self.done: set[RecordKey] = set()
        """The keys that have a result, in any shard. Failed keys are excluded, so that they are retried."""
        self.damaged: set[RecordKey] = set()
        """The keys whose result has lost its array file. They are excluded from `done` too."""
        self._extensible_keys = extensible_keys
        self._lock_directory = self.directory / _LOCK_DIRECTORY
        self._has_written = False
        self._has_array_files = False

    @property
    def result_keys(self) -> set[RecordKey]:
        """The keys whose metrics a report counts: `done` and `damaged`."""
        return self.done | self.damaged

    def __enter__(self) -> Self:
        shard_name = format_shard_name(self.shard)
        path = self.directory / f"records-{shard_name}.jsonl"
        with ExitStack() as stack, self._translate_os_errors():
            self._check_directory()
            self._lock_directory.mkdir(parents=True, exist_ok=True)
            with self._lock_manifest():
                self._check_shard_overlap()
                stack.enter_context(FileLock(self._lock_directory / f"{shard_name}.lock", timeout=0))
                run = self._open_run()
                self._file = stack.enter_context(path.open("ab", buffering=0))
                sync_directory(self.directory)
            self._parse_record = RecordParser(run.manifest)
            # Read before repairing, so that a corrupt file is reported unmodified.
            is_intact = run.check_array_files()
            self.done = {key for key in is_intact if is_intact[key]}
            self.damaged = is_intact.keys() - self.done
            repair_partial_last_line(path)
            self._resources = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    def read_pins(self) -> Pins:
        """Return the pins in run.json, including those that other shards have added."""
        return read_manifest(self.directory).pinned

    def pin(self, key: str | PinKey, value: Any, replace: bool = False) -> None:
        """Store a value that is known only after the run has started, such as a model's revision.

        Args:
            key: A string, whose value can never change, or a `PinKey`, whose value may change while no result is in
                its scope.
            value: JSON data.
            replace: Overwrite the stored value in any case.

        Raises:
            InputError: If `key` has a different stored value that may not change.
        """
        pin_key = PinKey.parse(key) if isinstance(key, str) else key
        value = to_json_value(value)
        with self._edit_manifest() as manifest:
            if pin_key in manifest.pinned and not replace:
                changes = diff_settings({pin_key.text: manifest.pinned[pin_key]}, {pin_key.text: value})
                if changes and (isinstance(key, str) or self.has_dependent_results(key.scope)):
                    raise make_settings_mismatch_error(self.directory, changes)
            manifest.pinned[pin_key] = value

    def has_dependent_results(self, scope: Scope) -> bool:
        """Return whether a result is in `scope`, or another writer is active and may be about to add one."""
        if set(find_active_shards(self._lock_directory)) - {self.shard}:
            return True
        scope_model, scope_task, scope_label = scope
        return any(
            scope_model in (None, model) and scope_task in (None, task) and scope_label in (None, label)
            for model, task, _, label in read_run(self.directory).read_result_keys()
        )

    def update_settings(self, settings: Mapping[str, Any]) -> None:
        """Replace the stored settings with `settings`, those of the extended run."""
        self.settings = to_json_value(settings)
        with self._edit_manifest() as manifest:
            upgrade_manifest(manifest)
            manifest.settings = self.settings

    def plan(self, model: str, task: str, item_ids: Sequence[str], labels: Sequence[str]) -> None:
        """Declare the records that the run will hold, so that a report can tell whether it is complete.

        Args:
            model: The label of the model.
            task: The name of the task.
            item_ids: The items of the entire run, not only of this shard.
            labels: The labels under which each item gets a record.
        """
        part = PlannedPart(model=model, task=task, items=list(item_ids), labels=list(labels))
        with self._edit_manifest() as manifest:
            upgrade_manifest(manifest)
            manifest.planned = add_part(manifest.planned, part)

    def prune_plan(self) -> None:
        """Remove each planned (model, task, label) that has no result, such as a mistyped model."""
        with self._edit_manifest() as manifest:
            if manifest.planned:
                with_results = {(model, task, label) for model, task, _, label in self.result_keys}
                manifest.planned = filter_labels(manifest.planned, with_results)

    def write(self, records: Iterable[Mapping[str, Any]]) -> None:
        """Append records. They are all on disk when this returns, and none is if it raises.

        Args:
            records: `Record` objects, or dicts with their fields. An array may be nested lists, a NumPy array or a
                tensor. Large ones are written to array files, before the records that refer to them.

        Raises:
            ValueError: If a field has the wrong type.
            InputError: If the file cannot be written.
        """
        batch = [self._prepare_record(record) for record in records]
        lines = [json.dumps(dict(record), separators=(",", ":")) + "\n" for record in batch]
        if batch and not self._has_written:
            with self._edit_manifest() as manifest:
                upgrade_manifest(manifest)
                manifest.add_current_software()
            self._has_written = True
        with self._translate_os_errors():
            self._append_bytes("".join(lines).encode())
        for record in batch:
            self.damaged.discard(record.key)
            if record.failed:
                self.done.discard(record.key)
            else:
                self.done.add(record.key)

    def _prepare_record(self, fields: Mapping[str, Any]) -> Record:
        """Return `fields` as the record to append, after writing its large arrays to their file."""
        if not fields.get("arrays") or not isinstance(fields["arrays"], Mapping):
            return self._normalize_record(fields)
        from experiments.storage.array_files import select_large_arrays  # Commands that only read need no NumPy.

        arrays = {str(name): values for name, values in fields["arrays"].items()}
        large_arrays = select_large_arrays(arrays)
        record = self._normalize_record({**fields, "arrays": arrays | dict.fromkeys(large_arrays)})
        for name, value in record.arrays.items():
            if is_stored_reference(value):
                raise ValueError(f"the array {name} is a reference to a file. Read its record with read_run.")
        if large_arrays:
            record.arrays.update(self._write_array_file(large_arrays))
        return record

    def _write_array_file(self, arrays: Mapping[str, "np.ndarray"]) -> dict[str, Any]:
        """Write `arrays`, and return their references as JSON data. The run gets the format that has array files."""
        from experiments.storage.array_files import write_array_file

        with self._translate_os_errors():
            references = write_array_file(self.directory, arrays)
        if not self._has_array_files:
            with self._edit_manifest() as manifest:
                upgrade_manifest(manifest)
                manifest.format_version = FORMAT_VERSION
            self._has_array_files = True
        return {name: reference.to_json() for name, reference in references.items()}

    def _normalize_record(self, fields: Mapping[str, Any]) -> Record:
        """Return `fields` as a validated record of JSON data. An infinite metric makes it a failure."""
        record = self._parse_record(to_json_value(fields))
        for name, value in (fields.get("metrics") or {}).items():
            # Stored as null, an infinite value would be silently excluded from its mean.
            if value in (math.inf, -math.inf):
                record.error = f"{name} is infinite"
                break
        if record.failed:
            record.metrics = {}
        return record

    def _append_bytes(self, data: bytes) -> None:
        """Append and sync `data`, or else restore the file's original size."""
        original_size = os.fstat(self._file.fileno()).st_size
        try:
            while data:
                written_count = self._file.write(data)
                data = data[written_count:]
            os.fsync(self._file.fileno())
        except BaseException:
            with suppress(OSError):
                self._file.truncate(original_size)
            raise

    def _open_run(self) -> Run:
        """Create run.json if it is missing, and require the stored settings to match."""
        if not (self.directory / MANIFEST_FILENAME).exists():
            write_manifest(self.directory, create_manifest(self.settings))
        run = read_run(self.directory)
        changes = diff_settings(self._select_fixed(run.manifest.settings), self._select_fixed(self.settings))
        if changes:
            raise make_settings_mismatch_error(self.directory, changes)
        return run

    def _select_fixed(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in settings.items() if key not in self._extensible_keys}

    @contextmanager
    def _edit_manifest(self) -> Iterator[Manifest]:
        """Yield the manifest, read again since other shards change it too, and write it if the block changes it."""
        with self._translate_os_errors(), self._lock_manifest():
            manifest = read_manifest(self.directory)
            original = manifest.to_json()
            yield manifest
            if manifest.to_json() != original:
                write_manifest(self.directory, manifest)

    def _lock_manifest(self) -> FileLock:
        return FileLock(self._lock_directory / _MANIFEST_LOCK)

    @contextmanager
    def _translate_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.directory}: {error.strerror or error}. "
                "Finished records are stored. Fix the error and rerun the command to resume."
            ) from error

    def _check_directory(self) -> None:
        """Raise InputError if the directory has an invalid run.json, or has record files without a run.json."""
        if self.directory.exists() and not self.directory.is_dir():
            raise InputError(f"{self.directory} is a file. Give a directory for the run.")
        # List the files before checking for run.json, since another shard may be creating both right now.
        record_paths = list_record_files(self.directory)
        if (self.directory / MANIFEST_FILENAME).exists():
            read_manifest(self.directory)
        elif record_paths:
            raise InputError(
                f"{self.directory} is not a run directory, and its {record_paths[0].name} would be read as records. "
                "Choose another directory."
            )

    def _check_shard_overlap(self) -> None:
        for other in find_active_shards(self._lock_directory):
            if has_overlap(self.shard, other):
                overlap_note = "" if other == self.shard else f", which overlaps {self.shard[0]}/{self.shard[1]}"
                raise InputError(
                    f"Another process is writing shard {other[0]}/{other[1]} of {self.directory}{overlap_note}. "
                    "Wait for it, or stop it."
                )
