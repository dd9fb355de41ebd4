"""`ReContextLM`: the model interface of lm-evaluation-harness."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from recontext.backbone import Backbone
from recontext.engine import Context
from recontext.engine.model.spec import DEFAULT_MODEL
from recontext.errors import InputError
from recontext.integrations.lm_eval import model_options
from recontext.integrations.lm_eval.encoding import RequestEncoder
from recontext.integrations.lm_eval.job_runner import JobRunner
from recontext.integrations.lm_eval.jobs import GenerationJob, Job, ScoringJob, score_continuations
from recontext.integrations.lm_eval.request_layout import ChatMarkers, LayoutFinder
from recontext.method.recipe import Recipe
from recontext.progress import track_progress
from recontext.validation import reject_unknown_keys

_LOGGER = logging.getLogger(__name__)


@register_model("recontext")
class ReContextLM(LM):
    """A backbone that replays evidence before the question of each request. See docs/integrations.md.

    Args:
        pretrained: A backbone, a Hugging Face hub name or a directory.
        recipe: A recipe, or the name `recontext` or `focused`. With no rounds, the results are those of `HFLM`.
        document_field: The field of a task's records that is the document. The text after it is the question.
        question_pattern: A regular expression whose last match starts the question, in place of `document_field`.
        max_length: The maximum number of tokens in a prompt and its answer. Default: the model's window.
        cache_dir: A directory that stores prefills, as in `Backbone.read`.
        evidence_path: A JSON Lines file to which each prompt's question and evidence are appended.
        enable_thinking: Passed to the chat template, as in `HFLM`. Default: true for a backbone that thinks.
        think_end_token: The text after which a generation's answer starts, as in `HFLM`.
        **options: Fields of `Recipe`, such as `rounds`, and options of `Backbone.load`, such as `dtype`.

    Raises:
        InputError: An option is unknown or invalid.
    """

    def __init__(
        self,
        pretrained: Backbone | str = DEFAULT_MODEL,
        recipe: Recipe | str = "recontext",
        *,
        document_field: str | None = None,
        question_pattern: str | None = None,
        max_length: int | None = None,
        cache_dir: str | Path | None = None,
        evidence_path: str | Path | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        known_options = model_options.RECIPE_OPTIONS + model_options.LOADING_OPTIONS + model_options.HARNESS_OPTIONS
        reject_unknown_keys(options, known_options, "The model recontext, besides the parameters of ReContextLM,")
        if not isinstance(think_end_token, str | None):
            raise InputError(f"think_end_token must be the token's text, such as </think>, not {think_end_token!r}.")
        if evidence_path is not None and (Path(evidence_path).is_dir() or not Path(evidence_path).parent.is_dir()):
            raise InputError(f"evidence_path must name a file in an existing directory, not {str(evidence_path)!r}.")
        self.recipe = model_options.build_recipe(recipe, options)
        self.backbone = model_options.load_backbone(pretrained, options)
        self.tokenizer = self.backbone.tokenizer
        self._device = self.backbone.device

        window = self.backbone.cfg.n_ctx
        self.max_length = window if max_length is None else max_length
        if not isinstance(self.max_length, int) or not 1 < self.max_length <= window:
            raise InputError(f"max_length must be an integer from 2 to the window, {window}, not {max_length!r}.")
        if enable_thinking is None and self.backbone.spec.thinking:
            enable_thinking = True
        self._template_options = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self._think_end_token = think_end_token
        self._layout_options = {"document_field": document_field, "question_pattern": question_pattern}
        self._encoder = RequestEncoder(self.tokenizer)
        finder = LayoutFinder(ChatMarkers.from_template(self.apply_chat_template), document_field, question_pattern)
        self._runner = JobRunner(
            self.backbone, self.recipe, self._encoder, finder, self.max_length, cache_dir, evidence_path
        )

    def generate_until(self, requests: Sequence[Instance]) -> list[str]:
        """Generate a reply to each request's prompt, after replay.

        Args:
            requests: Each has the arguments (prompt, generation options).

        Returns:
            Each reply, up to its first stop string.

        Raises:
            InputError: A prompt has no document or does not fit `max_length`, or an option is not supported.
        """
        jobs = [GenerationJob(request, self.backbone, self._think_end_token) for request in requests]
        return self._run_jobs("generate_until", jobs)

    def loglikelihood(self, requests: Sequence[Instance]) -> list[tuple[float, bool]]:
        """Score each request's continuation, after replay. The evidence is selected from the context alone.

        Args:
            requests: Each has the arguments (context, continuation).

        Returns:
            Each continuation's log-probability, and whether greedy decoding would produce it.

        Raises:
            InputError: A context has no document or does not fit `max_length`, or a continuation is empty.
        """
        return self._run_jobs("loglikelihood", [ScoringJob(request) for request in requests])

    def loglikelihood_rolling(self, requests: Sequence[Instance]) -> list[float]:
        """Score whole texts, in lm-eval's windows of `max_length` tokens. They have no question, and so no replay.

        Args:
            requests: Each has the argument (text,).

        Returns:
            Each text's log-probability.
        """
        if self.recipe.rounds:
            _LOGGER.warning("loglikelihood_rolling has no question to select evidence for, so it equals rounds=0.")
        totals = []
        for request in track_progress(requests, "loglikelihood_rolling"):
            ids = self._encoder.encode(request.args[0]).ids
            windows = get_rolling_token_windows(ids, self._encoder.start_id, self.max_length, context_len=1)
            totals.append(sum((self._score_window(*make_disjoint_window(window)) for window in windows), 0.0))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, totals[-1])
        return totals

    def _score_window(self, context_ids: list[int], target_ids: list[int]) -> float:
        context = Context(self.backbone, context_ids[:-1])
        return score_continuations(context, [context_ids[-1:]], [target_ids])[0][0]

    def _run_jobs(self, method_name: str, jobs: Sequence[Job]) -> list[Any]:
        for job in track_progress(self._runner.run_jobs(jobs), method_name, len(jobs)):
            self.cache_hook.add_partial(method_name, job.request.args, job.response)
        return [job.response for job in jobs]

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Render `chat_history`. Without `add_generation_prompt`, the model continues its last message."""
        return self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            **self._template_options,
        )

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """Return the source of the chat template, which lm-eval records, or None if `chat_template` is false."""
        return self.tokenizer.get_chat_template() if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        """The name under which lm-eval caches templated requests."""
        return self.tokenizer.name_or_path.replace("/", "__")

    def get_model_info(self) -> dict[str, Any]:
        """Return the settings that lm-eval adds to the `config` of its results."""
        settings = {"recipe": repr(self.recipe), "model": asdict(self.backbone.spec), "max_length": self.max_length}
        return {"recontext": settings | self._layout_options}
