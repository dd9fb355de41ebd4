"""Selects the articles that are ignored when an output is compared with a gold answer."""

from functools import lru_cache

import regex

from recontext.text.bm25 import get_stopwords
from recontext.text.word_segmentation import split_terms

_ARTICLES = {
    language: frozenset(articles.split())
    for language, articles in {
        "en_plus": "a an the",
        "german": "der die das den dem des ein eine einen einem einer eines",
        "spanish": "el la los las un una unos unas",
        "french": "le la les l un une des",
        "italian": "il lo la i gli le l un uno una",
        "portuguese": "o a os as um uma uns umas",
        "dutch": "de het een",
    }.items()
}
"""Keyed by the name of the language's stopword list."""
_ENGLISH = _ARTICLES["en_plus"]
_ANY_LANGUAGE = frozenset().union(*_ARTICLES.values())

# English puts "an" before a vowel sound, so this one is a syllable of a name, as in "An Giang".
_AN_IN_NAME = regex.compile(r"\bAn (?![AEIOUH])\p{Lu}\p{Ll}")
_CAPITALISED_BEFORE_NAME = regex.compile(r"\b\p{Lu}\p{Ll}+(?= \p{Lu})")


def select_articles(output: str, gold: str, question: str, context: str = "") -> frozenset[str]:
    """Return the articles of the language of `question`, except those that are part of a name.

    "the" is always included, since English titles occur in every language.
    """
    language = _detect_language(question)
    if language is None:
        # Only a lower-case first word can be assumed to be a foreign article: "die Kartoffeln", but not "Die Hard".
        articles = _ENGLISH | (_ANY_LANGUAGE & {text.strip().partition(" ")[0] for text in (output, gold)})
    else:
        articles = _ARTICLES.get(language, frozenset())
    name_articles = articles & {word.lower() for word in _CAPITALISED_BEFORE_NAME.findall(gold)} - _ENGLISH
    # German capitalises every noun, so only a capital in mid-sentence shows that its article belongs to a name.
    if name_articles and (language != "german" or _occurs_mid_sentence(gold, context)):
        articles -= name_articles
    if _AN_IN_NAME.search(gold) or _AN_IN_NAME.search(output):
        articles -= {"an"}
    return articles | {"the"}


def _occurs_mid_sentence(phrase: str, context: str) -> bool:
    return regex.search(rf"(?<=[\p{{L}}\d,] [„“\"»‚']?){regex.escape(phrase)}", context) is not None


@lru_cache(maxsize=64)
def _detect_language(question: str) -> str | None:
    """Return the key of `_ARTICLES` with the most stopwords in `question`, or None if it contains no stopword.

    English wins a tie. A question whose words are mostly not ASCII, such as a Vietnamese one, gives "other".
    """
    words = split_terms(question)
    if 2 * sum(not word.isascii() for word in words) > len(words):
        return "other"
    counts = {language: sum(word in get_stopwords(language) for word in words) for language in _ARTICLES}
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None
