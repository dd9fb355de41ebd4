"""The table and the sentence that summarise the `mechanism` probe, in the terminal and in the report."""

from experiments.report.table_formats import Cell, Table, format_interval
from paper_figs.arm_table import ARM_DESCRIPTIONS, CAUSES, ArmTable
from paper_figs.stats import Interval

_COLUMNS_BY_METRIC = {
    "logprob": "answer log-probability",
    "substring_match": "right answers",
    "gold_log_odds": "log-odds of attention on gold",
}


def build_arm_table(table: ArmTable) -> Table:
    """Build a table of each main arm of `table`, minus `vanilla`."""
    rows: list[list[Cell]] = []
    for arm, description in ARM_DESCRIPTIONS.items():
        estimates = [table.estimate_difference(arm, "vanilla", metric) for metric in _COLUMNS_BY_METRIC]
        if cells := [format_interval(*estimate.interval, "+") for estimate in estimates if estimate]:
            rows.append([arm, description, *cells])
    title = f"Why replay works on {table.results.display_name} at {table.length:,} tokens: each arm minus no replay"
    return Table(title, ["arm", "gold is read as", *_COLUMNS_BY_METRIC.values()], rows)


def describe_causes(table: ArmTable) -> str | None:
    """Return a sentence that splits the text copy's gain into `CAUSES`, or None if `table` lacks one of their arms."""
    gain = table.estimate_difference("text", "vanilla")
    parts = {cause: table.estimate_difference(*arms) for cause, arms in CAUSES.items()}
    phrases = [f"{cause} {_format_nats(part.interval)}" for cause, part in parts.items() if part]
    if gain is None or len(phrases) < len(CAUSES):
        return None
    return (
        f"On {table.results.display_name} at {table.length:,} tokens, replaying the gold sentences changes the "
        f"answer's log-probability by {_format_nats(gain.interval)} nats (n = {gain.n}). "
        f"Its parts are {', '.join(phrases)}. Theorem 1 models only duplication."
    )


def _format_nats(interval: Interval) -> str:
    return format_interval(*interval, "+")
