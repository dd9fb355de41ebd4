"""Mutation tests: the search must refute a proved claim whose hypothesis is weakened, with an unchanged sampler."""

from dataclasses import replace

import numpy as np
import pytest

from tests.toy_memory.counterexamples import is_counterexample
from toy_memory import CLAIMS, check, expected_gain, settings
from toy_memory.model import boundaries, rotary, slot_model
from toy_memory.settings import orthonormal, setting
from toy_memory.verification import conditions
from toy_memory.verification.slot_conditions import make_slot_condition


def measure_widened_boundary(trial):
    """Replace ln 2 with ln 2.02."""
    return min(trial.gaps.min(), trial.leads.min(), trial.log(2.02) + (trial.leads - trial.gaps).min() * trial.beta)


def measure_narrowed_boundary(trial):
    return min(trial.gaps.min(), -trial.log(1.98) - (trial.leads - trial.gaps).min() * trial.beta)


def make_shifted_bonus_boundary(side):
    """Move the boundary by 0.01 out of the premise. `side` is 1 for a premise inside it, and -1 for one outside."""

    def measure_premise(trial):
        slack = trial.log(1 + trial.exp(trial.scaled_bonus)) + (trial.leads - trial.gaps).min() * trial.beta
        return min(trial.gaps.min(), side * slack + 0.01)

    return measure_premise


def measure_coherence_without_n(trial):
    return min(
        conditions.measure_small_gaps(trial),
        -trial.expm1(-trial.gaps.min()) / 4 - settings.compute_coherence(trial.case),
    )


def measure_weakened_lead(trial):
    return trial.gaps.min() + 0.1


@make_slot_condition
def measure_hit_rate_excess(attention, slot):
    pool_indices = sorted(set(slot.pool))
    return (
        np.array(slot.belief)[pool_indices].sum() - attention[pool_indices].sum()
        if len(pool_indices) < len(attention)
        else -1
    )


@make_slot_condition
def measure_gain(attention, slot):
    return expected_gain(attention, slot.pool, slot.share, slot.belief)


@make_slot_condition
def measure_no_gain(attention, slot):
    return 1e-9 - expected_gain(attention, slot.pool, slot.share, slot.belief)


def make_pool_mutation(cue, pool):
    return {"setting": setting(orthonormal, cue, any_beta=True, pool=pool)}


MUTATIONS = [
    ("repaired", {"premise": measure_widened_boundary}),
    ("repaired", {"setting": setting(orthonormal, pool=settings.repeating)}),
    ("eventual", {"premise": measure_weakened_lead}),
    ("fixed-query", {"premise": measure_weakened_lead}),
    ("fixed-query", {"setting": setting(orthonormal, None, any_beta=True)}),
    ("lock-in", {"premise": lambda trial: 0.1 - trial.gaps.min()}),
    ("rate", {"premise": measure_weakened_lead}),
    ("rate", {"setting": setting(orthonormal, any_beta=True)}),
    ("first-step", {"premise": lambda trial: min(trial.gaps.min(), trial.run.gains[0] + 0.01)}),
    ("repaired-scaled", {"premise": measure_widened_boundary}),
    ("shared-direction", {"premise": conditions.measure_answer_lead}),
    ("shared-direction", {"premise": measure_widened_boundary}),
    ("sharp-boundary", {"premise": measure_narrowed_boundary}),
    ("sharp-boundary", {"setting": setting(settings.shared_direction, any_beta=True)}),
    ("coherent-query", {"premise": measure_weakened_lead}),
    ("coherent-hidden", {"premise": measure_coherence_without_n}),
    ("first-step-shared", {"premise": conditions.measure_answer_lead}),
    ("first-step-shared", {"setting": setting(settings.unit)}),
    ("top-k", make_pool_mutation("query", lambda case: not case.dynamics.dedup)),
    ("dedup-stalls", make_pool_mutation(None, settings.deduplicated)),
    ("backfill", make_pool_mutation("query", settings.deduplicated)),
    ("dedup-ceiling", make_pool_mutation("query", lambda case: case.dynamics.top_k < case.n)),
    ("two-hop", {"premise": conditions.accept_any_case}),
    ("backfill-hidden", {"premise": measure_weakened_lead}),
    ("bonus-repaired", {"premise": make_shifted_bonus_boundary(1)}),
    ("bonus-sharp", {"premise": make_shifted_bonus_boundary(-1)}),
    ("bonus-eventual", {"premise": measure_weakened_lead}),
    ("bonus-eventual", {"outcome": lambda trial: trial.run.gains[1]}),
    ("bonus-returns", {"premise": measure_weakened_lead}),
    ("bonus-returns", {"setting": setting(orthonormal, bonus=True)}),
    ("bonus-break-even", {"setting": setting(orthonormal, pool=settings.repeating, bonus=True)}),
    ("slot-gain", {"premise": conditions.accept_any_case}),
    ("slot-break-even", {"premise": measure_hit_rate_excess, "outcome": measure_gain}),
    ("slot-calibrated", {"outcome": measure_no_gain}),
]


@pytest.fixture(autouse=True)
def _disable_shrinking(monkeypatch):
    monkeypatch.setattr("toy_memory.verification.counterexample_search.shrink_counterexample", lambda claim, case: case)


@pytest.mark.parametrize(("name", "changes"), MUTATIONS)
def test_search_refutes_weakened_hypothesis(name, changes):
    finding = check(replace(CLAIMS[name], **changes))
    assert finding.verdict == "refuted"
    assert not is_counterexample(CLAIMS[name], finding.counterexample)


@pytest.mark.parametrize("rank", [lambda attention, belief: attention, lambda attention, belief: belief])
def test_search_refutes_best_pool_with_wrong_order(monkeypatch, rank):
    def find_best_prefix(attention, share, belief):
        order = np.argsort(-rank(attention, np.array(belief))).tolist()
        prefixes = [order[:count] for count in range(len(order) + 1)]
        return max(prefixes, key=lambda pool: expected_gain(attention, pool, share, belief))

    monkeypatch.setattr(slot_model, "best_pool", find_best_prefix)
    assert check(CLAIMS["slot-best-pool"]).verdict == "refuted"


def test_search_refutes_break_even_that_ignores_bonus(monkeypatch):
    compute_hit_rate = boundaries.compute_break_even_hit_rate
    monkeypatch.setattr(boundaries, "compute_break_even_hit_rate", lambda attention, _: compute_hit_rate(attention))
    assert check(CLAIMS["bonus-break-even"]).verdict == "refuted"


@pytest.mark.parametrize(("name", "factor"), [("rope-bonus", 1 + 1e-6), ("rope-bound", 1.05)])
def test_search_refutes_scaled_rope_bonus(monkeypatch, name, factor):
    compute_bonus = rotary.compute_rope_bonus
    monkeypatch.setattr(rotary, "compute_rope_bonus", lambda *arguments: factor * compute_bonus(*arguments))
    assert check(CLAIMS[name]).verdict == "refuted"


def test_mutations_cover_proved_claims():
    proved = {name for name, claim in CLAIMS.items() if claim.expected == "holds"}
    assert proved == {name for name, _ in MUTATIONS} | {"slot-best-pool", "rope-bonus", "rope-bound"}
