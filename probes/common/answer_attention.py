"""The attention of the answer position on each sentence, and its prediction."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from probes.common.answer_position import AnswerPosition
from probes.interventions import bias_sequences
from recontext.engine import Head, Readout
from recontext.text.item import Item, is_gold
from recontext.text.spans import Span


def find_answer_sentence(item: Item) -> Span:
    """Return the first gold sentence that contains the item's first answer, or else the last gold sentence."""
    answer = item.answers[0].casefold()
    return next((span for span in item.evidence if answer in span.text.casefold()), item.evidence[-1])


def is_distractor(span: Span, item: Item) -> bool:
    """Return whether `span` is not gold and, for a free-form answer, contains none of the item's answers."""
    text = span.text.casefold()
    answers = item.required_answers or item.answers
    contains_answer = item.kind == "qa" and any(answer.casefold() in text for answer in answers if answer.strip())
    return not (contains_answer or is_gold(span, item.evidence))


@dataclass(frozen=True)
class SentenceAttention:
    """The answer position in one prompt. A share is the heads' mean attention over that on all sentences and copies."""

    gold_share: float
    """The share of the gold text in the document."""
    other_shares: np.ndarray
    """The share of each of the document's sentences, excluding gold tokens, [sentence]."""
    copy_shares: np.ndarray
    """The share of each span of the pool, [copy]."""
    logprob: float
    """The log-probability of the answer's first token."""
    is_correct: bool
    """Whether that token has the highest probability."""
    residual: Tensor
    """The last layer's residual stream, [d_model]."""

    @property
    def gold_on_top(self) -> bool:
        """Return whether gold has the largest share, which is the theorem's hypothesis H1."""
        return bool(self.gold_share > self.other_shares.max())


@dataclass(frozen=True)
class AnswerAttention:
    """Measures `SentenceAttention` for one question, under different pools and score biases."""

    target: AnswerPosition
    heads: Sequence[Head]
    gold: Sequence[Span]
    span_tokens: int

    @property
    def sentences(self) -> list[Span]:
        """Return the document's sentences, in the order of `SentenceAttention.other_shares`."""
        return self.target.document.prompt.candidates(self.span_tokens).spans

    def get_positions(self, spans: Sequence[Span]) -> list[int]:
        """Return the distinct token positions of `spans` in the document, sorted."""
        prompt = self.target.document.prompt
        return sorted({position for span in spans for position in prompt.get_positions(span)})

    def measure_pools(self, pools: Sequence[Sequence[Span]]) -> list[SentenceAttention]:
        """Measure the prompt with each of `pools`, in one batch."""
        document = self.target.document
        answer_id = self.target.answer_ids[0]
        hook_name = f"blocks.{document.model.cfg.n_layers - 1}.hook_resid_post"
        suffixes = [self.target.build_suffix(pool) for pool in pools]
        readout = Readout(self.heads, [{-1: 1.0}], mean=True)
        observations = document.observe_suffixes(suffixes, hook_names=[hook_name], readouts=[readout] * len(suffixes))
        logits = document.model.unembed(torch.cat([observation.states for observation in observations]))
        logprobs_by_pool = logits.detach().log_softmax(-1).cpu()

        results = []
        for pool, observation, logprobs in zip(pools, observations, logprobs_by_pool, strict=True):
            assert observation.attention is not None
            shares = self._compute_shares(observation.attention[0].cpu().double().numpy(), pool)
            is_correct = int(logprobs.argmax()) == answer_id
            residual = observation.activations[hook_name][0].float().cpu()
            results.append(SentenceAttention(*shares, float(logprobs[answer_id]), is_correct, residual))
        return results

    def measure_baseline(self) -> SentenceAttention:
        """Measure the prompt with no pool."""
        return self.measure_pools([[]])[0]

    def measure_with_biases(self, biases: Sequence[tuple[Sequence[int], float]]) -> list[SentenceAttention]:
        """Measure the prompt with no pool under each of `biases`, in one batch. See `bias_sequences`."""
        with bias_sequences(self.target.document, biases):
            return self.measure_pools([[]] * len(biases))

    def measure_weighted_rounds(self, round_count: int) -> list[SentenceAttention]:
        """Measure rounds j = 1 to `round_count` with gold's attention weight multiplied by j + 1, and no pool.

        That is the effect of j copies in the toy model.
        """
        positions = self.get_positions(self.gold)
        biases = [(positions, math.log(number + 1)) for number in range(1, round_count + 1)]
        return self.measure_with_biases(biases)

    def _compute_shares(self, attention: np.ndarray, pool: Sequence[Span]) -> tuple[float, np.ndarray, np.ndarray]:
        """Reduce `attention` [position] to the shares of gold, of the other sentences, and of the copies of `pool`."""
        document = self.target.document
        candidates = document.prompt.candidates(self.span_tokens)
        gold_positions = self.get_positions(self.gold)
        prefix_attention, suffix_attention = np.split(attention, [len(document.ids)])

        gold_mass = prefix_attention[gold_positions].sum()
        is_other = candidates.span_indices >= 0
        is_other[gold_positions] = False
        other_masses = np.bincount(candidates.span_indices[is_other], prefix_attention[is_other], len(candidates.spans))
        copy_ranges = document.prompt.build_suffix(self.target.question, pool).copies
        copy_masses = np.array([suffix_attention[copy_range].sum() for copy_range in copy_ranges])

        total = gold_mass + other_masses.sum() + copy_masses.sum() or 1.0  # a sliding window may exclude all of them
        return float(gold_mass / total), other_masses / total, copy_masses / total
