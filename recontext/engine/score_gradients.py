"""Gradients of a readout with respect to each head's attention scores, on the prefix and on the replayed copies."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from recontext.engine.cache.annotated_tokens import scale_copy_gates
from recontext.engine.cache.prefix_tree import TokenIds
from recontext.engine.context import Context
from recontext.engine.forward.decoding import append_forced_answer, compute_mean_logprobs
from recontext.engine.forward.suffix_pass import check_finite
from recontext.errors import InputError


class ScoreGradients(NamedTuple):
    """The result of `compute_score_gradients`. The tensors are float32 on the CPU, and zero in a recurrent layer."""

    value: float
    """The value of the readout."""
    prefix: Tensor
    """[layer, head, ...]: the reduced gradients of the scores on the prefix."""
    copies: Tensor
    """[layer, head, copy]: the gradient with respect to the logarithm of each copy's gate."""


def compute_score_gradients(
    context: Context,
    suffix_ids: TokenIds,
    answer_ids: TokenIds,
    reduce: Callable[[Tensor], Tensor] = lambda gradient: gradient.sum(-1),
    copies: Sequence[range] = (),
    gate: float = 1.0,
    readout: Callable[[Tensor], Tensor] | None = None,
) -> ScoreGradients:
    """Differentiate a readout with respect to each head's scores, in one backward pass.

    Args:
        context: The prefix.
        suffix_ids: The prompt's tokens after the prefix.
        answer_ids: The answer's tokens.
        reduce: A function that is applied to each layer's gradient on the prefix, [head, position], summed over the
            query tokens. By default it sums over positions.
        copies: The indices into `suffix_ids` of each copy. Only the scores of the tokens after a copy count for it.
        gate: A factor on the gate of each of `copies`.
        readout: Maps the logits that predict the answer, [token, vocabulary], to a scalar. By default, the readout is
            the answer's mean log-probability.

    Raises:
        InputError: The tokens exceed the model's window, or `readout` returns no differentiable scalar.
    """
    model = context.model
    copies = _remove_overlaps(copies)
    suffix_ids = context.mark_sequence(suffix_ids, context.resolve_sequence(0))
    # With a gate, a copy has separate slots for the later tokens, so its attention to itself gets no offset.
    token_ids = append_forced_answer(scale_copy_gates(suffix_ids, copies, gate), answer_ids)
    context.check_context_length(len(token_ids))
    config = context.build_pass_config()
    with torch.inference_mode(False), torch.enable_grad():
        offsets = _create_offsets(context, len(context.ids))
        slot_offsets = _create_offsets(context, 2 * len(token_ids))
        config = replace(
            config, records_gradients=True, score_offsets=offsets, slot_score_offsets=slot_offsets if copies else ()
        )
        batch = context.suffix_runner.run(config, [token_ids], [len(answer_ids)], "answer")
        if readout is None:
            value = compute_mean_logprobs(model, batch.observations, [answer_ids])[0]
        else:
            value = _validate_readout(readout(batch.observations[0].logits))
        # A hook that returns a constant can disconnect the answer from some layers, or from all.
        gradients = torch.autograd.grad(value.clone().requires_grad_(), offsets + slot_offsets, materialize_grads=True)

    prefix_gradients = torch.stack([reduce(gradient).to(model.device) for gradient in gradients[: len(offsets)]])
    slot_gradients = torch.stack([gradient.to(model.device) for gradient in gradients[len(offsets) :]])
    check_finite(model, [value, prefix_gradients, slot_gradients])
    token_gradients = slot_gradients.cpu()[..., batch.nodes[0].path]
    copy_gradients = token_gradients.new_zeros(*token_gradients.shape[:2], len(copies))
    for index, copy in enumerate(copies):
        copy_gradients[..., index] = token_gradients[..., copy.start : copy.stop].sum(-1)
    return ScoreGradients(float(value.detach().cpu()), prefix_gradients.cpu(), copy_gradients)


def _remove_overlaps(copies: Sequence[range]) -> list[range]:
    """Assign a token that straddles two of `copies` to the first."""
    return [range(max(previous.stop, copy.start), copy.stop) for previous, copy in pairwise([range(0), *copies])]


def _create_offsets(context: Context, slot_count: int) -> list[Tensor]:
    """Create differentiable zeros [head, slot] for each layer."""
    shape = context.model.cfg.n_heads, slot_count
    return [torch.zeros((), device=block.device).expand(shape).requires_grad_() for block in context.model.layers]


def _validate_readout(value: object) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1 or not value.requires_grad:
        description = f"the shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        if isinstance(value, Tensor) and not value.requires_grad:
            description += " and no gradient"
        raise InputError(
            f"readout must return a differentiable tensor with one element, got {description}. "
            "Compute it with torch operations, without detach, item or float."
        )
    return value.reshape(())
