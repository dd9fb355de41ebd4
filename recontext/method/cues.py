"""Cues, the weighted tokens whose attention is read, and each head's attention from them."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from recontext.engine import Cue, Head, Readout, build_decayed_cue, build_uniform_cue, copy_to_device
from recontext.method.defaults import CUE_WINDOW, DECAY
from recontext.method.document_context import DocumentContext
from recontext.text.prompt import CandidateSpans, PromptSuffix

NULL_QUERY = "N/A"
"""A question with no content. Its attention is the baseline for a real question's."""
CUES = ("last", "question")
"""The paper's decayed window over the prompt's last tokens, and the mean over the question's tokens."""


def build_window_cue(suffix_tokens: int, window: int = CUE_WINDOW, decay: float = DECAY) -> Cue:
    """Build the paper's cue: the last `window` of `suffix_tokens` tokens, weighted by `decay`."""
    return build_decayed_cue(range(-min(window, suffix_tokens), 0), decay)


def build_question_cue(suffix: PromptSuffix) -> Cue:
    """Build a cue with equal weights on the question's tokens in `suffix`."""
    return build_uniform_cue([index - len(suffix.ids) for index in suffix.question])


def build_both_cues(suffix: PromptSuffix) -> list[Cue]:
    """Build the cues of `suffix` in the order of `CUES`, with the default window and decay."""
    return [build_window_cue(len(suffix.ids)), build_question_cue(suffix)]


def make_sentence_reducer(candidates: CandidateSpans) -> Callable[[Tensor], Tensor]:
    """Return a function that sums [..., position] into [..., sentence] of `candidates`, ignoring the suffix."""
    prefix_tokens = len(candidates.span_indices)

    @cache
    def get_bin_indices(device: torch.device) -> Tensor:
        return copy_to_device(candidates.span_indices + 1, device)  # Bin 0 collects the tokens outside all spans.

    def sum_by_sentence(rows: Tensor) -> Tensor:
        sums = rows.new_zeros(*rows.shape[:-1], len(candidates.spans) + 1)
        return sums.index_add_(-1, get_bin_indices(rows.device), rows[..., :prefix_tokens])[..., 1:]

    return sum_by_sentence


def compute_cue_attention(
    document: DocumentContext,
    question: str,
    heads: Sequence[Head],
    reduce: Callable[[Tensor], Tensor],
) -> np.ndarray:
    """Read each head's attention from both cues, for a question and for the null query.

    Args:
        document: The document to attend to.
        question: The question.
        heads: The (layer, head) pairs to read.
        reduce: A function applied to attention rows [..., position].

    Returns:
        The output of `reduce` as [head, (question, null query), cue, ...], with heads in sorted order.
    """
    suffixes = [document.prompt.build_suffix(question), document.prompt.build_suffix(NULL_QUERY)]
    readouts = [Readout(heads, build_both_cues(suffix), reduce) for suffix in suffixes]
    attention = document.read_attention([suffix.ids for suffix in suffixes], readouts)
    return torch.stack(attention, dim=1).numpy()
