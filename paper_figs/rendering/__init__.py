"""The chart data model, and its rendering with matplotlib."""

__all__ = ["chart", "display_names", "render"]
