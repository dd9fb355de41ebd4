"""Selects and orders the passages of one unpacked item."""

import itertools
import random
from collections.abc import Sequence

from experiments.data.contexts.concatenation import join_passages, sort_answer_first
from experiments.data.contexts.distractors import DistractorPool
from experiments.data.contexts.token_budget import (
    TokenCounter,
    check_filled,
    estimate_passage_tokens,
    estimate_tokens,
    select_passages,
)
from experiments.data.example import Example, Passage
from experiments.data.task import Task
from recontext.errors import InputError


class PassageArranger:
    """Puts an example's gold passages at their depths among distractors, with a generator seeded for the item."""

    def __init__(self, item_id: str, example: Example, task: Task, count_tokens: TokenCounter) -> None:
        self._example = example
        self._task = task
        self._count_tokens = count_tokens
        self._rng = random.Random(f"{task.seed}/{item_id}")  # a string seed gives the same draws in every process
        self._record_distractors = [passage for passage in example.passages if not passage.gold]
        self.gold_passages = [passage for passage in example.passages if passage.gold]
        """The task's `depth` and the item's `depth` tag refer to the first of these."""
        if len(self.gold_passages) > 1:
            self.gold_passages = sort_answer_first(self.gold_passages, example)
        # Drawn even if overridden, so that the later draws do not depend on `depth` or the layout.
        self._gold_depths = [self._rng.random() for _ in self.gold_passages]
        if example.layout == "given":
            self._gold_depths = [compute_depth(example.passages, passage) for passage in self.gold_passages]
        if task.depth is not None:
            self._gold_depths[0] = task.depth

    def arrange_record_passages(self) -> list[Passage]:
        """Return all of the example's passages, with the gold ones at their depths."""
        return self._insert_gold(self._record_distractors)

    def fill_to_length(self, pool: DistractorPool) -> list[Passage]:
        """Return the gold passages with as many distractors as fit in `length`: the record's first, then `pool`'s.

        Raise `InputError` if the passages fall short of `length`.
        """
        length = self._task.length or 0
        distractors, sort_keys, rejected_sizes = self._select_distractors(pool, length)
        # The joined passages can have more tokens than their sum, so drop the last distractor until they fit.
        while True:
            passages = self._insert_gold(sorted(distractors, key=lambda passage: sort_keys[id(passage)]))
            token_count = estimate_tokens(join_passages(passages), length, self._count_tokens)
            if not distractors or token_count <= length:
                break
            rejected_sizes.append(estimate_passage_tokens(distractors.pop(), length, self._count_tokens))
        if not passages:
            raise InputError(f"no passage fits in {length} tokens. Raise the length.")
        check_filled(token_count, length, rejected_sizes)
        return passages

    def _select_distractors(
        self, pool: DistractorPool, length: int
    ) -> tuple[list[Passage], dict[int, float], list[int]]:
        """Return the distractors that fit, a sort key in [0, 1) by `id` of each, and the sizes of rejected ones.

        The record's distractors keep their order, and those from `pool` are interleaved at random.
        """
        candidates = self._record_distractors
        sort_keys = {id(passage): (index + 0.5) / len(candidates) for index, passage in enumerate(candidates)}
        if not self.gold_passages:  # without gold labels, passages that contain an answer are dropped last
            candidates = sort_answer_first(candidates, self._example)
        gold_tokens = estimate_tokens(join_passages(self.gold_passages), length, self._count_tokens)
        from_record = select_passages(candidates, length - gold_tokens, self._count_tokens)
        if len(from_record.passages) < len(candidates):
            return from_record.passages, sort_keys, from_record.rejected_sizes

        pool_candidates = pool.draw_distractors(self._example, self._rng)
        from_pool = select_passages(pool_candidates, from_record.remaining_tokens, self._count_tokens)
        sort_keys |= {id(passage): self._rng.random() for passage in from_pool.passages}
        return from_record.passages + from_pool.passages, sort_keys, from_pool.rejected_sizes

    def _insert_gold(self, distractors: list[Passage]) -> list[Passage]:
        """Insert each gold passage into a copy of `distractors`, at the passage boundary nearest to its depth."""
        keeps_file_order = self._example.layout == "given" and self._task.depth is None
        if keeps_file_order and distractors == self._record_distractors:
            return list(self._example.passages)
        passages = list(distractors)
        for gold_passage, depth in zip(reversed(self.gold_passages), reversed(self._gold_depths), strict=True):
            boundaries = [0, *itertools.accumulate(len(str(passage)) for passage in passages)]
            distances = [abs(boundary - depth * boundaries[-1]) for boundary in boundaries]
            passages.insert(distances.index(min(distances)), gold_passage)
        return passages


def compute_depth(passages: Sequence[Passage], gold_passage: Passage) -> float:
    """Return the fraction of the characters of the other `passages` that precede `gold_passage`."""
    preceding_characters = 0
    total_characters = 0
    for passage in passages:
        if passage is gold_passage:
            preceding_characters = total_characters
        else:
            total_characters += len(str(passage))
    return preceding_characters / max(1, total_characters)
