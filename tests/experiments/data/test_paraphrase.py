"""The built-in task whose questions share no content word with their document."""

import re

import numpy as np
import pytest
from scipy.stats import binomtest

from experiments.data import Task, open_task
from experiments.data.paraphrase_task import QUESTION_COUNT, generate_example
from recontext import InputError
from recontext.text.bm25 import COMMON_WORDS, BM25Index


def count_words(text):
    return len(text.split())


def build_items(**options):
    return list(open_task(Task("builtin:paraphrase", **options)).items(count_words))


def get_word_stems(text):
    return {word[:5] for word in re.findall(r"\w+", text.casefold()) if word not in COMMON_WORDS}


def test_no_question_shares_word_stem_with_any_fact_or_filler():
    examples = [generate_example(index, seed=3) for index in range(QUESTION_COUNT)]
    assert len({example.question for example in examples}) == len({example.answers for example in examples}) == 800
    facts = {passage.text for example in examples for passage in example.passages}
    assert len(facts) == QUESTION_COUNT, "each person must have one name"
    (item,) = build_items(limit=1, length=4000)
    question_stems = get_word_stems(" ".join(example.question for example in examples))
    assert len(question_stems) > 50 and not question_stems & get_word_stems(" ".join([*facts, item.context]))


@pytest.mark.parametrize("options", [{"length": 150}, {"length": 3000, "pack": True}])
def test_each_item_has_one_gold_fact_among_its_distractors(options):
    items = build_items(limit=60, seed=1, **options)
    assert len({item.context for item in items}) == (1 if "pack" in options else 60)
    for item in items:
        (gold,) = item.evidence
        assert item.context[gold.start : gold.end] == gold.text and gold.text.endswith(f" {item.answers[0]}.")
        assert item.context.count(item.answers[0]) == item.context.count(gold.text.partition(" called")[0]) == 1
        assert item.tags["distractors"] == 5 and 0.9 < count_words(item.context) / options["length"] <= 1


def test_bm25_is_at_chance_unless_question_uses_words_of_fact():
    hit_count = literal_hit_count = 0
    chance_rates = []
    items = build_items(limit=200, length=100)
    for item in items:
        sentences = item.context.split("\n\n")
        gold_index = sentences.index(item.evidence[0].text)
        index = BM25Index(sentences)
        literal_question = "What is the name of the {3} {1}?".format(*item.evidence[0].text.split())
        hit_count += index.compute_scores(item.question).argmax() == gold_index
        literal_hit_count += index.compute_scores(literal_question).argmax() == gold_index
        chance_rates.append(1 / len(sentences))
    assert binomtest(hit_count, len(items), np.mean(chance_rates)).pvalue > 0.05
    assert literal_hit_count == len(items)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"skip": 790, "limit": 11}, "800 questions, but skip . limit is 801"), ({"depth": 0}, "depth")],
)
def test_invalid_option_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        build_items(**options)
