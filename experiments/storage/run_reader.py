"""Read a run directory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from experiments.record import Record, RecordKey, drop_arrays
from experiments.storage.lazy_arrays import attach_array_files, has_intact_array_files
from experiments.storage.manifest import Manifest, read_manifest
from experiments.storage.migration_v1 import RecordParser, get_task_settings
from experiments.storage.record_files import ParseRecord, list_record_files, load_latest_records, read_record_file

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


@dataclass(frozen=True)
class Run:
    """A run directory, opened for reading. It takes no lock, so a run can be read while it is written."""

    directory: Path
    manifest: Manifest

    @property
    def tasks(self) -> dict[str, dict[str, Any]]:
        """The settings of each task, by its name. Empty if the run's settings list no tasks."""
        return get_task_settings(self.manifest)

    def records(self) -> Iterator[Record]:
        """Yield the latest record of each key, in file order. Only the keys are held in memory.

        Raises:
            InputError: If a record file is unreadable or has a corrupt line.
        """
        parse = self._build_parser()
        locations = set(load_latest_records(self.directory, parse, lambda _, location: location).values())
        for path in list_record_files(self.directory):
            for line_number, record in read_record_file(path, parse):
                if (path, line_number) in locations:
                    yield record

    def load_records[T](self, transform: Callable[[Record], T]) -> list[T]:
        """Return `transform(record)` for the latest record of each key. This reads the files once, `records` twice."""
        return list(self._load_by_key(transform).values())

    def read_result_keys(self) -> set[RecordKey]:
        """Return the keys whose latest record did not fail."""
        return {key for key, failed in self._load_by_key(lambda record: record.failed).items() if not failed}

    def check_array_files(self) -> dict[RecordKey, bool]:
        """Return, for each key that has a result, False if its array file is missing or has the wrong size."""
        states = self._load_by_key(lambda record: None if record.failed else has_intact_array_files(record))
        return {key: is_intact for key, is_intact in states.items() if is_intact is not None}

    def _build_parser(self) -> ParseRecord:
        parse = RecordParser(self.manifest)
        run_directory = self.directory.absolute()  # An array may be read after the working directory has changed.
        return lambda stored: attach_array_files(parse(stored), run_directory)

    def _load_by_key[T](self, transform: Callable[[Record], T]) -> dict[RecordKey, T]:
        return load_latest_records(self.directory, self._build_parser(), lambda record, _: transform(record))

    def to_pandas(self) -> "pd.DataFrame":
        """Convert the records to a table. `to_xarray` gives their arrays.

        Returns:
            One row for each record, with a column for each option, tag and metric. A column whose name is already
            used gets its field's name as a prefix, as in `options.depth`.
        """
        from experiments.storage.dataframes import build_dataframe

        return build_dataframe(self.load_records(drop_arrays))

    def to_xarray(self, name: str) -> "xr.Dataset":
        """Convert the arrays of one probe or method to a dataset.

        Args:
            name: The name or label of the probe or method.

        Returns:
            Each array as [model, item, arm, ...its named axes], with `task` and `cluster` as coordinates along `item`.
            Records without arms have no `arm` axis, or a `method` axis if they have several labels. Missing values,
            including the end of a shorter array, are NaN. Arrays in array files keep their dtype, and are read when
            their values are used, for the selected records only.

        Raises:
            InputError: If no record of `name` has arrays, or an array is not rectangular.
        """
        from experiments.storage.dataframes import build_dataset

        return build_dataset(self.records(), name)


def read_run(run_directory: str | Path) -> Run:
    """Open a run of this format or an earlier one, without modifying it.

    Args:
        run_directory: The directory that contains run.json.

    Returns:
        The run, with its manifest. Records are read on demand.

    Raises:
        InputError: If run.json is missing, damaged or of a newer format.
    """
    directory = Path(run_directory)
    return Run(directory, read_manifest(directory))
