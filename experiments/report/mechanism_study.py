"""`python -m experiments.report.mechanism_study [RUN_30K RUN_8K RUN_2K]` prints the tables of docs/mechanism.md."""

import argparse
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from experiments.analysis.gain_calibration import evaluate_runs
from experiments.analysis.mechanism_predictions import Outcome, score_predictions
from experiments.report.bundled_results import RESULTS_DIRECTORY
from experiments.report.figure_inputs import read_sources
from experiments.store import read_run
from paper_figs.arm_table import CAUSES, ArmTable, list_arm_tables
from paper_figs.item_scores import MetricEstimate
from paper_figs.stats import Interval
from probes.mechanism import ARMS

BUNDLED_RUNS = tuple(RESULTS_DIRECTORY / f"mechanism-350M-{length}" for length in ("30K", "8K", "2K"))
_METRIC_TITLES = {
    "logprob": "Gain",
    "substring_match": "Substring match",
    "f1": "F1",
    "greedy_match": "Greedy match",
    "gold_log_odds": "H's log-odds",
}
_VERDICTS = {True: "Holds", False: "**Fails**", None: "No estimate"}


def render_study_tables(long_run: Path, medium_run: Path, short_run: Path) -> list[str]:
    """Render in Markdown the causes at 2K and 30K, the arms at 30K and at 8K, and the outcome of each prediction."""
    long, medium, short = (
        list_arm_tables(read_sources([run]).model_results[0])[0] for run in (long_run, medium_run, short_run)
    )
    evaluations = evaluate_runs(read_run(short_run).records(), read_run(long_run).records())
    paired_tables = [short.select_shared_items(long), long.select_shared_items(short)]
    cause_titles = [f"{title} at {length}" for title in ("Gain", "Share") for length in ("2K", "30K")]
    outcomes = score_predictions(long, medium, short, evaluations)
    return [
        _render_table(["Cause", *cause_titles], _list_cause_rows(paired_tables)),
        _render_table(["At 30K, minus `vanilla`", *_METRIC_TITLES.values()], _list_arm_rows(long)),
        _render_table(["At 8K, minus `vanilla`", *_METRIC_TITLES.values()], _list_arm_rows(medium)),
        _render_table(["", "Quantity", "Predicted", "Measured", "Verdict"], map(_format_outcome, outcomes)),
    ]


def _list_arm_rows(table: ArmTable) -> Iterator[list[str]]:
    for arm in ARMS:
        if arm in table.records and arm not in ("vanilla", "patched", "zero_rotation"):
            estimates = (table.estimate_difference(arm, "vanilla", metric) for metric in _METRIC_TITLES)
            yield [f"`{arm}`", *map(_format, estimates)]


def _list_cause_rows(tables: Sequence[ArmTable]) -> Iterator[list[str]]:
    for cause, arms in (CAUSES | {"all": ("text", "vanilla")}).items():
        gains = [table.estimate_difference(*arms) for table in tables]
        shares = [table.estimate_share(*arms) for table in tables]
        yield [cause.capitalize(), *map(_format, gains), *map(_format, shares)]


def _format_outcome(outcome: Outcome) -> list[str]:
    if math.isinf(outcome.low):
        predicted = f"Under {outcome.high:.2g}"
    elif math.isinf(outcome.high):
        predicted = f"Over {outcome.low:.2g}"
    else:
        predicted = f"{outcome.low:g} to {outcome.high:g}"
    return [outcome.prediction, outcome.quantity, predicted, _format(outcome.estimate), _VERDICTS[outcome.holds]]


def _format(estimate: MetricEstimate | Interval | None) -> str:
    interval = estimate.interval if isinstance(estimate, MetricEstimate) else estimate
    if interval is None:
        return "None"
    numbers = [number for number in interval if number is not None]
    decimals = 3 if abs(interval.estimate) > 0 and max(map(abs, numbers)) < 0.05 else 2
    value, *bounds = (f"{number:z.{decimals}f}" for number in numbers)
    return f"{value} [{', '.join(bounds)}]" if bounds else value


def _render_table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    header, *body = (f"| {' | '.join(cells)} |" for cells in (titles, *rows))
    return "\n".join([header, "|" + "---|" * len(titles), *body])


def main() -> None:
    """Print the tables for the three run directories on the command line, or for the bundled runs."""
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in zip(("run_30k", "run_8k", "run_2k"), BUNDLED_RUNS, strict=True):
        parser.add_argument(name, type=Path, nargs="?", default=default)
    arguments = parser.parse_args()
    print("\n\n".join(render_study_tables(arguments.run_30k, arguments.run_8k, arguments.run_2k)))


if __name__ == "__main__":
    main()
