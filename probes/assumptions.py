"""The probe `assumptions`: the toy model's premises on a real model, orthogonal traces and a positive score gap."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from probes.common.answer_attention import AnswerAttention, find_answer_sentence
from probes.common.answer_position import AnswerPosition, AnswerProbe, build_control_questions
from probes.common.window_check import check_control_questions
from probes.measure import derive_item_seed
from probes.measurement import Measurement
from recontext.document import Document
from recontext.engine import Head
from recontext.method.defaults import SPAN_TOKENS
from recontext.text.item import Item
from recontext.text.spans import Span

_MAX_SENTENCES = 256  # the number of pairs is quadratic, so a long document is sampled
_SIMILARITY_STATISTICS = ("coherence", "mean_cosine", "coherence_centred", "mean_cosine_centred")


def compute_coherence(vectors: Tensor) -> tuple[float, float]:
    """Return the largest and the mean absolute cosine between distinct rows of `vectors` [row, dimension]."""
    unit_vectors = normalize(vectors.float(), dim=-1)
    is_off_diagonal = ~torch.eye(len(unit_vectors), dtype=torch.bool)
    cosines = (unit_vectors @ unit_vectors.T).abs()[is_off_diagonal]
    return float(cosines.max()), float(cosines.mean())


def _measure_trace_similarity(document: Document, sentences: Sequence[Span], heads: Sequence[Head]) -> dict[str, float]:
    """Measure the similarity of the sentences' traces: the means of their tokens' keys, or values, in one head."""
    cache = document.prefill()
    head_count = document.model.cfg.n_heads
    position_ranges = [document.prompt.get_positions(span) for span in sentences]
    metrics = {}
    for kind, tensors in (("key", cache.keys), ("value", cache.values)):
        statistics_by_head = []
        for layer, head in heads:
            kv_head = head * tensors[layer].shape[1] // head_count
            vectors = tensors[layer][0, kv_head]
            sentence_means = [
                vectors[positions.start : positions.stop].float().mean(0) for positions in position_ranges
            ]
            traces = torch.stack(sentence_means).cpu()
            statistics_by_head.append([*compute_coherence(traces), *compute_coherence(traces - traces.mean(0))])
        for statistic, value in zip(_SIMILARITY_STATISTICS, np.mean(statistics_by_head, 0), strict=True):
            metrics[f"{kind}_{statistic}"] = float(value)
    return metrics


def _measure_chance_similarity(count: int, d_head: int, seed: int) -> dict[str, float]:
    """Measure `count` random directions. They are the baseline, since at most `d_head` traces can be orthogonal."""
    directions = torch.randn(count, d_head, generator=torch.Generator().manual_seed(seed))
    largest_cosine, mean_cosine = compute_coherence(directions)
    return {"chance_coherence": largest_cosine, "chance_mean_cosine": mean_cosine}


def _measure_score_gaps(document: Document, item: Item, heads: Sequence[Head], span_tokens: int) -> dict[str, float]:
    """Measure the score gap under the item's question, and under each control question."""
    target = AnswerPosition.from_item(document, item)
    gold = [find_answer_sentence(item)]
    questions = {"": item.question} | build_control_questions(item)
    metrics = {}
    for prefix, question in questions.items():
        baseline = AnswerAttention(replace(target, question=question), heads, gold, span_tokens).measure_baseline()
        if baseline.gold_share > 0 and baseline.other_shares.any():
            metrics[f"{prefix}score_gap"] = math.log(baseline.gold_share / baseline.other_shares.max())
            metrics[f"{prefix}gold_on_top"] = float(baseline.gold_on_top)
    return metrics


def measure_assumptions(
    document: Document, item: Item, heads: Sequence[Head], seed: int = 0, span_tokens: int = SPAN_TOKENS
) -> Measurement:
    """Measure trace similarity and, if `item` has gold evidence, the score gap. Values are means over `heads`."""
    sentences = document.prompt.candidates(span_tokens).spans
    distinct_sentences = list({span.text: span for span in sentences}.values())
    sample = random.Random(seed).sample(distinct_sentences, min(len(distinct_sentences), _MAX_SENTENCES))
    metrics: dict[str, float | None] = {"sentences": len(sentences)}
    if len(sample) > 1:
        metrics |= _measure_trace_similarity(document, sample, heads)
        metrics |= _measure_chance_similarity(len(sample), document.model.cfg.d_head, seed)
    if item.evidence:
        metrics |= _measure_score_gaps(document, item, heads, span_tokens)
    return Measurement("assumptions", metrics)


@dataclass(frozen=True, kw_only=True)
class Assumptions(AnswerProbe):
    """Measures how far sentences are from orthogonal, and by how much gold leads in attention."""

    name: str = "assumptions"
    recipe_options = ("heads", "span_tokens")
    metrics = (
        *("sentences", "chance_coherence", "chance_mean_cosine"),
        *(f"{prefix}{name}" for prefix in ("", "null_", "quoted_") for name in ("score_gap", "gold_on_top")),
        *(f"{kind}_{statistic}" for kind in ("key", "value") for statistic in _SIMILARITY_STATISTICS),
    )

    def check_item(self, document: Document, item: Item) -> None:
        """Raise InputError unless the question and its controls fit the window."""
        if item.evidence:
            check_control_questions(document, item, len(AnswerPosition.from_item(document, item).leading_ids))

    def __call__(self, document: Document, item: Item) -> Iterator[Measurement]:
        """Yield the result of `measure_assumptions`."""
        heads = document.backbone.heads_for(self.recipe)
        seed = derive_item_seed(item, self.seed)
        yield replace(measure_assumptions(document, item, heads, seed, self.recipe.span_tokens), method=self.label)
