"""Access to the sample data in the checkout's sibling directory `shared`, which is never committed."""

import os
from pathlib import Path

import pytest

SHARED_DIRECTORY = Path(__file__).resolve().parents[3] / "shared"

requires_sample_data = pytest.mark.skipif(
    not SHARED_DIRECTORY.is_dir() and not os.environ.get("CI"), reason=f"{SHARED_DIRECTORY} does not exist"
)
