"""Statistics and figures for stored results. This package never imports torch.

It re-exports nothing, so that importing `confidence_level` does not load SciPy or matplotlib.
"""

__all__ = [
    "confidence_level",
    "figure_data",
    "forecast_schema",
    "item_scores",
    "plots",
    "published",
    "ragged_arrays",
    "registry",
    "rendering",
    "stats",
]
