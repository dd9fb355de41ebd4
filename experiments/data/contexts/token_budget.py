"""Counts the tokens of passages, selects those that fit in a context, and checks that they fill it."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from experiments.data.contexts.concatenation import MAX_EXACT_CHARACTERS, PASSAGE_SEPARATOR
from experiments.data.example import Passage
from recontext.errors import InputError

TokenCounter = Callable[[str], int]
"""Returns the token count of a text."""

_MAX_REJECTED_PASSAGES = 32  # after this many that are too long, the remaining tokens stay unused
_SAMPLE_COUNT = 64
_SAMPLE_CHARACTERS = 4096
_MIN_FILL_FRACTION = 0.9
_MIN_GRANULAR_FILL_FRACTION = 0.75
_MAX_ORDINARY_PASSAGE_TOKENS = 256


class PassageSelection(NamedTuple):
    """The result of `select_passages`."""

    passages: list[Passage]
    remaining_tokens: int
    rejected_sizes: list[int]
    """The token counts of the candidates that did not fit."""


def estimate_tokens(text: str, limit: int, count_tokens: TokenCounter) -> int:
    """Return the token count of `text`: exact, except that a huge text far over `limit` is estimated from samples.

    A tokenizer needs over 100 bytes of memory for each character.
    """
    if len(text) > MAX_EXACT_CHARACTERS:
        stride = len(text) // _SAMPLE_COUNT
        samples = (text[index * stride : index * stride + _SAMPLE_CHARACTERS] for index in range(_SAMPLE_COUNT))
        estimate = sum(map(count_tokens, samples)) * len(text) // (_SAMPLE_COUNT * _SAMPLE_CHARACTERS)
        if estimate > 2 * limit:
            return estimate
    return count_tokens(text)


def estimate_passage_tokens(passage: Passage, limit: int, count_tokens: TokenCounter) -> int:
    """Estimate the tokens that `passage` adds to a context. The counts of parts need not sum to that of the context."""
    return estimate_tokens(f"{PASSAGE_SEPARATOR}{passage}", limit, count_tokens)


def select_passages(
    candidates: Iterable[Passage], available_tokens: int, count_tokens: TokenCounter
) -> PassageSelection:
    """Select `candidates` greedily, in order, while they fit in `available_tokens`."""
    passages = []
    rejected_sizes = []
    for passage in candidates:
        token_count = estimate_passage_tokens(passage, available_tokens, count_tokens)
        if token_count <= available_tokens:
            passages.append(passage)
            available_tokens -= token_count
            continue
        rejected_sizes.append(token_count)
        if len(rejected_sizes) == _MAX_REJECTED_PASSAGES:
            break
    return PassageSelection(passages, available_tokens, rejected_sizes)


def is_filled(token_count: int, length: int, rejected_sizes: Iterable[int] = ()) -> bool:
    """Return whether a context of `token_count` tokens is close enough to `length`.

    Whole passages cannot fill a short context to 90%, so 75% suffices if `rejected_sizes` has one of ordinary size.
    """
    is_granular = any(size <= _MAX_ORDINARY_PASSAGE_TOKENS for size in rejected_sizes)
    return token_count >= length * (_MIN_GRANULAR_FILL_FRACTION if is_granular else _MIN_FILL_FRACTION)


def check_filled(token_count: int, length: int, rejected_sizes: Sequence[int]) -> None:
    """Raise `InputError` unless `is_filled(token_count, length, rejected_sizes)`."""
    if is_filled(token_count, length, rejected_sizes):
        return
    if rejected_sizes:
        raise InputError(
            f"whole passages fill only {token_count} of {length} tokens, and the shortest one left out has "
            f"{min(rejected_sizes)}. Set another length, or split the long passages."
        )
    raise InputError(
        f"the data has distractors for only {token_count} of {length} tokens. "
        "Lower the length, or name another question file as filler."
    )


def make_gold_too_long_error(token_count: int, length: int) -> InputError:
    """Return the error for gold passages whose `token_count` exceeds `length`."""
    return InputError(f"the gold passages alone have {token_count} tokens. Raise the length from {length}.")
