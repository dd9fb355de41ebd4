"""One forward pass through the Hugging Face model, with the engine's attention in place of the model's."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint
from transformers import AttentionInterface

from recontext.engine.attention.eager import PromptKeys
from recontext.engine.attention.fused import AttentionObserver, attend_biased_segments, attend_fused
from recontext.engine.attention.prefix_edits import PrefixEditor
from recontext.engine.attention.readout import ReadoutCollector, compute_layer_readouts
from recontext.engine.attention.score_config import AttentionScoreConfig
from recontext.engine.attention.segment_layout import SegmentLayout
from recontext.engine.cache import recurrent_state
from recontext.engine.cache.distance_compression import DistanceCompression
from recontext.engine.cache.kv_cache import KVCache, KVWriteBuffer
from recontext.engine.cache.rotary import RotaryLayouts
from recontext.engine.forward import model_patches
from recontext.engine.forward.hook_registration import HookRegistrar
from recontext.engine.hardware.devices import check_no_autocast, copy_to_device, explain_out_of_memory, require_memory
from recontext.engine.model.hook_points import SCORE_POINTS
from recontext.engine.model.hooked_model import HookedModel
from recontext.engine.model.score_bias import ScoreBias
from recontext.errors import InputError

Phase = Literal["document", "readout", "answer", "decode"]
_active_pass: ContextVar["ForwardPass"] = ContextVar("recontext_pass")


class _EarlyExit(Exception):
    """Unwinds the Hugging Face forward pass once no deeper module is needed."""


def _dispatch_attention(_: nn.Module, query: Tensor, key: Tensor, value: Tensor, *mask: Any, **options: Any) -> Any:
    return _active_pass.get().attend_layer(query, key, value, options), None


AttentionInterface.register("recontext", _dispatch_attention)


def has_score_points(hook_names: Iterable[str]) -> bool:
    """Return whether `hook_names` includes attention scores or patterns, which have to be materialised."""
    return any(name.endswith(SCORE_POINTS) for name in hook_names)


@dataclass(frozen=True)
class PassConfig:
    """The settings that all passes of one call share, so that no decoding step has to look up the user's hooks."""

    model: HookedModel
    prefix: KVCache
    temperature: float
    """The divisor of every attention score."""
    round_number: int
    hooked_points: set[str]
    biases: tuple[ScoreBias, ...]
    records_gradients: bool
    score_offsets: Sequence[Tensor] = ()
    """For each layer, zeros [head, position] whose gradient is that of the scores on the prefix."""
    slot_score_offsets: Sequence[Tensor] = ()
    """As `score_offsets`, for the suffix: zeros [head, slot], with at least as many slots as a pass has."""
    prefill_length: int = 0
    """During a prefill, the length of the whole prefix."""
    editor: PrefixEditor | None = None
    """The moved and biased spans of the prefix."""
    compression: DistanceCompression | None = None
    """Rotates the prefix's distant keys, one layer at a time."""
    get_rotary_layouts: Callable[[], RotaryLayouts] = dict
    """Called only if a key has to be rotated, since that is an error for some models."""
    on_layer: Callable[[int], object] | None = None
    """Called in each layer with the number of layers that the pass has reached, to report progress."""
    attention_observer: AttentionObserver | None = None
    """Receives each layer's keys, queries and fused attention, before any sinks. Score hooks and biases bypass it."""

    @classmethod
    def from_model(
        cls, model: HookedModel, prefix: KVCache | None = None, temperature: float = 1.0, round_number: int = 0
    ) -> "PassConfig":
        """Build the config from the hooks, score biases and gradient mode that are active on `model`."""
        check_no_autocast(model.device)
        return cls(
            model,
            prefix or KVCache(),
            temperature,
            round_number,
            hooked_points=model.get_hooked_points(),
            biases=model.score_biases,
            records_gradients=model.needs_gradients(),
        )

    @property
    def has_user_hooks(self) -> bool:
        """Whether hooks, score biases or gradients are active."""
        return bool(self.hooked_points or self.biases or self.records_gradients)


@dataclass
class ForwardPass:
    """One call of the Hugging Face model over the rows of `layout`. An instance runs once."""

    config: PassConfig
    layout: SegmentLayout
    phase: Phase
    buffer: KVWriteBuffer = field(default_factory=KVWriteBuffer)
    output_rows: Tensor | None = None
    """The rows whose final states and recorded activations are returned. None stands for all."""
    collectors: Sequence[ReadoutCollector] = ()
    recorded_points: Collection[str] = ()
    """The hook points to record in `activations`. Recording changes no value, so sequences can still share a pass."""
    last_layer: int | None = None
    """The pass stops after this layer's keys and readouts, unless user hooks are active."""
    activation_edits: Mapping[str, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    """The engine's edits by hook point, which are applied before user hooks."""
    segment_biases: Sequence[Sequence[ScoreBias]] = ()
    """The score biases of each segment, in a batch of whole sequences that has no score hook or bias in `config`."""
    activations: dict[str, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._model = self.config.model
        self._active_points = {*self.config.hooked_points, *self.recorded_points, *self.activation_edits}
        self._unvisited_points = set(self._active_points)
        self._remaining_layers = iter(self._model.attention_layers)
        self._final_states = torch.empty(0)
        self._layer_count = 0
        self._gate_bias: Tensor | None = None
        if self.config.hooked_points:
            self.last_layer = None

    def run(self, tokens: Tensor) -> Tensor:
        """Run `tokens` [batch, row], and return the float32 states after the final norm, [batch, row, d_model].

        The result is empty if the pass stops at `last_layer`.
        """
        self._check_activation_memory(len(tokens))
        self._positions = self.config.prefix.length + self.layout.depths
        with torch.set_grad_enabled(self.config.records_gradients), explain_out_of_memory(), ExitStack() as cleanup:
            self._patch_model(cleanup)
            with suppress(_EarlyExit):
                self._model.model(input_ids=tokens, position_ids=self._positions.expand_as(tokens), use_cache=False)
        if self._unvisited_points:
            name = min(self._unvisited_points)
            raise InputError(f"The hook on {name} could not run: the model never reached its module.")
        return self._final_states

    def attend_layer(self, query: Tensor, key: Tensor, value: Tensor, options: Mapping[str, Any]) -> Tensor:
        """Compute the next layer's attention: [batch, head, row, d_head] -> [batch, row, head, d_head]."""
        layer = next(self._remaining_layers, None)
        if layer is None:
            raise NotImplementedError("a layer attends more than once")
        prefix, points = self.config.prefix, self._model.layers[layer].attn
        if self._active_points and hasattr(points, "hook_rot_q"):
            query = self._visit_point(points.hook_rot_q, query.transpose(1, 2)).transpose(1, 2)
            key = self._visit_point(points.hook_rot_k, key.transpose(1, 2)).transpose(1, 2)
        key, value = self.buffer.append_layer(layer, key, value)
        prefix_keys, prefix_values = (prefix.keys[layer], prefix.values[layer]) if prefix.length else (None, None)
        if self.config.compression and prefix_keys is not None:
            prefix_keys = self.config.compression.rotate_keys(layer, prefix_keys)
        score_config = AttentionScoreConfig.from_options(options, points.parts, prefix.length)
        keys = self._describe_keys(layer, prefix_keys, key, score_config.apply_temperature(self.config.temperature))
        collectors = [collector for collector in self.collectors if layer in collector.heads_by_layer]

        if self._has_score_hooks(layer):
            depths = self.layout.to_device(query.device).depths
            # The scores are not bound to a name, so that they are freed before the pattern's hooks run.
            pattern = keys.score_config.compute_pattern(
                self._visit_point(points.hook_attn_scores, keys.compute_scores(query, depths))
            )
            pattern = self._visit_point(points.hook_pattern, pattern)
            for collector in collectors:
                collector.read_pattern(layer, pattern)
            z = keys.mix_values(pattern, depths, prefix_values, value)
        else:
            compute_layer_readouts(collectors, layer, query, keys)
            if layer == self.last_layer:
                raise _EarlyExit
            if any(self.segment_biases):
                z = attend_biased_segments(query, keys, prefix_values, value, self.layout, self.segment_biases)
            else:
                z = attend_fused(query, keys, prefix_values, value, self.layout, self.config.attention_observer)
        self._count_layer()
        return z.transpose(1, 2).contiguous()

    def _patch_model(self, cleanup: ExitStack) -> None:
        """Patch the Hugging Face model for this pass, until `cleanup` exits."""
        model, config = self._model, self.config
        cleanup.callback(self._record_work)
        cleanup.callback(_active_pass.reset, _active_pass.set(self))
        cleanup.enter_context(torch.compiler.set_stance("force_eager"))  # Compiled code would skip the torch hooks.
        model_patches.set_attribute(cleanup, model.model.config.get_text_config(), "_attn_implementation", "recontext")
        model_patches.fuse_norms(cleanup, model, is_decoding=self.phase == "decode")
        model_patches.patch_position_ids(cleanup, model, self._positions)
        model_patches.patch_recurrent_layers(cleanup, model, self._run_recurrent_layer)
        model_patches.pin_longrope_factors(cleanup, model, max(config.prefill_length, config.prefix.length))
        if config.records_gradients:
            model_patches.record_gradients(cleanup, model)
        else:
            model_patches.patch_delta_rule(cleanup, model)
            model_patches.chunk_mlps(cleanup, model, self.layout.row_count, self._active_points)
        if self._active_points:
            HookRegistrar(cleanup, self._active_points, self._visit_point, self.layout.row_count).register_model(model)
        cleanup.enter_context(model.parts.final_norm.register_forward_pre_hook(self._apply_final_norm))

    def _count_layer(self) -> None:
        self._layer_count += 1
        if self.config.on_layer is not None:
            self.config.on_layer(self._layer_count)

    def _record_work(self) -> None:
        self._model.token_layer_count += self._layer_count * self.layout.row_count

    def _check_activation_memory(self, batch_size: int) -> None:
        """Check that twice the largest hooked activation fits: it coexists with its input or its output."""
        if not self._active_points:
            return
        model, row_count = self._model, self.layout.row_count
        key_count = self.config.prefix.length + max(self.layout.lengths)
        byte_counts = {
            name: model.hook_dict[name].count_bytes(row_count, key_count, model.model.dtype)
            for name in sorted(self._active_points)
        }
        name = max(byte_counts, key=byte_counts.__getitem__)
        description = f"The activations of {row_count} tokens over {key_count}, for the hook on {name},"
        remedy = "Use fewer tokens, or a smaller hook point: hook_z for hook_result, block_attention for scores."
        require_memory(2 * batch_size * byte_counts[name], model.device, description, remedy)

    def _apply_final_norm(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        """Compute the final norm in float32 in place of the model's, and end the pass."""
        norm, residual = self._model.ln_final, inputs[0]
        if self._active_points & {norm.hook_scale.name, norm.hook_normalized.name}:
            self._final_states = self._select_output_rows(norm(residual, self._visit_point))
        else:
            self._final_states = norm(self._select_output_rows(residual))
        raise _EarlyExit

    def _select_output_rows(self, tensor: Tensor) -> Tensor:
        return tensor if self.output_rows is None else tensor.index_select(1, self.output_rows.to(tensor.device))

    def _visit_point(self, point: HookPoint, activation: Tensor) -> Tensor:
        """Apply the engine's edit and the user's hooks at `point` to `activation`, and record the result."""
        config = self.config
        self._unvisited_points.discard(point.name)
        if point.name in self.activation_edits:
            activation = self.activation_edits[point.name](activation)
        if point.name in config.hooked_points:
            sequences = self.layout.repeat_by_row(self.layout.sequences)
            if len(activation) > 1:  # A plain pass holds its sequences on the batch axis.
                sequences = sequences + torch.arange(len(activation), device=sequences.device)[:, None]
            point.ctx.update(positions=self._positions, sequence=sequences, phase=self.phase, round=config.round_number)
            # A hook may write in place, which would corrupt a tensor that is saved for the backward pass.
            activation = point(activation.clone() if config.records_gradients else activation).to(activation)
        if point.name in self.recorded_points:
            by_row = activation.transpose(1, 2) if point.name.endswith(SCORE_POINTS) else activation
            self.activations[point.name] = self._select_output_rows(by_row)[0].detach()
        return activation

    def _run_recurrent_layer(self, run_mixer: recurrent_state.MixerCall, layer: int, inputs: Tensor) -> Tensor:
        self._count_layer()
        segment_count = len(self.layout.lengths)
        return recurrent_state.run_recurrent_layer(
            run_mixer, layer, inputs, self.buffer, self.config.prefix, segment_count
        )

    def _has_score_hooks(self, layer: int) -> bool:
        points = self._model.layers[layer].attn
        return bool(self._active_points & {points.hook_attn_scores.name, points.hook_pattern.name})

    def _describe_keys(
        self, layer: int, prefix_keys: Tensor | None, suffix_keys: Tensor, score_config: AttentionScoreConfig
    ) -> PromptKeys:
        """Collect everything that determines the scores of `layer`."""
        config, slot_count, device = self.config, suffix_keys.shape[2], suffix_keys.device
        biases = [bias for bias in config.biases if layer in bias.layers]
        slot_bias = config.slot_score_offsets[layer][:, :slot_count] if config.slot_score_offsets else None
        if self.buffer.slot_biases:
            gate_bias = self._get_gate_bias(slot_count).to(device)
            slot_bias = gate_bias if slot_bias is None else gate_bias + slot_bias
        has_copy_slots = slot_count > max(self.layout.lengths)
        needs_row_slots = has_copy_slots and (biases or self._has_score_hooks(layer))
        return PromptKeys(
            layer,
            self._model.cfg.n_heads,
            prefix_keys,
            suffix_keys,
            score_config,
            biases,
            score_offset=config.score_offsets[layer] if config.score_offsets else None,
            slot_bias=slot_bias,
            editor=config.editor,
            sequence=self.layout.sequences[0],
            row_slots=self.layout.to_device(device).get_row_slots() if needs_row_slots else None,
        )

    def _get_gate_bias(self, slot_count: int) -> Tensor:
        """Return the buffer's slot biases as [1, slot]. All layers share the tensor."""
        if self._gate_bias is None:
            bias = torch.zeros(1, slot_count)
            bias[0, list(self.buffer.slot_biases)] = torch.tensor(list(self.buffer.slot_biases.values()))
            self._gate_bias = copy_to_device(bias, self._model.device)
        return self._gate_bias
