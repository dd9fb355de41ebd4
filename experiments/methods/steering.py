"""`SteeringMethod`: a method that intervenes while the model answers, with no replay or after another method's pool."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from experiments.methods.method import Method
from experiments.methods.outcome import ScoredReply
from probes.measurement import Measurement
from recontext.document import Document
from recontext.errors import InputError
from recontext.method.recipe import Recipe
from recontext.text.evidence_copy import PoolEntry
from recontext.text.item import Item


class AnswerRequest(NamedTuple):
    """An item, the evidence to replay before its question, and the reply to fill in place."""

    item: Item
    pool: Sequence[PoolEntry]
    reply: ScoredReply


@dataclass(frozen=True, kw_only=True)
class SteeringMethod(Method):
    """Base class of methods that implement `answer_requests`, and so can answer after any pool."""

    pool_from: str | None = None
    """The label of the replay method whose pool precedes the question. That pool is selected without steering."""

    def answer_requests(self, document: Document, requests: Sequence[AnswerRequest]) -> None:
        """Fill the reply of each request.

        Args:
            document: The context of all the items.
            requests: One request or, if the class sets `batched = True`, a batch of them.
        """
        raise NotImplementedError(f"{self.name} does not implement answer_requests(document, requests). Define it.")

    def check_pool_recipe(self, recipe: Recipe) -> None:
        """Raise InputError if the method has no meaning after a pool of `recipe`."""

    @property
    def options(self) -> dict[str, Any]:
        """Return the options, without `pool_from` if it is not set."""
        return {name: value for name, value in super().options.items() if name != "pool_from" or value is not None}

    def answer(self, document: Document, item: Item, reply: ScoredReply) -> None:
        """Fill `reply`, with no pool."""
        self._answer_items(document, [item], [reply])

    def measure_all(self, document: Document, items: Sequence[Item]) -> list[list[Measurement]]:
        """Return one measurement for each of `items`, which are answered together if the method is `batched`."""
        if not self.batched:
            return super().measure_all(document, items)
        return [[measurement] for measurement in self._measure_items(document, items)]

    def _answer_items(self, document: Document, items: Sequence[Item], replies: Sequence[ScoredReply]) -> list[None]:
        if self.pool_from is not None:
            raise InputError(
                f"{self.label} has pool_from={self.pool_from!r}, which refers to another method. "
                "Build both with build_measures or Plan."
            )
        requests = [AnswerRequest(item, (), reply) for item, reply in zip(items, replies, strict=True)]
        self.answer_requests(document, requests)
        return [None] * len(items)
