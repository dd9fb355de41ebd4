"""A trie of suffix tokens, so that the tokens that several suffixes share are computed once."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched, groupby
from typing import cast

from recontext.engine.cache.annotated_tokens import CopyEdit, get_copy_edit, get_sequence_index
from recontext.engine.cache.copy_slots import CopySlots
from recontext.engine.cache.kv_cache import KVCache
from recontext.engine.cache.recurrence_plan import NO_ROW, RecurrencePlan, plan_recurrence
from recontext.errors import InputError

TokenIds = Sequence[int]
Edge = tuple[int, Hashable]

MAX_PADDING_FACTOR = 16
"""The padded keys that a layer gathers for one batch may be this many times the batch's token limit."""


@dataclass
class PrefixTree:
    """A trie of computed tokens. A token's node is its slot in `cache`. The roots are negative nodes."""

    cache: KVCache = field(default_factory=KVCache)
    children: dict[Edge, int] = field(default_factory=dict)
    """Maps a node and a token to the child node, or for an edited copy to its first slot."""


@dataclass(frozen=True)
class SuffixNodes:
    """The nodes of one suffix in a `PrefixTree`."""

    sequence: int
    path: list[int]
    """For each token, the slot that later tokens attend to."""
    computed_nodes: list[int | None]
    """For each token, the node that computes it. It differs from `path` only in an edited copy."""


class PendingTreeNodes:
    """The nodes that one pass adds to a tree: its rows, and the slots of edited copies between them."""

    def __init__(self, tree: PrefixTree, computes_copies: bool = False) -> None:
        """Extend `tree`. With `computes_copies`, an edited copy's tokens are rows even if nothing reads them."""
        self.tree = tree
        self._computes_copies = computes_copies
        self.tokens: list[int] = []
        """The token id of each row."""
        self.node_rows: dict[int, int] = {}
        self.slot_count = 0
        """The number of slots that the pass adds."""
        self.children: dict[Edge, int] = {}
        self.copies: list[CopySlots] = []
        self.segments: list[list[int]] = []
        """For each run of rows, the path to its last row."""
        self.row_counts: list[int] = []
        self.sequences: list[int] = []
        """The row count and the sequence index of each segment."""

    def add_suffix(self, suffix: TokenIds, output_count: int) -> SuffixNodes:
        """Add `suffix`. Its last `output_count` tokens are rows of this pass, even if the tree already has them."""
        nodes = SuffixNodes(get_sequence_index(suffix) or 0, [], [])
        self._extend_nodes(nodes, suffix, len(suffix) - output_count)
        return nodes

    def add_fork(self, parent: SuffixNodes, tokens: TokenIds) -> SuffixNodes:
        """Add `tokens` after `parent`, as rows that no earlier suffix shares, even if it has the same tokens."""
        self.children.clear()
        nodes = SuffixNodes(parent.sequence, list(parent.path), list(parent.computed_nodes))
        self._extend_nodes(nodes, tokens, len(parent.path))
        return nodes

    def _extend_nodes(self, nodes: SuffixNodes, tokens: TokenIds, first_output: int) -> None:
        for edit, run in groupby(tokens, get_copy_edit):
            token_ids = list(map(int, run))
            if edit is None:
                new_nodes = self._add_tokens(nodes, token_ids, first_output)
                nodes.path.extend(new_nodes)
                nodes.computed_nodes.extend(new_nodes)
            else:
                for copy_ids in batched(token_ids, edit.token_count):  # Adjacent copies can have equal edits.
                    self._add_copy(nodes, list(copy_ids), edit, first_output)

    def get_rows(self, nodes: SuffixNodes, token_indices: Iterable[int]) -> list[int]:
        """Return the rows that compute the tokens at `token_indices` of a suffix."""
        return [self.node_rows[cast(int, nodes.computed_nodes[index])] for index in token_indices]

    def list_slot_rows(self) -> list[int]:
        """List the row of each new slot. A copy's slot gets row 0."""
        first_slot = self.tree.cache.length
        return [self.node_rows.get(slot, 0) for slot in range(first_slot, first_slot + self.slot_count)]

    def plan_recurrence(self, retained_slots: Sequence[int]) -> RecurrencePlan:
        """Plan a recurrent layer's calls, which return the states after `retained_slots`.

        A branch of `tree` may be continued only from its end. An edited copy has the states of its computed tokens.
        """
        rows = dict(self.node_rows)
        for copy in self.copies:
            rows.update(zip(copy.slots, map(self.node_rows.__getitem__, copy.computed_slots), strict=True))
        parent_rows = {
            rows[path[-row_count]]: rows.get(path[-row_count - 1], NO_ROW) if len(path) > row_count else NO_ROW
            for path, row_count in zip(self.segments, self.row_counts, strict=True)
        }
        return plan_recurrence(parent_rows, len(self.tokens), [rows[slot] for slot in retained_slots])

    def _allocate_slots(self, edge: Edge, count: int) -> int:
        self.children[edge] = self.tree.cache.length + self.slot_count
        self.slot_count += count
        return self.children[edge]

    def _find_child(self, edge: Edge, needs_output: bool) -> int | None:
        if not needs_output and edge in self.tree.children:
            return self.tree.children[edge]
        return self.children.get(edge)

    def _add_tokens(self, nodes: SuffixNodes, token_ids: list[int], first_output: int) -> list[int]:
        """Return the nodes of `token_ids` after `nodes.path`. The new ones form a segment."""
        node = _get_last_node(nodes)
        run_nodes = []
        previous_row_count = len(self.tokens)
        for depth, token_id in enumerate(token_ids, len(nodes.path)):
            child = self._find_child((node, token_id), depth >= first_output)
            if child is None:
                child = self._allocate_slots((node, token_id), 1)
                self.node_rows[child] = len(self.tokens)
                self.tokens.append(token_id)
            run_nodes.append(child)
            node = child
        if len(self.tokens) > previous_row_count:
            self.segments.append(nodes.path + run_nodes)
            self.row_counts.append(len(self.tokens) - previous_row_count)
            self.sequences.append(nodes.sequence)
        return run_nodes

    def _add_copy(self, nodes: SuffixNodes, token_ids: list[int], edit: CopyEdit, first_output: int) -> None:
        """Add the copy's edited slots to `nodes.path`, and its unedited tokens as a branch if they are needed."""
        if len(token_ids) != edit.token_count:
            raise InputError(f"A suffix holds {len(token_ids)} of an edited copy's {edit.token_count} tokens.")
        depth = len(nodes.path)
        edge = _get_last_node(nodes), (edit, *token_ids)
        needs_output = depth + len(token_ids) > first_output
        first_slot = self._find_child(edge, needs_output)
        computed_nodes = []
        if needs_output or self._computes_copies or (first_slot is None and edit.needs_computation):
            computed_nodes = self._add_tokens(nodes, token_ids, first_output)
        if first_slot is None:
            first_slot = self._allocate_slots(edge, len(token_ids))
            self.copies.append(CopySlots(edit, depth, range(first_slot, first_slot + len(token_ids)), computed_nodes))
        nodes.path.extend(range(first_slot, first_slot + len(token_ids)))
        nodes.computed_nodes.extend(computed_nodes or [None] * len(token_ids))


def _get_last_node(nodes: SuffixNodes) -> int:
    """Return the end of the path. Each sequence index has a separate root, so sequences share no node."""
    return nodes.path[-1] if nodes.path else -1 - nodes.sequence


def _count_shared_tokens(first: TokenIds, second: TokenIds) -> int:
    for index, (first_token, second_token) in enumerate(zip(first, second, strict=False)):
        if first_token != second_token:
            return index
    return min(len(first), len(second))


def count_segments(tokens: TokenIds) -> int:
    """Return the maximum number of segments that `tokens` take in a pass: each edited copy interrupts a segment."""
    return sum(1 for _ in groupby(tokens, get_copy_edit))


def group_suffixes(
    suffixes: Sequence[TokenIds],
    extra_token_counts: Sequence[int],
    branch_counts: Sequence[int],
    token_limit: int,
    suffix_limit: float = math.inf,
    pads_copies: bool = True,
) -> Iterator[list[int]]:
    """Yield groups of indices into `suffixes`, of at most `token_limit` distinct tokens or of one distinct suffix.

    Each suffix is followed by `extra_token_counts` more tokens, in `branch_counts` segments. A layer gathers every
    segment's keys at the length of the longest, so that padded size is bounded too. Equal suffixes share a group,
    which has at most `suffix_limit` distinct ones. Without `pads_copies`, the segments between edited copies do not
    count: attention in blocks gathers a bounded number of keys at a time.
    """

    def get_sort_key(index: int) -> tuple[int, list[int]]:
        return get_sequence_index(suffixes[index]) or 0, list(suffixes[index])

    group: list[int] = []
    token_count = segment_count = max_length = suffix_count = 0
    for index in sorted(range(len(suffixes)), key=get_sort_key):
        suffix = suffixes[index]
        previous_suffix = suffixes[group[-1]] if group else ()
        length = len(suffix) + extra_token_counts[index]
        new_token_count = length - _count_shared_tokens(suffix, previous_suffix)
        max_length = max(max_length, length)
        new_segment_count = branch_counts[index] + (count_segments(suffix) - 1 if pads_copies else 0)
        padded_token_count = (segment_count + new_segment_count) * max_length
        is_full = token_count + new_token_count > token_limit or padded_token_count > MAX_PADDING_FACTOR * token_limit
        is_distinct = list(suffix) != list(previous_suffix)
        if group and is_distinct and (is_full or suffix_count == suffix_limit):
            yield group
            group = []
            token_count = segment_count = suffix_count = 0
            new_token_count = max_length = length
        group.append(index)
        suffix_count += is_distinct
        token_count += new_token_count
        segment_count += new_segment_count
    if group:
        yield group
