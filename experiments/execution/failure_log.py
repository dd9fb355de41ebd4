"""Report the failed items of one model: the first few on stderr, and their tracebacks in the shard's log file."""

import sys
from collections.abc import Iterable

from experiments.record import Record
from experiments.storage.shards import format_shard_name
from experiments.store import RunWriter
from probes.measurement import Measurement
from recontext.text.item import Item

_MAX_PRINTED_FAILURES = 3


class FailureLog:
    """The failures of the model `model_label` in the shard of `run`."""

    def __init__(self, run: RunWriter, model_label: str) -> None:
        self._path = run.directory / f"errors-{format_shard_name(run.shard)}.log"
        self._model_label = model_label
        self._failed_item_ids: set[str] = set()
        self._logged_tracebacks: set[str] = set()

    def start_job(self) -> None:
        """Reset the count of failed items."""
        self._failed_item_ids = set()

    def log_traceback(self, item: Item, failure: Measurement) -> None:
        """Append the traceback of `failure` to the log file, unless an earlier item had the same one."""
        if failure.trace and failure.trace not in self._logged_tracebacks:
            self._logged_tracebacks.add(failure.trace)
            with self._path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(f"{failure.method} on item {item.id}, with {self._model_label}:\n{failure.trace}\n")

    def count_failures(self, records: Iterable[Record]) -> None:
        """Count the items with a failure in `records`, and print the errors of the job's first few."""
        for record in records:
            if record.failed and record.item not in self._failed_item_ids:
                self._failed_item_ids.add(record.item)
                if len(self._failed_item_ids) <= _MAX_PRINTED_FAILURES:
                    print(f"{record.method} failed on item {record.item}: {record.error}", file=sys.stderr)

    def print_summary(self, task: str) -> None:
        """Print the number of failed items of `task`, if there are any."""
        if self._failed_item_ids:
            hint = f" The tracebacks are in {self._path}." if self._logged_tracebacks else ""
            print(f"{len(self._failed_item_ids)} item(s) of {task} had a failure.{hint}", file=sys.stderr)
