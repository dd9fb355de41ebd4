"""Count the items whose evidence or answer limits what their scores mean."""

from collections import defaultdict
from collections.abc import Iterable

from experiments.analysis.sort_keys import get_natural_sort_key
from experiments.analysis.summary_schema import EvidenceCount
from experiments.record import Record

DESCRIPTIONS = {
    "inferred_evidence": "gold sentences inferred from the answer's text",
    "cut_evidence": "gold sentences cut from the context",
    "over_budget": "sentences over the pool budget",
    "answer_elsewhere": "mentions of the answer outside the gold evidence",
    "answer_over_limit": "gold answers longer than max_new_tokens",
}
"""By record tag: what its value counts."""
_METHOD_TAGS = ("over_budget",)
"""The other tags describe the item, and are equal in all its records."""


def count_evidence(records: Iterable[Record]) -> list[EvidenceCount]:
    """Return the nonzero counts by model and task, over `records` that did not fail. A missing tag counts as 0."""
    groups: dict[tuple[str, str, str, str], dict[str, int]] = defaultdict(dict)
    for record in records:
        if record.failed:
            continue
        for tag in DESCRIPTIONS:
            item_counts = groups[record.model, record.task, tag, record.method if tag in _METHOD_TAGS else ""]
            value = record.tags.get(tag)
            item_counts[record.item] = max(
                item_counts.get(record.item, 0), int(value) if isinstance(value, int | float) else 0
            )
    counts = []
    for model, task, tag, method in sorted(groups, key=lambda key: list(map(get_natural_sort_key, key))):
        values = groups[model, task, tag, method].values()
        if affected_count := sum(map(bool, values)):
            counts.append(EvidenceCount(model, task, method or None, tag, sum(values), affected_count, len(values)))
    return counts
