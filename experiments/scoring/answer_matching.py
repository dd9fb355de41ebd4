"""Compares a free-text answer with a gold answer by the strict rules. See docs/data.md."""

import string
import unicodedata
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, Self

import regex

from experiments.scoring.articles import select_articles
from recontext.text.word_segmentation import UNSPACED, fold_case

WORD_PATTERN = regex.compile(rf"[{UNSPACED}]\p{{M}}*|[^\s{UNSPACED}]+")
_CLOSED_ANSWERS = (["yes"], ["no"], ["noanswer"])

# Korean has spaces, but attaches particles to a word, so matching whole words would miss a correct answer.
_CHARACTER_SCORED_SCRIPTS = UNSPACED + "\uac00-\ud7a3"
_STRICT_WORD = regex.compile(rf"[{_CHARACTER_SCORED_SCRIPTS}]\p{{M}}*|[^\s{_CHARACTER_SCORED_SCRIPTS}]+")
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_TO_ASCII = _FULL_WIDTH | str.maketrans("‐‑‒–—―−’‘ʼ´⁄", "-------''''/")
_THOUSANDS = regex.compile(r"(?<![\d.])(?<!\d,)\d{1,3}(?:[,\u00a0\u202f]\d{3})+(?!,?\d)")
_LEADING_DECIMAL_POINT = regex.compile(r"(?<![\w.])\.(?=\d)")
_ZERO_FRACTION = regex.compile(r"(?<![\d.])(\d+)\.0{1,2}(?!\.?\d)")
_NEGATIVE_CURRENCY = regex.compile(r"-([$£€¥])(?=\d)")
_PUNCTUATION = regex.compile(
    rf"""(?P<significant>(?<=\d)[.,:/](?=\d)                      # inside a number
        | (?<![^\W{UNSPACED}])(?<![-%)])(?<!\d\ )-(?=\d)          # a minus sign
        | (?<![\w<>=-])[<>≤≥](?=\d)                               # a bound
        | (?<=[a-z])(?:\+\+?|\#)(?!\w))                           # C++, C#
      | (?P<joiner>(?<=[\p{{L}}\p{{M}}])[-'.&](?=[\p{{L}}\p{{N}}]) | (?<=\d)[-'](?=\p{{L}}))
      | (?P<invisible>[\p{{Cf}}\p{{Variation_Selector}}])
      | [^\p{{L}}\p{{M}}\p{{N}}\s]""",
    regex.VERBOSE,
)
# Before another word, "no" is a verdict only where that word opens a clause: not in "no idea".
_YES_OR_NO = regex.compile(
    r"\b(?:yes\b|no(?=\s*$|\s*[^\w\s-]|\s+-|\s+(?:i|it|he|she|we|they|the|there|this|that|both|only|not|because)\b))",
    regex.MULTILINE,
)
_DOTLESS_I = "\N{LATIN SMALL LETTER DOTLESS I}"
_GREEK_ACCENT = regex.compile(r"(?<=\p{Greek}\p{M}*)\u0301")


class MatchScores(NamedTuple):
    """Exact match, substring match and token F1, each from 0 to 1."""

    exact: float
    substring: float
    f1: float

    @classmethod
    def from_verdict(cls, is_correct: bool) -> Self:
        """Return all ones if `is_correct`, else all zeros."""
        return cls(float(is_correct), float(is_correct), float(is_correct))


def take_best(matches: list[MatchScores]) -> MatchScores:
    """Return the maximum of each field over `matches`."""
    return MatchScores(*map(max, zip(*matches, strict=True)))


def match_strictly(output: str, gold: str, question: str = "", context: str = "") -> MatchScores:
    """Compare `output` with `gold` by whole words and whole numbers.

    The language of `question` determines which words are articles, and `context` which German ones belong to a name.
    A hyphen or an apostrophe may join words or separate them.
    """
    units, gold_units = _find_units(output), _find_units(gold)
    if units and gold_units and units.isdisjoint(gold_units):
        return MatchScores.from_verdict(False)
    articles = select_articles(output, gold, question, context)
    matches = []
    for output_variant, gold_variant in iterate_case_variants(output, gold):
        matches += [_match_words(output_variant, gold_variant, joiner, articles) for joiner in ("", " ")]
    return take_best(matches)


def iterate_case_variants(output: str, gold: str) -> Iterator[tuple[str, ...]]:
    """Yield `output` and `gold` unchanged, and under each language-specific case mapping that may apply."""
    yield output, gold
    texts = unicodedata.normalize("NFC", output), unicodedata.normalize("NFC", gold)
    if _DOTLESS_I in output + gold:  # In Turkish it is the lower case of I.
        yield tuple(text.replace("I", _DOTLESS_I) for text in texts)
    if any(text.isupper() and not text.isascii() for text in texts):  # Greek in capitals has no accents.
        yield tuple(_GREEK_ACCENT.sub("", unicodedata.normalize("NFD", text)) for text in texts)


def split_words(text: str, joiner: str = "") -> list[str]:
    """Split `text` into case-folded words without insignificant punctuation. `joiner` replaces that inside a word."""

    def replace_punctuation(match: regex.Match[str]) -> str:
        if match["significant"]:
            return match[0]
        if match["invisible"]:
            return ""
        return joiner if match["joiner"] else " "

    text = fold_case(text).translate(_TO_ASCII)
    text = _THOUSANDS.sub(lambda match: regex.sub(r"\D", "", match[0]), text)
    text = _ZERO_FRACTION.sub(r"\1", _LEADING_DECIMAL_POINT.sub("0.", text))
    text = _NEGATIVE_CURRENCY.sub(r"\1-", text)
    return _STRICT_WORD.findall(_PUNCTUATION.sub(replace_punctuation, text))


def _find_units(text: str) -> set[str]:
    """Return the percent and currency signs in `text`."""
    return set(regex.findall(r"[%\p{Sc}]", text.translate(_TO_ASCII)))


def _match_words(output: str, gold: str, joiner: str, articles: frozenset[str]) -> MatchScores:
    def remove_articles(words: list[str]) -> list[str]:
        return [word for word in words if word not in articles]

    actual, expected = split_words(output, joiner), split_words(gold, joiner)
    if not remove_articles(expected):
        return _match_literally(output, gold)
    if expected[-1] in articles:  # In "vitamin A" it is not an article.
        actual, expected = (remove_articles(words[:1]) + words[1:] for words in (actual, expected))
    else:
        actual, expected = remove_articles(actual), remove_articles(expected)
    if expected in (["yes"], ["no"]):
        is_substring = set(_YES_OR_NO.findall(output.casefold())) == set(expected)
    else:
        is_substring = f" {' '.join(expected)} " in f" {' '.join(actual)} "
    return MatchScores(
        float(actual == expected), float(is_substring or actual == expected), compute_f1(actual, expected)
    )


def _match_literally(output: str, gold: str) -> MatchScores:
    """Compare with articles retained, for a `gold` such as "A" or "The The" that would otherwise be empty."""

    def split_at_spaces(text: str) -> list[str]:
        return [word.strip(string.punctuation) or word for word in text.lower().split()]

    return MatchScores.from_verdict(split_at_spaces(output) == split_at_spaces(gold) != [])


def compute_f1(actual: list[str], expected: list[str]) -> float:
    """Return the token F1 of `actual` and `expected`. It is 0 if they differ and either is yes, no or noanswer."""
    if actual != expected and (actual in _CLOSED_ANSWERS or expected in _CLOSED_ANSWERS):
        return 0.0
    shared_count = (Counter(actual) & Counter(expected)).total()
    return 2 * shared_count / (len(actual) + len(expected)) if shared_count else 0.0
