"""Checks that a probe's prompts fit the model's window. They run no model."""

from collections.abc import Sequence

from probes.common.answer_position import AnswerPosition, build_control_questions
from recontext.document import Document
from recontext.method.recipe import Recipe
from recontext.text.item import Item
from recontext.text.spans import Span


def check_pool(document: Document, item: Item, pool: Sequence[Span] = ()) -> None:
    """Raise InputError unless the prompt with `pool` fits, up to the answer position."""
    document.check_context_length(len(AnswerPosition.from_item(document, item).build_suffix(pool)))


def check_replay(document: Document, item: Item, recipe: Recipe) -> None:
    """Raise InputError unless the pool budget of `recipe` fits, up to the answer position."""
    document.resolve_recipe(item.question, recipe, len(AnswerPosition.from_item(document, item).leading_ids))


def check_control_questions(document: Document, item: Item, answer_tokens: int = 0) -> None:
    """Raise InputError unless the question and each of its controls fit, with `answer_tokens` after them."""
    for question in (item.question, *build_control_questions(item).values()):
        document.resolve_recipe(question, Recipe(rounds=0), answer_tokens)
