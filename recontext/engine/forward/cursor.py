"""Token-by-token decoding of one sequence, under the caller's control."""

from dataclasses import dataclass, replace

from torch import Tensor

from recontext.engine.attention.readout import Readout, ReadoutCollector
from recontext.engine.attention.segment_layout import SegmentLayout
from recontext.engine.cache.kv_cache import KVCache
from recontext.engine.forward.forward_pass import ForwardPass, PassConfig
from recontext.engine.model.score_bias import ScoreBias


@dataclass(frozen=True)
class DecodingCursor:
    """An immutable position at the end of one suffix, for methods that intervene at each decoding step."""

    _config: PassConfig
    _cache: KVCache
    final_state: Tensor
    """Float32 [1, d_model] at the last token, after the final norm."""
    _sequence: int = 0

    def peek_attention(self, token: Tensor, readout: Readout) -> Tensor:
        """Return the result of `readout`, on the device, as if `token` [1] were appended."""
        model = self._config.model
        forward_pass, _ = self._create_pass(self._config)
        collector = ReadoutCollector(readout, range(self._cache.length + 1), [0], model.device, self._sequence)
        forward_pass.collectors = [collector]
        forward_pass.last_layer = None if self._config.hooked_points else readout.last_layer
        forward_pass.run(token[None])
        return collector.get_result()

    def append_token(self, token: Tensor, bias: ScoreBias | None = None) -> "DecodingCursor":
        """Return a new cursor after `token` [1], whose attention scores are computed with `bias`."""
        config = replace(self._config, biases=(*self._config.biases, bias)) if bias else self._config
        forward_pass, cache = self._create_pass(config)
        return DecodingCursor(self._config, cache, forward_pass.run(token[None])[0], self._sequence)

    def _create_pass(self, config: PassConfig) -> tuple[ForwardPass, KVCache]:
        """Create the pass of the next token, and the cache that it will fill."""
        cache, buffer = self._cache.create_extension(1)
        layout = SegmentLayout.from_sequence(self._cache.length, 1, config.model.device, self._sequence)
        return ForwardPass(config, layout, "decode", buffer), cache
