"""The probe `gain_prediction`: replay's gain, predicted from the vanilla prompt alone. See docs/prediction.md."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from probes.common.answer_position import AnswerPosition, LeadingTokensProbe
from probes.measurement import Measurement, round_for_storage, skip_without_gold
from probes.mechanism.arms import GoldEvidence
from recontext.document import Document
from recontext.engine import CacheSlice, KeyRange, KeyTerms, get_copy_edit, linearize_attention
from recontext.errors import InputError
from recontext.text.item import Item

_COPY_ARMS = ("duplicate", "cached", "isolated")
PREDICTED_ARMS = (*_COPY_ARMS, "moved")
"""The arms of the probe `mechanism` whose keys and values exist before any replay pass."""
_STORED_DIGITS = 3


@dataclass(frozen=True)
class GainForecast:
    """The first-order effect of each arm on the answer's tokens."""

    log_odds: Tensor
    """[token]: each answer token's log-odds after the vanilla prompt."""
    terms: dict[str, Tensor]
    """By arm, [layer, head, token]: each head's change of the summed log-odds, at the row that predicts the token."""
    copy_bonuses: dict[str, Tensor]
    """For `cached` and `isolated`, Δ [layer, head]: the copy's log-weight minus a duplicate's, for token 0."""

    def compute_shifts(self, arm: str) -> Tensor:
        """Return [token]: the predicted change of each token's log-odds."""
        return self.terms[arm].sum((0, 1))

    def compute_gain(self, arm: str) -> float:
        """Return the change of the mean log-probability that results from `compute_shifts`."""
        return float((logsigmoid(self.log_odds + self.compute_shifts(arm)) - logsigmoid(self.log_odds)).mean())


def compute_log_odds(logits: Tensor, token_ids: Sequence[int]) -> Tensor:
    """Compute [token]: ln(p / (1 - p)) of each of `token_ids`, from its row of `logits` [token, vocabulary]."""
    indices = torch.tensor(token_ids, device=logits.device)[:, None]
    return logits.gather(1, indices)[:, 0] - logits.scatter(1, indices, -torch.inf).logsumexp(1)


def forecast_gains(target: AnswerPosition, gold: GoldEvidence) -> GainForecast:
    """Linearize the answer's log-odds in one vanilla pass, and insert each arm's keys and values of `gold`.

    Args:
        target: The document, the question, and the answer's tokens to score.
        gold: The evidence, of at least one span.

    Returns:
        The terms of each of `PREDICTED_ARMS`, on the CPU.

    Raises:
        InputError: The model is a hybrid or has no RoPE, a span is edited, or scores are hooked or biased.
    """
    answer_ids = target.answer_ids
    linearization = linearize_attention(
        target.document, target.build_suffix([]), answer_ids, lambda logits: compute_log_odds(logits, answer_ids).sum()
    )
    ranges_by_name = {arm: _locate_copies(target, gold, arm) for arm in _COPY_ARMS}
    ranges_by_name["original"], ranges_by_name["moved"] = _locate_moved_tokens(gold)
    key_terms = {name: linearization.compute_key_terms(ranges) for name, ranges in ranges_by_name.items()}

    terms = {arm: _insert_keys(key_terms[arm]) for arm in _COPY_ARMS}
    terms["moved"] = _replace_keys(key_terms["original"], key_terms["moved"])
    copy_bonuses = {
        arm: (key_terms[arm].log_weights - key_terms["duplicate"].log_weights)[..., 0] for arm in ("cached", "isolated")
    }
    return GainForecast(compute_log_odds(linearization.logits, answer_ids).cpu(), terms, copy_bonuses)


def _locate_copies(target: AnswerPosition, gold: GoldEvidence, arm: str) -> list[KeyRange]:
    """Return the copies of `arm`. One at the replay position keeps its distance from the question."""
    suffix = target.document.build_suffix(target.question, gold.build_intervention(arm).pool)
    offset = len(target.document.token_ids(target.question)) - len(suffix.ids)
    key_ranges = []
    for copy in suffix.copies:
        edit, index = get_copy_edit(suffix.ids[copy.start]), offset + copy.start
        assert edit is not None and edit.keys is not None
        position = index if edit.key_position is None else edit.key_position
        key_ranges.append(KeyRange(edit.keys, edit.token_count, position, index))
    return key_ranges


def _locate_moved_tokens(gold: GoldEvidence) -> tuple[list[KeyRange], list[KeyRange]]:
    """Return the gold tokens at their original positions, and at those of the arm `moved`."""
    cache = gold.document.prefill()
    originals, moved = [], []
    for edit in gold.build_intervention("moved").edits:
        start = int(edit.positions.start)
        originals.append(KeyRange(CacheSlice(cache, start), len(edit.positions), start, start))
        moved.append(originals[-1]._replace(position=start + (edit.shift or 0)))
    return originals, moved


def _insert_keys(inserted: KeyTerms) -> Tensor:
    """Return λ <dF/do, o_E - o>: the gate identity's integral from t = 0 to 1, with the queries and dF/do fixed."""
    return inserted.log_weights.sigmoid() * inserted.slopes


def _replace_keys(removed: KeyTerms, inserted: KeyTerms) -> Tensor:
    """Return <dF/do, o' - o>, where o' is the output with the keys `inserted` in place of the keys `removed`."""
    removed_weights, inserted_weights = removed.log_weights.double().exp(), inserted.log_weights.double().exp()
    # If a head attends to `removed` alone, the weight of the other keys is below the rounding of its log-sum-exp.
    other_weights = (1 - removed_weights).clamp(min=1e-2)
    changes = inserted_weights * inserted.slopes - removed_weights * removed.slopes
    return (changes / (other_weights + inserted_weights)).float()


@dataclass(frozen=True, kw_only=True)
class GainPrediction(LeadingTokensProbe):
    """Predicts the gain of replaying the gold evidence, with no replay pass."""

    name: str = "gain_prediction"
    recipe_options = ("heads",)
    metrics = (
        "vanilla_logprob",
        *(f"{arm}_prediction" for arm in PREDICTED_ARMS),
        *("cached_bonus", "isolated_bonus"),
    )
    axes: ClassVar = {
        "log_odds": ("answer_token",),
        **{f"{arm}_shift": ("answer_token",) for arm in PREDICTED_ARMS},
        "head_bonus": ("layer", "head"),
        "head_shift": ("layer", "head"),
    }

    def check_item(self, document: Document, item: Item) -> None:
        """Raise InputError if the model is a hybrid, or the prompt and the answer exceed the window."""
        if document.model.is_hybrid:
            raise InputError(
                f"{self.name} inserts keys and values, which the recurrent layers of {document.model.spec.model} do "
                "not read. Use a model with attention in every layer."
            )
        target, _ = self.build_target(document, item)
        document.check_context_length(len(target.build_suffix([])), answer_tokens=len(target.answer_ids) - 1)

    def __call__(self, document: Document, item: Item) -> Iterator[Measurement]:
        """Yield the uncalibrated prediction of each arm, and the copies' mean Δ in the head set."""
        if not item.evidence:
            yield skip_without_gold(self.label)
            return
        target, tags = self.build_target(document, item)
        forecast = forecast_gains(target, GoldEvidence(document, item, self.seed))

        metrics: dict[str, float | None] = {"vanilla_logprob": float(logsigmoid(forecast.log_odds).mean())}
        metrics |= {f"{arm}_prediction": forecast.compute_gain(arm) for arm in PREDICTED_ARMS}
        layers, heads = zip(*document.backbone.heads_for(self.recipe), strict=True)
        for arm, bonuses in forecast.copy_bonuses.items():
            metrics[f"{arm}_bonus"] = float(bonuses[list(layers), list(heads)].mean())
        arrays = {
            "log_odds": round_for_storage(forecast.log_odds),
            **{f"{arm}_shift": round_for_storage(forecast.compute_shifts(arm)) for arm in PREDICTED_ARMS},
            "head_bonus": round_for_storage(forecast.copy_bonuses["cached"], _STORED_DIGITS),
            "head_shift": round_for_storage(forecast.terms["cached"].sum(-1), _STORED_DIGITS),
        }
        yield Measurement(self.label, metrics, arrays, tags)
