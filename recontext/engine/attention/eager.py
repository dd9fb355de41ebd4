"""Materialised attention scores over a whole prompt, for readouts, score biases, and hooks on scores or patterns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from recontext.engine.attention import kernels
from recontext.engine.attention.prefix_edits import PrefixEditor
from recontext.engine.attention.score_config import AttentionScoreConfig, build_mask
from recontext.engine.model.score_bias import ScoreBias


@dataclass(frozen=True)
class PromptKeys:
    """One layer's keys, [batch, group, slot, d_head], with everything else that determines its scores."""

    layer: int
    head_count: int
    prefix: Tensor | None
    suffix: Tensor
    score_config: AttentionScoreConfig
    biases: Sequence[ScoreBias] = ()
    score_offset: Tensor | None = None
    """Zeros [head, slot] that are added to the scores on `prefix`, to obtain the gradient of those scores."""
    slot_bias: Tensor | None = None
    """[head or 1, slot]: added to the scores on `suffix`."""
    editor: PrefixEditor | None = None
    sequence: int = 0
    row_slots: Tensor | None = None
    """[depth, depth]: the slots of `suffix` that the row at each depth attends to. None if slots equal depths."""
    heads: Sequence[int] | None = None
    """The query heads to which the keys are restricted. None stands for all."""

    @property
    def prefix_length(self) -> int:
        """The number of prefix positions."""
        return 0 if self.prefix is None else self.prefix.shape[2]

    @property
    def length(self) -> int:
        """The number of prompt positions."""
        return self.prefix_length + (self.suffix.shape[2] if self.row_slots is None else self.row_slots.shape[1])

    def restrict_to_heads(self, heads: Sequence[int], heads_per_group: int) -> "PromptKeys":
        """Return the keys with one group for each query head in `heads`."""
        groups = [head // heads_per_group for head in heads]
        score_config = self.score_config
        if score_config.sinks is not None:
            score_config = replace(score_config, sinks=select_heads(score_config.sinks[None], heads)[0])
        prefix = None if self.prefix is None else select_heads(self.prefix, groups)
        suffix = select_heads(self.suffix, groups)
        return replace(self, prefix=prefix, suffix=suffix, score_config=score_config, score_offset=None, heads=heads)

    def select_path(self, path: Tensor, sequence: int) -> "PromptKeys":
        """Restrict the keys to the suffix with the index `sequence`, whose slots are `path`."""
        slot_bias = None if self.slot_bias is None else self.slot_bias.index_select(1, path)
        suffix = self.suffix.index_select(2, path)
        return replace(self, suffix=suffix, slot_bias=slot_bias, sequence=sequence, row_slots=None)

    def compute_scores(self, query: Tensor, depths: Tensor) -> Tensor:
        """Compute float32 scores [batch, head, row, position] for the rows of one sequence. Masked scores are -inf.

        `depths` [row] holds each row's index in the suffix.
        """
        suffix_length = self.length - self.prefix_length
        scores = self._score_suffix(query, depths, suffix_length)
        if self.prefix is not None:
            scores = torch.cat([self._score_prefix(query, depths, self.prefix), scores], dim=-1)
        for bias in self.biases:
            is_biased_row = depths[:, None] >= suffix_length - bias.last_rows
            scores += torch.where(is_biased_row, bias.to_dense(self.length, query.device), 0.0)
        return scores

    def mix_values(self, pattern: Tensor, depths: Tensor, prefix_values: Tensor | None, values: Tensor) -> Tensor:
        """Weight the values by `pattern` [batch, head, row, position], and return [batch, head, row, d_head]."""
        weights = pattern[..., self.prefix_length :]
        if self.row_slots is not None:
            slots = self.row_slots[depths].expand_as(weights)
            weights = weights.new_zeros(*weights.shape[:3], values.shape[2]).scatter(3, slots, weights)
        z = kernels.mix_values(weights, values)
        if prefix_values is not None:
            z = z + kernels.mix_values(pattern[..., : self.prefix_length], prefix_values)
        return z.to(values.dtype)

    def _score_keys(self, query: Tensor, keys: Tensor) -> Tensor:
        return kernels.compute_scores(query, keys, self.score_config.scale, self.score_config.cap)

    def _score_suffix(self, query: Tensor, depths: Tensor, suffix_length: int) -> Tensor:
        scores = self._score_keys(query, self.suffix)
        if self.slot_bias is not None:
            scores = scores + self._select_bias_heads(self.slot_bias)[:, None]
        if self.row_slots is not None:
            scores = scores.gather(3, self.row_slots[depths].expand(*scores.shape[:2], -1, -1))
        key_depths = torch.arange(suffix_length, device=query.device)
        return scores.masked_fill(build_mask(depths, key_depths, self.score_config.window), -torch.inf)

    def _score_prefix(self, query: Tensor, depths: Tensor, prefix: Tensor) -> Tensor:
        scores = self._apply_span_edits(self._score_keys(query, prefix), query, prefix)
        if self.score_offset is not None:
            scores = scores + self.score_offset[:, None]
        if self.score_config.window is not None:
            key_depths = torch.arange(-self.prefix_length, 0, device=query.device)
            scores.masked_fill_(build_mask(depths, key_depths, self.score_config.window), -torch.inf)
        return scores

    def _apply_span_edits(self, scores: Tensor, query: Tensor, prefix: Tensor) -> Tensor:
        selection = self.editor.get_segment([self.sequence]) if self.editor else None
        if selection is None:
            return scores
        segment = selection[0]
        edited_scores = self._score_keys(query, segment.select_keys(self.layer, prefix))
        bias = self._select_bias_heads(segment.get_bias_table(self.layer, self.head_count)[0].to(query.device))
        return scores.index_copy(3, segment.positions.to(query.device), edited_scores + bias[:, None])

    def _select_bias_heads(self, bias: Tensor) -> Tensor:
        return bias if self.heads is None or len(bias) == 1 else select_heads(bias[None], self.heads)[0]


def select_heads(tensor: Tensor, heads: Sequence[int]) -> Tensor:
    """Select `heads` of `tensor` [batch, head, ...]. Indexing with a list would block on a host-to-device copy."""
    return torch.stack([tensor[:, head] for head in heads], dim=1)
