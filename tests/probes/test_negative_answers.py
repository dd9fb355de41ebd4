"""Wrong answers come from the item's document, resemble its answer, and differ from it."""

import pytest

from probes.common import negative_answers
from probes.common.negative_answers import sample_wrong_answers
from recontext.text.item import Item

TEXT = (
    "In 1901 Ada Byron sold 12 ships to Tom Reed. Later, in 1874, Lady Byron met Jean-Luc Picard and paid 3,400 coins. "
    "She came later to Oslo.\nBergen was founded in 1070."
)


def sample_texts(*answers, text=TEXT, question="Who was in Bergen?", seed=0):
    return [aliases[0] for aliases in sample_wrong_answers(Item("i", text, question, answers), seed)]


@pytest.mark.parametrize(
    ("answers", "expected_first"),
    [
        (["1901"], {"1874", "1070"}),
        (["Ada Byron"], {"Tom Reed", "Jean-Luc Picard"}),
        (["Ada Byron", "Picard"], {"Tom Reed"}),
        (["9,999 ships"], {"3,400 coins"}),
        (["yes"], {"no"}),
        (["False"], {"True"}),
    ],
)
def test_wrong_answers_are_sorted_by_similarity(answers, expected_first):
    for seed in range(5):
        assert set(sample_texts(*answers, seed=seed)[: len(expected_first)]) == expected_first


def test_wrong_answers_exclude_gold_question_words_and_sentence_capitalisation():
    assert set(sample_texts("Oslo", "Lady Byron")) == {"Ada", "Tom", "Reed", "Jean-Luc", "Picard"}


def test_wrong_answers_fall_back_to_other_word_kinds():
    assert set(sample_texts("42", text="Ada met the king.")) == {"Ada"}
    assert sample_texts("Ada", text="Ada, Ada.") == sample_texts("?!") == []


def test_wrong_answers_split_unspaced_scripts_by_character():
    texts = sample_texts("北京", text="他在北京出生，在上海长大。OK", question="哪里？")
    assert "上海" in texts and len(texts[0]) == 2
    assert set("北京OK").isdisjoint("".join(texts))


def test_wrong_answers_are_determined_by_seed():
    assert sample_texts("Oslo", seed=1) == sample_texts("Oslo", seed=1) != sample_texts("Oslo", seed=2)


def test_wrong_answers_cost_is_independent_of_document_length_after_first_question(monkeypatch):
    classified_words = []
    classify_word = negative_answers._classify_word

    def record_word(word):
        classified_words.append(word)
        return classify_word(word)

    def count_classified_words(text, seed):
        classified_words.clear()
        assert len(sample_texts("Ada", text=text, seed=seed)) == 64
        return len(classified_words)

    monkeypatch.setattr(negative_answers, "_classify_word", record_word)
    later_counts = []
    for name_count in (1000, 10_000):
        text = " ".join(f"Name{index} said" for index in range(name_count))
        assert count_classified_words(text, seed=0) > name_count
        later_counts.append(count_classified_words(text, seed=1))
    assert later_counts[0] == later_counts[1] < 1000
