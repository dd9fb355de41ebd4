"""The search returns the expected verdicts, and detects false claims and faulty dynamics."""

import json
from dataclasses import replace

import numpy as np
import pytest

from tests.toy_memory.counterexamples import is_counterexample
from toy_memory import CLAIMS, Case, Dynamics, ToyInputError, check, verdicts
from toy_memory.model.dynamics import NO_TRACE
from toy_memory.verification import conditions, premise_samplers

PROVED = [
    name for name, claim in CLAIMS.items() if claim.expected == "holds" and not name.startswith(("slot-", "rope-"))
]
SELECT_TRACES = Dynamics.select_traces


def select_least_attended(self, attention, scores, instance_counts):
    return SELECT_TRACES(self, -attention, -scores, instance_counts)


def select_nothing(self, attention, scores, instance_counts):
    picked, lead = SELECT_TRACES(self, attention, scores, instance_counts)
    return np.full_like(picked, NO_TRACE), lead


def select_without_dedup(self, attention, scores, instance_counts):
    return SELECT_TRACES(self, attention, scores, np.ones_like(instance_counts))


def select_first_round_only(self, attention, scores, instance_counts):
    return (select_nothing if instance_counts.max() > 1 else SELECT_TRACES)(self, attention, scores, instance_counts)


def list_proved_except(*excluded):
    return [name for name in PROVED if name not in excluded]


ASSUME_A_RISE = ("first-step", "first-step-shared")
PREDICT_NO_RISE = ("sharp-boundary", "bonus-sharp", "dedup-ceiling", "backfill-hidden")
# No one fault falsifies every claim: some predict a fall, and `first-step` assumes the rise that a fault removes.
FAULTS = [
    *((select_least_attended, name) for name in list_proved_except(*ASSUME_A_RISE, *PREDICT_NO_RISE, "dedup-stalls")),
    *((select_nothing, name) for name in list_proved_except(*ASSUME_A_RISE, *PREDICT_NO_RISE)),
    *((select_without_dedup, name) for name in ("dedup-stalls", "dedup-ceiling", "backfill-hidden", "two-hop")),
    *((select_first_round_only, name) for name in ASSUME_A_RISE),
]


def test_verdicts_match_expected_and_serialize():
    rows = json.loads(json.dumps(verdicts(cases=40), allow_nan=False))
    assert {row["id"]: row["verdict"] for row in rows} == {name: claim.expected for name, claim in CLAIMS.items()}
    assert {row["cases"] for row in rows if row["verdict"] != "refuted"} == {40}
    assert all(row["independent"] for row in rows if row["id"] != "two-hop")  # few memories have a bridge on top
    proved_ranges = {row["id"]: row["searched"] for row in rows if row["verdict"] == "holds"}
    assert all(proved_ranges.pop(name)["distance"][1] > 32_768 for name in ("rope-bonus", "rope-bound"))
    assert [name for name, ranges in proved_ranges.items() if ranges["traces"][1] != 131_072] == ["slot-best-pool"]
    for row in rows:
        claim = CLAIMS[row["id"]]
        assert (row["margin"] > 0) == (row["verdict"] != "refuted")
        if claim.counterexample:
            assert is_counterexample(claim, Case.from_dict(row["counterexample"]))


@pytest.mark.parametrize(("fault", "name"), FAULTS)
def test_search_detects_faulty_dynamics(monkeypatch, fault, name):
    monkeypatch.setattr(Dynamics, "select_traces", fault)
    monkeypatch.setattr("toy_memory.verification.counterexample_search.shrink_counterexample", lambda claim, case: case)
    assert check(CLAIMS[name], 100).verdict == "refuted"


def test_search_detects_boundary_shifted_by_one_millionth():
    def make_scaled_sampler(sample, factor):
        def sample_scaled_case(reader):
            case = sample(reader)
            return Case(case.scores * factor, case.dynamics, case.steps, case.gram)

        return sample_scaled_case

    for name, factor in (("repaired", 1 + 1e-6), ("sharp-boundary", 1 - 1e-6)):
        claim = CLAIMS[name]
        weakened = replace(
            claim, premise=conditions.measure_answer_lead, sample=make_scaled_sampler(claim.sample, factor)
        )
        assert check(weakened).verdict == "refuted"


@pytest.mark.parametrize("name", [name for name, claim in CLAIMS.items() if claim.counterexample])
def test_search_finds_counterexample_without_stored_one(name):
    finding = check(replace(CLAIMS[name], counterexample=None))
    assert finding.verdict == "refuted"
    assert is_counterexample(CLAIMS[name], finding.counterexample)


def test_search_reaches_near_ties():
    finding = check(CLAIMS["repaired"], 300)
    assert finding.near_ties > 0
    assert 0 < finding.margin < 1e-11


def test_vacuous_claim_stays_open():
    as_printed = replace(
        CLAIMS["repaired"], premise=conditions.measure_printed_h2, sample=premise_samplers.sample_any_gaps
    )
    finding = check(as_printed, 50)
    assert (finding.verdict, finding.cases, finding.margin) == ("open", 0, None)
    assert finding.searched == {}


def test_existential_claim_holds_with_one_witness():
    satisfiable = replace(CLAIMS["printed-hypothesis"], outcome=conditions.measure_small_gaps)
    assert check(satisfiable).verdict == "holds"


def test_search_depends_only_on_seed():
    first, repeated, other = (verdicts(20, seed, ["eventual"]) for seed in (1, 1, 2))
    assert first == repeated != other


def test_worker_processes_give_the_same_verdicts():
    arguments = {"cases": 20, "seed": 3, "ids": ["eventual", "relevance-only", "rope-bonus"], "max_traces": 100}
    assert verdicts(**arguments, jobs=2) == verdicts(**arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cases": 0}, "cases"),
        ({"seed": -1}, "seed"),
        ({"jobs": 0}, "jobs"),
        ({"ids": ["true"]}, "unknown claim id"),
        ({"max_traces": 1}, "max_traces"),
        ({"max_traces": 10**9}, "max_traces must be at most"),
    ],
)
def test_invalid_search_arguments_raise(arguments, message):
    with pytest.raises(ToyInputError, match=message):
        verdicts(**arguments)
