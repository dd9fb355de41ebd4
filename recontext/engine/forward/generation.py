"""Generation for one batch: a pass over its suffixes and gold answers, followed by the decoding steps."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from recontext.engine.attention.segment_layout import SegmentLayout
from recontext.engine.cache.kv_cache import KVCache
from recontext.engine.cache.prefix_tree import SuffixNodes, TokenIds
from recontext.engine.forward import decoding
from recontext.engine.forward.forward_pass import PassConfig
from recontext.engine.forward.generation_state import GenerationState
from recontext.engine.forward.suffix_pass import SuffixRunner


class GenerationRequest(NamedTuple):
    """A suffix, the state that receives its reply, and the gold answers to score after it."""

    suffix: TokenIds
    reply: GenerationState
    gold_answers: Sequence[TokenIds]


def generate_batch(suffix_runner: SuffixRunner, config: PassConfig, requests: Sequence[GenerationRequest]) -> None:
    """Score the gold answers of `requests`, which branch from their suffixes in one pass, and then decode."""
    answer_requests = [request for request in requests for _ in request.gold_answers]
    answers = [answer for request in requests for answer in request.gold_answers]
    suffixes = [request.suffix for request in requests]
    for request, answer in zip(answer_requests, answers, strict=True):
        suffixes.append(decoding.append_forced_answer(request.suffix, answer))
    output_counts = [1] * len(requests) + [len(answer) for answer in answers]
    batch = suffix_runner.run(config, suffixes, output_counts, "answer")

    if answers:
        logprobs = decoding.compute_mean_logprobs(config.model, batch.observations[len(requests) :], answers)
        for (_, reply, _), logprob in zip(answer_requests, logprobs.cpu().tolist(), strict=True):
            reply.logprob = logprob if reply.logprob is None else max(reply.logprob, logprob)

    replies = [request.reply for request in requests]
    if unfinished := decoding.list_unfinished(replies):
        states = torch.cat([batch.observations[index].states for index in unfinished])
        nodes = [batch.nodes[index] for index in unfinished]
        cache = batch.tree.cache.select_snapshots([batch.snapshot_indices[prompt.path[-1]] for prompt in nodes])
        _decode_replies(config, cache, nodes, [replies[index] for index in unfinished], states)


def _decode_replies(
    config: PassConfig, cache: KVCache, nodes: list[SuffixNodes], replies: list[GenerationState], states: Tensor
) -> None:
    """Decode each reply after its path of slots in `cache`."""
    # Each step copies the cache, so unused slots are dropped.
    cache, paths = cache.select_paths([suffix_nodes.path for suffix_nodes in nodes])
    sequences = [suffix_nodes.sequence for suffix_nodes in nodes]
    layout = SegmentLayout.from_segments(paths, [1] * len(nodes), config.model.device, sequences)
    decoding.decode_replies(config, cache, layout, replies, states)
