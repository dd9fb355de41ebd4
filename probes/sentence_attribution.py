"""The probe `attribution`: the answer's dependence on each sentence, by gradient, by attention and by blocking."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import scipy  # `scipy.stats` is slow to import, and loads on first use.
import torch

from probes.common.answer_position import AnswerProbe, build_control_questions
from probes.common.negative_answers import sample_wrong_answers
from probes.common.window_check import check_control_questions
from probes.interventions import bias_sequences
from probes.measure import derive_item_seed
from probes.measurement import Measurement, round_for_storage
from recontext.document import Document
from recontext.errors import InputError
from recontext.method.attention_selector import validate_cue_window
from recontext.method.cues import make_sentence_reducer
from recontext.method.recipe import Recipe
from recontext.text.item import Item, is_gold
from recontext.text.spans import Span


def blocked_logprob(document: Document, question: str, answer: str, sentences: Sequence[Span]) -> float:
    """Compute `document.logprob` while no token after the document can attend to `sentences`.

    Args:
        document: The document to answer from.
        question: The question's text.
        answer: The answer to score.
        sentences: The spans of `document` to block, in every head. If empty, nothing is blocked.

    Returns:
        The mean log-probability of the answer's tokens.

    Raises:
        InputError: If thinking is on, or the prompt and the answer exceed the window.
    """
    return float(_compute_blocked_logprobs(document, question, answer, [sentences])[0])


def _compute_blocked_logprobs(
    document: Document, question: str, answer: str, sentence_sets: Sequence[Sequence[Span]]
) -> np.ndarray:
    """Compute `blocked_logprob` for each of `sentence_sets`, in one batch."""
    suffix_ids, answer_ids = document.encode_for_scoring(question, answer)
    biases = [
        ([position for span in sentences for position in document.positions(span)], -torch.inf)
        for sentences in sentence_sets
    ]
    with bias_sequences(document, biases):
        logprobs = document.compute_logprobs([suffix_ids] * len(biases), [answer_ids] * len(biases))
    return logprobs.detach().cpu().double().numpy()


def _compute_rank_correlation(first: np.ndarray, second: np.ndarray) -> float | None:
    """Return Spearman's correlation, or None for fewer than 3 values or a constant array."""
    if len(first) < 3 or not (np.ptp(first) and np.ptp(second)):
        return None
    return float(scipy.stats.spearmanr(first, second).statistic)


def _select_top_alternately(first: np.ndarray, second: np.ndarray, count: int) -> list[int]:
    """Return `count` sorted indices, taken alternately from the top of two score arrays, to favour neither."""
    rankings = np.stack([np.argsort(-scores, kind="stable") for scores in (first, second)], axis=1)
    interleaved = list(dict.fromkeys(rankings.ravel().tolist()))
    return sorted(interleaved[:count])


def _measure_controls(document: Document, item: Item, span_tokens: int, seed: int) -> dict[str, float | None]:
    """Measure whether gold has the largest effect when the question quotes it, and for a wrong answer."""
    queries = {"quoted_": (build_control_questions(item)["quoted_"], item.answers[0])}
    if wrong_answers := sample_wrong_answers(item, seed):
        queries["null_"] = (item.question, wrong_answers[0][0])
    metrics: dict[str, float | None] = {}
    for prefix, (question, answer) in queries.items():
        attribution = document.attribution(question, answer, span_tokens=span_tokens)
        top_sentence = attribution.sentences[attribution.by_sentence.argmax()]
        metrics[f"{prefix}gold_first_by_effect"] = float(is_gold(top_sentence, item.evidence))
    return metrics


def _compare_with_blocking(
    document: Document, item: Item, sentences: Sequence[Span], effects: np.ndarray, attention: np.ndarray
) -> tuple[dict[str, float | None], dict[str, np.ndarray]]:
    """Block each of `sentences`, and return metrics and arrays that compare the loss with `effects` and `attention`."""
    sentence_sets = [[], *([span] for span in sentences)]  # the intact prompt uses the same kernels as the others
    logprobs = _compute_blocked_logprobs(document, item.question, item.answers[0], sentence_sets)
    losses = logprobs[0] - logprobs[1:]
    metrics = {
        "effect_vs_blocking": _compute_rank_correlation(effects, losses),
        "effect_vs_blocking_size": _compute_rank_correlation(np.abs(effects), np.abs(losses)),
        "attention_vs_blocking_size": _compute_rank_correlation(attention, np.abs(losses)),
        "same_sign": float(np.mean(np.sign(effects) == np.sign(losses))),
    }
    arrays = {
        "offsets": np.array([(span.start, span.end) for span in sentences]),
        "effect": round_for_storage(effects),
        "attention": round_for_storage(attention),
        "blocking_loss": round_for_storage(losses),
    }
    return metrics, arrays


def attribute_sentences(document: Document, item: Item, recipe: Recipe, blocked_count: int, label: str) -> Measurement:
    """Rank the sentences by effect and by attention, and test `blocked_count` of the top ones by blocking."""
    attribution = document.attribution(item.question, item.answers[0], span_tokens=recipe.span_tokens)
    effects = attribution.by_sentence
    relevance = torch.from_numpy(document.relevance(item.question, recipe=recipe))
    attention = make_sentence_reducer(document.prompt.candidates(recipe.span_tokens))(relevance).numpy()

    metrics = {"attention_vs_effect": _compute_rank_correlation(attention, np.abs(effects))}
    arrays = {"heads": round_for_storage(attribution.scores[:, :, attribution.strongest(1)[0]])}
    if item.evidence:
        for name, scores in (("effect", effects), ("attention", attention)):
            metrics[f"gold_first_by_{name}"] = float(is_gold(attribution.sentences[scores.argmax()], item.evidence))

    if indices := _select_top_alternately(np.abs(effects), attention, blocked_count):
        sentences = [attribution.sentences[index] for index in indices]
        blocking_metrics, blocking_arrays = _compare_with_blocking(
            document, item, sentences, effects[indices], attention[indices]
        )
        metrics |= blocking_metrics
        arrays |= blocking_arrays
    return Measurement(label, metrics, arrays)


@dataclass(frozen=True, kw_only=True)
class SentenceAttribution(AnswerProbe):
    """Compares gradient attribution and attention as predictors of the effect of blocking a sentence."""

    name: str = "attribution"
    recipe_options = ("heads", "cue", "cue_window", "decay", "span_tokens")
    metrics = (
        *("gold_first_by_effect", "gold_first_by_attention", "attention_vs_effect"),
        *("null_gold_first_by_effect", "quoted_gold_first_by_effect"),
        *("effect_vs_blocking", "effect_vs_blocking_size", "attention_vs_blocking_size", "same_sign"),
    )
    axes: ClassVar = {
        "heads": ("layer", "head"),
        "offsets": ("blocked_sentence", "edge"),
        **dict.fromkeys(("effect", "attention", "blocking_loss"), ("blocked_sentence",)),
    }

    blocked: int = 8
    """The number of sentences to block, each in a separate sequence."""

    def check_options(self) -> None:
        """Raise InputError if `blocked` is negative."""
        if self.blocked < 0:
            raise InputError(f"blocked must be 0 or more, got {self.blocked}.")

    def check_item(self, document: Document, item: Item) -> None:
        """Raise InputError if `cue_window` exceeds the suffix, or a question and the answer exceed the window."""
        suffix_ids, answer_ids = document.encode_for_scoring(item.question, item.answers[0])
        validate_cue_window(self.recipe, len(suffix_ids))
        check_control_questions(document, item, len(answer_ids) - 1)

    def __call__(self, document: Document, item: Item) -> Iterator[Measurement]:
        """Yield the result of `attribute_sentences`, with the controls if `item` has gold evidence."""
        measurement = attribute_sentences(document, item, self.recipe, self.blocked, self.label)
        if item.evidence:
            seed = derive_item_seed(item, self.seed)
            measurement.metrics |= _measure_controls(document, item, self.recipe.span_tokens, seed)
        yield measurement
