"""The gate's derivative, against finite differences and against the identity in eager Hugging Face."""

import math
from contextlib import ExitStack

import numpy as np
import pytest
import torch

from probes.interventions import block_attention
from probes.sweeps import Asked, differentiate_gate
from recontext import EvidenceCopy, InputError, Wording
from tests.helpers import tiny_models
from tests.helpers.gate_identity import compute_identity_terms, compute_slope
from tests.helpers.intervention_cases import ANSWER, FERRY, MILL, QUESTION, RIVER, TEXT, read_document
from tests.helpers.tiny_models import assert_close

PAPER_WORDING = Wording.named("paper")
"""It is short enough for a sliding window to include the last copy."""
COPY_OPTIONS = [
    (RIVER, {"keys": "isolated", "values": "isolated", "gate": 2.0}),
    (FERRY, {"position": "original", "values": "cached"}),
    (RIVER, {}),
    (MILL, {"keys": "cached", "values": "cached"}),
]


def build_pool(gates=(1.0,) * 4):
    return [
        EvidenceCopy(span, **options | {"gate": gate * options.get("gate", 1.0)})
        for (span, options), gate in zip(COPY_OPTIONS, gates, strict=True)
    ]


def load_smooth_backbone(family):
    """Route each token to all experts, since a change of route is a discontinuity in a finite difference."""
    if family in ("gpt-oss", "llama4"):
        return tiny_models.build_backbone(family, num_experts_per_tok=4)
    return tiny_models.get_backbone(family)


@pytest.mark.parametrize(
    ("family", "gate"), [("llama", 0.3), ("gemma2", 4.0), ("gpt-oss", 0.3), ("mistral", 4.0), ("gemma4-shared", 4.0)]
)
def test_gate_terms_match_finite_differences_for_each_copy(family, gate):
    document = load_smooth_backbone(family).read(TEXT, PAPER_WORDING)
    with document.move_span(RIVER, 1), document.bias_span(MILL, 1.0):
        gradients = differentiate_gate(Asked(document, QUESTION, build_pool()), ANSWER, gate)
        assert_close(gradients.value, document.logprob(QUESTION, ANSWER, build_pool([gate] * 4)), 1e-5)
        for direction, term in zip(np.eye(4), gradients.terms.sum((0, 1)), strict=True):

            def compute_logprob(step, direction=direction):
                return document.logprob(QUESTION, ANSWER, build_pool(gate * np.exp(step * direction)))

            assert term == pytest.approx(compute_slope(compute_logprob), rel=0.01, abs=2e-5)
    assert abs(gradients.terms.sum((0, 1))).max() > 1e-3


@pytest.mark.parametrize("family", ["llama", "qwen3-yarn", "lfm2", "qwen3.5"])
def test_gate_terms_and_copy_scores_match_identity_for_each_head(family):
    document, pool = tiny_models.get_backbone(family).read(TEXT), [MILL, FERRY]
    terms = differentiate_gate(Asked(document, QUESTION, pool), ANSWER, gate=2.5).terms
    assert_close(terms, compute_identity_terms(document, QUESTION, ANSWER, pool, 2.5), 2e-6)
    attribution = document.attribution(QUESTION, ANSWER, pool)
    assert_close(attribution.copy_scores, compute_identity_terms(document, QUESTION, ANSWER, pool, 1.0), 2e-6)
    assert abs(attribution.copy_scores).max() > 1e-3 and attribution.by_copy.shape == (2,)
    assert document.attribution(QUESTION, ANSWER).copy_scores.shape == (*terms.shape[:2], 0)


def test_integral_of_gate_terms_is_effect_of_copies():
    document = read_document()
    asked = Asked(document, QUESTION, [MILL])
    nodes, weights = np.polynomial.legendre.leggauss(6)
    gates = (nodes + 1) / 2
    integral = sum(
        weight / 2 * differentiate_gate(asked, ANSWER, gate).total / gate
        for gate, weight in zip(gates, weights, strict=True)
    )
    blocked = differentiate_gate(asked, ANSWER, gate=0)
    assert not blocked.terms.any()
    assert integral == pytest.approx(float(document.logprob(QUESTION, ANSWER, [MILL])) - blocked.value, rel=0.01)


def test_readout_differentiates_logits_and_hooked_activations():
    document, residuals = read_document(), []
    asked = Asked(document, QUESTION, build_pool())

    def compute_readout(logits):
        return logits[0, 5] - logits[0, 9] + residuals[-1][0, -1, 3]

    hook = "blocks.1.hook_resid_post", lambda residual, hook: residuals.append(residual)
    with document.backbone.hooks(fwd_hooks=[hook]):
        total = differentiate_gate(asked, ANSWER, readout=compute_readout).total
        slope = compute_slope(lambda step: differentiate_gate(asked, ANSWER, math.exp(step), compute_readout).value)
        terms = differentiate_gate(asked, ANSWER, readout=lambda logits: residuals[-1][0, -1, 3]).terms
    assert total == pytest.approx(slope, rel=0.01)
    assert terms[1].any() and not terms[2].any()


@pytest.mark.parametrize(
    ("family", "is_blocked"), [("llama", True), ("gemma2", False), ("gpt-oss", True), ("llama4", False)]
)
def test_gradients_under_all_interventions_match_explicit_scores_and_finite_differences(family, is_blocked):
    backbone = load_smooth_backbone(family)
    document, pool = backbone.read(TEXT, PAPER_WORDING), build_pool()
    direction = torch.randn(32, generator=torch.Generator().manual_seed(0)) / 20

    def compute_steered_logprob(scale):
        with backbone.hooks(fwd_hooks=[("blocks.0.hook_resid_pre", lambda x, hook: x + 0.2 * scale * direction)]):
            return document.logprob(QUESTION, ANSWER, pool)

    with ExitStack() as stack:
        stack.enter_context(document.move_span(RIVER, 1))
        stack.enter_context(document.bias_span(FERRY, 1.0, heads=[(0, 0), (1, 2)]))
        if is_blocked:
            positions = [*document.positions(MILL), *document.get_copy_positions(QUESTION, pool)[2]]
            stack.enter_context(block_attention(backbone, [0, 1], positions, 12))
        attribution = document.attribution(QUESTION, ANSWER, pool)
        assert_close(attribution.logprob, document.logprob(QUESTION, ANSWER, pool), 1e-5)
        with backbone.hooks(fwd_hooks=[(lambda name: name.endswith("pattern"), lambda pattern, hook: None)]):
            explicit = document.attribution(QUESTION, ANSWER, pool)
        assert_close(attribution.scores, explicit.scores, 2e-6)
        assert_close(attribution.copy_scores, explicit.copy_scores, 2e-6)

        for span in (RIVER, FERRY):

            def compute_biased_logprob(bias, span=span):
                with document.bias_span(span, bias):
                    return document.logprob(QUESTION, ANSWER, pool)

            effect = attribution.by_sentence[attribution.sentences.index(span)]
            assert effect == pytest.approx(compute_slope(compute_biased_logprob), rel=0.01, abs=2e-5)
        scale = torch.zeros((), requires_grad=True)
        with backbone.gradients():
            compute_steered_logprob(scale).backward()
        assert float(scale.grad) == pytest.approx(compute_slope(compute_steered_logprob), rel=0.01, abs=2e-5)
    assert abs(attribution.by_sentence).max() > 2e-4 and abs(scale.grad) > 2e-4


def test_blocked_span_has_zero_attribution():
    document = read_document()
    with document.bias_span(MILL, -math.inf):
        attribution = document.attribution(QUESTION, ANSWER, [MILL])
    assert not attribution.scores[:, :, attribution.sentences.index(MILL)].any() and attribution.copy_scores.all()


def test_differentiate_gate_rejects_invalid_arguments():
    asked = Asked(read_document(), QUESTION, [MILL])
    options_by_message = {
        "gate must be": {"gate": -1},
        "readout must be a function": {"readout": 3},
        "got float": {"readout": lambda logits: 1.0},
        "no gradient": {"readout": lambda logits: logits.detach().sum()},
        "shape \\[640\\]": {"readout": lambda logits: logits[0]},
    }
    for message, options in options_by_message.items():
        with pytest.raises(InputError, match=message):
            differentiate_gate(asked, ANSWER, **options)
    with pytest.raises(InputError, match="no copy to gate"):
        differentiate_gate(asked._replace(pool=()), ANSWER)
