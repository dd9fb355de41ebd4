"""DySCO: at each decoding step, every head attends more to the positions that the head set finds relevant."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from experiments.methods.outcome import AliasIds, ScoredReply
from experiments.methods.steering import AnswerRequest, SteeringMethod
from recontext.document import Document
from recontext.engine import (
    DecodingCursor,
    HookedModel,
    Readout,
    ScoreBias,
    advance_replies,
    compute_token_logprobs,
    copy_to_device,
)
from recontext.errors import InputError
from recontext.method.cues import build_window_cue
from recontext.text.prompt import PromptSuffix


class _DecodingState(NamedTuple):
    relevance: Tensor
    """The running relevance r, [position]."""
    cursor: DecodingCursor


@dataclass(frozen=True)
class _BiasedDecoder:
    """Feeds tokens one at a time, each under a score bias that is computed from the running relevance."""

    model: HookedModel
    readout: Readout
    """The head set's mean attention from the newest token."""
    decay: float
    build_bias: Callable[[Tensor], ScoreBias]

    def feed_token(self, state: _DecodingState, token: Tensor) -> _DecodingState:
        """Update the relevance with the unbiased attention of `token`, then append it under the resulting bias."""
        attention = state.cursor.peek_attention(token, self.readout)[0].to(self.model.device)
        relevance = attention + self.decay * pad(state.relevance, (0, 1))
        relevance /= relevance.sum()
        return _DecodingState(relevance, state.cursor.append_token(token, self.build_bias(relevance)))

    def feed_tokens(self, state: _DecodingState, ids: Sequence[int]) -> list[_DecodingState]:
        """Return `state`, followed by the state after each of `ids`."""
        states = [state]
        for token in copy_to_device(ids, self.model.device, torch.long)[:, None]:
            states.append(self.feed_token(states[-1], token))
        return states

    def score_answer(self, state: _DecodingState, aliases: AliasIds) -> float:
        """Return the highest mean token log-probability among `aliases`, each continuing from `state`."""
        logprobs = []
        for ids in aliases:
            final_states = torch.cat([step.cursor.final_state for step in self.feed_tokens(state, ids[:-1])])
            logprobs.append(float(compute_token_logprobs(self.model, final_states, ids).mean().cpu()))
        return max(logprobs)


def _build_template_mask(document: Document, suffix: PromptSuffix) -> Tensor:
    """Build a mask [n_ctx] of the chat template's positions, before the document and after the question."""
    prefix_length = len(document.ids)
    mask = torch.zeros(document.model.cfg.n_ctx, dtype=torch.bool)
    mask[: len(document.prompt.template_tokens)] = True
    mask[prefix_length + suffix.reply_start : prefix_length + len(suffix.ids)] = True
    return copy_to_device(mask, document.model.device)


@dataclass(frozen=True, kw_only=True)
class DySCO(SteeringMethod):
    """Boosts attention on the nucleus of the running relevance while decoding."""

    name: str = "dysco"
    recipe_options = ("heads", "cue_window", "decay")

    boost: float = 2.0
    """The factor on the attention weight of a selected position."""
    top_p: float = 0.975
    """The share of relevance that the selected positions hold."""
    max_positions: int = 4096

    def check_options(self) -> None:
        """Raise InputError if `boost`, `top_p` or `max_positions` is out of range."""
        if not self.boost > 0:
            raise InputError(f"boost must be above 0, got {self.boost}.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, got {self.top_p}.")
        if not self.max_positions > 0:
            raise InputError(f"max_positions must be above 0, got {self.max_positions}.")

    def build_score_bias(self, relevance: Tensor, template_mask: Tensor, layers: range) -> ScoreBias:
        """Build the newest token's bias from `relevance` [position], with no transfer from the device.

        `template_mask` marks the positions that are never boosted, and may be longer than `relevance`.
        """
        sorted_relevance, positions = relevance.sort(descending=True, stable=True)
        ranks = torch.arange(len(relevance), device=relevance.device)
        preceding_mass = pad(sorted_relevance.cumsum(0)[:-1], (1, 0))
        in_nucleus = (preceding_mass < self.top_p) & (ranks < self.max_positions)
        is_boosted = (in_nucleus & ~template_mask[positions]) | (positions == len(relevance) - 1)
        return ScoreBias(layers, positions, is_boosted * math.log(self.boost), last_rows=1)

    def answer_requests(self, document: Document, requests: Sequence[AnswerRequest]) -> None:
        """Fill each reply in turn. The bias applies from the end of the user's turn, to scoring and generation."""
        for item, pool, reply in requests:
            self._answer_suffix(document, document.build_suffix(item.question, pool), reply)

    def _answer_suffix(self, document: Document, suffix: PromptSuffix, reply: ScoredReply) -> None:
        model = document.model
        heads = document.backbone.heads_for(self.recipe)
        template_mask = _build_template_mask(document, suffix)
        decoder = _BiasedDecoder(
            model,
            Readout(heads, [{-1: 1.0}], mean=True),
            self.recipe.decay,
            lambda relevance: self.build_score_bias(relevance, template_mask, range(model.cfg.n_layers)),
        )

        cue = build_window_cue(suffix.reply_start, self.recipe.cue_window, self.recipe.decay)
        cursor, cue_attention = document.create_cursor(
            suffix.ids[: suffix.reply_start], Readout(heads, [cue], mean=True)
        )
        initial_state = _DecodingState(cue_attention[0].to(model.device), cursor)
        state = decoder.feed_tokens(initial_state, suffix.ids[suffix.reply_start :])[-1]

        if reply.answers.gold:
            reply.logprob = decoder.score_answer(state, reply.answers.gold)
        wrong_answers = reply.answers.filter_wrong_answers(model.cfg.n_ctx - len(document.ids) - len(suffix.ids))
        reply.wrong_logprobs = [decoder.score_answer(state, aliases) for aliases in wrong_answers]

        while not reply.done:
            token = advance_replies(model, [reply], state.cursor.final_state)
            if not reply.done:
                state = decoder.feed_token(state, token)

        estimate_flops = partial(model.dimensions.estimate_suffix_flops, len(document.ids))
        steered_tokens = len(suffix.ids) - suffix.reply_start + len(reply.ids)
        readout_flops = estimate_flops(steered_tokens, decoder.readout.last_layer)
        model.requested_flops += estimate_flops(len(suffix.ids) + len(reply.ids)) + readout_flops
