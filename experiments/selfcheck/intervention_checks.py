"""Checks of span edits, edited copies, batched hooks and sweeps, against eager Hugging Face with the same edits."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from experiments.selfcheck.engine_checks import compute_relative_error
from experiments.selfcheck.model_pair import PREFIX_LENGTH, ModelPair, generate_token_ids
from recontext.engine import CacheSlice, Context, CopyEdit, Patch, PatchRunner, ScoreBias, SpanEdit, annotate_copy

_PREFIX = generate_token_ids(PREFIX_LENGTH)
_HEADER = generate_token_ids(5, 6)
_QUESTION = generate_token_ids(12, 7)
_SPAN = range(PREFIX_LENGTH - 70, PREFIX_LENGTH - 30)
"""It lies inside the sliding window of every token of `_QUESTION`."""
_BIASED_SPANS = [range(start, start + 4) for start in range(PREFIX_LENGTH - 80, PREFIX_LENGTH, 8)]
"""They split the prefix into enough ranges for a CPU to mask them in one kernel call."""


def _prefill_reference(pair: ModelPair, ids: list[int], first_position: int = 0) -> DynamicCache:
    """Return the reference's cache of `ids`. A `first_position` above 0 rotates all keys, and changes nothing else."""
    cache = DynamicCache()
    positions = torch.arange(len(ids))[None] + first_position
    pair.hf_model(torch.tensor([ids]), position_ids=positions, past_key_values=cache, use_cache=True)
    return cache


def _overwrite_slots(cache: Any, start: int, source: Any) -> None:
    """Write the keys and values that `source` has at `_SPAN` to the slots of `cache` from `start` on."""
    for layer, source_layer in zip(cache.layers, source.layers, strict=True):
        layer.keys[:, :, start : start + len(_SPAN)] = source_layer.keys[:, :, _SPAN]
        layer.values[:, :, start : start + len(_SPAN)] = source_layer.values[:, :, _SPAN]


def _compute_reference_logits(pair: ModelPair, cache: DynamicCache) -> Tensor:
    return pair.hf_model(torch.tensor([_QUESTION]), past_key_values=cache, use_cache=True).logits[0]


def _compute_logits(context: Context, suffixes: list[list[int]]) -> Tensor:
    """Return the logits [suffix, token, vocabulary] at `_QUESTION`, with which each of `suffixes` ends."""
    return torch.stack([observation.logits for observation in context.observe_suffixes(suffixes, len(_QUESTION))])


def check_moved_spans(pair: ModelPair) -> float:
    """Compare a batch in which each sequence has the span at another position."""
    context = Context(pair.backbone, _PREFIX)
    shifts = (30, 0, 11)
    expected = []
    with ExitStack() as edits:
        for sequence, shift in enumerate(shifts):
            edits.enter_context(context.edit_span(SpanEdit(_SPAN, shift=shift, sequence=sequence)))
            cache = _prefill_reference(pair, _PREFIX)
            _overwrite_slots(cache, _SPAN.start, _prefill_reference(pair, _PREFIX, shift))
            expected.append(_compute_reference_logits(pair, cache))
        logits = _compute_logits(context, [_QUESTION] * len(shifts))
    return compute_relative_error(logits, torch.stack(expected))


def check_biased_spans(pair: ModelPair) -> float:
    """Compare a batch in which each sequence has a bias on another span."""
    context = Context(pair.backbone, _PREFIX)
    bias = 4.0
    expected = []
    with ExitStack() as edits:
        for sequence, span in enumerate(_BIASED_SPANS):
            edits.enter_context(context.edit_span(SpanEdit(span, bias=bias, sequence=sequence)))
            mask = pair.build_attention_mask(PREFIX_LENGTH + len(_QUESTION))
            mask[PREFIX_LENGTH:, span] += bias
            output = pair.run_eager_reference(_PREFIX + _QUESTION, attention_mask=mask[None, None])
            expected.append(output.logits[0, PREFIX_LENGTH:])
        logits = _compute_logits(context, [_QUESTION] * len(_BIASED_SPANS))
    return compute_relative_error(logits, torch.stack(expected))


def check_edited_copies(pair: ModelPair) -> float:
    """Compare a batch of one cached copy with its keys at the replay position, and one with them at the original's."""
    context = Context(pair.backbone, _PREFIX)
    original = CacheSlice(context.prefill(), _SPAN.start)
    copy_ids = _PREFIX[_SPAN.start : _SPAN.stop]
    copy_start = PREFIX_LENGTH + len(_HEADER)
    suffixes, expected = [], []
    for key_position in (copy_start, _SPAN.start):
        edit = CopyEdit(len(_SPAN), original, original, key_position)
        suffixes.append(_HEADER + annotate_copy(copy_ids, edit) + _QUESTION)
        cache = _prefill_reference(pair, _PREFIX + _HEADER + copy_ids)
        _overwrite_slots(cache, copy_start, _prefill_reference(pair, _PREFIX, key_position - _SPAN.start))
        expected.append(_compute_reference_logits(pair, cache))
    return compute_relative_error(_compute_logits(context, suffixes), torch.stack(expected))


def check_batched_hooks(pair: ModelPair) -> float:
    """Compare a batch under one hook that scales an MLP's output by another factor in each sequence."""
    context = Context(pair.backbone, _PREFIX)
    suffixes = [_QUESTION, _HEADER + _QUESTION, _QUESTION]

    def scale_by_sequence(output: Tensor, hook: Any) -> Tensor:
        return output * (2 * hook.ctx["sequence"][:, None] - 2)

    with pair.backbone.hooks(fwd_hooks=[("blocks.0.hook_mlp_out", scale_by_sequence)], batched=True):
        logits = _compute_logits(context, suffixes)
    expected = []
    for sequence, suffix in enumerate(suffixes):
        with pair.scale_suffix_mlp(2 * sequence - 2):
            expected.append(pair.run_eager_reference(_PREFIX + suffix).logits[0, -len(_QUESTION) :])
    return compute_relative_error(logits, torch.stack(expected))


def check_gated_copies(pair: ModelPair) -> float:
    """Compare a batch in which each sequence has another gate on one computed copy."""
    copy_ids = _PREFIX[_SPAN.start : _SPAN.stop]
    ids = _PREFIX + _HEADER + copy_ids + _QUESTION
    suffixes, expected = [], []
    for gate in (0.0, 20.0):
        suffixes.append(_HEADER + annotate_copy(copy_ids, CopyEdit(len(_SPAN), gate=gate)) + _QUESTION)
        mask = pair.build_attention_mask(len(ids))
        mask[-len(_QUESTION) :, PREFIX_LENGTH + len(_HEADER) : -len(_QUESTION)] += torch.tensor(gate).log()
        expected.append(pair.run_eager_reference(ids, attention_mask=mask[None, None]).logits[0, -len(_QUESTION) :])
    return compute_relative_error(_compute_logits(Context(pair.backbone, _PREFIX), suffixes), torch.stack(expected))


def check_sweep_cells(pair: ModelPair) -> float:
    """Compare the residual stream in one batch of cells: an unedited one, a patched MLP, and a block of attention."""
    ids, layer_count = _PREFIX + _QUESTION, pair.backbone.cfg.n_layers
    blocked_positions = torch.arange(_SPAN.start, PREFIX_LENGTH + 2)
    blocked_rows = len(_QUESTION) // 2
    block = ScoreBias(range(layer_count), blocked_positions, torch.tensor(-torch.inf), blocked_rows)
    runner = PatchRunner(Context(pair.backbone, _PREFIX), _QUESTION, [0], range(len(_QUESTION)))
    point = f"blocks.{layer_count - 1}.hook_resid_pre"
    cells: list[list[Patch | ScoreBias]] = [[], [Patch("blocks.0.hook_mlp_out", 0.0)], [block]]
    residuals = [activations[point] for activations in runner.iterate_activations(cells, [point])]

    def compute_reference_residual(**options: Any) -> Tensor:
        return pair.run_eager_reference(ids, output_hidden_states=True, **options).hidden_states[-2][0, PREFIX_LENGTH:]

    with pair.scale_suffix_mlp(0):
        patched = compute_reference_residual()
    mask = pair.build_attention_mask(len(ids))
    mask[-blocked_rows:, blocked_positions] = -torch.inf
    expected = [compute_reference_residual(), patched, compute_reference_residual(attention_mask=mask[None, None])]
    return compute_relative_error(torch.stack(residuals), torch.stack(expected))


CHECKS: dict[str, Callable[[ModelPair], float]] = {
    "moved spans": check_moved_spans,
    "biased spans": check_biased_spans,
    "edited copies": check_edited_copies,
    "batched hooks": check_batched_hooks,
    "gated copies": check_gated_copies,
    "sweep cells": check_sweep_cells,
}
"""The checks, by their names in the JSON output."""
