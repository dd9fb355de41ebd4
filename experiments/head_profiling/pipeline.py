"""A resumable profiling run: score the heads on two thirds of the items, and measure recall on the other third."""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from experiments.data import Task
from experiments.data.preflight import preview_task
from experiments.execution.job import Job
from experiments.execution.preflight import check_length
from experiments.head_profiling.measures import (
    SCORES_LABEL,
    CausalScoreProbe,
    HeadScoreProbe,
    HeldOutRecall,
    ScoreTables,
)
from experiments.plan.resume_settings import ExistingRun, Settings, build_model_settings, build_task_settings
from experiments.plan.unused_options import reject_unused_task_options
from experiments.record import Record
from experiments.runner import run_jobs
from experiments.store import read_run
from probes.head_scores import Heads
from recontext.backbone import Backbone
from recontext.errors import InputError
from recontext.text.prompt import Wording, get_named_wording_fields

_EXTENSIBLE_KEYS = ("models", "tasks", "default_wording", "size", "seed")


@dataclass(frozen=True)
class ProfilingRun:
    """A profiling run's directory, and its split into profiled and held-out items."""

    run_directory: Path
    profiled_items: frozenset[tuple[str, str]]
    """The task and id of each item that the heads are ranked on. The others are held out."""
    size: int
    adds_causal_score: bool = False
    """Whether the causal score has its own records, because the other scores were stored without it."""

    @property
    def recall_label(self) -> str:
        """The label of the recall records. It includes the item count: more items change the ranking of the heads."""
        label = f"head recall profiled={len(self.profiled_items)} size={self.size}"
        return f"{label} causal" if self.adds_causal_score else label

    def read_score_records(self) -> list[Record]:
        """Read the head score records of all items, profiled and held out."""
        records = [record for record in read_run(self.run_directory).records() if record.arrays]
        score_records = {(record.task, record.item): record for record in records if record.method == SCORES_LABEL}
        for record in records if self.adds_causal_score else ():
            if record.method == CausalScoreProbe.label and (scores := score_records.get((record.task, record.item))):
                scores.arrays = {**scores.arrays, **record.arrays}
        return list(score_records.values())

    def select_profiled_records(self, records: Iterable[Record]) -> list[Record]:
        """Return the `records` of the profiled items."""
        return [record for record in records if (record.task, record.item) in self.profiled_items]


def compute_mean_tables(records: Iterable[Record]) -> ScoreTables:
    """Return each score's table [layer, head], averaged over the `records` that have it."""
    tables_by_score: dict[str, Any] = defaultdict(list)
    for record in sorted(records, key=lambda record: record.key):
        for score, table in record.arrays.items():
            tables_by_score[score].append(table)
    return {score: np.mean(tables, axis=0) for score, tables in tables_by_score.items()}


def split_items(task: Task, count_tokens: Callable[[str], int]) -> tuple[list[str], list[str]]:
    """Return the item ids of the first two thirds of the questions of `task`, and those of the last third.

    If there are several documents, the split moves to the nearest document boundary, so that the documents of the
    held-out items are held out too. `count_tokens` determines how questions are packed into documents.
    """
    dataset = preview_task(task)
    question_count = dataset.question_count
    if question_count < 2:
        raise InputError(
            f"Profiling needs at least two questions, one to score heads on and one to hold out, but {dataset.name} "
            f"has {question_count}. Raise --limit, or use more data."
        )
    held_out_count = max(1, question_count // 3)
    leading_ids = set(preview_task(replace(task, limit=question_count - held_out_count)).ids)
    groups = dataset.groups(count_tokens)
    if len(groups) == 1:
        groups = [(item_id,) for item_id in dataset.ids]
    groups = sorted(groups, key=leading_ids.isdisjoint)
    boundaries = itertools.accumulate(map(len, groups[:-1]))
    split_index = min(boundaries, key=lambda boundary: abs(boundary - len(leading_ids)))
    item_ids = list(itertools.chain(*groups))
    return item_ids[:split_index], item_ids[split_index:]


def run_head_profiling(
    run_directory: Path,
    backbone: Backbone,
    tasks: Sequence[Task],
    size: int,
    seed: int,
    cache_dir: Path | None = None,
    wording: str | None = None,
    needs_causal_score: bool = False,
) -> ProfilingRun:
    """Start, resume or extend a profiling run.

    Args:
        run_directory: The directory for run.json and the records.
        backbone: The model whose heads are scored.
        tasks: The question sets. Each is split into profiled and held-out items.
        size: The number of heads in the resulting set.
        seed: The seed of the random control sets.
        cache_dir: A directory in which prefills are stored and reused.
        wording: The name of the prompt's wording. Default: that of the stored run, else the default wording.
        needs_causal_score: Whether to compute the causal score, which takes a backward pass for each item.
    """
    existing_run = ExistingRun.load(run_directory)
    for task in tasks:
        check_length(task, backbone.cfg.n_ctx)
        if existing_run is None:
            reject_unused_task_options(task, [Heads()])
    splits = [(task, *split_items(task, backbone.tokens.count)) for task in tasks]
    profiled_items = frozenset((task.label, item_id) for task, profiled_ids, _ in splits for item_id in profiled_ids)
    score_probe = _build_score_probe(existing_run, tasks, needs_causal_score)
    profiling_run = ProfilingRun(run_directory, profiled_items, size, needs_causal_score and not score_probe.causal)
    score_probes = [score_probe, CausalScoreProbe()] if profiling_run.adds_causal_score else [score_probe]
    recall_probe = _build_recall_probe(profiling_run, seed)

    wording_fields = existing_run.wording_defaults if existing_run else {}
    if wording:
        wording_fields |= get_named_wording_fields(wording)
    jobs = [Job(task, score_probes, wording_fields, frozenset(profiled_ids)) for task, profiled_ids, _ in splits]
    # The order is reversed so that, if the last task has one document, its prefill is still in memory.
    for task, _, held_out_ids in reversed(splits):
        jobs.append(Job(task, [*score_probes, recall_probe], wording_fields, frozenset(held_out_ids)))

    settings: Settings = {
        "command": "heads",
        "models": [build_model_settings(backbone.spec)],
        "tasks": [build_task_settings(task) for task in tasks],
        "default_wording": Wording().to_dict() | wording_fields,
        "size": size,
        "seed": seed,
    }
    if existing_run is not None:
        settings = existing_run.extend_settings(settings)
    run_jobs(run_directory, settings, [backbone], jobs, cache_dir=cache_dir, extensible_keys=_EXTENSIBLE_KEYS)
    return profiling_run


def _build_score_probe(
    existing_run: ExistingRun | None, tasks: Sequence[Task], needs_causal_score: bool
) -> HeadScoreProbe:
    """Return the probe of the head scores. A run that has results keeps the value of `causal` that it began with."""
    if existing_run is None:
        return HeadScoreProbe(causal=needs_causal_score)
    stored_options = (existing_run.manifest.pinned.get_options(task.label).get(SCORES_LABEL, {}) for task in tasks)
    return HeadScoreProbe(causal=any(options.get("causal") for options in stored_options))


def _build_recall_probe(profiling_run: ProfilingRun, seed: int) -> HeldOutRecall:
    @cache
    def load_tables() -> ScoreTables:
        return compute_mean_tables(profiling_run.select_profiled_records(profiling_run.read_score_records()))

    items_hash = hashlib.sha256(repr(sorted(profiling_run.profiled_items)).encode()).hexdigest()[:16]
    return HeldOutRecall(
        label=profiling_run.recall_label, seed=seed, size=profiling_run.size, profiled=items_hash, tables=load_tables
    )
