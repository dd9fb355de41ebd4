"""Numerical checks of the engine, the methods and the probes on one device. See docs/engine.md."""

__all__ = ["check_runner", "engine_checks", "measure_checks", "model_pair"]
