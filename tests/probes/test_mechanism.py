"""The probe `mechanism`, against the documented single-question calls and eager Hugging Face."""

import math
from contextlib import ExitStack
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from experiments.data import Task
from experiments.measuring import measure_items
from experiments.plan.unused_options import reject_unused_task_options
from experiments.scoring import score
from probes.alignment import Alignment
from probes.common.answer_position import AnswerPosition
from probes.mechanism import ARMS, Mechanism
from probes.mechanism.arms import GoldEvidence
from probes.mechanism.direction_patching import compute_answer_directions, split_change
from recontext import EvidenceCopy, InputError, Recipe, Span
from recontext.engine.forward.forward_pass import ForwardPass
from recontext.text.item import Item
from tests.helpers import tiny_models
from tests.helpers.intervention_cases import ANSWER, FERRY, MILL, QUESTION, TEXT, read_document
from tests.helpers.tiny_models import HEADS, assert_close

RECIPE = Recipe(heads=HEADS)
ITEM = Item("mill", TEXT, QUESTION, (ANSWER,), (MILL,), max_new_tokens=4)
TWO_HOP_ITEM = Item("ferry", TEXT, "Whose brother ran the ferry?", (ANSWER,), (FERRY, MILL), max_new_tokens=4)
CACHED = {"keys": "cached", "values": "cached"}
ISOLATED = {"keys": "isolated", "values": "isolated"}


def measure_arms(document, items, **options):
    records = measure_items(document, items, [Mechanism(recipe=RECIPE, **options)])
    assert [record.error for record in records if record.failed] == []
    return {(record.item, record.arm): record for record in records}


@cache
def measure_all_arms():
    return measure_arms(read_document(), [TWO_HOP_ITEM, ITEM])


def get_record(arm, item=ITEM):
    return measure_all_arms()[item.id, arm]


def assert_matches_public_calls(record, document, pool, item=ITEM):
    assert_close(record.metrics["logprob"], document.logprob(item.question, ANSWER, pool), 1e-5)
    assert record.output == document.ask(item.question, pool=pool, max_new_tokens=4, stop_at_newline=True).answer


@pytest.mark.parametrize(
    ("arm", "pool"),
    [
        ("vanilla", []),
        ("text", [MILL]),
        ("text_twice", [MILL, MILL]),
        ("header", [EvidenceCopy(MILL, gate=0, **CACHED)]),
        ("duplicate", [EvidenceCopy(MILL, position="original", **CACHED)]),
        ("cached", [EvidenceCopy(MILL, **CACHED)]),
        ("isolated", [EvidenceCopy(MILL, **ISOLATED)]),
        ("text_original", [EvidenceCopy(MILL, position="original")]),
        ("computed_keys", [EvidenceCopy(MILL, values="cached")]),
        ("computed_values", [EvidenceCopy(MILL, keys="cached")]),
        ("isolated_keys", [EvidenceCopy(MILL, keys="isolated", values="cached")]),
        ("isolated_values", [EvidenceCopy(MILL, keys="cached", values="isolated")]),
    ],
)
def test_copy_arm_equals_single_question(arm, pool):
    record = get_record(arm)
    assert_matches_public_calls(record, read_document(), pool)
    assert_close(record.metrics["gain"], record.metrics["logprob"] - get_record("vanilla").metrics["logprob"], 1e-5)
    assert record.metrics["f1"] == score(record.output, ITEM)["f1"]


def test_arms_differ_except_for_zero_rotation():
    gains = {arm: get_record(arm).metrics["gain"] for arm in ARMS if "gain" in get_record(arm).metrics}
    assert abs(gains.pop("zero_rotation")) < 1e-5
    assert len(gains) == 19
    assert np.diff(sorted(gains.values())).min() > 1e-6


def test_moved_sentences_are_consecutive_at_the_end():
    document = read_document()
    with document.move_span(FERRY), document.move_span(MILL, len(document.positions(FERRY))):
        assert_matches_public_calls(get_record("moved", TWO_HOP_ITEM), document, [], TWO_HOP_ITEM)


def test_distance_is_applied_or_skipped():
    document = tiny_models.get_backbone().read(TEXT + " It rained." * 80)
    records = measure_arms(document, [replace(ITEM, context=document.text)], arms=["moved_256", "moved_4096"])
    with document.move_span(MILL, 256):
        assert_matches_public_calls(records["mill", "moved_256"], document, [])
    assert records["mill", "moved_4096"].tags["skipped"] == "the document is shorter than the distance"


def test_isolated_in_place_blocks_the_original():
    document = read_document()
    with document.bias_span(MILL, -math.inf):
        pool = [EvidenceCopy(MILL, position="original", **ISOLATED)]
        assert_matches_public_calls(get_record("isolated_in_place"), document, pool)


@pytest.mark.parametrize(("arm", "heads"), [("biased", None), ("biased_heads", HEADS)])
def test_bias_arm_equals_bias_span(arm, heads):
    document = read_document()
    with document.bias_span(MILL, get_record(arm).metrics["bias"], heads):
        assert_matches_public_calls(get_record(arm), document, [])


def test_bias_matches_the_text_copys_rise_in_log_odds():
    for item in (ITEM, TWO_HOP_ITEM):
        rise, biased = get_record("text", item).metrics["gold_log_odds_gain"], get_record("biased", item).metrics
        assert abs(rise) > 0.1
        assert abs(biased["gold_log_odds_gain"] - rise) < abs(biased["bias"] - rise) / 2


def test_alone_reads_only_the_gold_passages():
    passages = TEXT[TEXT.index("The mill") :]
    assert_matches_public_calls(
        get_record("alone", TWO_HOP_ITEM), tiny_models.get_backbone().read(passages), [], TWO_HOP_ITEM
    )
    gold = GoldEvidence(read_document(), TWO_HOP_ITEM, 0).extract_passages()
    assert [span.text for span in gold.spans] == [MILL.text, FERRY.text]


def test_wrong_sentences_are_distinct_and_hold_no_answer():
    for seed in range(5):
        intervention = GoldEvidence(read_document(), TWO_HOP_ITEM, seed).build_intervention("wrong")
        texts = {copy.text for copy in intervention.pool}
        assert len(texts) == 2
        assert texts.isdisjoint({MILL.text, FERRY.text})
        assert not intervention.replays_gold


def test_log_odds_and_greedy_match_equal_eager_attention():
    document = read_document()
    target = AnswerPosition.from_item(document, ITEM)
    prompt_ids = document.ids + target.build_suffix([MILL])
    reference = tiny_models.run_eager_reference(document.backbone, prompt_ids)
    positions = [*document.positions(MILL), *document.get_copy_positions(QUESTION, [MILL])[0]]
    masses = torch.stack([pattern[0, :, -1, positions].sum(-1) for pattern in reference.attentions])

    record = get_record("text")
    assert_close(record.arrays["head_log_odds"], masses.logit(), 0.051)
    selected_masses = torch.stack([masses[head] for head in HEADS])
    assert_close(record.metrics["gold_log_odds"], selected_masses.logit().mean())
    assert_close(record.metrics["gold_attention"], selected_masses.mean())
    assert_close(record.metrics["first_logprob"], reference.logits[0, -1].log_softmax(-1)[target.answer_ids[0]])
    assert record.metrics["greedy_match"] == 0


def test_patches_equal_hooks():
    document, record = read_document(), get_record("patched")
    target = AnswerPosition.from_item(document, ITEM)
    vanilla, replayed = target.compute_residuals([[], [MILL]])
    (direction,) = compute_answer_directions(document.model, target.answer_ids[:1])
    layer = int(record.arrays["patch_layers"][0])

    def add_component(residual, hook):
        residual[0, -1] += (replayed[layer] - vanilla[layer]) @ direction * direction

    with document.backbone.hooks(fwd_hooks=[(f"blocks.{layer}.hook_resid_post", add_component)]):
        patched_logprob = target.compute_logprob([])
    vanilla_logprob = target.compute_logprob([])
    assert record.arrays["along_gain"][0] == pytest.approx(patched_logprob - vanilla_logprob, rel=0.01, abs=1e-5)
    assert record.arrays["whole_gain"][-1] == pytest.approx(target.compute_logprob([MILL]) - vanilla_logprob, rel=0.01)


def test_split_change():
    change = torch.tensor([[3.0, 4.0, 0.0]])
    parts = split_change(change, torch.tensor([1.0, 0.0, 0.0]), torch.tensor([0.0, 0.0, 1.0]))
    assert parts[:, 0].tolist() == [[3, 4, 0], [3, 0, 0], [0, 4, 0], [0, 0, 3]]


def test_long_answer_is_scored_up_to_answer_tokens():
    document = read_document()
    record = measure_arms(document, [ITEM], arms=["text"], answer_tokens=1)["mill", "text"]
    assert_close(record.metrics["logprob"], get_record("text").metrics["first_logprob"], 1e-5)
    assert record.tags["unscored_tokens"] == len(AnswerPosition.from_item(document, ITEM).answer_ids) - 1 > 0


def test_item_without_gold_is_skipped():
    records = measure_arms(read_document(), [replace(ITEM, id="bare", evidence=()), ITEM], arms=["cached"])
    assert records["bare", "cached"].tags["skipped"] == "no gold evidence"
    assert_close(records["mill", "cached"].metrics["gain"], get_record("cached").metrics["gain"], 1e-5)


def test_overlapping_gold_sentences_are_edited_once():
    document = read_document()
    item = replace(ITEM, evidence=(MILL, MILL, Span.of(TEXT, MILL.start + 6, MILL.end)))
    gain = measure_arms(document, [item], arms=["moved"])["mill", "moved"].metrics["gain"]
    assert_close(gain, get_record("moved").metrics["gain"], 1e-5)


@pytest.mark.parametrize(("family", "reason"), [("lfm2", "recurrent layers"), ("gpt2", "learned positions")])
def test_arms_without_meaning_for_the_model_are_skipped(family, reason):
    document = tiny_models.get_backbone(family).read(TEXT)
    probe = Mechanism(recipe=Recipe(heads=[(1, 0)]), arms=["cached", "moved", "text", "biased", "patched"])
    cached, moved, text, biased, patched = measure_items(document, [ITEM], [probe])
    assert reason in cached.tags["skipped"] and reason in moved.tags["skipped"]
    assert_close(text.metrics["logprob"], document.logprob(QUESTION, ANSWER, [MILL]), 1e-5)
    assert biased.metrics["gain"] != 0 and not patched.failed


def test_edited_tokens_are_shared_only_under_the_same_edits(monkeypatch):
    document = read_document()
    expected = []
    for bias in (2.0, 2.0, -1.0, None):
        with ExitStack() as stack:
            if bias is not None:
                stack.enter_context(document.bias_span(MILL, bias))
            expected.append(document.logits(QUESTION)[0, -1])

    token_counts = []
    run_pass = ForwardPass.run

    def count_and_run(self, ids):
        token_counts.append(ids.shape[1])
        return run_pass(self, ids)

    monkeypatch.setattr(ForwardPass, "run", count_and_run)
    suffix = document.build_suffix(QUESTION).ids
    with document.share_kv_cache():
        for bias, logits in zip((2.0, 2.0, -1.0, None), expected, strict=True):
            with ExitStack() as stack:
                if bias is not None:
                    stack.enter_context(document.bias_span(MILL, bias))
                assert_close(document.observe_suffixes([suffix])[0].logits[0], logits)
    assert token_counts == [len(suffix), 1, len(suffix), len(suffix)]


def test_max_new_tokens_is_accepted_because_the_probe_generates():
    task = Task("builtin", max_new_tokens=3)
    reject_unused_task_options(task, [Mechanism()])
    with pytest.raises(InputError, match="no answer is generated"):
        reject_unused_task_options(task, [Alignment()])
