"""The manifest, run.json: a run's settings, pins and planned records, and the software that wrote it."""

import json
import os
import platform
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from experiments.record import describe_validation_error
from experiments.storage.expected_records import PlannedPart
from experiments.storage.pins import Pins
from recontext.errors import InputError
from recontext.text.atomic import write_atomically

FORMAT_VERSION = 3
"""The newest format. It adds array files to format 2, and a run has it only from its first array file on."""
MANIFEST_FILENAME = "run.json"

_INITIAL_FORMAT_VERSION = 2
_LIBRARIES = ("recontext-lab", "torch", "transformers", "transformer-lens", "tokenizers", "sentencex", "numpy")


class Software(BaseModel):
    """The versions of Python and the libraries, and this project's commit."""

    model_config = ConfigDict(strict=True, extra="allow")

    versions: dict[str, str] = {}
    commit: str | None = None


class Manifest(BaseModel):
    """The content of run.json, in any format. Unknown keys are preserved. docs/runs.md describes the file."""

    model_config = ConfigDict(strict=True, extra="allow")

    format_version: int
    settings: dict[str, Any]
    """The JSON data that the writer passed to `RunWriter`."""
    versions: dict[str, str] = {}
    """The versions of Python and the libraries that started the run."""
    commit: str | None = None
    pinned: Pins = Field(default_factory=Pins)
    planned: list[PlannedPart] = []
    resumed_with: list[Software] = []
    """The other software that added records."""

    def to_json(self) -> dict[str, Any]:
        """Return the JSON data of run.json. An optional key that was never set is omitted."""
        return self.model_dump(exclude_unset=True) | {"pinned": self.pinned.to_json()}

    def add_current_software(self) -> None:
        """Append the running software to `resumed_with`, unless it has written to the run before."""
        current = _detect_software()
        if current not in (Software(versions=self.versions, commit=self.commit), *self.resumed_with):
            self.resumed_with = [*self.resumed_with, current]


def create_manifest(settings: Mapping[str, Any]) -> Manifest:
    """Return the manifest of a new run with `settings`, which must be JSON data."""
    software = _detect_software()
    return Manifest(
        format_version=_INITIAL_FORMAT_VERSION,
        settings=dict(settings),
        versions=software.versions,
        commit=software.commit,
        pinned=Pins(),
        planned=[],
    )


def read_manifest(run_directory: Path) -> Manifest:
    """Read run.json in `run_directory`. Raise InputError if it is missing, damaged or of a newer format."""
    path = run_directory / MANIFEST_FILENAME
    if not path.is_file():
        raise _make_missing_manifest_error(run_directory)
    try:
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read: {error}") from error
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{path} has format {version}, and this version reads up to {FORMAT_VERSION}. Upgrade it.")
    if not isinstance(version, int) or not isinstance(stored.get("settings"), dict):
        raise InputError(f"{path} was not written by recontext: it lacks format_version or settings.")
    try:
        return Manifest.model_validate(stored)
    except ValidationError as error:
        raise InputError(f"{path} is damaged: {describe_validation_error(error)}. Correct that key.") from error


def _make_missing_manifest_error(directory: Path) -> InputError:
    nested_runs = sorted(str(path.parent) for path in directory.glob(f"*/{MANIFEST_FILENAME}"))
    hint = f" Use one of the runs in it: {', '.join(nested_runs)}." if nested_runs else ""
    cause = f"it has no {MANIFEST_FILENAME}" if directory.is_dir() else "there is no such directory"
    return InputError(f"{directory} is not a run directory: {cause}.{hint}")


def write_manifest(run_directory: Path, manifest: Manifest) -> None:
    """Replace run.json in `run_directory` atomically. The caller holds the directory's lock."""
    write_atomically(run_directory / MANIFEST_FILENAME, serialize_manifest(manifest))
    sync_directory(run_directory)


def serialize_manifest(manifest: Manifest) -> str:
    """Return the text of run.json for `manifest`."""
    return json.dumps(manifest.to_json(), indent=2) + "\n"


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory` to disk, so that a new or renamed file survives a power failure."""
    with suppress(OSError):  # Windows and some network file systems cannot sync a directory.
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _detect_software() -> Software:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return Software(versions=versions, commit=_read_git_commit())


def _read_git_commit() -> str | None:
    """Return this project's commit hash, with `-dirty` if tracked files are modified, or None outside a checkout."""
    root = Path(__file__).resolve().parents[2]
    if not (root / ".git").exists():  # An installed copy may be inside an unrelated repository.
        return None
    command = ["git", "--no-optional-locks", "-C", str(root)]
    try:
        commit = subprocess.check_output([*command, "rev-parse", "HEAD"], text=True, stderr=subprocess.DEVNULL)
        edits = subprocess.check_output([*command, "status", "--porcelain", "-uno"], stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return None
    return commit.strip() + ("-dirty" if edits else "")
