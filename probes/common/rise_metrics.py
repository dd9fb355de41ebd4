"""Theorem 1's statistic, whether alignment rises in every round, for the gold answer and for wrong answers."""

from itertools import chain

import numpy as np
from numpy.typing import ArrayLike

from probes.common.answer_position import AnswerPosition, split_answer_tokens
from probes.common.negative_answers import iter_wrong_answers_by_kind
from recontext.text.item import Item

RISE_METRICS = (
    *("rises_every_round", "null_rises_every_round", "logprob_rises_every_round"),
    *("cosine_gain", "null_cosine_gain", "first_token_logprob_gain"),
)
_MAX_WRONG_ANSWERS = 8


def tokenize_wrong_answers(target: AnswerPosition, item: Item, seed: int) -> list[list[int]]:
    """Return the token ids of wrong answers that resemble the gold answer, but start with a different token."""
    wrong_answers = []
    for aliases in chain.from_iterable(iter_wrong_answers_by_kind(item, seed)):
        _, ids = split_answer_tokens(target.document, aliases[0])
        if ids[0] != target.answer_ids[0]:
            wrong_answers.append(ids)
        if len(wrong_answers) == _MAX_WRONG_ANSWERS:
            break
    return wrong_answers


def compute_rise_rate(values: ArrayLike) -> float:
    """Return the fraction of the columns of `values`, [step] or [step, column], that rise strictly at every step."""
    return float((np.diff(values, axis=0) > 0).all(0).mean())


def compute_rise_metrics(cosines: np.ndarray, logprobs: ArrayLike) -> dict[str, float | None]:
    """Compute `RISE_METRICS` from `cosines` [round, answer], gold first, and the gold answer's `logprobs` [round]."""
    gains = cosines[-1] - cosines[0]
    has_wrong_answers = cosines.shape[1] > 1
    logprobs = np.asarray(logprobs)
    return {
        "rises_every_round": compute_rise_rate(cosines[:, 0]),
        "null_rises_every_round": compute_rise_rate(cosines[:, 1:]) if has_wrong_answers else None,
        "logprob_rises_every_round": compute_rise_rate(logprobs),
        "cosine_gain": float(gains[0]),
        "null_cosine_gain": float(gains[1:].mean()) if has_wrong_answers else None,
        "first_token_logprob_gain": float(logprobs[-1] - logprobs[0]),
    }
