"""Run every check in every dtype that the device supports."""

import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from experiments.selfcheck import engine_checks, intervention_checks, measure_checks
from experiments.selfcheck.model_pair import MODELS, ModelPair
from recontext.engine.hardware.devices import has_bfloat16

TOLERANCES = {"float32": 1e-3, "bfloat16": 0.15, "float16": 0.03}
"""In half precision, rounding alone gives about a third of the tolerance. A faulty kernel gives an error near 1."""


@dataclass(frozen=True)
class CheckResult:
    """The result of one check in one dtype. The field names are keys of the JSON output."""

    check: str
    dtype: str
    status: Literal["ok", "failed", "skipped"]
    error: float | None
    """The largest error over the models."""
    note: str = ""


def list_supported_dtypes(device: torch.device) -> list[str]:
    """Return the names of the dtypes to check on `device`."""
    dtypes = ["float32"]
    if has_bfloat16(device):
        dtypes.append("bfloat16")
    if device.type != "cpu":
        dtypes.append("float16")
    return dtypes


def run_checks(device: torch.device) -> Iterator[CheckResult]:
    """Yield the result of each check on `device`. A check that raises an exception has the status "failed"."""
    with tempfile.TemporaryDirectory() as scratch_directory:
        for dtype in list_supported_dtypes(device):
            try:
                pairs = [ModelPair.from_name(name, device, getattr(torch, dtype)) for name in MODELS]
            except Exception as exception:
                yield CheckResult("load check", dtype, "failed", None, str(exception))
                continue
            yield CheckResult("load check", dtype, "ok", None)
            for name, engine_check in (engine_checks.CHECKS | intervention_checks.CHECKS).items():
                yield _run_check(name, dtype, engine_check, pairs)
            for name, measure_check in measure_checks.list_checks(Path(scratch_directory)):
                if measure_check is None:
                    yield CheckResult(name, dtype, "skipped", None, "its extra is not installed")
                else:
                    yield _run_check(name, dtype, measure_check, pairs[:1])


def _run_check(name: str, dtype: str, check: Callable[[ModelPair], float], pairs: list[ModelPair]) -> CheckResult:
    max_error = 0.0
    for pair in pairs:
        try:
            error = check(pair)
        except Exception as exception:
            return CheckResult(name, dtype, "failed", None, f"{pair.name}: {type(exception).__name__}: {exception}")
        if not error <= TOLERANCES[dtype]:  # also true for NaN
            note = f"{pair.name}: the error is {error:.2g}, and at most {TOLERANCES[dtype]} is allowed"
            return CheckResult(name, dtype, "failed", error if math.isfinite(error) else None, note)
        max_error = max(max_error, error)
    return CheckResult(name, dtype, "ok", max_error)
