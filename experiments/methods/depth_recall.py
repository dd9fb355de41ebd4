"""Evidence recall for each third of the document."""

from collections.abc import Sequence

from paper_figs.metric_names import DEPTH_RECALL_METRICS, get_depth_recall_metric
from recontext.text.item import Item, compute_evidence_recall
from recontext.text.spans import Span


def compute_recall_by_depth(pool: Sequence[Span], item: Item) -> dict[str, float | None]:
    """Return the recall of the gold sentences whose middle character lies in each third, or None if none does."""
    gold_by_metric: dict[str, list[Span]] = {metric: [] for metric in DEPTH_RECALL_METRICS}
    for span in item.evidence:
        depth = (span.start + span.end) / 2 / len(item.context)
        gold_by_metric[get_depth_recall_metric(depth)].append(span)
    return {metric: compute_evidence_recall(pool, gold) for metric, gold in gold_by_metric.items()}
