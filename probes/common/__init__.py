"""Utilities that several probes, and the methods' controls, share."""

__all__ = [
    "answer_attention",
    "answer_position",
    "control_arms",
    "logit_lens",
    "negative_answers",
    "rise_metrics",
    "window_check",
]
