"""Construction of contexts from passages: per item, or packed into shared documents."""

__all__ = ["distractors", "packing", "per_item", "token_budget"]
