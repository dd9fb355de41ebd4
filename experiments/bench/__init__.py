"""Time and memory measurements against Hugging Face, and the cost estimates of `--dry-run`."""

__all__ = [
    "cost_model",
    "dry_run",
    "hf_baseline",
    "model_configs",
    "peers",
    "preprocessing",
    "sweep_timing",
    "timing",
    "window_check",
    "workload",
]
