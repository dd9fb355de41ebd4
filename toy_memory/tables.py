"""Tidy tables of toy simulations, for figures and reports.

Rows hold only str, int, float and bool. `traces` is the size of a memory and `n` is a number of sampled memories.
`low` and `high` bound a 95% interval: Wilson's for a share, Student's for a mean.
"""

import itertools
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from scipy.special import logit
from scipy.stats import binomtest, ttest_1samp

from toy_memory.model.boundaries import LN2, compute_critical_gap, compute_safe_coherence, compute_temperature_boundary
from toy_memory.model.dynamics import Cue, Dynamics
from toy_memory.model.embeddings import Geometry, embed, two_hop
from toy_memory.model.replay_vectorized import replay
from toy_memory.validation import validate_fraction, validate_integer

Row = dict[str, Any]

CUES: tuple[Cue, ...] = ("hidden", "query")
POOLS = {"repeat": (False, False), "dedup": (True, False), "backfill": (True, True)}
GAPS = [round(0.05 * i, 2) for i in range(1, 31)]
SIZES = [2**i for i in range(1, 10)]
COHERENCES = [round(0.05 * i, 2) for i in range(19)]
BETAS = [2 ** (i / 3) for i in range(-6, 13)]
GEOMETRIES: tuple[Geometry, ...] = ("shared", "random")
COPY_BONUSES = (1, 4, 6)
PHASE_TRACES = 8
PHASE_STEPS = 8
POOL_TRACES = 32


def trajectories(steps: int = 8) -> list[Row]:
    """Trace five example memories for `steps` steps under both cues, and two of them also with copy bonuses.

    Columns: example, traces, gap, copy_bonus, cue, step, cosine, log_odds. Scores are (gap, 0, ..., 0), or as `example`
    says. `log_odds` is that of the attention on the answer.
    """
    examples = [
        ("weak query", 8, 0.3, 0),
        ("confident query", 8, 1.5, 0),
        ("very confident query", 8, 4.0, 0),
        ("one distractor on top", 8, -0.3, 0),
        ("long context", 131_072, 0.5, 0),
        *((f"very confident query, copy bonus {bonus}", 8, 4.0, bonus) for bonus in COPY_BONUSES),
        *((f"long context, copy bonus {bonus}", 131_072, 0.5, bonus) for bonus in COPY_BONUSES),
    ]
    rows: list[Row] = []
    for (example, traces, gap, copy_bonus), cue in itertools.product(examples, CUES):
        scores = np.zeros(traces)
        scores[0 if gap > 0 else 1] = abs(gap)
        trajectory = replay(scores, steps, Dynamics(cue, copy_bonus=copy_bonus))
        labels = {"example": example, "traces": traces, "gap": gap, "copy_bonus": copy_bonus, "cue": cue}
        values = zip(trajectory.cosine.tolist(), logit(trajectory.answer_weight).tolist(), strict=True)
        for step, (cosine, log_odds) in enumerate(values):
            rows.append({**labels, "step": step, "cosine": cosine, "log_odds": log_odds})
    return rows


def phase_diagrams(samples: int = 40, spread: float = 0.2, seed: int = 0) -> list[Row]:
    """Measure the share of monotone memories on three grids, with `samples` memories in each cell.

    Columns: diagram, geometry, gap, y, share, low, high, n.

    `share` of the memories in a cell improve at each of 8 steps under the hidden cue. Each distractor's gap is uniform
    within `gap * (1 +- spread)`. `y` is the number of traces in diagram `size`, the coherence in `coherence` (one panel
    for each geometry, `shared` and `random`) and beta in `temperature`. The last two have 8 traces.
    """
    rng = _make_generator(samples, seed)
    validate_fraction(spread, "spread")

    def iter_cells(
        diagram: str, geometry: str, y: float, size: int, beta: float, traces: np.ndarray | None
    ) -> Iterator[Row]:
        scores = -np.reshape(GAPS, (-1, 1, 1)) * rng.uniform(1 - spread, 1 + spread, (len(GAPS), samples, size))
        scores[..., 0] = 0
        if traces is not None:
            traces = np.broadcast_to(traces, (len(GAPS), *traces.shape))
        for gap, monotone in zip(GAPS, replay(scores, PHASE_STEPS, Dynamics(beta=beta), traces).monotone, strict=True):
            yield {
                "diagram": diagram,
                "geometry": geometry,
                "gap": gap,
                "y": y,
                **_estimate_share(monotone),
                "n": samples,
            }

    rows: list[Row] = []
    for size in SIZES:
        rows += iter_cells("size", "orthonormal", size, size, 1.0, None)
    for geometry, coherence in itertools.product(GEOMETRIES, COHERENCES):
        traces = np.stack([embed(PHASE_TRACES, coherence, geometry, seed=rng) for _ in range(samples)])
        rows += iter_cells("coherence", geometry, coherence, PHASE_TRACES, 1.0, traces)
    for beta in BETAS:
        rows += iter_cells("temperature", "orthonormal", beta, PHASE_TRACES, beta, None)
    return rows


def phase_boundaries() -> list[Row]:
    """Compute the proved boundaries of the phase diagrams.

    Columns: diagram, geometry, kind, claim, gap, y. One curve for each panel, with its points in drawing order.

    Curves are for equal gaps. An `exact` one has monotone memories on its small-gap side and none on the other. The
    `sufficient` one encloses, with the line y = 0, a region that is monotone in every geometry.
    """

    def make_curve_rows(
        diagram: str, geometry: str, kind: str, claim: str, points: Iterator[tuple[float, float]]
    ) -> list[Row]:
        labels = {"diagram": diagram, "geometry": geometry, "kind": kind, "claim": claim}
        return [{**labels, "gap": float(gap), "y": float(y)} for gap, y in points]

    sizes = np.unique(np.geomspace(SIZES[0], SIZES[-1], 40).round().astype(int))
    safe_points = [(gap, float(compute_safe_coherence(PHASE_TRACES, gap))) for gap in np.linspace(0, LN2, 20)]
    gaps, betas = compute_temperature_boundary(PHASE_TRACES, LN2 + np.geomspace(0.01, 20, 160))
    in_range = (gaps <= GAPS[-1]) & (betas >= BETAS[0]) & (betas <= BETAS[-1])
    by_coherence = ((compute_critical_gap(PHASE_TRACES, coherence), coherence) for coherence in COHERENCES)
    by_beta = zip(gaps[in_range], betas[in_range], strict=True)
    return [
        *make_curve_rows(
            "size", "orthonormal", "exact", "sharp-boundary", ((compute_critical_gap(size), size) for size in sizes)
        ),
        *make_curve_rows("coherence", "shared", "exact", "sharp-boundary", by_coherence),
        *make_curve_rows("coherence", "random", "sufficient", "coherent-hidden", iter([*safe_points, (LN2, 0.0)])),
        *make_curve_rows("temperature", "orthonormal", "exact", "sharp-boundary", by_beta),
    ]


def perturbations(samples: int = 400, seed: int = 0) -> list[Row]:
    """Measure the effect of noise and unequal norms, with `samples` memories in each row.

    Columns: perturbation, amount, cue, share, low, high, n.

    `share` of memories are monotone over 8 steps when `noise` or `norm_spread` disturbs 8 orthonormal traces. Gaps are
    uniform in (0, ln 2), so every undisturbed memory is.
    """
    rng = _make_generator(samples, seed)
    rows = []
    for name, amount in itertools.product(("noise", "norm_spread"), (0.0, 0.05, 0.1, 0.2, 0.4)):
        noise, norm_spread = (amount, 0.0) if name == "noise" else (0.0, amount)
        traces = [embed(PHASE_TRACES, noise=noise, norm_spread=norm_spread, seed=rng) for _ in range(samples)]
        scores = -rng.uniform(0, LN2, (samples, PHASE_TRACES))
        scores[:, 0] = 0
        for cue in CUES:
            monotone = replay(scores, PHASE_STEPS, Dynamics(cue), traces).monotone
            rows.append({"perturbation": name, "amount": amount, "cue": cue, **_estimate_share(monotone), "n": samples})
    return rows


def top_k_rounds(samples: int = 200, top_k: int = 4, seed: int = 0) -> list[Row]:
    """Measure the gain of rounds that select `top_k` traces, with `samples` memories in each row.

    Columns: cue, pool, top_k, answer_rank, round, cosine, gain, gain_low, gain_high, share, low, high, n.

    32 orthonormal traces have standard normal scores, and the answer has the score of rank `answer_rank` (1 is the
    best). `pool` is `repeat`, `dedup` or `backfill`. `cosine` is the mean after the round, `gain` its mean change in
    that round, and `share` of the memories improved in it.
    """
    sorted_scores = -np.sort(_make_generator(samples, seed).normal(size=(samples, POOL_TRACES)))
    rows = []
    for cue, pool, rank in itertools.product(CUES, POOLS, range(1, min(3 * top_k, POOL_TRACES) + 1)):
        dynamics = Dynamics(cue, 1.0, top_k, *POOLS[pool])
        cosine = replay(np.roll(sorted_scores, 1 - rank, axis=1), 3, dynamics).cosine
        for step in (1, 2, 3):
            labels = {"cue": cue, "pool": pool, "top_k": top_k, "answer_rank": rank, "round": step}
            improved_share = _estimate_share(cosine[:, step] > cosine[:, step - 1])
            rows.append({**labels, **_estimate_gain(cosine, step), **improved_share, "n": samples})
    return rows


def two_hop_rounds(samples: int = 200, top_k: int = 2, seed: int = 0) -> list[Row]:
    """Measure how often `top_k` selection reaches a linked answer, with `samples` memories in each row.

    Columns: cue, pool, top_k, link, round, cosine, gain, gain_low, gain_high, share, low, high, n.

    Of 32 traces with standard normal scores, the bridge has the best and the answer the worst; `link` is their cosine.
    `share` of the memories have copied the answer by that round. Other columns are as in `top_k_rounds`.
    """
    sorted_scores = -np.sort(_make_generator(samples, seed).normal(size=(samples, POOL_TRACES)))
    scores = np.roll(sorted_scores, 1, axis=1)
    rows = []
    for cue, pool, link in itertools.product(CUES, POOLS, [i / 10 for i in range(10)]):
        trajectory = replay(scores, 3, Dynamics(cue, 1.0, top_k, *POOLS[pool]), two_hop(POOL_TRACES, link))
        for step in (1, 2, 3):
            labels = {"cue": cue, "pool": pool, "top_k": top_k, "link": link, "round": step}
            copied_share = _estimate_share((trajectory.picked[:, :step] == 0).any(axis=(1, 2)))
            rows.append({**labels, **_estimate_gain(trajectory.cosine, step), **copied_share, "n": samples})
    return rows


def _make_generator(samples: int, seed: int) -> np.random.Generator:
    validate_integer(samples, "samples", 2)
    return np.random.default_rng(validate_integer(seed, "seed", 0))


def _estimate_share(outcomes: np.ndarray) -> Row:
    low, high = _compute_wilson_interval(int(outcomes.sum()), len(outcomes))
    return {"share": float(outcomes.mean()), "low": low, "high": high}


@cache
def _compute_wilson_interval(successes: int, trials: int) -> tuple[float, float]:
    low, high = binomtest(successes, trials).proportion_ci(method="wilson")
    return float(low), float(high)


def _estimate_gain(cosine: np.ndarray, step: int) -> Row:
    change = cosine[:, step] - cosine[:, step - 1]
    low, high = ttest_1samp(change, 0).confidence_interval() if np.ptp(change) else (change[0], change[0])
    gain = {"gain": float(change.mean()), "gain_low": float(low), "gain_high": float(high)}
    return {"cosine": float(cosine[:, step].mean()), **gain}
