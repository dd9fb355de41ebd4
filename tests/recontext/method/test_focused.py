"""The `focused` selector against a direct computation on the Hugging Face model's full attention."""

import numpy as np
import pytest

from recontext import Backbone, InputError, Recipe
from recontext.engine import Context, GenerationState
from recontext.method.focused import PARTS
from recontext.text.bm25 import BM25Index
from recontext.text.passages import PassageIndex
from recontext.text.spans import split_sentences
from tests.helpers.tiny_models import (
    HEADS,
    assert_close,
    build_model,
    build_tokenizer,
    get_backbone,
    make_item,
    run_eager_reference,
)

ITEM = make_item(length=500)
TEXT = "\n\n".join(f"Ward {number}\n{passage}" for number, passage in enumerate(ITEM.context.split("\n\n")))


def make_recipe(without=None, **changes):
    return Recipe.focused(without, heads=HEADS, **changes)


def compute_eager_attention(document, question):
    """Return the mean attention pattern of `HEADS`, as [query position, key position]."""
    patterns = run_eager_reference(document.backbone, document.token_ids(question)).attentions
    return np.mean([patterns[layer][0, head].numpy() for layer, head in HEADS], axis=0)


def compute_question_attention(document, question):
    """Return the mean attention from the tokens of `question` on each sentence."""
    rows = [len(document.ids) + index for index in document.prompt.build_suffix(question).question]
    attention = compute_eager_attention(document, question)[rows].mean(0)
    return np.array([attention[document.positions(span)].sum() for span in split_sentences(document.text)])


def compute_reference_rankings(document, question, shortlist):
    """Return the reranked shortlist, and the first-stage ranking of all sentences."""
    spans = split_sentences(document.text)
    passages = PassageIndex.from_sentences(document.text, spans)
    bm25_scores = BM25Index(passages.get_texts_with_headings()).compute_scores(question)
    gain = compute_question_attention(document, question) - compute_question_attention(document, "N/A")
    first_order = np.argsort(-(bm25_scores / bm25_scores.max() + gain / gain.max())).tolist()

    excerpt, excerpt_spans = passages.build_excerpt(first_order[:shortlist])
    excerpt_document = document.backbone.read(excerpt)
    relevance = 0
    for row in compute_eager_attention(excerpt_document, question)[-8:]:
        relevance = row + 0.75 * relevance
        relevance /= relevance.sum()
    rerank_order = np.argsort([-relevance[excerpt_document.positions(span)].sum() for span in excerpt_spans])
    return [spans[first_order[index]] for index in rerank_order], [spans[index] for index in first_order]


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_focused_replays_the_reference_ranking_with_the_best_last(family):
    document = get_backbone(family).read(TEXT)
    reranked, first_stage = compute_reference_rankings(document, ITEM.question, 6)
    assert reranked != first_stage[:6]
    pool = document.replay(ITEM.question, make_recipe(shortlist=6, top_k=8))[0].pool
    assert pool[::-1] == reranked + first_stage[6:8]
    assert document.replay(ITEM.question, make_recipe("reread", top_k=6))[0].pool[::-1] == first_stage[:6]


def test_focused_ablations_give_distinct_rankings():
    document = get_backbone().read(TEXT)
    question = f"In ward 3: {ITEM.question}"
    pools = {tuple(document.replay(question, make_recipe(part, top_k=20))[0].pool) for part in (None, *PARTS)}
    assert len(pools) == 1 + len(PARTS)


def test_focused_batch_equals_single_questions():
    document = get_backbone().read(TEXT)
    recipe = make_recipe(rounds=2, shortlist=4)
    questions = [ITEM.question, "Who swept the west steps?", "?", ITEM.question]
    batched_rounds = [result.rounds for result in document.ask_many(questions, recipe, 0)]
    assert batched_rounds == [document.replay(question, recipe) for question in questions]
    assert batched_rounds[0] != batched_rounds[1]
    assert len(batched_rounds[0][1].pool) == 2 * recipe.top_k


def test_focused_shortlist_skips_duplicate_and_pooled_sentences():
    document = get_backbone().read("The mill is old. " * 9 + "The bell rang. The wall fell.")
    rounds = document.replay("Is the mill old?", make_recipe(rounds=3, top_k=2, shortlist=2))
    assert [len(replay_round.evidence) for replay_round in rounds] == [2, 1, 0]
    assert np.count_nonzero(rounds[0].relevance[document.positions(rounds[0].evidence[0])]) > 0


def test_focused_reranking_runs_hooks_with_its_phase_and_round():
    document = get_backbone().read(TEXT)
    passes_from_position_zero = []

    def record_pass(residual, hook):
        if hook.ctx["positions"][0] == 0:
            passes_from_position_zero.append((hook.ctx["phase"], hook.ctx["round"]))

    with document.backbone.hooks(fwd_hooks=[("blocks.0.hook_resid_post", record_pass)]):
        document.replay(ITEM.question, make_recipe(rounds=2))
    assert passes_from_position_zero == [("readout", 0), ("readout", 1)]


@pytest.mark.parametrize("shortlist", [0, 2.5, None])
def test_focused_rejects_a_shortlist_that_is_not_a_positive_integer(shortlist):
    with pytest.raises(InputError, match="shortlist must be"):
        Recipe.focused(shortlist=shortlist)


@pytest.mark.parametrize("part", ["reread", "attention"])
def test_focused_rejects_a_shortlist_without_reranking(part):
    with pytest.raises(InputError, match="does not use shortlist"):
        Recipe.focused(part, shortlist=4)


@pytest.mark.parametrize("shortlist", [2, 16])
def test_focused_runs_past_the_longrope_threshold(shortlist):
    backbone = Backbone(build_model("phi3-longrope", original_max_position_embeddings=256), build_tokenizer())
    document = backbone.read(make_item(length=400).context)
    result = document.ask("Who built it?", make_recipe(shortlist=shortlist), max_new_tokens=3)
    assert len(result.rounds[0].evidence) == 2


def test_empty_context_matches_hugging_face_on_both_sides_of_the_longrope_threshold():
    backbone = get_backbone("phi3-longrope")
    ids = list(range(10, 60))
    prompts = [ids[:32], ids[:33], ids[5:]]
    for prompt, observation in zip(prompts, Context(backbone, []).observe_suffixes(prompts), strict=True):
        assert_close(observation.logits, run_eager_reference(backbone, prompt).logits[0, -1:])

    reply = GenerationState(backbone.tokens, 4)
    Context(backbone, []).generate_replies([ids[:33]], [reply])
    logits = run_eager_reference(backbone, ids[:33] + reply.ids).logits[0, 32:-1]
    assert reply.ids == logits.argmax(-1).tolist()
    assert len(reply.ids) == 4
    with pytest.raises(InputError, match="changes its rotary embedding past 32"):
        Context(backbone, []).generate_replies([ids[:32]], [GenerationState(backbone.tokens, 4)])
