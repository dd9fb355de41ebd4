"""The numbers printed in the ReContext paper. We measured none of them, so always show them with `SOURCE`."""

from pathlib import Path

import pandas as pd

from paper_figs.stats import average_rank

SOURCE = "as printed in the ReContext paper"


def published(table: int | None = None) -> pd.DataFrame:
    """Load the cells of the paper's tables.

    Args:
        table: A table number from 1 to 7, or None for all tables.

    Returns:
        One row per cell, with the columns table, model, setting, method, task, metric, value and source.

    Raises:
        ValueError: If the paper has no such table.
    """
    cells = pd.read_csv(Path(__file__).with_name("published.csv")).assign(source=SOURCE)
    if table is None:
        return cells
    if table not in set(cells["table"]):
        raise ValueError(f"table must be from 1 to {cells['table'].max()} or None: the paper has no Table {table}.")
    return cells[cells["table"] == table].reset_index(drop=True)


def average_ranks() -> dict[str, dict[str, float]]:
    """Recompute the average ranks of Table 1. Its cells are rounded, so these can differ from the printed ranks.

    Returns:
        The average rank by model and method. 1 is best.
    """
    scores = published(1).query("metric != 'avg_rank'")
    ranks = {}
    for model, cells in scores.groupby("model", sort=False):
        columns = cells.pivot(index=["task", "metric"], columns="method")["value"]
        ranks[str(model)] = average_rank(columns.to_dict("records"))
    return ranks


def mean_accuracy(method: str) -> float:
    """Compute the mean accuracy of `method` over the three models and eight tasks of Table 1."""
    cells = published(1).query("metric == 'acc'")
    return float(cells.groupby("method")["value"].mean()[method])


def relative_gain(method: str = "recontext", baseline: str = "vanilla") -> float:
    """Recompute the paper's headline number from Table 1.

    Args:
        method: The method whose gain is computed.
        baseline: The method that it is compared with.

    Returns:
        The gain in mean accuracy, as a fraction of the baseline's mean accuracy.
    """
    return mean_accuracy(method) / mean_accuracy(baseline) - 1
