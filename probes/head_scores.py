"""The probe `heads`: four scores for every head, from an item's question, its answer and a null query."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from probes.common.answer_position import AnswerProbe
from probes.measurement import Measurement, round_for_storage, skip_without_gold
from recontext.document import Document
from recontext.engine import Readout, copy_to_device
from recontext.method.cues import CUES, NULL_QUERY, build_both_cues, make_sentence_reducer
from recontext.method.defaults import SPAN_TOKENS, TOP_K
from recontext.method.head_profiling import build_gold_mask, compute_qr_scores
from recontext.text.item import Item, compute_evidence_recall
from recontext.text.prompt import CandidateSpans
from recontext.text.spans import Span


class _HeadAttention(NamedTuple):
    """The reductions of every head's attention from which the scores are computed."""

    by_sentence: np.ndarray
    """The attention under the question and under the null query, [head, query, cue, sentence]."""
    top_sentences: np.ndarray
    """The sentence index of each of the question's most attended tokens, [head, cue, top_k]."""
    argmax_positions: np.ndarray
    """The most attended position while each answer token is predicted, [head, answer token]."""
    is_predicted: np.ndarray
    """Whether each answer token has the highest logit, [answer token]."""


def _find_answer_mentions(document: Document, item: Item) -> Iterator[tuple[int, Span]]:
    """Yield each occurrence in the gold evidence of the item's first answer or of a required part, ignoring case.

    Each comes with the character offset of its text in that answer.
    """
    answer = item.answers[0].strip()
    for part in item.required_answers or [answer]:
        if part in answer:
            pattern = re.compile(re.escape(part), re.IGNORECASE)
            for gold in item.evidence:
                for match in pattern.finditer(document.text, gold.start, gold.end):
                    yield answer.index(part), Span.of(document.text, *match.span())


def find_copy_sources(document: Document, item: Item, answer_ids: list[int]) -> list[list[int]]:
    """Return, for each of `answer_ids`, the positions in the gold evidence from which it can be copied.

    If the evidence tokenises the answer differently, as at the start of a line or after a bracket, these are the tokens
    that cover the same characters.
    """
    decode = document.model.tokens.decode
    character_offsets = [len(decode(answer_ids[:count]).lstrip()) for count in range(len(answer_ids) + 1)]
    sources: list[list[int]] = [[] for _ in answer_ids]
    for offset, mention in _find_answer_mentions(document, item):
        positions = document.prompt.get_positions(mention)
        has_same_tokens = document.ids[positions.start : positions.stop] == answer_ids[-len(positions) :]
        for step, token_id in enumerate(answer_ids):
            start = mention.start + max(0, character_offsets[step] - offset)
            end = min(mention.start + character_offsets[step + 1] - offset, mention.end)
            if has_same_tokens:
                sources[step] += [position for position in positions if document.ids[position] == token_id]
            elif start < end:
                sources[step] += document.prompt.get_positions(Span.of(document.text, start, end))
    return sources


def _read_head_attention(
    document: Document, question: str, answer_ids: list[int], candidates: CandidateSpans, top_k: int | None
) -> _HeadAttention:
    """Run the question with its answer, and the null query, in one batch."""
    prompt = document.prompt
    prefix_length = len(prompt.prefix.ids)
    question_suffix = prompt.build_suffix(question)
    null_suffix = prompt.build_suffix(NULL_QUERY)
    # Cues index from the end of the sequence, and the answer's tokens are fed after the question's suffix.
    fed_count = len(answer_ids) - 1
    question_cues = [
        {index - fed_count: weight for index, weight in cue.items()} for cue in build_both_cues(question_suffix)
    ]
    answer_cues = [{index: 1.0} for index in range(-len(answer_ids), 0)]

    sum_by_sentence = make_sentence_reducer(candidates)
    is_masked = copy_to_device(candidates.span_indices < 0, document.model.device)
    top_count = min(top_k or prefix_length, int((candidates.span_indices >= 0).sum()))
    top_positions = []
    argmax_positions = []

    def reduce_layer(rows: Tensor) -> Tensor:
        """Record the top positions of `rows` [head, cue, position], and sum the question's cues by sentence."""
        question_rows = rows[:, : len(CUES)]
        answer_rows = rows[:, len(CUES) :]
        eligible_rows = question_rows[..., :prefix_length].masked_fill(is_masked.to(rows.device), -1)
        top_positions.append(eligible_rows.topk(top_count).indices.to(is_masked.device))
        argmax_positions.append(answer_rows.argmax(-1).to(is_masked.device))
        return sum_by_sentence(question_rows)

    heads = document.model.all_heads
    readouts = [
        Readout(heads, question_cues + answer_cues, reduce_layer),
        Readout(heads, build_both_cues(null_suffix), sum_by_sentence),
    ]
    suffixes = [question_suffix.ids + answer_ids[:-1], null_suffix.ids]
    observations = document.observe_suffixes(suffixes, [len(answer_ids), 1], readouts=readouts)
    attentions = [observation.attention for observation in observations if observation.attention is not None]
    return _HeadAttention(
        by_sentence=torch.stack(attentions, dim=1).cpu().numpy(),
        top_sentences=candidates.span_indices[torch.cat(top_positions).cpu().numpy()],
        argmax_positions=torch.cat(argmax_positions).cpu().numpy(),
        is_predicted=observations[0].logits.argmax(-1).cpu().numpy() == answer_ids,
    )


def _compute_recall_scores(
    item: Item, candidates: CandidateSpans, gold_mask: np.ndarray, top_sentences: np.ndarray
) -> np.ndarray:
    """Compute the evidence recall [head] of the sentence indices `top_sentences` [head, top_k]."""
    recalls = []
    for indices in top_sentences.tolist():
        gold_spans = [candidates.spans[index] for index in set(indices) if gold_mask[index]]
        recalls.append(compute_evidence_recall(gold_spans, item.evidence))
    return np.array(recalls)


def _compute_retrieval_scores(attention: _HeadAttention, copy_sources: list[list[int]]) -> np.ndarray:
    """Compute the fraction [head] of the predicted answer tokens at which a head attends most to their source."""
    hits = [np.isin(attention.argmax_positions[:, step], sources) for step, sources in enumerate(copy_sources)]
    return np.stack(hits, axis=1)[:, attention.is_predicted].mean(-1)


def score_heads(
    document: Document, item: Item, top_k: int | None = TOP_K, span_tokens: int = SPAN_TOKENS, causal: bool = True
) -> dict[str, np.ndarray]:
    """Score every head on one item.

    Args:
        document: The item's context.
        item: An item with gold evidence.
        top_k: The number of a head's own top tokens from which its recall is computed.
        span_tokens: The maximum length of a sentence.
        causal: Whether to compute the score `causal`, which needs a backward pass.

    Returns:
        Arrays [layer, head]: `qr/CUE` and `recall/CUE` for each cue; `retrieval` if the model predicts any token of an
        answer that the evidence contains; and `causal` if it is requested and thinking is off.
    """
    candidates = document.prompt.candidates(span_tokens)
    answer_ids = document.prompt.answer_ids(item.answers[0])
    attention = _read_head_attention(document, item.question, answer_ids, candidates, top_k)
    gold_mask = build_gold_mask(item, candidates)
    qr_scores = compute_qr_scores(attention.by_sentence, gold_mask)

    scores = {}
    for index, cue in enumerate(CUES):
        scores[f"qr/{cue}"] = qr_scores[:, index]
        scores[f"recall/{cue}"] = _compute_recall_scores(item, candidates, gold_mask, attention.top_sentences[:, index])
    copy_sources = find_copy_sources(document, item, answer_ids)
    if attention.is_predicted.any() and any(copy_sources):
        scores["retrieval"] = _compute_retrieval_scores(attention, copy_sources)

    tables = {name: document.model.reshape_by_layer(values) for name, values in scores.items()}
    if causal and not document.model.spec.thinking:
        tables["causal"] = compute_causal_scores(document, item, span_tokens)
    return tables


def compute_causal_scores(document: Document, item: Item, span_tokens: int = SPAN_TOKENS) -> np.ndarray:
    """Compute [layer, head]: the attribution of the answer of `item` to its gold sentences, by a backward pass."""
    gold_mask = build_gold_mask(item, document.prompt.candidates(span_tokens))
    attribution = document.attribution(item.question, item.answers[0], span_tokens=span_tokens)
    return attribution.scores[:, :, gold_mask].sum(-1)


@dataclass(frozen=True, kw_only=True)
class Heads(AnswerProbe):
    """Records the scores from which `recontext heads` chooses a head set."""

    name: str = "heads"
    label: str = "head scores"
    recipe_options = ("top_k", "span_tokens")
    axes = dict.fromkeys(
        ("qr/last", "qr/question", "recall/last", "recall/question", "retrieval", "causal"), ("layer", "head")
    )

    causal: bool = True
    """Whether to compute the causal score, whose backward pass takes about half of the time."""

    def check_item(self, document: Document, item: Item) -> None:
        """Raise InputError unless the question and its answer fit the window."""
        if item.evidence:
            suffix_tokens = len(document.prompt.build_suffix(item.question).ids)
            answer_ids = document.prompt.answer_ids(item.answers[0])
            document.check_context_length(suffix_tokens, answer_tokens=len(answer_ids) - 1)

    def __call__(self, document: Document, item: Item) -> Iterator[Measurement]:
        """Yield the result of `score_heads`, as arrays."""
        if not item.evidence:
            yield skip_without_gold(self.label)
            return
        tables = score_heads(document, item, self.recipe.top_k, self.recipe.span_tokens, self.causal)
        yield Measurement(self.label, arrays={name: round_for_storage(table) for name, table in tables.items()})
