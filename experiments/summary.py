"""Summarise records as means and paired differences. No result depends on the order of the records."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from pathlib import Path
from statistics import fmean

from experiments.analysis.evidence_counts import count_evidence
from experiments.analysis.grouped_scores import (
    MethodScores,
    ScoresByLabel,
    get_example_records,
    group_scores,
    pool_tasks,
)
from experiments.analysis.merge_runs import MergedRuns, merge_runs
from experiments.analysis.sort_keys import get_metric_sort_key, get_natural_sort_key
from experiments.analysis.summary_schema import (
    FailureCount,
    GoldShare,
    MeasureDescription,
    MethodRank,
    SampleSizes,
    Summary,
    SummaryRow,
)
from experiments.record import drop_arrays
from paper_figs.item_scores import Scores, align_scores, estimate_metric, find_base_label, find_default_baseline
from paper_figs.stats import average_rank, gain_ratio
from recontext.errors import InputError

POOLED_TASK = "all"
MIN_GOLD_GAIN = 0.05
"""In nats. Rounding in bfloat16 has changed an item's answer_logprob by 0.04."""
RANKED_METRICS = {"qa": ("exact_match", "f1"), "choice": ("exact_match",), "claim": ("pair_accuracy",)}
"""The columns of the paper's Table 1, by kind of item."""


def summarise(*run_directories: str | Path, baseline: str | None = None) -> Summary:
    """Summarise one run, or several runs on the same items.

    Args:
        run_directories: The runs. Directories that contain different shards of one run are joined.
        baseline: The label of the method that the others are compared with. Default: the label of vanilla.

    Returns:
        Means and paired differences with 95% intervals, and the ranks, failures, sample sizes and notes.

    Raises:
        InputError: If a directory is not a run, the runs cannot be paired, or none has the label `baseline`.
    """
    return summarise_merged_runs(merge_runs(run_directories, drop_arrays), baseline)


def summarise_merged_runs(runs: MergedRuns, baseline: str | None = None) -> Summary:
    """Summarise the loaded `runs`. `baseline` is as in `summarise`."""
    example_records = {record.method: record for record in runs.records}
    if baseline is not None and baseline not in example_records:
        choices = ", ".join(sorted(example_records))
        raise InputError(f"The baseline {baseline!r} is not in this run, which has: {choices}.")
    summary = Summary(
        baseline=baseline or find_default_baseline(example_records),
        notes=list(runs.notes),
        complete=runs.completeness.complete,
        unfinished=runs.completeness.unfinished,
        progress=runs.completeness.progress,
        evidence_counts=count_evidence(runs.records),
    )
    scores_by_model = group_scores(runs.records)
    for model in sorted(scores_by_model, key=get_natural_sort_key):
        _add_model(summary, model, scores_by_model[model], runs.scoring)
    summary.notes = list(dict.fromkeys(summary.notes))
    return summary


def _add_model(summary: Summary, model: str, tasks: Mapping[str, ScoresByLabel], scoring: Mapping[str, str]) -> None:
    """Add each of `tasks` to `summary`, then their pool if there are several and their `scoring` rules agree."""
    summary.ranks += _rank_methods(model, tasks.values())
    for task in sorted(tasks, key=get_natural_sort_key):
        scores_by_label = _sort_labels(tasks[task], summary.baseline)
        summary.failures += _count_failures(model, task, scores_by_label)
        for label, record in get_example_records(scores_by_label).items():
            description = MeasureDescription(task, label, record.role, record.name, record.options, record.arm)
            if description not in summary.measured:
                summary.measured.append(description)
        _add_task(summary, model, task, scores_by_label, scoring.get(task))
    scoring_rules = {scoring.get(task) for task in tasks}
    if len(scoring_rules - {None}) > 1:
        summary.notes.append(f"{model}: its tasks were scored by different rules, so they are not pooled.")
    elif len(tasks) > 1:
        pooled_name = f"{POOLED_TASK} tasks" if POOLED_TASK in tasks else POOLED_TASK
        pooled_scores = _sort_labels(pool_tasks(tasks.values()), summary.baseline)
        shared_scoring = scoring_rules.pop() if len(scoring_rules) == 1 else None
        _add_task(summary, model, pooled_name, pooled_scores, shared_scoring)


def _add_task(summary: Summary, model: str, task: str, scores_by_label: ScoresByLabel, scoring: str | None) -> None:
    sizes = _count_sample_sizes(model, task, scores_by_label, scoring)
    summary.bases.append(sizes)
    summary.rows += _iter_rows(model, task, scores_by_label, summary.baseline)
    summary.notes += _iter_task_notes(sizes, scores_by_label, summary.baseline)
    _add_gold_shares(summary, model, task, _select_role(scores_by_label, "method"))


def _sort_labels(scores_by_label: ScoresByLabel, baseline: str) -> ScoresByLabel:
    """Sort `scores_by_label` with `baseline` first, then in natural order."""
    labels = sorted(scores_by_label, key=lambda label: (label != baseline, get_natural_sort_key(label)))
    return {label: scores_by_label[label] for label in labels}


def _select_role(scores_by_label: ScoresByLabel, role: str) -> ScoresByLabel:
    return {label: scores for label, scores in scores_by_label.items() if scores.example.role == role}


def _count_sample_sizes(model: str, task: str, scores_by_label: ScoresByLabel, scoring: str | None) -> SampleSizes:
    item_keys = {key for scores in scores_by_label.values() for key in scores.attempted_items}
    documents = {document for scores in scores_by_label.values() for document in scores.documents}
    return SampleSizes(
        model=model,
        task=task,
        items=len(item_keys),
        documents=None if None in documents or not documents else len(documents),
        clusters=len({key.cluster for key in item_keys}),
        scoring=scoring if _select_role(scores_by_label, "method") else None,
    )


def _iter_rows(model: str, task: str, scores_by_label: ScoresByLabel, baseline: str) -> Iterator[SummaryRow]:
    """Yield the rows of the methods, then those of the probes. A probe is never compared with a method."""
    metrics = {metric for method_scores in scores_by_label.values() for metric in method_scores.scores}
    for role, metric in product(("method", "probe"), sorted(metrics, key=get_metric_sort_key)):
        role_scores = _select_role(scores_by_label, role)
        baseline_scores = role_scores[baseline].scores.get(metric, {}) if baseline in role_scores else {}
        for label, method_scores in role_scores.items():
            if method_scores.scores.get(metric):
                yield _build_row(model, task, metric, method_scores, {} if label == baseline else baseline_scores)


def _build_row(model: str, task: str, metric: str, method_scores: MethodScores, baseline_scores: Scores) -> SummaryRow:
    scores = method_scores.scores[metric]
    mean = estimate_metric(metric, scores)
    row = SummaryRow(model, task, method_scores.example.method, metric, mean.n, *mean.interval)
    row.role = method_scores.example.role
    row.matched = ", ".join(sorted(method_scores.matched_methods)) or None
    row.clusters = len({key.cluster for key in scores})
    if not scores.keys().isdisjoint(baseline_scores):
        difference = estimate_metric(metric, scores, baseline_scores)
        row.delta, row.low, row.high = difference.interval
        row.n_paired = difference.n
    return row


def _add_gold_shares(summary: Summary, model: str, task: str, methods: ScoresByLabel) -> None:
    """Add each method's share of gold's gain in answer_logprob to `summary`, or a note on why there is none."""
    baseline = summary.baseline
    gold_label = find_base_label("gold", get_example_records(methods))
    if gold_label is None or gold_label == baseline or baseline not in methods:
        return
    logprobs = {label: method_scores.scores.get("answer_logprob", {}) for label, method_scores in methods.items()}
    for label in methods:
        columns, clusters = align_scores(logprobs[label], logprobs[gold_label], logprobs[baseline])
        if label in (baseline, gold_label) or not clusters:
            continue
        values, gold_values, baseline_values = columns
        share = gain_ratio(values, gold_values, baseline_values, clusters, least=MIN_GOLD_GAIN)
        if share:
            summary.gold_shares.append(GoldShare(model, task, label, len(clusters), *share))
            continue
        gold_gain = fmean(gold_values) - fmean(baseline_values)
        reason = f"under {MIN_GOLD_GAIN}" if gold_gain <= MIN_GOLD_GAIN else "not clearly above zero"
        summary.notes.append(
            f"{model}, {task}: no share of gold's gain is given, as that gain, {gold_gain:+z.3f} nats "
            f"(n = {len(clusters)}), is {reason}."
        )


def _iter_ranked_columns(tasks: Iterable[ScoresByLabel]) -> Iterator[dict[str, Scores]]:
    """Yield the scores by method for each of `tasks` and each of its `RANKED_METRICS`."""
    for scores_by_label in tasks:
        methods = _select_role(scores_by_label, "method")
        item_kinds = {kind for method in methods.values() for kind in method.item_kinds}
        metrics = {metric for kind in item_kinds for metric in RANKED_METRICS.get(kind, ())}
        for metric in metrics:
            column = {label: method.scores[metric] for label, method in methods.items() if metric in method.scores}
            if column:
                yield column


def _rank_methods(model: str, tasks: Iterable[ScoresByLabel]) -> list[MethodRank]:
    """Rank the methods that are in every column, by their means on the items that all of them have."""
    columns = list(_iter_ranked_columns(tasks))
    labels = sorted(set.intersection(*map(set, columns))) if columns else []
    if len(labels) < 2:
        return []
    column_means = []
    for column in columns:
        values, clusters = align_scores(*(column[label] for label in labels))
        if clusters:
            column_means.append(dict(zip(labels, map(fmean, values), strict=True)))
    ranks = [MethodRank(model, label, len(column_means), rank) for label, rank in average_rank(column_means).items()]
    return sorted(ranks, key=lambda rank: rank.average_rank)


def _count_failures(model: str, task: str, scores_by_label: ScoresByLabel) -> Iterator[FailureCount]:
    for label in sorted(scores_by_label, key=get_natural_sort_key):
        error_counts = scores_by_label[label].error_counts
        if error_counts:
            commonest_error = max(sorted(error_counts), key=error_counts.__getitem__)
            attempted_count = len(scores_by_label[label].attempted_items)
            yield FailureCount(model, task, label, error_counts.total(), attempted_count, commonest_error)


def _iter_task_notes(sizes: SampleSizes, scores_by_label: ScoresByLabel, baseline: str) -> Iterator[str]:
    prefix = f"{sizes.model}, {sizes.task}"
    methods = _select_role(scores_by_label, "method")
    if baseline not in scores_by_label and len(methods) > 1:
        yield f"{prefix}: there is no {baseline} to compare with. Name another baseline."
    for label, method_scores in methods.items():
        attempted_count = len(method_scores.attempted_items)
        if attempted_count < sizes.items:
            yield f"{prefix}: {label} has {attempted_count} of {sizes.items} items. Compare by differences."
        for matched_method in sorted(method_scores.matched_methods):
            yield f"{label} was given the replay tokens of {matched_method}, item by item."
