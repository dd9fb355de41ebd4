"""Validate that a resumed run has the data, options, code, model and heads that are pinned in run.json.

A pin may change only while no result depends on it.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from experiments.data import Dataset
from experiments.execution.job import Job, JobDatasets
from experiments.execution.remeasurement import RemeasurementCheck
from experiments.measuring import format_model_label
from experiments.record import to_json_value
from experiments.scoring.custom_scorer import load_scorer
from experiments.storage import migration_v1
from experiments.storage.manifest import MANIFEST_FILENAME, read_manifest
from experiments.storage.pins import LEGACY_CONFIG, PinKey, PinKind
from experiments.storage.settings_diff import make_resume_error
from experiments.storage.source_hash import NO_SOURCE, SOURCE, VERSION, compute_code_pin, serialize_option
from experiments.store import RunWriter, read_run
from recontext.backbone import Backbone
from recontext.engine.model.fingerprint import Identity
from recontext.engine.model.fingerprint_format1 import build_format1_identity, is_format1
from recontext.engine.model.loading import resolve_revision
from recontext.engine.model.spec import ModelSpec
from recontext.errors import InputError
from recontext.text.prompt import Wording

_BYTECODE_DIGEST = re.compile(r"[0-9a-f]{16}")
_OBJECT_DIGEST = re.compile(r"\w+#[0-9a-f]{16}")
_TASK_FIELDS_IN_DATA_DIGEST = ("data", "document", "filler", "encoding", "fields", "require_all_answers")


def require_stored_items(run: RunWriter, model_labels: Sequence[str], job_datasets: JobDatasets) -> None:
    """Raise InputError unless an extended run still includes each model, task and item that it has results for."""
    requested_ids: dict[str, set[str]] = {}
    for job, dataset in job_datasets:
        requested_ids.setdefault(dataset.name, set()).update(job.filter_item_ids(dataset.ids))
    stored_ids: dict[str, set[str]] = {}
    for model, task, item_id, _ in run.result_keys:
        if model not in model_labels or task not in requested_ids:
            omitted = f"the task {task}" if model in model_labels else f"the model {model}"
            raise make_resume_error(run.directory, f"it has results for {omitted}, which is now left out", "Include it")
        stored_ids.setdefault(task, set()).add(item_id)
    for part in read_manifest(run.directory).planned:
        if part.task in stored_ids:
            stored_ids[part.task].update(part.items)
    for task, item_ids in stored_ids.items():
        if omitted_ids := item_ids - requested_ids[task]:
            cause = f"it has {len(item_ids)} items of {task}, and {len(omitted_ids)} of them are now left out"
            hint = "A run only grows: keep its skip, shuffle and seed, and at least its limits"
            raise make_resume_error(run.directory, cause, hint)


def pin_data(run: RunWriter, job: Job, dataset: Dataset) -> None:
    """Pin the digest of `dataset`, and require the scoring rules of results that predate the pin of `job.task`."""
    run.pin(PinKey.build(PinKind.DATA, task=dataset.name), dataset.digest)
    migration_v1.check_scoring(run.directory, run.read_pins(), run.result_keys, dataset.name, job.task.scoring)


def pin_options(run: RunWriter, job: Job, task: str, is_verified: bool = False) -> None:
    """Pin how the items of `task` are built and worded, and the options and code of each label of `job`.

    A task with results but no pins is pinned only once its results `is_verified` by remeasurement. Code that cannot be
    compared with its stored pin is left to `verify_code`.
    """
    if not is_verified and migration_v1.has_unpinned_results(run.read_pins(), run.result_keys, task):
        return
    run.pin(PinKey.build(PinKind.TASK, task=task), _describe_task(job))
    stored_by_label = run.read_pins().get_options(task)
    for label, options in _describe_measures(job).items():
        stored = stored_by_label.get(label, options)
        unverified_names = _find_unverified_options(stored_by_label.get(label), options)
        comparable = options | {name: stored[name] for name in unverified_names}
        try:
            run.pin(PinKey.build(PinKind.OPTIONS, task=task, label=label), comparable)
        except InputError as error:
            if options["code"] is None or stored["code"] == comparable["code"]:
                raise
            hint = "Another `label` also works. If the edit changes no result, set the measure's `version`."
            raise InputError(f"{error} {hint}") from None


def verify_code(run: RunWriter, job: Job, check: RemeasurementCheck) -> None:
    """Require the stored results to repeat for each label whose code cannot be compared with its pin, then pin it."""
    stored = run.read_pins().get_options(check.task)
    current = _describe_measures(job)
    labels = [label for label in current if _find_unverified_options(stored.get(label), current[label])]
    if change := check.find_change(labels):
        cause = f"a measure's code has changed: {change}"
        raise make_resume_error(run.directory, cause, "Restore it, give it another `label`")
    measured_labels = {label for _, task, _, label in run.result_keys if task == check.task}
    for label in labels:
        if check.has_results(label) or label not in measured_labels:
            run.pin(PinKey.build(PinKind.OPTIONS, task=check.task, label=label), current[label], replace=True)


def _describe_measures(job: Job) -> dict[str, dict[str, Any]]:
    """Return the value of the options pin of each label."""
    return {
        series.label: serialize_option(series.options)
        | {"name": series.name, "seed": measure.seed, "code": compute_code_pin(series.code)}
        for measure in job.measures
        for series in measure.series
    }


def _find_unverified_options(stored: Mapping[str, Any] | None, current: Mapping[str, Any]) -> list[str]:
    """Return the keys whose `stored` and `current` digests cannot show whether the code is the same."""
    if stored is None or stored["code"] is None or current["code"] is None:
        return []
    old, new = stored["code"], current["code"]
    if _BYTECODE_DIGEST.fullmatch(old):  # Earlier releases also hashed a function-valued option by its bytecode.
        objects = [name for name, value in stored.items() if isinstance(value, str) and _OBJECT_DIGEST.fullmatch(value)]
        return ["code", *objects]
    if old.startswith(NO_SOURCE) and new.startswith(NO_SOURCE) and old != new:
        return []  # The values that the code reads differ.
    is_unreadable = old.startswith(NO_SOURCE) or new.startswith(NO_SOURCE)
    gains_version = old.startswith(SOURCE) and new.startswith(VERSION)
    return ["code"] if is_unreadable or gains_version else []


def _describe_task(job: Job) -> dict[str, Any]:
    """Return the value of the task pin: the options that change an item, and the full wording."""
    excluded = ["name", *_TASK_FIELDS_IN_DATA_DIGEST]
    # Packing joins the passages of the selected questions, so only then does an item depend on the selection.
    if not job.task.pack:
        excluded += ["limit", "skip"]
    if not (job.task.pack and job.task.per_cluster):
        excluded.append("per_cluster")
    if job.task.answer_style == "short":  # Earlier releases had only this style, and did not pin it.
        excluded.append("answer_style")
    options = {name: value for name, value in asdict(job.task).items() if name not in excluded}
    if job.task.has_custom_scorer:
        options["scorer_code"] = compute_code_pin(load_scorer(job.task.scoring))
    return options | {"wording": Wording().to_dict() | dict(job.wording or {})}


def load_backbone_for_run(run_directory: Path, spec: ModelSpec) -> Backbone:
    """Load the model of `spec`. A dtype of `auto` becomes that of the run's results, which may be another machine's."""
    label = format_model_label(spec)
    if spec.dtype == "auto" and (run_directory / MANIFEST_FILENAME).is_file():
        run = read_run(run_directory)
        if any(model == label for model, *_ in run.read_result_keys()):
            model_pin = run.manifest.pinned.get_model(label) or {}
            spec = replace(spec, dtype=model_pin.get("dtype", "auto"))
    return Backbone.load(**asdict(spec))


def pin_model(run: RunWriter, label: str, backbone: Backbone) -> bool:
    """Require `backbone` to match the pin of the model `label`. Return whether that pin proves it the same model.

    An earlier release's pin has no buffers, torch hooks or hook code, so it proves nothing for a model with those.
    """
    key = PinKey.build(PinKind.MODEL, model=label)
    current = _describe_model(backbone)
    stored = run.read_pins().get_model(label)
    if stored is None:
        run.pin(key, current)
        return True
    if migration_v1.is_format_1_model_pin(stored):
        revision = resolve_revision(backbone.spec)
        changes = migration_v1.compare_model_pin(stored, current["dtype"], revision, backbone.has_fingerprint)
    else:
        changes = backbone.compare_identity(stored, None if is_format1(stored) else _get_storable_identity(backbone))
        if stored.get("thinking_tokens") != current["thinking_tokens"]:
            changes.append("thinking_tokens")
    if changes and run.has_dependent_results(key.scope):
        names = ", ".join(f"{key.text}.{name}" for name in changes)
        cause = f"the model differs from that of its results in {names}"
        raise make_resume_error(run.directory, cause, "Restore that model and its hooks")
    return not (is_format1(stored) and backbone.identity.has_extra_state)


def _get_storable_identity(backbone: Backbone) -> Identity:
    """Return the identity of `backbone` as run.json stores it, where an infinite config value is null."""
    return Identity(**to_json_value(asdict(backbone.identity)))


def verify_model(run: RunWriter, job: Job, check: RemeasurementCheck) -> None:
    """Require the stored results of `job` to repeat, for a model that its stored pin cannot prove the same."""
    if change := check.find_change(job.labels):
        raise make_resume_error(run.directory, f"the model's buffers or hooks have changed: {change}", "Restore them")


def confirm_model(run: RunWriter, label: str, backbone: Backbone) -> None:
    """Store the full identity of `backbone` as the model `label`, after every job has passed its checks."""
    run.pin(PinKey.build(PinKind.MODEL, model=label), _describe_model(backbone), replace=True)
    run.pin(PinKey.build(PinKind.REVISION, model=label), resolve_revision(backbone.spec), replace=True)


def _describe_model(backbone: Backbone) -> dict[str, Any]:
    identity = backbone.identity
    return asdict(identity) | {
        "thinking_tokens": backbone.spec.thinking_tokens if backbone.spec.thinking else None,
        # Reports compare these two with runs of earlier releases.
        "hooked": sorted(backbone.get_hooked_points()),
        LEGACY_CONFIG: build_format1_identity(identity, backbone.model.config)["config"],
    }


def pin_heads(run: RunWriter, backbone: Backbone, job: Job, check: RemeasurementCheck) -> None:
    """Pin the heads that each label of `job` reads. Results that were stored without that pin must first repeat."""
    pins = run.read_pins()
    heads: dict[str, Any] = dict.fromkeys(job.labels)
    for measure in job.measures:
        heads |= measure.prepare(backbone)
    keys = {label: PinKey.build(PinKind.HEADS, model=check.model, task=check.task, label=label) for label in heads}
    if change := check.find_change([label for label, key in keys.items() if key not in pins]):
        raise make_resume_error(run.directory, change, "Report it as it is")
    for label, key in keys.items():
        run.pin(key, heads[label])
