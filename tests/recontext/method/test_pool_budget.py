"""The default pool budget, and the validation of a pool."""

import random

import pytest

from recontext import Backbone, Document, InputError, Recipe, Span
from recontext.method.control_selectors import make_budget_recipe, make_fixed_selector
from tests.helpers.tiny_models import HEADS, build_model, build_tokenizer, get_backbone, make_item

WINDOW = 2048
ALL_SENTENCES = Recipe(rounds=1, top_k=None, selector=lambda query: query.sentences)


@pytest.mark.parametrize("max_new_tokens", [1, 300])
def test_default_budget_is_the_remainder_of_the_window(max_new_tokens):
    document = get_backbone().read(make_item(length=1200).context)
    result = document.ask("Who?", ALL_SENTENCES, max_new_tokens, stop_at_newline=True)
    unused_tokens = WINDOW - len(document.token_ids("Who?", result.rounds[0].pool)) - max_new_tokens
    assert 0 <= unused_tokens < 40
    assert result.replay_tokens > WINDOW // 8
    assert result.rounds[0].over_budget > 0


def test_replay_selects_the_same_pool_as_ask_and_obeys_default_pool_limit():
    document = get_backbone().read(make_item(length=1800).context)
    assert document.replay("Who?", ALL_SENTENCES) == document.ask("Who?", ALL_SENTENCES).rounds
    document.default_pool_limit = 60
    assert 0 < document.prompt.count_replay_tokens(document.replay("Who?", ALL_SENTENCES)[0].pool) <= 60


def test_default_budget_ends_at_the_longrope_threshold():
    backbone = Backbone(build_model("phi3-longrope", original_max_position_embeddings=512), build_tokenizer())
    document = backbone.read(make_item().context)
    (replay_round,) = document.ask("Who?", ALL_SENTENCES, 3).rounds
    assert replay_round.over_budget > 0
    assert 470 < len(document.token_ids("Who?", replay_round.pool)) <= 512 - 3


def test_ask_raises_before_the_prefill_if_no_sentence_fits():
    backbone = get_backbone()
    initial_count = backbone.token_layer_count
    document = Document(backbone, make_item().context)
    max_new_tokens = WINDOW - len(document.token_ids("Who?")) - 3
    document.validate_request("Who?", Recipe(rounds=0), max_new_tokens)
    with pytest.raises(InputError, match="no room for evidence"):
        document.ask("Who?", Recipe(heads=HEADS), max_new_tokens)
    assert backbone.token_layer_count == initial_count


def test_read_rejects_a_document_after_which_no_question_fits():
    text = make_item().context
    window = len(Document(get_backbone(), text).ids) + 2
    backbone = Backbone(build_model(max_position_embeddings=window), build_tokenizer())
    with pytest.raises(InputError, match=f"window is {window}"):
        backbone.read(text)


def test_pool_builder_equals_tokenizing_the_pool_for_each_span():
    document = Document(get_backbone(), make_item(length=900).context)
    sentences = list({span.text: span for span in document.prompt.candidates(128).spans}.values())
    for budget in range(40, 900, 43):
        ranked = random.Random(budget).sample(sentences, len(sentences))
        expected = []
        for span in ranked:
            if document.prompt.count_replay_tokens(sorted([*expected, span])) <= budget:
                expected.append(span)
        (replay_round,) = document.replay("Who?", make_budget_recipe(make_fixed_selector(ranked), budget))
        assert replay_round.pool == sorted(expected) != []
        assert replay_round.over_budget == len(ranked) - len(expected) > 0


@pytest.mark.parametrize("pool", ["Greta.", ["Greta."], [(0, 6)], None, 3, Span(0, 6, "Greta."), [Span(0, 0, "")]])
def test_document_methods_reject_a_pool_of_the_wrong_type(pool):
    document = Document(get_backbone(), "Greta. Hugo.")
    recipe = Recipe(heads=HEADS)
    for call in [
        lambda: document.token_ids("Who?", pool),
        lambda: document.logits("Who?", pool),
        lambda: document.logprob("Who?", "Greta", pool),
        lambda: document.attribution("Who?", "Greta", pool),
        lambda: document.relevance("Who?", pool, recipe),
        lambda: document.replay("Who?", recipe, pool),
    ]:
        with pytest.raises(InputError, match=r"pool(\[0\])? must be"):
            call()


@pytest.mark.parametrize(
    ("arguments", "parameter"),
    [((["Who?"],), "question"), (("Who?", "focused"), "recipe"), (("Who?", None, 2.5), "max_new_tokens")],
)
def test_ask_names_the_argument_of_the_wrong_type(arguments, parameter):
    with pytest.raises(InputError, match=f"^{parameter}"):
        Document(get_backbone(), "Greta. Hugo.").ask(*arguments)
