"""Determine whether a run contains all its planned records."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from experiments.record import Record
from experiments.storage.expected_records import TaskProgress, compute_progress
from experiments.storage.migration_v1 import infer_completeness
from experiments.storage.record_files import list_record_files
from experiments.storage.shards import has_missing_shards
from experiments.store import Run


@dataclass
class Completeness:
    """The progress of one or more runs, with notes for the report."""

    complete: bool | None
    """None if it cannot be determined."""
    progress: list[TaskProgress] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def unfinished(self) -> str | None:
        """Describe the progress over all models and tasks, or return None unless `complete` is False."""
        if self.complete is not False:
            return None
        done_count = sum(task.done for task in self.progress)
        planned_count = sum(task.planned for task in self.progress)
        return f"{done_count} of {planned_count} items" if done_count < planned_count else "some items are missing"


def assess_completeness(shards: Sequence[Run], records: Sequence[Record], run_name: str) -> Completeness:
    """Compare `records` with the plan of one run, whose `shards` may be in several directories."""
    planned_parts = [part for shard in shards for part in shard.manifest.planned]
    if planned_parts:
        progress = compute_progress(planned_parts, {record.key for record in records})
        completeness = Completeness(all(task.done == task.planned for task in progress), progress)
    else:
        completeness = _assess_without_plan(shards, records, run_name)
    completeness.notes += [
        f"{run_name} is unfinished: {task.model}, {task.task} has {task.done} of {task.planned} items."
        for task in completeness.progress
        if task.done < task.planned
    ]
    return completeness


def merge_completeness(parts: Iterable[Completeness]) -> Completeness:
    """Combine `parts`. The result is incomplete if any part is, or else undetermined if any part is."""
    merged = Completeness(True)
    for part in parts:
        if merged.complete is not False and part.complete is not True:
            merged.complete = part.complete
        merged.progress += part.progress
        merged.notes += part.notes
    return merged


def _assess_without_plan(shards: Sequence[Run], records: Sequence[Record], run_name: str) -> Completeness:
    """Infer completeness from the settings and the shard files, for a run that lists no planned records."""
    inferred_tasks = infer_completeness(shards[0].manifest, records, run_name)
    completeness = merge_completeness(Completeness(*task) for task in inferred_tasks)
    if has_missing_shards(path for shard in shards for path in list_record_files(shard.directory)):
        completeness.complete = False
        completeness.notes.append(f"{run_name} holds only some of its run's shards.")
    elif completeness.complete is None or (completeness.complete and not completeness.progress):
        completeness.complete = None
        completeness.notes.append(f"{run_name} does not list the items that it was to hold, so it may be unfinished.")
    completeness.notes = list(dict.fromkeys(completeness.notes))
    return completeness
