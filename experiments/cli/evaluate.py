"""`recontext eval` and `recontext probe`."""

import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from experiments.cli.arguments import Switch, split_names
from experiments.cli.flags import (
    CacheDir,
    ModelFlags,
    RecipeFlags,
    TaskFlags,
    WordingName,
    get_explicit_flags,
    reject_scoring_flag,
)
from experiments.data import Task
from experiments.data.preflight import preview_task
from experiments.execution.launcher import SlurmOptions, launch_shards
from experiments.plan.default_methods import get_default_methods
from experiments.plan.resume_settings import has_manifest
from experiments.report.table_formats import export_summary
from experiments.storage.shards import parse_shard
from experiments.summary import Summary, summarise
from recontext.errors import InputError

if TYPE_CHECKING:
    from experiments.plan.plan import Plan

SlurmFlags = Annotated[SlurmOptions | None, Parameter(group="Slurm")]


def evaluate(
    config: Path | None = None,
    /,
    *,
    out: Path | None = None,
    methods: str | None = None,
    data_dir: Path | None = None,
    dry_run: Switch = False,
    shard: str | None = None,
    workers: int = 1,
    cache_dir: CacheDir = None,
    wording: WordingName = None,
    task: TaskFlags = None,
    options: RecipeFlags = None,
    spec: ModelFlags = None,
    slurm: SlurmFlags = None,
) -> None:
    """Compare methods, with one durable record for each item and method. Rerun the command to resume.

    Parameters
    ----------
    config
        A TOML file that describes a run or a sweep. Flags override it.
    out
        The run directory.
    methods
        Separated by commas: vanilla, recontext, focused, retrieve_rerank, embedding, rerank, attnsharp, dysco, dac,
        amem, selfelicit, random, bm25, reread, gold, or a custom method as module:name.
        Default: vanilla,recontext,retrieve_rerank.
    data_dir
        The base directory of relative data paths. Default: the TOML file's directory, or the working directory.
    dry_run
        Check the data and the model's window, list the jobs and estimate memory. Runs nothing.
    shard
        Run only part i of n, written i/n and counted from 0.
    workers
        Shards to run at once: local processes, one for each GPU, or tasks of a Slurm array.
    """
    task_flags = get_explicit_flags(task)
    model_flags = get_explicit_flags(spec)
    if config and "data" in task_flags:
        raise InputError(
            f"--data {task_flags['data']} cannot be combined with {config}, which names its data. "
            "Use --data-dir to set the directory of the files."
        )
    if config and task_flags.get("document"):  # a flag is relative to the working directory, not to `data_dir`
        task_flags["document"] = str(Path(task_flags["document"]).expanduser().absolute())
    if not (config or data_dir):
        _validate_data_file(task_flags)

    from experiments.cli.unused_flags import reject_unused_flags
    from experiments.plan.plan import Plan

    if config:
        plan = Plan.load(config, data_dir)
    else:
        plan = Plan(methods=[*get_default_methods(out)], data_dir=data_dir or Path())
    if methods is not None:
        plan = plan.replace_methods(split_names(methods))
    plan = plan.apply_overrides(model_flags, task_flags, get_explicit_flags(options)).replace_wording(wording)
    if not has_manifest(out):  # a stored run must resume with its original flags, including unused ones
        reject_unused_flags(plan, model_flags, data_dir)
    _run_plan(plan, out, dry_run, shard, workers, slurm, cache_dir)


def probe(
    *,
    out: Path | None = None,
    probes: str = "alignment,theorem,copies,assumptions,concentration",
    dry_run: Switch = False,
    shard: str | None = None,
    workers: int = 1,
    cache_dir: CacheDir = None,
    wording: WordingName = None,
    task: TaskFlags = None,
    options: RecipeFlags = None,
    spec: ModelFlags = None,
    slurm: SlurmFlags = None,
) -> None:
    """Measure how replay moves the hidden state, by round and layer. Rerun the command to resume.

    Parameters
    ----------
    out
        The run directory.
    probes
        Separated by commas: alignment, theorem, copies, assumptions, concentration, dilution, causal, attribution,
        recall, heads, or a custom probe as module:name.
    dry_run
        Check the data and the model's window, list the jobs and estimate memory. Runs nothing.
    shard
        Run only part i of n, written i/n and counted from 0.
    workers
        Shards to run at once: local processes, one for each GPU, or tasks of a Slurm array.
    """
    task_flags = get_explicit_flags(task)
    model_flags = get_explicit_flags(spec)
    reject_scoring_flag(task)
    _validate_data_file(task_flags)

    from experiments.cli.unused_flags import reject_unused_flags
    from experiments.plan.plan import Plan

    plan = Plan(probes=list(split_names(probes))).replace_wording(wording)
    plan = plan.apply_overrides(model_flags, task_flags, get_explicit_flags(options))
    if not has_manifest(out):
        reject_unused_flags(plan, model_flags)
    _run_plan(plan, out, dry_run, shard, workers, slurm, cache_dir)


def print_summary(summary: Summary) -> None:
    """Print `summary` as a table, or raise InputError if every item failed."""
    if summary.failures and not summary.rows:
        raise InputError(f"Every item failed. {summary.failures[0].commonest_error}")
    sys.stdout.write(export_summary(summary, "table"))


def _validate_data_file(task_flags: dict[str, Any]) -> None:
    """Validate the data file in `task_flags`, if there is one, before torch is imported."""
    if Path(task_flags.get("data", "")).is_file():
        preview_task(Task(**task_flags))


def _run_plan(
    plan: "Plan",
    run_directory: Path | None,
    dry_run: bool,
    shard: str | None,
    workers: int,
    slurm: SlurmOptions | None,
    cache_dir: Path | None,
) -> None:
    if shard is not None and (workers != 1 or slurm):
        raise InputError(f"--shard {shard} runs one part, while --workers and Slurm run all parts. Give only one.")
    parsed_shard = None if shard is None else parse_shard(shard)
    if dry_run:
        from experiments.bench.dry_run import describe_plan

        print(describe_plan(plan.resolve_for_run(run_directory)))
        return
    if run_directory is None:
        raise InputError("--out is missing. Name a run directory with --out DIR.")
    if parsed_shard is not None:
        plan.run(run_directory, parsed_shard, cache_dir)
    else:
        if workers > 1 or slurm:  # report invalid input once, before any worker starts
            for job in plan.build_jobs():
                preview_task(job.task)
            plan.resolve_for_run(run_directory).check_lengths()
        run_shard = partial(plan.run, run_directory, cache_dir=cache_dir)
        launch_shards(run_shard, workers=workers, slurm=slurm, run_directory=run_directory)
    print_summary(summarise(run_directory))
    print(f"The records are in {run_directory}.", file=sys.stderr)
