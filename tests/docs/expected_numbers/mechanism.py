"""Expected passages of the README and docs/findings.md on why replay works."""

from experiments.analysis.gain_calibration import evaluate_runs
from paper_figs.arm_table import CAUSES, list_arm_tables
from tests.docs.expected_numbers.common import ACCURACY
from tests.helpers.bundled_results import format_estimate, load_results

SHORT_RUN, LONG_RUN = "mechanism-350M-2K", "mechanism-350M-30K"


def load_arm_tables():
    """Return the tables at 2K and at 30K, with the questions that the latter has."""
    (short,), (long,) = (list_arm_tables(load_results(run)) for run in (SHORT_RUN, LONG_RUN))
    return short.select_shared_items(long), long


def format_share(table, arm, baseline="vanilla"):
    return format_estimate(table.estimate_share(arm, baseline), 0)


def format_points(table, arm, baseline="vanilla"):
    return format_estimate(table.estimate_difference(arm, baseline, ACCURACY).interval, 0).replace("%", "")


def generate_readme_claims():
    _, long = load_arm_tables()
    yield f"Distance gives {format_share(long, *CAUSES['distance'])}"
    yield f"theorem models, {format_share(long, *CAUSES['duplication'])}"
    yield f"unfinished: n = {long.estimate_difference('text', 'vanilla').n} questions"


def generate_findings_claims():
    short, long = load_arm_tables()
    long_gain, short_gain = (table.estimate_difference("text", "vanilla") for table in (long, short))
    yield f"n = {long_gain.n} NQ questions"
    yield f"by {format_estimate(long_gain.interval)} nats, and at 2K by {format_estimate(short_gain.interval)}"
    for cause, title_end in {"duplication": "position", "distance": "question", "re-encoding": "text"}.items():
        yield f"{title_end} | {format_share(short, *CAUSES[cause])} | {format_share(long, *CAUSES[cause])} |"
    yield f"original near gives {format_share(long, 'moved')}"
    yield f"{format_share(long, 'header')} for the replay's header alone, and {format_share(long, 'wrong')} for a wrong"
    yield f"{format_points(long, 'duplicate')} points, where replay adds {format_points(long, 'text')}"
    yield f"no copy, gives {format_share(long, 'biased')}"
    yield f"beats replay,** by {format_points(long, 'isolated', 'text')} points"
    text_records = [record for record in load_results(LONG_RUN).records if record.arm in ("text", None)]
    evaluation = evaluate_runs(load_results(SHORT_RUN).records, text_records)["text"]
    yield f"predicts {format_estimate(evaluation.scores['calibrated'].mean_ratio, 0)} of the mean gain"
    yield f"correlation of {format_estimate(evaluation.scores['calibrated'].spearman)}"
