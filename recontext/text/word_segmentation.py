"""Word segmentation and case folding for any script."""

import unicodedata

import regex

UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003134f"
)
"""Character class ranges of the scripts with no space between words: Thai, Lao, Burmese, Khmer, kana and Han."""

_UNSPACED = regex.compile(f"[{UNSPACED}]")
_UNSPACED_LETTER = rf"[[\p{{L}}\p{{N}}]&&[{UNSPACED}]]"
_SPACED_LETTER = rf"[[\p{{L}}\p{{N}}_]--[{UNSPACED}]]"
_TERM = regex.compile(rf"{_UNSPACED_LETTER}\p{{M}}*|{_SPACED_LETTER}[{_SPACED_LETTER}\p{{M}}]*", regex.V1)
_INSIDE_WORD = regex.compile(
    rf"(?<=[\p{{L}}\p{{N}}\p{{M}}])\p{{M}}|(?<={_SPACED_LETTER}\p{{M}}*){_SPACED_LETTER}", regex.V1
)
# Soft hyphens, joiners and variation selectors change how a word is drawn. A zero-width space separates words.
_INVISIBLE = regex.compile(r"[[\p{Cf}\p{Variation_Selector}]--\u200b]", regex.V1)


def is_unspaced(text: str) -> bool:
    """Return whether any character of `text` is in an unspaced script."""
    return _UNSPACED.search(text) is not None


def fold_case(text: str) -> str:
    """Return `text` case-folded and in NFC. The Turkish dotted capital I becomes a plain i."""
    return unicodedata.normalize("NFC", text.casefold()).replace("i\N{COMBINING DOT ABOVE}", "i")


def split_terms(text: str) -> list[str]:
    """Split `text` into case-folded search terms. Each letter of an unspaced script is a term.

    Combining marks stay with their letter. The dotless i becomes i, since a capital I may stand for either.
    """
    folded = fold_case(_INVISIBLE.sub("", text)).replace("\N{LATIN SMALL LETTER DOTLESS I}", "i")
    return _TERM.findall(folded)


def splits_word(text: str, index: int) -> bool:
    """Return whether the offset `index` lies inside a word, or between a letter and its combining mark."""
    return _INSIDE_WORD.match(text, index) is not None
