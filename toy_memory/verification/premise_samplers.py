"""Samplers of cases that meet a claim's hypotheses by construction, often close to their boundary."""

from dataclasses import replace

import numpy as np
from scipy.optimize import brentq

from toy_memory.model.boundaries import LN2, compute_safe_coherence
from toy_memory.model.case import Case, gram_of
from toy_memory.model.dynamics import Cue, Dynamics
from toy_memory.model.embeddings import embed
from toy_memory.verification.unit_cube import UnitCubeReader


def sample_any_gaps(
    reader: UnitCubeReader, *, any_beta: bool = False, cue: Cue = "hidden", bonus: bool = False
) -> Case:
    beta = reader.read_beta() if any_beta else 1.0
    gaps = reader.read_relative_gaps(reader.read_trace_count(256)) * reader.read_log_uniform(1e-3, 40)
    copy_bonus = reader.read_scaled_bonus() / beta if bonus else 0.0
    return Case(_make_scores(gaps), Dynamics(cue, beta, copy_bonus=copy_bonus), reader.read_steps())


def sample_leading_distractor(reader: UnitCubeReader) -> Case:
    case = sample_any_gaps(reader, any_beta=True, cue=reader.read_cue())
    scores, top_index = case.scores.copy(), reader.read_integer(1, case.n - 1)
    scores[[0, top_index]] = scores[[top_index, 0]]
    return Case(scores, case.dynamics, case.steps)


def sample_inside_boundary(
    reader: UnitCubeReader, *, any_beta: bool = False, shared: bool = False, norms: bool = False, bonus: bool = False
) -> Case:
    """Sample a case that satisfies the repaired condition, often by a tiny margin."""
    n = reader.read_trace_count(24 if shared or norms else 64)
    beta = reader.read_beta() if any_beta else 1.0
    relative_gaps, coherence = reader.read_relative_gaps(n), reader.read_uniform(0, 0.99) if shared else 0.0
    squared_norm = reader.read_log_uniform(0.3, 3) if norms else 1.0
    overlap_ratios = reader.rng.uniform(0.01, 1, n - 1)  # a distractor's overlap with h(0), as a share of the answer's
    scaled_bonus = reader.read_scaled_bonus() if bonus else 0.0
    copy_gain = np.logaddexp(0, scaled_bonus)

    def compute_boundary_margin(scale: float) -> float:
        ratios = np.exp(-scale * relative_gaps)
        leads = squared_norm * (1 - coherence) * (1 - (overlap_ratios if norms else ratios)) / (1 + ratios.sum())
        return float(copy_gain + (beta * leads - scale * relative_gaps).min())

    critical_scale = brentq(compute_boundary_margin, 0, 1 + scaled_bonus + beta * squared_norm, xtol=1e-15)
    scaled_gaps = relative_gaps * critical_scale * (1 - reader.read_slack())
    gram = _make_shared_gram(n, coherence)
    if norms:
        gram = np.diag(squared_norm * np.append(1, overlap_ratios * np.exp(scaled_gaps)))
    dynamics = Dynamics(beta=beta, copy_bonus=scaled_bonus / beta)
    return Case(_make_scores(scaled_gaps / beta), dynamics, reader.read_steps(), gram)


def sample_outside_boundary(reader: UnitCubeReader, *, bonus: bool = False) -> Case:
    """Sample equal gaps that violate the repaired condition, often by a tiny margin."""
    n, beta, coherence = reader.read_trace_count(24), reader.read_beta(), max(0, reader.read_uniform(-0.5, 0.99))
    scaled_bonus = reader.read_scaled_bonus() if bonus else 0.0
    copy_gain = np.logaddexp(0, scaled_bonus)

    def compute_boundary_margin(gap: float) -> float:
        return copy_gain - gap + beta * (1 - coherence) * np.expm1(gap) / (np.exp(gap) + n - 1)

    critical_gap = brentq(compute_boundary_margin, 0, 1 + scaled_bonus + beta, xtol=1e-15)
    gaps = np.full(n - 1, critical_gap / beta / (1 - reader.read_slack()))
    dynamics = Dynamics(beta=beta, copy_bonus=scaled_bonus / beta)
    return Case(_make_scores(gaps), dynamics, 3, _make_shared_gram(n, coherence))


def sample_first_step_gain(reader: UnitCubeReader, *, any_beta: bool = False, shared: bool = False) -> Case:
    """Sample gaps just below the scale at which step 1 stops improving."""
    n = reader.read_trace_count(24 if shared else 64)
    beta = reader.read_beta() if any_beta else 1.0
    relative_gaps, coherence = reader.read_relative_gaps(n, 100), reader.read_uniform(0, 0.99) if shared else 0.0

    def compute_squared_tangent(ratios: np.ndarray) -> float:
        total = ratios.sum()
        return float((ratios @ ratios + coherence * total**2) / (1 + coherence * total) ** 2)

    def compute_first_gain(scale: float) -> float:
        ratios = np.exp(-scale * relative_gaps)
        next_ratios = np.exp(-beta * (1 - coherence) * (1 - ratios) / (1 + ratios.sum())) / 2
        return float(np.log(compute_squared_tangent(ratios) / compute_squared_tangent(next_ratios)))

    scale = brentq(compute_first_gain, 0.5, (1 + beta) / relative_gaps.min(), xtol=1e-15) * (1 - reader.read_slack())
    scores = _make_scores(relative_gaps * scale / beta)
    return Case(scores, Dynamics(beta=beta), reader.read_steps(), _make_shared_gram(n, coherence))


def sample_gaussian_traces(reader: UnitCubeReader) -> Case:
    """Sample Gaussian traces of unequal norm, in as few as two dimensions."""
    n = reader.read_trace_count(24)
    traces = reader.rng.normal(size=(n, reader.read_size(24)))
    traces *= reader.rng.lognormal(sigma=reader.read_uniform(), size=(n, 1))
    gaps = reader.read_relative_gaps(n) * reader.read_log_uniform(1e-2, 10)
    return Case(_make_scores(gaps), Dynamics("query", reader.read_beta()), reader.read_steps(), gram_of(traces))


def sample_safe_coherence(reader: UnitCubeReader) -> Case:
    """Sample cosines of any signs at the largest safe coherence, where the Gram matrix is always positive definite."""
    n = reader.read_trace_count(16)
    gaps = reader.read_relative_gaps(n, 100) * LN2 * (1 - reader.read_slack())
    signs = np.sign(reader.rng.uniform(-1, 1, (n, n)) + reader.read_uniform(-1.5, 1.5))
    signs[0] = np.sign(reader.rng.uniform(-1, 1, n) + reader.read_uniform(-1.5, 1.5))
    upper = np.triu(signs, 1) * compute_safe_coherence(n, gaps.min()) * (1 - max(reader.read_slack(), 1e-9))
    return Case(_make_scores(gaps), steps=reader.read_steps(), gram=np.eye(n) + upper + upper.T)


def sample_small_coherence(reader: UnitCubeReader) -> Case:
    n = reader.read_trace_count(16)
    coherence = 0.05 * (1 - reader.read_slack())
    traces = embed(n, coherence, "opposed" if reader.read_integer(0, 1) else "random", seed=reader.rng)
    return Case(_make_scores(_sample_small_gaps(reader, n)), steps=6, gram=gram_of(traces))


def sample_unequal_norms(reader: UnitCubeReader) -> Case:
    n = reader.read_trace_count(16)
    scores = _make_scores(_sample_small_gaps(reader, n))
    return Case(scores, steps=6, gram=np.diag(reader.rng.uniform(0.95, 1.05, n) ** 2))


def sample_top_k(
    reader: UnitCubeReader, *, cue: Cue | None = "query", dedup: bool = False, backfill: bool | None = False
) -> Case:
    """Sample the answer at any rank, and any top-K below n. A `cue` or `backfill` of None is sampled too."""
    n = reader.read_trace_count(48)
    use_backfill = bool(reader.read_integer(0, 1)) if backfill is None else backfill
    dynamics = Dynamics(
        cue or reader.read_cue(), reader.read_beta(), reader.read_size(min(n - 1, 8), 1), dedup, use_backfill
    )
    sorted_scores = -np.sort(reader.rng.normal(size=n)) * reader.read_log_uniform(0.01, 2) / dynamics.beta
    return Case(np.roll(sorted_scores, 1 - reader.read_size(n, 1)), dynamics, reader.read_steps())


def sample_top_k_with_h1(reader: UnitCubeReader, *, backfill: bool) -> Case:
    """Sample H1 under the hidden cue, with any gaps if `backfill`, and otherwise gaps below ln 2."""
    n = reader.read_trace_count(48)
    if backfill:
        gaps = reader.read_relative_gaps(n) * reader.read_log_uniform(1e-3, 40)
    else:
        gaps = _sample_small_gaps(reader, n)
    dynamics = Dynamics(top_k=reader.read_size(min(n - 1, 8), 1), dedup=backfill, backfill=backfill)
    return Case(_make_scores(gaps), dynamics, 3 if backfill else 6)


def sample_two_hop(reader: UnitCubeReader) -> Case:
    """Sample a two-hop memory whose link is just above or just below its threshold."""
    dynamics = Dynamics(beta=reader.read_beta(), top_k=reader.read_integer(1, 3), dedup=True, backfill=True)
    if dynamics.top_k > 1 and reader.read_integer(0, 1):
        dynamics = replace(dynamics, backfill=False)
    competitor_rank = dynamics.top_k * (1 + dynamics.backfill) - 1
    n = reader.read_trace_count(20, competitor_rank + 2)
    scaled_gaps = np.sort(reader.rng.uniform(0.01, 1, n - 1)) * reader.read_log_uniform(0.1, 5)
    threshold = np.exp(-scaled_gaps[competitor_rank - 1]) - np.exp(-scaled_gaps[-1])
    link = threshold + reader.read_slack() * (1 - threshold if reader.read_integer(0, 1) else -threshold)
    gram = np.eye(n)
    gram[0, 1] = gram[1, 0] = link
    return Case(-np.concatenate([scaled_gaps[-1:], [0], scaled_gaps[:-1]]) / dynamics.beta, dynamics, 3, gram)


def _make_scores(gaps: np.ndarray) -> np.ndarray:
    return np.append(0, -gaps)


def _sample_small_gaps(reader: UnitCubeReader, n: int) -> np.ndarray:
    return reader.read_relative_gaps(n, 30) * reader.read_log_uniform(0.69, 0.01)


def _make_shared_gram(n: int, coherence: float) -> np.ndarray | None:
    return np.where(np.eye(n), 1.0, coherence) if coherence else None
