"""Expected passages of docs/appendix.md on alignment, concentration, dilution and copies."""

from scipy.stats import pearsonr

from paper_figs.item_scores import align_scores
from tests.docs.expected_numbers.common import (
    ACCURACY,
    ALIGNMENT_RUN,
    GOLD_COPY,
    RELEVANCE_RUN,
    RUN_30K,
    count_questions,
)
from tests.helpers.bundled_results import (
    format_derived_mean,
    format_estimate,
    format_gain,
    format_group_difference,
    format_mean,
    format_task_difference,
    get_scores,
)


def format_corrected_claim():
    vanilla, gold = (get_scores(RUN_30K, label, ACCURACY) for label in ("vanilla", "gold"))
    cosine_gains = get_scores(ALIGNMENT_RUN, "alignment gold", "cosine_gain")
    is_corrected = {key: gold[key] for key in cosine_gains if not vanilla[key]}
    counts = f"Of the {len(is_corrected)} that vanilla gets wrong, `gold` corrects {sum(is_corrected.values()):.0f}"
    return f"{counts}, and in those the gold arm moves by {format_group_difference(cosine_gains, is_corrected, 3)} more"


def compute_cosine_correlation(arm):
    """Pearson's r between the gains in cosine and in log-probability, with its Fisher interval."""
    metrics = ("cosine_gain", "first_token_logprob_gain")
    values, _ = align_scores(*(get_scores(ALIGNMENT_RUN, f"alignment {arm}", metric) for metric in metrics))
    correlation = pearsonr(*values)
    return format_estimate((correlation.statistic, *correlation.confidence_interval()))


def generate_alignment_claims():
    yield f"shards (n = {count_questions(ALIGNMENT_RUN, 'alignment gold', 'cosine_gain')})"
    correlations = map(compute_cosine_correlation, ("gold", "recontext", "random"))
    yield "at {} with gold, {} with the recipe and {} with random sentences".format(*correlations)
    yield format_corrected_claim()
    lead = format_gain("controls", "theorem gold", "theorem random", "rises_every_round")
    yield f"by {lead} (n = {count_questions('controls', 'theorem gold', 'rises_every_round')})"


def generate_concentration_claims():
    metrics = ("top_0.1%_context", "top_0.1%_document", "null_top_0.1%_document")
    context, document, null = (format_mean(RELEVANCE_RUN, "concentration", metric, 0) for metric in metrics)
    yield f"it holds {context}"
    yield f"and {document} within the document alone (n = {count_questions(RELEVANCE_RUN)})"
    yield f"the latter is {null},"


def generate_dilution_claims():
    run = "dilution-short"
    gains = (format_mean(run, label, "gain", 1, length=4000) for label in ("dilution bias gold", GOLD_COPY))
    yield "no copy, gains {}, and a copy {}".format(*gains)
    falls = (
        format_task_difference(run, label, "logprob", "nq length=1000", "nq length=4000", 1)
        for label in ("dilution none", "dilution masked", GOLD_COPY)
    )
    yield "falls by {}, with all but gold masked by {}, and with gold replayed by {}".format(*falls)
    crowded_gain = format_mean("dilution-pools", "dilution hit distractors=16", "gain", 1)
    yield f"gains {format_mean(run, GOLD_COPY, 'gain', 1, length=2000)} alone, and {crowded_gain} among 16"


def format_attention_share(copy_count):
    """Format the attention on the answer's sentence and its `copy_count` copies."""
    return format_derived_mean(
        "copies",
        "copies",
        lambda record: record.arrays["original_share"][copy_count] + record.arrays["copies_share"][copy_count],
    )


def generate_copy_claims():
    gains = (format_mean("copies", "copies", f"cosine_gain_{name}", 3) for name in ("first_copy", "later_copies"))
    count = count_questions("copies", "copies", "cosine_gain_first_copy")
    yield "cosine by {} and the other seven together by {} (n = {})".format(*gains, count)
    yield "from {} to {} with one copy, and is {} with eight".format(*map(format_attention_share, (0, 1, 8)))


def generate_claims():
    yield from generate_alignment_claims()
    yield from generate_concentration_claims()
    yield from generate_dilution_claims()
    yield from generate_copy_claims()
