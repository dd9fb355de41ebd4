"""`Document.attribution` against finite differences and autograd through explicit attention."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from experiments.bench_memory import measure_peak_bytes
from recontext import Backbone, InputError, Recipe, Wording
from recontext.engine.attention import autograd
from recontext.view import evidence_page
from tests.helpers.tiny_models import HEADS, assert_close, build_model, build_tokenizer, get_backbone, make_item

ITEM = make_item(length=150)
ANSWER = "Oslo harbour"


def compute_biased_logprob(document, layer, head, span, bias):
    """Return the answer's log-probability with `bias` added to one head's attention scores on `span`."""

    def add_bias(scores, hook):
        scores[:, head, :, list(document.positions(span))] += bias

    with document.backbone.hooks(fwd_hooks=[(f"blocks.{layer}.attn.hook_attn_scores", add_bias)]):
        return document.logprob(ITEM.question, ANSWER, ITEM.evidence)


def compute_scores(backbone):
    return backbone.read(ITEM.context).attribution(ITEM.question, ANSWER).scores


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt-oss", "llama4", "granite-4", "gpt2", "gemma4-shared"])
def test_attribution_equals_finite_differences(family, monkeypatch):
    monkeypatch.setattr(autograd, "_CPU_SCORES", 2**12)  # Forces several blocks of keys.
    document = get_backbone(family).read(ITEM.context)
    attribution = document.attribution(ITEM.question, ANSWER, ITEM.evidence)
    assert attribution.scores.shape == (3, 4, len(attribution.sentences))
    assert_close(attribution.logprob, document.logprob(ITEM.question, ANSWER, ITEM.evidence))
    for layer, scores in enumerate(attribution.scores):
        head, sentence_index = divmod(int(abs(scores).argmax()), len(attribution.sentences))
        span = attribution.sentences[sentence_index]
        upper, lower = (compute_biased_logprob(document, layer, head, span, bias) for bias in (0.05, -0.05))
        assert float(upper - lower) / 0.1 == pytest.approx(scores[head, sentence_index], rel=0.02, abs=2e-5)
    assert abs(attribution.scores).max() > 5e-4


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt-oss", "mistral", "qwen3.5"])
def test_attribution_equals_autograd_through_explicit_attention(family):
    backbone = get_backbone(family)
    # This wording is short enough for a sliding window to include part of the document.
    document = backbone.read(ITEM.context, Wording.named("paper"))
    attribution = document.attribution(ITEM.question, ANSWER)
    sentence_masks = torch.zeros(len(attribution.sentences), len(document.token_ids(ITEM.question)) + 9)
    for mask, span in zip(sentence_masks, attribution.sentences, strict=True):
        mask[list(document.positions(span))] = 1
    bias = torch.zeros(attribution.scores.shape, requires_grad=True)

    def add_bias(scores, hook):
        return scores + (bias[hook.layer()] @ sentence_masks)[:, None, : scores.shape[-1]]

    with backbone.gradients(), backbone.hooks(fwd_hooks=[(lambda name: name.endswith("scores"), add_bias)]):
        document.logprob(ITEM.question, ANSWER).backward()
        assert_close(document.attribution(ITEM.question, ANSWER).scores, bias.grad, 1e-6)
    assert_close(attribution.scores, bias.grad, 1e-6)
    assert bias.grad.abs().max() > 1e-4


def test_attribution_works_in_inference_mode():
    expected = compute_scores(get_backbone())
    with torch.inference_mode():
        assert_close(compute_scores(get_backbone()), expected, 1e-6)


def test_attribution_in_bfloat16_approximates_float32_and_sets_no_weight_gradients():
    expected = compute_scores(get_backbone())
    backbone = Backbone(build_model().bfloat16(), build_tokenizer())
    assert ((compute_scores(backbone) - expected) ** 2).sum() < 0.02 * (expected**2).sum()
    assert all(weight.grad is None for weight in backbone.model.parameters())


def test_attribution_memory_is_linear_in_length_and_constant_in_depth():
    peak_bytes = {}
    for layer_count, length in ((2, 450), (2, 1800), (8, 1800)):
        backbone = Backbone(build_model(num_hidden_layers=layer_count), build_tokenizer())
        document = backbone.read(make_item(length=length).context)
        compute_attribution = partial(document.attribution, ITEM.question, ANSWER)
        peak_bytes[layer_count, length] = measure_peak_bytes(compute_attribution, backbone.device)
    assert peak_bytes[2, 450] < peak_bytes[2, 1800] < 4.5 * peak_bytes[2, 450]
    assert peak_bytes[8, 1800] < 2 * peak_bytes[2, 1800]


def test_logprob_gradient_trains_a_steering_vector_over_a_cached_document():
    backbone = get_backbone()
    document = backbone.read(ITEM.context)
    steering_vector = torch.zeros(32, requires_grad=True)
    optimizer = torch.optim.Adam([steering_vector], lr=0.2)
    initial_logprob = document.logprob(ITEM.question, ANSWER)
    steering_hook = ("blocks.1.hook_resid_mid", lambda residual, hook: residual + steering_vector)
    with backbone.gradients(), backbone.hooks(fwd_hooks=[steering_hook]):
        for _ in range(10):
            optimizer.zero_grad()
            (-document.logprob(ITEM.question, ANSWER)).backward()
            optimizer.step()
        assert document.logprob(ITEM.question, ANSWER) > initial_logprob + 0.5
    assert document.logprob(ITEM.question, ANSWER) == initial_logprob


def test_explain_attributes_the_answer_given_the_final_pool():
    document = get_backbone().read(ITEM.context)
    result = replace(document.ask(ITEM.question, Recipe(heads=HEADS, top_k=2), 0), answer=ANSWER)
    explained = document.explain(result)
    assert_close(explained.attribution.logprob, document.logprob(ITEM.question, ANSWER, result.rounds[-1].pool))
    assert '"strongest":[{' in evidence_page([explained])
    assert '"strongest":[{' not in evidence_page([result])


def test_attribution_rejects_invalid_arguments():
    document = get_backbone().read(ITEM.context)
    with pytest.raises(InputError, match="answer is empty"):
        document.attribution("Who?", " ")
    with pytest.raises(InputError, match="span_tokens must be"):
        document.attribution("Who?", "Ada", span_tokens=0)


def test_explain_rejects_a_result_about_another_document():
    other_result = get_backbone().read("A note.").ask("What?", Recipe(rounds=0), 1)
    with pytest.raises(InputError, match="another document"):
        get_backbone().read(ITEM.context).explain(other_result)
