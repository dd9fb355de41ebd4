"""`recontext heads` and `recontext compare-heads`."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from experiments.cli.flags import CacheDir, ModelFlags, TaskFlags, WordingName, get_explicit_flags, reject_scoring_flag
from experiments.data import Task
from experiments.data.preflight import preview_task
from experiments.plan.resume_settings import ExistingRun, has_manifest
from experiments.report.table_formats import render_tables
from experiments.storage.manifest import read_manifest
from experiments.storage.overwrite_check import build_json_keys_check, check_output
from recontext.engine.model.spec import Head, ModelSpec
from recontext.errors import InputError
from recontext.method.head_set import HeadSet

_is_head_file = build_json_keys_check("heads", "score", "details")


def heads(
    *,
    out: Path,
    score: Literal["qr", "recall", "retrieval", "causal"] = "qr",
    cue: Literal["last", "question"] | None = None,
    size: int = 16,
    also: Annotated[list[str] | None, Parameter(negative="")] = None,
    run: Path | None = None,
    cache_dir: CacheDir = None,
    wording: WordingName = None,
    task: TaskFlags = None,
    spec: ModelFlags = None,
) -> None:
    """Score every head, and test the best on held-out items.

    Parameters
    ----------
    out
        The head file to write.
    score
        The score that ranks the heads: QRScore, evidence recall, retrieval score, or the effect on the answer.
    cue
        Score from the prompt's last tokens, as in the paper's recipe, or from the question's tokens. Default: last.
    size
        The number of heads in the set.
    also
        Another question set to profile on, with the same data options. Repeat the flag for more.
    run
        The run directory, from which the same command resumes. Default: the head file's name plus .run.
    """
    reject_scoring_flag(task)
    model_flags = get_explicit_flags(spec)
    model_spec = ModelSpec(**model_flags)
    run_directory = run or out.parent / f"{out.name}.run"
    existing_run = ExistingRun.load(run_directory)
    task_defaults = existing_run.task_defaults if existing_run else {}
    main_task = Task(**task_defaults | get_explicit_flags(task))
    tasks = [main_task, *(replace(main_task, data=data, name="") for data in also or ())]
    if size < 1:
        raise InputError(f"--size must be at least 1, got {size}.")
    score_name = _build_score_name(score, cue)
    _check_unique_datasets(tasks)
    is_previous_output = partial(_is_head_file_of_run, run_directory)
    check_output(out, is_previous_output)

    from experiments.cli.unused_flags import reject_unused_model_flags
    from experiments.execution.resume_validation import load_backbone_for_run
    from experiments.head_profiling.head_set_builder import build_head_tables, build_profiled_head_set
    from experiments.head_profiling.pipeline import run_head_profiling

    if not has_manifest(run_directory):
        reject_unused_model_flags([model_spec], model_flags)
    backbone = load_backbone_for_run(run_directory, model_spec)
    if score == "causal" and backbone.spec.thinking:
        raise InputError("--score causal needs the answer's log-probability. Turn thinking off, or use another score.")
    profiling_run = run_head_profiling(
        run_directory, backbone, tasks, size, main_task.seed, cache_dir, wording, needs_causal_score=score == "causal"
    )
    head_set = build_profiled_head_set(profiling_run, backbone, score_name)
    check_output(out, is_previous_output)  # the file may have changed during the run
    head_set.save(out)
    notes = [f"Heads, best first: {_format_heads(head_set.heads)}"]
    print(render_tables(build_head_tables(head_set), notes, "table", None))


def compare_heads(first: Path, second: Path, /) -> None:
    """Show which heads two head files share.

    Parameters
    ----------
    first
        A head file.
    second
        The head file to compare it with.
    """
    import numpy as np

    from experiments.head_profiling.agreement import compute_agreement

    first_set, second_set = HeadSet.load(first), HeadSet.load(second)
    files = ((first, first_set), (second, second_set))
    lines = [f"{path}: {head_set.model}, {head_set.score}, on {head_set.data}" for path, head_set in files]
    if not _is_same_model(first_set, second_set):
        lines.append("These are different models: heads with the same index are not comparable.")
    shared_heads = [head for head in first_set.heads if head in second_set.heads]
    counts = f"{len(shared_heads)} of {len(first_set.heads)} and {len(second_set.heads)}"
    lines.append(f"Shared ({counts}): {_format_heads(shared_heads)}")
    for path, head_set in files:
        lines.append(f"Only in {path}: {_format_heads([head for head in head_set.heads if head not in shared_heads])}")
    if first_set.scores and second_set.scores and np.shape(first_set.scores) == np.shape(second_set.scores):
        tables = np.array(first_set.scores), np.array(second_set.scores)
        agreement = compute_agreement(*tables, len(first_set.heads), first_set.attention_layers)
        lines.append(f"Spearman correlation over all heads: {agreement['spearman']}")
    print(render_tables([], lines, "table", None))


def _build_score_name(score: str, cue: str | None) -> str:
    if score in ("qr", "recall"):
        return f"{score}/{cue or 'last'}"
    if cue:
        raise InputError(f"--score {score} reads the answer's tokens, so it takes no --cue. Remove --cue {cue}.")
    return score


def _check_unique_datasets(tasks: list[Task]) -> None:
    names = [preview_task(task).name for task in tasks]
    if len(set(names)) < len(names):
        raise InputError(f"Two question sets have the same name: {', '.join(names)}. Rename or remove one.")


def _is_head_file_of_run(run_directory: Path, path: Path) -> bool:
    """Return whether `path` is a head file that the records in `run_directory` can reproduce."""
    if not (_is_head_file(path) and has_manifest(run_directory)):
        return False
    provenance = HeadSet.load(path).details.get("pinned")
    return read_manifest(run_directory).pinned.matches_provenance(provenance)


def _is_same_model(first: HeadSet, second: HeadSet) -> bool:
    """Compare the fingerprints of `first` and `second`, or their model names if the fingerprints are not comparable."""
    if not (first.fingerprint and second.fingerprint and len(first.fingerprint) == len(second.fingerprint)):
        return first.model == second.model
    # The fingerprints of earlier releases omit saved buffers. A current file stores that form too, if it differs.
    return (
        first.fingerprint == second.fingerprint
        or first.fingerprint == second.details.get("parameter_fingerprint")
        or second.fingerprint == first.details.get("parameter_fingerprint")
    )


def _format_heads(heads: list[Head]) -> str:
    return " ".join(f"{layer}-{head}" for layer, head in heads) or "none"
