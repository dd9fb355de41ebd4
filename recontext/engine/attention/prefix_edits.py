"""Moved and biased spans of a prefix, whose cache is neither copied nor written.

The edited positions are excluded from the fused attention over the prefix. They form one small extra segment, with a
score bias for each sequence, and the two results are merged by log-sum-exp.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from recontext.engine.cache.rotary import KeyShift, RotaryLayouts
from recontext.engine.hardware.devices import copy_to_device
from recontext.engine.model.spec import Head
from recontext.errors import InputError


@dataclass(frozen=True)
class SpanEdit:
    """A change to the keys at some positions of a prefix, or to the scores on them.

    Attributes:
        positions: The prefix positions of the span.
        shift: The number of positions by which its keys are rotated forward. None if the span is not moved.
        bias: The value that is added to the scores on the span. Minus infinity blocks it.
        heads: The heads that add `bias`. None stands for all.
        sequence: The index of the one sequence to which the edit applies. None stands for all.
    """

    positions: range
    shift: int | None = None
    bias: float = 0.0
    heads: frozenset[Head] | None = None
    sequence: int | None = None


EditSet = tuple[SpanEdit, ...]


def check_compatible_edits(first: SpanEdit, second: SpanEdit) -> None:
    """Reject two edits of overlapping positions in one sequence, unless they bias, or move and bias, the same span."""
    share_sequence = None in (first.sequence, second.sequence) or first.sequence == second.sequence
    overlap = first.positions.start < second.positions.stop and second.positions.start < first.positions.stop
    are_moves = first.shift is not None and second.shift is not None
    if share_sequence and overlap and (first.positions != second.positions or are_moves):
        raise InputError(
            f"The span at the tokens {second.positions} overlaps the span at {first.positions}, which is already "
            "moved or biased. Use disjoint spans."
        )


class EditedSegment:
    """The edited positions of one batch. A position has one column for each rotation that some edit set gives it."""

    def __init__(
        self, edit_sets: Sequence[EditSet], prefix_length: int, rotary_layouts: RotaryLayouts, device: torch.device
    ) -> None:
        self._edit_sets = edit_sets
        self._device = device
        edits = [edit for edit_set in edit_sets for edit in edit_set]
        self._has_head_biases = any(edit.heads is not None for edit in edits)
        self._excluded = np.unique(np.concatenate([edit.positions for edit in edits]))
        sources = np.broadcast_to(self._excluded, (len(edit_sets), len(self._excluded)))
        targets = sources.copy()
        for set_targets, edit_set in zip(targets, edit_sets, strict=True):
            for edit in edit_set:
                set_targets[self._locate_span(edit)] += edit.shift or 0
        # Each pair of a source and a target is encoded as one integer, since `unique` is slow on rows.
        stride = targets.max() + 1
        pairs, columns = np.unique(sources * stride + targets, return_inverse=True)
        self._columns = columns.reshape(sources.shape)
        """[edit set, excluded position]: the column that each edit set attends to."""
        source_positions, target_positions = (pairs // stride).tolist(), (pairs % stride).tolist()
        self.positions = copy_to_device(source_positions, device)
        """[column]: the prefix position whose key and value each column has."""
        self._key_shift = KeyShift(rotary_layouts, source_positions, target_positions)
        self._bias_tables: dict[int | None, Tensor] = {}
        bounds = np.concatenate([[-1], self._excluded, [prefix_length]])
        gaps = np.flatnonzero(np.diff(bounds) > 1)
        self.unedited_ranges = [range(bounds[index] + 1, bounds[index + 1]) for index in gaps]
        """The runs of prefix positions that no edit set changes."""

    def _locate_span(self, edit: SpanEdit) -> slice:
        return slice(*self._excluded.searchsorted([edit.positions.start, edit.positions.stop]))

    def select_keys(self, layer: int, prefix_keys: Tensor) -> Tensor:
        """Return the columns' keys [batch, group, column, d_head], rotated."""
        return self._key_shift.rotate_keys(layer, prefix_keys.index_select(2, self.positions.to(prefix_keys.device)))

    def get_bias_table(self, layer: int, head_count: int) -> Tensor:
        """Return the score biases [edit set, head or 1, column]. Another edit set's columns have minus infinity."""
        cache_key = layer if self._has_head_biases else None
        if cache_key not in self._bias_tables:
            table_shape = len(self._edit_sets), head_count if self._has_head_biases else 1, len(self.positions)
            table = np.full(table_shape, -np.inf, np.float32)
            for biases, columns, edit_set in zip(table, self._columns, self._edit_sets, strict=True):
                biases[:, columns] = 0
                for edit in edit_set:
                    heads = [head for head in range(len(biases)) if edit.heads is None or (layer, head) in edit.heads]
                    biases[np.ix_(heads, columns[self._locate_span(edit)])] += edit.bias
            self._bias_tables[cache_key] = copy_to_device(table, self._device)
        return self._bias_tables[cache_key]


class PrefixEditor:
    """The span edits of one call, which builds the `EditedSegment` of each batch once."""

    def __init__(self, edits: EditSet, prefix_length: int, rotary_layouts: RotaryLayouts, device: torch.device) -> None:
        self.edits = edits
        self._prefix_length = prefix_length
        self._rotary_layouts = rotary_layouts
        self._device = device
        self._segments: dict[tuple[int, ...], tuple[EditedSegment, list[int]] | None] = {}

    def get_segment(self, sequences: Sequence[int]) -> tuple[EditedSegment, list[int]] | None:
        """Return the segment for `sequences` and the index of each one's edit set, or None if none has an edit."""
        cache_key = tuple(sequences)
        if cache_key not in self._segments:
            set_indices: dict[EditSet, int] = {}
            indices = [set_indices.setdefault(self._select_edits(index), len(set_indices)) for index in sequences]
            self._segments[cache_key] = None
            if any(set_indices):
                segment = EditedSegment(list(set_indices), self._prefix_length, self._rotary_layouts, self._device)
                self._segments[cache_key] = segment, indices
        return self._segments[cache_key]

    def _select_edits(self, sequence: int) -> EditSet:
        return tuple(edit for edit in self.edits if edit.sequence in (None, sequence))
