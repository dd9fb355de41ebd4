"""Sample wrong answers that resemble the gold answer, from the same document."""

import random
import re
import string
from collections.abc import Iterator
from functools import lru_cache

from recontext.text.bm25 import COMMON_WORDS
from recontext.text.item import Item
from recontext.text.word_segmentation import UNSPACED, is_unspaced

_PUNCTUATION = re.escape(string.punctuation + "“”‘’„«»…—–¿¡，。、；：？！（）「」《》।،؟")
_LETTERS = rf"[^\s{UNSPACED}{_PUNCTUATION}]+"
_WORD = rf"(?:[{UNSPACED}]|{_LETTERS}(?:(?:[-'’]|(?<=\d)[.,:](?=\d)){_LETTERS})*)"
_OPTION_LINE = re.compile(r"^([A-Z])\. .*$", re.MULTILINE)
_OPPOSITES = {"yes": "no", "no": "yes", "true": "false", "false": "true"}
_WORD_KINDS = ("name", "number", "word", "character")
_SAMPLE_SIZE = 64
_MAX_WORD_LENGTH = 30

Aliases = tuple[str, ...]
"""The alternative spellings of one answer, as in `Item.answers`."""


def sample_wrong_answers(item: Item, seed: int) -> list[Aliases]:
    """Sample wrong answers to `item`, most similar to the gold answer first.

    They are the other options of a multiple-choice question, the opposite of a yes/no or true/false answer, or else
    phrases of the document that start with the same kind of word as the answer. Another kind is used only if the
    document has no such phrase. After a document's first question, the time does not depend on its length.
    """
    return next(iter_wrong_answers_by_kind(item, seed), [])


def iter_wrong_answers_by_kind(item: Item, seed: int) -> Iterator[list[Aliases]]:
    """Yield the result of `sample_wrong_answers`, then the phrases of each other kind of word in the document."""
    answer = next((alias.strip() for alias in item.answers if alias.strip()), "")
    answer_words = _split_words(answer)
    rng = random.Random(seed)
    if item.kind == "choice":
        options = [(match[1], match[0]) for match in _OPTION_LINE.finditer(item.question)]
        wrong_options = [(letter, line) for letter, line in options if letter not in item.answers]
        yield rng.sample(wrong_options, len(wrong_options))
    elif answer.lower() in _OPPOSITES:
        opposite = _OPPOSITES[answer.lower()]
        yield [(opposite.capitalize() if answer[0].isupper() else opposite,)]
    elif answer_words:
        content_word = next((word for word in answer_words if word.casefold() not in COMMON_WORDS), answer_words[0])
        for kind in dict.fromkeys([_classify_word(content_word), *_WORD_KINDS]):
            phrases = list(_sample_phrases(item, kind, len(answer_words), rng))
            phrases.sort(key=lambda phrase: _compute_dissimilarity(_split_words(phrase), answer_words))
            if phrases:
                yield [(phrase,) for phrase in phrases]


def _split_words(text: str) -> list[str]:
    """Split `text` into words. Each character of an unspaced script is one word."""
    return re.findall(_WORD, text)


def _classify_word(word: str) -> str:
    if word[0].isdigit():
        return "number"
    if word[0].isupper():
        return "name"
    return "character" if is_unspaced(word) else "word"


def _extract_content_words(text: str) -> set[str]:
    """Return the case-folded words and word parts of `text`, without stop words."""
    normalised = " ".join(_split_words(text.casefold()))
    return set(re.split(r"[-'’ ]", normalised)) - COMMON_WORDS


@lru_cache(maxsize=1)
def _index_word_offsets(text: str) -> dict[str, list[int]]:
    """Return, for each kind of word, the offset in `text` of each distinct word's first occurrence."""
    first_offsets: dict[str, int] = {}
    for match in re.finditer(_WORD, text):
        first_offsets.setdefault(match[0], match.start())
    offsets_by_kind: dict[str, list[int]] = {kind: [] for kind in _WORD_KINDS}
    for word, offset in first_offsets.items():
        kind = _classify_word(word)
        is_sentence_capitalised = kind == "name" and word.lower() in first_offsets
        if word.casefold() not in COMMON_WORDS and not is_sentence_capitalised:
            offsets_by_kind[kind].append(offset)
    return offsets_by_kind


def _sample_phrases(item: Item, kind: str, word_count: int, rng: random.Random) -> Iterator[str]:
    """Yield phrases that start with a word of `kind`, and end after `word_count` words, at punctuation or at a newline.

    A phrase is rejected if it shares a content word with a gold answer, or has only the question's content words.
    """
    offsets = _index_word_offsets(item.context)[kind]
    phrase_pattern = re.compile(rf"{_WORD}(?: ?{_WORD}){{0,{word_count - 1}}}")
    answer_words = _extract_content_words(" ".join(item.answers))
    question_words = _extract_content_words(item.question)
    for start in rng.sample(offsets, min(len(offsets), _SAMPLE_SIZE)):
        end_limit = start + word_count * _MAX_WORD_LENGTH
        match = phrase_pattern.match(item.context, start, end_limit)
        if match and match.end() < end_limit:
            phrase_words = _extract_content_words(match[0])
            if phrase_words.isdisjoint(answer_words) and not phrase_words <= question_words:
                yield match[0]


def _compute_dissimilarity(words: list[str], answer_words: list[str]) -> tuple[int, int]:
    """Count the missing words, and the words of a different kind. Numbers of different lengths count as different."""
    mismatch_count = 0
    for word, answer_word in zip(words, answer_words, strict=False):
        kind = _classify_word(word)
        mismatch_count += kind != _classify_word(answer_word) or (kind == "number" and len(word) != len(answer_word))
    return len(answer_words) - len(words), mismatch_count
