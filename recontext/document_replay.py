"""The calls of a document that select evidence, and the token budgets that they and `ask` share."""

from collections.abc import Sequence
from numbers import Integral

from recontext.document_base import DocumentBase
from recontext.engine import GenerationState
from recontext.errors import InputError
from recontext.method.defaults import MAX_NEW_TOKENS
from recontext.method.document_context import validate_question
from recontext.method.pool import resolve_pool_budget
from recontext.method.recipe import Recipe
from recontext.method.replay import ReplayRequest, Round, run_replay
from recontext.text.evidence_copy import PoolEntry, validate_pool


class DocumentReplay(DocumentBase):
    """The part of `Document` below `ask`: selection and generation as separate steps. See it for the parameters."""

    def validate_request(self, question: str, recipe: Recipe, max_new_tokens: int) -> None:
        """Check the arguments of `ask` without running the model.

        Args:
            question: The question.
            recipe: The replay settings.
            max_new_tokens: The maximum length of the answer.

        Raises:
            InputError: An argument is invalid, or the prompt, pool and answer do not fit the window.
        """
        self.resolve_recipe(question, recipe, self.count_reply_tokens(max_new_tokens))

    def count_reply_tokens(self, max_new_tokens: int) -> int:
        """Count the tokens that a reply may take.

        Args:
            max_new_tokens: The maximum length of the answer.

        Returns:
            The token budget of the answer and, if the model thinks, its thought.

        Raises:
            InputError: `max_new_tokens` is not a non-negative integer.
        """
        if not isinstance(max_new_tokens, Integral) or max_new_tokens < 0:
            raise InputError(f"max_new_tokens must be 0 or more, and an integer, not {max_new_tokens!r}.")
        return GenerationState.from_model(self.model, max_new_tokens).token_budget

    def resolve_recipe(self, question: str, recipe: Recipe, answer_tokens: int, reserved_tokens: int = 0) -> Recipe:
        """Determine a recipe's pool budget for one question, without running the model.

        Args:
            question: The question.
            recipe: The replay settings.
            answer_tokens: The number of tokens that must fit after the prompt.
            reserved_tokens: The number of tokens that the default budget leaves after the prompt, if possible.

        Returns:
            `recipe`, with `pool_tokens` set unless it has no rounds.

        Raises:
            InputError: An argument is invalid, or the prompt, pool and answer do not fit the window.
        """
        validate_question(question)
        if not isinstance(recipe, Recipe):
            raise InputError(f"recipe must be a Recipe, such as Recipe() or Recipe.focused(), not {recipe!r:.60}.")
        return resolve_pool_budget(self, question, recipe, answer_tokens, reserved_tokens)

    def replay(self, question: str, recipe: Recipe | None = None, pool: Sequence[PoolEntry] = ()) -> list[Round]:
        """Select evidence without generating an answer.

        Args:
            question: The question.
            recipe: The replay settings. Default: `Recipe()`.
            pool: Initial evidence, which the rounds extend.

        Returns:
            One `Round` for each of `recipe.rounds`.

        Raises:
            InputError: An argument is invalid, or the prompt and pool do not fit the window.
        """
        return self.replay_many([ReplayRequest(question, recipe or Recipe(), pool)])[0]

    def replay_many(self, requests: Sequence[ReplayRequest]) -> list[list[Round]]:
        """Run `replay` in batches. The default pool budget reserves tokens for the default answer length of `ask`.

        Args:
            requests: The question, recipe and initial pool of each replay.

        Returns:
            The rounds of each request.

        Raises:
            InputError: A request is invalid, or does not fit the window.
        """
        reserved_tokens = self.count_reply_tokens(MAX_NEW_TOKENS)
        resolved_requests = []
        for request in requests:
            recipe = self.resolve_recipe(request.question, request.recipe, 0, reserved_tokens)
            resolved_requests.append(request._replace(recipe=recipe, pool=validate_pool(self.text, request.pool)))
        if all(request.sequence is None for request in requests):
            self.check_sequence_count(len(requests))
        return run_replay(self, resolved_requests, self.backbone.head_resolver)

    def generate_answer(
        self, question: str, pool: Sequence[PoolEntry], reply: GenerationState, gold: Sequence[str] = ()
    ) -> None:
        """Generate an answer after a given pool.

        Args:
            question: The question.
            pool: The evidence to replay before it.
            reply: The generation settings. It is updated in place with the output.
            gold: Reference answers. The highest log-probability among them is stored in `reply`.

        Raises:
            InputError: An argument is invalid, or the prompt and answer do not fit the window.
        """
        self.check_sequence_count(1)
        suffix_ids = self.build_suffix(question, pool).ids
        self.generate_replies([suffix_ids], [reply], [self.prompt.encode_scorable_answers(gold)])
