"""Batched sweeps and the attribution probe, compared with one hooked forward pass per edit."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from probes.causal import run_causal_tests
from probes.interventions import ablate
from probes.sentence_attribution import SentenceAttribution
from probes.sweeps import Asked, ablate_heads, ablate_layers, patch_heads, patch_layers
from recontext import InputError, Recipe
from recontext.engine import prefix_state
from recontext.engine.hardware.batch_limits import get_batch_limits
from tests.helpers import tiny_models
from tests.helpers.tiny_models import assert_close

ITEM = tiny_models.make_item(length=150)
ANSWER = "Oslo harbour"


@pytest.fixture
def backbone():
    return tiny_models.get_backbone()


@pytest.fixture
def prompt(backbone):
    return Asked(backbone.read(ITEM.context), ITEM.question)


def compute_logprob(prompt):
    return float(prompt.document.logprob(prompt.question, ANSWER, prompt.pool))


def compute_patched_logprob(prompt, source, hook_name, last, head=slice(None)):
    """Record `hook_name` in `source`, and overwrite it in `prompt`, with ordinary hooks."""
    backbone = prompt.document.backbone
    token_count = last + len(prompt.document.prompt.answer_ids(ANSWER)) - 1
    source_activations = []

    def overwrite_activation(activation, hook):
        activation[:, -token_count:, head] = source_activations[0][:, -token_count:, head]

    with backbone.hooks(fwd_hooks=[(hook_name, lambda activation, hook: source_activations.append(activation))]):
        compute_logprob(source)
    with backbone.hooks(fwd_hooks=[(hook_name, overwrite_activation)]):
        return compute_logprob(prompt)


@pytest.mark.parametrize("family", ["llama", "gemma2", "llama4", "opt", "qwen3.5", "lfm2"])
def test_head_sweeps_match_hooked_passes(family, monkeypatch):
    backbone = tiny_models.get_backbone(family)
    monkeypatch.setattr(
        prefix_state, "get_batch_limits", lambda device: replace(get_batch_limits(device), suffix_tokens=200)
    )
    prompt = Asked(backbone.read(ITEM.context), ITEM.question)
    source = Asked(backbone.read("Another note. " + ITEM.context), ITEM.question)
    ablated = ablate_heads(prompt, ANSWER)
    patched = patch_heads(prompt, source, ANSWER, last=3)
    assert_close(ablated.logprob, compute_logprob(prompt))
    for layer, head in backbone.all_heads:
        with ablate(backbone, [(layer, head)]):
            assert_close(ablated.logprob + ablated.effects[layer, head], compute_logprob(prompt), 1e-5)
        expected = compute_patched_logprob(prompt, source, f"blocks.{layer}.attn.hook_z", 3, head)
        assert_close(patched.logprob + patched.effects[layer, head], expected, 1e-5)
    assert abs(ablated.effects).max() > 1e-2 and abs(patched.effects).max() > 1e-3


def test_patch_layers_matches_hooked_passes(prompt):
    source = prompt._replace(pool=ITEM.evidence)
    with prompt.document.share_kv_cache():
        patched = patch_layers(prompt, source, ANSWER, last=1)
    expected = [compute_patched_logprob(prompt, source, f"blocks.{layer}.hook_resid_post", 1) for layer in range(3)]
    assert_close(patched.logprob + patched.effects, expected)
    assert_close(patched.logprob + patched.effects[-1], compute_logprob(source))


def mean_ablate_head_1(z, hook):
    z[:, :, 1] = z[:, :, 1].mean(1, keepdim=True)


def test_mean_ablation_matches_hooked_pass(backbone, prompt):
    ablated = ablate_heads(prompt, ANSWER, mean=True)
    with backbone.hooks(fwd_hooks=[("blocks.0.attn.hook_z", mean_ablate_head_1)]):
        assert_close(ablated.logprob + ablated.effects[0, 1], compute_logprob(prompt), 1e-5)


def test_ablate_layers_applies_user_hooks(backbone, prompt):
    with backbone.hooks(fwd_hooks=[("blocks.0.attn.hook_z", mean_ablate_head_1)]):
        ablated = ablate_layers(prompt, ANSWER)
        with ablate(backbone, [(2, head) for head in range(4)]):
            assert_close(ablated.logprob + ablated.effects[2], compute_logprob(prompt), 1e-5)
    assert abs(ablated.logprob - compute_logprob(prompt)) > 1e-3


def test_sweep_does_not_recompute_document(backbone, prompt):
    suffix_ids, answer_ids = prompt.document.encode_for_scoring(ITEM.question, ANSWER)
    start_count = backbone.token_layer_count
    ablate_heads(prompt, ANSWER, last=1)
    sequence_count = len(backbone.all_heads) + 1
    expected_tokens = len(suffix_ids) - 1 + sequence_count * len(answer_ids)
    assert backbone.token_layer_count - start_count == backbone.cfg.n_layers * expected_tokens


def test_sweeps_reject_invalid_arguments(prompt):
    with pytest.raises(InputError, match="last must be"):
        ablate_heads(prompt, ANSWER, last=0)
    with pytest.raises(InputError, match="no hook point"):
        ablate_layers(prompt, ANSWER, "hook_nothing")
    with pytest.raises(InputError, match="cannot be patched"):
        ablate_layers(prompt, ANSWER, "attn.hook_pattern")
    other_model_prompt = Asked(tiny_models.get_backbone("gpt2").read("A note."), "What?")
    with pytest.raises(InputError, match="same backbone"):
        patch_heads(prompt, other_model_prompt, ANSWER)


def test_causal_patches_every_layer_of_model_with_capped_logits():
    backbone = tiny_models.build_backbone("gemma2", num_hidden_layers=12, layer_types=None)
    measurement = run_causal_tests(backbone.read(ITEM.context), ITEM, ITEM.evidence, tiny_models.HEADS)
    assert measurement.arrays["patch_layers"] == list(range(12)) and "logit_gain" not in measurement.metrics
    assert_close(measurement.arrays["patch"][-1], measurement.metrics["replay_logprob"])


def test_attribution_probe_losses_match_hooked_blocking(backbone):
    document = backbone.read(ITEM.context)
    (measurement,) = SentenceAttribution(recipe=Recipe(heads=tiny_models.HEADS), blocked=5)(document, ITEM)
    attribution = document.attribution(ITEM.question, ITEM.answers[0])
    starts = [span.start for span in attribution.sentences]
    blocked_indices = [starts.index(start) for start, _ in measurement.arrays["offsets"]]
    assert len(blocked_indices) == 5 and set(attribution.strongest(2)) <= set(blocked_indices)
    assert_close(measurement.arrays["effect"], attribution.by_sentence[blocked_indices])

    def block_span(span, scores, hook):
        scores[..., list(document.positions(span))] = -np.inf

    intact_logprob = document.logprob(ITEM.question, ITEM.answers[0])
    for index, loss in zip(blocked_indices, measurement.arrays["blocking_loss"], strict=True):
        hook = partial(block_span, attribution.sentences[index])
        with backbone.hooks(fwd_hooks=[(lambda name: name.endswith("scores"), hook)]):
            assert_close(intact_logprob - document.logprob(ITEM.question, ITEM.answers[0]), loss)
    assert measurement.metrics["effect_vs_blocking"] > 0.8
    assert measurement.metrics.keys() == set(SentenceAttribution.metrics)
