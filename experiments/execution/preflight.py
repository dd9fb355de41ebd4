"""Find the records that would fail, without running a model. The runner and `--dry-run` share these checks."""

import sys
from collections.abc import Collection, Sequence
from weakref import WeakKeyDictionary

from experiments.data import Task
from probes.measure import Measure
from recontext.document import Document
from recontext.errors import InputError
from recontext.text.item import Item

_reported_labels: WeakKeyDictionary[Document, set[str]] = WeakKeyDictionary()


def check_length(task: Task, window: int) -> None:
    """Raise InputError if `task.length` exceeds the model's `window`, before any context is built.

    With `task.cut`, the length is only an upper limit, so each built item is checked instead.
    """
    if task.length is not None and not task.cut and task.length > window:
        raise InputError(
            f"length is {task.length} tokens, and the model's window is {window}. "
            "Lower length, set yarn_factor, or use a model with a longer window."
        )


def find_refusals(document: Document, item: Item, measures: Sequence[Measure]) -> dict[str, str]:
    """Return the error message of each label of `measures` that is known to fail on `item`."""
    errors: dict[str, str] = {}
    for measure in measures:
        errors |= measure.find_refusals(document, item)
    return errors


def needs_prefill(document: Document, item: Item, measures: Sequence[Measure], pending_labels: Collection[str]) -> bool:
    """Return whether any of `pending_labels` can run on `item` and reads the prefill of `document`.

    Records are written after the prefill, which can take hours, so the labels that will fail are printed now.
    """
    errors = find_refusals(document, item, measures)
    runnable_labels = set(pending_labels) - errors.keys()
    is_needed = any(runnable_labels.intersection(measure.list_prefill_labels(item)) for measure in measures)
    if is_needed:
        _report_errors_once(document, {label: errors[label] for label in pending_labels if label in errors})
    return is_needed


def _report_errors_once(document: Document, errors: dict[str, str]) -> None:
    reported_labels = _reported_labels.setdefault(document, set())
    for label, message in errors.items():
        if label not in reported_labels:
            print(f"{label} will fail on some or all questions of this document. {message}", file=sys.stderr)
    reported_labels.update(errors)
