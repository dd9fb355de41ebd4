"""The base class of datasets: a validated task whose items are built on demand."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Set
from dataclasses import replace
from typing import Any

from experiments.data.answer_length import is_over_limit
from experiments.data.contexts.packing import DocumentPacker
from experiments.data.contexts.token_budget import TokenCounter
from experiments.data.task import Task
from experiments.scoring.custom_scorer import load_scorer
from recontext.errors import InputError
from recontext.text.item import Item


class Dataset(ABC):
    """The items of a task, as `open_task` returns them."""

    ids: tuple[str, ...]
    """The item ids, in the data's order."""
    question_count: int
    """The number of distinct questions among the items."""
    digest: str
    """A hash of all the data's questions and passages. It does not depend on how a file is saved, or on `limit`."""

    def __init__(self, task: Task) -> None:
        self.name = task.label
        self._task = task
        self._scoring_fields: dict[str, Any] = (
            {"scorer": load_scorer(task.scoring)} if task.has_custom_scorer else {"scoring": task.scoring}
        )

    def __len__(self) -> int:
        return len(self.ids)

    def groups(self, count_tokens: TokenCounter | None = None) -> list[tuple[str, ...]]:
        """Group the item ids by the context that they share.

        Args:
            count_tokens: Returns a text's token count, as `backbone.tokens.count` does. A packed task requires it.
                With it, the questions about a text that `cut` truncates are grouped too.

        Returns:
            One tuple of item ids for each context, in a deterministic order.

        Raises:
            InputError: If the task is packed and `count_tokens` is None.
        """
        if self._task.pack and count_tokens is None:
            raise InputError(
                "count_tokens is None, but the documents of a packed task depend on the tokenizer. Pass count_tokens."
            )
        return self._group_items(count_tokens)

    def _group_items(self, count_tokens: TokenCounter | None) -> list[tuple[str, ...]]:
        ids_by_context: dict[str, list[str]] = {}
        for item_id in self.ids:
            ids_by_context.setdefault(self._get_context_key(item_id, count_tokens), []).append(item_id)
        return list(map(tuple, ids_by_context.values()))

    def item(self, count_tokens: TokenCounter, item_id: str) -> Item:
        """Build one item. Consecutively built items of a group share one copy of their context.

        Args:
            count_tokens: Returns a text's token count, as `backbone.tokens.count` does.
            item_id: One of `ids`.

        Returns:
            The item, with its context, gold evidence and tags.

        Raises:
            InputError: If the item cannot be built at the task's `length`.
            DataChanged: If the data has changed since it was opened.
        """
        item = self._build_item(item_id, count_tokens)
        max_new_tokens = self._task.max_new_tokens or item.max_new_tokens
        tags = dict(item.tags)
        if is_over_limit(item.answers, max_new_tokens, count_tokens):
            tags["answer_over_limit"] = 1
        return replace(item, max_new_tokens=max_new_tokens, tags=tags, **self._scoring_fields)

    def items(self, count_tokens: TokenCounter, ids: Iterable[str] | None = None) -> Iterator[Item]:
        """Build items lazily.

        Args:
            count_tokens: Returns a text's token count, as `backbone.tokens.count` does.
            ids: The items to build, in this order. A set is taken in the data's order. The default is all items.

        Returns:
            An iterator that raises what `item` raises, and can continue after an error.
        """
        if ids is None:
            ids = self.ids
        elif isinstance(ids, Set):
            ids = [item_id for item_id in self.ids if item_id in ids]
        # An exception would exhaust a generator, but not a map.
        return map(functools.partial(self.item, count_tokens), ids)

    @abstractmethod
    def check_options(self) -> None:
        """Raise `InputError` if an option of the task has no effect on this data."""

    @abstractmethod
    def _get_context_key(self, item_id: str, count_tokens: TokenCounter | None) -> str:
        """Return a key that is equal for the items that share a context."""

    @abstractmethod
    def _build_item(self, item_id: str, count_tokens: TokenCounter) -> Item: ...


class PassageDataset(Dataset):
    """A dataset whose contexts consist of passages. With `pack`, a `DocumentPacker` builds and groups its items."""

    _packer: DocumentPacker | None = None

    def _group_items(self, count_tokens: TokenCounter | None) -> list[tuple[str, ...]]:
        if self._task.pack and count_tokens is not None:
            return list(self._get_packer(count_tokens).groups)
        return super()._group_items(count_tokens)

    def _get_packer(self, count_tokens: TokenCounter) -> DocumentPacker:
        """Return the packer for `count_tokens`. The most recent one is cached."""
        if self._packer is None or self._packer.count_tokens != count_tokens:
            self._packer = self._create_packer(count_tokens)
        return self._packer

    @abstractmethod
    def _create_packer(self, count_tokens: TokenCounter) -> DocumentPacker: ...
