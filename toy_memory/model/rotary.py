"""The copy bonus that a rotary position embedding (RoPE) gives to a moved key. docs/theory.md derives it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from toy_memory.validation import ToyInputError, validate_finite


@dataclass(frozen=True)
class KeyMove:
    """One query and one key of a head, and two distances between them: the arguments of `compute_rope_bonus`."""

    query: Sequence[float]
    key: Sequence[float]
    frequencies: Sequence[float]
    distance: float
    new_distance: float


def compute_rope_bonus(
    query: ArrayLike, key: ArrayLike, frequencies: ArrayLike, distance: ArrayLike, new_distance: ArrayLike
) -> np.ndarray:
    """Compute the change in a head's score when `key` moves from `distance` to `new_distance` tokens before `query`.

    Parameters
    ----------
    query
        The query before rotation, (..., d_head), multiplied by the model's attention scale.
    key
        The key before rotation, (..., d_head).
    frequencies
        Radians per token of each rotated pair, (pairs,): Hugging Face's `inv_freq`. As in Llama, pair f is the
        dimensions f and f + pairs. Dimensions from 2 * pairs on are not rotated.
    distance
        The query's position minus the key's, (...).
    new_distance
        The same after the move, (...).

    Returns
    -------
    The new score minus the old, in the broadcast shape of the leading axes. It may be negative.
    """
    query, key = validate_finite(query, "query"), validate_finite(key, "key")
    frequencies = validate_finite(frequencies, "frequencies")
    distance, new_distance = validate_finite(distance, "distance"), validate_finite(new_distance, "new_distance")
    if frequencies.ndim != 1 or not query.ndim or query.shape[-1:] != key.shape[-1:]:
        raise ToyInputError(
            "query and key must have shape (..., d_head) and frequencies (pairs,), "
            f"got {query.shape}, {key.shape} and {frequencies.shape}"
        )
    if 2 * len(frequencies) > query.shape[-1]:
        raise ToyInputError(
            f"frequencies must have at most d_head / 2 = {query.shape[-1] // 2} entries, one for each pair of "
            f"dimensions, got {len(frequencies)}"
        )
    leading_shapes = query.shape[:-1], key.shape[:-1], distance.shape, new_distance.shape
    try:
        np.broadcast_shapes(*leading_shapes)
    except ValueError:
        raise ToyInputError(
            f"the leading axes of query, key, distance and new_distance must broadcast, got {leading_shapes}"
        ) from None

    products = _convert_to_complex(query, len(frequencies)) * _convert_to_complex(key, len(frequencies)).conj()
    amplitudes, phases = np.abs(products), np.angle(products)
    old_angles, new_angles = (frequencies * values[..., None] + phases for values in (distance, new_distance))
    return np.asarray((amplitudes * (np.cos(new_angles) - np.cos(old_angles))).sum(axis=-1))


def _convert_to_complex(vectors: np.ndarray, pair_count: int) -> np.ndarray:
    """Convert the rotated dimensions of `vectors`, (..., d_head), to one complex number for each pair."""
    return vectors[..., :pair_count] + 1j * vectors[..., pair_count : 2 * pair_count]
