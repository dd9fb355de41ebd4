"""Generators of traces that are not orthonormal."""

from typing import Literal, get_args

import numpy as np

from toy_memory.validation import ToyInputError, validate_finite, validate_fraction, validate_integer

Geometry = Literal["shared", "opposed", "random"]


def embed(
    n: int,
    coherence: float = 0.0,
    geometry: Geometry = "shared",
    *,
    noise: float = 0.0,
    norm_spread: float = 0.0,
    seed: int | np.random.Generator = 0,
) -> np.ndarray:
    """Generate `n` traces with a given coherence, as an array (n, dim).

    Parameters
    ----------
    n
        Number of traces.
    coherence
        The largest |cosine| between two traces, before noise.
    geometry
        `shared`: every cosine is +coherence. `opposed`: the same, but the answer's cosines are -coherence.
        `random`: cosines spread over [-coherence, coherence].
    noise
        Root-mean-square length of a Gaussian vector added to each unit trace, which is then normalised again.
    norm_spread
        Standard deviation of the log of each trace's norm.
    seed
        A seed or a generator.
    """
    validate_integer(n, "n", 2)
    validate_fraction(coherence, "coherence")
    if geometry not in get_args(Geometry):
        raise ToyInputError(f"geometry must be one of {', '.join(get_args(Geometry))}, got {geometry!r}")
    if (validate_finite([noise, norm_spread], "noise and norm_spread") < 0).any():
        raise ToyInputError(f"noise and norm_spread must be non-negative, got {noise} and {norm_spread}")
    rng = seed if isinstance(seed, np.random.Generator) else np.random.default_rng(validate_integer(seed, "seed", 0))

    if geometry == "random":
        shared_component = _normalize_rows(rng.normal(size=(n, 3)))
        first, second = rng.choice(n, 2, replace=False)
        shared_component[first] = (
            rng.choice([-1, 1]) * shared_component[second]
        )  # so that one pair attains the coherence
    else:
        shared_component = np.ones((n, 1))
        shared_component[0] = -1 if geometry == "opposed" else 1
    traces = np.hstack([np.sqrt(1 - coherence) * np.eye(n), np.sqrt(coherence) * shared_component])
    if noise:
        traces = _normalize_rows(traces + noise * rng.normal(size=traces.shape) / np.sqrt(traces.shape[1]))
    if norm_spread:
        traces *= rng.lognormal(sigma=norm_spread, size=(n, 1))
    return traces


def two_hop(n: int, link: float) -> np.ndarray:
    """Build unit traces, (n, n), orthogonal except that the answer (0) has cosine `link` with a bridge (1)."""
    validate_fraction(link, "link")
    traces = np.eye(validate_integer(n, "n", 2))
    traces[0, :2] = np.sqrt(1 - link**2), link
    return traces


def _normalize_rows(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)
