"""The records that a run plans to hold, and its progress towards them."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict

from experiments.record import RecordKey


class PlannedPart(BaseModel):
    """The items of one model and task that each get a record under every label."""

    model_config = ConfigDict(strict=True, extra="allow")

    model: str
    task: str
    items: list[str]
    labels: list[str]

    def contains_part(self, other: "PlannedPart") -> bool:
        """Return whether every record that `other` plans is also planned by this part."""
        if (self.model, self.task) != (other.model, other.task):
            return False
        return set(other.labels) <= set(self.labels) and set(other.items) <= set(self.items)


@dataclass(frozen=True)
class TaskProgress:
    """The item counts of one model on one task. An item is done when it has all its records, even failed ones."""

    model: str
    task: str
    done: int
    planned: int


def add_part(planned: Sequence[PlannedPart], new_part: PlannedPart) -> list[PlannedPart]:
    """Return `planned` with `new_part`. Redundant parts are dropped, so that resuming does not lengthen the list."""
    if any(part.contains_part(new_part) for part in planned):
        return list(planned)
    return [*(part for part in planned if not new_part.contains_part(part)), new_part]


def filter_labels(planned: Iterable[PlannedPart], retained: Container[tuple[str, str, str]]) -> list[PlannedPart]:
    """Return `planned` with only the labels whose (model, task, label) is in `retained`, and no empty parts."""
    filtered = []
    for part in planned:
        labels = [label for label in part.labels if (part.model, part.task, label) in retained]
        if labels:
            filtered.append(part.model_copy(update={"labels": labels}))
    return filtered


def compute_progress(planned: Iterable[PlannedPart], keys: Container[RecordKey]) -> list[TaskProgress]:
    """Return the progress of each model and task in `planned`, given the `keys` of the stored records."""
    done_by_task: dict[tuple[str, str], dict[str, bool]] = defaultdict(dict)
    for part in planned:
        is_done = done_by_task[part.model, part.task]
        for item_id in part.items:
            has_records = all((part.model, part.task, item_id, label) in keys for label in part.labels)
            is_done[item_id] = is_done.get(item_id, True) and has_records
    return [
        TaskProgress(model, task, sum(is_done.values()), len(is_done))
        for (model, task), is_done in done_by_task.items()
    ]
