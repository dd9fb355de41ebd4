"""Hub sets, on a mock of the `datasets` library, and directories, on the real one."""

import itertools
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from experiments.data import Task, open_task
from recontext.errors import InputError
from tests.experiments.data.task_factories import (
    build_items,
    make_generic_records,
    write_jsonl_task,
)


def test_hub_set_is_loaded_by_name_subset_and_split(monkeypatch, tmp_path):
    records = make_generic_records(1)
    sets = {("lab/bells", "hard"): {"train": [], "test": records}}
    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(load_dataset=lambda *key: sets[key]))
    dataset = open_task(Task("lab/bells", subset="hard", split="test"))
    expected = build_items(write_jsonl_task(tmp_path / "set.jsonl", records), len)
    assert (dataset.name, list(dataset.items(len))) == ("bells-hard", expected)
    with pytest.raises(InputError, match="Set split to one that lab/bells has: train, test"):
        open_task(Task("lab/bells", subset="hard"))
    with pytest.raises(InputError, match="lab/absent is not a file, and did not load as a hub set"):
        open_task(Task("lab/absent"))
    with pytest.raises(InputError, match=r"There is no file lab/bells\.jsonl"):
        open_task(Task("lab/bells.jsonl"))
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match=r"pip install '\.\[hub\]'"):
        open_task(Task("lab/bells"))


def test_directory_loads_through_datasets_library(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (tmp_path / "bells").mkdir()
    expected = build_items(write_jsonl_task(tmp_path / "bells/test.jsonl", make_generic_records(1)), len)
    assert list(open_task(Task(str(tmp_path / "bells"))).items(len)) == expected


def test_save_to_disk_directory_is_read(tmp_path):
    datasets = pytest.importorskip("datasets")
    records = make_generic_records(3)
    expected = build_items(write_jsonl_task(tmp_path / "set.jsonl", records))
    rows = datasets.Dataset.from_list(records)
    rows.save_to_disk(tmp_path / "single")
    datasets.DatasetDict(train=rows.select([0]), dev=rows).save_to_disk(tmp_path / "splits")
    assert build_items(Task(str(tmp_path / "single"))) == expected
    assert build_items(Task(str(tmp_path / "splits"), split="dev")) == expected
    with pytest.raises(InputError, match=r"Set split .* train, dev"):
        open_task(Task(str(tmp_path / "splits")))


class MockHub:
    """Serves 1,500 rows, and records how they were requested."""

    def __init__(self):
        self.streaming_flags = []
        self.row_counter = itertools.count()
        self.is_offline = False

    def load_dataset(self, name, subset, streaming=False):
        self.streaming_flags.append(streaming)
        if streaming and self.is_offline:
            raise ConnectionError("offline")
        return {
            "train": None,
            "dev": (row for row, _ in zip(make_generic_records(1500), self.row_counter, strict=False)),
        }


@pytest.fixture
def hub(monkeypatch):
    mock = MockHub()
    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(load_dataset=mock.load_dataset))
    return mock


def test_hub_set_with_limit_is_streamed_partially(hub):
    items = build_items(Task("lab/keepers", split="dev", limit=10))
    assert hub.streaming_flags == [True, True] and next(hub.row_counter) == 1010
    assert items == build_items(Task("lab/keepers", split="dev"))[:10]


def test_hub_set_digest_is_stable_across_limits_and_releases(hub, tmp_path):
    task = Task("lab/keepers", split="dev", limit=10)
    digest = open_task(task).digest
    extended_dataset = open_task(replace(task, limit=1200), stored_digest=digest)
    assert (extended_dataset.digest, len(extended_dataset)) == (digest, 1200)
    full_digest = open_task(write_jsonl_task(tmp_path / "set.jsonl", make_generic_records(1500))).digest
    assert open_task(task, stored_digest=full_digest).digest == full_digest != digest


def test_cached_hub_set_opens_offline(hub):
    hub.is_offline = True
    assert len(open_task(Task("lab/keepers", split="dev", limit=10))) == 10
