"""Structural preconditions of claims: predicates on a case's dynamics and geometry.

The predicates are named as adjectives, to be read as arguments: `setting(orthonormal, pool=backfilled)`.
"""

from collections.abc import Callable

import numpy as np

from toy_memory.model.case import Case
from toy_memory.model.dynamics import Cue

Setting = Callable[[Case], bool]


def setting(
    geometry: Setting,
    cue: Cue | None = "hidden",
    *,
    any_beta: bool = False,
    pool: Setting | None = None,
    bonus: bool = False,
) -> Setting:
    """Build a predicate that accepts the paper's dynamics, relaxed by the arguments.

    Parameters
    ----------
    geometry
        A predicate on the traces, such as `orthonormal` or `unit`.
    cue
        The required cue. None accepts both.
    any_beta
        Accept any inverse temperature, not only 1.
    pool
        A predicate on top-K and dedup, such as `backfilled`. The default is `one_copy`.
    bonus
        Require a `copy_bonus` above 0, instead of exactly 0.
    """

    def matches_setting(case: Case) -> bool:
        dynamics = case.dynamics
        matches_attention = cue in (None, dynamics.cue) and (any_beta or dynamics.beta == 1)
        matches_model = case.slot is None and case.key_move is None and (dynamics.copy_bonus > 0) == bonus
        return bool(matches_model and matches_attention and (pool or one_copy)(case) and geometry(case))

    return matches_setting


def one_copy(case: Case) -> bool:
    return case.dynamics.top_k == 1 and not case.dynamics.dedup


def repeating(case: Case) -> bool:
    return case.dynamics.top_k < case.n and not case.dynamics.dedup


def deduplicated(case: Case) -> bool:
    return case.dynamics.top_k < case.n and case.dynamics.dedup


def not_backfilled(case: Case) -> bool:
    return deduplicated(case) and not case.dynamics.backfill


def backfilled(case: Case) -> bool:
    return deduplicated(case) and case.dynamics.backfill


def get_competitor_rank(case: Case) -> int:
    """Return the rank, among non-bridge distractors, of the one that the answer must pass in round 2."""
    return case.dynamics.top_k * (2 if case.dynamics.backfill else 1) - 1


def allows_second_hop(case: Case) -> bool:
    return case.dynamics.dedup and 1 <= get_competitor_rank(case) <= case.n - 2


def has_slot(case: Case) -> bool:
    return case.slot is not None


def has_key_move(case: Case) -> bool:
    return case.key_move is not None


def has_enumerable_pools(case: Case) -> bool:
    """Return whether `case` is a slot case small enough to enumerate all 2^n pools."""
    return has_slot(case) and case.n <= 16


def anything(case: Case) -> bool:
    return True


def orthonormal(case: Case) -> bool:
    return case.gram is None


def orthogonal(case: Case) -> bool:
    return compute_coherence(case) == 0


def unit(case: Case) -> bool:
    return case.gram is None or bool((case.gram.diagonal() == 1).all())


def shared_direction(case: Case) -> bool:
    """Accept unit traces whose cosines all equal one number in [0, 1)."""
    if case.gram is None:
        return True
    return unit(case) and 0 < case.gram[0, 1] < 1 and (case.gram == case.gram[0, 1]).sum() == case.n * (case.n - 1)


def equal_gaps(case: Case) -> bool:
    return shared_direction(case) and bool((case.scores[1:] == case.scores[1]).all())


def nearly_orthogonal(case: Case) -> bool:
    return unit(case) and compute_coherence(case) <= 0.05


def nearly_unit(case: Case) -> bool:
    squared_norms = np.ones(1) if case.gram is None else case.gram.diagonal()
    return orthogonal(case) and bool(0.95**2 <= squared_norms.min() <= squared_norms.max() <= 1.05**2)


def one_link(case: Case) -> bool:
    """Accept unit traces that are orthogonal, except that traces 0 and 1 have a cosine in [0, 1)."""
    if case.gram is None:
        return True
    return unit(case) and 0 < case.gram[0, 1] < 1 and np.count_nonzero(case.gram) == case.n + 2


def compute_coherence(case: Case) -> float:
    """Compute the largest absolute inner product of two different traces of `case`."""
    return 0.0 if case.gram is None else float(np.abs(np.triu(case.gram, 1)).max())
