"""Groups requests by the text before their question, so that each group has one prefill."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from recontext.backbone import Backbone
from recontext.engine import WINDOW_REMEDY, Context
from recontext.errors import InputError
from recontext.integrations.lm_eval.encoding import RequestEncoder
from recontext.integrations.lm_eval.jobs import Job
from recontext.integrations.lm_eval.request_document import RequestDocument, TokenizedQuestion
from recontext.integrations.lm_eval.request_layout import LayoutFinder, RequestLayout
from recontext.method.recipe import Recipe
from recontext.text.evidence_copy import PoolEntry
from recontext.text.tokenization import EncodedText


@dataclass
class _SharedPrompt[J: Job]:
    """A prompt with the jobs that have it, such as the choices of one question. They get the same evidence."""

    text: str
    layout: RequestLayout | None
    jobs: list[J] = field(default_factory=list)


class _EncodedPrompt[J: Job](NamedTuple):
    jobs: list[J]
    suffix_ids: list[int]
    question: TokenizedQuestion | None
    answer_tokens: int


def _describe_request(job: Job) -> str:
    return f"Item {job.request.doc_id} of the task {job.request.task_name}"


@dataclass
class JobRunner:
    """Runs jobs of one type. See `ReContextLM` for the attributes."""

    backbone: Backbone
    recipe: Recipe
    encoder: RequestEncoder
    layout_finder: LayoutFinder
    max_length: int
    cache_dir: str | Path | None
    evidence_path: str | Path | None
    _context: Context | None = field(default=None, init=False, repr=False)
    _context_key: Any = field(default=None, init=False, repr=False)

    def run_jobs[J: Job](self, jobs: Sequence[J]) -> Iterator[J]:
        """Yield each of `jobs` once it has its response. The longest come first, since they may not fit the window."""
        for group in sorted(self._group_prompts(jobs), key=lambda group: -max(len(prompt.text) for prompt in group)):
            for prefix, prompts in self._encode_group(group):
                self._load_context(group[0], prefix)
                for batch in batched(prompts, cast(Context, self._context).question_batch_size):
                    yield from self._run_batch(batch)

    def _group_prompts[J: Job](self, jobs: Sequence[J]) -> list[list[_SharedPrompt[J]]]:
        prompts: dict[tuple[str, RequestLayout | None], _SharedPrompt[J]] = {}
        for job in jobs:
            layout = self._find_layout(job)
            prompts.setdefault((job.text, layout), _SharedPrompt(job.text, layout)).jobs.append(job)
        groups = defaultdict(list)
        for (text, layout), prompt in prompts.items():
            groups[(text[: layout.suffix_start], layout.document) if layout else text].append(prompt)
        return list(groups.values())

    def _find_layout(self, job: Job) -> RequestLayout | None:
        layout = self.layout_finder.find_layout(job.text, job.request.doc or {})
        # An empty context asks for a continuation's unconditional probability. Any other would silently be vanilla.
        if layout is None and job.text and self.recipe.rounds:
            raise InputError(
                f"{_describe_request(job)} has no document before a question, so there is nothing to replay. Its "
                f"prompt ends with {job.text[-80:]!r}. Set or correct document_field or question_pattern, or set "
                "rounds=0."
            )
        return layout

    def _encode_group[J: Job](self, group: list[_SharedPrompt[J]]) -> list[tuple[EncodedText, list[_EncodedPrompt[J]]]]:
        """Return each distinct prefix with its prompts. There are several only if a token spans the boundary."""
        by_prefix: list[tuple[EncodedText, list[_EncodedPrompt[J]]]] = []
        encoded = self.encoder.encode(group[0].text)
        if not group[0].text:
            encoded = EncodedText([self.encoder.start_id], np.zeros((1, 2), dtype=np.int64))
        for prompt in group:
            question, length = None, len(encoded.ids) - 1
            if prompt.layout:  # A prompt without one is alone in its group.
                encoded = self.encoder.encode_variant(prompt.text, encoded, prompt.layout.suffix_start)
                length = encoded.find_tokens(prompt.layout.suffix_start, len(prompt.text)).start
                question = TokenizedQuestion.from_request(prompt.text, encoded, prompt.layout, length)
            answer_tokens = max([job.prepare_answer(self.encoder, encoded) for job in prompt.jobs])
            self._check_length(prompt.jobs[0], len(encoded.ids), answer_tokens)

            prefix = EncodedText(encoded.ids[:length], encoded.offsets[:length])
            prompts = next((prompts for known, prompts in by_prefix if known.ids == prefix.ids), None)
            if prompts is None:
                by_prefix.append((prefix, prompts := []))
            prompts.append(_EncodedPrompt(prompt.jobs, encoded.ids[length:], question, answer_tokens))
        return by_prefix

    def _check_length(self, job: Job, prompt_tokens: int, answer_tokens: int) -> None:
        if prompt_tokens + answer_tokens > self.max_length:
            raise InputError(
                f"{_describe_request(job)} needs {prompt_tokens} tokens for its prompt and {answer_tokens} for its "
                f"answer, but max_length is {self.max_length}. No prompt is truncated: {WINDOW_REMEDY}."
            )

    def _load_context(self, prompt: _SharedPrompt[Any], prefix: EncodedText) -> None:
        """Set `_context` for `prefix`. It keeps the last one, which a request of another type may share."""
        document = prompt.layout.document if prompt.layout and self.recipe.rounds else None
        if self._context is not None and not self.backbone.has_user_hooks() and not self._context.prefill_hooks:
            known_ids, known_document, known_state = self._context_key
            is_same_model = not known_state.diff_fields(self.backbone.get_state_snapshot())
            if is_same_model and (known_ids, known_document) == (prefix.ids, document):
                return
        self._context = None  # Free its cache before the next prefill.
        self._context_key = prefix.ids, document, self.backbone.get_state_snapshot()
        if document is None:
            self._context = Context(self.backbone, prefix.ids, cache_dir=self.cache_dir)
        else:
            self._context = RequestDocument(
                self.backbone, prompt.text, prefix, document, self.max_length, self.cache_dir
            )

    def _run_batch[J: Job](self, prompts: Sequence[_EncodedPrompt[J]]) -> list[J]:
        context = cast(Context, self._context)
        with context.share_kv_cache():
            if isinstance(context, RequestDocument):
                suffixes = self._replay_evidence(context, prompts)
            else:
                suffixes = [prompt.suffix_ids for prompt in prompts]
            jobs = [job for prompt in prompts for job in prompt.jobs]
            job_suffixes = [
                list(context.mark_sequence(suffix, index))
                for index, (prompt, suffix) in enumerate(zip(prompts, suffixes, strict=True))
                for _ in prompt.jobs
            ]
            with context.use_round(self.recipe.rounds):
                type(jobs[0]).run_batch(context, jobs, job_suffixes)
        return jobs

    def _replay_evidence(self, document: RequestDocument, prompts: Sequence[_EncodedPrompt[Any]]) -> list[list[int]]:
        """Return the suffix of each of `prompts`, with its evidence."""
        questions = [cast(TokenizedQuestion, prompt.question) for prompt in prompts]
        pools = document.select_pools(questions, [prompt.answer_tokens for prompt in prompts], self.recipe)
        suffixes = [suffix.ids for suffix in document.build_suffixes(list(zip(questions, pools, strict=True)))]
        for prompt, suffix, pool in zip(prompts, suffixes, pools, strict=True):
            self._check_length(prompt.jobs[0], len(document.ids) + len(suffix), prompt.answer_tokens)
            self._log_evidence(prompt, pool)
        return suffixes

    def _log_evidence(self, prompt: _EncodedPrompt[Any], pool: Sequence[PoolEntry]) -> None:
        if self.evidence_path is None:
            return
        request = prompt.jobs[0].request
        evidence = [{"start": entry.start, "end": entry.end, "text": entry.text} for entry in pool]
        record = {"task": request.task_name, "doc_id": request.doc_id, "question": prompt.question}
        with open(self.evidence_path, "a", encoding="utf-8") as file:
            print(json.dumps(record | {"evidence": evidence}, ensure_ascii=False), file=file)
