"""The slot model's functions, on known values. Its claims are tested with the others."""

import json
from dataclasses import replace

import numpy as np
import pytest

from tests.toy_memory.counterexamples import is_counterexample
from toy_memory import CLAIMS, Case, ToyInputError, best_pool, break_even, check, expected_gain, slot
from toy_memory.model import slot_model
from toy_memory.verification import conditions

ATTENTION = [0.1, 0.2, 0.7]


@pytest.mark.parametrize(
    ("pool", "share", "after"),
    [
        ([0], 0.25, [0.325, 0.15, 0.525]),
        ([1, 0, 1], 0.3, [0.17, 0.34, 0.49]),
        ([0, 1], 1, [1 / 3, 2 / 3, 0]),
        ([], 0.25, ATTENTION),
        (range(3), 0.25, ATTENTION),
        (np.array([0]), 0, ATTENTION),
    ],
)
def test_attention_after_replay(pool, share, after):
    assert slot(ATTENTION, pool=pool, share=share) == pytest.approx(after)


def test_gain_break_even_and_best_pool():
    assert expected_gain(ATTENTION, [0], 0.25, [0.5, 0, 0.5]) == pytest.approx(np.log(3.25 * 0.75) / 2)
    assert break_even(0.1, 0.25) == pytest.approx(np.log(4 / 3) / np.log(13 / 3))
    assert best_pool(ATTENTION, 0.25, [0.4, 0.1, 0.5]) == [0]
    assert best_pool(ATTENTION, 0.25, ATTENTION) == []


def test_hit_gain_grows_as_log_length():
    for n in (10**3, 10**6):
        gain = np.log(slot(np.full(n, 1 / n), [0, 1], 0.25)[0] * n)
        assert gain == pytest.approx(np.log(n) + np.log(0.25 / 2), abs=7 / n)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (slot, ([1, 2, 7], [0], 0.25), "sum to 1"),
        (slot, ([-0.5, 1.5], [0], 0.25), "non-negative"),
        (slot, ([np.nan, 1], [0], 0.25), "no NaN"),
        (slot, (ATTENTION, [3], 0.25), "number of sentences, 3, got 3"),
        (slot, (ATTENTION, [-1], 0.25), "must be an integer"),
        (slot, (ATTENTION, [True, False, False], 0.25), "must be an integer"),
        (slot, (ATTENTION, 0, 0.25), "list of indices"),
        (slot, (ATTENTION, [0], 1.5), "share must be"),
        (slot, ([0, 1], [0], 0.25), "attention above 0"),
        (expected_gain, ([0, 1], [1], 0.25, [0.5, 0.5]), "got 0 at index 0"),
        (best_pool, (ATTENTION, 0.25, [0.5, 0.5]), "length of attention, 3, got 2"),
        (break_even, (0, 0.25), "above 0, got 0"),
    ],
)
def test_invalid_input_error_names_parameter(function, arguments, message):
    with pytest.raises(ToyInputError, match=message):
        function(*arguments)


@pytest.mark.parametrize("name", [name for name in CLAIMS if name.startswith("slot-")])
def test_search_refutes_additive_copy_model(monkeypatch, name):
    def double_pool_weights(attention, pool, share):
        weights = attention * (1 + np.isin(np.arange(len(attention)), pool))
        return weights / weights.sum()

    def double_without_normalizing(attention, pool, share):
        return attention * (1 + np.isin(np.arange(len(attention)), pool))

    # The divergence's identity is true of any model that gives shares.
    monkeypatch.setattr(
        slot_model, "slot", double_without_normalizing if name == "slot-calibrated" else double_pool_weights
    )
    assert check(CLAIMS[name], 100).verdict == "refuted"


def test_counterexample_retains_slot_after_shrinking_and_serialization():
    weakened = replace(CLAIMS["slot-gain"], premise=conditions.accept_any_case)
    case = Case.from_dict(json.loads(json.dumps(check(weakened).as_dict()))["counterexample"])
    assert case.n == 2 and not case.slot.pool and is_counterexample(weakened, case)
