"""Score every attention head on a question set, evaluate the best on held-out items, and build a head file."""

__all__ = ["head_set_builder", "pipeline"]
