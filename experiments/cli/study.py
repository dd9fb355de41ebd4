"""`recontext study`."""

import shutil
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from experiments.cli.evaluate import print_summary
from experiments.cli.flags import CacheDir, ModelFlags, TaskFlags, WordingName, get_explicit_flags
from experiments.data import Task
from experiments.data.preflight import preview_task
from experiments.plan.resume_settings import has_manifest
from experiments.report.report_writer import back_up_unmarked_file, check_report_path
from recontext.engine.model.spec import ModelSpec

_DEFAULT_LIMIT = 40
_DEFAULT_BUILTIN_LENGTH = 4000
_METHODS: tuple[str | dict, ...] = (
    "vanilla",
    "recontext",
    "focused",
    "retrieve_rerank",
    "random",
    "gold",
    {"name": "random", "match": "recontext"},
)
_PROBES: tuple[str | dict, ...] = (
    {"name": "alignment", "arms": ["recontext", "random"]},
    {"name": "mechanism", "arms": ["vanilla", "header", "duplicate", "cached", "text", "moved"], "label": "mechanism"},
    {"name": "heads", "causal": False, "label": "head scores"},
)


def study(
    *,
    out: Path = Path("runs/study"),
    cache_dir: CacheDir = None,
    wording: WordingName = None,
    task: TaskFlags = None,
    spec: ModelFlags = None,
) -> None:
    """Compare methods, probe why replay works, and check the theorem, on 40 questions unless --limit is given.

    The built-in questions are packed into shared documents of 4,000 tokens, unless --length is given.

    Parameters
    ----------
    out
        The directory for report.html and the records. Rerun the command to resume.
    """
    model_flags = get_explicit_flags(spec)
    model_spec = ModelSpec(**model_flags)
    report_path = out / "report.html"
    is_new_run = not has_manifest(out)
    if is_new_run:  # a stored run always resumes, and an unrecognised report.html is then backed up
        check_report_path(report_path)
    task_options = _add_task_defaults(get_explicit_flags(task))
    dataset = preview_task(Task(**task_options))
    scope = f"{dataset.question_count} questions of {dataset.name}"
    print(f"Studying {model_spec.model} on {scope}; --limit sets how many.", file=sys.stderr)
    if model_spec.thinking:
        print("The probes are skipped, because they need thinking off.", file=sys.stderr)

    from experiments.cli.unused_flags import reject_unused_model_flags
    from experiments.page import write_report
    from experiments.plan.plan import Plan
    from toy_memory import verdicts

    if is_new_run:
        reject_unused_model_flags([model_spec], model_flags)
    plan = Plan(methods=list(_METHODS), probes=[] if model_spec.thinking else list(_PROBES))
    plan = plan.apply_overrides(asdict(model_spec), task_options, {}).replace_wording(wording)
    plan.run(out, cache_dir=cache_dir)
    _print_findings(out)
    print("Checking the theorem and drawing the figures.", file=sys.stderr)
    if backup_path := back_up_unmarked_file(report_path):
        print(f"The existing report.html has no generator marker, and is kept as {backup_path}.", file=sys.stderr)
    write_report(report_path, [out], verdicts=verdicts())
    print(f"\nThe report is {report_path}")


def _add_task_defaults(task_flags: dict[str, Any]) -> dict[str, Any]:
    options: dict[str, Any] = {"limit": _DEFAULT_LIMIT} | task_flags
    if Task(**options).is_builtin:
        return {"pack": "depth" not in options, "length": _DEFAULT_BUILTIN_LENGTH} | options
    return options


def _print_findings(run_directory: Path) -> None:
    from experiments.report.figure_inputs import read_sources
    from experiments.report.mechanism_summary import build_arm_table, describe_causes
    from experiments.report.table_formats import build_evidence_table, render_tables
    from experiments.report.text_summary import ACCURACY_METRIC, describe_findings
    from experiments.summary import summarise
    from paper_figs.arm_table import list_arm_tables

    width = shutil.get_terminal_size().columns
    summary = summarise(run_directory)
    if summary.failures:
        summary.rows = [row for row in summary.rows if row.metric == ACCURACY_METRIC]
        print_summary(summary)
    elif summary.evidence_counts:
        print(render_tables([build_evidence_table(summary.evidence_counts)], [], "table", width))
    for model_results in read_sources([run_directory]).model_results:
        for sentences in describe_findings(model_results):
            print(render_tables([], sentences, "table", width))
        for table in list_arm_tables(model_results):
            print(render_tables([build_arm_table(table)], list(filter(None, [describe_causes(table)])), "table", width))
