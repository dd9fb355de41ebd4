"""The figure of the same methods on the same questions at several context lengths, from one run or several."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from paper_figs.figure_data import METRIC_AXIS_LABELS, FigureSources, ModelResults, format_sources, measure_length
from paper_figs.item_scores import diff_options
from paper_figs.plots.method_comparison import Contrast, get_main_methods
from paper_figs.rendering.chart import Chart, Panel, Point, drop_empty_panels

_VARIABLE_SETTINGS = ("name", "sweep", "length", "skip", "limit", "shuffle", "per_cluster")
"""The task settings that may differ within a length sweep: they set the length or select the questions."""


def plot_methods_by_length(sources: FigureSources) -> Iterator[Chart]:
    """Yield a chart of accuracy, gain over controls and recall by context length, for each sweep in `sources`."""
    caption = (
        "Each point pools the tasks, on the questions that were asked at every length, at their mean measured "
        "length. A control replays as many tokens as its method, and differences are paired, item by item."
    )
    single_length_results: list[ModelResults] = []
    for results in sources.model_results:
        single_length_results += [part for part in _split_by_length(results) if len(part.scoring_rules) < 2]
    for group in find_length_sweeps(single_length_results, lambda results: {_get_length(results)}):
        sweep = _keep_shared_questions(sorted(group, key=_get_length))
        panels = drop_empty_panels(_build_panels(sweep))
        name = f"methods-by-length {sweep[0].name}"
        yield Chart(name, "Methods by context length", caption, panels, format_sources(sweep))


def find_length_sweeps(
    model_results: Iterable[ModelResults], get_lengths: Callable[[ModelResults], set[int]]
) -> list[list[ModelResults]]:
    """Group the `model_results` that differ only in their lengths and questions, and have no length in common.

    `get_lengths` returns the context lengths of one element. Only groups with at least two lengths are returned.
    """
    sweeps: list[list[ModelResults]] = []
    for results in model_results:
        lengths = get_lengths(results)
        for sweep in sweeps:
            has_same_settings = _get_sweep_key(sweep[0]) == _get_sweep_key(results)
            if has_same_settings and all(get_lengths(member).isdisjoint(lengths) for member in sweep):
                sweep.append(results)
                break
        else:
            sweeps.append([results])
    return [sweep for sweep in sweeps if sum(len(get_lengths(member)) for member in sweep) > 1]


def _get_sweep_key(results: ModelResults) -> tuple[str, set[str]]:
    return results.model, {_serialize_fixed_settings(results, task) for task in results.tasks}


def _serialize_fixed_settings(results: ModelResults, task: str) -> str:
    settings = results.task_settings.get(task, {})
    fixed_settings = {
        name: value for name, value in settings.items() if name not in _VARIABLE_SETTINGS and value is not None
    }
    return json.dumps(fixed_settings, sort_keys=True)


def _get_length(results: ModelResults) -> int:
    """Return the requested length of `results`, which must come from `_split_by_length`."""
    return results.task_settings[results.tasks[0]]["length"]


def _split_by_length(results: ModelResults) -> list[ModelResults]:
    """Split the method records of `results` by requested length. Tasks without a length are dropped."""
    records_by_length = defaultdict(list)
    for record in results.records:
        length = results.task_settings.get(record.task, {}).get("length")
        if length and record.role == "method":
            records_by_length[length].append(record)
    return [replace(results, records=records) for records in records_by_length.values()]


def _keep_shared_questions(sweep: Sequence[ModelResults]) -> list[ModelResults]:
    """Keep the questions that every member of `sweep` has, so that length is not confounded with the questions."""
    keys_by_member = [_list_question_keys(results) for results in sweep]
    shared_keys = set.intersection(*map(set, keys_by_member))
    filtered_sweep = []
    for results, keys in zip(sweep, keys_by_member, strict=True):
        records = [record for record, key in zip(results.records, keys, strict=True) if key in shared_keys]
        filtered_sweep.append(replace(results, records=records))
    return filtered_sweep


def _list_question_keys(results: ModelResults) -> list[tuple[str, str]]:
    """Return a key for each record, which identifies its question at any length."""
    settings_by_task = {task: _serialize_fixed_settings(results, task) for task in results.tasks}
    return [(settings_by_task[record.task], record.item) for record in results.records]


def _find_shared_methods(sweep: Sequence[ModelResults]) -> list[str]:
    """Find the baseline and the main methods that ran at every length with the same options and the same match."""
    first = sweep[0]

    def has_same_method(label: str, other: ModelResults) -> bool:
        if label not in other.methods or other.format_method_label(label) != first.format_method_label(label):
            return False
        return not diff_options(first.methods[label], other.methods[label])

    labels = [label for label in first.methods if label in (first.baseline, *get_main_methods(first))]
    return [label for label in labels if all(has_same_method(label, other) for other in sweep)]


def _build_panels(sweep: Sequence[ModelResults]) -> list[Panel]:
    first = sweep[0]
    methods = _find_shared_methods(sweep)
    means = [Contrast(first.format_method_label(method), method) for method in methods]
    differences = []
    for control in methods:
        matched_method = first.methods[control].tags.get("matched")
        if matched_method in methods:
            differences.append(Contrast(f"{matched_method} − {first.methods[control].name}", matched_method, control))
    has_accuracy = any(first.get_scores(method, "substring_match") for method in methods)
    metric = "substring_match" if has_accuracy else "answer_logprob"
    return [
        _build_panel(sweep, "The answer", metric, means),
        _build_panel(sweep, "Over its control", metric, differences),
        _build_panel(sweep, "The evidence", "evidence_recall", means),
    ]


def _build_panel(sweep: Sequence[ModelResults], title: str, metric: str, contrasts: Sequence[Contrast]) -> Panel:
    """Build a panel of `metric` by length, with one line for each distinct label in `contrasts`."""
    points: list[Point] = []
    for series, method, baseline in {contrast.label: contrast for contrast in contrasts}.values():
        for results in sweep:
            length = measure_length(results.records, _get_length(results))
            points += results.estimate_method_points(series, length, method, metric, None, baseline)
    is_paired = any(contrast.baseline for contrast in contrasts)
    quantity = ("Δ " if is_paired else "") + METRIC_AXIS_LABELS[metric]
    reference = 0 if is_paired else None
    return Panel("lines", title, "context length (tokens)", quantity, points, log_x=True, reference=reference)
