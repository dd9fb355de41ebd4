"""All support for run format 1, whose records were described only by their labels. Reading changes nothing on disk.

This is the only module that parses a label. Its tables describe format 1, so they never change.
"""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from experiments.record import Record, RecordKey, Role, parse_record
from experiments.storage.expected_records import TaskProgress
from experiments.storage.manifest import Manifest
from experiments.storage.pins import PinKey, PinKind, Pins
from experiments.storage.settings_diff import diff_settings, make_resume_error, make_settings_mismatch_error

ARRAY_ROUNDING = 0.02
"""The relative tolerance for stored arrays, since format 1 stored some with two decimals."""

_ORIGINAL_SETTINGS_KEY = "format_1_settings"
"""The key of an upgraded run.json that holds the settings of its format-1 records."""
_SCORING = "helmet"
_BUILTIN_LIMIT = 24
_PAPER_RECIPE = {
    "rounds": 2,
    "top_k": 8,
    "cue": "last",
    "cue_window": 8,
    "decay": 0.75,
    "source": "context",
    "backfill": False,
    "span_tokens": 128,
    "order": "document",
}
_OPTION_SYMBOLS = {"rounds": "R", "top_k": "K"}
_OPTION_NAMES = {symbol: name for name, symbol in _OPTION_SYMBOLS.items()}
_OPTION_START = re.compile(r" (\w+)=")
_PROBE_ARMS = {"alignment": ("recontext", "random", "distractor", "gold"), "causal": ("gold", "recontext")}
_PROBE_NAMES = {
    "copies": "copies",
    "assumptions": "assumptions",
    "concentration": "concentration",
    "head scores": "heads",
    "head recall": "head recall",
    "sentence features": "sentence features",
}
_AXES_BY_PROBE = {
    "alignment": ["round", "layer"],
    "copies": ["copies"],
    "concentration": ["fraction"],
    "heads": ["layer", "head"],
}
_AXES_BY_ARRAY = {
    "log_attention": ["head", "query", "cue", "sentence"],
    "text": ["feature", "sentence"],
    "gold": ["sentence"],
    "bands": ["band", "edge"],
    "block_copy": ["band"],
    "block_original": ["band"],
    "patch_layers": ["patched_layer"],
    "patch": ["patched_layer"],
    "attribution_heads": ["layer", "head"],
    "attribution_mlps": ["layer"],
    "heads": ["selected_head", "layer_and_head"],
}


# The manifest.


def get_format_1_settings(manifest: Manifest) -> Mapping[str, Any]:
    """Return the settings of the run's format-1 records, which are empty if it was started in a later format."""
    return manifest.settings if manifest.format_version == 1 else getattr(manifest, _ORIGINAL_SETTINGS_KEY, {})


def upgrade_manifest(manifest: Manifest) -> None:
    """Convert `manifest` to format 2 in place. A writer calls this before it adds to the run."""
    if manifest.format_version == 1:
        setattr(manifest, _ORIGINAL_SETTINGS_KEY, manifest.settings)
        manifest.format_version = 2
    if "planned" not in manifest.model_fields_set:
        manifest.planned = []


def get_task_defaults(manifest: Manifest) -> dict[str, Any]:
    """Return the task options that the run keeps if it was started in format 1, which had only HELMET's scoring."""
    return {"scoring": _SCORING} if get_format_1_settings(manifest) else {}


def get_task_settings(manifest: Manifest) -> dict[str, dict[str, Any]]:
    """Return each task's settings by name. A format-1 task gains `scoring` and `sweep`, its name without the sweep."""
    original = {}
    for task in _get_tables(_expand_wordings(get_format_1_settings(manifest)), "tasks", "name"):
        name = _get_task_name(task)
        original[name] = {"scoring": _SCORING, "sweep": re.sub(r" (length|depth)=\S+", "", name)} | task
    current_tasks = _get_tables(_expand_wordings(manifest.settings), "tasks", "name")
    current = {task["name"]: task for task in current_tasks if task["name"]}
    return {name: original.get(name, {}) | current.get(name, {}) for name in original | current}


def _expand_wordings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` with each task's full wording. It is stored as changes to a default that varies by release."""
    default = settings.get("default_wording")
    tasks = _get_tables(settings, "tasks", "name")
    if not (tasks and isinstance(default, dict)):
        return dict(settings)
    return dict(settings) | {"tasks": [task | {"wording": default | (task.get("wording") or {})} for task in tasks]}


def _get_tables(settings: Mapping[str, Any], key: str, required_field: str) -> list[dict[str, Any]]:
    """Return the dicts in `settings[key]` whose `required_field` is a string. A user's writer may store anything."""
    entries = settings[key] if isinstance(settings.get(key), list) else []
    return [entry for entry in entries if isinstance(entry, dict) and isinstance(entry.get(required_field), str)]


def _get_task_name(task: Mapping[str, Any]) -> str:
    if task.get("name") or "data" not in task:
        return task["name"]
    stem = re.sub(r"(\.(jsonl|ndjson|json|csv|tsv))?(\.gz)?$", "", PurePath(task["data"]).name, flags=re.IGNORECASE)
    return "-".join(filter(None, (stem.replace("builtin:", ""), task.get("subset"))))


# Validation of a resumed run.


def check_settings(run_directory: Path, manifest: Manifest, settings: Mapping[str, Any]) -> None:
    """Raise InputError if a format-1 run cannot be extended to `settings`. Later formats compare pins instead."""
    if manifest.format_version != 1:
        return
    stored, settings = _expand_wordings(manifest.settings), _expand_wordings(settings)
    old = {key: stored.get(key) for key in ("recipe", "task_recipes", "seed")}
    new = {key: settings.get(key) for key in old}
    for key, ignored in (("models", "dtype"), ("tasks", "limit")):
        for index, (old_table, new_table) in enumerate(zip(stored.get(key, ()), settings[key], strict=False)):
            old[f"{key}.{index}"] = {name: value for name, value in old_table.items() if name != ignored}
            new[f"{key}.{index}"] = {name: new_table.get(name) for name in old_table if name != ignored}
    for key in ("methods", "probes"):
        if any(entry not in settings.get(key, ()) for entry in stored.get(key, ())):
            old[key], new[key] = stored[key], settings.get(key)
    if changes := diff_settings(old, new):
        raise make_settings_mismatch_error(run_directory, changes)


def has_unpinned_results(pins: Pins, result_keys: Iterable[RecordKey], task: str) -> bool:
    """Return whether `task` has results of format 1, which pinned neither how items are built nor any options."""
    is_pinned = PinKey.build(PinKind.TASK, task=task) in pins
    return not is_pinned and any(result_task == task for _, result_task, _, _ in result_keys)


def check_scoring(run_directory: Path, pins: Pins, result_keys: Iterable[RecordKey], task: str, scoring: str) -> None:
    """Raise InputError if `task` has results of format 1, and `scoring` is not the one that format 1 had."""
    if scoring != _SCORING and has_unpinned_results(pins, result_keys, task):
        cause = f"its {task} was scored by HELMET's rules, and scoring is now {scoring!r}"
        raise make_resume_error(run_directory, cause, f'Set scoring to "{_SCORING}"')


def is_format_1_model_pin(stored: Mapping[str, Any]) -> bool:
    """Return whether the model pin `stored` has one fingerprint in place of the model's identity."""
    return "fingerprint" in stored


def compare_model_pin(
    stored: Mapping[str, Any], dtype: str, revision: str | None, has_fingerprint: Callable[[str], bool]
) -> list[str]:
    """Return the names of the fields of the format-1 model pin `stored` that differ from the loaded model's."""
    changes = [name for name, value in (("dtype", dtype), ("revision", revision)) if stored.get(name) != value]
    return changes if has_fingerprint(stored["fingerprint"]) else [*changes, "fingerprint"]


def has_comparable_arrays(record: Record) -> bool:
    """Return False for a format-1 record with metrics: it has no `document`, and its arrays had other layouts."""
    return bool(record.document) or not record.metrics


# Completeness.


class InferredCompleteness(NamedTuple):
    """The completeness of one model on one task, in a run that lists no planned records."""

    complete: bool | None
    """None if it cannot be determined."""
    progress: list[TaskProgress]
    """Empty if the number of questions is unknown."""
    notes: list[str]


def infer_completeness(manifest: Manifest, records: Iterable[Record], run_name: str) -> list[InferredCompleteness]:
    """Infer the completeness of each model and task from the format-1 settings. Notes call the run `run_name`."""
    settings = get_format_1_settings(manifest)
    labels = {label for label, _ in _iter_listed_methods(settings)}
    records_by_task = defaultdict(list)
    for record in records:
        records_by_task[record.model, record.task].append(record)
    results = []
    for spec, task in itertools.product(
        _get_tables(settings, "models", "model"), _get_tables(settings, "tasks", "data")
    ):
        model = _format_model_label(spec)
        task_records = records_by_task[model, _get_task_name(task)]
        results.append(_infer_task_completeness(model, task, labels, task_records, run_name))
    return results


def _format_model_label(spec: Mapping[str, Any]) -> str:
    label = spec["model"]
    label += f"@{spec['revision']}" if spec.get("revision") else ""
    label += f" yarn={spec['yarn_factor']}" if spec.get("yarn_factor") else ""
    return f"{label} thinking" if spec.get("thinking") else label


def _infer_task_completeness(
    model: str, task: Mapping[str, Any], listed_labels: set[str], records: Sequence[Record], run_name: str
) -> InferredCompleteness:
    labels_by_item = defaultdict(set)
    for record in records:
        if record.name != "head recall":  # It was measured only on the held-out items.
            labels_by_item[record.item].add(record.method)
    expected_labels = listed_labels.union(*labels_by_item.values())
    done_count = sum(labels == expected_labels for labels in labels_by_item.values())

    is_builtin = task["data"].partition(":")[0] == "builtin"
    question_limit = task.get("limit") or (_BUILTIN_LIMIT if is_builtin else None)
    if question_limit is None:
        may_be_complete = bool(labels_by_item) and done_count == len(labels_by_item)
        return InferredCompleteness(None if may_be_complete else False, [], [])
    missing_count = max(0, question_limit - len({record.cluster for record in records}))
    progress = TaskProgress(model, _get_task_name(task), done_count, len(labels_by_item) + missing_count)
    notes = []
    if missing_count and not is_builtin:  # A built-in task generates as many questions as its limit.
        notes.append(f"{run_name} is of format 1, so its limit is taken as its plan; the file may have held fewer.")
    return InferredCompleteness(progress.done == progress.planned, [progress], notes)


# Records.


class _LabelFields(NamedTuple):
    """The record fields that a label encodes."""

    role: Role
    name: str
    options: dict[str, Any]
    arm: str | None = None


class RecordParser:
    """Parses a stored record of any format. One without a `role` gets its missing fields from its label."""

    def __init__(self, manifest: Manifest) -> None:
        settings = get_format_1_settings(manifest)
        self._fields_by_label = dict(_iter_listed_methods(settings))
        self._recipes = _get_task_recipes(settings)

    def __call__(self, stored: Any) -> Record:
        """Return the record in the JSON value `stored`, or raise ValueError."""
        record = parse_record(stored)
        if "role" in stored:
            return record
        if record.method not in self._fields_by_label:
            self._fields_by_label[record.method] = _parse_label(record.method)
        label_fields = self._fields_by_label[record.method]
        recipe = self._recipes.get(record.task, {}) if label_fields.name == "recontext" else {}
        record.role = label_fields.role
        record.name = stored.get("name") or label_fields.name
        record.options = record.options or recipe | label_fields.options
        record.arm = record.arm or label_fields.arm
        if record.role == "probe":
            record.axes = record.axes or _infer_axes(record)
        return record


def _get_task_recipes(settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the options of `recontext` by task name, or nothing if `settings` do not determine them."""
    names = [task["name"] for task in _get_tables(settings, "tasks", "name")]
    run_recipe = settings.get("recipe") or {}
    task_recipes = settings.get("task_recipes") or [{}]
    if not isinstance(run_recipe, dict):
        return {}
    if len(task_recipes) != len(names):  # A sweep expanded one table to several tasks, and the mapping was not stored.
        if any(recipe != task_recipes[0] for recipe in task_recipes):
            return {}
        task_recipes = task_recipes[:1] * len(names)
    return {name: _PAPER_RECIPE | run_recipe | recipe for name, recipe in zip(names, task_recipes, strict=True)}


def _iter_listed_methods(settings: Mapping[str, Any]) -> Iterator[tuple[str, _LabelFields]]:
    """Yield each method in `settings` with its label. They have the types of options, and explain custom labels."""
    methods = settings.get("methods")
    for entry in methods if isinstance(methods, list) else ():
        table = {"name": entry} if isinstance(entry, str) else entry
        if not isinstance(table, dict) or not isinstance(table.get("name"), str | list):
            continue
        sweep = [value if isinstance(value, list) else [value] for value in table.values()]
        for values in itertools.product(*sweep):
            options = dict(zip(table, values, strict=True))
            name = str(options.pop("name"))
            custom_label = options.pop("label", None)
            options.pop("generate", None)
            option_texts = [f"{_OPTION_SYMBOLS.get(key, key)}={value}" for key, value in options.items()]
            yield str(custom_label or " ".join([name, *option_texts])), _LabelFields("method", name, options)


def _parse_label(label: str) -> _LabelFields:
    if label in _PROBE_NAMES:
        return _LabelFields("probe", _PROBE_NAMES[label], {})
    probe, _, arm = label.partition(" ")
    if arm in _PROBE_ARMS.get(probe, ()):
        return _LabelFields("probe", probe, {}, arm)
    name, *parts = _OPTION_START.split(label)
    pairs = zip(parts[::2], parts[1::2], strict=True)
    return _LabelFields("method", name, {_OPTION_NAMES.get(key, key): _parse_value(text) for key, text in pairs})


def _parse_value(text: str) -> Any:
    if text in ("True", "False"):
        return text == "True"
    is_number = re.fullmatch(r"-?(0|[1-9]\d{0,17})(\.\d+)?(e[+-]?\d{1,2})?", text, re.ASCII)
    return json.loads(text) if is_number else text


def _infer_axes(record: Record) -> dict[str, list[str]]:
    if record.name in ("causal", "sentence features"):
        return {name: list(_AXES_BY_ARRAY[name]) for name in record.arrays if name in _AXES_BY_ARRAY}
    if record.name not in _AXES_BY_PROBE:
        return {}
    axes = {name: list(_AXES_BY_PROBE[record.name]) for name in record.arrays}
    if record.name == "alignment":
        column_counts = {name: _count_columns(table) for name, table in record.arrays.items()}
        layer_count = column_counts.get("unembed_first", 1)
        for name, column_count in column_counts.items():
            if column_count == 1 < layer_count:  # `ship` keeps only the last layer of most arrays.
                axes[name] = ["round", "last_layer"]
    return axes


def _count_columns(table: Any) -> int:
    return len(table[0]) if isinstance(table, list) and table and isinstance(table[0], list) else 0
