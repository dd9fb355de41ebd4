"""The closed form of dF / d ln t, against finite differences and against the copies' whole effect.

The closed form is computed in eager Hugging Face, and F by the engine. With `-m large -s`, the errors are printed.
"""

import math

import numpy as np
import pytest

from probes.sweeps import Asked, differentiate_gate
from recontext import Backbone, EvidenceCopy
from tests.helpers import tiny_models
from tests.helpers.gate_identity import compute_identity_terms, compute_slope
from tests.helpers.intervention_cases import ANSWER, FERRY, MILL, QUESTION, RIVER, TEXT

CASES = [
    (QUESTION, ANSWER, [MILL]),
    ("What did her brother run?", "the ferry", [RIVER, FERRY]),
    ("When was the mill built?", "1950", [MILL]),
]
"""Gold evidence, gold with a distractor, and a wrong answer."""
GATES = (0.1, 1.0, 10.0)
"""One for each of `CASES`."""
QUADRATURE_NODES = 12


def compute_gated_logprob(document, case, gate):
    question, answer, pool = case
    return float(document.logprob(question, answer, [EvidenceCopy(span, gate=gate) for span in pool]))


def compare_derivatives(document, case, gate):
    """Return the closed form at `gate`, and the central difference in ln t."""
    slope = compute_slope(lambda step: compute_gated_logprob(document, case, gate * math.exp(step)))
    return float(compute_identity_terms(document, *case, gate).sum()), slope


def compare_integral(document, case):
    """Return the integral of `differentiate_gate` over ln t up to t = 1, and F(1) - F(0)."""
    question, answer, pool = case
    nodes, weights = np.polynomial.legendre.leggauss(QUADRATURE_NODES)
    # With t = u^3, d ln t = 3 du / u. The nodes then resolve heads that saturate at a small t.
    integral = sum(
        weight / 2 * 3 / node * differentiate_gate(Asked(document, question, pool), answer, node**3).total
        for node, weight in zip((nodes + 1) / 2, weights, strict=True)
    )
    return integral, compute_gated_logprob(document, case, 1.0) - compute_gated_logprob(document, case, 0.0)


def test_closed_form_matches_central_difference_and_whole_effect():
    document = tiny_models.get_backbone("granite-4").read(TEXT)
    for actual, expected in (compare_derivatives(document, CASES[1], 3.0), compare_integral(document, CASES[1])):
        assert abs(expected) > 1e-3
        assert actual == pytest.approx(expected, rel=0.01)


@pytest.mark.large
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-4.0-350m"])
def test_closed_form_matches_on_pretrained_models(model):
    document = Backbone.load(model, dtype="float32", device="cpu").read(TEXT)
    comparisons = {
        "derivative": [compare_derivatives(document, case, gate) for case, gate in zip(CASES, GATES, strict=True)],
        "integral": [compare_integral(document, case) for case in CASES],
    }
    for name, pairs in comparisons.items():
        actual, expected = np.array(pairs).T
        errors = abs(actual - expected)
        print(
            f"{model}, {name}: n = {len(pairs)}, values {expected.min():.3g} to {expected.max():.3g}, "
            f"max error {errors.max():.2g}, max relative error {(errors / abs(expected)).max():.2g}",
            flush=True,
        )
        assert abs(expected).max() > 0.01
        assert actual == pytest.approx(expected, rel=0.01, abs=1e-4)
