"""A document that is prefilled once and queried many times."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

from transformer_lens import ActivationCache

from recontext.document_replay import DocumentReplay
from recontext.engine import GenerationState
from recontext.engine.cache import serialization
from recontext.engine.model.activation_cache import build_activation_cache
from recontext.engine.model.fingerprint import hash_json
from recontext.errors import InputError
from recontext.method import ask_options
from recontext.method.defaults import MAX_NEW_TOKENS
from recontext.method.recipe import Recipe
from recontext.method.replay import ReplayRequest, get_final_pool, run_replay
from recontext.method.turn_cache import TurnCache
from recontext.text.conversation import attach_history
from recontext.text.evidence_copy import PoolEntry, validate_pool
from recontext.text.segmented_text import serialize_extents
from recontext.view import Result


class Document(DocumentReplay):
    """A text with its cached keys and values. `Backbone.read` creates one, and `Backbone.open` loads a saved one.

    Hooks that are active during the prefill affect the cache permanently. Later hooks affect only the suffix: the
    tokens after the document, which contain the pool, the question and the start of the reply.

    Args:
        backbone: The model. It is both `self.backbone` and, typed as a `HookedModel`, `self.model`.
        text: The document's text. It is prefilled on first use.
        wording: The fixed parts of the prompt. Default: `Wording()`.
        cache_dir: A directory in which to store the prefill, and from which to resume it.
        cache: Precomputed keys and values of this prompt's prefix.

    Raises:
        InputError: `text` is empty, is not valid Unicode, or exceeds the model's window.
    """

    def save(self, path: str | Path) -> None:
        """Write the text, wording, keys and values to one safetensors file, for `Backbone.open`.

        Args:
            path: The file to create, or a saved document to replace.

        Raises:
            InputError: `path` is a file of another kind, or cannot be written, or a span is moved or biased.
        """
        self.reject_span_edits("save")
        serialization.require_replaceable(Path(path))
        metadata = {"text": self.text, "wording": self.prompt.wording.to_dict(), "ids": hash_json(self.ids)}
        metadata |= serialize_extents(self.text)
        cache = self.prefill()
        serialization.save_cache(Path(path), cache, replace(self.model.identity, hooks=self.prefill_hooks), metadata)

    def explain(self, result: Result) -> Result:
        """Compute the attribution of a result's answer, given its final pool.

        Args:
            result: A result of `ask` on this document.

        Returns:
            A copy of `result` with `attribution` set, which the evidence view shows.

        Raises:
            InputError: `result` is about another document or has an empty answer, or the model thinks.
        """
        if result.prompt.text != self.text:
            raise InputError(
                f"result is about another document, which starts {result.prompt.text[:40]!r}. Call explain on that one."
            )
        attribution = self.attribution(attach_history(result.question, result.history), result.answer, result.pool)
        return replace(result, attribution=attribution)

    def ask(
        self,
        question: str,
        recipe: Recipe | None = None,
        max_new_tokens: int = MAX_NEW_TOKENS,
        stop_at_newline: bool | None = None,
        seed: int = 0,
        pool: Sequence[PoolEntry] | None = None,
        *,
        after: Result | None = None,
        system: str | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
    ) -> Result:
        """Select and replay evidence, then generate an answer.

        Args:
            question: The question.
            recipe: The replay settings. Default: `Recipe()`, the paper's method, or no rounds after a given pool.
            max_new_tokens: The maximum length of the answer, excluding any thought. With 0, it only selects evidence.
            stop_at_newline: Whether a newline ends the answer. Default: only for a model with no chat template.
            seed: The seed of the sampling, if there is any.
            pool: The spans and copies to answer from. The rounds of a given `recipe` extend it.
            after: An earlier result about this document. The question is the next turn of its conversation.
            system: The system prompt, as a check. `Backbone.read` sets it, because it precedes the document.
            temperature: Sample at this temperature; 0 is greedy. Default: greedy, or 1 with `top_p` or `top_k`.
                A model that thinks has the paper's defaults: `temperature=0.6`, `top_p=0.95` and `top_k=20`.
            top_p: Sample from the fewest tokens whose probabilities sum to this.
            top_k: Sample from this many likeliest tokens.

        Returns:
            The answer, with the evidence of each round.

        Raises:
            InputError: An argument is invalid, or the prompt, pool and answer do not fit the window.
        """
        pools = None if pool is None else [pool]
        options: dict[str, Any] = {"system": system, "temperature": temperature, "top_p": top_p, "top_k": top_k}
        (result,) = self.ask_many(
            [question], recipe, max_new_tokens, stop_at_newline, seed, pools, after=after, **options
        )
        return result

    def ask_many(
        self,
        questions: Sequence[str],
        recipe: Recipe | None = None,
        max_new_tokens: int = MAX_NEW_TOKENS,
        stop_at_newline: bool | None = None,
        seed: int | Sequence[int] = 0,
        pools: Sequence[Sequence[PoolEntry]] | None = None,
        *,
        after: Result | Sequence[Result | None] | None = None,
        system: str | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
    ) -> list[Result]:
        """Run `ask` for several questions, in batches.

        Args:
            questions: The questions. All are validated before the model runs.
            recipe: The replay settings. Default: `Recipe()`, the paper's method, or no rounds after a given pool.
            max_new_tokens: The maximum length of each answer, excluding any thought.
            stop_at_newline: Whether a newline ends an answer. Default: only for a model with no chat template.
            seed: The seed of the sampling, or one for each question.
            pools: For each question, the `pool` of `ask`.
            after: The result that every question follows, or for each question a result or None.
            system: As in `ask`.
            temperature: As in `ask`.
            top_p: As in `ask`.
            top_k: As in `ask`.

        Returns:
            One result for each question, in order.

        Raises:
            InputError: An argument is invalid, or a prompt, its pool and its answer do not fit the window.
        """
        if isinstance(questions, str):
            raise InputError(f"ask_many takes a list of questions, not the string {questions!r:.60}. For one, use ask.")
        recipe = recipe or (Recipe() if pools is None else Recipe(rounds=0))
        ask_options.check_system_prompt(system, self.prompt.wording)
        sampling = ask_options.resolve_sampling(self.model.spec.thinking, temperature, top_p, top_k)
        questions = self._follow_results(list(questions), after)
        seeds = ask_options.expand_per_question("seed", seed, len(questions))
        requests = self._build_requests(questions, recipe, pools, self.count_reply_tokens(max_new_tokens))
        if stop_at_newline is None:
            stop_at_newline = not self.model.tokens.has_template
        seeds = [ask_options.resolve_seed(*pair, sampling) for pair in zip(seeds, questions, strict=True)]
        create_reply = partial(GenerationState.from_model, self.model, max_new_tokens, stop_at_newline)
        results = []
        for batch in itertools.batched(range(len(requests)), self.question_batch_size):
            replies = [create_reply(seeds[index], self.prompt.closing_mark, sampling) for index in batch]
            results += self._ask_batch([requests[index] for index in batch], replies)
        return results

    def _follow_results(self, questions: list[str], after: Result | Sequence[Result | None] | None) -> list[str]:
        """Return each of `questions` as a follow-up to its result in `after`."""
        results = ask_options.expand_per_question("after", after, len(questions))
        for result in results:
            if result is not None and (not isinstance(result, Result) or result.prompt.text != self.text):
                raise InputError(f"after must be a result of ask on this document, or None, not {result!r:.60}.")
        pairs = zip(questions, results, strict=True)
        return [question if result is None else result.follow_up(question) for question, result in pairs]

    def _build_requests(
        self, questions: list[str], recipe: Recipe, pools: Sequence[Sequence[PoolEntry]] | None, reply_tokens: int
    ) -> list[ReplayRequest]:
        """Validate the arguments of `ask_many` without running the model, and number its questions."""
        pools = [()] * len(questions) if pools is None else pools
        if not isinstance(pools, Sequence) or len(pools) != len(questions):
            raise InputError(f"pools must list one pool for each of {len(questions)} questions, not {pools!r:.60}.")
        self.check_sequence_count(len(questions))
        requests = []
        for index, (question, pool) in enumerate(zip(questions, pools, strict=True)):
            resolved_recipe = self.resolve_recipe(question, recipe, reply_tokens)
            if entries := validate_pool(self.text, pool):
                suffix_tokens = len(self.prompt.tokenize_suffix(question).ids)
                self.check_context_length(suffix_tokens, self.prompt.count_replay_tokens(entries), reply_tokens)
            requests.append(ReplayRequest(question, resolved_recipe, entries, self.resolve_sequence(index)))
        return requests

    @cached_property
    def _turn_cache(self) -> TurnCache:
        return TurnCache(self.batch_token_limit)

    def _ask_batch(self, requests: Sequence[ReplayRequest], replies: Sequence[GenerationState]) -> list[Result]:
        questions = [request.question for request in requests]
        with self._turn_cache.restore_turns(self, questions), self.share_kv_cache():
            rounds_by_request = run_replay(self, requests, self.backbone.head_resolver)
            pools = [
                get_final_pool(rounds) or request.pool
                for request, rounds in zip(requests, rounds_by_request, strict=True)
            ]
            if any(reply.max_new_tokens for reply in replies) or self.has_interventions:  # Hooks see the last pass.
                self._generate_answers(requests, pools, replies)
        return [
            Result.from_reply(self.prompt, request, rounds, reply)
            for request, rounds, reply in zip(requests, rounds_by_request, replies, strict=True)
        ]

    def _generate_answers(
        self,
        requests: Sequence[ReplayRequest],
        pools: Sequence[Sequence[PoolEntry]],
        replies: Sequence[GenerationState],
    ) -> None:
        prompts = [(request.question, pool) for request, pool in zip(requests, pools, strict=True)]
        suffixes = [
            self.mark_sequence(suffix.ids, cast(int, request.sequence))
            for request, suffix in zip(requests, self.build_suffixes(prompts), strict=True)
        ]
        self.generate_replies(suffixes, replies, rounds=[request.recipe.rounds for request in requests])
        for (question, pool), suffix_ids in zip(prompts, suffixes, strict=True):
            self._turn_cache.store_turn(self, question, self.prompt.format_message(question, pool), suffix_ids)

    def run_with_cache(
        self, question: str, recipe: Recipe | None = None, names_filter: Any = None, **options: Any
    ) -> tuple[Result, list[ActivationCache]]:
        """Run `ask`, and record the activations of the suffix in each round.

        Args:
            question: The question.
            recipe: The replay settings. Default: `Recipe()`.
            names_filter: A hook name, a list of names or a predicate, as in TransformerLens. Default: all hook points.
            **options: Other arguments of `ask`, such as `pool`.

        Returns:
            The result, and `recipe.rounds + 1` caches: one for the given pool or no evidence, then one for each round's
            pool. Activations have TransformerLens's axes, such as [1, suffix position, d_model].

        Raises:
            InputError: `ask` rejects an argument, a hook name is unknown, or the activations would not fit in memory.
        """
        hook_names = self.model.resolve_hook_names(names_filter)
        result = self.ask(question, recipe, **options)
        pools = [result.initial_pool, *(replay_round.pool for replay_round in result.rounds)]
        question = attach_history(result.question, result.history)
        suffixes = [suffix.ids for suffix in self.build_suffixes([(question, pool) for pool in pools])]
        query_and_key_counts = [(len(suffix_ids), len(self.ids) + len(suffix_ids)) for suffix_ids in suffixes]
        self.model.check_cache_memory(hook_names, query_and_key_counts)
        caches = []
        for round_index, suffix_ids in enumerate(suffixes):
            activations, forward_hooks, _ = self.model.get_caching_hooks(hook_names)
            with self.model.hooks(fwd_hooks=forward_hooks), self.use_round(round_index):
                self.observe_suffixes([suffix_ids])
            caches.append(build_activation_cache(activations, self.model))
        return result, caches
