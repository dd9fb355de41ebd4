"""Metrics that a summary derives from a method's records: amortised costs, and recall by depth for older records."""

from collections.abc import Iterator

from experiments.record import Record
from paper_figs.amortised_cost import compute_amortised_cost
from paper_figs.metric_names import DEPTH_RECALL_METRICS, get_depth_recall_metric


def derive_metrics(record: Record, question_count: int) -> Iterator[tuple[str, float]]:
    """Yield names and values for `record`, whose method answered `question_count` questions about its document."""
    metrics = record.metrics
    for unit in ("tflops", "seconds"):
        if (cost := compute_amortised_cost(metrics, unit, question_count)) is not None:
            yield f"amortised_{unit}", cost

    # An earlier release stored only the depth of the answer's passage, so all of its gold counts at that depth.
    recall, depth = metrics.get("evidence_recall"), record.tags.get("depth")
    if recall is not None and isinstance(depth, int | float) and metrics.keys().isdisjoint(DEPTH_RECALL_METRICS):
        yield get_depth_recall_metric(depth), recall
