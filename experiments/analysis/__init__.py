"""Merging and analysis of stored runs. No model is loaded."""

__all__ = [
    "evidence_counts",
    "grouped_scores",
    "merge_runs",
    "slot_forecast",
    "slot_forecast_evaluation",
    "sort_keys",
    "summary_schema",
]
