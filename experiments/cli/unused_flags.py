"""Errors for flags that would have no effect. Importing this module imports torch."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from experiments.bench.window_check import WeightlessModel
from experiments.plan.plan import Plan
from recontext.engine.model.spec import ModelSpec
from recontext.errors import InputError


def reject_unused_flags(plan: Plan, model_flags: Mapping[str, Any], data_dir: Path | None = None) -> None:
    """Raise InputError for `data_dir`, or a flag in `model_flags`, that no model or task of `plan` uses."""
    specs = plan.build_model_specs()
    if data_dir and all(job.task.is_builtin for job in plan.build_jobs()):
        raise InputError(f"--data-dir {data_dir} would change nothing: built-in tasks read no file. Set --data.")
    reject_unused_model_flags(specs, model_flags)


def reject_unused_model_flags(specs: Sequence[ModelSpec], model_flags: Mapping[str, Any]) -> None:
    """Raise InputError for a flag in `model_flags` that has no effect on any of `specs`."""
    if "revision" in model_flags and all(Path(spec.model, "config.json").is_file() for spec in specs):
        raise InputError(
            f"--revision {model_flags['revision']} would change nothing: {specs[0].model} is a local directory. "
            "Remove it."
        )
    if "thinking_tokens" in model_flags and not any(map(_has_thinking_enabled, specs)):
        raise InputError(
            f"--thinking-tokens {model_flags['thinking_tokens']} would change nothing: no model thinks. Add --thinking."
        )


def _has_thinking_enabled(spec: ModelSpec) -> bool:
    # Some chat templates always enable thinking, which can be detected only by loading the tokenizer.
    return spec.thinking or WeightlessModel(spec).spec.thinking
