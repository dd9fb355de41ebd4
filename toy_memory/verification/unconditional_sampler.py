"""Samplers that ignore a claim's premise, so that the search can detect a premise that is too weak.

The claim's `setting` selects families of memories. Sampling within a family does not depend on the claim.
"""

import itertools
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from toy_memory.model.case import Case, SlotParameters, gram_of
from toy_memory.model.dynamics import Cue, Dynamics
from toy_memory.model.embeddings import embed, two_hop
from toy_memory.model.rotary import KeyMove
from toy_memory.settings import Setting
from toy_memory.verification.unit_cube import DIMENSIONS, Sampler, UnitCubeReader

GAP_SCALE_COORDINATE, NONORTHOGONALITY_COORDINATE = 2, 3  # 0 is the seed, and 1 selects the family

MAX_SMALL_TRACES = 48
MAX_GRAM_TRACES = 512  # validating and factorising a Gram matrix takes cubic time
MAX_STEPS = 128
MAX_POOL_SIZE = 128
MAX_PAIRS = 64
MAX_DISTANCE = 131_072

_CUES: tuple[Cue, ...] = ("hidden", "query")
_GEOMETRIES = ("orthonormal", "shared", "opposed", "random", "norms", "link", "gaussian")
_POOLS = ("one copy", "top-k", "dedup", "backfill")
_RANKINGS = ("equal gaps", "answer first", "answer anywhere")


class _CaseFamily(NamedTuple):
    geometry: str
    cue: Cue
    any_beta: bool
    pool: str
    ranking: str
    has_bonus: bool = False

    def sample_case(
        self, reader: UnitCubeReader, trace_range: tuple[int, int] | None = None, long_run: bool = False
    ) -> Case:
        """Sample a case of this family.

        `trace_range` replaces the default (minimum, maximum) number of traces. With `long_run` the case has up to
        `MAX_STEPS` steps instead of 6.
        """
        if self.pool == "key move":
            return Case([1, 0], steps=3, key_move=_sample_key_move(reader))
        scale, nonorthogonality = reader.read_log_uniform(0.01, 12), 1e-4 + 0.99 * reader.read_uniform() ** 3
        min_traces, max_traces = trace_range or (2, 10 if self.pool == "slot" else MAX_SMALL_TRACES)
        if self.geometry != "orthonormal":
            max_traces = min(max_traces, MAX_GRAM_TRACES)
        n = reader.read_trace_count(max_traces, min(min_traces, max_traces))
        beta = reader.read_beta() if self.any_beta else 1.0
        top_k = 1 if self.pool in ("one copy", "slot") else reader.read_size(min(n, 8), 1)
        bonus = reader.read_scaled_bonus() / beta if self.has_bonus else 0.0
        dynamics = Dynamics(self.cue, beta, top_k, self.pool in ("dedup", "backfill"), self.pool == "backfill", bonus)
        scores = self._sample_scores(reader, n) * scale / beta
        gram = self._sample_gram(reader.rng, n, nonorthogonality)
        slot = _sample_slot(reader, scores) if self.pool == "slot" else None
        steps = reader.read_integer(7, MAX_STEPS) if long_run else reader.read_integer(3, 6)
        return Case(scores, dynamics, steps, gram, slot)

    def _sample_scores(self, reader: UnitCubeReader, n: int) -> np.ndarray:
        """Sample `n` scores with the distractors in descending order."""
        if self.ranking == "equal gaps":
            return np.append(0, -np.ones(n - 1))
        if self.ranking == "answer first":
            return np.append(0, -np.sort(reader.read_relative_gaps(n, 100)))
        sorted_scores, rank = -np.sort(reader.rng.random(n)), reader.read_size(n, 1) - 1
        return np.append(sorted_scores[rank], np.delete(sorted_scores, rank))

    def _sample_gram(self, rng: np.random.Generator, n: int, nonorthogonality: float) -> np.ndarray | None:
        match self.geometry:
            case "shared" | "opposed" | "random":
                return gram_of(embed(n, nonorthogonality, self.geometry, seed=rng))
            case "norms":
                return np.diag(rng.lognormal(sigma=nonorthogonality, size=n))
            case "link":
                return gram_of(two_hop(n, nonorthogonality))
            case "gaussian":
                return gram_of(rng.normal(size=(n, rng.integers(2, 2 * n))))
        return None


def _sample_slot(reader: UnitCubeReader, scores: np.ndarray) -> SlotParameters:
    """Sample a pool, possibly empty or with duplicates, and a belief that adds noise to `scores`."""
    n = len(scores)
    size = reader.read_integer(1, min(n, MAX_POOL_SIZE))
    pool = reader.rng.integers(n, size=0 if reader.rng.random() < 0.05 else size)
    belief = np.exp(scores + reader.read_uniform(0, 4) * reader.rng.normal(size=n))
    return SlotParameters(
        tuple(pool.tolist()), reader.read_uniform(0.01, 0.99), tuple((belief / belief.sum()).tolist())
    )


def _sample_key_move(reader: UnitCubeReader) -> KeyMove:
    """Sample a head with geometric frequencies, of which none to all are used, and a key that may equal the query."""
    distance, new_distance = (reader.read_size(MAX_DISTANCE, 1) for _ in range(2))
    pair_count, base = reader.read_size(MAX_PAIRS, 1), reader.read_log_uniform(100, 1e7)
    frequencies = base ** (-np.arange(pair_count) / pair_count) / reader.read_log_uniform(1, 1000)
    rotated_pair_count = round(pair_count * np.clip(reader.read_uniform(-0.2, 3), 0, 1))
    query, noise = reader.rng.normal(size=(2, 2 * pair_count))
    key = query + max(0, reader.read_uniform(-1, 3)) * noise
    return KeyMove(query.tolist(), key.tolist(), frequencies[:rotated_pair_count].tolist(), distance, new_distance)


def _iter_families(has_bonus: bool) -> Iterator[_CaseFamily]:
    yield from itertools.starmap(
        _CaseFamily, itertools.product(_GEOMETRIES, _CUES, (False, True), _POOLS, _RANKINGS, [has_bonus])
    )
    if has_bonus:
        yield _CaseFamily("orthonormal", "hidden", False, "key move", "equal gaps")
    else:
        yield from (_CaseFamily("orthonormal", "query", False, "slot", ranking) for ranking in _RANKINGS)


@cache
def _make_examples(has_bonus: bool) -> dict[_CaseFamily, Case]:
    """Build one case per family, with nearly orthonormal traces, and top-K and beta above 1 where allowed."""
    point = np.full(DIMENSIONS, 0.45)
    point[NONORTHOGONALITY_COORDINATE] = 0.1
    return {family: family.sample_case(UnitCubeReader(point)) for family in _iter_families(has_bonus)}


def make_unconditional_sampler(setting: Setting) -> Sampler:
    """Build a sampler of small cases from the families that match `setting`. Some cases fall outside it."""
    return _make_sampler(_select_families(setting))


def make_large_samplers(setting: Setting, max_traces: int) -> list[Sampler]:
    """Build three samplers for `setting`: of long runs, of up to `max_traces` traces, and of exactly that many."""
    families = _select_families(setting)
    orthonormal_families = [family for family in families if family.geometry == "orthonormal"]
    return [
        _make_sampler(families, long_run=True),
        _make_sampler(families, trace_range=(MAX_SMALL_TRACES, max_traces)),
        _make_sampler(orthonormal_families or families, trace_range=(max_traces, max_traces)),
    ]


def _select_families(setting: Setting) -> list[_CaseFamily]:
    """Return the families whose example is in `setting`, or all those with no copy bonus if none is.

    Families with a bonus or a key move are used only if `setting` excludes the others, so a conjecture about the
    paper's toy need not mention them.
    """
    for has_bonus in (False, True):
        if families := [family for family, example in _make_examples(has_bonus).items() if setting(example)]:
            return families
    return list(_make_examples(False))


def _make_sampler(
    families: list[_CaseFamily], trace_range: tuple[int, int] | None = None, long_run: bool = False
) -> Sampler:
    return lambda reader: families[reader.read_integer(0, len(families) - 1)].sample_case(reader, trace_range, long_run)
