"""Token ids that carry a suffix's sequence index and the edits of its copies.

The annotation is part of the token, so it survives slicing and concatenation, and two suffixes that differ in it are
unequal as cache keys.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from recontext.engine.cache.kv_cache import KVCache


@dataclass(frozen=True)
class CacheSlice:
    """The slots of `cache` from `start` on."""

    cache: KVCache
    start: int
    position: int | None = None
    """The position to which the key in slot `start` is rotated. None stands for `start`."""

    @property
    def key_position(self) -> int:
        """The position to which the key in slot `start` is rotated."""
        return self.start if self.position is None else self.position


@dataclass(frozen=True)
class CopyEdit:
    """Replaces the keys and values that later tokens read from a run of `token_count` suffix tokens.

    Among themselves the run's tokens attend as if there were no edit. They are not computed if nothing needs them.
    """

    token_count: int
    keys: CacheSlice | None = None
    values: CacheSlice | None = None
    """None stands for the keys or values that the run computes."""
    key_position: int | None = None
    """The position to which the first key is rotated. None stands for the run's position in the prompt."""
    gate: float = 1.0
    """Multiplies the exponentiated scores on the run."""

    @property
    def needs_computation(self) -> bool:
        """Whether the run's tokens have to be computed to obtain its keys or values."""
        return self.keys is None or self.values is None

    @property
    def replaces_cache(self) -> bool:
        """Whether any keys or values come from another cache."""
        return self.keys is not None or self.values is not None


class AnnotatedToken(int):
    """A token id with the index of the sequence that it starts, or with the edit of the copy that it belongs to."""

    sequence: int | None
    copy_edit: CopyEdit | None

    def __new__(cls, token_id: int, sequence: int | None = None, copy_edit: CopyEdit | None = None) -> Self:
        token = super().__new__(cls, token_id)
        token.sequence, token.copy_edit = sequence, copy_edit
        return token

    def _get_key(self) -> tuple[int, int | None, CopyEdit | None]:
        return int(self), self.sequence, self.copy_edit

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AnnotatedToken) and self._get_key() == other._get_key()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._get_key())


def get_copy_edit(token: int) -> CopyEdit | None:
    """Return the edit of the copy that `token` belongs to, if any."""
    return token.copy_edit if isinstance(token, AnnotatedToken) else None


def get_sequence_index(suffix: Sequence[int]) -> int | None:
    """Return the sequence index with which `suffix` is annotated, if any."""
    return suffix[0].sequence if suffix and isinstance(suffix[0], AnnotatedToken) else None


def annotate_sequence(suffix: Sequence[int], sequence: int) -> list[int]:
    """Return `suffix` with the sequence index `sequence`, unless it has one already."""
    if not suffix or get_sequence_index(suffix) is not None:
        return list(suffix)
    return [AnnotatedToken(suffix[0], sequence, get_copy_edit(suffix[0])), *suffix[1:]]


def annotate_copy(token_ids: Sequence[int], edit: CopyEdit) -> list[int]:
    """Return `token_ids`, the tokens of one copy, with `edit` on each."""
    return [AnnotatedToken(token_id, copy_edit=edit) for token_id in token_ids]


def scale_copy_gates(suffix: Sequence[int], copies: Sequence[range], factor: float) -> list[int]:
    """Return `suffix` with the gate of each of `copies` multiplied by `factor`. A plain copy's gate is 1."""
    tokens = list(suffix)
    for copy in filter(None, copies):
        edit = get_copy_edit(suffix[copy.start]) or CopyEdit(len(copy))
        gated_edit = replace(edit, gate=edit.gate * factor)
        tokens[copy.start : copy.stop] = annotate_copy(suffix[copy.start : copy.stop], gated_edit)
    sequence = get_sequence_index(suffix)
    return tokens if sequence is None else annotate_sequence(tokens, sequence)
