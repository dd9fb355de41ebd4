"""The toy models: the paper's associative memory, in three implementations, RoPE's copy bonus, and the slot model."""

from toy_memory.model.boundaries import compute_break_even_hit_rate
from toy_memory.model.case import Case, gram_of
from toy_memory.model.dynamics import Dynamics, Trajectory
from toy_memory.model.embeddings import embed, two_hop
from toy_memory.model.replay_reference import replay_vectors
from toy_memory.model.replay_vectorized import replay
from toy_memory.model.rotary import compute_rope_bonus
from toy_memory.model.slot_model import best_pool, break_even, expected_gain, slot

__all__ = [
    "Case",
    "Dynamics",
    "Trajectory",
    "best_pool",
    "break_even",
    "compute_break_even_hit_rate",
    "compute_rope_bonus",
    "embed",
    "expected_gain",
    "gram_of",
    "replay",
    "replay_vectors",
    "slot",
    "slot_predictors",
    "two_hop",
]
