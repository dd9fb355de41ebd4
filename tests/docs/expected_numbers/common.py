"""Names of bundled runs and labels, and formatters that several pages share."""

from pathlib import Path

from tests.helpers.bundled_results import format_mean, get_scores

ROOT = Path(__file__).parents[3]
RUN_2K, RUN_8K, RUN_30K = "granite-350M-2K", "granite-350M-8K", "granite-350M-30K"
RUN_3B, RUN_128K, STORIES_RUN = "SmolLM3-3B-30K", "granite-1B-128K", "granite-350M-stories"
RELEVANCE_RUN, ALIGNMENT_RUN, CONTROLS_RUN = "relevance-128K", "alignment-30K", "controls-30K"
NO_PREFILL_RUN, NO_PREFILL_LABEL = "no-prefill-30K", "focused without=question alone=True"
ACCURACY = "substring_match"
GOLD_COPY = "dilution hit distractors=0"


def format_accuracy(run, label):
    return format_mean(run, label, ACCURACY, 0)


def count_questions(run, label="vanilla", metric=ACCURACY, **tags):
    return len(get_scores(run, label, metric, **tags))
