"""The hops of a question, which are its gold passages, and whether a pool reaches all of them."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence

from recontext.text.item import Item, compute_evidence_recall
from recontext.text.passages import find_passage_starts
from recontext.text.spans import Span


def group_evidence_by_passage(item: Item) -> list[list[Span]]:
    """Return the gold sentences of `item`, with one list for each passage. Blank lines separate passages."""
    passage_starts = find_passage_starts(item.context) if item.evidence else []
    evidence_by_passage = defaultdict(list)
    for span in item.evidence:
        evidence_by_passage[bisect_right(passage_starts, span.start)].append(span)
    return list(evidence_by_passage.values())


def compute_complete_chain(pool: Sequence[Span], item: Item) -> float | None:
    """Return 1 if `pool` recalls a gold sentence of every gold passage, else 0; None for under two gold passages."""
    hops = group_evidence_by_passage(item)
    if len(hops) < 2:
        return None
    return float(all(compute_evidence_recall(pool, hop) for hop in hops))
