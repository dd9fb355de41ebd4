"""The TOML files of the selection study."""

from dataclasses import replace
from pathlib import Path

import pytest

from experiments.plan.plan import Plan
from experiments.store import read_run

DIRECTORY = Path(__file__).parents[2] / "studies" / "selection"
TINY_HEADS = "0-1,1-3"


@pytest.mark.parametrize("name", ["test-350M-30K", "test-3B-30K"])
def test_test_run_has_the_baseline_without_prefill(name):
    jobs = Plan.load(DIRECTORY / f"{name}.toml").build_jobs()
    assert jobs
    assert all({"retrieve_rerank", "focused", "second_hop"} <= set(job.labels) for job in jobs)


@pytest.mark.parametrize("name", ["variants-30K", "test-paper-wording-30K"])
def test_every_method_runs_on_a_tiny_model(name, tiny_model_directory, tmp_path):
    plan = Plan.load(DIRECTORY / f"{name}.toml")
    methods = [
        method | {"heads": TINY_HEADS} if "heads" in method else method
        for method in ({"name": entry} if isinstance(entry, str) else entry for entry in plan.methods)
        if method["name"] != "embedding"
    ]
    task = {"data": "builtin:twohop", "limit": 1, "length": 300, "max_new_tokens": 1}
    model = {"model": str(tiny_model_directory)}
    plan = replace(plan, models=[model], tasks=[task], methods=methods, recipe={"heads": TINY_HEADS})
    plan.run(tmp_path / "run")
    records = list(read_run(tmp_path / "run").records())
    assert [record["error"] for record in records if "error" in record] == []
    assert sorted(record.method for record in records) == sorted(plan.build_jobs()[0].labels)
