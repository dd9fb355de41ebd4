"""The cost of a question when the work for its document is shared. No heavy imports, so that tables stay fast."""

from collections.abc import Mapping


def compute_amortised_cost(metrics: Mapping[str, float | None], unit: str, question_count: int) -> float | None:
    """Compute the cost in `unit` with the document's part divided by `question_count`. None if a part is missing."""
    total, document_part = metrics.get(unit), metrics.get(f"document_{unit}")
    if total is None or document_part is None:
        return None
    return total - document_part + document_part / question_count
