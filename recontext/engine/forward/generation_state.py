"""The state of one reply during generation: its tokens, its thought and its stop conditions."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import TemperatureLogitsWarper, TopPLogitsWarper

from recontext.engine.forward.sampling import THINKING_SAMPLING, Sampling
from recontext.engine.model.hooked_model import HookedModel
from recontext.text.quotes import find_closing_mark
from recontext.text.template import ThoughtDelimiters
from recontext.text.tokenization import PromptTokenizer

_WARPERS = TemperatureLogitsWarper(THINKING_SAMPLING.temperature), TopPLogitsWarper(THINKING_SAMPLING.top_p)


@dataclass
class GenerationState:
    """A reply during decoding. By default it is greedy, or for a thinking model samples with a seed, as in the paper.

    Attributes:
        tokens: The model's tokenizer.
        max_new_tokens: The token limit of the answer.
        stop_at_newline: Whether a newline ends the answer. Leading newlines do not.
        seed: The seed of the sampling.
        thinking_tokens: The separate token limit of the thought. With 0, the answer starts at the first token.
        closing_mark: A mark that ends the answer, and is excluded from it.
        ids: The decoded token ids.
        thought: The text of the thought, once it has ended.
        cut_off: Whether a token limit ended the reply.
        logprob: The highest mean token log-probability among the gold answers, if any were given.
        sampling: The distribution of each token, in place of the default.
        done: Whether the reply has ended.
    """

    tokens: PromptTokenizer = field(repr=False)
    max_new_tokens: int
    stop_at_newline: bool = False
    seed: int = 0
    thinking_tokens: int = 0
    closing_mark: str = ""
    ids: list[int] = field(default_factory=list)
    thought: str = ""
    cut_off: bool = False
    logprob: float | None = None
    sampling: Sampling | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        self.done = self.max_new_tokens == 0
        self._is_thinking = self.thinking_tokens > 0
        self._answer_start = 0
        self._answer_lead = ""  # Answer text inside the token that ended the thought.
        self._generator = torch.Generator().manual_seed(self.seed)
        self._noise_generator: torch.Generator | None = None  # On the device of the logits, once that is known.

    @classmethod
    def from_model(
        cls,
        model: HookedModel,
        max_new_tokens: int,
        stop_at_newline: bool = False,
        seed: int = 0,
        closing_mark: str = "",
        sampling: Sampling | None = None,
    ) -> "GenerationState":
        """Create an empty reply with the tokenizer and the thinking settings of `model`."""
        thinking_tokens = model.spec.thinking * model.spec.thinking_tokens
        return cls(
            model.tokens, max_new_tokens, stop_at_newline, seed, thinking_tokens, closing_mark, sampling=sampling
        )

    @property
    def token_budget(self) -> int:
        """The maximum number of tokens in the thought and the answer, or 0 once the reply has ended."""
        return 0 if self.done else self.max_new_tokens + self.thinking_tokens

    @property
    def answer(self) -> str:
        """The text after the thought, up to the first stop string or closing mark."""
        text = self._decode_answer()
        return text[: self._find_answer_end(text, is_complete=True)].strip()

    def _decode_answer(self) -> str:
        return (self._answer_lead + self.tokens.decode(self.ids[self._answer_start :])).lstrip()

    def _find_answer_end(self, text: str, is_complete: bool) -> int | None:
        """Return the index of the first stop string or closing mark in `text`."""
        stop_strings = ("\n" * self.stop_at_newline, self.tokens.reply_format.stop_text)
        ends = [text.index(stop) for stop in stop_strings if stop and stop in text]
        mark = find_closing_mark(text, self.closing_mark, is_complete) if self.closing_mark else None
        return min(ends if mark is None else [*ends, mark], default=None)

    def adjust_logits(self, logits: Tensor) -> None:
        """Modify `logits` [vocabulary] in place, so that their argmax is the next token under `sampling`."""
        if self.sampling is None:
            return
        if self._noise_generator is None:
            self._noise_generator = torch.Generator(logits.device).manual_seed(self.seed)
        logits.copy_(self.sampling.perturb_logits(logits, self._noise_generator))

    def sample_token(self, logits: Tensor, candidates: Tensor) -> int:
        """Select a thinking model's next token from `candidates` [k], whose descending logits are `logits` [k]."""
        if self.sampling is not None:
            return int(candidates[0])
        scores = logits[None]
        for warp in _WARPERS:
            scores = warp(None, scores)
        return int(candidates[torch.multinomial(scores.softmax(-1), 1, generator=self._generator)])

    def append_token(self, token: int) -> None:
        """Append `token` unless it is a stop token, and update `done` and `cut_off`."""
        if self._is_thinking:
            self._append_thought_token(token)
            return
        has_ended = token in self.tokens.stop_ids
        if not has_ended:
            self.ids.append(token)
        is_at_limit = len(self.ids) - self._answer_start >= self.max_new_tokens
        has_newline = self.stop_at_newline and "\n" in self.tokens.decode_token(token)
        may_end = has_newline or self.closing_mark or self.tokens.reply_format.stop_text
        if may_end and not has_ended:
            has_ended = self._find_answer_end(self._decode_answer(), is_complete=is_at_limit) is not None
        self.cut_off = is_at_limit and not has_ended
        self.done = has_ended or self.cut_off

    def _append_thought_token(self, token: int) -> None:
        delimiters = self.tokens.reply_format.thought
        token_text = self.tokens.decode_token(token)
        assert delimiters is not None
        # In gpt-oss, the token that ends a turn also ends the message that holds the thought.
        has_ended = token in self.tokens.stop_ids and not (token_text and token_text in delimiters.end)
        if not has_ended:
            self.ids.append(token)
        if not has_ended and (match := self._match_thought_end(delimiters)):
            self._end_thought(match.string[: match.start()], delimiters)
            self._answer_lead = match.string[match.end() :]
        elif has_ended or len(self.ids) >= self.thinking_tokens:
            text = self.tokens.decode(self.ids, special=True)
            self.done = True
            has_thought = delimiters.is_opened_by(self.tokens.template[1]) or delimiters.start in text
            self.cut_off = has_thought or not has_ended
            if self.cut_off:
                self._end_thought(text, delimiters)

    def _match_thought_end(self, delimiters: ThoughtDelimiters) -> re.Match[str] | None:
        """Match the end delimiter, or the answer's header if the model skipped the thought, in the reply's text."""
        pattern = r"\s*".join(map(re.escape, delimiters.end.split()))
        if header := self.tokens.reply_format.answer_header.strip():
            pattern += rf"|^\s*{re.escape(header)}"
        recent_ids = self.ids[-len(delimiters.end.encode()) :]  # This bounds the cost of a step.
        if not re.search(pattern, self.tokens.decode(recent_ids, special=True)):
            return None
        return re.search(pattern, self.tokens.decode(self.ids, special=True))

    def _end_thought(self, text: str, delimiters: ThoughtDelimiters) -> None:
        self.thought = text.strip().removeprefix(delimiters.start).strip()
        self._is_thinking, self._answer_start = False, len(self.ids)


def adjust_logits(logits: Tensor, replies: Sequence[GenerationState]) -> Tensor:
    """Return `logits` [reply, vocabulary], detached, after each of `replies` has adjusted its row."""
    logits = logits.detach()
    for index, reply in enumerate(replies):
        reply.adjust_logits(logits[index])
    return logits
