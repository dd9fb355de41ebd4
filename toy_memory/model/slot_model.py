"""The slot model: the pool takes a fixed share of attention, and divides it in proportion. See docs/theory.md."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from toy_memory.validation import ToyInputError, validate_distribution, validate_fraction, validate_integer


def slot(attention: ArrayLike, pool: Iterable[int], share: float) -> np.ndarray:
    """Compute each sentence's share of attention after replay, including that of its copy.

    Parameters
    ----------
    attention
        Each sentence's share before replay, (n,), with sum 1.
    pool
        Indices of the copied sentences. An empty pool changes nothing.
    share
        Total attention on the copies, in [0, 1].

    Returns
    -------
    The shares after replay, (n,).
    """
    before, share = validate_distribution(attention, "attention"), validate_fraction(share, "share", allow_one=True)
    pool_mask = _make_pool_mask(before, pool)
    if not pool_mask.any():
        return before
    return (1 - share) * before + share * np.where(pool_mask, before, 0) / before[pool_mask].sum()


def expected_gain(attention: ArrayLike, pool: Iterable[int], share: float, belief: ArrayLike) -> float:
    """Compute the expected change in the log of gold's attention.

    Sentence i is gold with probability `belief[i]`, (n,). `attention`, `pool` and `share` are as in `slot`.
    """
    before, belief = _validate_attention_and_belief(attention, belief)
    after, support = slot(before, pool, validate_fraction(share, "share")), belief > 0
    return float(belief[support] @ np.log(after[support] / before[support]))


def break_even(pool_attention: float, share: float) -> float:
    """Compute the hit rate above which the expected gain is positive.

    `pool_attention` is the total attention on the pool's sentences before replay, and `share` that on their copies.
    """
    pool_attention, share = (
        validate_fraction(pool_attention, "pool_attention", allow_one=True),
        validate_fraction(share, "share"),
    )
    if not pool_attention or not share:
        raise ToyInputError(f"pool_attention and share must be above 0, got {pool_attention} and {share}")
    return float(-np.log1p(-share) / compute_hit_advantage(pool_attention, share))


def best_pool(attention: ArrayLike, share: float, belief: ArrayLike) -> list[int]:
    """Find the pool with the highest `expected_gain`, whose `attention`, `share` and `belief` it takes.

    Returns sentence indices in descending order of belief / attention, or [] if no pool has a positive gain.
    """
    before, belief = _validate_attention_and_belief(attention, belief)
    share, support = validate_fraction(share, "share"), np.flatnonzero(belief)
    order = support[np.argsort(-belief[support] / before[support], kind="stable")]
    gains = np.log1p(-share) + belief[order].cumsum() * compute_hit_advantage(before[order].cumsum(), share)
    is_rounding = gains.max() < 1e-12
    return [] if is_rounding else order[: gains.argmax() + 1].tolist()


def compute_hit_advantage(pool_attention: np.ndarray | float, share: np.ndarray | float) -> np.ndarray:
    """Compute the gain of a hit minus that of a miss, for `pool_attention` and `share` as in `break_even`."""
    return np.asarray(np.log1p(share / ((1 - share) * pool_attention)))


def _make_pool_mask(attention: np.ndarray, pool: Iterable[int]) -> np.ndarray:
    if not isinstance(pool, Iterable):
        raise ToyInputError(f"pool must be a list of indices, got {pool!r}")
    pool_mask = np.zeros(len(attention), dtype=bool)
    for index in pool:
        if validate_integer(index, "an index in pool", 0) >= len(attention):
            raise ToyInputError(
                f"an index in pool must be below the number of sentences, {len(attention)}, got {index}"
            )
        pool_mask[index] = True
    if pool_mask.any() and not attention[pool_mask].any():
        raise ToyInputError(
            f"pool must include a sentence with attention above 0, got {np.flatnonzero(pool_mask).tolist()}"
        )
    return pool_mask


def _validate_attention_and_belief(attention: ArrayLike, belief: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    before, belief = validate_distribution(attention, "attention"), validate_distribution(belief, "belief")
    if before.shape != belief.shape:
        raise ToyInputError(f"belief must have the length of attention, {len(before)}, got {len(belief)}")
    invalid_indices = np.flatnonzero((belief > 0) & (before == 0))
    if len(invalid_indices):
        raise ToyInputError(f"attention must be above 0 wherever belief is, got 0 at index {invalid_indices[0]}")
    return before, belief
