"""The work of one request after its prompt: scoring a continuation, or generating one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from lm_eval.api.instance import Instance
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor

from recontext.engine import Context, GenerationState, HookedModel, Sampling
from recontext.engine.forward.decoding import append_forced_answer
from recontext.errors import InputError
from recontext.integrations.lm_eval.encoding import RequestEncoder
from recontext.text.tokenization import EncodedText
from recontext.validation import reject_unknown_keys

_LOGIT_ROWS = 256
_DEFAULT_MAX_TOKENS = 256
_DEFAULT_TOP_K = 50
"""The defaults of lm-eval's Hugging Face model."""
_GENERATION_KEYS = ("until", "max_gen_toks", "do_sample", "temperature", "top_p", "top_k", "repetition_penalty")


def score_continuations(
    context: Context, suffixes: Sequence[list[int]], continuations: Sequence[list[int]]
) -> list[tuple[float, bool]]:
    """Return each continuation's log-probability after its suffix, and whether greedy decoding would produce it."""
    inputs = [append_forced_answer(*pair) for pair in zip(suffixes, continuations, strict=True)]
    observations = context.observe_suffixes(inputs, [len(ids) for ids in continuations])
    states = torch.cat([observation.states for observation in observations]).detach()
    targets = torch.tensor([token for ids in continuations for token in ids])
    chunks = []
    for state_chunk, target_chunk in zip(states.split(_LOGIT_ROWS), targets.split(_LOGIT_ROWS), strict=True):
        logprobs = context.model.unembed(state_chunk).log_softmax(-1)
        target_chunk = target_chunk.to(logprobs.device)
        is_greedy = logprobs.argmax(-1) == target_chunk
        chunks.append(torch.stack([logprobs.gather(1, target_chunk[:, None])[:, 0], is_greedy.float()]))
    scores = torch.cat(chunks, dim=1).cpu().double().split([len(ids) for ids in continuations], dim=1)
    return [(float(logprobs.sum()), bool(is_greedy.all())) for logprobs, is_greedy in scores]


class Job(ABC):
    """A request. `text` is its prompt, which is all that the selection of evidence reads."""

    response: Any = None

    def __init__(self, request: Instance, text: str) -> None:
        self.request = request
        self.text = text

    @abstractmethod
    def prepare_answer(self, encoder: RequestEncoder, prompt: EncodedText) -> int:
        """Take the tokens of `text`, and return the number of further tokens that must fit the window."""

    @classmethod
    @abstractmethod
    def run_batch(cls, context: Context, jobs: Sequence[Self], suffixes: Sequence[list[int]]) -> None:
        """Set the `response` of each of `jobs`, whose prompt is the prefix of `context` and its entry of `suffixes`."""


class ScoringJob(Job):
    """A `loglikelihood` request. As in lm-eval, whitespace at the end of its context belongs to the continuation."""

    def __init__(self, request: Instance) -> None:
        super().__init__(request, request.args[0].rstrip())
        self._continuation_ids: list[int] = []

    def prepare_answer(self, encoder: RequestEncoder, prompt: EncodedText) -> int:
        """Tokenize the continuation. Its last token is never an input."""
        whole_text = "".join(self.request.args)
        if self.text:
            self._continuation_ids = encoder.encode_variant(whole_text, prompt, len(self.text)).ids[len(prompt.ids) :]
        else:
            ids = encoder.encode(whole_text, add_special_tokens=False).ids
            self._continuation_ids = ids[1:] if ids[:1] == prompt.ids else ids
        if not self._continuation_ids:
            raise InputError(f"The continuation {self.request.args[1]!r:.60} adds no token to its context.")
        return len(self._continuation_ids) - 1

    @classmethod
    def run_batch(cls, context: Context, jobs: Sequence[Self], suffixes: Sequence[list[int]]) -> None:
        """Score the continuations. Those of one prompt share its tokens."""
        scores = score_continuations(context, suffixes, [job._continuation_ids for job in jobs])
        for job, score in zip(jobs, scores, strict=True):
            job.response = score


@dataclass
class _HarnessReply(GenerationState):
    """A reply that ends as in lm-eval: at an EOS, a stop string or its token limit."""

    stop_strings: Sequence[str] = ()
    repetition_penalty: float = 1.0
    prompt_ids: Sequence[int] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._lookback = 2 + max((len(stop.encode()) for stop in self.stop_strings), default=0)
        self._penalized_ids = torch.tensor(self.prompt_ids).unique() if self.repetition_penalty != 1 else None

    def adjust_logits(self, logits: Tensor) -> None:
        if self._penalized_ids is not None:
            seen_ids = torch.cat([self._penalized_ids, torch.tensor(self.ids, dtype=torch.long)]).to(logits.device)
            logits.copy_(RepetitionPenaltyLogitsProcessor(self.repetition_penalty)(seen_ids[None], logits[None])[0])
        super().adjust_logits(logits)

    def append_token(self, token: int) -> None:
        self.ids.append(token)
        recent_text = self.tokens.decode(self.ids[-self._lookback :], special=True) if self.stop_strings else ""
        has_stopped = token in self.tokens.eos_ids or any(stop in recent_text for stop in self.stop_strings)
        self.done = has_stopped or len(self.ids) >= self.max_new_tokens


class GenerationJob(Job):
    """A `generate_until` request. The generation config of `model` supplies the options that it does not set."""

    def __init__(self, request: Instance, model: HookedModel, think_end_token: str | None) -> None:
        super().__init__(request, request.args[0])
        options: dict[str, Any] = dict(normalize_gen_kwargs(request.args[1], _DEFAULT_MAX_TOKENS))
        if options.get("num_beams") == 1:
            del options["num_beams"]
        reject_unknown_keys(options, _GENERATION_KEYS, f"The generation_kwargs of the task {request.task_name}")
        config = model.model.generation_config
        self._max_tokens = options["max_gen_toks"]
        self._stop_strings = [stop for stop in options["until"] if stop is not None]
        self._think_end_token = think_end_token
        self._repetition_penalty = float(options.get("repetition_penalty", config.repetition_penalty) or 1)
        self._sampling, self._seed = None, 0
        if options["do_sample"]:
            top_k = options.get("top_k", _DEFAULT_TOP_K if config.top_k is None else config.top_k)
            top_p = options.get("top_p", config.top_p) or 1.0
            self._sampling = Sampling(options.get("temperature", 0.0), top_p, top_k or None)
            self._seed = int(torch.randint(2**62, ()))  # lm-eval seeds torch, and each repeat needs its own seed.

    def prepare_answer(self, encoder: RequestEncoder, prompt: EncodedText) -> int:
        """Return the token limit of the reply."""
        return self._max_tokens

    def _create_reply(self, context: Context, suffix: list[int]) -> _HarnessReply:
        return _HarnessReply(
            context.model.tokens,
            self._max_tokens,
            seed=self._seed,
            sampling=self._sampling,
            stop_strings=self._stop_strings,
            repetition_penalty=self._repetition_penalty,
            prompt_ids=[*context.ids, *map(int, suffix)] if self._repetition_penalty != 1 else (),
        )

    @classmethod
    def run_batch(cls, context: Context, jobs: Sequence[Self], suffixes: Sequence[list[int]]) -> None:
        """Generate the replies, and cut each at its first stop string."""
        replies = [job._create_reply(context, suffix) for job, suffix in zip(jobs, suffixes, strict=True)]
        context.generate_replies(suffixes, replies)
        tokenizer = context.model.tokenizer
        for job, reply in zip(jobs, replies, strict=True):
            text = tokenizer.decode(reply.ids, skip_special_tokens=True)
            stop_strings = [*job._stop_strings, *filter(None, [tokenizer.eos_token])]
            job.response = postprocess_generated_text(text, stop_strings, job._think_end_token)
