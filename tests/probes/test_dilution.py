"""The probes `dilution` and `theorem`, and the other probes' controls, compared with the Hugging Face model."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from torch.nn.functional import cosine_similarity

from experiments.plan.catalogue import build_measures
from probes.common.answer_position import AnswerPosition
from probes.common.rise_metrics import compute_rise_metrics
from probes.measurement import Measurement
from recontext import Document, InputError
from recontext.text.item import Item
from tests.helpers import tiny_models
from tests.helpers.tiny_models import assert_close, run_eager_reference

ITEM = tiny_models.make_item()
(GOLD,) = ITEM.evidence


def read_document(item=ITEM):
    return tiny_models.get_backbone().read(item.context)


def run_probe(name, item=ITEM, **options):
    """Return the probe's measurements, by arm."""
    (probe,) = build_measures([], [{"name": name, "heads": "0-1,1-0,1-3"} | options])
    measurements = {
        measurement.method.removeprefix(f"{probe.label} "): measurement
        for measurement in probe(read_document(item), item)
    }
    assert len(measurements) == len(probe.labels)
    return measurements


@dataclass
class ReferenceResult:
    sentence_shares: dict
    copy_shares: list
    logprob: float
    cosine: float


def run_reference(pool=(), positions=(), bias=0.0, item=ITEM):
    """Run one prompt through the Hugging Face model, with `bias` added to the suffix's scores on `positions`."""
    document = read_document()
    prompt = document.prompt
    target = AnswerPosition.from_item(document, item)
    answer_id = target.answer_ids[0]
    prefix_length = len(document.ids)
    ids = document.ids + target.build_suffix(pool)
    mask = torch.full((len(ids), len(ids)), -torch.inf).triu(1)
    mask[prefix_length:, list(positions)] += bias
    output = run_eager_reference(document.backbone, ids, attention_mask=mask[None, None])

    attention = torch.stack([output.attentions[layer][0, head, -1] for layer, head in tiny_models.HEADS]).mean(0)
    sentences = prompt.candidates(128).spans
    sentence_masses = {span: float(attention[list(prompt.get_positions(span))].sum()) for span in sentences}
    copy_ranges = prompt.build_suffix("?", pool).copies
    copy_masses = [float(attention[prefix_length:][list(copy_range)].sum()) for copy_range in copy_ranges]
    total = sum(sentence_masses.values()) + sum(copy_masses)
    return ReferenceResult(
        sentence_shares={span: mass / total for span, mass in sentence_masses.items()},
        copy_shares=[mass / total for mass in copy_masses],
        logprob=float(output.logits[0, -1].log_softmax(-1)[answer_id]),
        cosine=float(cosine_similarity(output.hidden_states[-1][0, -1], document.backbone.W_U[:, answer_id], 0)),
    )


@pytest.fixture(scope="module")
def dilution():
    return run_probe("dilution", distractors=[0, 1, 500])


def test_dilution_baseline_matches_reference(dilution):
    reference = run_reference()
    shares = list(reference.sentence_shares.values())
    gold_share = reference.sentence_shares[GOLD]
    measurement = dilution["none"]
    assert_close(measurement.metrics["gold_share"], gold_share)
    assert_close(measurement.metrics["top_share"], max(shares))
    assert_close(measurement.metrics["logprob"], reference.logprob)
    bin_edges = [*measurement.arrays["bin_floors"], 1]
    assert_close(measurement.arrays["bin_attention"], np.histogram(shares, bin_edges, weights=shares)[0])
    assert_close(measurement.arrays["bin_gold"], np.histogram([gold_share], bin_edges)[0])


def test_dilution_hit_and_miss_replay_gold_and_most_attended_distractor(dilution):
    baseline = run_reference()
    shares = baseline.sentence_shares
    distractor = max((span for span in shares if span != GOLD), key=shares.get)
    for label, span in (("hit distractors=0", GOLD), ("miss distractors=1", distractor)):
        replayed = run_reference([span])
        (copy_share,) = replayed.copy_shares
        gold_share = replayed.sentence_shares[GOLD] + (copy_share if span == GOLD else 0)
        metrics = dilution[label].metrics
        assert_close(metrics["gain"], replayed.logprob - baseline.logprob)
        assert_close(metrics["attention_gain"], math.log(gold_share / shares[GOLD]))
        assert_close(metrics["pool_log_odds"], math.log(copy_share / (1 - copy_share)))
        assert_close(metrics["log_pool_before"], math.log(shares[span]))

    metrics = dilution["hit distractors=1"].metrics
    assert_close(metrics["log_pool_before"], math.log(shares[GOLD] + shares[distractor]))
    errors = []
    for pool in ([GOLD, distractor], [distractor, GOLD]):  # the probe's order is random
        replayed = run_reference(pool)
        errors.append(
            abs(metrics["gold_share"] - replayed.sentence_shares[GOLD] - replayed.copy_shares[pool.index(GOLD)])
        )
    assert min(errors) < 1e-5 < max(errors)
    assert dilution["miss distractors=500"].tags == {"skipped": "too few distractors"}


def test_dilution_bias_and_mask_edit_scores_on_document(dilution):
    prompt = read_document().prompt
    gold_positions = prompt.get_positions(GOLD)
    baseline = run_reference()
    biased = run_reference(positions=gold_positions, bias=2.0)
    masked = run_reference(positions=set(prompt.document_tokens) - set(gold_positions), bias=-math.inf)
    assert_close(dilution["bias gold"].metrics["gain"], biased.logprob - baseline.logprob)
    assert_close(dilution["bias gold"].metrics["gold_share"], biased.sentence_shares[GOLD])
    assert_close(dilution["masked"].metrics["logprob"], masked.logprob)
    assert dilution["masked"].metrics["gold_share"] == 1
    assert dilution["bias random"].metrics["attention_gain"] < 0 < dilution["bias gold"].metrics["attention_gain"]


def test_dilution_arm_is_independent_of_other_arms(dilution):
    subset = run_probe("dilution", distractors=[1], controls=[])
    assert list(subset) == ["none", "hit distractors=1", "miss distractors=1"]
    for label, measurement in subset.items():
        assert measurement.metrics == pytest.approx(dilution[label].metrics, abs=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"distractors": [1, 1]}, "distinct counts"),
        ({"distractors": [-1]}, "distinct counts"),
        ({"bias": 99}, "bias must be"),
        ({"bias": 1, "controls": ["masked"]}, "does not use bias"),
        ({"controls": ["mask"]}, "controls must be"),
    ],
)
def test_dilution_rejects_invalid_options(options, message):
    with pytest.raises(InputError, match=message):
        run_probe("dilution", **options)


@pytest.mark.parametrize("name", ["dilution", "theorem"])
def test_probe_skips_item_without_gold(name):
    measurements = run_probe(name, Item("one", "Ada keeps the key.", "Who keeps it?", ("Ada",)))
    assert {measurement.tags["skipped"] for measurement in measurements.values()} == {"no gold evidence"}


def test_theorem_arms_match_reference():
    measurements = run_probe("theorem")
    gold_positions = read_document().positions(GOLD)
    gold_cosines = [run_reference([GOLD] * count).cosine for count in range(3)]
    weighted_cosines = [run_reference(positions=gold_positions, bias=math.log(weight)).cosine for weight in (1, 2, 3)]
    assert_close(measurements["gold"].arrays["cosine"], gold_cosines)
    assert_close(measurements["weighted"].arrays["cosine"], weighted_cosines)

    shares = run_reference().sentence_shares
    random_cosine = measurements["random"].arrays["cosine"][2]
    (replayed_span,) = [span for span in shares if abs(run_reference([span] * 2).cosine - random_cosine) < 1e-5]
    assert replayed_span != GOLD
    assert measurements["gold"].tags == {"gold_on_top": shares[GOLD] == max(shares.values())}


def test_rise_metrics_cover_gold_wrong_answers_and_logprob():
    cosines = np.array([[0.1, 0.1, 0.3], [0.2, 0.2, 0.3], [0.3, 0.4, 0.5]])
    metrics = compute_rise_metrics(cosines, [-3, -1, -2])
    assert [metrics[f"{prefix}rises_every_round"] for prefix in ("", "null_", "logprob_")] == [1, 0.5, 0]


def test_control_questions_replace_item_question():
    (assumptions,) = run_probe("assumptions").values()
    (concentration,) = run_probe("concentration").values()
    for prefix, question in (("null_", "N/A"), ("quoted_", GOLD.text)):
        item = replace(ITEM, question=question)
        shares = run_reference(item=item).sentence_shares
        gold_share = shares.pop(GOLD)
        assert_close(assumptions.metrics[f"{prefix}score_gap"], math.log(gold_share / max(shares.values())))
        (expected,) = run_probe("concentration", item).values()
        assert concentration.metrics[f"{prefix}top_0.1%_document"] == expected.metrics["top_0.1%_document"]


def test_attribution_controls_use_wrong_answer_and_quoted_evidence(monkeypatch):
    questions = []
    compute_attribution = Document.attribution

    def plant_gold_effect(document, question, answer, **options):
        questions.append(question)
        attribution = compute_attribution(document, question, answer, **options)
        attribution.scores[0, 0, attribution.sentences.index(GOLD)] = 99 if answer in ITEM.answers else -99
        return attribution

    monkeypatch.setattr(Document, "attribution", plant_gold_effect)
    (measurement,) = run_probe("attribution", blocked=0).values()
    assert [measurement.metrics[f"{prefix}gold_first_by_effect"] for prefix in ("", "null_", "quoted_")] == [1, 0, 1]
    assert questions == [ITEM.question, GOLD.text, ITEM.question]


def test_causal_without_blocking_has_same_other_metrics():
    (with_blocking,) = run_probe("causal", blocking=True).values()
    (without_blocking,) = run_probe("causal", blocking=False).values()
    assert with_blocking.metrics.keys() - without_blocking.metrics.keys() == {"block_copy", "block_original"}
    assert without_blocking.metrics.items() < with_blocking.metrics.items()


def test_causal_distractor_pool_excludes_gold_and_matches_its_length(monkeypatch):
    pools = []

    def record_pool(document, item, pool, *_):
        pools.append(pool)
        return Measurement("")

    monkeypatch.setattr("probes.causal.run_causal_tests", record_pool)
    run_probe("causal", arms=["gold", "distractor"])
    gold_pool, distractor_pool = pools
    assert gold_pool == [GOLD] and GOLD not in distractor_pool
    gold_tokens, distractor_tokens = map(read_document().prompt.count_replay_tokens, pools)
    assert gold_tokens / 2 < distractor_tokens <= gold_tokens
