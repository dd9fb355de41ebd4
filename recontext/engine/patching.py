"""Activation patching in batches. Each cell of a sweep is a fork of one suffix, with a separate set of patches."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from recontext.engine.cache.annotated_tokens import get_copy_edit, get_sequence_index
from recontext.engine.cache.kv_cache import KVWriteBuffer
from recontext.engine.cache.prefix_tree import (
    MAX_PADDING_FACTOR,
    PendingTreeNodes,
    PrefixTree,
    SuffixNodes,
    TokenIds,
    count_segments,
)
from recontext.engine.cache.rotary import KeyShift
from recontext.engine.context import Context
from recontext.engine.forward.decoding import append_forced_answer, compute_token_logprobs
from recontext.engine.forward.forward_pass import ForwardPass, has_score_points
from recontext.engine.forward.suffix_pass import check_finite, prepare_pass
from recontext.engine.hardware.batch_limits import MAX_RECURRENT_SEQUENCES
from recontext.engine.hardware.devices import copy_to_device
from recontext.engine.model.score_bias import ScoreBias
from recontext.errors import InputError


class CachePoint(NamedTuple):
    """The keys or values that later tokens read in one layer, as [token, key/value head, d_head].

    Unlike `hook_k` and `hook_v`, it follows the edits of copies. Its keys follow any QK-norm. They are recorded and
    patched without the RoPE of their token's position, so that they can be moved between positions.
    """

    layer: int
    part: Literal["k", "v"]


PatchPoint = str | CachePoint
"""The name of a hook point, or a `CachePoint`."""


@dataclass(frozen=True)
class Patch:
    """Replacement values for the activations of one point at the patched tokens.

    Attributes:
        point: The hook point or cache point.
        values: Values that broadcast to [token, ...], on the point's device. A tensor of keys needs the token axis.
        head: The one head to patch. None stands for the whole activation.
    """

    point: PatchPoint
    values: Tensor | float
    head: int | None = None


Cell = Sequence[Patch | ScoreBias]
"""Edits that are applied together. The rows of a score bias must be patched tokens that follow any edited copy."""


class PatchRunner:
    """Runs one prompt and its answer under many cells, which share the tokens before the first patched one.

    At a hook point, patches and recordings precede the user's hooks, so a recorded value is a neutral patch.

    Args:
        context: The prefix, with its active hooks and span edits.
        suffix_ids: The prompt's tokens after the prefix.
        answer_ids: The answer's tokens.
        token_indices: The patched tokens, as indices into `suffix_ids + answer_ids[:-1]`.

    Raises:
        InputError: The tokens exceed the window.
    """

    def __init__(
        self, context: Context, suffix_ids: TokenIds, answer_ids: TokenIds, token_indices: Sequence[int]
    ) -> None:
        self._context = context
        self._model = context.model
        marked_suffix = context.mark_sequence(suffix_ids, context.resolve_sequence(0))
        self._token_ids = append_forced_answer(marked_suffix, answer_ids)
        self._answer_ids = answer_ids
        self._token_indices = token_indices
        context.check_context_length(len(self._token_ids))
        self._config = replace(context.build_pass_config(), records_gradients=False)
        self._needs_whole_suffix = self._config.has_user_hooks and self._model.needs_single_sequence()
        self._fork_depth = 0 if self._needs_whole_suffix else self._find_fork_depth()
        self._shared: tuple[PrefixTree, SuffixNodes] | None = None
        self._key_shifts: dict[bool, KeyShift] = {}

    def compute_effects(self, cells: Sequence[Cell]) -> tuple[float, Tensor]:
        """Return the answer's unpatched mean log-probability, and its change under each cell: [cell] on the CPU."""
        if self._needs_whole_suffix:
            logprobs = torch.cat([self._compute_logprobs([cell]) for cell in ((), *cells)])
            return float(logprobs[0]), logprobs[1:] - logprobs[0]
        effects = []
        for batch in batched(cells, self._get_batch_size()):
            # Each batch includes an unpatched sequence, since rounding depends on the shape of the batch.
            logprobs = self._compute_logprobs([(), *batch])
            effects.append(logprobs[1:] - logprobs[0])
        return float(logprobs[0]), torch.cat(effects)

    def record_activations(self, points: Collection[PatchPoint]) -> dict[PatchPoint, Tensor]:
        """Return the unpatched activations of `points` at the patched tokens, each [token, ...]."""
        return next(self.iterate_activations([()], points))

    def iterate_activations(
        self, cells: Sequence[Cell], points: Collection[PatchPoint], last_layer: int | None = None
    ) -> Iterator[dict[PatchPoint, Tensor]]:
        """Yield the activations of `points` under each cell. Passes stop before the attention of `last_layer`."""
        for batch in batched(cells, self._get_batch_size()):
            _, activations = self._run_cells(batch, points, last_layer)
            for index in range(len(batch)):
                yield {point: activations[point][index] for point in points}

    def _find_fork_depth(self) -> int:
        """Return the first token that is patched or predicts the answer, or the start of its edited copy."""
        depth = min(*self._token_indices, len(self._token_ids) - len(self._answer_ids))
        edit = get_copy_edit(self._token_ids[depth])
        while edit is not None and depth and get_copy_edit(self._token_ids[depth - 1]) == edit:
            depth -= 1
        return depth

    def _get_batch_size(self) -> int:
        """Return the number of cells per pass, within the limits of `group_suffixes`, beside one unpatched sequence."""
        if self._needs_whole_suffix:
            return 1
        token_limit, length = self._context.batch_token_limit, len(self._token_ids)
        segment_count = count_segments(self._token_ids[self._fork_depth :])
        padded_limit = MAX_PADDING_FACTOR * token_limit // (segment_count * length)
        batch_size = max(1, min(token_limit // (length - self._fork_depth), padded_limit) - 1)
        if self._model.is_hybrid:  # Each sequence has a separate recurrent state.
            return min(batch_size, MAX_RECURRENT_SEQUENCES)
        return batch_size

    def _compute_shared_tokens(self) -> tuple[PrefixTree, SuffixNodes]:
        """Return the tree and the nodes of the tokens before the fork, which the first call computes."""
        if not self._fork_depth:
            return PrefixTree(), SuffixNodes(get_sequence_index(self._token_ids) or 0, [], [])
        if self._shared is None:
            batch = self._context.suffix_runner.run(self._config, [self._token_ids[: self._fork_depth]], [1], "answer")
            self._shared = batch.tree, batch.nodes[0]
        return self._shared

    def _compute_logprobs(self, cells: Sequence[Cell]) -> Tensor:
        """Compute the answer's mean log-probability under each of `cells` in one pass: [cell] on the CPU."""
        states, _ = self._run_cells(cells)
        token_logprobs = compute_token_logprobs(self._model, states[0], list(self._answer_ids) * len(cells))
        logprobs = token_logprobs.view(len(cells), -1).mean(-1)
        check_finite(self._model, [logprobs])
        return logprobs.cpu()

    def _run_cells(
        self, cells: Sequence[Cell], recorded_points: Collection[PatchPoint] = (), last_layer: int | None = None
    ) -> tuple[Tensor, dict[PatchPoint, Tensor]]:
        """Run one pass, and return the states that predict the answers and the recordings [cell, token, ...]."""
        device = self._model.device
        editor = _CellEditor(self._group_patches(cells), recorded_points)
        hook_names = [point for point in editor.points if isinstance(point, str)]
        if hook_names and has_score_points(self._model.resolve_hook_names(hook_names)):
            raise InputError("Scores and patterns cannot be patched in batches. Use a hook, or block_attention.")

        tree, parent = self._compute_shared_tokens()
        pending = PendingTreeNodes(tree)
        forks = [pending.add_fork(parent, self._token_ids[self._fork_depth :]) for _ in cells]
        rows = copy_to_device([pending.get_rows(fork, self._token_indices) for fork in forks], device)
        slots = copy_to_device([[fork.path[index] for index in self._token_indices] for fork in forks], device)
        output_rows = [row for fork in forks for row in pending.get_rows(fork, range(-len(self._answer_ids), 0))]

        _, buffer, layout = prepare_pass(self._config, pending)
        biases = [[edit for edit in cell if isinstance(edit, ScoreBias)] for cell in cells]
        config = self._config
        if self._needs_whole_suffix:  # The one cell's biases join those of the user, which score hooks see too.
            config = replace(config, biases=(*config.biases, *biases.pop()))
        forward_pass = ForwardPass(
            config,
            layout,
            "answer",
            editor.wrap_buffer(buffer, slots),
            copy_to_device(output_rows, device),
            last_layer=last_layer,
            activation_edits=editor.build_hook_edits(rows),
            segment_biases=biases,
        )
        states = forward_pass.run(copy_to_device([pending.tokens], device))
        return states, {point: self._rotate_keys(point, editor.recordings[point], True) for point in recorded_points}

    def _group_patches(self, cells: Sequence[Cell]) -> dict[PatchPoint, list[tuple[int, Patch]]]:
        """Return the patches of each point with the index of their cell. Keys are rotated to their positions."""
        patches_by_point = defaultdict(list)
        for index, cell in enumerate(cells):
            for patch in (edit for edit in cell if isinstance(edit, Patch)):
                if isinstance(patch.values, Tensor):
                    patch = replace(patch, values=self._rotate_keys(patch.point, patch.values, False))
                patches_by_point[patch.point].append((index, patch))
        return dict(patches_by_point)

    def _rotate_keys(self, point: PatchPoint, values: Tensor, is_inverse: bool) -> Tensor:
        """Apply or undo the patched tokens' RoPE in float32, if `values` [..., token, head, d_head] are cached keys."""
        if isinstance(point, str) or point.part != "k" or self._model.parts.position_embedding is not None:
            return values
        if is_inverse not in self._key_shifts:
            positions = [len(self._context.ids) + index for index in self._token_indices]
            endpoints = (positions, [0] * len(positions)) if is_inverse else ([0] * len(positions), positions)
            self._key_shifts[is_inverse] = KeyShift(self._context.get_rotary_layouts(), *endpoints)
        token_axis = 1 if is_inverse else 0  # A recording has a leading axis for cells.
        keys = values.float().movedim(token_axis, -2)
        return self._key_shifts[is_inverse].rotate_keys(point.layer, keys).movedim(-2, token_axis)


class _CellEditor:
    """Applies the patches of one pass's cells, and records the patched activations."""

    def __init__(
        self,
        patches_by_point: Mapping[PatchPoint, Sequence[tuple[int, Patch]]],
        recorded_points: Collection[PatchPoint],
    ) -> None:
        self._patches_by_point = patches_by_point
        self._recorded_points = recorded_points
        self.points = {*patches_by_point, *recorded_points}
        self.recordings: dict[PatchPoint, Tensor] = {}
        """By point, [cell, token, ...]."""

    def build_hook_edits(self, rows: Tensor) -> dict[str, Callable[[Tensor], Tensor]]:
        """Return the edit of each hook point, for the patched tokens' `rows` [cell, token]."""
        return {point: partial(self._edit_point, point, rows) for point in self.points if isinstance(point, str)}

    def wrap_buffer(self, buffer: KVWriteBuffer, slots: Tensor) -> KVWriteBuffer:
        """Return a buffer that also edits the cache points, at the patched tokens' `slots` [cell, token]."""

        def edit_cache(point: CachePoint, tensor: Tensor) -> Tensor:
            if point not in self.points:
                return tensor
            return self._edit_point(point, slots, tensor.transpose(1, 2)).transpose(1, 2)

        def append_layer(layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            keys, values = buffer.append_layer(layer, key, value)
            return edit_cache(CachePoint(layer, "k"), keys), edit_cache(CachePoint(layer, "v"), values)

        return replace(buffer, append_layer=append_layer)

    def _edit_point(self, point: PatchPoint, indices: Tensor, activation: Tensor) -> Tensor:
        """Patch and record `activation` [1, index, ...] at `indices` [cell, token]."""
        indices = indices.to(activation.device)
        selected = activation[0][indices]
        for cell_index, patch in self._patches_by_point.get(point, ()):
            target = selected[cell_index] if patch.head is None else selected[cell_index, :, patch.head]
            target[...] = patch.values
        if point in self._recorded_points:
            self.recordings[point] = selected
        if point not in self._patches_by_point:
            return activation
        return activation.index_copy(1, indices.flatten(), selected.flatten(0, 1)[None])


def compute_patch_effects(
    context: Context, suffix_ids: TokenIds, answer_ids: TokenIds, patches: Sequence[Patch], token_count: int
) -> tuple[float, Tensor]:
    """Compute how each patch alone, at the last tokens, changes an answer's mean log-probability.

    Args:
        context: The prefix.
        suffix_ids: The prompt's tokens after the prefix.
        answer_ids: The answer's tokens.
        patches: The patches to apply, one at a time.
        token_count: How many last tokens of `suffix_ids + answer_ids[:-1]` a patch covers.

    Returns:
        The unpatched mean log-probability, and the change under each patch: [patch] on the CPU.

    Raises:
        InputError: `token_count` is out of range, a patch targets scores or patterns, or the tokens exceed the window.
    """
    length = len(suffix_ids) + len(answer_ids) - 1
    if not 1 <= token_count <= length:
        raise InputError(f"token_count must be from 1 to {length}, the tokens after the prefix, got {token_count}.")
    runner = PatchRunner(context, suffix_ids, answer_ids, range(length - token_count, length))
    return runner.compute_effects([[patch] for patch in patches])
