"""The checks of `--dry-run` that depend on the model's context window, tokenizer and heads. They load no weights."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from huggingface_hub import try_to_load_from_cache
from transformers import AutoModelForCausalLM

from experiments.bench.model_configs import SHAPES
from experiments.data import DataChanged, Dataset
from experiments.execution.job import Job, build_wording
from experiments.execution.preflight import check_length, find_refusals
from experiments.measuring import format_model_label
from probes.common.answer_position import AnswerProbe
from recontext.document import Document
from recontext.engine import HookedModel
from recontext.engine.model.loading import load_config, load_tokenizer
from recontext.engine.model.spec import Head, ModelSpec
from recontext.errors import InputError
from recontext.method.head_resolver import HeadResolver
from recontext.method.head_set import HeadSet, validate_model_heads
from recontext.method.recipe import Recipe
from recontext.progress import track_progress

_MAX_BUILT_TOKENS = 2_000_000
"""The limit per task with a `length`. Its documents all have about that length, so a sample is enough."""
_PUBLISHED_WINDOWS = {"Qwen/Qwen3-4B": 40960, "Qwen/Qwen3-8B": 40960, "meta-llama/Llama-3.1-8B-Instruct": 131072}


@dataclass
class WindowReport:
    """The records that would fail, grouped by model, task and label."""

    failure_counts: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    first_errors: dict[tuple[str, str, str], str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """Descriptions of the checks that were skipped."""

    def add_failures(self, model: str, task: str, errors: dict[str, str], item_count: int = 1) -> None:
        """Count `item_count` failed records of `model` and `task` for each label in `errors`."""
        for label, error in errors.items():
            self.failure_counts[model, task, label] += item_count
            self.first_errors.setdefault((model, task, label), error)

    def raise_failures(self) -> None:
        """Raise InputError with one line for each model, task and label that has a failure."""
        lines = [
            f"{model}, {task}, {label}: {count} item(s). {self.first_errors[model, task, label]}"
            for (model, task, label), count in self.failure_counts.items()
        ]
        if lines:
            raise InputError("\n".join([f"{self.failure_counts.total()} record(s) would fail.", *lines]))


class WeightlessModel(HookedModel):
    """A model on the `meta` device, with its real tokenizer."""

    head_resolver: HeadResolver
    """Declared for `Document`, and never set: only replay reads it, and replay needs weights."""

    def __init__(self, spec: ModelSpec) -> None:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(load_config(spec))
        super().__init__(model, load_tokenizer(spec), spec)

    def heads_for(self, recipe: Recipe) -> Sequence[Head]:
        """Validate and return `recipe.heads`. If it is None, return all heads, as the default set needs weights."""
        heads = recipe.heads.heads if isinstance(recipe.heads, HeadSet) else recipe.heads
        if heads is None:
            return self.all_heads
        validate_model_heads(self, heads)
        return heads


def is_shape_only(spec: ModelSpec) -> bool:
    """Return whether `spec` names one of the paper's models that has not been downloaded."""
    if spec.model not in SHAPES or Path(spec.model).exists():
        return False
    return not isinstance(try_to_load_from_cache(spec.model, "tokenizer_config.json", revision=spec.revision), str)


def check_windows(specs: Sequence[ModelSpec], jobs: Sequence[tuple[Job, Dataset]]) -> WindowReport:
    """Run the checks that precede each prefill, for every model in `specs` and every job and dataset in `jobs`."""
    report = WindowReport()
    for spec in specs:
        label = format_model_label(spec)
        model = None if is_shape_only(spec) else WeightlessModel(spec)
        window = model.cfg.n_ctx if model else _get_published_window(spec)
        if model is None:
            report.notes.append(f"{label} is not downloaded, so only `length` was compared with its window.")
        for job, dataset in jobs:
            try:
                check_length(job.task, window)
            except InputError as error:
                report.add_failures(label, dataset.name, dict.fromkeys(job.labels, str(error)), len(dataset))
                continue
            if model is not None:
                _check_options(model, job)
                _check_items(model, job, dataset, report)
    return report


def _get_published_window(spec: ModelSpec) -> int:
    return int((spec.yarn_factor or 1) * (spec.yarn_original or _PUBLISHED_WINDOWS[spec.model]))


def _check_options(model: WeightlessModel, job: Job) -> None:
    """Raise InputError for heads that `model` does not have, or for a built-in probe with thinking enabled."""
    for measure in job.measures:
        for recipe in measure.list_recipes():
            model.heads_for(recipe)
        if isinstance(measure, AnswerProbe):
            AnswerProbe.prepare(measure, model)


def _check_items(model: WeightlessModel, job: Job, dataset: Dataset, report: WindowReport) -> None:
    label = format_model_label(model.spec)
    groups = dataset.groups(model.tokens.count)
    limit = max(1, _MAX_BUILT_TOKENS // job.task.length) if job.task.length else len(groups)
    if limit < len(groups):
        report.notes.append(f"For {label}, {limit} of the {len(groups)} documents of {dataset.name} were checked.")
    for group in track_progress(groups[:limit], f"Checking {dataset.name}", min(limit, len(groups))):
        for errors in _find_document_errors(model, job, dataset, group):
            report.add_failures(label, dataset.name, errors)


def _find_document_errors(
    model: WeightlessModel, job: Job, dataset: Dataset, item_ids: Sequence[str]
) -> Iterator[dict[str, str]]:
    """Yield the errors by label for each of `item_ids`, which share one document."""
    document = None
    for item_id in item_ids:
        try:
            item = dataset.item(model.tokens.count, item_id)
            wording = build_wording(item, job.wording)
            if document is None or document.text != item.context or document.prompt.wording != wording:
                document = Document(model, item.context, wording)
            yield find_refusals(document, item, job.measures)
        except DataChanged:
            raise
        except InputError as error:
            yield dict.fromkeys(job.labels, str(error))
