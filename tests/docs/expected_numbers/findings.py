"""Expected passages for every interval in docs/findings.md."""

from paper_figs.item_scores import estimate_metric
from tests.docs.expected_numbers import mechanism
from tests.docs.expected_numbers.common import (
    ACCURACY,
    ALIGNMENT_RUN,
    CONTROLS_RUN,
    GOLD_COPY,
    NO_PREFILL_LABEL,
    NO_PREFILL_RUN,
    RUN_2K,
    RUN_3B,
    RUN_8K,
    RUN_30K,
    RUN_128K,
    STORIES_RUN,
    count_questions,
    format_accuracy,
)
from tests.helpers.bundled_results import format_estimate, format_gain, format_mean, get_scores

RANDOM_CONTROL = "random match=recontext"


def format_points(run, label, baseline="vanilla", metric=ACCURACY, baseline_run=None, **tags):
    """Format `label` in `run` minus `baseline` in `baseline_run` (default: `run`), in percentage points."""
    scores = get_scores(run, label, metric, **tags)
    baseline_scores = get_scores(baseline_run or run, baseline, metric, **tags)
    return format_estimate(estimate_metric(metric, scores, baseline_scores).interval, 0).replace("%", "")


def format_recipe_recall(run):
    return format_mean(run, "recontext", "evidence_recall", 0)


def generate_accuracy_claims():
    for run in (RUN_30K, RUN_3B, RUN_128K, STORIES_RUN):
        cells = [format_accuracy(run, label) for label in ("vanilla", "recontext", "bm25", "focused", "gold")]
        yield f"| {count_questions(run)} | {' | '.join(cells)} |"
    leads = (format_points(run, "recontext", RANDOM_CONTROL) for run in (RUN_30K, RUN_3B))
    yield "by {} points on the 350M and {} on SmolLM3".format(*leads)
    yield f"exact match, {format_points(RUN_30K, 'recontext', RANDOM_CONTROL, 'exact_match')} points"
    yield f"{format_points(RUN_128K, 'recontext')} points. It finds only {format_recipe_recall(RUN_128K)}"
    yield f"help:** {format_points(RUN_30K, 'recontext', 'recontext R=1')} points"
    yield f"copies alone: {format_points(RUN_30K, 'recontext', 'recontext alone=True')} points"
    label_gain = format_points("chat", "recontext labelled", "recontext unlabelled")
    yield f"adds {label_gain} points (n = {count_questions('chat')})"


def generate_length_claims():
    gains = (format_points(run, "recontext") for run in (RUN_2K, RUN_8K, RUN_30K))
    yield "(n = {}), it gains {} points at 2K, {} at 8K and {} at 30K".format(count_questions(RUN_2K), *gains)
    changes = (format_points(RUN_30K, label, label, baseline_run=RUN_2K) for label in ("vanilla", "gold"))
    yield "by {} points with no replay, and by {} with gold".format(*changes)
    run = "main-360M"
    yield f"(n = {count_questions(run)}), the recipe raises the answer's log-probability by"
    yield f"{format_gain(run, 'recontext')} nats. But"
    yield f"random sentences is {format_gain(run, 'recontext', RANDOM_CONTROL)}"
    yield f"accuracy changes by {format_points(run, 'recontext')} points"


def generate_attention_claims():
    conditions = [("dilution-short", 1000), ("dilution-long", 32000)]
    rates = (format_mean(run, "dilution none", "gold_on_top", 0, length=length) for run, length in conditions)
    (count,) = {count_questions(run, "dilution none", "gold_on_top", length=length) for run, length in conditions}
    yield "for {} of questions at 1K tokens, and {} at 32K (NQ, n = {} each)".format(*rates, count)
    gains = (format_mean("dilution-long", label, "gain", 1, length=32000) for label in (GOLD_COPY, "dilution random"))
    yield "gains {} nats on the answer's first token, where a random sentence gains {}".format(*gains)
    recalls = map(format_recipe_recall, (RUN_2K, RUN_30K))
    yield "{} of the gold sentences at 2K, and {} at 30K (n = {})".format(*recalls, count_questions(RUN_30K))
    loss = format_points(CONTROLS_RUN, "gold", "gold match=recontext")
    yield f"loses {loss} points, about half of its gain (NQ at 30K, n = {count_questions(CONTROLS_RUN)};"


def generate_selector_claims():
    leads = (format_points(run, "focused", "recontext") for run in (RUN_30K, RUN_3B, RUN_128K))
    yield "by {} points on the 350M at 30K, {} on SmolLM3 and {} on the 1B".format(*leads)
    leads = (format_points(run, "focused", "bm25") for run in (RUN_2K, RUN_8K, STORIES_RUN))
    (count,) = set(map(count_questions, (RUN_2K, RUN_8K, STORIES_RUN)))
    yield "BM25:** {}, {} and {} points (n = {} each)".format(*leads, count)
    difference = format_points(NO_PREFILL_RUN, NO_PREFILL_LABEL, "focused", baseline_run=RUN_30K)
    yield f"by {difference} points (30K, n = {count_questions(NO_PREFILL_RUN, NO_PREFILL_LABEL)};"
    over_recipe, over_focused = (
        format_points("amem-30K", "amem", baseline, baseline_run=RUN_30K) for baseline in ("recontext", "focused")
    )
    yield f"recipe by {over_recipe} points, the reverse"
    yield f"`focused`: {over_focused} (NQ at 30K, n = {count_questions('amem-30K', 'amem')})"


def generate_theorem_claims():
    metric = "rises_every_round"
    yield f"(1K tokens, n = {count_questions('controls', 'theorem gold', metric, gold_on_top=True)})"
    yield f"both times for {format_mean('controls', 'theorem gold', metric, 0, gold_on_top=True)}"
    gold_lead, control_lead = (
        format_points("controls", f"theorem {arm}", "theorem random", metric, gold_on_top=True)
        for arm in ("gold", "weighted")
    )
    yield f"That is {gold_lead} points"
    yield f"no copy, leads by {control_lead}"
    gains = (
        format_gain(ALIGNMENT_RUN, f"alignment {arm}", "alignment random", "cosine_gain", 3)
        for arm in ("gold", "recontext")
    )
    count = count_questions(ALIGNMENT_RUN, "alignment gold", "cosine_gain")
    yield "{} more to the cosine than random sentences do, and the recipe {} (NQ, n = {})".format(*gains, count)


def generate_claims():
    yield from mechanism.generate_findings_claims()
    yield from generate_accuracy_claims()
    yield from generate_length_claims()
    yield from generate_attention_claims()
    yield from generate_selector_claims()
    yield from generate_theorem_claims()
