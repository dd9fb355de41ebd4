"""Run methods on one item, and compare a measurement with the Hugging Face model on explicit token ids."""

from dataclasses import replace
from functools import partial

import torch

from experiments.plan.catalogue import build_measures
from probes.common.negative_answers import sample_wrong_answers
from probes.measure import derive_item_seed
from recontext import Document
from tests.helpers import tiny_models
from tests.helpers.tiny_models import assert_close, run_eager_reference

ITEM = replace(tiny_models.make_item(), max_new_tokens=4, stop_at_newline=False, answers=("Oslo harbour",))
_WRONG_ANSWER_COUNT = 4


def run_methods(backbone, *methods, item=ITEM):
    """Return the measurements of `methods` on one shared document, by label."""
    document = Document(backbone, item.context)
    measurements = [measurement for measure in build_measures(methods) for measurement in measure(document, item)]
    return {measurement.method: measurement for measurement in measurements}


def run_single_method(backbone, name, **options):
    """Return the measurement of the method `name` on `ITEM`."""
    (measurement,) = run_methods(backbone, {"name": name} | options).values()
    return measurement


def build_prompt_ids(backbone, text=ITEM.context, question=ITEM.question, wording=None, pool=()):
    """Return the token ids of the full prompt."""
    prompt = Document(backbone, text, wording).prompt
    return prompt.prefix.ids + prompt.build_suffix(question, pool).ids


def compute_reference_logits(backbone, ids):
    """Return the Hugging Face model's logits for the token after `ids`."""
    return run_eager_reference(backbone, ids).logits[0, -1]


def compute_reference_logprob(backbone, ids, answer, compute_logits=None):
    """Return the mean log-probability of `answer` after `ids`, with one call of `compute_logits` per token."""
    compute_logits = compute_logits or partial(compute_reference_logits, backbone)
    answer_ids = Document(backbone, "x").prompt.answer_ids(answer)
    logprobs = [
        compute_logits(ids + answer_ids[:index]).log_softmax(-1)[token_id] for index, token_id in enumerate(answer_ids)
    ]
    return torch.stack(logprobs).mean()


def assert_matches_reference(measurement, backbone, ids, compute_logits=None):
    """Assert that `measurement` has the log-probability, margin and greedy output of `compute_logits` after `ids`."""
    compute_logits = compute_logits or partial(compute_reference_logits, backbone)
    gold_logprob = compute_reference_logprob(backbone, ids, ITEM.answers[0], compute_logits)
    assert_close(measurement.metrics["answer_logprob"], gold_logprob)

    wrong_answers = sample_wrong_answers(ITEM, derive_item_seed(ITEM, 0))[:_WRONG_ANSWER_COUNT]
    wrong_logprobs = [compute_reference_logprob(backbone, ids, answer, compute_logits) for (answer,) in wrong_answers]
    assert_close(measurement.metrics["answer_margin"], gold_logprob - sum(wrong_logprobs) / _WRONG_ANSWER_COUNT)

    generated_ids = []
    for _ in range(ITEM.max_new_tokens):
        generated_ids.append(int(compute_logits(ids + generated_ids).argmax()))
    assert measurement.output == backbone.tokens.decode(generated_ids).strip()
