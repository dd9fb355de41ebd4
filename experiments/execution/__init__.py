"""Run jobs on a model, launch worker processes, and validate resumed runs. `experiments.runner` is the entry point."""

__all__ = ["control_matching", "earlier_releases", "job", "launcher", "model_runner", "preflight", "resume_validation"]
