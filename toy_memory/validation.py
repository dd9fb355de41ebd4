"""Argument validation. Each function returns the converted value or raises `ToyInputError`."""

import reprlib
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

MAX_MAGNITUDE = 1e50  # products of a few such numbers stay finite


class ToyInputError(ValueError):
    """An invalid argument to a function of `toy_memory`."""


def validate_finite(values: ArrayLike, name: str) -> np.ndarray:
    """Convert the parameter `name` to a float array with no NaN and no magnitude above `MAX_MAGNITUDE`."""
    try:
        array = np.asarray(values)
        if array.dtype.kind == "c":
            raise TypeError("complex")
        array = array.astype(float, copy=False)
    except (TypeError, ValueError, OverflowError) as error:
        raise ToyInputError(
            f"{name} must be a rectangular array of real numbers, got {reprlib.repr(values)}"
        ) from error
    is_valid = np.abs(array) <= MAX_MAGNITUDE
    if not is_valid.all():
        raise ToyInputError(
            f"{name} must be finite, with no NaN and no magnitude above {MAX_MAGNITUDE:g}, got {array[~is_valid][0]}"
        )
    return array


def validate_integer(value: int, name: str, minimum: int, maximum: int | None = None) -> int:
    """Convert the parameter `name` to an int in [minimum, maximum]. A bool is rejected."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < minimum:
        raise ToyInputError(f"{name} must be an integer of at least {minimum}, got {value!r}")
    if maximum is not None and value > maximum:
        raise ToyInputError(f"{name} must be at most {maximum}, got {value!r}")
    return int(value)


def validate_fraction(value: float, name: str, allow_one: bool = False) -> float:
    """Convert the parameter `name` to a float in [0, 1), or in [0, 1] with `allow_one`."""
    number = validate_finite(value, name)
    if number.ndim or not (0 <= number < 1 or (allow_one and number == 1)):
        raise ToyInputError(f"{name} must be in {'[0, 1]' if allow_one else '[0, 1)'}, got {value!r}")
    return float(number)


def validate_copy_bonus(value: float) -> float:
    """Convert `copy_bonus` to a float in [0, MAX_MAGNITUDE]. A bool is rejected."""
    if isinstance(value, bool) or not (isinstance(value, Real) and 0 <= value <= MAX_MAGNITUDE):
        raise ToyInputError(f"copy_bonus must be a finite number of at least 0, got {reprlib.repr(value)}")
    return float(value)


def validate_distribution(values: ArrayLike, name: str) -> np.ndarray:
    """Convert the parameter `name` to probabilities, (n,), renormalised to remove float32 rounding error."""
    array = validate_finite(values, name)
    if array.ndim != 1:
        raise ToyInputError(f"{name} must have shape (n,), got {array.shape}")
    if (array < 0).any():
        raise ToyInputError(f"{name} must be non-negative, got {array.min()}")
    if abs(array.sum() - 1) > 1e-5:
        raise ToyInputError(f"{name} must sum to 1, got {array.sum():g}. Divide it by its sum.")
    return array / array.sum()


def validate_scores(scores: ArrayLike) -> np.ndarray:
    """Convert `scores` to an array (..., n) with n >= 2."""
    array = validate_finite(scores, "scores")
    if array.ndim == 0 or array.shape[-1] < 2:
        raise ToyInputError(
            f"scores must cover at least two traces, the answer and a distractor, got shape {array.shape}"
        )
    return array


def validate_traces(traces: ArrayLike) -> np.ndarray:
    """Convert `traces` to an array (..., n, dim) with n >= 2 and no zero row."""
    array = validate_finite(traces, "traces")
    if array.ndim < 2 or array.shape[-2] < 2:
        raise ToyInputError(f"traces must have at least two rows, one for each trace, got shape {array.shape}")
    norms = np.linalg.norm(array, axis=-1)
    if not norms.all():
        raise ToyInputError(f"traces must be nonzero, got a zero vector at index {np.argwhere(norms == 0)[0].tolist()}")
    return array


def validate_memory(traces: ArrayLike, query: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Convert one memory's `traces` and `query` to arrays (n, dim) and (dim,)."""
    traces, query = validate_traces(traces), validate_finite(query, "query")
    if traces.ndim != 2 or query.shape != traces.shape[1:]:
        raise ToyInputError(f"traces must have shape (n, dim) and query (dim,), got {traces.shape} and {query.shape}")
    return traces, query
