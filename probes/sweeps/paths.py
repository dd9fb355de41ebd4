"""Path patching from each head to the queries, keys or values of later heads.

For each sender, a first pass patches its output and holds the components after it at their unpatched outputs, which
gives the receivers' inputs. A second pass patches only those inputs, and recomputes everything after them.
"""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
from torch import Tensor

from probes.sweeps.activations import SweepResult, count_part_heads
from probes.sweeps.prompts import Asked, TokenSelection, create_aligned_runners, is_integer
from recontext.engine import Head, HookedModel, Patch, PatchPoint
from recontext.errors import InputError


def patch_paths(
    asked: Asked,
    source: Asked,
    answer: str,
    receivers: Sequence[Head],
    part: Literal["q", "k", "v"] = "q",
    last: int | None = None,
    *,
    at: TokenSelection | None = None,
    source_at: TokenSelection | None = None,
    through_mlps: bool = False,
) -> SweepResult:
    """Patch each head's output from `source` in turn, only on its path to the input `part` of `receivers`.

    Args:
        asked: The prompt to edit.
        source: The prompt that supplies the senders' outputs, as in `patch_heads`.
        answer: The answer to score.
        receivers: The (layer, query head) pairs that read the patched output together.
        part: `q`, `k` or `v`. A key or a value is that of the receiver's group, so the group's other heads read it too.
        last: The number of the prompt's last tokens to edit, besides the answer's. Defaults to the shorter suffix.
        at: The tokens to edit, instead of `last`, as in `patch_heads`.
        source_at: The tokens of `source` to read, as in `patch_heads`.
        through_mlps: Whether the path includes the MLPs between a sender and a receiver. It never includes a head.

    Returns:
        The unedited log-probability, and effects [sender's layer, sender's head]. They are zero from the last
        receiver's layer on.

    Raises:
        InputError: As `patch_heads` does, or if a receiver is not a head that follows another attention layer.
    """
    runner, source_runner = create_aligned_runners(asked, source, answer, at, last, source_at)
    model = asked.document.model
    receiver_inputs = _locate_receiver_inputs(model, receivers, part)
    last_layer = max(layer for layer, _ in receivers)
    senders = [(layer, head) for layer, head in model.all_heads if layer < last_layer]

    sender_points = {layer: f"blocks.{layer}.attn.hook_z" for layer, _ in senders}
    sender_outputs = source_runner.record_activations(sender_points.values())
    frozen_points = {layer: _list_frozen_points(layer, last_layer, through_mlps) for layer in sender_points}
    frozen_outputs = runner.record_activations(frozen_points[senders[0][0]])
    sender_cells = []
    for layer, head in senders:
        sender_patch = Patch(sender_points[layer], sender_outputs[sender_points[layer]][:, head], head)
        sender_cells.append([sender_patch, *(Patch(point, frozen_outputs[point]) for point in frozen_points[layer])])

    recordings = runner.iterate_activations(sender_cells, {point for point, _ in receiver_inputs}, last_layer)
    logprob, sender_effects = runner.compute_effects([_build_cell(receiver_inputs, inputs) for inputs in recordings])
    effects = np.zeros((model.cfg.n_layers, model.cfg.n_heads), np.float32)
    effects[tuple(np.array(senders).T)] = sender_effects.numpy()
    return SweepResult(logprob, effects)


def _locate_receiver_inputs(model: HookedModel, receivers: Sequence[Head], part: str) -> set[tuple[str, int]]:
    """Validate `receivers`, and return the hook point of each one's `part`, with its index on the head axis."""
    if part not in ("q", "k", "v"):
        raise InputError(f"part must be 'q', 'k' or 'v', got {part!r:.60}.")
    if not isinstance(receivers, Sequence) or not receivers or not all(map(_is_integer_pair, receivers)):
        raise InputError(f"receivers must be a non-empty list of (layer, head) pairs, got {receivers!r:.60}.")
    inputs = set()
    for layer, head in receivers:
        if layer not in model.attention_layers[1:] or not 0 <= head < model.cfg.n_heads:
            raise InputError(
                f"receivers has {(layer, head)}, but a receiver needs a head from 0 to {model.cfg.n_heads - 1} in an "
                f"attention layer that follows another: {', '.join(map(str, model.attention_layers[1:]))}."
            )
        index = head * count_part_heads(model, layer, part) // model.cfg.n_heads
        inputs.add((f"blocks.{layer}.attn.hook_{part}", index))
    model.resolve_hook_names([point for point, _ in inputs])
    return inputs


def _is_integer_pair(value: object) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and all(map(is_integer, value))


def _list_frozen_points(sender_layer: int, last_layer: int, through_mlps: bool) -> list[str]:
    """List the outputs between a sender and the last receiver that keep their unpatched values."""
    points = [f"blocks.{layer}.hook_attn_out" for layer in range(sender_layer + 1, last_layer)]
    if not through_mlps:
        points += [f"blocks.{layer}.hook_mlp_out" for layer in range(sender_layer, last_layer)]
    return points


def _build_cell(receiver_inputs: set[tuple[str, int]], activations: Mapping[PatchPoint, Tensor]) -> list[Patch]:
    """Build the patches of the receivers' inputs. They are cloned, so that the other heads' values can be freed."""
    return [Patch(point, activations[point][:, index].clone(), index) for point, index in receiver_inputs]
