"""The names of groups of metrics. No imports, so that printing a table stays fast."""

DEPTH_RECALL_METRICS = ("recall_first_third", "recall_middle_third", "recall_last_third")
"""Evidence recall for the gold sentences in each third of the document."""
COST_METRICS = ("tflops", "document_tflops", "seconds", "document_seconds")
"""The metrics of a method's record that depend on its batch or its machine."""


def get_depth_recall_metric(depth: float) -> str:
    """Return the entry of `DEPTH_RECALL_METRICS` for evidence at `depth`, from 0 (first) to 1 (last)."""
    return DEPTH_RECALL_METRICS[min(max(int(3 * depth), 0), 2)]
