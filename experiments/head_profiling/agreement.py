"""The agreement between two tables of head scores. It imports no torch, so that `compare-heads` starts quickly."""

from typing import Any

import numpy as np
from scipy.stats import spearmanr


def compute_agreement(
    first: np.ndarray, second: np.ndarray, size: int, layers: list[int] | None = None
) -> dict[str, Any]:
    """Compare the score tables `first` and `second`, both [layer, head], restricted to `layers` if it is given.

    Returns:
        `shared`, the number of heads in the top `size` of both; `of`, its maximum; and `spearman`, the rank
        correlation over all heads, which is None if a table is constant.
    """
    if layers is not None:
        first, second = first[layers], second[layers]
    first_top, second_top = (np.argsort(-table.ravel(), kind="stable")[:size] for table in (first, second))
    shared_count = len(np.intersect1d(first_top, second_top))
    correlation = None
    if np.ptp(first) > 0 and np.ptp(second) > 0:
        correlation = round(float(spearmanr(first.ravel(), second.ravel()).statistic), 3)
    return {"shared": shared_count, "of": min(size, first.size), "spearman": correlation}
