"""Expected passages of docs/appendix.md on the heads that select and read evidence."""

import numpy as np

from paper_figs.stats import gain_ratio, mean_interval
from recontext.method.head_profiling import select_top_heads
from recontext.method.head_set import BUNDLED_HEAD_SET_DIRECTORY, HeadSet
from tests.docs.expected_numbers.common import count_questions
from tests.helpers.bundled_results import format_derived_mean, format_estimate, format_mean, load_results

HEADS_RUN = "heads-30K"
FIRST_LATE_LAYER = 21
"""The start of the last quarter of Granite 4.0 350M's 28 layers."""


def stack_arrays(records, name):
    """Stack the array `name` of every record that has it."""
    return np.array([record.arrays[name] for record in records if name in record.arrays])


def compute_per_head_recall(records, cue):
    """For each record, the mean recall of the 16 heads that QRScore ranks best on all the other records."""
    qr_scores, recalls = (stack_arrays(records, f"{name}/{cue}") for name in ("qr", "recall"))
    head_sets = [select_top_heads(qr_scores.sum(0) - held_out) for held_out in qr_scores]
    return np.array([np.mean([table[head] for head in heads]) for table, heads in zip(recalls, head_sets, strict=True)])


def generate_cue_claims():
    records = load_results(HEADS_RUN).records_by_label["head scores"]
    clusters = [record.cluster for record in records]
    question, last = (compute_per_head_recall(records, cue) for cue in ("question", "last"))
    intervals = (format_estimate(mean_interval(values, clusters)) for values in (question, last, question - last))
    yield "recalls {} of the gold sentences on average, against {} under the paper's cue: a difference of {}".format(
        *intervals
    )
    set_recalls = (
        format_mean(HEADS_RUN, "head recall profiled=47 size=16", f"qr/{cue}/16") for cue in ("question", "last")
    )
    yield "{} against {}, on 23 held-out questions".format(*set_recalls)
    head_sets = (select_top_heads(stack_arrays(records, f"qr/{cue}").mean(0)) for cue in ("last", "question"))
    late_counts = (sum(layer >= FIRST_LATE_LAYER for layer, _ in heads) for heads in head_sets)
    yield "{} lie in the last quarter of the layers under the paper's cue, and {} under".format(*late_counts)


def generate_overlap_claims():
    records = load_results(HEADS_RUN).records_by_label["head scores"]
    tables = {name: stack_arrays(records, name) for name in ("causal", "qr/last", "qr/question")}
    top_heads = {name: select_top_heads(table.mean(0)) for name, table in tables.items()}
    heads_1k = HeadSet.load(BUNDLED_HEAD_SET_DIRECTORY / "granite-4.0-350m.json").heads
    heads_30k = [tuple(head) for head in load_results("recall-30K").records_by_label["recall"][0].options["heads"]]
    yield f"They share {len(set(heads_1k) & set(heads_30k))} heads"
    effects = tables["causal"]
    set_effects = sum(effects[:, layer, head] for layer, head in heads_1k)
    clusters = [record.cluster for record in records if "causal" in record.arrays]
    share = gain_ratio(set_effects, effects.sum((1, 2)), np.zeros(len(clusters)), clusters)
    yield f"carry {format_estimate(share, 0)} of"
    overlap_counts = (len(set(top_heads["causal"]) & set(top_heads[name])) for name in ("qr/last", "qr/question"))
    yield "{} are among the best 16 by QRScore under the paper's cue, and {} under".format(*overlap_counts)
    strongest = top_heads["causal"][0]
    yield "The strongest, {}-{}, is in {} profiled set".format(
        *strongest, "a" if strongest in (*heads_1k, *heads_30k) else "neither"
    )


def generate_causal_claims():
    def format_causal_mean(read_value):
        return format_derived_mean("causal-30K", "causal gold", read_value)

    def format_metric(name):
        return format_mean("causal-30K", "causal gold", name)

    def format_head_set_difference(name):
        return format_causal_mean(lambda record: record.metrics[f"{name}_heads"] - record.metrics[f"{name}_random"])

    def format_patch_effect(layer):
        return format_causal_mean(lambda record: record.arrays["patch"][layer] - record.metrics["vanilla_logprob"])

    names = ("ablate_zero", "ablate_mean")
    yield "by {} (to zero) and {} (to the mean)".format(*map(format_head_set_difference, names))
    yield "differences are {} and {}".format(*(format_head_set_difference(f"vanilla_{name}") for name in names))
    yield f"replayed (n = {count_questions('causal-30K', 'causal gold', 'replay_gain')})"
    yield f"{format_patch_effect(21)} nats after layer 21, and {format_patch_effect(23)} after layer 23"
    parts = map(format_metric, ("logit_gain", "logit_gain_all_heads", "logit_gain_selecting_heads"))
    yield "logit of {}, all heads directly supply {} and the set {}".format(*parts)


def generate_claims():
    recall_gain = "recall-30K", "recall", "recall_over_standing"
    yield f"higher by {format_mean(*recall_gain)} (n = {count_questions(*recall_gain)})"
    yield from generate_cue_claims()
    yield from generate_overlap_claims()
    yield from generate_causal_claims()
    predictors = [("attribution", "attribution", f"{name}_vs_blocking_size") for name in ("effect", "attention")]
    correlations = (format_mean(*predictor) for predictor in predictors)
    yield "with it are {} and {} (n = {})".format(*correlations, count_questions(*predictors[0]))
