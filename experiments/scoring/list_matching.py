"""Compares an output with the answers of an item that needs all of them, by the strict rules. See docs/data.md."""

import itertools
import re
from collections.abc import Iterator

from experiments.scoring.answer_matching import MatchScores, compute_f1, iterate_case_variants, split_words, take_best
from experiments.scoring.articles import select_articles
from recontext.text.item import Item

_CONJUNCTIONS = frozenset(["and", "und", "y", "et", "e", "en", "和"])
_LIST_NUMBER = re.compile(r"(?<![^\s,;])\d{1,2}[.)](?=\s+\S)")
_GOLD_SEPARATOR = "\0"


def match_list(output: str, item: Item) -> MatchScores:
    """Compare `output` with `item.required_answers`, in any order.

    A substring match contains every answer as whole words, and an exact match also has no other word.
    """
    golds = item.required_answers
    ignored_words = select_articles(output, ", ".join(golds), item.question, item.context) | _CONJUNCTIONS
    # If an answer is a letter or an ignored word, such as "A", an output's single letters are answers too.
    single_words = {words[0] for words in map(split_words, golds) if len(words) == 1}
    ignored_words -= single_words
    if any(len(word) == 1 and word.isascii() and word.isalpha() for word in single_words):
        ignored_words = frozenset(word for word in ignored_words if len(word) > 1)

    def split_answer(text: str, joiner: str) -> list[str]:
        words = split_words(text, joiner)
        return [word for word in words if word not in ignored_words] or words

    matches = []
    for text, joiner in itertools.product(_iterate_readings(output), ("", " ")):
        for text_variant, gold_variants in iterate_case_variants(text, _GOLD_SEPARATOR.join(golds)):
            expected = [split_answer(gold, joiner) for gold in gold_variants.split(_GOLD_SEPARATOR)]
            matches.append(_match_word_lists(split_answer(text_variant, joiner), expected))
    return take_best(matches)


def _iterate_readings(output: str) -> Iterator[str]:
    """Yield `output` with and without the numbers of a list, and with commas between digits as separators or not."""
    for text in {output, _LIST_NUMBER.sub("", output)}:
        yield from {text, text.replace(",", ", ")}


def _match_word_lists(actual: list[str], expected: list[list[str]]) -> MatchScores:
    """Match each answer in `expected` to its own words of `actual`, so that "New York" does not also name "York"."""
    remaining_text = f" {' '.join(actual)} "
    has_all = bool(actual)
    for words in sorted(expected, key=len, reverse=True):
        phrase = f" {' '.join(words)} "
        has_all &= phrase in remaining_text
        remaining_text = remaining_text.replace(phrase, " \n ", 1)
    is_exact = has_all and not remaining_text.strip()
    return MatchScores(float(is_exact), float(has_all), compute_f1(actual, list(itertools.chain(*expected))))
