"""The probe `copies`: the toy model's schedule on a real model, with more and more copies of one gold sentence."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import ArrayLike

from probes.common.answer_attention import AnswerAttention, find_answer_sentence
from probes.common.answer_position import AnswerPosition, AnswerProbe
from probes.common.logit_lens import compute_cosines
from probes.common.rise_metrics import compute_rise_rate, tokenize_wrong_answers
from probes.common.window_check import check_pool
from probes.measure import derive_item_seed
from probes.measurement import Measurement, round_for_storage, skip_without_gold
from recontext.document import Document
from recontext.engine import Head
from recontext.errors import InputError
from recontext.method.defaults import SPAN_TOKENS
from recontext.text.item import Item

_DEFAULT_COPIES = 8
_MAX_COPIES = 256
_ARRAY_NAMES = ("cosine", "logprob", "original_share", "copies_share", "toy_share", "toy_cosine")


def predict_with_toy_model(gold_share: float, other_shares: np.ndarray, copies: int) -> tuple[np.ndarray, np.ndarray]:
    """Predict gold's share and cosine for 0 to `copies` copies, if each copy receives the original's attention."""
    gold_weights = gold_share * np.arange(1, copies + 2)
    shares = gold_weights / (gold_weights + other_shares.sum())
    cosines = gold_weights / np.sqrt(gold_weights**2 + (other_shares**2).sum())
    return shares, cosines


def replay_copies(
    document: Document,
    item: Item,
    heads: Sequence[Head],
    copies: int = _DEFAULT_COPIES,
    span_tokens: int = SPAN_TOKENS,
    seed: int = 0,
) -> Measurement:
    """Measure the answer position after 0 to `copies` copies. Attention is the mean over `heads`."""
    if not item.evidence:
        return skip_without_gold("copies")
    target = AnswerPosition.from_item(document, item)
    gold = find_answer_sentence(item)
    attention = AnswerAttention(target, heads, [gold], span_tokens)
    replayed = attention.measure_pools([[gold] * count for count in range(copies + 1)])
    weighted = attention.measure_weighted_rounds(copies)

    residuals = torch.stack([result.residual for result in (*replayed, *weighted)])
    answers = [target.answer_ids, *tokenize_wrong_answers(target, item, seed)]
    cosines = compute_cosines(document.model, residuals, answers)["unembed_first"]
    gold_cosines = cosines[: copies + 1, 0]
    wrong_cosines = cosines[: copies + 1, 1:]
    weighted_cosines = np.append(gold_cosines[0], cosines[copies + 1 :, 0])

    toy_shares, toy_cosines = predict_with_toy_model(replayed[0].gold_share, replayed[0].other_shares, copies)
    arrays: dict[str, ArrayLike] = {
        "cosine": gold_cosines,
        "logprob": [result.logprob for result in replayed],
        "original_share": [result.gold_share for result in replayed],
        "copies_share": [result.copy_shares.sum() for result in replayed],
        "toy_share": toy_shares,
        "toy_cosine": toy_cosines,
    }
    metrics = {
        "rises_every_copy": compute_rise_rate(gold_cosines),
        "null_rises_every_copy": compute_rise_rate(wrong_cosines) if wrong_cosines.size else None,
        "weighted_rises_every_copy": compute_rise_rate(weighted_cosines),
        "cosine_gain_first_copy": float(gold_cosines[1] - gold_cosines[0]),
        "cosine_gain_later_copies": float(gold_cosines[-1] - gold_cosines[1]),
    }
    return Measurement("copies", metrics, {name: round_for_storage(values) for name, values in arrays.items()})


@dataclass(frozen=True, kw_only=True)
class Copies(AnswerProbe):
    """Compares repeated copies of the answer's sentence with the toy model's prediction."""

    name: str = "copies"
    recipe_options = ("heads", "span_tokens")
    metrics = (
        *("rises_every_copy", "null_rises_every_copy", "weighted_rises_every_copy"),
        *("cosine_gain_first_copy", "cosine_gain_later_copies"),
    )
    axes = dict.fromkeys(_ARRAY_NAMES, ("copies",))

    copies: int = _DEFAULT_COPIES
    """The largest number of copies to replay."""

    def check_options(self) -> None:
        """Raise InputError if `copies` is out of range."""
        if not 1 <= self.copies <= _MAX_COPIES:
            raise InputError(f"copies must be from 1 to {_MAX_COPIES}, got {self.copies}.")

    def check_item(self, document: Document, item: Item) -> None:
        """Raise InputError unless the largest pool fits the window."""
        if item.evidence:
            check_pool(document, item, [find_answer_sentence(item)] * self.copies)

    def __call__(self, document: Document, item: Item) -> Iterator[Measurement]:
        """Yield the result of `replay_copies`."""
        heads = document.backbone.heads_for(self.recipe)
        seed = derive_item_seed(item, self.seed)
        measurement = replay_copies(document, item, heads, self.copies, self.recipe.span_tokens, seed)
        yield replace(measurement, method=self.label)
