"""The quotation mark or bracket with which a reply's fixed start may end."""

import unicodedata
from collections.abc import Iterator

import regex

CLOSING_MARKS = {'"': '"', "“": "”", "«": "»", "「": "」"}
"""The opening marks whose closing mark ends an answer. Single quotes are absent, as they are also apostrophes."""
_OPENING_MARKS = {closing: opening for opening, closing in CLOSING_MARKS.items()}
_POSSIBLE_WORD_MARK = regex.compile(r'(?<=\p{N})["”](?![.,;:!?。，])|(?<=\p{Hebrew})"(?=[\p{Hebrew}\uFFFD]|$)')
"""A mark for inches or seconds of arc, unless punctuation follows it, or the mark inside a Hebrew abbreviation.

U+FFFD is a letter of which only the first byte is generated so far.
"""
_WORD_START = regex.compile(r"[\p{L}\p{N}\p{Sc}(\[#@¿¡']")


def ends_with_opening_mark(text: str) -> bool:
    """Return whether `text` ends in an opening quotation mark or bracket, which an answer follows with no space."""
    return bool(text) and (text[-1] in "\"'`" or unicodedata.category(text[-1]) in ("Ps", "Pi"))


def remove_opening_mark(answer: str, mark: str) -> str:
    """Remove a leading `mark`, which the reply already has, and the closing mark of a fully quoted answer."""
    if not answer.startswith(mark):
        return answer
    remainder, closing = answer.removeprefix(mark), CLOSING_MARKS.get(mark, "")
    if closing and remainder.count(closing) == 1:
        remainder = remainder.removesuffix(closing)
    return remainder.strip() or answer


def find_closing_mark(text: str, closing: str, is_complete: bool) -> int | None:
    """Return the index of the mark that closes a quotation opened before `text`, skipping nested quotations.

    A mark that can be part of a word, as in `5" disk`, closes the quotation only if no later mark on its line does.
    Unless `is_complete`, a mark whose role depends on text that is not generated yet gives None.
    """
    fallback_index = None
    for index in _iter_unmatched_marks(text, closing, is_complete):
        if fallback_index is not None and "\n" in text[fallback_index:index]:
            break
        if not _POSSIBLE_WORD_MARK.match(text, index):
            return index
        fallback_index = index
    if fallback_index is not None and (is_complete or "\n" in text[fallback_index:]):
        return fallback_index
    return None


def _iter_unmatched_marks(text: str, closing: str, is_complete: bool) -> Iterator[int]:
    """Yield the index of each `closing` mark in `text` that closes no nested quotation."""
    if closing not in text:
        return
    opening, depth = _OPENING_MARKS.get(closing), 0
    for index, character in enumerate(text):
        if character == opening and (opening != closing or _is_opening_straight_quote(text, index, is_complete)):
            depth += 1
        elif text.startswith(closing, index):
            if depth == 0:
                yield index
            depth = max(0, depth - 1)


def _is_opening_straight_quote(text: str, index: int, is_complete: bool) -> bool:
    """Return whether the quote at `index` starts a word. At the end of an incomplete `text`, it still may."""
    previous, following = text[index - 1 : index] or " ", text[index + 1 : index + 2]
    starts_word = bool(_WORD_START.match(following)) if following else not is_complete
    return (previous.isspace() or previous in "([") and starts_word
