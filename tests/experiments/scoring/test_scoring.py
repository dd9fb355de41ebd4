"""Scoring of free-text answers, by the strict rules and by HELMET's."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from experiments.scoring import score
from experiments.scoring.answer_parsing import parse_answer
from recontext.errors import InputError
from recontext.text.item import Item


def score_free_answer(output, *answers, rules=None):
    """Return the exact match, F1 and substring match of `output` against `answers`."""
    scores = score(output, Item("id", "", "", answers), rules)
    return scores["exact_match"], scores["f1"], scores["substring_match"]


@pytest.mark.parametrize(
    ("output", "gold", "exact", "f1", "substring"),
    [
        ("Answer: Paris", "Paris", 1, 1, 1),
        ("**Answer:** Paris", "Paris", 1, 1, 1),
        ("Answer: The capital is Paris.", "Paris", 0, 0.5, 1),
        ("Yes, both are.", "yes", 0, 0, 1),
        (" Paris", "Paris", 1, 1, 1),
        ("Let me see.\nAnswer: Paris\nAnswer: Rome", "Paris", 1, 1, 1),
        ("Rome\nor Paris", "Paris", 0, 0.5, 1),
        ("no", "no man's land", 0, 0, 0),
        ("noanswer given", "noanswer", 0, 0, 1),
        ("No.", "no", 1, 1, 1),
        ("york york", "New York", 0, 0.5, 0),
        ("", "Paris", 0, 0, 0),
    ],
)
@pytest.mark.parametrize("rules", ["strict", "helmet"])
def test_free_answer_scores_agree_under_both_rules(output, gold, exact, f1, substring, rules):
    assert score_free_answer(output, gold, rules=rules) == pytest.approx((exact, f1, substring))


@pytest.mark.parametrize(
    ("output", "gold"),
    [
        ("275", "2.75"),
        ("8", "-8"),
        ("-8", "8"),
        ("5", ".5"),
        ("12", "1/2"),
        ("330", "3:30"),
        ("19141918", "1914-1918"),
        ("$5", "-$5"),
        ("1850", "185"),
        ("2.75", "75"),
        ("1,800", "800"),
        ("$5", "5%"),
        ("Unknown", "no"),
        ("Yes, in November", "no"),
        ("Yes, no doubt", "no"),
        ("I have no idea", "no"),
        ("Yes and no", "no"),
        ("Her eyes", "yes"),
        ("The party", "art"),
        ("C", "C++"),
        (">5", "<5"),
        ("Vitamin C", "Vitamin A"),
        ("1308分", "308"),
        ("温度是8度", "-8"),
        ("kir", "kır"),
        ("πότε", "ποτέ"),
        ("माला", "माल"),
        ("ปี", "ป"),
    ],
)
def test_strict_rejects_near_miss(output, gold):
    exact, _, substring = score_free_answer(output, gold)
    assert (exact, substring) == (0, 0)


@pytest.mark.parametrize(
    ("output", "gold"),
    [
        ("St Olaf’s Day", "St. Olaf's Day"),
        ("1914-1918", "1914–1918"),
        ("1914 – 1918", "1914-1918"),
        ("Answer:\nOslo", "Oslo"),
        ("**Answer:**\n\n**Oslo**\nIt is cold.", "Oslo"),
        ("“Oslo”…", "Oslo"),
        ("«Oslo»", "Oslo"),
        ("−8", "-8"),
        ("- 8", "8"),
        ("1,000,000", "1000000"),
        ("$5.00", "5"),
        ("0.5", ".5"),
        ("２.７５", "2.75"),
        ("well known", "well-known"),
        ("email", "e-mail"),
        ("F16", "F-16"),
        ("US", "U.S."),
        ("STRASSE", "Straße"),
        ("Os\u00adlo", "Oslo"),
        ("vitamin A.", "Vitamin A"),
        ("दिल्ली।", "दिल्ली"),
        ("\nParis\nIt lies on the Seine.", "Paris"),
        ("Zoe\u0308", "Zoë"),
        ("İZMİR", "İzmir"),
        ("izmir", "İzmir"),
        ("IRMAK", "ırmak"),
        ("Diyarbakır", "DİYARBAKIR"),
        ("ΑΘΗΝΑ", "Αθήνα"),
        ("मातापिता", "माता-पिता"),
        (r"So it is $\boxed{\text{Paris}}$.", "Paris"),
    ],
)
def test_strict_accepts_typographic_variant(output, gold):
    assert score_free_answer(output, gold) == (1, 1, 1)


@pytest.mark.parametrize(
    ("output", "gold"),
    [
        ("It is Paris's mayor", "Paris"),
        ("From 1914-1918.", "1918"),
        ("It fell to -8.", "-8"),
        ("The answer is no.", "no"),
        ("No they are not", "no"),
        ("Vitamin A is the one", "vitamin A"),
        ("서울입니다", "서울"),
    ],
)
def test_strict_matches_substring_of_longer_output(output, gold):
    exact, _, substring = score_free_answer(output, gold)
    assert (exact, substring) == (0, 1)


@pytest.mark.parametrize(
    ("output", "gold", "exact", "substring"),
    [
        ("275", "2.75", 1, 1),
        ("8", "-8", 1, 1),
        ("Unknown", "no", 0, 1),
        ("St Olaf’s Day", "St Olaf's Day", 0, 0),
        ("well known", "well-known", 0, 0),
        ("Answer:\nOslo", "Oslo", 0, 1),
        ("北京。", "北京", 0, 1),
        ("Oslo", "The The", 0, 1),
    ],
)
def test_helmet_reproduces_published_defects(output, gold, exact, substring):
    item = Item("id", "", "", (gold,), scoring="helmet")
    scores = score(output, item)
    assert (scores["exact_match"], scores["substring_match"]) == (exact, substring)
    assert scores == score(output, replace(item, scoring="strict"), "helmet") != score(output, item, "strict")


def test_score_rejects_unknown_rules():
    with pytest.raises(InputError, match="strict or helmet, got 'squad'"):
        score_free_answer("Oslo", "Oslo", rules="squad")


def test_metrics_take_best_gold_answer_independently():
    assert score_free_answer("old stone bridge", "bridge", "old stone bridge tower") == pytest.approx((0, 6 / 7, 1))


def test_helmet_normalises_and_parse_answer_extracts_line():
    assert score_free_answer("  The  U.S.-born\tthespian, an actor! ", "usborn thespian actor", rules="helmet") == (
        1,
        1,
        1,
    )
    assert parse_answer("I think.\nAnswer: Oslo\nDone") == "Oslo"
    assert parse_answer("Oslo\nDone") == "Oslo"


@pytest.mark.parametrize(("output", "expected"), [("", 0), ("the", 0), ("Oslo", 0), ("A", 1), ("a.", 1)])
def test_gold_article_is_matched_literally(output, expected):
    assert score_free_answer(output, "A") == (expected, expected, expected)


@pytest.mark.parametrize(
    ("output", "gold", "expected"),
    [
        ("北京。", "北京", (1, 1, 1)),
        ("在 北京 市", "北京", (0, 2 / 3, 1)),
        ("南京", "北京", (0, 0.5, 0)),
        ("308分", "308", (0, 2 / 3, 1)),
        ("1980年", "1890年", (0, 0.5, 0)),
        ("แมวดำ", "แมว", (0, 0.75, 1)),
    ],
)
def test_chinese_and_thai_are_scored_by_character(output, gold, expected):
    assert score_free_answer(output, gold) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("output", "word_count"), [("", 0), ("**Answer:** The old mill.\nMore", 3), (" Oslo", 1), ("北京市。", 3)]
)
def test_answer_words_counts_parsed_answer(output, word_count):
    assert score(output, Item("id", "", "", ("x",)))["answer_words"] == word_count


@pytest.mark.parametrize(
    ("question", "output", "gold", "expected"),
    [
        ("", "Giang", "An Giang", 0),
        ("Which province is it?", "An Giang", "Giang", 0),
        ("Which province is it?", "an giang", "An Giang", 1),
        ("Tỉnh nào ở miền Tây?", "Hòa", "An Hòa", 0),
        ("Which film is it?", "Officer and Gentleman", "An Officer and a Gentleman", 1),
        ("Which scan is it?", "An MRI", "MRI", 1),
        ("", "Kartoffeln", "die Kartoffeln", 1),
        ("", "el río Ebro", "río Ebro", 1),
        ("", "Hard", "Die Hard", 0),
        ("How is it made?", "cast", "die cast", 0),
        ("Which city is it?", "El Salvador", "Salvador", 0),
        ("Was wird auf dem Feld angebaut?", "Die Kartoffeln", "Kartoffeln", 1),
        ("Wo liegt die Stadt?", "der Elbe", "an der Elbe", 0),
        ("Welche Band ist das?", "Beatles", "The Beatles", 1),
        ("¿Qué río pasa por la ciudad?", "El Ebro", "Ebro", 1),
        ("¿Qué país es el más pequeño?", "Salvador", "El Salvador", 0),
        ("Que boit-il dans le désert ?", "L’eau", "eau", 1),
    ],
)
def test_articles_follow_question_language(question, output, gold, expected):
    assert score(output, Item("id", "", question, (gold,)))["exact_match"] == expected


@pytest.mark.parametrize(("context", "expected"), [("Er sah „Die Hard“ im Kino.", 0), ("Die Hard liegt im Tal.", 1)])
def test_german_article_counts_if_context_capitalises_it_mid_sentence(context, expected):
    assert score("Hard", Item("id", context, "Wie ist der Name?", ("Die Hard",)))["exact_match"] == expected


def test_documented_examples_match_scores():
    page = (Path(__file__).parents[3] / "docs" / "data.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(.+)` \| (.+) \| ([\d., ]+) \| ([\d., ]+) \|$", page, re.MULTILINE)
    assert len(rows) == 9
    for output, gold, *expected in rows:
        actual = [score_free_answer(output, gold, rules=rules) for rules in ("strict", "helmet")]
        assert [", ".join(f"{value:g}" for value in values) for values in actual] == expected
