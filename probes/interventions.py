"""Context managers that edit the activations of the tokens after a document. The document's cache is unchanged."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recontext.engine import Context, Head, HookedModel, ScoreBias, SpanEdit, copy_to_device
from recontext.method.head_set import validate_model_heads


def build_score_bias(
    backbone: HookedModel, layers: Iterable[int], positions: Sequence[int], bias: float, last_rows: int
) -> ScoreBias:
    """Build the bias that `bias_attention` applies, for a cell of a `PatchRunner`."""
    position_tensor = copy_to_device(sorted(set(positions)), backbone.device, torch.long)
    return ScoreBias(set(layers), position_tensor, copy_to_device(float(bias), backbone.device), last_rows)


def bias_attention(
    backbone: HookedModel, layers: Iterable[int], positions: Sequence[int], bias: float, last_rows: int
) -> AbstractContextManager[Any]:
    """Add `bias` to the attention scores on `positions`. The other arguments are as in `block_attention`."""
    return backbone.apply_score_bias(build_score_bias(backbone, layers, positions, bias, last_rows))


def block_attention(
    backbone: HookedModel, layers: Iterable[int], positions: Sequence[int], last_rows: int
) -> AbstractContextManager[Any]:
    """Prevent attention to some positions of the prompt.

    Args:
        backbone: The model to edit.
        layers: The layers in which every head is blocked.
        positions: The blocked key positions, counted from the start of the prompt.
        last_rows: The number of query tokens, at the end of each pass, to which the block applies.

    Returns:
        A context manager within which the edit applies.
    """
    return bias_attention(backbone, layers, positions, -torch.inf, last_rows)


@contextmanager
def bias_sequences(context: Context, biases: Sequence[tuple[Sequence[int], float]]) -> Iterator[None]:
    """Give each sequence of a batch its entry of `biases`: prefix positions, and a value to add to the scores on them.

    The bias applies in every head, to all tokens after the prefix. Unlike `bias_attention`, sequences share passes.
    """
    with ExitStack() as edits:
        for sequence, (positions, bias) in enumerate(biases):
            for position_range in split_into_ranges(positions):
                edits.enter_context(context.edit_span(SpanEdit(position_range, bias=bias, sequence=sequence)))
        yield


def split_into_ranges(positions: Sequence[int]) -> list[range]:
    """Group `positions` into maximal runs of consecutive integers, in ascending order."""
    distinct_positions = np.unique(positions)
    runs = np.split(distinct_positions, np.flatnonzero(np.diff(distinct_positions) > 1) + 1)
    return [range(run[0], run[-1] + 1) for run in runs if len(run)]


def ablate(
    backbone: HookedModel,
    heads: Sequence[Head],
    values: Mapping[int, Tensor] | None = None,
    sequence: int | None = None,
) -> AbstractContextManager[Any]:
    """Replace the output z of some heads.

    Zeroing the query instead would leave a head that attends uniformly, and still has an output.

    Args:
        backbone: The model to edit.
        heads: The (layer, head) pairs to ablate.
        values: The replacement by layer, [head, d_head], indexed over all of the layer's heads. Defaults to zero.
        sequence: The index of the one sequence of a batch to edit. Defaults to all.

    Returns:
        A context manager within which the edit applies.

    Raises:
        InputError: If the model lacks one of `heads`.
    """
    validate_model_heads(backbone, heads)

    head_masks = torch.zeros(backbone.cfg.n_layers, backbone.cfg.n_heads, 1, dtype=torch.bool)
    for layer, head in heads:
        head_masks[layer, head] = True
    head_masks = copy_to_device(head_masks, backbone.device)

    def replace_outputs(z: Tensor, hook: Any) -> Tensor:
        is_ablated = head_masks[hook.layer()]
        if sequence is not None:
            is_ablated = is_ablated & (hook.ctx["sequence"] == sequence)[:, None, None]
        return torch.where(is_ablated.to(z.device), 0 if values is None else values[hook.layer()].to(z), z)

    hooks = [(f"blocks.{layer}.attn.hook_z", replace_outputs) for layer in {layer for layer, _ in heads}]
    return backbone.hooks(fwd_hooks=hooks, batched=True)


def patch(backbone: HookedModel, layer: int, states: Tensor) -> AbstractContextManager[Any]:
    """Overwrite the residual stream at the last positions of each pass.

    Args:
        backbone: The model to edit.
        layer: The layer whose output is overwritten.
        states: The new values, [position, d_model].

    Returns:
        A context manager within which the edit applies.
    """

    def overwrite_residual(residual: Tensor, hook: Any) -> Tensor:
        residual = residual.clone()
        residual[:, -len(states) :] = states.to(residual)
        return residual

    return backbone.hooks(fwd_hooks=[(f"blocks.{layer}.hook_resid_post", overwrite_residual)])
