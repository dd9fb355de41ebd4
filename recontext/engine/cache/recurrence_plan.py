"""The order in which a recurrent layer computes the rows of a prefix tree, so that each branch follows its parent."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

NO_ROW = -1
"""The parent of a row that follows the state from before the pass."""


class RowRun(NamedTuple):
    """The rows `start` to `stop`, of which each follows the previous one, and the first follows `parent_row`."""

    start: int
    stop: int
    parent_row: int


@dataclass(frozen=True)
class RecurrencePlan:
    """The calls of each recurrent mixer in one pass. A state exists only after the last row of a run."""

    calls: list[list[RowRun]]
    """The runs of one call have equal lengths, and their parents are in earlier calls."""
    retained_rows: Sequence[int]
    """The rows whose states the pass returns."""


def plan_recurrence(parent_rows: Mapping[int, int], row_count: int, retained_rows: Sequence[int]) -> RecurrencePlan:
    """Split `row_count` rows into runs, and batch them. A row not in `parent_rows` follows the previous one."""
    branches = {row: parent for row, parent in parent_rows.items() if parent != row - 1}
    boundaries = {0, row_count, *branches, *(row + 1 for row in (*branches.values(), *retained_rows))}
    level_by_last_row = {NO_ROW: 0}
    runs_by_call = defaultdict(list)
    for start, stop in pairwise(sorted(boundaries)):
        run = RowRun(start, stop, branches.get(start, start - 1))
        level = level_by_last_row[stop - 1] = level_by_last_row[run.parent_row] + 1
        runs_by_call[level, stop - start].append(run)
    return RecurrencePlan([runs_by_call[key] for key in sorted(runs_by_call)], retained_rows)
