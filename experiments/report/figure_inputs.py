"""Load run directories, head files, benchmarks and predictions into the data structures of `paper_figs`."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from experiments.analysis.merge_runs import MergedRuns, load_single_run
from experiments.analysis.slot_forecast import Predictions
from experiments.analysis.slot_forecast_evaluation import evaluate_predictions
from experiments.analysis.sort_keys import get_method_sort_key, get_model_size_sort_key, get_natural_sort_key
from experiments.record import Record, drop_arrays
from experiments.store import Run, read_run
from paper_figs.figure_data import FigureSources, ModelResults
from paper_figs.item_scores import find_default_baseline
from paper_figs.registry import build_charts
from paper_figs.rendering.chart import Panel
from recontext.errors import InputError
from recontext.text.file_io import read_text
from toy_memory import tables

SENTENCE_FEATURES = "sentence features"
"""The name of the records that head weights are fitted on. They are most of a profiling run, and are never drawn."""


def read_sources(paths: Sequence[Path]) -> FigureSources:
    """Load `paths`: run directories, head files, and JSON files of `recontext bench` or `recontext predict`."""
    head_files: list[Mapping[str, Any]] = []
    benchmarks: list[Mapping[str, Any]] = []
    predictions = []
    for path in filter(Path.is_file, paths):
        content = _read_source_file(path)
        if isinstance(content, Predictions):
            predictions.append(content)
        else:
            head_files += content.head_files
            benchmarks += content.benchmarks
    model_results: list[ModelResults] = []
    for run_name, run in open_runs(path for path in paths if not path.is_file()).items():
        run_content = load_single_run(run, _reduce_for_figures, run_name)
        model_results += split_by_model(run_name, run, run_content, predictions=predictions)
    return FigureSources(model_results, head_files, benchmarks)


def build_toy_tables() -> dict[str, list[dict[str, Any]]]:
    """Run the simulations of the toy model, and return their tables by name."""
    return {
        "trajectories": tables.trajectories(),
        "phase_diagrams": tables.phase_diagrams(),
        "phase_boundaries": tables.phase_boundaries(),
        "top_k_rounds": tables.top_k_rounds(),
    }


def open_runs(run_directories: Iterable[str | Path]) -> dict[str, Run]:
    """Open `run_directories`, keyed by as many trailing path components as are needed to make the keys unique."""
    runs_by_path = {run.directory.resolve(): run for run in map(read_run, run_directories)}
    component_count = 1
    while len({path.parts[-component_count:] for path in runs_by_path}) < len(runs_by_path):
        component_count += 1
    return {"/".join(path.parts[-component_count:]): run for path, run in runs_by_path.items()}


def load_run_for_page(run: Run, run_name: str) -> MergedRuns:
    """Load `run` without the fields that the HTML report does not show. The notes refer to it as `run_name`."""
    return load_single_run(run, _reduce_for_page, run_name)


def split_by_model(
    run_name: str, run: Run, content: MergedRuns, baseline: str | None = None, predictions: Sequence[Predictions] = ()
) -> list[ModelResults]:
    """Split the successful records in `content` by model, sort them for drawing, and evaluate `predictions` on them."""
    records_by_model = defaultdict(list)
    for record in content.records:
        if not record.failed:
            records_by_model[record.model].append(record)
    model_results = []
    for model in sorted(records_by_model, key=get_model_size_sort_key):
        records = _sort_records(records_by_model[model])
        evaluations = [evaluate_predictions(prediction_set, records) for prediction_set in predictions]
        results = ModelResults(
            run=run_name,
            model=model,
            records=records,
            task_settings=run.tasks,
            baseline=baseline or find_default_baseline({record.method: record for record in records}),
            has_other_models=len(records_by_model) > 1,
            unfinished=content.completeness.unfinished,
            forecast_evaluations=[evaluation for evaluation in evaluations if evaluation],
        )
        model_results.append(results)
    return model_results


def _reduce_for_page(record: Record) -> Record:
    record.evidence = None
    return drop_arrays(record) if record.name == SENTENCE_FEATURES else record


def _reduce_for_figures(record: Record) -> Record:
    record.output = None
    record.texts = {}
    return _reduce_for_page(record)


def _sort_records(records: Sequence[Record]) -> list[Record]:
    """Sort `records` by method, task and item. The keys are computed once per label and per task."""
    examples = {record.method: record for record in records}
    method_keys = {label: get_method_sort_key(record) for label, record in examples.items()}
    task_keys = {task: get_natural_sort_key(task) for task in {record.task for record in records}}
    return sorted(records, key=lambda record: (method_keys[record.method], task_keys[record.task], record.item))


def _read_source_file(path: Path) -> FigureSources | Predictions:
    message = f"{path} is not a run directory, a head file or the JSON of recontext bench or predict"
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{message}: it is not JSON.") from error
    keys = set(content) if isinstance(content, dict) else set()
    if "forecasts" in keys:
        return Predictions.load(path)
    if "cases" in keys:
        sources = FigureSources(benchmarks=[content])
    elif "heads" in keys:
        sources = FigureSources(head_files=[content])
    else:
        hint = " Pass its directory." if path.name == "run.json" else ""
        raise InputError(f"{message}.{hint}")
    _validate_sources(sources, path)
    return sources


def _validate_sources(sources: FigureSources, path: Path) -> None:
    """Build the charts of `sources`, so that a malformed file raises an InputError that names its `path`."""
    try:
        charts, _ = build_charts(sources)
        for chart in charts:
            for panel in chart.panels:
                _validate_numbers(panel)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is damaged: {cause}.") from error


def _validate_numbers(panel: Panel) -> None:
    for point in panel.points:
        for value in (point.value, point.low, point.high, point.n):
            if not isinstance(value, int | float | None):
                raise ValueError(f"{point.x} has a value that is not a number, {value!r}")
