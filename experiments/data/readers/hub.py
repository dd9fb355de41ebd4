"""Reads a hub set or a local directory through the `datasets` library."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from experiments.data.readers.raw_record import RawRecord
from experiments.data.task import Task
from recontext.errors import InputError

_SAVE_TO_DISK_FILES = ("dataset_dict.json", "state.json")


def read_hub_records(task: Task, source: str) -> Iterator[RawRecord]:
    """Yield the rows of `task.split` of `source`, which is a hub set's name or a directory."""
    if task.encoding and not (task.document or task.filler):
        raise InputError(f"encoding is for files, and {task.data} is a hub set or a directory. Remove encoding.")
    try:
        splits = _load_splits(task, source)
        split = _select_split(task, splits)
        for index, row in enumerate(splits[split]):
            yield RawRecord(row, f"{task.data}, split {split}, row {index}")
    except InputError:
        raise
    except Exception as error:  # the library has no base class for a missing, gated, unreachable or broken set
        raise InputError(f"{task.data} is not a file, and did not load as a hub set: {error}") from error


def _load_splits(task: Task, source: str) -> Mapping[str, Any]:
    """Load `source`, and return its splits by name. With `task.limit`, a remote set is streamed."""
    try:
        import datasets
    except ImportError as error:
        raise InputError(
            f"{task.data} is not a file, and reading it as a hub set needs: pip install '.[hub]'"
        ) from error
    if any(Path(source, file_name).is_file() for file_name in _SAVE_TO_DISK_FILES):
        if task.subset:
            raise InputError(
                f"subset is {task.subset!r}, but save_to_disk wrote {task.data}, so it has none. Remove subset."
            )
        dataset = datasets.load_from_disk(source)
        return dataset if isinstance(dataset, Mapping) else {str(dataset.split or "train"): dataset}
    if task.limit is not None and not Path(source).is_dir():
        # Streaming needs the network. Without it, the call below opens a copy in the library's cache.
        with contextlib.suppress(Exception):
            return datasets.load_dataset(source, task.subset, streaming=True)
    return datasets.load_dataset(source, task.subset)


def _select_split(task: Task, splits: Mapping[str, Any]) -> str:
    if task.split is None and len(splits) == 1:
        return next(iter(splits))
    if task.split is None or task.split not in splits:
        raise InputError(f"split is {task.split!r}. Set split to one that {task.data} has: {', '.join(splits)}.")
    return task.split
