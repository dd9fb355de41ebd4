"""Property tests of the claims, their counterexamples, and their predicates on user-defined cases."""

from pathlib import Path

import mpmath
import numpy as np
import pytest
from hypothesis import Phase, find, given, settings, target
from scipy.special import softmax
from scipy.stats import ortho_group

from tests.toy_memory.counterexamples import is_counterexample
from toy_memory import CLAIMS, Case, Dynamics, ToyInputError, embed, replay, replay_vectors, two_hop
from toy_memory.model.boundaries import compute_critical_gap
from toy_memory.strategies import cases, independent_cases
from toy_memory.verification.shrinking import shrink_counterexample

EXAMPLES = 100
SEEDED = settings(max_examples=EXAMPLES, derandomize=True, deadline=None, database=None)
UNREFUTED = [name for name, claim in CLAIMS.items() if claim.expected != "refuted"]
WITH_COUNTEREXAMPLE_TO_MONOTONICITY = [
    name
    for name, claim in CLAIMS.items()
    if claim.counterexample and name not in ("bonus-returns-hidden", "rope-nearer")  # see test_bonus_claims.py
]


@pytest.mark.parametrize("name", UNREFUTED)
def test_hypotheses_imply_the_conclusion(name):
    claim, checked_cases = CLAIMS[name], []

    @SEEDED
    @given(cases(claim))
    def check_property(case):
        if claim.hypotheses(case):
            margin = claim.compute_margin(case)
            checked_cases.append(case)
            assert margin > 0, case.as_dict()
            target(-float(mpmath.log(margin)))

    check_property()
    assert len(checked_cases) >= (0.9 if claim.sample else 0.5) * EXAMPLES


def test_independent_cases_cover_both_sides_of_premise():
    claim, generate_only = CLAIMS["shared-direction"], settings(SEEDED, phases=[Phase.generate])
    assert claim.conclusion(find(independent_cases(claim), claim.hypotheses, settings=generate_only))
    outside = find(independent_cases(claim), lambda case: not claim.conclusion(case), settings=generate_only)
    assert claim.setting(outside) and not claim.hypotheses(outside)


def test_printed_hypothesis_is_unsatisfiable():
    claim, checked_cases = CLAIMS["printed-hypothesis"], []

    @SEEDED
    @given(cases(claim))
    def check_property(case):
        assert claim.hypotheses(case)
        checked_cases.append(case)
        assert claim.compute_margin(case) < -0.5
        target(float(claim.compute_margin(case)))

    check_property()
    assert len(checked_cases) >= 0.9 * EXAMPLES
    assert claim.compute_margin(Case([1e-9, 0])) == pytest.approx(-0.5)


def test_hypothesis_finds_that_relevance_is_not_enough():
    claim = CLAIMS["relevance-only"]
    generate_only = settings(SEEDED, phases=[Phase.generate])
    case = find(
        cases(claim), lambda case: claim.hypotheses(case) and not claim.conclusion(case), settings=generate_only
    )
    assert not replay(case.scores, case.steps).monotone


@pytest.mark.parametrize("name", WITH_COUNTEREXAMPLE_TO_MONOTONICITY)
def test_stored_counterexample_is_minimal_and_matches_reference(name):
    claim = CLAIMS[name]
    case = claim.counterexample
    assert is_counterexample(claim, case)
    assert shrink_counterexample(claim, case) is case
    traces = np.eye(case.n) if case.traces is None else case.traces
    trajectory = replay_vectors(traces, np.linalg.solve(traces, case.scores), case.steps, case.dynamics)
    assert np.diff(trajectory.cosine).min() < -1e-5


def test_eventual_cannot_start_at_step_two():
    assert np.sign(replay([4] + [0] * 7).gains).tolist() == [-1, -1, 1, 1]


@pytest.mark.parametrize(("n", "gap"), [(2, 1.246552), (8, 0.832938), (1000, 0.694148)])
def test_critical_gap(n, gap):
    assert compute_critical_gap(n) == pytest.approx(gap, abs=5e-7)


def test_neighbouring_doubles_fall_on_opposite_sides_of_the_boundary():
    with mpmath.workdps(50):
        boundary = mpmath.findroot(lambda gap: mpmath.log(2) + mpmath.tanh(gap / 2) - gap, 1.2)
        below = float(boundary) if float(boundary) < boundary else np.nextafter(float(boundary), 0)
    inside, outside = Case([below, 0]), Case([np.nextafter(below, 2), 0])
    repaired = CLAIMS["repaired"]
    assert repaired.hypotheses(inside) and repaired.conclusion(inside)
    assert not repaired.hypotheses(outside) and not repaired.conclusion(outside)


def test_constants_in_the_proofs():
    m = np.arange(1, 10_001)
    z = np.geomspace(3, 1e6, 200)[:, None]
    assert ((m + 1) * z / (z + m) ** 2).max() <= 3 / 8
    assert 3 / 8 * np.log(np.e / 1.5) < 0.23 < np.log(4 / 3)
    level = np.log(1.5) + 1 / (m + 2)
    ratio = ((1 - level) / (level + 1 / m)) ** 2 / (m / 9 * np.exp(-2 / (m + 2)))
    assert ratio[:21].max() < 0.875
    assert (1 / np.log(1.5) - 1) ** 2 < 2.16 < 22 / 9 * np.exp(-1 / 12)


def test_first_step_shared_proof_bounds():
    m, mu = np.meshgrid(np.unique(np.geomspace(1, 1e8, 200).round()), np.linspace(0, 0.6, 200))
    level, orthonormal_level = np.log(1.5) / (1 - mu) + 1 / (m + 2), np.log(1.5) + 1 / (m + 2)
    m, mu, level, orthonormal_level = (values[level < 1] for values in (m, mu, level, orthonormal_level))
    u, orthonormal_u = ((values + 1 / m) / (1 - values) for values in (level, orthonormal_level))
    t = 3 / m * np.exp((1 - mu) / (m + 2))
    assert len(m) > 10_000 and (t**2 * m < orthonormal_u**2).all() and orthonormal_u.min() > 0.68
    assert (u - orthonormal_u >= mu * np.log(1.5) * (1 + orthonormal_u) ** 2 / 2).all()
    assert ((1 + mu) * (orthonormal_u**2 + mu) <= (u + mu) ** 2).all()
    assert ((1 + mu) * (t + mu) ** 2 / ((1 / m + mu) * (u + mu) ** 2)).max() < 0.875


@pytest.mark.parametrize(("n", "min_beta"), [(2, 2.0), (131_072, 15.5)])
def test_printed_hypothesis_requires_large_beta(n, min_beta):
    z = np.geomspace(1e-3, 40, 10_000)
    assert (z * (np.exp(z) + n - 1) / np.expm1(z)).min() == pytest.approx(min_beta, abs=0.05)


def test_printed_hypothesis_at_large_beta_improves_without_copies():
    rng, checked_count = np.random.default_rng(0), 0
    for _ in range(500):
        beta, scores = rng.uniform(2, 8), np.append(0, -rng.uniform(0.05, 1, rng.integers(1, 6)))
        weights = [softmax(beta * scores)]
        if (-scores[1:] < weights[0][0] - weights[0][1:]).all():
            checked_count += 1
            for _ in range(3):
                weights.append(softmax(beta * weights[-1]))
            assert (np.diff([values[0] / np.linalg.norm(values) for values in weights]) > 0).all()
            assert CLAIMS["repaired-scaled"].hypotheses(Case(scores, Dynamics(beta=beta)))
    assert checked_count > 50


@pytest.mark.parametrize(("factor", "second_pick"), [(0.99, 0), (1.01, 1)])
def test_opposed_traces_take_the_lead_at_a_coherence_of_order_one_over_n(factor, second_pick):
    n, gap = 50, 0.5
    level = factor * np.expm1(gap) / (2 * (n - 2))
    trajectory = replay([gap] + [0] * (n - 1), 2, traces=embed(n, level / (1 - level), "opposed"))
    assert min(trajectory.picked[1, 0], 1) == second_pick


@pytest.mark.parametrize(("link", "cue", "second_round"), [(0.3, "hidden", 0), (0.2, "hidden", 2), (0.99, "query", 2)])
def test_second_hop_requires_hidden_cue_and_strong_link(link, cue, second_round):
    # The threshold is exp(-1) - exp(-2) = 0.233.
    trajectory = replay([-2, 0, -1, -1.5], 2, Dynamics(cue, dedup=True, backfill=True), two_hop(4, link))
    assert trajectory.picked[:, 0].tolist() == [1, second_round]


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("repaired", Case([0.3, 0], Dynamics(beta=2))),
        ("repaired", Case([0.3, 0], Dynamics("query"))),
        ("repaired", Case([0.3, 0], Dynamics(dedup=True))),
        ("repaired", Case([0.3, 0], gram=[[1, 0.1], [0.1, 1]])),
        ("repaired", Case([0, 0.3])),
        ("repaired", Case([0.3, 0], Dynamics(copy_bonus=1))),
        ("bonus-repaired", Case([0.3, 0])),
        ("lock-in", Case([0.3, 0])),
        ("repaired-scaled", CLAIMS["unequal-norms"].counterexample),
        ("coherent-hidden", CLAIMS["small-coherence"].counterexample),
        ("shared-direction", CLAIMS["small-coherence"].counterexample),
        ("sharp-boundary", Case([4, 0, 1])),
        ("coherent-query", Case([1, 0], Dynamics("query"), gram=[[1, 2], [2, 4]])),
        ("top-k", Case([1, 0], Dynamics("query", top_k=2))),
    ],
)
def test_hypotheses_reject_case_that_violates_one(name, case):
    assert not CLAIMS[name].hypotheses(case)


@pytest.mark.parametrize("name", CLAIMS)
def test_predicates_accept_input_outside_setting(name):
    claim = CLAIMS[name]
    parallel = Case([1, 0], Dynamics("query"), gram=[[1, -1], [-1, 1]])
    assert not claim.hypotheses(parallel)
    # The cosine is 1 throughout, and the second copy multiplies the answer's odds by 3/2.
    assert claim.conclusion(parallel) == (name in ("dedup-ceiling", "bonus-returns-hidden"))


def test_vectors_in_a_rotated_basis_are_recognised():
    basis = ortho_group.rvs(6, random_state=0)
    assert CLAIMS["repaired"].hypotheses(Case.from_vectors(basis, 0.5 * basis[0]))
    traces = embed(5, 0.3) @ basis
    assert CLAIMS["shared-direction"].hypotheses(Case.from_vectors(traces, 0.5 * traces[0]))


def test_tie_raises_only_if_claim_requires_unique_top():
    tied = Case([1, 1, 0], Dynamics("query"))
    with pytest.raises(ToyInputError, match="traces 0 and 1 tie"):
        CLAIMS["fixed-query"].hypotheses(tied)
    assert CLAIMS["top-k"].hypotheses(tied)


def test_margin_below_max_precision_raises():
    with pytest.raises(ToyInputError, match="too large to decide"):
        CLAIMS["top-k"].conclusion(Case([0, 1e4], Dynamics("query")))


def test_exact_tie_has_zero_margin():
    unchanged = Case([1, 0, 0], Dynamics("query", top_k=3))
    assert CLAIMS["fixed-query"].compute_margin(unchanged) == 0


def test_docs_list_status_of_every_claim():
    documentation = (Path(__file__).parents[3] / "docs" / "theory.md").read_text()
    label = {"holds": "proved", "refuted": "refuted", "open": "open"}
    assert [
        name for name, claim in CLAIMS.items() if f"| `{name}` | {label[claim.expected]} |" not in documentation
    ] == []
