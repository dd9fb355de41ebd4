"""The decoding loop, and the log-probabilities of teacher-forced answers."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import batched
from typing import cast

import torch
from torch import Tensor

from recontext.engine.attention.segment_layout import SegmentLayout
from recontext.engine.cache.kv_cache import KVCache
from recontext.engine.cache.prefix_tree import TokenIds
from recontext.engine.forward.forward_pass import ForwardPass, PassConfig
from recontext.engine.forward.generation_state import GenerationState, adjust_logits
from recontext.engine.forward.sampling import THINKING_SAMPLING
from recontext.engine.forward.suffix_pass import Observation
from recontext.engine.hardware.devices import copy_to_device
from recontext.engine.model.hooked_model import HookedModel
from recontext.errors import NonFiniteError

_SAMPLING_TOP_K = cast(int, THINKING_SAMPLING.top_k)
_MAX_LOGIT_ROWS = 256


def advance_replies(model: HookedModel, replies: Sequence[GenerationState], states: Tensor) -> Tensor:
    """Append the next token to each reply, with one transfer from the device.

    Args:
        model: The model whose unembedding gives the logits.
        replies: The unfinished replies.
        states: The final state at the last token of each reply, [reply, d_model].

    Returns:
        The selected tokens [reply], on the model's device.

    Raises:
        NonFiniteError: A top logit is not finite.
    """
    is_sampling = any(reply.thinking_tokens for reply in replies)
    candidate_chunks = []
    state_chunks = states.detach().split(_MAX_LOGIT_ROWS)
    for state_chunk, reply_chunk in zip(state_chunks, batched(replies, _MAX_LOGIT_ROWS), strict=True):
        logits = adjust_logits(model.unembed(state_chunk), reply_chunk)
        top_logits, top_tokens = (
            logits.topk(min(_SAMPLING_TOP_K, logits.shape[-1])) if is_sampling else logits.max(-1, keepdim=True)
        )
        # Float32 represents token ids below 2**24 exactly, so one tensor can carry both.
        candidate_chunks.append(torch.stack([top_logits, top_tokens.float()]))
    device_candidates = torch.cat(candidate_chunks, dim=1)
    top_logits, top_tokens = device_candidates.cpu()
    if not top_logits.isfinite().all():
        raise NonFiniteError("the logits", model.model.dtype)

    next_tokens = top_tokens[:, 0].long().tolist()
    for index, reply in enumerate(replies):
        if reply.thinking_tokens:
            next_tokens[index] = reply.sample_token(top_logits[index], top_tokens[index])
        reply.append_token(next_tokens[index])
    if is_sampling:
        return copy_to_device(next_tokens, model.device)
    return device_candidates[1, :, 0].long().to(model.device)


def list_unfinished(replies: Sequence[GenerationState]) -> list[int]:
    """List the indices of the `replies` that need more tokens."""
    return [index for index, reply in enumerate(replies) if not reply.done]


def decode_replies(
    config: PassConfig, cache: KVCache, layout: SegmentLayout, replies: Sequence[GenerationState], states: Tensor
) -> None:
    """Decode `replies` in lockstep, from the final `states` of their prompts. `layout` has one segment per reply.

    The recurrent states of `cache`, one for each reply, are overwritten.
    """
    while True:
        tokens = advance_replies(config.model, replies, states)
        unfinished = list_unfinished(replies)
        if not unfinished:
            return
        if len(unfinished) < len(replies):
            layout, cache = layout.select_segments(unfinished), cache.select_snapshots(unfinished)
            tokens = tokens[copy_to_device(unfinished, tokens.device)]
            replies = [replies[index] for index in unfinished]
        layout = layout.append_step(cache.length)
        cache, buffer = cache.create_extension(len(replies))
        states = ForwardPass(config, layout, "decode", replace(buffer, owns_snapshots=True)).run(tokens[None])[0]


def append_forced_answer(suffix: TokenIds, answer: TokenIds) -> list[int]:
    """Return the input whose last `len(answer)` tokens predict `answer`. The answer's last token is never an input."""
    return [*suffix, *answer[:-1]]


def compute_token_logprobs(model: HookedModel, states: Tensor, targets: Sequence[int]) -> Tensor:
    """Compute the log-probability of each target token.

    Args:
        model: The model whose unembedding gives the logits.
        states: The final state that predicts each target, [token, d_model].
        targets: The target token ids.

    Returns:
        Float32 [token], on the device.
    """
    state_chunks = states.split(_MAX_LOGIT_ROWS)
    target_chunks = copy_to_device(targets, states.device).split(_MAX_LOGIT_ROWS)
    target_logprobs = []
    for state_chunk, target_chunk in zip(state_chunks, target_chunks, strict=True):
        logprobs = model.unembed(state_chunk).log_softmax(-1)
        target_logprobs.append(logprobs.gather(1, target_chunk.to(logprobs.device)[:, None])[:, 0])
    return torch.cat(target_logprobs)


def compute_mean_logprobs(
    model: HookedModel, observations: Sequence[Observation], answers: Sequence[TokenIds]
) -> Tensor:
    """Compute [answer]: the mean log-probability of each of `answers`, from the states that predict its tokens."""
    states = torch.cat([observation.states for observation in observations])
    logprobs = compute_token_logprobs(model, states, [token for answer in answers for token in answer])
    return torch.stack([chunk.mean() for chunk in logprobs.split([len(answer) for answer in answers])])
