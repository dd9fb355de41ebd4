"""Figures that compare methods with the baseline, with length-matched controls, and with their variants."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from paper_figs.figure_data import METRIC_AXIS_LABELS, FigureSources, ModelResults, assign_names, format_sources
from paper_figs.item_scores import diff_options, find_base_label
from paper_figs.plots.parameter_sweeps import find_swept_tasks
from paper_figs.rendering.chart import Chart, Panel, Point, drop_empty_panels
from paper_figs.rendering.display_names import format_display_name

_OVERVIEW_METHODS = ("recontext", "focused", "bm25", "random", "gold")
_ANSWER_METRICS = ("substring_match", "answer_logprob", "f1")
_OVERVIEW_METRICS = ("answer_logprob", "substring_match", "f1")
"""The first needs no generated answer, so it has the most rows."""
POOLED_SERIES = "Tasks pooled"
_MAX_TASK_SERIES = 8
"""More series than this are not distinguishable within one row of a forest plot."""


class Contrast(NamedTuple):
    """One row or line of a panel: the mean of `method`, or its paired difference from `baseline`."""

    label: str
    method: str
    baseline: str | None = None


def select_task_series(results: ModelResults) -> dict[str, str | None]:
    """Map `POOLED_SERIES` to None if the tasks of `results` can be pooled, and then each task's series to the task.

    Pooled tasks have no series of their own if they are too many or all belong to sweeps.
    """
    task_series: dict[str, str | None] = {task: task for task in results.tasks}
    if not results.can_pool_tasks:
        return task_series
    swept_tasks = {task for cells in find_swept_tasks(results).values() for task in cells}
    if len(results.tasks) > _MAX_TASK_SERIES or swept_tasks == set(results.tasks):
        task_series = {}
    return {POOLED_SERIES: None, **task_series}


def get_main_methods(results: ModelResults) -> list[str]:
    """Return the method labels of `results` except the baseline and variants, or all labels if none remains."""
    excluded_labels = {results.baseline, *(variant.method for variant in _find_variant_contrasts(results))}
    return [label for label in results.methods if label not in excluded_labels] or list(results.methods)


def plot_methods(sources: FigureSources) -> Iterator[Chart]:
    """Yield a chart of the main methods minus the baseline for each run in `sources`, or of means if it has none."""
    caption = (
        "Differences are paired, item by item. Evidence recall is the share of the gold evidence that was replayed. "
        "A row is empty where the method has no such score."
    )
    for results in sources.model_results:
        methods = get_main_methods(results)
        has_baseline = results.baseline in results.methods and results.baseline not in methods
        baseline = results.baseline if has_baseline else None
        differences = [Contrast(results.format_method_label(method), method, baseline) for method in methods]
        means = [Contrast(results.format_method_label(method), method) for method in methods]
        panel_title = f"Minus {baseline}" if baseline else "Mean"
        panels = [_build_panel(results, metric, differences, panel_title) for metric in _ANSWER_METRICS]
        panels.append(_build_panel(results, "evidence_recall", means, "Mean"))
        title = f"Methods against {format_display_name(baseline)}" if baseline else "Methods"
        yield _build_chart("methods", results, title, caption, panels)


def plot_controls(sources: FigureSources) -> Iterator[Chart]:
    """Yield a chart of each method minus its length-matched controls and minus gold, for each run in `sources`."""
    caption = (
        "Each method minus the controls that were given its replay tokens, item by item, and minus gold replay, "
        "which has a length of its own unless it is matched too."
    )
    for results in sources.model_results:
        contrasts = _find_control_contrasts(results)
        panels = [_build_panel(results, metric, contrasts, "Difference") for metric in METRIC_AXIS_LABELS]
        yield _build_chart("controls", results, "Replay against its controls", caption, panels)


def plot_variants(sources: FigureSources) -> Iterator[Chart]:
    """Yield a chart of each variant minus its method's base configuration, for each run in `sources`."""
    caption = "Each change of options, such as R, K or the source, minus the same method without it, item by item."
    for results in sources.model_results:
        contrasts = _find_variant_contrasts(results)
        panels = [_build_panel(results, metric, contrasts, "Minus plain") for metric in METRIC_AXIS_LABELS]
        yield _build_chart("variants", results, "Variants against the plain method", caption, panels)


def plot_overview(sources: FigureSources) -> Iterator[Chart]:
    """Yield one chart that compares models, from the runs in `sources` with a baseline, recontext, random and gold."""
    groups = _group_by_shared_tasks(list(filter(_has_overview_methods, sources.model_results)))
    all_names = {results.name for group in groups for results in group}
    model_results = [results for results in sources.model_results if results.name in all_names]
    series_names = {results.name: name for name, results in assign_names(model_results)}
    caption = (
        "Each run is paired with its own baseline, pooled over the tasks that the models share. A control replays as "
        "many tokens as the method it matches. A method that generated no answers has only a log-probability."
    )
    metrics: Sequence[str] = _OVERVIEW_METRICS
    if len({rule for results in model_results for rule in results.scoring_rules}) > 1:
        metrics = ["answer_logprob"]
        caption += " Scores of the answers are left out, as the runs were scored by different rules."
    panels = []
    for group in groups:
        panel_title = group[0].format_pooled_title(group[0].records, separator="\n")
        for metric in metrics:
            points: list[Point] = []
            for results in group:
                points += _estimate_overview_points(series_names[results.name], results, metric)
            quantity = f"Δ {METRIC_AXIS_LABELS[metric]}"
            panels.append(Panel("forest", panel_title, "method", quantity, points, reference=0, omits_empty_rows=True))
    panels = drop_empty_panels(panels)
    if panels:
        title = f"Replay against {format_display_name(model_results[0].baseline)}, by model"
        column_count = max(2, len({panel.quantity for panel in panels}))
        yield Chart("overview", title, caption, panels, format_sources(model_results), column_count=column_count)


def _build_panel(results: ModelResults, metric: str, contrasts: Sequence[Contrast], title: str) -> Panel:
    """Build a forest plot of `metric`, with a row for each of `contrasts` and the series of `select_task_series`."""
    task_series = select_task_series(results)
    points: list[Point] = []
    for label, method, baseline in contrasts:
        for series, task in task_series.items():
            points += results.estimate_method_points(series, label, method, metric, task, baseline)
    is_paired = any(contrast.baseline for contrast in contrasts)
    quantity = ("Δ " if is_paired else "") + METRIC_AXIS_LABELS[metric]
    return Panel("forest", title, "method", quantity, points, reference=0 if is_paired else None)


def _build_chart(kind: str, results: ModelResults, title: str, caption: str, panels: Sequence[Panel]) -> Chart:
    panels = drop_empty_panels(panels)
    column_count = 2 if len(panels) == 4 else 3
    return Chart(f"{kind} {results.name}", title, caption, panels, results.source, column_count=column_count)


def _find_variant_contrasts(results: ModelResults) -> list[Contrast]:
    """Pair each label with its method's base label, if their options differ and they have the same match."""
    base_labels = {name: find_base_label(name, results.methods) for name in results.method_names}
    contrasts = []
    for label, record in results.methods.items():
        base_label = base_labels[record.name] or label
        base_record = results.methods[base_label]
        if diff_options(record, base_record) and record.tags.get("matched") == base_record.tags.get("matched"):
            row_label = label if base_label == record.name else f"{label} − {base_label}"
            contrasts.append(Contrast(row_label, label, base_label))
    return contrasts


def _find_control_contrasts(results: ModelResults) -> list[Contrast]:
    """Pair each method that has length-matched controls with those controls, and then with gold replay."""
    matches = sorted(
        (str(record.tags["matched"]), record.name, label)
        for label, record in results.methods.items()
        if record.tags.get("matched")
    )
    gold_label = find_base_label("gold", results.methods)
    contrasts: dict[str, Contrast] = {}
    for method, control_name, control_label in matches:
        row_label = f"{method} − {control_name}"
        is_ambiguous = row_label in contrasts or (control_name == "gold" and control_label != gold_label)
        if is_ambiguous:
            row_label = f"{method} − {control_label}"
        contrasts[row_label] = Contrast(row_label, method, control_label)
    if gold_label:
        for method, _, _ in matches:
            row_label = f"{method} − gold"
            contrasts.setdefault(row_label, Contrast(row_label, method, gold_label))
    return list(contrasts.values())


def _has_overview_methods(results: ModelResults) -> bool:
    return results.baseline in results.methods and {"recontext", "random", "gold"} <= results.method_names


def _group_by_shared_tasks(model_results: Sequence[ModelResults]) -> list[list[ModelResults]]:
    """Group the `model_results` of different models that ran tasks under the same conditions, with only those tasks."""
    groups = defaultdict(list)
    for results in model_results:
        method_tasks = {record.task for record in results.records if record.role == "method"}
        for task in [task for task in select_task_series(results).values() if task and task in method_tasks]:
            groups[task, results.get_task_conditions(task)].append(results)
    tasks_by_names = defaultdict(set)
    for (task, _), group in groups.items():
        if len({results.model for results in group}) > 1:
            tasks_by_names[frozenset(results.name for results in group)].add(task)
    return [
        [_select_tasks(results, tasks) for results in model_results if results.name in names]
        for names, tasks in tasks_by_names.items()
    ]


def _select_tasks(results: ModelResults, tasks: set[str]) -> ModelResults:
    records = [record for record in results.records if record.task in tasks and record.role == "method"]
    return replace(results, records=records)


def _estimate_overview_points(series: str, results: ModelResults, metric: str) -> Iterator[Point]:
    for method in get_main_methods(results):
        if results.methods[method].name in _OVERVIEW_METHODS:
            row_label = results.format_method_label(method)
            yield from results.estimate_method_points(series, row_label, method, metric, None, results.baseline)
