"""What the probe `mechanism` reads under one intervention: the answer's scores, attention on gold, and the reply."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from probes.common.answer_position import AnswerPosition
from probes.mechanism.arms import GoldEvidence, Intervention
from recontext.document import Document
from recontext.engine import GenerationState, Head, Observation, Readout, copy_to_device
from recontext.text.prompt import PromptSuffix

_MIN_MASS = torch.finfo(torch.float32).tiny
"""A head's attention on gold is at least this, so that its log-odds are finite outside a sliding window too."""


@dataclass(frozen=True)
class Trial:
    """One item under one intervention."""

    gold: GoldEvidence
    target: AnswerPosition
    """The question, and the tokens of the answer that are scored."""
    intervention: Intervention
    generates: bool


@dataclass(frozen=True)
class Reading:
    """The outputs of one `Trial`. All but `token_logprobs` and `reply` are at the position that predicts the answer."""

    token_logprobs: Tensor
    """[answer token]"""
    is_top_token: Tensor
    """[answer token]: whether it has the highest probability."""
    log_odds: Tensor
    """[attention layer, head]: the log-odds of the attention on the gold sentences and their copies."""
    residuals: Tensor
    """[layer, d_model]: the residual stream after each layer."""
    reply: GenerationState | None

    def select_log_odds(self, attention_layers: Sequence[int], heads: Sequence[Head]) -> Tensor:
        """Return `log_odds` [head] for `heads`. `attention_layers` lists the layer of each row."""
        return torch.stack([self.log_odds[attention_layers.index(layer), head] for layer, head in heads])


def run_trials(document: Document, trials: Sequence[Trial]) -> list[Reading]:
    """Read each of `trials`. Inside `share_kv_cache`, the replies reuse the tokens of the scoring pass."""
    readings: dict[int, Reading] = {}
    # Attention over an edited prefix is slower, so the trials without edits have their own batch.
    for has_edits in (False, True):
        batch = {index: trial for index, trial in enumerate(trials) if bool(trial.intervention.edits) == has_edits}
        readings.update(zip(batch, _run_batch(document, list(batch.values())), strict=True))
    return [readings[index] for index in range(len(trials))]


def _run_batch(document: Document, trials: Sequence[Trial]) -> list[Reading]:
    suffixes = document.build_suffixes([(trial.target.question, trial.intervention.pool) for trial in trials])
    hook_names = [f"blocks.{layer}.hook_resid_post" for layer in range(document.model.cfg.n_layers)]
    with ExitStack() as stack:
        for sequence, trial in enumerate(trials):
            for edit in trial.intervention.edits:
                stack.enter_context(document.edit_span(replace(edit, sequence=sequence)))
        prompts = [document.mark_sequence(suffix.ids, sequence) for sequence, suffix in enumerate(suffixes)]
        targets = [trial.target for trial in trials]
        observations = document.observe_suffixes(
            [
                [*ids, *target.leading_ids, *target.answer_ids[:-1]]
                for ids, target in zip(prompts, targets, strict=True)
            ],
            [len(target.answer_ids) for target in targets],
            hook_names,
            [_build_readout(trial, suffix) for trial, suffix in zip(trials, suffixes, strict=True)],
        )
        replies = {index: _create_reply(trial) for index, trial in enumerate(trials) if trial.generates}
        document.generate_replies([prompts[index] for index in replies], list(replies.values()))
    return [
        _build_reading(observation, target, hook_names, replies.get(index))
        for index, (observation, target) in enumerate(zip(observations, targets, strict=True))
    ]


def _create_reply(trial: Trial) -> GenerationState:
    document, item = trial.gold.document, trial.gold.item
    return GenerationState.from_model(
        document.model, item.max_new_tokens, item.stop_at_newline, trial.gold.seed, document.prompt.closing_mark
    )


def _build_readout(trial: Trial, suffix: PromptSuffix) -> Readout:
    """Request every head's log-odds on gold, at the position that predicts the answer's first token."""
    document = trial.gold.document
    model = document.model
    positions = list(trial.gold.positions)
    if trial.intervention.replays_gold:
        positions += [len(document.ids) + index for copy in suffix.copies for index in copy]
    reduce = partial(_compute_log_odds, copy_to_device(positions, model.device, torch.long))
    return Readout(model.all_heads, [{-len(trial.target.answer_ids): 1.0}], reduce)


def _compute_log_odds(positions: Tensor, attention: Tensor) -> Tensor:
    """Reduce `attention` [head, cue, position] to the log-odds of `positions`, [head, cue, 1]."""
    positions = positions.to(attention.device)
    gold_mass = attention.index_select(-1, positions).sum(-1, keepdim=True)
    other_mass = attention.index_fill(-1, positions, 0).sum(-1, keepdim=True)
    return gold_mass.clamp(min=_MIN_MASS).log() - other_mass.clamp(min=_MIN_MASS).log()


def _build_reading(
    observation: Observation, target: AnswerPosition, hook_names: Sequence[str], reply: GenerationState | None
) -> Reading:
    assert observation.attention is not None
    logprobs = observation.logits.detach().log_softmax(-1)
    answer_ids = copy_to_device(target.answer_ids, logprobs.device)
    return Reading(
        token_logprobs=logprobs.gather(1, answer_ids[:, None])[:, 0].cpu(),
        is_top_token=(logprobs.argmax(-1) == answer_ids).cpu(),
        log_odds=observation.attention.cpu().view(-1, observation.model.cfg.n_heads),
        residuals=torch.stack([observation.activations[name][0].detach().float().cpu() for name in hook_names]),
        reply=reply,
    )
