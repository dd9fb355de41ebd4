"""Check that two runs measured the same model on the same items, so that their records can be paired."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from experiments.record import Record
from experiments.storage.settings_diff import NOT_SET, diff_settings
from experiments.store import Run
from recontext.errors import InputError

# These name a task or select its items. They are ignored, because the items themselves are compared.
_IGNORED_TASK_SETTINGS = (
    *("name", "sweep", "data", "document", "filler", "encoding", "recipe"),
    *("limit", "skip", "shuffle", "per_cluster", "fields", "require_all_answers"),
)
_CONTEXT_TAGS = ("tokens", "length", "depth")

_ItemIndex = dict[tuple[str, str], dict[str, Record]]
"""One record of each item, by (model, task) and item id."""


def check_comparable(
    first_run: Run, first_records: Sequence[Record], second_run: Run, second_records: Sequence[Record]
) -> list[str]:
    """Raise InputError unless the records of two runs can be paired. Return a note on each remaining difference."""
    first_items, second_items = _index_items(first_records), _index_items(second_records)
    shared_keys = sorted(first_items.keys() & second_items.keys())
    paired_tasks = {task for _, task in shared_keys}
    shared_tasks = {task for _, task in first_items} & {task for _, task in second_items}
    errors: list[str] = []
    notes: list[str] = []
    for task in sorted(shared_tasks):
        conflicts = _find_conflicts(_get_item_settings(first_run, task), _get_item_settings(second_run, task))
        for key, description in conflicts.items():
            messages = errors if task in paired_tasks or key == "scoring" else notes
            messages.append(f"on {task}, {description}")
    if shared_keys:
        for conflict in first_run.manifest.pinned.find_conflicts(second_run.manifest.pinned):
            messages = errors if conflict.is_incompatible else notes
            messages.append(_describe_conflict(conflict.key, conflict.first, conflict.second))
    for model, task in shared_keys:
        if item_conflict := next(_iter_item_conflicts(first_items[model, task], second_items[model, task]), None):
            errors.append(f"for {model} on {task} {item_conflict}")
    run_names = f"{first_run.directory} and {second_run.directory}"
    if errors:
        raise InputError(
            f"{run_names} did not measure the same thing, so they are not compared: {errors[0]}. "
            "Report each run separately."
        )
    return [f"{run_names} differ: {note}." for note in notes]


def _index_items(records: Sequence[Record]) -> _ItemIndex:
    """Index `records`, preferring a successful record of an item to a failed one."""
    index: _ItemIndex = defaultdict(dict)
    for record in records:
        task_items = index[record.model, record.task]
        if not record.failed or record.item not in task_items:
            task_items[record.item] = record
    return index


def _get_item_settings(run: Run, task: str) -> dict[str, Any]:
    return {key: value for key, value in run.tasks.get(task, {}).items() if key not in _IGNORED_TASK_SETTINGS}


def _find_conflicts(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, str]:
    """Describe each differing value, by dotted key. A key that one side lacks counts only under `wording`."""
    return {
        key: _describe_conflict(key, *values)
        for key, values in diff_settings(first, second).items()
        if NOT_SET not in values or key.startswith("wording.")
    }


def _describe_conflict(key: str, first_value: str, second_value: str) -> str:
    return f"{key} is {first_value} in one and {second_value} in the other"


def _iter_item_conflicts(first: Mapping[str, Record], second: Mapping[str, Record]) -> Iterator[str]:
    """Describe the difference between two sets of item ids, or else each difference in an item's context."""
    if first.keys() != second.keys():
        yield f"they hold {len(first)} and {len(second)} items, and share {len(first.keys() & second.keys())}"
        return
    for item_id in sorted(first):
        for description in _find_conflicts(_get_context(first[item_id]), _get_context(second[item_id])).values():
            yield f"item {item_id} has another context: {description}"


def _get_context(record: Record) -> dict[str, Any]:
    context = {tag: record.tags[tag] for tag in _CONTEXT_TAGS if tag in record.tags}
    context["cluster"] = record.cluster
    if record.document:
        context["document"] = record.document
    return context
