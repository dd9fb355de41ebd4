"""Validation of the conversation and sampling options of `ask_many`, and their value for each question."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import xxhash

from recontext.engine import THINKING_SAMPLING, Sampling
from recontext.errors import InputError
from recontext.text.conversation import get_history
from recontext.text.prompt import Wording


def expand_per_question(name: str, value: Any, question_count: int) -> list[Any]:
    """Return the option `name` for each question. Its `value` is one for all questions, or a list with one for each."""
    if not isinstance(value, Sequence) or isinstance(value, str):
        return [value] * question_count
    if len(value) != question_count:
        raise InputError(f"{name} must be one value, or one for each of {question_count} questions, not {len(value)}.")
    return list(value)


def resolve_sampling(
    thinks: bool, temperature: float | None, top_p: float | None, top_k: int | None
) -> Sampling | None:
    """Return the sampling with the options that are not None, or None for the model's default decoding."""
    options: dict[str, Any] = {"temperature": temperature, "top_p": top_p, "top_k": top_k}
    explicit_options = {name: value for name, value in options.items() if value is not None}
    if not explicit_options:
        return None
    return replace(THINKING_SAMPLING if thinks else Sampling(), **explicit_options)


def resolve_seed(seed: int, question: str, sampling: Sampling | None) -> int:
    """Return the seed of the reply to `question`.

    With `sampling`, different questions and turns get independent noise, and one question gets the same noise in every
    batch and under every recipe.
    """
    if not isinstance(seed, Integral):
        raise InputError(f"seed must be an integer, not {seed!r:.60}.")
    if sampling is None:
        return int(seed)
    return xxhash.xxh3_64_intdigest(f"{int(seed)} {len(get_history(question))} {question.strip()}".encode())


def check_system_prompt(system: str | None, wording: Wording) -> None:
    """Raise InputError if `system` is given, and is not the system prompt with which the document was read."""
    if system is not None and Wording(system=system).system.strip() != wording.system.strip():
        raise InputError(
            f"system is {system!r:.60}, but this document was read with {wording.system!r:.60}. A system prompt "
            "precedes the document, so another one needs another prefill: use backbone.read(text, system=...)."
        )
