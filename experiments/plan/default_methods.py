"""The methods that `eval` compares if none are named."""

from pathlib import Path

from experiments.plan.resume_settings import has_manifest
from experiments.store import read_run


def get_default_methods(run_directory: Path | None) -> list[str]:
    """Return the default methods for `run_directory`. A run that began without `retrieve_rerank` resumes without it."""
    methods = ["vanilla", "recontext"]
    if run_directory and has_manifest(run_directory):
        stored_methods = read_run(run_directory).manifest.settings.get("methods") or ()
        if "retrieve_rerank" not in stored_methods:
            return methods
    return [*methods, "retrieve_rerank"]
