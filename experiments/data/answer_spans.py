"""Finds and counts the occurrences of an answer in a text."""

import re
from collections import defaultdict
from collections.abc import Iterable

from experiments.data.example import CharacterRange, Passage
from recontext.text.word_segmentation import split_terms, splits_word

_NON_EXTRACTIVE_ANSWER = re.compile("yes|no|true|false|a|i", re.IGNORECASE)
_INSIDE_NUMBER = re.compile(r"(?<=\d)[.,]\d|(?<=\d[.,])\d")


def build_phrase_pattern(phrase: str) -> str:
    """Return a regular expression for the words of `phrase`, separated by any whitespace."""
    return r"\s+".join(map(re.escape, phrase.split()))


def find_whole_words(text: str, phrases: Iterable[str]) -> tuple[CharacterRange, ...]:
    """Return the ranges of `text` that match one of `phrases` as whole words, ignoring case."""
    ranges = []
    for pattern in filter(None, map(build_phrase_pattern, phrases)):
        for match in re.finditer(pattern, text, re.IGNORECASE):
            if not splits_word(text, match.start()) and not splits_word(text, match.end()):
                ranges.append(match.span())
    return tuple(ranges)


def make_gold_passage(title: str, text: str, answers: tuple[str, ...]) -> Passage:
    """Return a gold passage whose evidence is inferred from the occurrences of `answers` in `text`."""
    return Passage(title, text, gold=True, mentions=_find_mentions(text, answers), inferred=True)


def _find_mentions(text: str, answers: Iterable[str]) -> tuple[CharacterRange, ...]:
    """Return the whole-word matches of `answers`, except those inside a number such as 2.8 or 1,800."""
    return tuple(
        (start, end)
        for start, end in find_whole_words(text, _select_extractive(answers))
        if not _INSIDE_NUMBER.match(text, start) and not _INSIDE_NUMBER.match(text, end)
    )


def _select_extractive(answers: Iterable[str]) -> list[str]:
    """Drop `answers` such as "no" or "A", whose occurrence in a text is no evidence for them."""
    return [answer for answer in answers if not _NON_EXTRACTIVE_ANSWER.fullmatch(answer)]


class WordCountIndex:
    """An inverted index of a text's words, so that counting many answers takes one pass over the text."""

    def __init__(self, text: str) -> None:
        self._words = split_terms(text)
        self._indices_by_word: dict[str, list[int]] = defaultdict(list)
        for index, word in enumerate(self._words):
            self._indices_by_word[word].append(index)

    def count_occurrences(self, answers: Iterable[str]) -> int:
        """Count the occurrences of `answers` in the text. Overlapping occurrences count once."""
        word_ranges = []
        for answer in answers:
            word_ranges += self._find_word_ranges(split_terms(answer))
        occurrence_count = 0
        covered_end = 0
        for start, end in sorted(word_ranges):
            occurrence_count += start >= covered_end
            covered_end = max(covered_end, end)
        return occurrence_count

    def count_outside(self, answers: Iterable[str], gold_texts: Iterable[str]) -> int:
        """Count the occurrences of `answers` outside `gold_texts`, which are disjoint parts of the text."""
        answers = _select_extractive(answers)
        gold_count = sum(WordCountIndex(text).count_occurrences(answers) for text in gold_texts)
        return max(0, self.count_occurrences(answers) - gold_count)

    def _find_word_ranges(self, words: list[str]) -> list[tuple[int, int]]:
        """Return the start and end word index of each occurrence of the sequence `words`."""
        if not words:
            return []
        rarest_word = min(words, key=lambda word: len(self._indices_by_word[word]))
        starts = (index - words.index(rarest_word) for index in self._indices_by_word[rarest_word])
        return [(start, start + len(words)) for start in starts if self._words[start : start + len(words)] == words]
