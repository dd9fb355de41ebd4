"""Format summaries and records as tables, sentences and files, and load the inputs of figures.

It re-exports nothing, so that printing a table does not load matplotlib.
"""

__all__ = [
    "bundled_results",
    "changed_answers",
    "figure_inputs",
    "figure_writer",
    "item_export",
    "marker",
    "paper_comparison",
    "report_writer",
    "table_formats",
    "text_summary",
]
