"""The scale, soft cap, sinks and window of one attention layer. Positions are relative to the end of the prefix."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recontext.engine.attention.kernels import PartialAttention
from recontext.engine.model.submodules import AttentionSubmodules


class AttentionWindow(NamedTuple):
    """A sliding or chunked window, in which a token attends to at most `size` tokens, including itself."""

    size: int
    chunk_origin: int | None = None
    """For chunked attention, the prefix length. A token then attends only within its chunk of `size` tokens."""

    def covers_range(self, start: int, stop: int) -> bool:
        """Return whether the token at `stop - 1` attends to every position from `start` on."""
        if self.chunk_origin is None:
            return stop - start <= self.size
        return (self.chunk_origin + start) // self.size == (self.chunk_origin + stop - 1) // self.size


def build_mask(row_positions: Tensor, key_positions: Tensor, window: AttentionWindow | None) -> Tensor:
    """Build the mask [..., row, slot] from positions [..., row] and [..., slot]. It is True at masked keys."""
    distance = row_positions[..., :, None] - key_positions[..., None, :]
    if window is None:
        return distance < 0
    size, chunk_origin = window
    visible_count = size if chunk_origin is None else (row_positions[..., :, None] + chunk_origin) % size + 1
    return (distance < 0) | (distance >= visible_count)


@dataclass(frozen=True)
class AttentionScoreConfig:
    """The parameters with which one layer turns query-key products into an attention pattern."""

    scale: float
    window: AttentionWindow | None = None
    cap: float | None = None
    """Scores become `cap * tanh(score / cap)`, as in Gemma 2."""
    sinks: Tensor | None = None
    """[head]: the score of one additional key whose value is zero, as in gpt-oss."""

    @classmethod
    def from_options(
        cls, options: Mapping[str, Any], submodules: AttentionSubmodules, prefix_length: int
    ) -> "AttentionScoreConfig":
        """Build the config from the keyword `options` that a Hugging Face layer passes to its attention function."""
        if options.get("position_bias") is not None:
            raise NotImplementedError("its attention has a position bias")
        window = None
        if submodules.chunk:
            window = AttentionWindow(submodules.chunk, prefix_length)
        elif size := options.get("sliding_window") or submodules.window:
            window = AttentionWindow(size)
        scale = options.get("scaling") or submodules.d_head**-0.5
        return cls(scale, window, options.get("softcap"), options.get("s_aux"))

    def apply_temperature(self, temperature: float) -> "AttentionScoreConfig":
        """Return a config that divides every score by `temperature`."""
        if temperature == 1 and self.sinks is None:
            return self
        cap = None if self.cap is None else self.cap / temperature
        sinks = None if self.sinks is None else self.sinks.float() / temperature
        return AttentionScoreConfig(self.scale / temperature, self.window, cap, sinks)

    def compute_pattern(self, scores: Tensor) -> Tensor:
        """Compute the softmax of `scores` [batch, head, row, position]. A row sums to 1 minus its sink's weight."""
        if self.sinks is None:
            return _compute_masked_softmax(scores)
        sinks = self.sinks[:, None, None].expand(*scores.shape[:3], 1)
        return torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]

    def apply_sinks(self, attention: PartialAttention) -> Tensor:
        """Return the output [batch, head, row, d_head] of `attention`, which must cover all keys but the sinks."""
        if self.sinks is None:
            return attention.z
        return attention.z * torch.sigmoid(attention.log_mass - self.sinks[:, None])[..., None].to(attention.z.dtype)


def _compute_masked_softmax(scores: Tensor) -> Tensor:
    """Compute a softmax in which a fully masked row is zero, as in TransformerLens. Any other NaN is preserved."""
    is_fully_masked = scores.amax(-1, keepdim=True) == -torch.inf
    if scores.requires_grad:
        return scores.masked_fill(is_fully_masked, 0.0).softmax(-1).masked_fill(is_fully_masked, 0.0)
    return scores.softmax(-1).masked_fill_(is_fully_masked, 0.0)
