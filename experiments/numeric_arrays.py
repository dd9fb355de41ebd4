"""Convert the numbers that a measure or a user's writer gives to NumPy arrays. This module does not import torch."""

import sys
from typing import Any

import numpy as np

from recontext.errors import InputError

MIN_BINARY_ELEMENTS = 2048
"""An array with this many elements or more is stored in an array file. A smaller one is stored as JSON."""


def to_numeric_array(description: str, values: object, copy: bool = True) -> np.ndarray:
    """Convert a number, tensor, array or nested list to an array of the same dtype.

    A float dtype that NumPy lacks, such as bfloat16, becomes float32, which is exact. Booleans become 0 and 1, unless
    the array is large enough for an array file. With `copy=False` the result may share the memory of `values`.
    `description`, such as "The metric f1", starts the message of the InputError for other `values`.
    """
    try:
        array = np.array(_replace_tensors(values), copy=copy or None)
    except ValueError as error:
        raise InputError(f"{description} has rows of different lengths. Pad them to one length.") from error
    if array.dtype.kind not in "biuf":
        raise InputError(f"{description} must be a number or an array of numbers, not {values!r:.60}.")
    return array.astype(int) if array.dtype.kind == "b" and array.size < MIN_BINARY_ELEMENTS else array


def _replace_tensors(values: Any) -> Any:
    """Return `values` with each tensor, also in nested lists, as a NumPy array."""
    if isinstance(values, list | tuple):
        return [value if isinstance(value, int | float) else _replace_tensors(value) for value in values]
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(values, torch.Tensor):
        return values
    tensor = values.detach().cpu()
    if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float32, torch.float64):
        tensor = tensor.float()
    return tensor.numpy(force=True)
