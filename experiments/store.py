"""The public interface for reading and writing a run directory. docs/runs.md describes the format."""

from experiments.storage.run_reader import Run, read_run
from experiments.storage.run_writer import RunWriter

__all__ = ["Run", "RunWriter", "read_run"]
