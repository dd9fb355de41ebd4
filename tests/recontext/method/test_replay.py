"""The replay loop and the paper's selector."""

import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recontext import Backbone, Document, InputError, Recipe, Span
from recontext.engine.model.spec import ModelSpec
from recontext.method.attention_selector import NO_EVIDENCE, select_span_indices
from recontext.method.control_selectors import make_fixed_selector, select_by_bm25
from tests.helpers.sample_data import SHARED_DIRECTORY, requires_sample_data
from tests.helpers.tiny_models import (
    HEADS,
    assert_close,
    build_model,
    build_tokenizer,
    get_backbone,
    make_item,
    run_eager_reference,
)

ITEM = make_item()
WORDS = st.text(st.characters(codec="utf-8"), min_size=1, max_size=8) | st.sampled_from(
    ["<|im_end|>", "</think>", "海风", "🙂", "e\u0301", "한국어", "Same again. ", "Same again. "]
)
SEPARATORS = st.sampled_from([" ", ". A", "。", "\n", "\n\n", "\r\n", "! "])
DOCUMENT_PARTS = st.lists(st.tuples(WORDS, SEPARATORS), min_size=4, max_size=25)


def test_rounds_extend_the_pool_with_distinct_slices():
    backbone = get_backbone()
    case_counts = Counter()

    @settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @given(DOCUMENT_PARTS, st.integers(1, 6), st.booleans(), st.sampled_from(["context", "prompt"]), st.integers(3, 30))
    def check_replay(parts, top_k, backfill, source, span_tokens):
        text = "Start. " + "".join(word + separator for word, separator in parts)
        recipe = Recipe(
            3, top_k, heads=HEADS, backfill=backfill, source=source, span_tokens=span_tokens, pool_tokens=150
        )
        document = backbone.read(text)
        pool = []
        for replay_round in document.replay("What is it?", recipe):
            assert replay_round.pool == pool + replay_round.evidence
            assert replay_round.evidence == sorted(replay_round.evidence)
            case_counts["evidence in a later round"] += bool(pool and replay_round.evidence)
            pool = replay_round.pool
        assert all(span.text == text[span.start : span.end] == span.text.strip() != "" for span in pool)
        assert len({span.text for span in pool}) == len(pool)
        assert document.prompt.count_replay_tokens(pool) <= 150
        candidates = [span.text for span in document.prompt.candidates(span_tokens).spans]
        assert "".join("".join(candidates).split()) == "".join(text.split())
        case_counts["non-ASCII evidence"] += any(not span.text.isascii() for span in pool)
        case_counts["duplicate sentences"] += len(set(candidates)) < len(candidates)

    check_replay()
    assert len(case_counts) == 3
    assert min(case_counts.values()) >= 10, case_counts


@pytest.mark.parametrize(
    ("options", "pool_texts", "expected"),
    [
        ({"top_k": 3}, set(), [0, 1]),
        ({"top_k": 3, "backfill": True}, set(), [0, 1]),  # The one extra token is in a duplicate of sentence 0.
        ({"top_k": 3, "backfill": True}, {"a"}, [1, 3]),
        ({"top_k": 3}, {"a", "b"}, []),
        ({"top_k": None, "top_p": 0.5}, set(), [0]),
        ({"top_k": None, "top_p": 0.9}, set(), [0, 1, 3]),
        ({"top_k": 3, "top_p": 0.95}, set(), [0, 1]),
    ],
)
def test_selection_applies_top_k_top_p_and_backfill(options, pool_texts, expected):
    relevance = np.array([90, 30, 25, 20, 10, 9, 4, 2]) / 190
    span_indices = np.array([-1, 0, 0, 1, 2, 3, 4, 4])
    span_texts = ["a", "b", "a", "c", "d"]
    assert select_span_indices(relevance, span_indices, span_texts, pool_texts, Recipe(**options)) == expected


def test_question_tokens_count_toward_top_k_but_yield_no_evidence():
    relevance = np.array([0.2, 0.1, 0.7])
    span_indices = np.array([0, 1, NO_EVIDENCE])
    assert select_span_indices(relevance, span_indices, ["a", "b"], set(), Recipe(top_k=2)) == [0]


def test_question_cue_is_the_mean_over_the_question_rows():
    document = get_backbone().read(ITEM.context)
    suffix = document.prompt.build_suffix(ITEM.question, ITEM.evidence)
    patterns = run_eager_reference(document.backbone, document.ids + suffix.ids).attentions
    rows = [len(document.ids) + index for index in suffix.question]
    expected = sum(patterns[layer][0, head, rows].mean(0) for layer, head in HEADS) / len(HEADS)
    document.relevance(ITEM.question, ITEM.evidence, Recipe(heads=HEADS))  # The other cue must not be memoized.
    assert_close(document.relevance(ITEM.question, ITEM.evidence, Recipe(heads=HEADS, cue="question")), expected, 1e-6)


def test_candidates_cover_only_the_document():
    text = "One fact. Another fact."
    document = get_backbone().read(text)
    (replay_round,) = document.replay("Any zebras?", Recipe(1, 10_000, heads=HEADS, source="prompt"))
    assert [span.text for span in replay_round.evidence] == ["One fact.", "Another fact."]
    candidate_ids = np.array(document.ids)[document.prompt.candidates(128).span_indices >= 0]
    assert document.backbone.tokens.decode(candidate_ids.tolist()) == text


@pytest.mark.parametrize("backfill", [False, True])
def test_first_round_does_not_depend_on_the_round_count(backfill):
    def replay(round_count):
        recipe = Recipe(round_count, heads=HEADS, backfill=backfill)
        return get_backbone().read(ITEM.context).replay(ITEM.question, recipe)

    assert replay(1) == replay(2)[:1]


def test_pool_obeys_its_budget_and_counts_omitted_spans():
    document = get_backbone().read(ITEM.context)
    unconstrained, constrained = (
        document.ask(ITEM.question, Recipe(1, 12, heads=HEADS, pool_tokens=budget), 5, False) for budget in (900, 60)
    )
    assert 0 < constrained.replay_tokens <= 60 < unconstrained.replay_tokens
    (constrained_round,) = constrained.rounds
    assert len(constrained_round.evidence) + constrained_round.over_budget == len(unconstrained.rounds[0].evidence)


def test_user_selector_runs_in_the_replay_loop():
    document = get_backbone().read("Tiny. A longer one. The longest of them all.")
    recipe = Recipe(2, 1, selector=lambda query: query.ranked([len(span.text) for span in query.sentences]))
    pool = document.replay("?", recipe)[-1].pool
    assert [span.text for span in pool] == ["The longest of them all.", "A longer one."]
    with pytest.raises(InputError, match="slices of the document"):
        document.replay("?", Recipe(selector=make_fixed_selector([Span(0, 5, "Other")])))


@pytest.mark.parametrize(
    ("text", "question", "expected"),
    [("Ships sail. Bees hum.", "Do bees hum?", "Bees hum."), ("船在航行。蜜蜂在叫。", "蜜蜂呢", "蜜蜂在叫。")],
)
def test_bm25_selector_ranks_by_shared_terms(text, question, expected):
    (replay_round,) = get_backbone().read(text).replay(question, Recipe(1, 1, selector=select_by_bm25))
    assert [span.text for span in replay_round.evidence] == [expected]


def test_invalid_input_is_rejected_before_any_prefill():
    backbone = get_backbone()
    initial_count = backbone.token_layer_count
    document = Document(backbone, make_item(length=1800).context)
    prompt_tokens = len(document.token_ids("Who?"))
    for call, message in [
        (lambda: backbone.read(" \n"), "document is empty"),
        (lambda: backbone.read("half \ud800"), "not valid Unicode"),
        (lambda: backbone.read("word " * 3000), r"needs \d+ tokens .* window is 2048: shorten"),
        (lambda: backbone.read("word " * 500_000), r"over \d+ tokens, and the model's window is 2048"),
        (lambda: document.ask("  "), "question is empty"),
        (
            lambda: document.ask("Who?", Recipe(heads=[(3, 0)], pool_tokens=9)),
            "Head 3-0 is out of range: the model has 3 layers of 4",
        ),
        (lambda: document.ask("Who?", Recipe(heads=[(0, -1)], pool_tokens=9)), "out of range"),
        (lambda: document.ask("Who?", Recipe(heads=[], pool_tokens=9)), "head set is empty"),
        (
            lambda: document.ask("Who?", Recipe(pool_tokens=256)),
            f"needs {prompt_tokens + 256 + 64} tokens .* window is 2048: lower pool_tokens",
        ),
        (lambda: backbone.relevance([5, 10**6], HEADS), "between 0 and 639"),
        (lambda: Recipe(rounds=-1), "rounds must be"),
        (lambda: document.ask("Who?", Recipe(cue_window=99)), "cue_window is 99"),
        (lambda: Recipe.focused(backfill=True), "which a selector replaces"),
        (lambda: Recipe(top_k=0), "top_k must be"),
        (lambda: Recipe(top_p=1.5), "top_p must be"),
        (lambda: Recipe(order="random"), "order must be document or best_last, not 'random'"),
        (lambda: Backbone(build_model(), build_tokenizer(False), ModelSpec(thinking=True)), "no thinking switch"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    assert backbone.token_layer_count == initial_count


@requires_sample_data
@pytest.mark.pretrained
def test_relevance_matches_the_authors_code(smol):
    cases = [json.loads(line) for line in (SHARED_DIRECTORY / "reference_readout.jsonl").read_text().splitlines()]
    assert len(cases) == 16
    for case in cases:
        relevance = smol.relevance(case["prompt_ids"], case["heads"])
        np.testing.assert_allclose(relevance, case["scores"], atol=1e-6, rtol=1e-4)
