"""Sampling with a temperature, top-p and top-k."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

import torch
from torch import Tensor
from transformers import TopKLogitsWarper

from recontext.errors import InputError

_TINY = torch.finfo(torch.float32).tiny
_LOWEST = torch.finfo(torch.float32).min
_SHORTLIST_TOKENS = 1024


def _is_number(value: object, number_type: type) -> bool:
    return isinstance(value, number_type) and not isinstance(value, bool)


def _find_top_p_threshold(scores: Tensor, top_p: float) -> Tensor:
    """Return the lowest of the fewest `scores` [vocabulary] whose probabilities sum to `top_p`.

    Sorting a vocabulary takes as long as a small model's decoding step, so the likeliest tokens are tried first.
    """
    log_total = scores.logsumexp(0)
    for token_count in (min(_SHORTLIST_TOKENS, len(scores)), len(scores)):
        top_scores = scores.topk(token_count).values
        index = int(((top_scores - log_total).exp().cumsum(0) < top_p).sum().cpu())
        if index < token_count:
            return top_scores[index]
    return top_scores[-1]


@dataclass(frozen=True)
class Sampling:
    """The distribution of each generated token. The options apply in Hugging Face's order: temperature, top-k, top-p.

    Attributes:
        temperature: The divisor of the logits. 0 is greedy decoding.
        top_p: Keep the fewest likeliest tokens whose probabilities sum to this.
        top_k: Keep this many likeliest tokens. None keeps all.

    Raises:
        InputError: A field is out of range.
    """

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None

    def __post_init__(self) -> None:
        if not _is_number(self.temperature, Real) or not 0 <= self.temperature < math.inf:
            raise InputError(f"temperature must be a finite number, 0 (greedy) or more, not {self.temperature!r:.60}.")
        if not _is_number(self.top_p, Real) or not 0 < self.top_p <= 1:
            raise InputError(f"The sampling top_p must be above 0 and at most 1, not {self.top_p!r:.60}.")
        if self.top_k is not None and (not _is_number(self.top_k, Integral) or self.top_k < 1):
            raise InputError(f"The sampling top_k must be an integer of at least 1, or None, not {self.top_k!r:.60}.")

    def perturb_logits(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        """Return scores [vocabulary] whose argmax is a sample for `logits` [vocabulary] (the Gumbel-max method).

        The noise depends on the token id and not on its rank, so rounding that reorders tokens rarely changes a sample.
        """
        if self.temperature == 0:
            return logits
        scores = (logits[None] - logits.max()) / max(float(self.temperature), _TINY)
        if self.top_k is not None:
            scores = TopKLogitsWarper(int(self.top_k))(None, scores)
        if self.top_p < 1:
            scores = scores.masked_fill(scores < _find_top_p_threshold(scores[0], float(self.top_p)), -math.inf)
        uniform = torch.rand(logits.shape, generator=generator, device=logits.device, dtype=logits.dtype)
        noise = -(-uniform.clamp_min(_TINY).log()).log()
        return (scores[0] + noise).clamp_min(_LOWEST)  # Decoding rejects an infinite score among its candidates.


THINKING_SAMPLING = Sampling(temperature=0.6, top_p=0.95, top_k=20)
"""The paper's settings for a model that thinks."""
