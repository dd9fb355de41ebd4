"""The associative memory behind the paper's Theorem 1 (`model`), and claims about it (`verification`).

docs/theory.md defines the notation and proves the claims.
"""

from toy_memory.model import (
    Case,
    Dynamics,
    Trajectory,
    best_pool,
    break_even,
    compute_break_even_hit_rate,
    compute_rope_bonus,
    embed,
    expected_gain,
    gram_of,
    replay,
    replay_vectors,
    slot,
    two_hop,
)
from toy_memory.validation import ToyInputError
from toy_memory.verification import CLAIMS, Claim, Finding, check, verdicts

__all__ = [
    "CLAIMS",
    "Case",
    "Claim",
    "Dynamics",
    "Finding",
    "ToyInputError",
    "Trajectory",
    "best_pool",
    "break_even",
    "check",
    "compute_break_even_hit_rate",
    "compute_rope_bonus",
    "embed",
    "expected_gain",
    "gram_of",
    "replay",
    "replay_vectors",
    "slot",
    "two_hop",
    "verdicts",
]
