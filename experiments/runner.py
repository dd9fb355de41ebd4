"""The entry point of every run: validate it against its stored results, then run each job on each model."""

import gc
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from experiments.data import open_task
from experiments.execution import earlier_releases, resume_validation
from experiments.execution.control_matching import match_controls
from experiments.execution.job import Job, JobDatasets
from experiments.execution.model_runner import ModelRunner
from experiments.execution.resume_validation import load_backbone_for_run
from experiments.measuring import format_model_label
from experiments.record import RecordKey
from experiments.storage.manifest import MANIFEST_FILENAME
from experiments.storage.pins import Pins
from experiments.storage.shards import Shard
from experiments.store import RunWriter, read_run
from recontext.backbone import Backbone
from recontext.engine.model.spec import ModelSpec

__all__ = ["Job", "run_jobs"]


def run_jobs(
    run_directory: str | Path,
    settings: Mapping[str, Any],
    models: Sequence[ModelSpec | Backbone],
    jobs: Sequence[Job],
    shard: Shard = (0, 1),
    *,
    cache_dir: Path | None = None,
    extensible_keys: Collection[str] = (),
) -> None:
    """Start, resume or extend a run of each job on each model. All data is validated before any model loads.

    Args:
        run_directory: The directory of the run, which is created if it does not exist.
        settings: JSON data to store in run.json. A resumed run must have the stored values.
        models: Loaded models, or specs that are loaded one at a time.
        jobs: The tasks, each with its measures.
        shard: The index of the shard to run, and the number of shards.
        cache_dir: A directory in which prefills are saved and reused.
        extensible_keys: The keys of `settings` that may differ from the stored values.

    Raises:
        InputError: If the data is invalid, or the stored results came from other settings, models, data, wording,
            options, heads or code.
    """
    job_datasets = _open_datasets(Path(run_directory), jobs)
    model_labels = [format_model_label(model if isinstance(model, ModelSpec) else model.spec) for model in models]
    with RunWriter(run_directory, settings, shard, extensible_keys) as run:
        job_datasets = [(match_controls(run, job, dataset.name), dataset) for job, dataset in job_datasets]
        for job, dataset in job_datasets:
            resume_validation.pin_data(run, job, dataset)
            resume_validation.pin_options(run, job, dataset.name)
        if extensible_keys:
            resume_validation.require_stored_items(run, model_labels, job_datasets)
        is_new = not run.result_keys
        if is_new:
            earlier_releases.pin_current_defaults(run)
            _store_plan(run, model_labels, job_datasets)
        has_legacy_defaults = earlier_releases.has_legacy_defaults(run.read_pins(), run.result_keys)

        if run.damaged:
            cause = "have lost their array file. Those of this command and shard will be measured again"
            print(f"{len(run.damaged)} stored record(s) {cause}.", file=sys.stderr)

        # Models that have results go first, so that changed code is rejected before it adds a record.
        measured_labels = {model_label for model_label, *_ in run.result_keys}
        ordered_models = sorted(zip(model_labels, models, strict=True), key=lambda pair: pair[0] not in measured_labels)
        for index, (model_label, model) in enumerate(ordered_models):
            backbone = load_backbone_for_run(run.directory, model) if isinstance(model, ModelSpec) else model
            runner = ModelRunner(run, model_label, backbone, cache_dir, has_legacy_defaults)
            runner.validate_resume(job_datasets)
            if index == 0 and not is_new:  # After validation, since a rejected resume must leave the run unchanged.
                _store_plan(run, model_labels, job_datasets)
            for job, dataset in job_datasets:
                runner.run_job(job, dataset)
            del backbone, runner
            if index + 1 < len(models):
                gc.collect()  # A backbone has reference cycles, and two models may not fit in memory at once.


def _open_datasets(run_directory: Path, jobs: Sequence[Job]) -> JobDatasets:
    """Pair each job with its dataset, under the defaults of the run in `run_directory` if there is one."""
    pins = Pins()
    result_keys: set[RecordKey] = set()
    if (run_directory / MANIFEST_FILENAME).is_file():
        stored_run = read_run(run_directory)
        pins = stored_run.manifest.pinned
        result_keys = stored_run.read_result_keys()
    if earlier_releases.has_legacy_defaults(pins, result_keys):
        jobs = [replace(job, task=earlier_releases.apply_legacy_defaults(job.task)) for job in jobs]
    measured_tasks = {task_name for _, task_name, _, _ in result_keys}
    digests = {task_name: pins.get_data_digest(task_name) for task_name in measured_tasks}
    tasks = dict.fromkeys(job.task for job in jobs)
    datasets = {task: open_task(task, stored_digest=digests.get(task.label)) for task in tasks}
    return [(job, datasets[job.task]) for job in jobs]


def _store_plan(run: RunWriter, model_labels: Sequence[str], job_datasets: JobDatasets) -> None:
    """Store the settings and all planned records before the first record, so that a killed run reads as unfinished."""
    run.update_settings(run.settings)
    run.prune_plan()
    for model_label in model_labels:
        for job, dataset in job_datasets:
            run.plan(model_label, dataset.name, job.filter_item_ids(dataset.ids), job.labels)
