"""Expected passages of docs/data.md on labelled replay in the built-in chat task."""

from tests.docs.expected_numbers.common import ACCURACY
from tests.helpers.bundled_results import format_gain, format_mean, get_scores

RUN = "chat"
LABELLED, UNLABELLED = "recontext labelled", "recontext unlabelled"
ARMS = ("vanilla", LABELLED, UNLABELLED, "random labelled", "gold labelled", "gold unlabelled")
PLANNED_COMPARISONS = [
    (LABELLED, UNLABELLED),
    (LABELLED, "vanilla"),
    (UNLABELLED, "vanilla"),
    (LABELLED, "random labelled"),
    ("gold labelled", "vanilla"),
    ("gold labelled", "gold unlabelled"),
]


def format_row(title, cells):
    return f"| {title} | {' | '.join(cells)} |"


def format_point_estimate(label, metric, decimals):
    values = get_scores(RUN, label, metric).values()
    return f"{sum(values) / len(values):.{decimals}f}" if values else ""


def generate_claims():
    yield f"{len(get_scores(RUN, LABELLED, ACCURACY))} questions"
    for label in ARMS:
        recall = format_point_estimate(label, "evidence_recall", 2) or "none"
        cells = [format_mean(RUN, label, ACCURACY), recall, format_point_estimate(label, "replay_tokens", 0)]
        yield format_row(label, cells)
    for label, baseline in PLANNED_COMPARISONS:
        metrics = (ACCURACY, "exact_match", "answer_logprob", "answer_margin")
        yield format_row(f"{label} − {baseline}", [format_gain(RUN, label, baseline, metric) for metric in metrics])
