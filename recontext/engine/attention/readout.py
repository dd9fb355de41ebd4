"""Attention rows of a few tokens and heads, reduced to weighted sums as they are computed."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from recontext.engine.attention import kernels
from recontext.engine.attention.eager import PromptKeys, select_heads
from recontext.engine.hardware.devices import copy_to_device
from recontext.engine.model.spec import Head

Cue = dict[int, float]
"""Weights of suffix tokens, by negative index: -1 is the last token."""


def build_decayed_cue(tokens: Sequence[int], decay: float) -> Cue:
    """Build the cue that equals the recurrence r = normalise(a(t) + decay * r), where each a(t) sums to 1.

    Args:
        tokens: Negative indices into the suffix, oldest first.
        decay: The factor on the previous r.

    Returns:
        A weight for each of `tokens`. The weights sum to 1.
    """
    retention = decay / (1 + decay)
    return {
        token: retention ** (len(tokens) - 1 - index) * (1 - retention if index else 1)
        for index, token in enumerate(tokens)
    }


def build_uniform_cue(tokens: Sequence[int]) -> Cue:
    """Build the cue that averages `tokens`, which are negative indices into the suffix."""
    return {token: 1 / len(tokens) for token in tokens}


@dataclass(frozen=True)
class Readout:
    """A request for the attention of one suffix. The result is float32 [head, cue, position], with the heads sorted.

    Attributes:
        heads: The (layer, head) pairs to read.
        cues: The weighted sums of attention rows to compute.
        reduce: A function that is applied to each layer's [head, cue, position] on the device, to save memory.
        mean: Whether to average over the heads, which gives [cue, position].
    """

    heads: Iterable[Head]
    cues: Sequence[Cue]
    reduce: Callable[[Tensor], Tensor] | None = None
    mean: bool = False

    @property
    def tokens(self) -> list[int]:
        """The sorted indices of the tokens that occur in any cue."""
        return sorted({token for cue in self.cues for token in cue})

    @property
    def last_layer(self) -> int:
        """The deepest layer of `heads`."""
        return max(layer for layer, _ in self.heads)


class ReadoutCollector:
    """Accumulates the result of one `Readout` during a forward pass."""

    def __init__(
        self, readout: Readout, path: Sequence[int], cue_rows: Sequence[int], device: torch.device, sequence: int = 0
    ) -> None:
        """Read the suffix `sequence`, whose slots are `path`. `cue_rows` holds the row of each of `readout.tokens`."""
        self._readout = readout
        self._sequence = sequence
        self.heads_by_layer: dict[int, list[int]] = defaultdict(list)
        for layer, head in sorted(readout.heads):
            self.heads_by_layer[layer].append(head)
        tokens = readout.tokens
        self._path = copy_to_device(list(path), device)
        self._depths = copy_to_device([len(path) + token for token in tokens], device)
        self._rows = copy_to_device(cue_rows, device)
        cue_weights = [[cue.get(token, 0.0) for token in tokens] for cue in readout.cues]
        self._weights = copy_to_device(cue_weights, device, torch.float32)
        self._layer_results: list[Tensor] = []

    def get_result(self) -> Tensor:
        """Return the readout, on the device of the first layer that was read."""
        attention = torch.cat([result.to(self._layer_results[0].device) for result in self._layer_results])
        if self._readout.mean:
            return attention[0] / sum(map(len, self.heads_by_layer.values()))
        return attention

    def read_pattern(self, layer: int, pattern: Tensor) -> None:
        """Read `layer` from a `pattern` that was materialised for a hook, so that the hook's edits are included."""
        rows = pattern.detach().index_select(2, self._rows.to(pattern.device))
        weights = self._weights.to(pattern.device)
        self._add_layer_result(weights @ select_heads(rows, self.heads_by_layer[layer])[0].float())

    def compute_layer(self, query: Tensor, keys: PromptKeys) -> None:
        """Compute one layer's result. `query` and `keys` hold only this readout's heads, for all rows of the pass."""
        path, rows, depths, weights = (
            tensor.to(query.device) for tensor in (self._path, self._rows, self._depths, self._weights)
        )
        query = query.index_select(2, rows)
        keys = keys.select_path(path, self._sequence)
        band_height = kernels.get_band_height(query, keys.length)
        bands = zip(query.split(band_height, 2), depths.split(band_height), weights.split(band_height, 1), strict=True)
        total = None
        for band_query, band_depths, band_weights in bands:
            band_sum = band_weights @ keys.score_config.compute_pattern(keys.compute_scores(band_query, band_depths))[0]
            total = band_sum if total is None else total + band_sum
        assert total is not None
        self._add_layer_result(total)

    def _add_layer_result(self, attention: Tensor) -> None:
        if self._readout.reduce is not None:
            attention = self._readout.reduce(attention)
        if not self._readout.mean:
            self._layer_results.append(attention)
        elif self._layer_results:
            self._layer_results[0] += attention.sum(0).to(self._layer_results[0].device)
        else:
            self._layer_results.append(attention.sum(0, keepdim=True))


def compute_layer_readouts(collectors: Sequence[ReadoutCollector], layer: int, query: Tensor, keys: PromptKeys) -> None:
    """Compute `layer` of each collector. Collectors with the same heads share one copy of those heads' keys."""
    collectors_by_heads = defaultdict(list)
    for collector in collectors:
        collectors_by_heads[tuple(collector.heads_by_layer[layer])].append(collector)
    heads_per_group = query.shape[1] // keys.suffix.shape[1]
    for heads, head_collectors in collectors_by_heads.items():
        is_subset = len(heads) < query.shape[1]
        head_query = select_heads(query, heads) if is_subset else query
        head_keys = keys.restrict_to_heads(heads, heads_per_group) if is_subset else keys
        with torch.no_grad():
            for collector in head_collectors:
                collector.compute_layer(head_query, head_keys)
