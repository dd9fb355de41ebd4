"""Describe a run's results in sentences, which are computed from its records with the estimators of the tables."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np

from experiments.report.table_formats import format_interval
from paper_figs.confidence_level import MIN_CLUSTERS, format_count
from paper_figs.figure_data import ModelResults
from paper_figs.item_scores import align_scores, estimate_metric, find_base_label
from paper_figs.plots.attention import compute_mean_head_scores
from paper_figs.plots.method_comparison import get_main_methods, select_task_series
from paper_figs.rendering.display_names import format_display_name
from paper_figs.stats import Interval

ACCURACY_METRIC = "substring_match"
_TOP_HEAD_COUNT = 4
_MAX_NAMED_TASKS = 4
_REFERENCE_METHODS = ("retrieve_rerank", "vanilla", "gold", "header", "closed_book")
"""The methods that are not compared with `retrieve_rerank`."""
_METHOD_PHRASES = {
    "retrieve_rerank": "retrieve-and-rerank",
    "gold": "replaying the gold evidence",
    "vanilla": "no replay",
}
_CONTROL_PHRASES = {
    "random": "random sentences",
    "bm25": "BM25's sentences",
    "gold": "gold made up with random sentences",
}
_DIRECTION_PHRASES = {1: "is higher,", -1: "is lower,", 0: "differs by"}


def describe_method(label: str) -> str:
    """Return a noun phrase for the method `label`."""
    return _METHOD_PHRASES.get(label) or format_display_name(label)


def get_compared_methods(results: ModelResults) -> list[str]:
    """Return the labels in `results` to compare with the baseline: no length-matched controls and no variants."""
    control_labels = {label for label, record in results.methods.items() if record.tags.get("matched")}
    return [label for label in get_main_methods(results) if label != results.baseline and label not in control_labels]


def describe_findings(results: ModelResults) -> Iterator[list[str]]:
    """Yield sentences on the setup, then on each method against its references.

    They are about all tasks of `results` together or, if those were scored by different rules, about each in turn.
    """
    if results.methods:
        for task in [None] if results.can_pool_tasks else results.tasks:
            yield _describe_task(results, task)


def describe_task_findings(results: ModelResults) -> Iterator[list[str]]:
    """Yield the sentences of `describe_findings` for each task that it pools, except for the points of a sweep."""
    if results.methods and results.can_pool_tasks:
        for task in filter(None, select_task_series(results).values()):
            yield _describe_task(results, task)


def describe_theorem_probe(results: ModelResults) -> Iterator[str]:
    """Yield a sentence on the arms of the `theorem` probe, if `results` has it."""
    phrases = []
    for label, records in results.get_probe_records("theorem").items():
        if rises := results.get_scores(label, "rises_every_round"):
            rise_rate = _format_percentage(estimate_metric("rises_every_round", rises).interval)
            phrases.append(f"{rise_rate} in the arm {records[0].arm} (n = {len(rises)})")
    if phrases:
        yield f"On {results.display_name}, the cosine rises with every copy for {', '.join(phrases)}."


def describe_alignment(results: ModelResults) -> Iterator[str]:
    """Yield a sentence on the arms of the `alignment` probe, if `results` has it."""
    rise_phrases = []
    gain_phrases = []
    for label, records in results.get_probe_records("alignment").items():
        rises = results.get_scores(label, "rises_every_round")
        gains = results.get_scores(label, "cosine_gain")
        if rises and gains:
            arm = format_display_name(records[0].arm)
            rise_rate = _format_percentage(estimate_metric("rises_every_round", rises).interval)
            mean_gain = format_interval(*estimate_metric("cosine_gain", gains).interval, "+")
            rise_phrases.append(f"{rise_rate} with {arm} (n = {len(rises)})")
            gain_phrases.append(f"{mean_gain} with {arm}")
    if rise_phrases:
        yield (
            f"On {results.display_name}, the last layer's cosine to the answer rises in every round for "
            f"{', '.join(rise_phrases)}. Over all rounds it changes by {', '.join(gain_phrases)}."
        )


def describe_heads(results: ModelResults) -> Iterator[str]:
    """Yield a sentence that names the highest-scoring heads, for each label of the `heads` probe in `results`."""
    for records in results.get_probe_records("heads").values():
        if head_scores := compute_mean_head_scores(records):
            score_name, table, item_count = head_scores
            top_indices = np.argsort(-table, axis=None, kind="stable")[:_TOP_HEAD_COUNT]
            top_heads = ", ".join("{}-{}".format(*np.unravel_index(index, table.shape)) for index in top_indices)
            yield (
                f"Of the {table.size} heads in the {len(table)} layers of {results.display_name}, these attend most "
                f"to the gold evidence (layer-head, from 0): {top_heads}. That is by "
                f"{format_display_name(f'{score_name} score')}, over {format_count(item_count, 'question')}."
            )


def _describe_task(results: ModelResults, task: str | None) -> list[str]:
    """Describe the setup and the comparisons of `task`. None means all tasks."""
    sentences = [_describe_setup(results, task)]
    for method in get_compared_methods(results):
        for reference, phrase in _list_references(results, method).items():
            if sentence := _describe_comparison(results, task, method, reference, phrase):
                sentences.append(sentence)
    return sentences


def _describe_setup(results: ModelResults, task: str | None) -> str:
    """Describe the questions and documents of `task`, and the baseline's accuracy. None means all tasks."""
    records = [record for record in results.records if task in (None, record.task)]
    task_name = task or _format_pooled_name(results.tasks)
    questions = format_count(len({(record.task, record.item) for record in records}), "question")
    text = f"{results.display_name} was asked {questions} ({format_display_name(task_name)})"
    documents = {record.document for record in records}
    lengths = [record.tags.get("tokens") for record in records]
    if None not in documents and all(isinstance(length, int | float) for length in lengths):
        connective = "of" if len(documents) == 1 else "that average"
        mean_length = np.mean(np.array(lengths))
        text += f" over {format_count(len(documents), 'document')} {connective} {mean_length:,.0f} tokens"
    if baseline_scores := results.get_scores(results.baseline, ACCURACY_METRIC, task):
        accuracy = format_interval(*estimate_metric(ACCURACY_METRIC, baseline_scores).interval)
        share = "the share of its replies that held the answer (substring match)"
        text += f". With {describe_method(results.baseline)}, {share} was {accuracy}"
    if len({record.cluster for record in records}) < MIN_CLUSTERS:
        text += f". Under {MIN_CLUSTERS} independent questions there is no interval, so nothing is settled"
    return f"{text}."


def _list_references(results: ModelResults, method: str) -> dict[str, str]:
    """Return a noun phrase by label for the baseline, the controls of `method`, and the baseline with no prefill."""
    references = {results.baseline: describe_method(results.baseline)}
    for label, record in results.methods.items():
        if record.tags.get("matched") == method:
            references[label] = f"{_CONTROL_PHRASES.get(record.name, format_display_name(label))} of the same length"
    no_prefill_label = find_base_label("retrieve_rerank", results.methods)
    if no_prefill_label and results.methods[method].name not in _REFERENCE_METHODS:
        references.setdefault(no_prefill_label, describe_method(no_prefill_label))
    return references


def _estimate_difference(
    results: ModelResults, task: str | None, method: str, reference: str, metric: str
) -> tuple[Interval, float, float] | None:
    """Return the paired difference of two labels and their means on the shared items, or None if there are none."""
    scores, reference_scores = (results.get_scores(label, metric, task) for label in (method, reference))
    (values, reference_values), clusters = align_scores(scores, reference_scores)
    if not clusters:
        return None
    return estimate_metric(metric, scores, reference_scores).interval, fmean(values), fmean(reference_values)


def _describe_comparison(
    results: ModelResults, task: str | None, method: str, reference: str, reference_phrase: str
) -> str | None:
    """Compare the labels `method` and `reference` on `task`, or return None if they have no scores in common.

    Accuracy decides the verdict. The log-probability is always reported, but decides only if there is no accuracy.
    """
    differences = {}
    details = []
    for metric in (ACCURACY_METRIC, "answer_logprob"):
        if estimate := _estimate_difference(results, task, method, reference, metric):
            differences[metric], mean, reference_mean = estimate
            difference = format_interval(*differences[metric], "+")
            if metric == ACCURACY_METRIC:
                details.append(f"substring match {mean:.3f} against {reference_mean:.3f}, {difference}")
            else:
                direction = _DIRECTION_PHRASES[differences[metric].sign]
                details.append(f"the answer's log-probability {direction} {difference} nats")
    if not differences:
        return None
    metric = next(iter(differences))
    sentences = [
        f"{_format_verdict(describe_method(method), reference_phrase, differences[metric])}: {'; '.join(details)}."
    ]
    if task is None:
        sentences += _describe_exceptions(results, method, reference, metric, differences[metric].sign)
    return " ".join(sentences)


def _describe_exceptions(
    results: ModelResults, method: str, reference: str, metric: str, pooled_sign: int
) -> Iterator[str]:
    """Yield a sentence on the tasks whose interval of `metric` excludes zero with another sign than `pooled_sign`."""
    tasks_by_sign = defaultdict(list)
    for task in filter(None, select_task_series(results).values()):
        if estimate := _estimate_difference(results, task, method, reference, metric):
            tasks_by_sign[estimate[0].sign].append(format_display_name(task))
    for sign, adverb in ((1, "better"), (-1, "worse")):
        if sign != pooled_sign and tasks_by_sign[sign]:
            yield f"It does {adverb} on {', '.join(tasks_by_sign[sign])}."


def _format_verdict(method_phrase: str, reference_phrase: str, difference: Interval) -> str:
    if not difference.sign:
        return f"Whether {method_phrase} does better than {reference_phrase} is unsettled at this n"
    subject = method_phrase[:1].upper() + method_phrase[1:]
    return f"{subject} does {'better' if difference.sign > 0 else 'worse'} than {reference_phrase}"


def _format_pooled_name(tasks: Sequence[str]) -> str:
    names = " + ".join(tasks) if len(tasks) <= _MAX_NAMED_TASKS else f"{len(tasks)} tasks"
    return f"{names}, pooled"


def _format_percentage(interval: Interval) -> str:
    mean, low, high = interval
    return f"{mean:.0%}" if low is None or high is None else f"{mean:.0%} [{100 * low:.0f}, {100 * high:.0f}]"
