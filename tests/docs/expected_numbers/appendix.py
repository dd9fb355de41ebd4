"""Expected passages of docs/appendix.md on the runs' limits, and the entry point for all of that page's passages."""

from experiments.report.bundled_results import RESULTS_DIRECTORY
from experiments.store import read_run
from paper_figs.item_scores import estimate_metric
from tests.docs.expected_numbers import appendix_heads, appendix_probes
from tests.docs.expected_numbers.common import (
    ACCURACY,
    CONTROLS_RUN,
    RELEVANCE_RUN,
    RUN_2K,
    RUN_8K,
    RUN_30K,
    RUN_128K,
    count_questions,
)
from tests.helpers.bundled_results import format_estimate, format_task_difference, get_scores

EXCLUDED_TAG = "answer_scores_excluded"


def load_excluded_records():
    """Map the name of each shipped run that has excluded records to those records."""
    records_by_run = {}
    for path in sorted(RESULTS_DIRECTORY.glob("*/run.json")):
        if records := [record for record in read_run(path.parent).records() if EXCLUDED_TAG in record.tags]:
            records_by_run[path.parent.name] = records
    return records_by_run


def generate_exclusion_claims():
    records_by_run = load_excluded_records()
    records = [record for run_records in records_by_run.values() for record in run_records]
    question_count = len({record.item for record in records})
    yield f"{len(records)} records of {question_count} questions, in {len(records_by_run)} runs"
    for run in (RUN_30K, CONTROLS_RUN, RUN_128K):
        scored_count, total_count = (len(get_scores(run, "vanilla", metric)) for metric in ("answer_logprob", ACCURACY))
        yield f"{scored_count} of {total_count}"


def generate_ceiling_claims():
    recall, focused = (get_scores(RUN_128K, "focused", metric) for metric in ("evidence_recall", ACCURACY))
    hits = {key: value for key, value in focused.items() if recall[key] > 0}
    misses = {key: value for key, value in focused.items() if recall[key] == 0}
    gold = get_scores(RUN_128K, "gold", ACCURACY)
    hit_difference, miss_difference = (
        format_estimate(estimate_metric(ACCURACY, subset, gold).interval) for subset in (hits, misses)
    )
    yield f"on the {len(hits)} questions where `focused` replays a gold sentence, it beats gold by {hit_difference}"
    yield f"on the other {len(misses)} the difference is {miss_difference}"


def count_changed_scores(run, reference_run, label):
    """Count the scores of `label` in `run` that differ from those in `reference_run`."""
    scores, reference_scores = (get_scores(name, label, ACCURACY) for name in (run, reference_run))
    return sum(scores[key] != reference_scores[key] for key in scores)


def generate_run_claims():
    runs = (RUN_30K, RUN_8K, RUN_2K)
    repeated_answer_counts = (count_questions(run) - count_questions(run, answer_elsewhere=0) for run in runs)
    yield "for {}, {} and {} of the questions".format(*repeated_answer_counts)
    changed_counts = (count_changed_scores(RELEVANCE_RUN, RUN_128K, label) for label in ("vanilla", "gold"))
    yield "{} of vanilla's scores and {} of gold's".format(*changed_counts)
    labels = ("vanilla", "recontext", "focused", "gold")
    yield f"at most {max(count_changed_scores(CONTROLS_RUN, RUN_30K, label) for label in labels)} of a method's 70"


def generate_claims():
    yield from generate_exclusion_claims()
    yield from generate_ceiling_claims()
    yield from generate_run_claims()
    recall_change = format_task_difference("wording-heads", "recontext R=1", "evidence_recall", "quoted", "paper")
    yield f"a change of {recall_change}"
    yield from appendix_heads.generate_claims()
    yield from appendix_probes.generate_claims()
