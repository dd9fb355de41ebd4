"""The prompts of a sweep, and the selection of the tokens that it edits."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, Literal, NamedTuple, TypeGuard

from recontext.document import Document
from recontext.engine import PatchRunner
from recontext.errors import InputError
from recontext.text.evidence_copy import PoolEntry

TokenSelection = Literal["copy", "question", "last"] | int | Sequence[int | range]
"""A part of the prompt, or positions in it. A negative position counts from the prompt's end."""


class Asked(NamedTuple):
    """The input of a sweep: a question about a document, after a pool."""

    document: Document
    question: str
    pool: Sequence[PoolEntry] = ()


def is_integer(value: object) -> TypeGuard[int]:
    """Return whether `value` is an integer other than a boolean."""
    return isinstance(value, Integral) and not isinstance(value, bool)


class EncodedPrompt:
    """The tokens of the parameter `name`, a prompt, with its answer. Indices count from the end of the document."""

    def __init__(self, asked: Asked, answer: str, name: str = "asked") -> None:
        if not isinstance(asked, Asked):
            raise InputError(f"{name} must be Asked(document, question, pool), got {asked!r:.60}.")
        self.name = name
        self.document = asked.document
        self.document.check_sequence_count(1)
        self.suffix_ids, self.answer_ids = self.document.encode_for_scoring(asked.question, answer, asked.pool)
        self.suffix = self.document.build_suffix(asked.question, asked.pool)
        self.token_count = len(self.suffix_ids) + len(self.answer_ids) - 1
        """The number of tokens that are fed after the document."""

    def select_tokens(self, at: TokenSelection | None, last: int | None, parameter: str = "at") -> list[int]:
        """Return the indices that `at` selects, or else those of the prompt's `last` tokens and the answer's."""
        length = len(self.suffix_ids)
        if at is None:
            last = length if last is None else last
            if not is_integer(last) or not 1 <= last <= length:
                raise InputError(f"last must be from 1 to {length}, the tokens after the document, got {last!r}.")
            return list(range(length - last, self.token_count))
        if last is not None:
            raise InputError(f"Pass either {parameter} or last, got {parameter}={at!r:.60} and last={last!r}.")
        if isinstance(at, str):
            return self._select_part(at, parameter)
        return self._select_positions(at, parameter)

    def create_runner(self, token_indices: Sequence[int]) -> PatchRunner:
        """Create the runner that patches and records the tokens at `token_indices`."""
        return PatchRunner(self.document, self.suffix_ids, self.answer_ids, token_indices)

    def _select_part(self, part: str, parameter: str) -> list[int]:
        indices_by_part = {
            "copy": sorted({index for copy in self.suffix.copies for index in copy}),
            "question": list(self.suffix.question),
            "last": [len(self.suffix_ids) - 1],
        }
        if part not in indices_by_part:
            raise InputError(f"{parameter} must be 'copy', 'question', 'last' or positions, got {part!r:.60}.")
        if not indices_by_part[part]:
            raise InputError(f"{parameter}={part!r} selects no token, because the pool of {self.name} is empty.")
        return indices_by_part[part]

    def _select_positions(self, at: int | Sequence[int | range], parameter: str) -> list[int]:
        entries: Sequence[Any] = at if isinstance(at, list | tuple) else [at]
        positions = [position for entry in entries for position in (entry if isinstance(entry, range) else [entry])]
        if not positions or not all(map(is_integer, positions)):
            raise InputError(
                f"{parameter} must be 'copy', 'question', 'last', a position, a non-empty range, or a list of "
                f"positions and ranges, got {at!r:.60}."
            )
        start, length = len(self.document.ids), len(self.suffix_ids)
        indices = [int(position) + (length if position < 0 else -start) for position in positions]
        for position, index in zip(positions, indices, strict=True):
            if not 0 <= index < self.token_count:
                raise InputError(
                    f"{parameter} has the position {position}, but the tokens after the document of {self.name} are "
                    f"{start} to {start + self.token_count - 1}, or -{length} to -1. To edit the document, use "
                    "bias_span or move_span, or read it under a hook."
                )
        if len(set(indices)) < len(indices):
            raise InputError(f"{parameter} selects a token more than once: {at!r:.60}. Pass each position once.")
        return indices


def create_runner(asked: Asked, answer: str, at: TokenSelection | None, last: int | None) -> PatchRunner:
    """Create the runner for the selected tokens of `asked`."""
    prompt = EncodedPrompt(asked, answer)
    return prompt.create_runner(prompt.select_tokens(at, last))


def create_aligned_runners(
    asked: Asked,
    source: Asked,
    answer: str,
    at: TokenSelection | None,
    last: int | None,
    source_at: TokenSelection | None,
) -> tuple[PatchRunner, PatchRunner]:
    """Create the runners of `asked` and `source`, whose selected tokens correspond one to one."""
    prompt, source_prompt = EncodedPrompt(asked, answer), EncodedPrompt(source, answer, "source")
    if source.document.backbone is not asked.document.backbone:
        raise InputError("asked and source have different backbones. Read both documents with the same backbone.")
    if prompt.answer_ids != source_prompt.answer_ids:
        raise InputError(
            f"The answer {answer!r} has the tokens {prompt.answer_ids} in asked and {source_prompt.answer_ids} in "
            "source, so the prompts cannot be aligned. Read both documents with the same wording."
        )
    if at is None and last is None:
        last = min(len(prompt.suffix_ids), len(source_prompt.suffix_ids))
    indices = prompt.select_tokens(at, last)
    if source_at is not None:
        source_indices = source_prompt.select_tokens(source_at, None, "source_at")
    elif at is None or isinstance(at, str):
        source_indices = source_prompt.select_tokens(at, last)
    else:
        source_indices = _align_at_ends(prompt, source_prompt, indices)
    _require_equal_counts([len(indices)], [len(source_indices)], "The selection has")
    if source_at is None and isinstance(at, str) and at == "copy":
        lengths, source_lengths = (list(map(len, entry.suffix.copies)) for entry in (prompt, source_prompt))
        _require_equal_counts(lengths, source_lengths, "The copies have")
    return prompt.create_runner(indices), source_prompt.create_runner(source_indices)


def _align_at_ends(prompt: EncodedPrompt, source: EncodedPrompt, indices: Sequence[int]) -> list[int]:
    """Return the indices in `source` that are as far from its end as `indices` are from the end of `prompt`."""
    source_indices = [index + source.token_count - prompt.token_count for index in indices]
    if min(source_indices) < 0:
        raise InputError(
            f"at reaches {len(prompt.suffix_ids) - min(indices)} tokens back from the prompt's end, but source has "
            f"only {len(source.suffix_ids)} after its document. Pass source_at."
        )
    return source_indices


def _require_equal_counts(counts: list[int], source_counts: list[int], subject: str) -> None:
    if counts != source_counts:
        raise InputError(
            f"{subject} {' + '.join(map(str, counts))} tokens in asked and {' + '.join(map(str, source_counts))} in "
            "source, so they cannot be aligned. Pass equally many positions as at and source_at."
        )
