"""`Method`: a measure that answers the question, and is scored on its answer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from experiments.methods.cost import MethodCost, get_prefill_cost, measure_cost
from experiments.methods.outcome import (
    METRICS,
    ScoredAnswers,
    ScoredReply,
    build_measurement,
    create_reply,
)
from probes.measure import Measure
from probes.measurement import Measurement
from recontext.document import Document
from recontext.method.recipe import Recipe
from recontext.text.item import Item
from recontext.text.spans import Span


def count_answer_tokens(document: Document, item: Item) -> int:
    """Count the tokens that must fit after the prompt: the reply's budget, or the longest gold answer."""
    gold_answers = document.prompt.encode_scorable_answers(item.answers)
    return max([document.count_reply_tokens(item.max_new_tokens), *map(len, gold_answers)])


@dataclass(frozen=True, kw_only=True)
class Method(Measure):
    """Base class of methods that implement `answer`. Reports compare them with the baseline."""

    role = "method"
    metrics = METRICS

    def answer(self, document: Document, item: Item, reply: ScoredReply) -> Sequence[Span] | None:
        """Answer one item.

        Args:
            document: The item's context.
            item: The question to answer.
            reply: An empty reply to fill in place, for example with `outcome.answer_in`.

        Returns:
            The evidence that the method selected, or None if it selects none.
        """
        raise NotImplementedError(f"{self.name} does not implement answer(document, item, reply). Define it.")

    def check_item(self, document: Document, item: Item) -> None:
        """Raise InputError unless the question and its answer fit the window."""
        document.resolve_recipe(item.question, Recipe(rounds=0), count_answer_tokens(document, item))

    def __call__(self, document: Document, item: Item) -> Iterator[Measurement]:
        """Run `answer`, and yield its scored reply. Its cost includes the shared prefill if the method uses it."""
        yield from self._measure_items(document, [item])

    def _answer_items(
        self, document: Document, items: Sequence[Item], replies: Sequence[ScoredReply]
    ) -> Sequence[Sequence[Span] | None]:
        return [self.answer(document, item, reply) for item, reply in zip(items, replies, strict=True)]

    def _measure_items(self, document: Document, items: Sequence[Item]) -> list[Measurement]:
        """Answer and score `items`. The cost of the answers is divided equally among them."""
        for item in items:
            self.check_item(document, item)
        prefill_cost = get_prefill_cost(document) if self.shares_prefill else MethodCost()
        replies = [
            create_reply(document, item, self.seed, ScoredAnswers.from_item(document.prompt, item, self.seed))
            for item in items
        ]
        with measure_cost(document) as batch_cost:
            evidence_by_item = self._answer_items(document, items, replies)
        cost = prefill_cost + batch_cost.scale_question(1 / len(items))
        return [
            build_measurement(self.label, item, reply, cost, evidence)
            for item, reply, evidence in zip(items, replies, evidence_by_item, strict=True)
        ]
