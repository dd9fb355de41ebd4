"""Fits the token limit and the wording of a task to the length of its gold answers."""

import heapq
import math
import unicodedata
from collections.abc import Iterable
from dataclasses import replace

from experiments.data.contexts.token_budget import TokenCounter
from experiments.data.example import Example
from recontext.text.item import Item

_MAX_SHORT_ANSWER_WIDTH = 80  # about 20 tokens of English
_MAX_OUTLIER_FRACTION = 0.1
_MAX_OVER_LIMIT_FRACTION = 0.01  # Lower, since a higher token limit leaves the prompt unchanged.
_SAMPLE_SIZE = 2000
_LONGEST_ANSWER_COUNT = 32
_TOKEN_LIMIT_STEP = 32
_MAX_FITTED_TOKENS = 1024


class AnswerLengthStatistics:
    """Statistics of a dataset's gold answers, in bounded memory.

    They apply to all of its questions alike, since a limit for each question would reveal the length of its answer.
    """

    def __init__(self) -> None:
        self._question_count = 0
        self._long_count = 0
        self._multiline_count = 0
        self._has_lists = False
        self._shortest_answer_sample: list[tuple[str, str]] = []
        self._longest_answers: list[tuple[int, str]] = []
        self._cached_limit_key: tuple[TokenCounter, bool] | None = None
        self._cached_limit = 0

    def add_example(self, example: Example) -> None:
        """Record the answers of `example`, unless its format fixes the token limit."""
        if not example.has_adjustable_limit:
            return
        shortest_answer = min(example.complete_answers, key=len)
        self._question_count += 1
        self._has_lists |= example.needs_all_answers
        self._long_count += _measure_width(shortest_answer) > _MAX_SHORT_ANSWER_WIDTH
        self._multiline_count += all("\n" in answer for answer in example.complete_answers)
        # `question_id` is a hash, so the largest ones are a uniform sample.
        _push_bounded(self._shortest_answer_sample, (example.question_id, shortest_answer), _SAMPLE_SIZE)
        for answer in example.complete_answers:
            _push_bounded(self._longest_answers, (len(answer.encode()), answer), _LONGEST_ANSWER_COUNT)

    def fit_item(self, item: Item, force_long: bool, count_tokens: TokenCounter) -> Item:
        """Return `item` with the wording, token limit and stop rule that the recorded answers need.

        `force_long` selects the wording for long answers regardless of their width.
        """
        is_long = force_long or self._is_common(self._long_count)
        if self._cached_limit_key != (count_tokens, is_long):
            self._cached_limit = self._compute_token_limit(is_long, count_tokens)
            self._cached_limit_key = count_tokens, is_long
        is_multiline = self._multiline_count > 0 if is_long else self._is_common(self._multiline_count)
        stop_at_newline = not (is_multiline or item.required_answers)
        return replace(item, long_answer=is_long, max_new_tokens=self._cached_limit, stop_at_newline=stop_at_newline)

    def _is_common(self, question_count: int) -> bool:
        return question_count > _MAX_OUTLIER_FRACTION * self._question_count

    def _compute_token_limit(self, is_long: bool, count_tokens: TokenCounter) -> int:
        """Return the default limit if nearly all answers fit in it, else the longest answer's count plus a margin."""
        default_limit = Example.max_new_tokens
        sampled_counts = [count_tokens(answer) for _, answer in self._shortest_answer_sample]
        over_limit_count = sum(token_count > default_limit for token_count in sampled_counts)
        needs_margin = is_long or self._has_lists  # A reply may number its list, or put it on several lines.
        if not needs_margin and over_limit_count <= _MAX_OVER_LIMIT_FRACTION * len(sampled_counts):
            return default_limit
        longest_counts = [count_tokens(answer) for _, answer in self._longest_answers]
        max_count = max(sampled_counts + longest_counts, default=default_limit)
        return min(_MAX_FITTED_TOKENS, _TOKEN_LIMIT_STEP * math.ceil(max_count / _TOKEN_LIMIT_STEP + 0.5))


def is_over_limit(answers: Iterable[str], max_new_tokens: int, count_tokens: TokenCounter) -> bool:
    """Return whether none of `answers` can be generated in `max_new_tokens` tokens."""
    return all(count_tokens(answer) > max_new_tokens for answer in answers)


def _measure_width(text: str) -> int:
    """Return the character count of `text`, with each East Asian wide character counted twice."""
    return len(text) + sum(unicodedata.east_asian_width(character) == "W" for character in text)


def _push_bounded[T: (tuple[str, str], tuple[int, str])](heap: list[T], value: T, max_size: int) -> None:
    """Add `value` to `heap`, which retains its `max_size` largest values."""
    heapq.heappush(heap, value)
    if len(heap) > max_size:
        heapq.heappop(heap)
