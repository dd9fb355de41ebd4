"""The counterexamples and the remarks of docs/theory.md about the copy bonus."""

import numpy as np
import pytest
from scipy.special import logit

from tests.toy_memory.counterexamples import is_counterexample
from toy_memory import CLAIMS, Case, Claim, Dynamics, check, compute_break_even_hit_rate, replay, replay_vectors


@pytest.mark.parametrize("copy_bonus", [0, 1, 5, 50])
def test_no_bonus_makes_every_memory_monotone(copy_bonus):
    gap = np.logaddexp(0, copy_bonus) + 1.01
    assert replay([gap, 0, 0], 3, Dynamics(copy_bonus=copy_bonus)).gains[0] < 0


def test_bonus_equal_to_largest_gap_makes_memory_monotone():
    scores = np.column_stack([np.zeros(200), -np.random.default_rng(0).uniform(2, 6, (200, 7))])
    assert not replay(scores, 6).monotone.any()
    assert replay(scores, 6, Dynamics(copy_bonus=6)).monotone.all()


def test_first_step_claim_does_not_extend_to_bonus():
    scores = np.append([0, -2], np.full(4094, -20))
    assert np.sign(replay(scores, 3, Dynamics(copy_bonus=5.4)).gains).tolist() == [1, -1, 1]


def test_second_copy_adds_more_than_ln_two_under_hidden_cue():
    case = CLAIMS["bonus-returns-hidden"].counterexample
    assert is_counterexample(CLAIMS["bonus-returns-hidden"], case)
    log_odds = logit(replay_vectors(np.eye(2), case.scores, 2, case.dynamics).answer_weight)
    assert log_odds[2] - log_odds[1] == pytest.approx(1.03, abs=0.005)


def test_nearer_key_loses_score():
    claim = CLAIMS["rope-nearer"]
    case = Case.from_dict(claim.counterexample.as_dict())
    assert is_counterexample(claim, case)
    assert claim.compute_margin(case) == pytest.approx(np.cos(3) - np.cos(6))


def test_break_even_hit_rate_rises_with_bonus():
    hit_rates = [compute_break_even_hit_rate(0.1, copy_bonus) for copy_bonus in (0, 2, 5, 1e6)]
    assert hit_rates == pytest.approx([0.138, 0.260, 0.552, 1], abs=5e-4)
    assert [compute_break_even_hit_rate(pool_attention, 2) for pool_attention in (0, 1)] == [0, 1]


def test_conjecture_is_searched_with_bonus_only_if_setting_requires_it():
    def search_ranges(setting):
        claim = Claim("mine", "A conjecture.", "open", setting, lambda trial: 1, lambda trial: 1)
        return check(claim, 50, max_traces=10).searched

    assert "copy_bonus" not in search_ranges(lambda case: True)
    assert search_ranges(lambda case: case.dynamics.copy_bonus > 0)["copy_bonus"][1] > 5
