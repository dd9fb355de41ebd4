"""Attention over a cached prefix: kernels, masks, readout and gradients."""

__all__ = [
    "autograd",
    "blocked",
    "eager",
    "edited_prefix",
    "fused",
    "kernels",
    "onednn",
    "prefix_edits",
    "readout",
    "score_config",
    "segment_layout",
]
