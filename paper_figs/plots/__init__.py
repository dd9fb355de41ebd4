"""One module per family of figures. Each `plot_*` function converts `FigureSources` to charts."""

__all__ = [
    "alignment",
    "attention",
    "causal",
    "context_length",
    "default",
    "dilution",
    "forecasts",
    "method_comparison",
    "method_cost",
    "parameter_sweeps",
    "published_results",
    "runtime",
    "theorem",
    "toy_model",
]
