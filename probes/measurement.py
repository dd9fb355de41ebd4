"""`Measurement`: the result of a method or a probe on one item."""

import sys
import traceback
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from recontext.errors import InputError


@dataclass
class Measurement:
    """The result of a measure on one item, under one of its labels."""

    method: str
    """The label."""
    metrics: dict[str, float | None] = field(default_factory=dict)
    arrays: dict[str, Any] = field(default_factory=dict)
    tags: dict[str, Any] = field(default_factory=dict)
    output: str | None = None
    """The generated answer."""
    evidence: list[list[tuple[int, int]]] | None = None
    """The character offsets of the replayed spans, by round."""
    error: str | None = None
    """The error message if the measure failed, in which case there are no results."""
    trace: str = ""
    """The traceback of `error`, which is written to the run's log."""


def format_error(error: BaseException) -> str:
    """Format `error` for a record, prefixed with its type unless it is an InputError."""
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"


def create_failure(label: str, error: BaseException) -> Measurement:
    """Create the measurement of a `label` that raised `error`."""
    return Measurement(label, error=format_error(error), trace="".join(traceback.format_exception(error)))


def reraise_termination(error: Exception) -> None:
    """Raise `error` again if it ends the process, as submitit's signal handler does when no requeue is left.

    SystemExit and KeyboardInterrupt need no such call, since `except Exception` does not catch them.
    """
    submitit_utils = sys.modules.get("submitit.core.utils")
    if submitit_utils is not None and type(error) is submitit_utils.UncompletedJobError:
        raise error


def create_skipped(label: str, reason: str) -> Measurement:
    """Create the measurement of a `label` that does not apply to the item, with `reason` as its `skipped` tag."""
    return Measurement(label, tags={"skipped": reason})


def skip_without_gold(label: str) -> Measurement:
    """Create the measurement of a `label` that needs gold evidence, for an item that has none."""
    return create_skipped(label, "no gold evidence")


def round_for_storage(values: ArrayLike, decimals: int = 5) -> np.ndarray:
    """Round to `decimals` decimal places, or below 1 to `decimals` significant digits, to shorten a stored array."""
    array = np.asarray(values, dtype=float)
    rounded = []
    for value in array.flat:
        notation = "g" if abs(value) < 1 else "f"
        rounded.append(float(f"{value:.{decimals}{notation}}"))
    return np.array(rounded).reshape(array.shape)
