"""An additive bias on attention scores that, unlike a hook, does not need the whole score matrix in memory."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class ScoreBias:
    """Values that are added to every head's attention scores in `layers`, a few query rows at a time."""

    layers: Collection[int]
    positions: Tensor
    """Unique key positions in the prompt. A negative one counts from its end."""
    values: Tensor
    """One value for each position, or one for all."""
    last_rows: int
    """The number of query tokens, at the end of a pass, that the bias applies to."""

    def to_dense(self, length: int, device: torch.device) -> Tensor:
        """Return the bias as [position], for a prompt of `length` tokens. Later positions are ignored."""
        positions = self.positions.to(device)
        # Positions that the prompt has not reached go to an extra element, which is then dropped.
        positions = torch.where(positions < 0, positions + length, positions).clamp(max=length)
        dense = torch.zeros(length + 1, device=device).index_put_((positions,), self.values.to(device))
        return dense[:length]
