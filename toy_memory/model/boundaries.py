"""Closed-form boundaries of the regions in which replay improves. docs/theory.md derives them."""

import numpy as np
from scipy.optimize import brentq

from toy_memory.validation import ToyInputError, validate_copy_bonus, validate_fraction, validate_integer

LN2 = float(np.log(2))


def compute_critical_gap(n: int, coherence: float = 0.0) -> float:
    """Compute the gap below which `n` traces with equal gaps, all cosines `coherence` and beta = 1 are monotone."""
    validate_integer(n, "n", 2)
    validate_fraction(coherence, "coherence")
    # The lead's slope is at most 1/2, so the root is unique.
    return float(
        brentq(lambda gap: LN2 + (1 - coherence) * _compute_initial_lead(gap, n) - gap, LN2, LN2 + 1, xtol=1e-15)
    )


def compute_temperature_boundary(n: int, scaled_gaps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute (gaps, betas) on the equal-gap boundary of `n` traces, where beta * gap equals `scaled_gaps`.

    The curve is parametric because it is not monotone in the gap nor, for large `n`, in beta.
    """
    validate_integer(n, "n", 2)
    if not np.all(scaled_gaps > LN2):
        raise ToyInputError(f"scaled_gaps must exceed ln 2, got {scaled_gaps.min()}")
    beta = (scaled_gaps - LN2) / _compute_initial_lead(scaled_gaps, n)
    return scaled_gaps / beta, beta


def compute_safe_coherence(n: int, min_gap: np.ndarray | float) -> np.ndarray:
    """Compute the coherence below which `n` unit traces with gaps in [min_gap, ln 2) are monotone (hidden cue)."""
    return np.asarray(-np.expm1(-min_gap) / (4 * validate_integer(n, "n", 2)))


def compute_break_even_hit_rate(pool_attention: float, copy_bonus: float = 0.0) -> float:
    """Compute the hit rate above which one copy of a pool raises the expected log of the answer's attention.

    The cue is the query. `pool_attention`, in [0, 1], is the total attention on the pool's traces before replay. For
    an inverse temperature other than 1, pass its product with the bonus as `copy_bonus`.
    """
    pool_attention = validate_fraction(pool_attention, "pool_attention", allow_one=True)
    copy_bonus = validate_copy_bonus(copy_bonus)
    if not pool_attention:
        return 0.0
    return float(np.logaddexp(0, copy_bonus + np.log(pool_attention)) / np.logaddexp(0, copy_bonus))


def _compute_initial_lead(gap: np.ndarray | float, n: int) -> np.ndarray:
    """Compute D(0) for `n` orthonormal traces whose gaps all equal `gap`."""
    return np.asarray(-np.expm1(-gap) / (1 + (n - 1) * np.exp(-gap)))
