"""The dataset of the built-in chat task."""

import functools
import itertools
import random
from collections.abc import Iterable
from typing import NamedTuple

from experiments.data.chat_task import QUESTIONS_PER_GROUP, Message, generate_filler, generate_group
from experiments.data.contexts.concatenation import PASSAGE_SEPARATOR
from experiments.data.contexts.packing import MAX_FILL_PASSES, pack_evenly
from experiments.data.contexts.token_budget import TokenCounter
from experiments.data.dataset import Dataset
from experiments.data.example import compute_hash
from experiments.data.option_checks import check_builtin_options
from experiments.data.task import Task
from recontext.errors import InputError
from recontext.text.item import Item, Tags
from recontext.text.segmented_text import SegmentedText
from recontext.text.segments import Segment, join_segments
from recontext.text.spans import Span

_DEFAULT_LENGTH = 2000
_generate_group_cached = functools.lru_cache(maxsize=1)(generate_group)


class _History(NamedTuple):
    text: SegmentedText
    token_count: int
    start_offsets: dict[Message, int]


class ChatDataset(Dataset):
    """Questions about generated chat histories. A history has one group of speakers or, with `pack`, all that fit."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        task.reject_options(("depth", "distractors"), f"{task.data}, whose messages are all kept in date order")
        self._length = task.length or _DEFAULT_LENGTH
        indices = range(task.skip, task.skip + (task.limit or QUESTIONS_PER_GROUP))
        self._question_indices = {f"chat-{task.seed}-{index}": index for index in indices}
        self.ids = tuple(self._question_indices)
        self.question_count = len(self.ids)
        self._get_histories = functools.lru_cache(maxsize=1)(self._assign_histories)
        self._get_history = functools.lru_cache(maxsize=1)(self._build_history)
        # Hashing a sample detects a change to the generator.
        sample = generate_group(0, task.seed, has_surname=True)
        filler = itertools.islice(generate_filler(sample.messages, random.Random(0)), QUESTIONS_PER_GROUP)
        questions = [(question.text, question.answer) for question in sample.questions]
        self.digest = compute_hash([_join_messages([*sample.messages, *filler]), questions])

    def check_options(self) -> None:
        """Raise `InputError` if an option of the task has no effect on generated items."""
        check_builtin_options(self._task)

    def _get_context_key(self, item_id: str, count_tokens: TokenCounter | None) -> str:
        return str(self._get_group_indices(item_id, count_tokens)[0])

    def _get_group_indices(self, item_id: str, count_tokens: TokenCounter | None) -> tuple[int, ...]:
        """Return the indices of the speaker groups in the history of `item_id`."""
        group_index = self._question_indices[item_id] // QUESTIONS_PER_GROUP
        return self._get_histories(count_tokens)[group_index] if self._task.pack else (group_index,)

    def _get_messages(self, group_index: int) -> list[Message]:
        return _generate_group_cached(group_index, self._task.seed, has_surname=self._task.pack).messages

    def _assign_histories(self, count_tokens: TokenCounter) -> dict[int, tuple[int, ...]]:
        """Pack the selected speaker groups evenly, and map each one's index to the indices in its history."""
        indices = dict.fromkeys(index // QUESTIONS_PER_GROUP for index in self._question_indices.values())
        token_counts = {
            str(index): sum(_count_message_tokens(message, count_tokens) for message in self._get_messages(index))
            for index in indices
        }
        bundles = {frozenset([key]): [key] for key in token_counts}
        histories = [tuple(map(int, keys)) for keys in pack_evenly(bundles, token_counts, self._length)]
        return {index: history for history in histories for index in history}

    def _build_history(self, group_indices: tuple[int, ...], count_tokens: TokenCounter) -> _History:
        """Merge the messages of the groups by date, and add filler up to the task's length."""
        statements = [message for index in group_indices for message in self._get_messages(index)]
        token_count = count_tokens(_join_messages(statements))
        if token_count > self._length:
            raise InputError(
                f"the chat's statements alone have {token_count} tokens. Raise the length from {self._length}."
            )
        candidates = generate_filler(statements, random.Random(f"chat-filler/{self._task.seed}/{group_indices[0]}"))
        messages = list(statements)
        for _ in range(MAX_FILL_PASSES):
            for message in candidates:
                token_count += _count_message_tokens(message, count_tokens)
                if token_count > self._length:
                    break
                messages.append(message)
            token_count = count_tokens(_join_messages(messages))
        while token_count > self._length:  # The joined messages can have more tokens than their sum.
            messages.pop()
            token_count = count_tokens(_join_messages(messages))
        text = _join_messages(messages)
        start_offsets = {message: extent.start for message, extent in zip(sorted(messages), text.extents, strict=True)}
        return _History(text, token_count, start_offsets)

    def _build_item(self, item_id: str, count_tokens: TokenCounter) -> Item:
        history = self._get_history(self._get_group_indices(item_id, count_tokens), count_tokens)
        group_index, question_index = divmod(self._question_indices[item_id], QUESTIONS_PER_GROUP)
        group = _generate_group_cached(group_index, self._task.seed, has_surname=self._task.pack)
        question = group.questions[question_index]
        start = history.start_offsets[question.message] + question.message.text.index(question.statement)
        evidence = Span.of(history.text, start, start + len(question.statement))
        tags: Tags = {
            "length": self._length,
            "tokens": history.token_count,
            "depth": round(start / len(history.text), 3),
            "earlier_statements": question.earlier_statements,
            "later_statements": question.later_statements,
        }
        return Item(item_id, history.text, question.text, (question.answer,), (evidence,), cluster=item_id, tags=tags)


def _join_messages(messages: Iterable[Message]) -> SegmentedText:
    return join_segments(Segment(message.text, message.label) for message in sorted(messages))


def _count_message_tokens(message: Message, count_tokens: TokenCounter) -> int:
    return max(1, count_tokens(PASSAGE_SEPARATOR + _join_messages([message])))
