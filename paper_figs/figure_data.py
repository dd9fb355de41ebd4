"""The input of every figure, and helpers that average records into plotted points."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Any

from paper_figs.confidence_level import format_cluster_counts
from paper_figs.forecast_schema import ForecastEvaluation
from paper_figs.item_scores import ItemKey, Record, Scores, estimate_metric
from paper_figs.ragged_arrays import to_nested_lists
from paper_figs.rendering.chart import Point
from paper_figs.stats import mean_interval

Observation = tuple[str, float | str, float | None]
"""One record's contribution to one point: (series, x, value)."""

METRIC_AXIS_LABELS = {
    "substring_match": "substring match (share)",
    "answer_logprob": "answer log-prob. (nats)",
    "f1": "F1 (0–1 scale)",
    "evidence_recall": "evidence recall (share)",
}
_CONDITION_SETTINGS = ("length", "depth", "cut", "pack", "distractors", "wording")
_MAX_TASKS_IN_TITLE = 3


def get_short_name(model: str) -> str:
    """Return the last component of the Hugging Face id or path `model`."""
    return model.rstrip("/").rpartition("/")[2]


def get_distinct_names(models: Iterable[str]) -> dict[str, str]:
    """Map each of `models` to its short name, or to its full name if another model has the same short name."""
    short_names = {model: get_short_name(model) for model in models}
    name_counts = Counter(short_names.values())
    return {model: name if name_counts[name] == 1 else model for model, name in short_names.items()}


def measure_length(records: Iterable[Record], requested_length: int) -> int:
    """Return the mean context length of `records` in tokens, or `requested_length` if none has a `tokens` tag."""
    lengths = [length for record in records if isinstance(length := record.tags.get("tokens"), int | float)]
    return round(fmean(lengths)) if lengths else requested_length


@dataclass(frozen=True)
class ModelResults:
    """One model's successful records in one run. Records of different instances are never paired or averaged."""

    run: str
    model: str
    records: Sequence[Record]
    task_settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The settings of each task, such as `scoring`, the requested `length` and `depth`, and its `sweep`."""
    baseline: str = "vanilla"
    has_other_models: bool = False
    """Whether the run also contains records of other models."""
    unfinished: str | None = None
    """The progress of an incomplete run, such as `3 of 8 items`."""
    display_name: str = ""
    """The model's name in figures. `FigureSources` sets it."""
    forecast_evaluations: Sequence[ForecastEvaluation] = ()
    """One evaluation for each predictions file that these records can test."""

    @property
    def name(self) -> str:
        """Return the run's name, followed by the model's if the run has several models."""
        return f"{self.run} {self.display_name}" if self.has_other_models else self.run

    @cached_property
    def source(self) -> str:
        """Return the provenance text of a caption: model, run, sample sizes and scoring rules."""
        documents = {record.document for record in self.records}
        document_count = None if None in documents else len(documents)
        cluster_count = len({record.cluster for record in self.records})
        details = [f"unfinished: {self.unfinished}"] if self.unfinished else []
        details.append(format_cluster_counts(document_count, cluster_count))
        if self.methods and self.scoring_rules:
            details.append(f"{' and '.join(sorted(self.scoring_rules))} scoring")
        return f"{self.display_name}, run {self.run} ({', '.join(details)})"

    @property
    def scoring_rules(self) -> set[str]:
        """Return the names of the scoring rules that the tasks use."""
        all_settings = [self.task_settings.get(task, {}) for task in self.tasks]
        return {settings["scoring"] for settings in all_settings if "scoring" in settings}

    @cached_property
    def records_by_label(self) -> dict[str, list[Record]]:
        """Group the records by the label of their method or probe."""
        groups = defaultdict(list)
        for record in self.records:
            groups[record.method].append(record)
        return dict(groups)

    @cached_property
    def methods(self) -> dict[str, Record]:
        """Map the label of each method to its first record. Probes are excluded."""
        return {label: records[0] for label, records in self.records_by_label.items() if records[0].role == "method"}

    @property
    def method_names(self) -> set[str]:
        """Return the registered names of the methods, which differ from their labels."""
        return {record.name for record in self.methods.values()}

    @cached_property
    def tasks(self) -> list[str]:
        """Return the task names in order of first occurrence."""
        return list(dict.fromkeys(record.task for record in self.records))

    @property
    def can_pool_tasks(self) -> bool:
        """Return whether there are several tasks, and they share one scoring rule."""
        return len(self.tasks) > 1 and len(self.scoring_rules) < 2

    def get_task_conditions(self, task: str) -> str:
        """Return a key that is equal for two runs of `task` only if their results are comparable."""
        settings = self.task_settings.get(task, {})
        return json.dumps([task, *map(settings.get, _CONDITION_SETTINGS)], sort_keys=True)

    def format_task_title(self, task: str) -> str:
        """Return `task` with its requested length, or with the measured length if that is under 90% of it."""
        settings = self.task_settings.get(task, {})
        requested_length = settings.get("length")
        if not requested_length:
            return task
        measured_length = measure_length((record for record in self.records if record.task == task), requested_length)
        if measured_length < 0.9 * requested_length:
            return f"{task}, {measured_length:,} tokens"
        name_has_length = settings.get("sweep") not in (None, task)
        return task if name_has_length else f"{task}, {requested_length:,} tokens"

    def format_pooled_title(self, records: Iterable[Record], separator: str = " + ") -> str:
        """Name the tasks that a mean over `records` pools, or count them if there are more than three."""
        tasks = list(dict.fromkeys(record.task for record in records))
        if len(tasks) > _MAX_TASKS_IN_TITLE:
            return f"{len(tasks)} tasks pooled"
        return separator.join(map(self.format_task_title, tasks))

    def format_method_label(self, method: str) -> str:
        """Return the label `method`. A length-matched control also names the method that it is matched to."""
        record = self.methods[method]
        matched_method = record.tags.get("matched")
        return f"{method} match={matched_method}" if matched_method and method == record.name else method

    def get_probe_records(self, probe_name: str) -> dict[str, list[Record]]:
        """Return the records of `probe_name` by label. Each arm and each setting of its options has a label."""
        return {
            label: records
            for label, records in self.records_by_label.items()
            if records[0].role == "probe" and records[0].name == probe_name
        }

    def list_probe_records(self, probe_name: str) -> list[Record]:
        """Return the records of `probe_name` under all its labels."""
        return [record for records in self.get_probe_records(probe_name).values() for record in records]

    def get_scores(self, method: str, metric: str, task: str | None = None) -> Scores:
        """Return the values of `metric` for the label `method` on `task`, or on all tasks if `task` is None."""
        scores = {}
        for record in self.records_by_label.get(method, ()):
            value = record.metrics.get(metric)
            if value is not None and task in (None, record.task):
                scores[ItemKey(record.task, record.item, record.cluster)] = value
        return scores

    def estimate_points(
        self, series: str, x: float | str, method: str, metric: str, task: str | None, baseline: str | None = None
    ) -> list[Point]:
        """Return one point at (`series`, `x`), or an empty list if there are no scores to average.

        Its value is the mean of `metric` for `method` on `task`, or its paired difference from the label `baseline`.
        """
        scores = self.get_scores(method, metric, task)
        baseline_scores = None if baseline is None else self.get_scores(baseline, metric, task)
        if not scores or (baseline_scores is not None and scores.keys().isdisjoint(baseline_scores)):
            return []
        interval, item_count = estimate_metric(metric, scores, baseline_scores)
        return [Point(series, x, *interval, item_count)]

    def estimate_method_points(
        self, series: str, x: float | str, method: str, metric: str, task: str | None, baseline: str | None = None
    ) -> list[Point]:
        """Return the result of `estimate_points`, to be drawn in the colour of the label `method`."""
        points = self.estimate_points(series, x, method, metric, task, baseline)
        return [point._replace(method=self.methods[method].name) for point in points]

    def choose_main_metric(self) -> str:
        """Return `answer_logprob`, or `f1` if no method has it, as with a model in thinking mode."""
        has_logprob = any(self.get_scores(method, "answer_logprob") for method in self.methods)
        return "answer_logprob" if has_logprob else "f1"


@dataclass(frozen=True)
class ProbeResults:
    """One model's records of one probe label in one run."""

    model_results: ModelResults
    name: str
    """The model's name, extended by the run and the label where that is needed to make it unique."""
    records: Sequence[Record]

    @property
    def title(self) -> str:
        """Return a two-line panel title: the name, then the tasks."""
        return f"{self.name}\n{self.tasks_title}"

    @property
    def tasks_title(self) -> str:
        """Name the tasks that the records pool."""
        return self.model_results.format_pooled_title(self.records)

    @property
    def source(self) -> str:
        """Return the provenance text of the run."""
        return self.model_results.source


@dataclass
class FigureSources:
    """All the data that figures can be drawn from."""

    model_results: Sequence[ModelResults] = ()
    head_files: Sequence[Mapping[str, Any]] = ()
    benchmarks: Sequence[Mapping[str, Any]] = ()
    toy_tables: Mapping[str, Sequence[Mapping[str, Any]]] = field(default_factory=dict)
    """Tables of `toy_memory.tables`, by the name of the function that builds them."""
    include_published: bool = False
    """Whether to draw the numbers printed in the paper."""

    def __post_init__(self) -> None:
        models = [results.model for results in self.model_results]
        models += [str(file.get("model")) for file in (*self.head_files, *self.benchmarks)]
        self.model_names = get_distinct_names(models)
        self.model_results = [
            replace(results, display_name=self.model_names[results.model]) for results in self.model_results
        ]

    def get_probe_results(self, probe_name: str) -> list[ProbeResults]:
        """Return the records of `probe_name`, split by run, model and label."""
        results_with_probe = [results for results in self.model_results if results.get_probe_records(probe_name)]
        probe_results = []
        for model_name, results in assign_names(results_with_probe):
            records_by_label = results.get_probe_records(probe_name)
            for label, records in records_by_label.items():
                name = f"{model_name}, {label}" if len(records_by_label) > 1 else model_name
                probe_results.append(ProbeResults(results, name, records))
        return probe_results


def assign_names(model_results: Sequence[ModelResults]) -> list[tuple[str, ModelResults]]:
    """Pair each of `model_results` with its model's name, adding the run's name if the model occurs more than once."""
    model_counts = Counter(results.model for results in model_results)
    named_results = []
    for results in model_results:
        suffix = f", run {results.run}" if model_counts[results.model] > 1 else ""
        named_results.append((results.display_name + suffix, results))
    return named_results


def group_comparable(probe_results: Iterable[ProbeResults]) -> list[list[ProbeResults]]:
    """Group `probe_results` by their task conditions. The members of a group may share a panel."""
    groups = defaultdict(list)
    for results in probe_results:
        tasks = {record.task for record in results.records}
        conditions = frozenset(map(results.model_results.get_task_conditions, tasks))
        groups[conditions].append(results)
    return list(groups.values())


def compute_mean_points(
    records: Iterable[Record], read_observations: Callable[[Record], Iterable[Observation]], rate: bool | None = False
) -> list[Point]:
    """Average over `records` at each (series, x) that `read_observations` yields. None values are skipped.

    `rate` is passed to `stats.mean_interval`.
    """
    values_by_point = defaultdict(list)
    clusters_by_point = defaultdict(list)
    for record in records:
        for series, x, value in read_observations(record):
            if value is not None:
                values_by_point[series, x].append(value)
                clusters_by_point[series, x].append(record.cluster)
    points = []
    for (series, x), values in values_by_point.items():
        interval = mean_interval(values, clusters_by_point[series, x], rate=rate)
        points.append(Point(series, x, *interval, len(values)))
    return points


def compute_metric_points(records: Iterable[Record], series: str, metric_labels: Mapping[str, str]) -> list[Point]:
    """Average each metric of `metric_labels` over `records`. The metric's label is the x of its point in `series`."""

    def read_metrics(record: Record) -> list[Observation]:
        return [(series, label, record.metrics.get(metric)) for metric, label in metric_labels.items()]

    return compute_mean_points(records, read_metrics)


def get_array(record: Record, name: str) -> list[Any]:
    """Return the array `name` of `record`, or an empty list if it has none."""
    return to_nested_lists(record.arrays.get(name, []))


def subtract_optional(value: float | None, reference: float | None) -> float | None:
    """Return `value - reference`, or None if either is None. Records store NaN as None."""
    return None if value is None or reference is None else value - reference


def format_sources(all_results: Iterable[ModelResults | ProbeResults]) -> str:
    """Join the distinct provenance texts of `all_results`."""
    return "; ".join(dict.fromkeys(results.source for results in all_results))
