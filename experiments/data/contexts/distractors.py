"""A pool of passages from all records, which fill a context to its length."""

import heapq
import random
from collections.abc import Iterator

from experiments.data.answer_spans import find_whole_words
from experiments.data.example import Example, Passage, compute_hash

_MIN_CAPACITY_CHARACTERS = 2**21
_CHARACTERS_PER_TOKEN = 32  # several times the real ratio, since passages that contain an answer are excluded


class DistractorPool:
    """A sample of a file's passages, of bounded size: those with the lowest hashes.

    It is drawn from the entire file, so that an item does not depend on `skip`, `limit` or the shard.
    """

    def __init__(self, length: int) -> None:
        self._available_characters = max(_MIN_CAPACITY_CHARACTERS, _CHARACTERS_PER_TOKEN * length)
        self._passages_by_priority: dict[int, Passage] = {}
        self._priority_heap: list[int] = []

    def add_passages(self, example: Example) -> None:
        """Add the passages of `example` without their gold labels, and evict those over the capacity."""
        if example.layout == "whole":
            return
        for passage in example.passages:
            priority = -int(compute_hash(passage.text)[:16], 16)
            if passage.text and priority not in self._passages_by_priority:
                self._passages_by_priority[priority] = Passage(passage.title, passage.text)
                heapq.heappush(self._priority_heap, priority)
                self._available_characters -= len(passage.text)
            while self._available_characters < 0:
                evicted_passage = self._passages_by_priority.pop(heapq.heappop(self._priority_heap))
                self._available_characters += len(evicted_passage.text)

    def shuffle_passages(self, rng: random.Random) -> list[Passage]:
        """Return all passages, in an order drawn from `rng`."""
        return sorted(self._passages_by_priority.values(), key=lambda _: rng.random())

    def draw_distractors(self, example: Example, rng: random.Random) -> Iterator[Passage]:
        """Yield, in an order drawn from `rng`, the passages that neither belong to `example` nor contain its answer."""
        example_texts = {passage.text for passage in example.passages}
        for passage in self.shuffle_passages(rng):
            if passage.text not in example_texts and not find_whole_words(str(passage), example.answers):
                yield passage
