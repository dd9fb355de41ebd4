"""The settings that run.json stores for a plan, and the defaults that a plan inherits from the run that it resumes."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from experiments.data import Task
from experiments.execution.earlier_releases import get_default_wording, get_task_defaults
from experiments.record import to_json_value
from experiments.storage import migration_v1
from experiments.storage.manifest import MANIFEST_FILENAME, Manifest
from experiments.store import read_run
from recontext.engine.model.spec import ModelSpec
from recontext.text.prompt import Wording

Settings = dict[str, Any]


def build_model_settings(spec: ModelSpec) -> Settings:
    """Return `spec` as stored settings. The device fields are omitted, so that a run can resume on another machine."""
    return {name: value for name, value in asdict(spec).items() if name not in ("device", "device_map")}


def build_task_settings(task: Task) -> Settings:
    """Return `task` as stored settings. Paths are reduced to file names: the pinned hash identifies the content."""
    settings = asdict(task)
    for key in ("fields", "require_all_answers"):  # Shards from a release without these must have equal settings.
        if not settings[key]:
            del settings[key]
    for key in ("data", "document", "filler"):
        if settings[key] and Path(settings[key]).exists():
            settings[key] = Path(settings[key]).name
    return settings


def has_manifest(run_directory: Path | None) -> bool:
    """Return whether `run_directory` contains a run, with or without results."""
    return run_directory is not None and (run_directory / MANIFEST_FILENAME).is_file()


@dataclass(frozen=True)
class ExistingRun:
    """A stored run that has results."""

    run_directory: Path
    manifest: Manifest
    labels: set[str]
    """The labels that have at least one result."""

    @classmethod
    def load(cls, run_directory: Path) -> "ExistingRun | None":
        """Read the run in `run_directory`. Return None if there is no run, or if it has no results."""
        if not has_manifest(run_directory):
            return None
        run = read_run(run_directory)
        labels = {label for *_, label in run.read_result_keys()}
        return cls(run_directory, run.manifest, labels) if labels else None

    @property
    def task_defaults(self) -> Settings:
        """The task options whose defaults in the run differ from this release's."""
        return get_task_defaults(self.manifest)

    @property
    def wording_defaults(self) -> dict[str, str]:
        """The fields in which the run's default wording differs from this release's."""
        stored_fields = get_default_wording(self.manifest)
        return {name: text for name, text in stored_fields.items() if text != getattr(Wording, name, None)}

    def get_control_matches(self) -> dict[str, str]:
        """Return, by control label, the method whose replay length the control matches, or would match if added."""
        matches = {}
        if "focused" in self.labels:
            matches = dict.fromkeys({"random", "bm25"} - self.labels, "focused")
        pinned_matches = self.manifest.pinned.get_matched_labels()
        return matches | {label: method for label, method in pinned_matches.items() if label in self.labels}

    def extend_settings(self, settings: Settings) -> Settings:
        """Return `settings` with the stored methods and probes prepended, if they are not already listed."""
        extended = to_json_value(settings)
        migration_v1.check_settings(self.run_directory, self.manifest, extended)
        for key in ("methods", "probes"):
            if key in extended:
                unlisted = [entry for entry in self.manifest.settings.get(key, ()) if entry not in extended[key]]
                extended[key] = unlisted + extended[key]
        if extended.get("methods"):
            extended["command"] = "eval"
        return extended
