"""The dataset of the built-in task `paraphrase`."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

from experiments.data.contexts.packing import DocumentPacker
from experiments.data.contexts.token_budget import TokenCounter
from experiments.data.dataset import PassageDataset
from experiments.data.example import Example, Passage, compute_hash
from experiments.data.option_checks import check_builtin_options
from experiments.data.paraphrase_task import QUESTION_COUNT, generate_example
from experiments.data.task import Task
from recontext import tasks
from recontext.errors import InputError
from recontext.text.item import Item

_DEFAULT_LIMIT = 24
_DEFAULT_LENGTH = 600


class ParaphraseDataset(PassageDataset):
    """Generated questions that word matching cannot answer. Without `pack`, each has a document of its own."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        task.reject_options(("depth",), f"{task.data}, whose facts are at seeded depths")
        self._length = task.length or _DEFAULT_LENGTH
        indices = range(task.skip, task.skip + (task.limit or _DEFAULT_LIMIT))
        if indices.stop > QUESTION_COUNT:
            raise InputError(
                f"{task.data} has {QUESTION_COUNT} questions, but skip + limit is {indices.stop}. "
                "Lower them, and use another seed for more."
            )
        self._question_indices = {f"paraphrase-{task.seed}-{index}": index for index in indices}
        self.ids = tuple(self._question_indices)
        self.question_count = len(self.ids)
        # Hashing a sample detects a change to the generator.
        self.digest = compute_hash([generate_example(0, task.seed).digest, tasks.filler(random.Random(0))])

    def check_options(self) -> None:
        """Raise `InputError` if an option of the task has no effect on generated items."""
        check_builtin_options(self._task)

    def _get_context_key(self, item_id: str, count_tokens: TokenCounter | None) -> str:
        return item_id

    def _build_item(self, item_id: str, count_tokens: TokenCounter) -> Item:
        packer = self._get_packer(count_tokens) if self._task.pack else self._pack_items([item_id], count_tokens)
        return replace(packer.build_item(item_id), cluster=item_id)

    def _create_packer(self, count_tokens: TokenCounter) -> DocumentPacker:
        return self._pack_items(self.ids, count_tokens)

    def _pack_items(self, item_ids: Sequence[str], count_tokens: TokenCounter) -> DocumentPacker:
        task = replace(self._task, length=self._length)
        return DocumentPacker(task, item_ids, self._get_example, task.distractors, self._generate_filler, count_tokens)

    def _get_example(self, item_id: str) -> Example:
        return generate_example(self._question_indices[item_id], self._task.seed)

    def _generate_filler(self, rng: random.Random) -> Iterator[Passage]:
        for _ in range(self._length):
            yield Passage("", tasks.filler(rng))
