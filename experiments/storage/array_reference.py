"""The JSON object that a record holds in place of a large array. docs/runs.md describes it."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError, field_validator

from experiments.record import describe_validation_error

ARRAY_DIRECTORY = "arrays"
DType = Literal[
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float16", "float32", "float64"
]
DTYPES = get_args(DType)

_FILE_KEY = "$file"
_FILENAME = re.compile(r"[0-9a-f]{32}\.safetensors")


class ArrayReference(BaseModel):
    """The location and description of one array in an array file."""

    model_config = ConfigDict(frozen=True)

    filename: Annotated[str, Field(alias=_FILE_KEY)]
    file_bytes: int
    checksum: str
    """The XXH3-128 hash of the array's dtype, shape and bytes. It is also the array's key in the file."""
    dtype: DType
    shape: tuple[NonNegativeInt, ...]

    @field_validator("filename")
    @classmethod
    def _validate_filename(cls, filename: str) -> str:
        """Reject any path, since a record may come from anyone."""
        if not _FILENAME.fullmatch(filename):
            raise ValueError(f"{_FILE_KEY} must be 32 hex digits and .safetensors, got {filename!r:.60}")
        return filename

    def to_json(self) -> dict[str, Any]:
        """Return the JSON data that a record stores."""
        return self.model_dump(mode="json", by_alias=True)

    def get_path(self, run_directory: Path) -> Path:
        """Return the path of the array file in `run_directory`."""
        return run_directory / ARRAY_DIRECTORY / self.filename

    def find_file_problem(self, run_directory: Path) -> str | None:
        """Describe why the array file is unusable, if that shows without reading it."""
        path = self.get_path(run_directory)
        if path.is_symlink() or path.parent.is_symlink():
            return "is behind a symbolic link, which could lead out of the run directory"
        if not path.is_file():
            return "is missing"
        byte_count = path.stat().st_size
        return None if byte_count == self.file_bytes else f"has {byte_count:,} bytes, expected {self.file_bytes:,}"


def create_reference(filename: str, **fields: Any) -> ArrayReference:
    """Return the reference to an array in `filename`. `fields` are the other fields of `ArrayReference`."""
    return ArrayReference.model_validate({_FILE_KEY: filename, **fields})


def is_stored_reference(value: Any) -> bool:
    """Return whether `value`, a member of a stored record's `arrays`, refers to an array file."""
    return isinstance(value, dict) and _FILE_KEY in value


def parse_reference(array_name: str, stored: dict[str, Any]) -> ArrayReference:
    """Return the reference in the JSON object `stored`, or raise a ValueError that names `array_name`."""
    try:
        return ArrayReference.model_validate(stored)
    except ValidationError as error:
        raise ValueError(f"in the array {array_name}, {describe_validation_error(error)}") from error
