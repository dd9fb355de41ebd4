"""Hypothesis strategies, for property tests of the claims or of your own variants of them."""

from hypothesis import strategies as st

from toy_memory.model.case import Case
from toy_memory.verification.claim import Claim
from toy_memory.verification.unconditional_sampler import make_unconditional_sampler
from toy_memory.verification.unit_cube import DIMENSIONS, Sampler, UnitCubeReader

GRID_SIZE = 2**16 - 1


def cases(claim: Claim) -> st.SearchStrategy[Case]:
    """Build a strategy for cases that meet the hypotheses of `claim`. They shrink toward few traces and steps.

    For a claim with no sampler, this is `independent_cases`.
    """
    return _make_strategy(claim.sample) if claim.sample else independent_cases(claim)


def independent_cases(claim: Claim) -> st.SearchStrategy[Case]:
    """Build a strategy for cases on both sides of the premise of `claim`. Filter them with `claim.hypotheses`."""
    return _make_strategy(make_unconditional_sampler(claim.setting))


def _make_strategy(sample: Sampler) -> st.SearchStrategy[Case]:
    points = st.tuples(*[st.integers(0, GRID_SIZE)] * DIMENSIONS)
    return points.map(lambda point: sample(UnitCubeReader(value / GRID_SIZE for value in point)))
