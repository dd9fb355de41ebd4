"""Load run directories into one list of records, with their completeness and notes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path

from experiments.analysis.compatibility import check_comparable
from experiments.analysis.completeness import Completeness, assess_completeness, merge_completeness
from experiments.analysis.outdated_scores import describe_outdated_scores
from experiments.analysis.unmatched_controls import unmatch_stale_controls
from experiments.record import Record
from experiments.store import Run, read_run

RecordTransform = Callable[[Record], Record] | None
"""A function that drops unneeded fields from each record as it is read. None keeps all fields."""
_LabelKey = tuple[str, str, str]
"""(model, task, label)."""


@dataclass
class MergedRuns:
    """The records of one or more runs, and the metadata that a report shows."""

    records: list[Record]
    """Their keys are distinct."""
    completeness: Completeness = field(default_factory=lambda: Completeness(None))
    notes: list[str] = field(default_factory=list)
    scoring: dict[str, str] = field(default_factory=dict)
    """The name of each task's scoring rules."""


@dataclass
class _ShardedRun:
    """One run, whose shards are in one directory or several."""

    shards: list[Run]
    records: list[Record]

    def accepts_shard(self, shard: Run, records: Sequence[Record]) -> bool:
        """Return whether `shard` has this run's settings and pins, and its `records` are all new."""
        manifest = self.shards[0].manifest
        if manifest.settings != shard.manifest.settings or manifest.pinned.contradicts(shard.manifest.pinned):
            return False
        return {record.key for record in self.records}.isdisjoint(record.key for record in records)


def load_single_run(run: Run, transform: RecordTransform, run_name: str) -> MergedRuns:
    """Load the records of `run` through `transform`. The notes refer to the run as `run_name`."""
    return _attach_metadata(_ShardedRun([run], _load_records(run, transform)), run_name)


def merge_runs(run_directories: Sequence[str | Path], transform: RecordTransform) -> MergedRuns:
    """Load `run_directories` through `transform`. A label that an earlier run has becomes `label (directory)`.

    Raises:
        InputError: If the records of two runs cannot be paired.
    """
    runs = _group_shards(run_directories, transform)
    parts = [_attach_metadata(run, " + ".join(str(shard.directory) for shard in run.shards)) for run in runs]
    merged = MergedRuns([], merge_completeness(part.completeness for part in parts))
    for part in parts:
        merged.notes += part.notes
        merged.scoring |= part.scoring
    for first, second in combinations(runs, 2):
        merged.notes += check_comparable(first.shards[0], first.records, second.shards[0], second.records)
    used_labels: set[_LabelKey] = set()
    for run in runs:
        labels = {(record.model, record.task, record.method) for record in run.records}
        if duplicate_labels := labels & used_labels:
            _rename_labels(run, duplicate_labels)
        used_labels |= labels
        merged.records += run.records
    return merged


def _load_records(run: Run, transform: RecordTransform) -> list[Record]:
    return run.load_records(transform or (lambda record: record))


def _group_shards(run_directories: Sequence[str | Path], transform: RecordTransform) -> list[_ShardedRun]:
    shards_by_path = {shard.directory.resolve(): shard for shard in map(read_run, run_directories)}
    runs: list[_ShardedRun] = []
    for shard in shards_by_path.values():
        records = _load_records(shard, transform)
        for run in runs:
            if run.accepts_shard(shard, records):
                run.shards.append(shard)
                run.records += records
                break
        else:
            runs.append(_ShardedRun([shard], records))
    return runs


def _attach_metadata(run: _ShardedRun, run_name: str) -> MergedRuns:
    completeness = assess_completeness(run.shards, run.records, run_name)
    scoring = {task: settings["scoring"] for task, settings in run.shards[0].tasks.items() if "scoring" in settings}
    notes = list(completeness.notes)
    if any(shard.manifest.resumed_with for shard in run.shards):
        notes.append(f"{run_name} was written by more than one version of the software; run.json lists them.")
    if user_note := run.shards[0].manifest.settings.get("note"):
        notes.append(f"{run_name}: {user_note}")
    notes += unmatch_stale_controls(run.records)
    notes += describe_outdated_scores(run.shards, run.records, run_name)
    return MergedRuns(run.records, completeness, notes, scoring)


def _rename_labels(run: _ShardedRun, labels: set[_LabelKey]) -> None:
    """Append the directory of `run` to each of `labels`, also in the `matched` tags that refer to it."""
    suffix = f" ({run.shards[0].directory})"
    for record in run.records:
        if (record.model, record.task, record.method) in labels:
            record.method += suffix
        if (record.model, record.task, str(record.tags.get("matched"))) in labels:
            record.tags["matched"] += suffix
