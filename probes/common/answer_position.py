"""The answer position: the last position of the prompt, which predicts the answer's first token."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from probes.measure import Probe
from recontext.backbone import Backbone
from recontext.document import Document
from recontext.engine import HookedModel
from recontext.errors import InputError
from recontext.method.cues import NULL_QUERY
from recontext.text.evidence_copy import PoolEntry
from recontext.text.item import Item


def _require_no_thinking(model: HookedModel) -> None:
    if model.spec.thinking:
        raise InputError("thinking is on, but probes read the position that predicts the answer. Turn thinking off.")


@dataclass(frozen=True, kw_only=True)
class AnswerProbe(Probe):
    """Base class of probes that read the answer position."""

    def prepare(self, backbone: Backbone) -> Mapping[str, Any]:
        """Raise InputError if `backbone` is in thinking mode, and return the heads as `Measure.prepare` does."""
        _require_no_thinking(backbone)
        return super().prepare(backbone)


def split_answer_tokens(document: Document, answer: str) -> tuple[list[int], list[int]]:
    """Split the token ids of `answer` into its leading whitespace tokens and the rest.

    Many tokenizers encode " 1901" as a space and then digits, and the space carries no information about the answer.
    """
    ids = document.prompt.answer_ids(answer)
    for index, token_id in enumerate(ids):
        if document.model.tokens.decode([token_id]).strip():
            return ids[:index], ids[index:]
    raise InputError(f"The answer is empty ({answer!r}), so it has no token to probe. Give the item an answer.")


def build_control_questions(item: Item) -> dict[str, str]:
    """Build the control questions, by the prefix of their metrics: the null query, and any gold evidence, quoted."""
    questions = {"null_": NULL_QUERY}
    if item.evidence:
        questions["quoted_"] = " ".join(span.text for span in item.evidence)
    return questions


@dataclass(frozen=True)
class AnswerPosition:
    """A question and its answer, with the forward passes that read the answer position after different pools."""

    document: Document
    question: str
    leading_ids: list[int]
    """The answer's leading whitespace tokens. They are fed, so that the last position predicts `answer_ids[0]`."""
    answer_ids: list[int]

    @classmethod
    def from_item(cls, document: Document, item: Item) -> "AnswerPosition":
        """Create it for the item's first answer, or raise InputError in thinking mode or if that answer is empty."""
        _require_no_thinking(document.model)
        return cls(document, item.question, *split_answer_tokens(document, item.answers[0]))

    def build_suffix(self, pool: Sequence[PoolEntry]) -> list[int]:
        """Return the token ids after the document, with `pool`, up to the answer position."""
        return self.document.build_suffix(self.question, pool).ids + self.leading_ids

    def observe_pools(
        self, pools: Sequence[Sequence[PoolEntry]], hook_names: Collection[str] = ()
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the logits [pool, vocabulary] and the activations [pool, ...] at `hook_names`, on the CPU."""
        suffixes = [tuple(self.build_suffix(pool)) for pool in pools]
        distinct_suffixes = sorted(set(suffixes))  # equal prompts must give bit-identical results
        rows = [distinct_suffixes.index(suffix) for suffix in suffixes]
        observations = self.document.observe_suffixes(distinct_suffixes, hook_names=hook_names)
        logits = self.document.model.unembed(torch.cat([observation.states for observation in observations]))
        activations = {
            name: torch.cat([observation.activations[name] for observation in observations]).cpu()[rows]
            for name in hook_names
        }
        return logits.detach().cpu()[rows], activations

    def compute_residuals(self, pools: Sequence[Sequence[PoolEntry]]) -> Tensor:
        """Return the residual stream after each layer, [pool, layer, d_model]."""
        hook_names = [f"blocks.{layer}.hook_resid_post" for layer in range(self.document.model.cfg.n_layers)]
        _, activations = self.observe_pools(pools, hook_names)
        return torch.stack(list(activations.values()), dim=1)

    def compute_logprob(self, pool: Sequence[PoolEntry]) -> float:
        """Return the log-probability of the answer's first token after `pool`."""
        logits, _ = self.observe_pools([pool])
        return float(logits[0].log_softmax(-1)[self.answer_ids[0]])

    def compute_sequence_logprobs(self, pools: Sequence[Sequence[PoolEntry]]) -> list[float]:
        """Return `compute_logprob` for each of `pools`, in a batch in which a pool's index is its sequence index."""
        suffixes = [self.build_suffix(pool) for pool in pools]
        return self.document.compute_logprobs(suffixes, [self.answer_ids[:1]] * len(pools)).detach().cpu().tolist()


@dataclass(frozen=True, kw_only=True)
class LeadingTokensProbe(AnswerProbe):
    """Base class of probes that score the first tokens of an item's first answer."""

    answer_tokens: int = 16
    """The maximum number of an answer's first tokens that are scored. A record counts the rest in `unscored_tokens`."""

    def check_options(self) -> None:
        """Raise InputError if `answer_tokens` is below 1."""
        if self.answer_tokens < 1:
            raise InputError(f"answer_tokens must be at least 1, got {self.answer_tokens}.")

    def build_target(self, document: Document, item: Item) -> tuple[AnswerPosition, dict[str, int]]:
        """Return the answer position of `item` with only the scored tokens, and the tags of its records."""
        target = AnswerPosition.from_item(document, item)
        unscored_count = len(target.answer_ids) - self.answer_tokens
        tags = {"unscored_tokens": unscored_count} if unscored_count > 0 else {}
        return replace(target, answer_ids=target.answer_ids[: self.answer_tokens]), tags
