"""Sampling options of `ask`: their distribution, reproducibility and validation."""

import pytest
import torch
from scipy.stats import chisquare
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from recontext import Backbone, InputError, Recipe
from recontext.engine import Sampling
from recontext.engine.model.spec import ModelSpec
from tests.helpers import tiny_models

VANILLA = Recipe(rounds=0)
QUESTIONS = ["Who built it?", "When?", "Where was the key left in the end?"]


@pytest.fixture(scope="module")
def document():
    return tiny_models.get_backbone().read(tiny_models.make_item().context)


@pytest.mark.parametrize(("temperature", "top_p", "top_k"), [(1.0, 1.0, None), (2.0, 0.7, None), (0.7, 0.95, 4)])
def test_samples_follow_hugging_face_distribution(temperature, top_p, top_k):
    logits = torch.tensor([0.3, 2.0, -1.0, 1.1, 0.0, 1.6, -0.4, 0.8])
    scores = logits[None]
    for warp in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 8), TopPLogitsWarper(top_p)):
        scores = warp(None, scores)
    expected = scores[0].double().softmax(-1)
    sampling, generator = Sampling(temperature, top_p, top_k), torch.Generator().manual_seed(0)
    samples = torch.stack([sampling.perturb_logits(logits, generator).argmax() for _ in range(1500)])
    counts = samples.bincount(minlength=8)
    assert torch.equal(counts > 0, expected > 0)
    assert chisquare(counts[expected > 0], 1500 * expected[expected > 0]).pvalue > 0.001


@pytest.mark.parametrize("options", [{"temperature": 1.5}, {"top_p": 0.9}, {"top_k": 30}])
def test_samples_depend_on_seed_and_not_on_batch(document, options):
    def sample_answers(questions, seed):
        return [result.answer for result in document.ask_many(questions, VANILLA, 6, seed=seed, **options)]

    answers = sample_answers(QUESTIONS, 3)
    assert answers == [document.ask(question, VANILLA, 6, seed=3, **options).answer for question in QUESTIONS]
    resampled = sample_answers([QUESTIONS[1]] * 3, [4, 3, 5])
    assert resampled[1] == answers[1]
    assert len(set(resampled)) == 3


@pytest.mark.parametrize(
    "options", [{"seed": 9}, {"temperature": 0}, {"temperature": 1e-60}, {"top_k": 1}, {"top_p": 1e-9}]
)
def test_greedy_is_default_and_limit_of_each_option(document, options):
    assert document.ask_many(QUESTIONS, VANILLA, 6, **options) == document.ask_many(QUESTIONS, VANILLA, 6)


def test_options_override_sampling_of_thinking_model():
    spec = ModelSpec("tiny", thinking=True, thinking_tokens=8)
    document = Backbone(tiny_models.build_model(), tiny_models.build_tokenizer(), spec).read("A note.")

    def sample_thoughts(**options):
        return {result.thought for result in document.ask_many(["Who?"] * 3, VANILLA, 2, seed=[1, 2, 3], **options)}

    assert len(sample_thoughts()) == len(sample_thoughts(temperature=2)) == 3
    assert len(greedy_thoughts := sample_thoughts(temperature=0)) == 1
    assert sample_thoughts(top_k=1) == greedy_thoughts


@pytest.mark.parametrize(
    ("name", "value"),
    [("temperature", -1), ("temperature", float("nan")), ("temperature", "1"), ("top_p", 0), ("top_p", 95),
     ("top_k", 0), ("top_k", 2.5), ("seed", 0.5), ("seed", [1, 2])],
)  # fmt: skip
def test_invalid_option_is_named(document, name, value):
    with pytest.raises(InputError, match=f"{name} must be"):
        document.ask("Who?", VANILLA, **{name: value})


@pytest.mark.parametrize("scale", [0.1, 5.0])
def test_top_p_keeps_hugging_face_tokens_in_large_vocabulary(scale):
    logits = scale * torch.randn(3000, generator=torch.Generator().manual_seed(0))
    is_kept = Sampling(top_p=0.9).perturb_logits(logits, torch.Generator()) > -1e30
    assert torch.equal(is_kept, TopPLogitsWarper(0.9)(None, logits[None])[0].isfinite())
    assert (is_kept.sum() > 1024) == (scale < 1)
