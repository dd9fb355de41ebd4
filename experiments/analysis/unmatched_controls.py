"""Detect stored controls that are tagged as matched to a method but were measured under other options."""

from collections import defaultdict
from collections.abc import Sequence
from math import isclose

from experiments.record import Record

_IRRELEVANT_OPTIONS = {"match", "generate", "alone"}


def unmatch_stale_controls(records: Sequence[Record]) -> list[str]:
    """Remove the `matched` tag of each control in `records` whose options and replay length differ from its method's.

    Return one note for each such control.
    """
    groups: dict[tuple[str, str, str], dict[str, Record]] = defaultdict(dict)
    for record in records:
        if not record.failed:
            groups[record.model, record.task, record.method][record.item] = record
    notes = []
    for (model, task, label), controls in groups.items():
        matched = str(next(iter(controls.values())).tags.get("matched"))
        method = groups.get((model, task, matched), {})
        pairs = [(control, method[item]) for item, control in controls.items() if item in method]
        options = sorted({name for pair in pairs for name in _find_differing_options(*pair)})
        if options and not _have_equal_length(pairs):
            notes.append(f"{model}, {task}: {label} is not matched to {matched}: they differ in {', '.join(options)}.")
            for control in controls.values():
                control.tags.pop("matched", None)
    return sorted(notes)


def _find_differing_options(control: Record, method: Record) -> set[str]:
    shared = (control.options.keys() & method.options.keys()) - _IRRELEVANT_OPTIONS
    return {name for name in shared if control.options[name] != method.options[name]}


def _have_equal_length(pairs: Sequence[tuple[Record, Record]]) -> bool:
    """Return whether the total replay tokens of both sides agree within 10%."""
    totals = (sum(record.metrics.get("replay_tokens") or 0 for record in side) for side in zip(*pairs, strict=True))
    control_tokens, method_tokens = totals
    return isclose(control_tokens, method_tokens, rel_tol=0.1)
