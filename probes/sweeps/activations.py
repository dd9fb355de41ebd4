"""Ablate or patch every head or layer in turn."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from probes.sweeps.prompts import Asked, TokenSelection, create_aligned_runners, create_runner
from recontext.engine import CachePoint, HookedModel, Patch, PatchPoint, PatchRunner
from recontext.errors import InputError

HeadPart = Literal["q", "k", "v", "z"]


@dataclass(frozen=True)
class SweepResult:
    """The effect of each edit of a sweep on the answer."""

    logprob: float
    """The answer's mean log-probability with no edit."""
    effects: np.ndarray
    """The change in `logprob`, [layer, head] or [layer]. It is zero where a layer lacks the head or the hook point."""


def ablate_heads(
    asked: Asked,
    answer: str,
    mean: bool = False,
    last: int | None = None,
    *,
    part: HeadPart = "z",
    at: TokenSelection | None = None,
) -> SweepResult:
    """Ablate each head's query, key, value or output in turn.

    Args:
        asked: The prompt.
        answer: The answer to score.
        mean: Whether the part is set to its mean over the edited tokens, instead of zero.
        last: The number of the prompt's last tokens to edit, besides the answer's. Defaults to all after the document.
        part: `q`, `k`, `v` or `z`. Keys and values are those that later tokens read, also in an edited copy.
        at: The tokens to edit, instead of `last`: `copy`, `question`, `last`, or positions in the prompt.

    Returns:
        The unedited log-probability, and effects [layer, head], or for keys and values [layer, key/value head].

    Raises:
        InputError: `part` is unknown, or `last` or `at` selects tokens that do not follow the document.
    """
    runner = create_runner(asked, answer, at, last)
    points = _list_head_points(asked.document.model, part)
    if mean:
        activations = runner.record_activations(set(points.values()))
        means = {point: values.float().mean(0).expand_as(values) for point, values in activations.items()}
        patches = {index: Patch(point, means[point][:, index[1]], index[1]) for index, point in points.items()}
    else:
        patches = {index: Patch(point, 0.0, index[1]) for index, point in points.items()}
    return _run_sweep(asked.document.model, runner, patches)


def patch_heads(
    asked: Asked,
    source: Asked,
    answer: str,
    last: int | None = None,
    *,
    part: HeadPart = "z",
    at: TokenSelection | None = None,
    source_at: TokenSelection | None = None,
) -> SweepResult:
    """Replace each head's query, key, value or output in turn with its value in `source`.

    Args:
        asked: The prompt to edit.
        source: The prompt that supplies the values. It may have another pool, question or document.
        answer: The answer to score.
        last: The number of the prompt's last tokens to edit, besides the answer's. Defaults to the shorter suffix.
        part: `q`, `k`, `v` or `z`. A key is rotated from its token's position in `source` to that in `asked`.
        at: The tokens to edit, instead of `last`: `copy`, `question`, `last`, or positions in the prompt.
        source_at: The tokens of `source` to read. Defaults to the part that `at` names, or else to the tokens at the
            same distances from the prompt's end.

    Returns:
        The unedited log-probability, and effects [layer, head], or for keys and values [layer, key/value head].

    Raises:
        InputError: The prompts differ in their backbone, in the answer's tokens or in the number of selected tokens,
            or `part`, `last`, `at` or `source_at` is invalid.
    """
    runner, source_runner = create_aligned_runners(asked, source, answer, at, last, source_at)
    points = _list_head_points(asked.document.model, part)
    activations = source_runner.record_activations(set(points.values()))
    patches = {index: Patch(point, activations[point][:, index[1]], index[1]) for index, point in points.items()}
    return _run_sweep(asked.document.model, runner, patches)


def patch_layers(
    asked: Asked,
    source: Asked,
    answer: str,
    point: str = "hook_resid_post",
    last: int | None = None,
    *,
    at: TokenSelection | None = None,
    source_at: TokenSelection | None = None,
) -> SweepResult:
    """Replace one hook point of each layer in turn with its value in `source`.

    Args:
        asked: The prompt to edit.
        source: The prompt that supplies the values, as in `patch_heads`.
        answer: The answer to score.
        point: A hook point within a block, such as `hook_mlp_out` or `attn.hook_q`, other than scores and patterns.
            Or `k` or `v`: all heads' keys or values, as in `patch_heads`.
        last: The number of the prompt's last tokens to edit, besides the answer's. Defaults to the shorter suffix.
        at: The tokens to edit, instead of `last`, as in `patch_heads`.
        source_at: The tokens of `source` to read, as in `patch_heads`.

    Returns:
        The unedited log-probability, and effects [layer].

    Raises:
        InputError: As `patch_heads` does, or if `point` cannot be patched.
    """
    runner, source_runner = create_aligned_runners(asked, source, answer, at, last, source_at)
    points = _get_layer_points(asked.document.model, point)
    activations = source_runner.record_activations(points.values())
    patches = {(layer,): Patch(layer_point, activations[layer_point]) for layer, layer_point in points.items()}
    return _run_sweep(asked.document.model, runner, patches)


def ablate_layers(
    asked: Asked,
    answer: str,
    point: str = "hook_attn_out",
    last: int | None = None,
    *,
    at: TokenSelection | None = None,
) -> SweepResult:
    """Set one hook point of each layer in turn to zero.

    Args:
        asked: The prompt.
        answer: The answer to score.
        point: A hook point within a block, other than scores and patterns. Or `k` or `v`, as in `patch_layers`.
        last: The number of the prompt's last tokens to edit, besides the answer's. Defaults to all after the document.
        at: The tokens to edit, instead of `last`, as in `ablate_heads`.

    Returns:
        The unedited log-probability, and effects [layer].

    Raises:
        InputError: `point` cannot be patched, or `last` or `at` is invalid.
    """
    runner = create_runner(asked, answer, at, last)
    points = _get_layer_points(asked.document.model, point)
    patches = {(layer,): Patch(layer_point, 0.0) for layer, layer_point in points.items()}
    return _run_sweep(asked.document.model, runner, patches)


def count_part_heads(model: HookedModel, layer: int, part: str) -> int:
    """Return the number of heads that `part` has in an attention layer. Keys and values have one for each group."""
    return model.layers[layer].attn.parts.kv_head_count if part in ("k", "v") else model.cfg.n_heads


def _get_layer_points(model: HookedModel, point: str) -> dict[int, PatchPoint]:
    """Return the cache point or the full hook name of `point` in each layer that can have it."""
    if not isinstance(point, str):
        raise InputError(f"point must be a string such as 'hook_mlp_out', got {point!r:.60}.")
    if point in ("k", "v"):
        return {layer: CachePoint(layer, "k" if point == "k" else "v") for layer in model.attention_layers}
    layers = model.attention_layers if point.startswith("attn.") else range(model.cfg.n_layers)
    return {layer: f"blocks.{layer}.{point}" for layer in layers}


def _list_head_points(model: HookedModel, part: str) -> dict[tuple[int, int], PatchPoint]:
    """Return the point of `part` for each layer and head."""
    if part not in ("q", "k", "v", "z"):
        raise InputError(f"part must be 'q', 'k', 'v' or 'z', got {part!r:.60}.")
    points = _get_layer_points(model, part if part in ("k", "v") else f"attn.hook_{part}")
    return {(layer, head): points[layer] for layer in points for head in range(count_part_heads(model, layer, part))}


def _run_sweep(model: HookedModel, runner: PatchRunner, patches: Mapping[Any, Patch]) -> SweepResult:
    """Apply each of `patches` alone. Its key, (layer,) or (layer, head), is its index in the effects."""
    logprob, cell_effects = runner.compute_effects([[patch] for patch in patches.values()])
    indices = np.array(list(patches)).T
    effects = np.zeros((model.cfg.n_layers, *(indices[1:].max(1) + 1)), np.float32)
    effects[tuple(indices)] = cell_effects.numpy()
    return SweepResult(logprob, effects)
