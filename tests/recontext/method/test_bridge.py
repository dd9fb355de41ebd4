"""The options `bridge` and `both_cues` of `focused`, and the probe `second_hop`."""

import numpy as np
import pytest

from experiments.plan.catalogue import build_measures
from probes.second_hop import SecondHop
from recontext import InputError, Recipe
from recontext.text.item import Item
from recontext.text.spans import split_sentences
from tests.helpers.tiny_models import HEADS, get_backbone, run_eager_reference

TEXT = (
    "Greta Norby built the rye mill. The mill burned once. Norby sold it.\n\n"
    "A mill wheel turns near Ash Lane.\n\n"
    "Greta Norby came, as it is, from Oslo.\n\n"
    "Ash Lane floods in May."
)
QUESTION = "Where was the person who built the rye mill born?"
SENTENCES = split_sentences(TEXT)
BUILT, BURNED, SOLD, WHEEL, OSLO, FLOODS = SENTENCES


@pytest.fixture(scope="module")
def document():
    return get_backbone().read(TEXT)


def compute_eager_rows(document, question, pool=()):
    """Return the suffix, and the mean attention of `HEADS` as [suffix token, sentence]."""
    patterns = run_eager_reference(document.backbone, document.token_ids(question, pool)).attentions
    rows = np.mean([patterns[layer][0, head, len(document.ids) :].numpy() for layer, head in HEADS], axis=0)
    sentence_rows = np.stack([rows[:, document.positions(span)].sum(1) for span in SENTENCES], axis=1)
    return document.build_suffix(question, pool), sentence_rows


def get_sentence_scores(document, replay_round):
    return np.array([replay_round.relevance[document.positions(span)].sum() for span in SENTENCES])


def normalize(scores):
    return scores / scores.max() if scores.max() > 0 else 0 * scores


def test_bridge_reaches_a_sentence_that_shares_no_word_with_the_question(document):
    first, second = document.replay(QUESTION, Recipe.focused("attention", bridge=True, top_k=1, heads=HEADS))
    assert (first.evidence, second.evidence) == ([BUILT], [OSLO])
    assert OSLO not in document.replay(QUESTION, Recipe.focused("attention", rounds=2, top_k=1, heads=HEADS))[1].pool


def test_bridge_masks_the_passages_of_the_pool(document):
    recipe = Recipe.focused(bridge=True, rounds=1, top_k=None, heads=HEADS)
    assert set(document.replay(QUESTION, recipe, [WHEEL, BUILT])[0].evidence) == {OSLO, FLOODS}


@pytest.mark.parametrize("filler_count", [0, 12])
def test_bridge_finds_a_second_hop_in_a_text_with_one_passage(filler_count):
    document = get_backbone().read(" ".join([BUILT.text, *["Rain fell."] * filler_count, OSLO.text]))
    rounds = document.replay(QUESTION, Recipe.focused("attention", bridge=True, top_k=1, heads=HEADS))
    assert [span.text for span in rounds[1].pool] == [BUILT.text, OSLO.text]


def test_bridge_attention_matches_hugging_face(document):
    suffix, rows = compute_eager_rows(document, QUESTION, [BUILT])
    null_suffix, null_rows = compute_eager_rows(document, "N/A", [BUILT])
    gain = (rows[suffix.copies[0]].mean(0) + rows[suffix.question].mean(0)) / 2
    gain -= null_rows[null_suffix.question].mean(0)
    gain[:3] = 0
    assert gain.max() > 0
    recipe = Recipe.focused("reread", bridge=True, rounds=1, heads=HEADS)
    words_recipe = Recipe.focused("attention", bridge=True, rounds=1, heads=HEADS)
    scores, bm25_scores = (
        get_sentence_scores(document, document.replay(QUESTION, each, [BUILT])[0]) for each in (recipe, words_recipe)
    )
    np.testing.assert_allclose(scores, (bm25_scores + normalize(gain)).clip(min=0), atol=2e-3)


def test_both_cues_match_hugging_face_and_share_one_pass(document):
    question = "Who?"  # It shares no word with the text, so BM25 adds nothing.
    question_attention, window_attention = [], []
    for suffix, rows in (compute_eager_rows(document, text) for text in (question, "N/A")):
        question_attention.append(rows[suffix.question].mean(0))
        window = rows[-8]
        for row in rows[-7:]:
            window = (row + 0.75 * window) / 1.75
        window_attention.append(window)
    gains = [normalize(np.subtract(*attention)) for attention in (question_attention, window_attention)]
    assert all(gain.any() for gain in gains)

    document.prefill()
    token_layer_counts = []
    for both_cues in (False, True):
        start_count = document.model.token_layer_count
        (replay_round,) = document.replay(question, Recipe.focused("reread", both_cues=both_cues, heads=HEADS))
        token_layer_counts.append(document.model.token_layer_count - start_count)
    np.testing.assert_allclose(get_sentence_scores(document, replay_round), normalize(sum(gains)).clip(0), atol=2e-3)
    assert token_layer_counts[0] == token_layer_counts[1] > 0


def test_bridge_rejects_an_edited_copy(document):
    with pytest.raises(InputError, match="must be replayed as text"):
        document.replay(QUESTION, Recipe.focused("reread", bridge=True, replay="cached", heads=HEADS))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bridge": True}, "acts from round 2"),
        ({"bridge": True, "rounds": 2, "replay": "isolated"}, "replay must be 'text'"),
        ({"both_cues": True, "without": "question"}, "Remove both_cues"),
        ({"readout_compression": 8, "without": "question"}, "does not use readout_compression"),
    ],
)
def test_option_with_no_effect_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        build_measures([{"name": "focused", **options}])


def test_series_has_the_new_options_only_if_they_are_set():
    options = {"readout_compression": 8, "both_cues": True, "bridge": True}
    (measure,) = build_measures(["focused", {"name": "focused", "rounds": 2, **options}])
    default_series, changed_series = measure.series
    assert options.keys().isdisjoint(default_series.options)
    assert options.items() <= changed_series.options.items()


def measure_second_hop(document, question, evidence=(BUILT, OSLO)):
    probe = SecondHop(without="attention", sentences=1, recipe=Recipe(heads=HEADS))
    (measurement,) = probe(document, Item("mill", TEXT, question, ("Oslo",), evidence))
    return measurement


def test_second_hop_completes_a_chain_that_its_controls_miss(document):
    metrics = measure_second_hop(document, QUESTION).metrics
    assert (metrics["complete_chain"], metrics["true_bridge_chain"]) == (1, 1)
    assert (metrics["chain_over_one_round"], metrics["chain_over_wrong_bridge"]) == (1, 1)
    assert 0 < metrics["one_round_tokens"] <= metrics["replay_tokens"]


def test_true_bridge_completes_a_chain_after_a_wrong_first_round(document):
    metrics = measure_second_hop(document, "Where was the builder born, before the floods?").metrics
    assert (metrics["complete_chain"], metrics["true_bridge_chain"], metrics["chain_over_true_bridge"]) == (0, 1, -1)


def test_second_hop_skips_a_question_with_one_gold_passage(document):
    assert "skipped" in measure_second_hop(document, QUESTION, (BUILT, SOLD)).tags
