"""Verify stored results by measuring a few items again, where a run's pins cannot show that nothing has changed."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from experiments.record import Record
from experiments.storage import migration_v1
from experiments.store import RunWriter, read_run
from paper_figs.metric_names import COST_METRICS

_ITEMS_PER_LABEL = 3
_IGNORED_METRICS = (*COST_METRICS, "null_cosine_gain", "answer_margin")  # Releases draw different wrong answers.
_TOLERANCES = {"float32": 2e-3, "bfloat16": 0.1, "float16": 0.1}


@dataclass(frozen=True)
class RemeasurementCheck:
    """Compares one model's stored results on one task with new measurements."""

    run: RunWriter
    model: str
    task: str
    dtype: str
    item_ids: Sequence[str]
    measure_item: Callable[[str, Collection[str]], list[Record]]
    """Takes an item's id and labels, and returns their records without storing them."""

    def has_results(self, label: str) -> bool:
        """Return whether any of the items has a result under `label`."""
        return bool(self._sample_items(label))

    def find_change(self, labels: Collection[str]) -> str | None:
        """Describe the first stored value under `labels` that differs when measured again, if there is one."""
        samples = {label: self._sample_items(label) for label in labels}
        keys = {(self.model, self.task, item_id, label) for label in labels for item_id in samples[label]}
        if not keys:
            return None
        stored = {record.key: record for record in read_run(self.run.directory).records() if record.key in keys}
        for item_id in self.item_ids:
            item_labels = [label for label in labels if item_id in samples[label]]
            if not item_labels:
                continue
            for record in self.measure_item(item_id, item_labels):
                if record.key in stored and (change := self._find_stable_change(stored[record.key], record)):
                    return f"for {record.method} on item {item_id}, {change}"
        return None

    def _sample_items(self, label: str) -> list[str]:
        measured = [item_id for item_id in self.item_ids if (self.model, self.task, item_id, label) in self.run.done]
        return measured[:_ITEMS_PER_LABEL]

    def _find_stable_change(self, stored: Record, current: Record) -> str | None:
        """Describe a difference, ignoring values that also differ between two new measurements, such as timings."""
        changes = _compare_records(stored, current, _TOLERANCES[self.dtype])
        if not changes or current.failed:
            return next(iter(changes.values()), None)
        repeated_records = self.measure_item(current.item, [current.method])
        repeated = next(record for record in repeated_records if record.key == current.key)
        unstable_fields = _compare_records(current, repeated, tolerance=0)
        return next((change for name, change in changes.items() if name not in unstable_fields), None)


def _compare_records(stored: Record, current: Record, tolerance: float) -> dict[str, str]:
    """Return a description of each difference, by field. `tolerance` is absolute."""
    if current.failed:
        return {"error": f"the measure now fails ({current.error})"}
    changes = {}
    if stored.cluster != current.cluster:
        changes["cluster"] = f"cluster was {stored.cluster}, and is now {current.cluster}"
    if stored.tags.get("tokens") != current.tags["tokens"]:
        changes["tokens"] = f"the context had {stored.tags.get('tokens')} tokens, and now has {current.tags['tokens']}"
    for name, old in stored.metrics.items():
        new = current.metrics.get(name)
        if name not in _IGNORED_METRICS and old is not None and (new is None or abs(old - new) > tolerance):
            changes[f"metrics.{name}"] = f"{name} was {old}, and is now {new}"
    if migration_v1.has_comparable_arrays(stored):
        for name, values in stored.arrays.items():
            if not _is_array_close(np.array(values, dtype=float), current.arrays.get(name, []), tolerance):
                changes[f"arrays.{name}"] = f"the array {name} has other values"
    return changes


def _is_array_close(stored: np.ndarray, current: np.ndarray, tolerance: float) -> bool:
    has_same_shape = stored.shape == np.shape(current)
    return has_same_shape and np.allclose(stored, current, rtol=migration_v1.ARRAY_ROUNDING, atol=tolerance)
