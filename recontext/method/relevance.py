"""The paper's relevance r: a head set's mean attention from the cues, over every token of a prompt."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from recontext.engine import Context, Cue, Head, Readout
from recontext.method.document_context import DocumentContext


class RelevanceRequest(NamedTuple):
    """A suffix's token `ids`, the `cue` within them, and the `heads` whose attention is read."""

    ids: Sequence[int]
    cue: Cue
    heads: Sequence[Head]
    decay: float | None = None
    """The decay, if `cue` is the paper's decayed window."""
    compression: float = 1
    """The recipe's `readout_compression`."""


def compute_relevances(
    context: Context, requests: Sequence[RelevanceRequest], keep_cache: bool = False
) -> list[np.ndarray]:
    """Compute r for a batch of suffixes.

    Args:
        context: The prefix that the suffixes share.
        requests: One request for each suffix.
        keep_cache: Whether to run every layer and cache the suffixes' keys and values, for a later pass to reuse.

    Returns:
        For each request, an array [prefix token + suffix token] that sums to 1.
    """
    has_sinks = context.model.parts.architecture.has_sinks
    readouts = [
        Readout(request.heads, _split_cue(request) if has_sinks else [request.cue], mean=True) for request in requests
    ]
    attention_by_index: dict[int, Tensor] = {}
    for compression in dict.fromkeys(request.compression for request in requests):
        indices = [index for index, request in enumerate(requests) if request.compression == compression]
        suffixes, batch_readouts = [requests[index].ids for index in indices], [readouts[index] for index in indices]
        batch_attention = context.read_attention(suffixes, batch_readouts, keep_cache, compression)
        attention_by_index.update(zip(indices, batch_attention, strict=True))
    attention = [attention_by_index[index] for index in range(len(requests))]
    if not has_sinks:
        return [rows[0].numpy() for rows in attention]
    # A cue's weights assume that each attention row sums to 1, which is false with learned attention sinks.
    return [
        _accumulate_rows(rows.numpy(), request.decay or 0) for request, rows in zip(requests, attention, strict=True)
    ]


def _split_cue(request: RelevanceRequest) -> list[Cue]:
    """Return one cue for each token of a decayed window, oldest first. Any other cue is not split."""
    if request.decay is None:
        return [request.cue]
    return [{position: 1.0} for position in sorted(request.cue)]


def _accumulate_rows(rows: np.ndarray, decay: float) -> np.ndarray:
    """Apply the paper's recurrence, r = normalize(row + decay * r), to `rows` [cue, token]."""
    relevance = np.zeros(rows.shape[1], dtype=np.float32)
    for row in rows:
        relevance = row + decay * relevance
        relevance /= relevance.sum()
    return relevance


def compute_shared_relevances(
    document: DocumentContext, requests: Sequence[RelevanceRequest], keep_cache: bool
) -> list[np.ndarray]:
    """Call `compute_relevances`, except for `requests` already computed in this `document.share_kv_cache` block."""
    keys = [
        (tuple(request.ids), tuple(request.cue.items()), tuple(map(tuple, request.heads)), request.compression)
        for request in requests
    ]
    return document.memoize_while_sharing(
        keys, lambda indices: compute_relevances(document, [requests[index] for index in indices], keep_cache)
    )
