"""Runs of format 1, which commit 1ef1a57 stored.

For the summary of each, `totals.json` holds the row count, and the sums of n, mean and the methods' delta.
"""

import gzip
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest

from experiments.record import Record
from experiments.report.bundled_results import RESULTS_DIRECTORY
from experiments.store import RunWriter, read_run
from experiments.summary import summarise
from paper_figs.metric_names import DEPTH_RECALL_METRICS
from tests.experiments.run_factories import read_file_bytes
from tests.paper_figs.synthetic_runs import parse_records

FIXTURES = Path(__file__).parents[1] / "fixtures"
FORMAT_1 = FIXTURES / "format_1"
TOTALS = json.loads((FORMAT_1 / "totals.json").read_text())


def find_run_directory(name):
    (run_directory,) = (parent / name for parent in (FIXTURES, FORMAT_1, RESULTS_DIRECTORY) if (parent / name).is_dir())
    return run_directory


def read_by_label(run_directory):
    return {record.method: record for record in read_run(run_directory).records()}


@pytest.mark.parametrize("name", TOTALS)
def test_stored_run_opens_unmodified_with_the_same_means(name):
    run_directory = find_run_directory(name)
    before = read_file_bytes(run_directory)
    (file,) = run_directory.glob("records*")
    text = gzip.decompress(before[file.name]) if file.suffix == ".gz" else before[file.name]
    for line, record in zip(text.splitlines(), read_run(run_directory).records(), strict=True):
        stored = json.loads(line)
        assert {field: record[field] for field in stored} == stored
        for array, axes in record.axes.items():
            assert np.ndim(record.arrays[array]) == len(axes)
    rows = [row for row in summarise(run_directory).rows if row.metric not in DEPTH_RECALL_METRICS]  # Derived since.
    means, deltas = math.fsum(row.mean for row in rows), math.fsum(row.delta or 0 for row in rows)
    assert [len(rows), sum(row.n for row in rows), means, deltas] == pytest.approx(TOTALS[name], abs=1e-9)
    assert read_file_bytes(run_directory) == before


def test_method_labels_become_names_and_typed_options():
    records = read_by_label(FORMAT_1 / "eval")
    expected = {
        "recontext R=1 K=4": ("recontext", {"rounds": 1, "top_k": 4}),
        "my variant": ("recontext", {"backfill": True}),
        "recontext top_p=0.5 heads=1-0, 1-1": ("recontext", {"top_p": 0.5, "heads": "1-0, 1-1"}),
        "random match=my variant": ("random", {"match": "my variant"}),
    }
    for label, (name, options) in expected.items():
        assert (records[label].role, records[label].name) == ("method", name)
        assert options.items() <= records[label].options.items()


def test_probe_labels_become_names_arms_and_axes():
    records = read_by_label(FORMAT_1 / "probe")
    assert {record.role for record in records.values()} == {"probe"}
    assert (records["alignment gold"].name, records["alignment gold"].arm) == ("alignment", "gold")
    assert (records["head scores"].name, records["head scores"].axes["qr/last"]) == ("heads", ["layer", "head"])
    assert all(record.axes.keys() == record.arrays.keys() for record in records.values())
    reduced_axes = read_by_label(RESULTS_DIRECTORY / "main-1.7B")["alignment recontext"].axes
    assert (reduced_axes["unembed_first"], reduced_axes["embed_mean"]) == (["round", "layer"], ["round", "last_layer"])


def test_writer_completes_a_dict_from_its_label(tmp_path):
    with RunWriter(tmp_path, {}) as run:
        run.write([{"model": "m", "task": "t", "item": "i", "method": "recontext R=3 cue=question backfill=False"}])
    stored = json.loads((tmp_path / "records-0-of-1.jsonl").read_text())
    assert (stored["name"], stored["options"]) == ("recontext", {"rounds": 3, "cue": "question", "backfill": False})


def test_resumed_run_is_upgraded_and_keeps_its_records(tmp_path):
    run_directory = shutil.copytree(FORMAT_1 / "eval", tmp_path / "eval")
    before = read_run(run_directory)
    old = list(before.records())
    new = Record("tiny", "needle", "more", "vanilla")
    with RunWriter(run_directory, before.manifest.settings | {"methods": []}, extensible_keys=["methods"]) as run:
        run.update_settings(run.settings)
        run.write([new])
    after = read_run(run_directory)
    assert (after.manifest.format_version, list(after.records())) == (2, [*old, new])
    assert after.manifest.to_json()["format_1_settings"] == before.manifest.settings


def test_task_recipe_overrides_the_run_recipe():
    def parse_options(**settings):
        records = [{"model": "m", "task": task, "item": "i", "method": "recontext"} for task in "ab"]
        return [
            (record.options.get("rounds"), record.options.get("top_k")) for record in parse_records(records, **settings)
        ]

    tasks, recipes = [{"name": "a"}, {"name": "b"}], {"recipe": {"rounds": 3}, "task_recipes": [{}, {"top_k": 32}]}
    assert parse_options(tasks=tasks, **recipes) == [(3, 8), (3, 32)]
    assert parse_options(tasks=[*tasks, {"name": "b length=9"}], **recipes) == [(None, None)] * 2
