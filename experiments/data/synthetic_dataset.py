"""The dataset of a built-in task."""

import random
from collections.abc import Iterator
from dataclasses import replace

from experiments.data.contexts.packing import DocumentPacker
from experiments.data.contexts.token_budget import TokenCounter
from experiments.data.dataset import PassageDataset
from experiments.data.example import Example, Passage, compute_hash
from experiments.data.option_checks import check_builtin_options
from experiments.data.task import Task
from recontext import tasks
from recontext.errors import InputError
from recontext.text.item import Item

_DEFAULT_LIMIT = 24
_DEFAULT_LENGTH = 600


class SyntheticDataset(PassageDataset):
    """Items that `recontext.tasks` generates from the task's seed."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        kinds = tasks.KINDS if task.data == "builtin" else (task.data.partition(":")[2],)
        self._kind_and_index: dict[str, tuple[str, int]] = {}
        for index in range(task.skip, task.skip + (task.limit or _DEFAULT_LIMIT)):
            kind = kinds[index % len(kinds)]
            self._kind_and_index[f"{kind}-{task.seed}-{index}"] = kind, index
        self.ids = tuple(self._kind_and_index)
        self.question_count = len(self.ids)
        # Hashing a sample detects a change to the generator.
        samples = [tasks.generate(kind, 0, seed=task.seed, length=2000, depth=None, count_tokens=len) for kind in kinds]
        self.digest = compute_hash([(sample.context, sample.question) for sample in samples])

    def check_options(self) -> None:
        """Raise `InputError` if an option of the task has no effect on generated items."""
        task = self._task
        check_builtin_options(task)
        if task.distractors is not None and task.data == "builtin:needle":
            raise InputError(
                f"distractors is {task.distractors}, but builtin:needle has none. Remove it, or use builtin:lookalike."
            )

    def _get_context_key(self, item_id: str, count_tokens: TokenCounter | None) -> str:
        return item_id

    def _build_item(self, item_id: str, count_tokens: TokenCounter) -> Item:
        task = self._task
        if task.pack:
            return replace(self._get_packer(count_tokens).build_item(item_id), cluster=item_id)
        kind, index = self._kind_and_index[item_id]
        length = task.length or _DEFAULT_LENGTH
        return tasks.generate(kind, index, seed=task.seed, length=length, depth=task.depth, count_tokens=count_tokens)

    def _create_packer(self, count_tokens: TokenCounter) -> DocumentPacker:
        task = self._task
        return DocumentPacker(task, self.ids, self._make_example, task.distractors, self._generate_filler, count_tokens)

    def _make_example(self, item_id: str) -> Example:
        """Make each sentence a passage, as in the filler, so that paragraph breaks do not reveal the gold facts."""
        kind, index = self._kind_and_index[item_id]
        problem = tasks.packable(kind, index, seed=self._task.seed)
        gold_passages = [Passage("", fact, gold=True, labelled=((0, len(fact)),)) for fact in problem.gold]
        distractors = [Passage("", fact) for fact in problem.decoys]
        example = Example(problem.question, (problem.answer,), (*gold_passages, *distractors))
        if not problem.required_answers:
            return example
        return replace(
            example, answers=problem.required_answers, needs_all_answers=True, max_new_tokens=tasks.LIST_ANSWER_TOKENS
        )

    def _generate_filler(self, rng: random.Random) -> Iterator[Passage]:
        for _ in range(self._task.length or 0):
            yield Passage("", tasks.filler(rng))
