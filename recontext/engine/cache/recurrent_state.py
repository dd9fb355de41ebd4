"""Recurrent layers of hybrid models: the Hugging Face mixer resumes from a snapshot of its state."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from recontext.engine.cache.kv_cache import KVCache, KVWriteBuffer, RecurrentSnapshot
from recontext.engine.cache.recurrence_plan import NO_ROW, RecurrencePlan
from recontext.engine.hardware.batch_limits import get_batch_limits

MixerCall = Callable[[Tensor, Any], Tensor]
"""A Hugging Face mixer, as a function of its input rows and a Hugging Face cache."""


class _SnapshotCacheLayer(LinearAttentionLayer):
    """A mixer's cache layer that never writes in place, which would corrupt tensors saved for a backward pass."""

    def __init__(self, states: RecurrentSnapshot) -> None:
        super().__init__()
        self.activate_past_recording()
        if "conv" in states:
            self.update_conv_state(states["conv"])
        self.recurrent_states[0] = states.get("recurrent")

    def update_conv_state(self, conv_states: Tensor, state_idx: int = 0, *args: Any, **options: Any) -> Tensor:
        self._kernel_size = options.get("conv_kernel_size")
        return super().update_conv_state(conv_states, state_idx, *args, **options)

    def update_recurrent_state(self, recurrent_states: Tensor, state_idx: int = 0, **_: Any) -> Tensor:
        self.recurrent_states[state_idx] = recurrent_states
        return recurrent_states

    def create_snapshot(self) -> RecurrentSnapshot:
        """Return the current state, with only the convolution inputs that later tokens need."""
        conv, recurrent = self.conv_states[0], self.recurrent_states[0]
        assert conv is not None and self._kernel_size
        # Negative padding crops. A sequence that is shorter than the kernel gets the zeros that the convolution adds.
        snapshot = {"conv": torch.nn.functional.pad(conv, (self._kernel_size - conv.shape[-1], 0))}
        if recurrent is not None:
            snapshot["recurrent"] = recurrent
        return snapshot


def _concatenate_snapshots(snapshots: Sequence[RecurrentSnapshot]) -> RecurrentSnapshot:
    return {name: torch.cat([snapshot[name] for snapshot in snapshots]) for name in snapshots[0]} if snapshots else {}


def _run_sequences(
    run_mixer: MixerCall, layer: int, sequences: Tensor, snapshot: RecurrentSnapshot
) -> tuple[Tensor, RecurrentSnapshot]:
    """Run `sequences` [sequence, row, d_model] from `snapshot`, which a kernel may overwrite."""
    cache_layer = _SnapshotCacheLayer(snapshot)
    cache = transformers.Cache(layers=[cache_layer] * (layer + 1))
    outputs = []
    # Chunking bounds memory, since the mixer holds many float32 tensors for each row.
    for chunk in sequences.split(get_batch_limits(sequences.device).mlp_rows, dim=1):
        outputs.append(run_mixer(chunk, cache))
        snapshot = cache_layer.create_snapshot()
        cache_layer.conv_states[0] = snapshot["conv"]
    return torch.cat(outputs, dim=1), snapshot


def _run_equal_sequences(
    run_mixer: MixerCall,
    layer: int,
    inputs: Tensor,
    snapshot: RecurrentSnapshot,
    sequence_count: int,
    may_overwrite: bool,
) -> tuple[Tensor, RecurrentSnapshot]:
    """Run the mixer of `layer` on `inputs` [batch, row, d_model], and return its output and its new states.

    The rows are `sequence_count` sequences of equal length, and `snapshot` has a state for each, or none. It is
    copied unless `may_overwrite` is set.
    """
    sequences = inputs.unflatten(1, (sequence_count, -1)).flatten(0, 1)
    states = snapshot if may_overwrite else _concatenate_snapshots([snapshot])
    output, next_snapshot = _run_sequences(run_mixer, layer, sequences, states)
    return output.view(inputs.shape), next_snapshot


def _run_planned_calls(
    run_mixer: MixerCall, layer: int, inputs: Tensor, snapshot: RecurrentSnapshot, plan: RecurrencePlan
) -> tuple[Tensor, RecurrentSnapshot]:
    """Run the mixer of `layer` on the tree of rows `inputs` [1, row, d_model], whose roots follow `snapshot`.

    Returns:
        The output, and the states after `plan.retained_rows`.
    """
    snapshots_by_row = {NO_ROW: snapshot}
    outputs_by_row = {}
    for runs in plan.calls:
        sequences = torch.cat([inputs[:, run.start : run.stop] for run in runs])
        parent_states = _concatenate_snapshots([snapshots_by_row[run.parent_row] for run in runs])
        output, states = _run_sequences(run_mixer, layer, sequences, parent_states)
        for index, run in enumerate(runs):
            outputs_by_row[run.start] = output[index]
            snapshots_by_row[run.stop - 1] = {name: state[index : index + 1] for name, state in states.items()}
    output = torch.cat([outputs_by_row[row] for row in sorted(outputs_by_row)])[None]
    return output, _concatenate_snapshots([snapshots_by_row[row] for row in plan.retained_rows])


def run_recurrent_layer(
    run_mixer: MixerCall, layer: int, inputs: Tensor, buffer: KVWriteBuffer, prefix: KVCache, segment_count: int
) -> Tensor:
    """Run the mixer of `layer` from its states in `buffer`, or else in `prefix`, and write the new ones to `buffer`.

    If `buffer` has no plan, each of the pass's `segment_count` segments continues one of those states.
    """
    snapshot = buffer.snapshots.get(layer) or prefix.snapshots.get(layer, {})
    if buffer.recurrence_plan is None:
        output, states = _run_equal_sequences(run_mixer, layer, inputs, snapshot, segment_count, buffer.owns_snapshots)
    else:
        output, states = _run_planned_calls(run_mixer, layer, inputs, snapshot, buffer.recurrence_plan)
    buffer.snapshots[layer] = states
    return output
