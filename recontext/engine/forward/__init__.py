"""Forward passes of a Hugging Face model: prefill, hook registration and decoding."""

__all__ = [
    "cursor",
    "decoding",
    "excerpt_prefill",
    "forward_pass",
    "generation",
    "generation_state",
    "hook_registration",
    "model_patches",
    "prefill",
    "rotary_detection",
    "suffix_pass",
]
