"""Loading, inspecting and fingerprinting a model, and its TransformerLens interface."""

__all__ = [
    "activation_cache",
    "architectures",
    "code_inspection",
    "delegation",
    "dimensions",
    "fingerprint",
    "fingerprint_format1",
    "hook_points",
    "hooked_model",
    "loading",
    "projections",
    "score_bias",
    "spec",
    "submodules",
    "token_conversion",
    "torch_hooks",
    "weight_accessors",
]
