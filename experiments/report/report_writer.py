"""Write report files, and build the error for a run that has nothing to report."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path

from experiments.report.marker import REPORT, build_marker_check
from experiments.storage.overwrite_check import check_output, write_output
from recontext.errors import InputError

_is_report = build_marker_check(REPORT)


def check_report_path(path: Path) -> None:
    """Raise InputError if `path` is an existing file without a report's generator marker."""
    check_output(path, _is_report)


def write_report_file(path: Path, text: str) -> None:
    """Check `path`, then write `text` atomically. `text` must already hold the generator marker."""
    write_output(path, text, _is_report)


def back_up_unmarked_file(path: Path) -> Path | None:
    """Rename `path` to an unused name if it is a file without a report's generator marker, and return that name."""
    if not path.is_file() or _is_report(path):
        return None
    candidates = (path.with_stem(f"{path.stem}-backup-{number}") for number in count(1))
    return path.rename(next(candidate for candidate in candidates if not candidate.exists()))


def make_no_records_error(run_directories: Sequence[Path], unfinished: str | None) -> InputError:
    """Return the error for `run_directories` without records. `unfinished` is their progress, if incomplete."""
    progress = f" It is unfinished: {unfinished}." if unfinished else ""
    return InputError(f"There are no scored records in {', '.join(map(str, run_directories))}.{progress}")
