"""Scores a model's output against an item's gold answers. See docs/data.md."""

from experiments.scoring.item_scoring import score, starts_with_answer

__all__ = ["score", "starts_with_answer"]
