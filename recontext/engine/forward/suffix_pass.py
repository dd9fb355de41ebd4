"""One forward pass over a batch of suffixes, which share their common tokens through a prefix tree."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from recontext.engine.attention.prefix_edits import EditSet
from recontext.engine.attention.readout import Readout, ReadoutCollector
from recontext.engine.attention.segment_layout import SegmentLayout
from recontext.engine.cache.copy_slots import add_copy_slots
from recontext.engine.cache.kv_cache import KVCache, KVWriteBuffer
from recontext.engine.cache.prefix_tree import PendingTreeNodes, PrefixTree, SuffixNodes, TokenIds
from recontext.engine.forward.forward_pass import ForwardPass, PassConfig, Phase, has_score_points
from recontext.engine.hardware.devices import copy_to_device
from recontext.engine.model.hooked_model import HookedModel
from recontext.errors import InputError, NonFiniteError


@dataclass(frozen=True)
class Observation:
    """The outputs at the last tokens of one suffix. The tensors are on the model's devices.

    Attributes:
        states: Float32 [token, d_model], after the final norm.
        activations: By hook point, [token, ...].
        attention: The result of the suffix's readout, if it had one.
    """

    model: HookedModel = field(repr=False)
    states: Tensor
    activations: dict[str, Tensor]
    attention: Tensor | None

    @property
    def logits(self) -> Tensor:
        """The float32 logits [token, vocabulary], computed from `states` on each access."""
        return self.model.unembed(self.states)


@dataclass(frozen=True)
class SuffixBatch:
    """The result of `compute_suffixes`. The lists have one entry for each suffix."""

    observations: list[Observation]
    nodes: list[SuffixNodes]
    tree: PrefixTree
    """The tree that the pass started from, with the new nodes. It lacks the later layers if the pass stopped early."""
    snapshot_indices: dict[int, int]
    """Maps the last slot of each suffix that has one output to the index of its recurrent states in `tree.cache`."""


def compute_suffixes(
    config: PassConfig,
    tree: PrefixTree,
    suffixes: Sequence[TokenIds],
    output_counts: Sequence[int],
    phase: Phase,
    readouts: Sequence[Readout] = (),
    hook_names: Collection[str] = (),
    last_layer: int | None = None,
) -> SuffixBatch:
    """Run one pass over the tokens of `suffixes` that `tree` lacks. `tree` is not modified.

    Each suffix gets the final states and the activations `hook_names` of its last `output_counts` tokens, and its
    entry of `readouts`. The pass stops after the readouts of `last_layer`.
    """
    model, device = config.model, config.model.device
    needs_all_rows = config.has_user_hooks or has_score_points(hook_names)
    pending = PendingTreeNodes(tree, needs_all_rows)
    all_nodes, output_rows, collectors = [], [], []
    for index, (suffix, output_count) in enumerate(zip(suffixes, output_counts, strict=True)):
        cue_tokens = readouts[index].tokens if readouts else []
        computed_count = max(output_count, -min(cue_tokens, default=-1))
        if computed_count > len(suffix):
            raise InputError(f"Requested {computed_count} positions, but the suffix has {len(suffix)} tokens.")
        nodes = pending.add_suffix(suffix, computed_count)
        all_nodes.append(nodes)
        output_rows += pending.get_rows(nodes, range(-output_count, 0))
        if readouts:
            cue_rows = _get_cue_rows(pending, nodes, cue_tokens)
            collectors.append(ReadoutCollector(readouts[index], nodes.path, cue_rows, device, nodes.sequence))

    # A suffix with one output is a prompt that a caller may continue. Recurrent states are too large to retain for all.
    prompt_ends = list(
        {nodes.path[-1]: None for nodes, count in zip(all_nodes, output_counts, strict=True) if count == 1}
    )
    cache, buffer, layout = prepare_pass(config, pending, prompt_ends)
    rows = copy_to_device(output_rows, device, torch.long)
    forward_pass = ForwardPass(config, layout, phase, buffer, rows, collectors, hook_names, last_layer)
    states = forward_pass.run(copy_to_device([pending.tokens], device))
    attention = [collector.get_result() for collector in collectors]
    check_finite(model, [states, *attention])

    observations = []
    end = 0
    for index, output_count in enumerate(output_counts):
        outputs = slice(end, end + output_count)
        end += output_count
        activations = {name: forward_pass.activations[name][outputs] for name in hook_names}
        suffix_states = states[0, outputs] if output_count else states.new_empty(0, model.cfg.d_model)
        observations.append(Observation(model, suffix_states, activations, attention[index] if attention else None))
    snapshot_indices = {slot: index for index, slot in enumerate(prompt_ends)}
    return SuffixBatch(observations, all_nodes, PrefixTree(cache, pending.children | tree.children), snapshot_indices)


def prepare_pass(
    config: PassConfig, pending: PendingTreeNodes, retained_slots: Sequence[int] = ()
) -> tuple[KVCache, KVWriteBuffer, SegmentLayout]:
    """Return the tree's cache with the slots of `pending`, the buffer that fills them, and the layout of the rows.

    In a hybrid, the cache receives the recurrent states after `retained_slots`.
    """
    device = config.model.device
    cache, buffer = pending.tree.cache.create_extension(pending.slot_count)
    if any(copy.edit.replaces_cache for copy in pending.copies):
        check_copy_support(config.model)
    if pending.copies:
        slot_rows, prefix_length = pending.list_slot_rows(), config.prefix.length
        buffer = add_copy_slots(buffer, slot_rows, pending.copies, prefix_length, config.get_rotary_layouts, device)
    if config.model.is_hybrid:
        buffer = replace(buffer, recurrence_plan=pending.plan_recurrence(retained_slots))
    return cache, buffer, SegmentLayout.from_segments(pending.segments, pending.row_counts, device, pending.sequences)


class SuffixRunner:
    """Calls `compute_suffixes` for one prefix, and inside `share_tree` retains the computed tokens for later calls."""

    def __init__(self) -> None:
        self._trees: dict[EditSet, PrefixTree] = {}
        """The tree with no span edits, and the tree of the latest edits. Empty outside `share_tree`."""
        self._token_limit = 0

    @property
    def is_sharing(self) -> bool:
        """Whether a `share_tree` block is active."""
        return bool(self._trees)

    @property
    def shared_tree(self) -> PrefixTree | None:
        """The tokens that the active `share_tree` block retains, of those computed with no span edits."""
        return self._trees.get(())

    @contextmanager
    def share_tree(self, token_limit: int) -> Iterator[None]:
        """Retain at most `token_limit` tokens in each tree until the outermost such block exits."""
        if self.is_sharing:
            yield
            return
        self._trees, self._token_limit = {(): PrefixTree()}, token_limit
        try:
            yield
        finally:
            self._trees = {}

    def run(
        self,
        config: PassConfig,
        suffixes: Sequence[TokenIds],
        output_counts: Sequence[int],
        phase: Phase,
        readouts: Sequence[Readout] = (),
        hook_names: Collection[str] = (),
        last_layer: int | None = None,
    ) -> SuffixBatch:
        """Run `compute_suffixes` over a shared tree, unless hooks or compression make its tokens invalid here."""
        is_private = config.has_user_hooks or config.compression or has_score_points(hook_names)
        is_shared = self.is_sharing and not is_private
        tree = self._get_shared_tree(config.editor.edits if config.editor else ()) if is_shared else PrefixTree()
        batch = compute_suffixes(config, tree, suffixes, output_counts, phase, readouts, hook_names, last_layer)
        # A full tree evicts nothing, because later rounds and answers revisit the earliest suffixes first.
        if is_shared and last_layer is None and batch.tree.cache.length <= self._token_limit:
            tree.cache, tree.children = batch.tree.cache, batch.tree.children
        return batch

    def _get_shared_tree(self, edits: EditSet) -> PrefixTree:
        """Return the tree whose tokens were computed under `edits`. A new one replaces that of any other edits."""
        if edits not in self._trees:
            self._trees = {(): self._trees[()], edits: PrefixTree()}
        return self._trees[edits]


def check_finite(model: HookedModel, tensors: Sequence[Tensor]) -> None:
    """Raise `NonFiniteError` unless all `tensors` are finite, with one transfer from the device."""
    is_finite = [tensor.isfinite().all().to(model.device) for tensor in tensors if tensor.numel()]
    if not torch.stack(is_finite).all().cpu():
        raise NonFiniteError("the tokens after the document", model.model.dtype)


def _get_cue_rows(pending: PendingTreeNodes, nodes: SuffixNodes, cue_tokens: Sequence[int]) -> list[int]:
    if any(nodes.path[token] != nodes.computed_nodes[token] for token in cue_tokens):
        raise InputError(f"The cue {cue_tokens[0]} tokens from the end lies in an edited copy. Lower cue_window.")
    return pending.get_rows(nodes, cue_tokens)


def check_copy_support(model: HookedModel) -> None:
    """Raise `InputError` unless a copy's keys and values can come from another cache."""
    if model.is_hybrid:
        raise InputError(
            f"{model.spec.model} has recurrent layers, whose state is not a list of keys and values that a copy could "
            "replace. Replay the copy as text, or use move_span and bias_span."
        )
