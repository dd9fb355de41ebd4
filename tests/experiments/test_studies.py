"""The committed TOML files."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from experiments.bench.dry_run import build_cost_model
from experiments.data import open_task
from experiments.figures import find_charts
from experiments.methods import embedding
from experiments.plan.plan import Plan
from experiments.plan.resume_settings import ExistingRun
from experiments.store import read_run
from recontext import Wording
from recontext.engine.model.spec import ModelSpec
from tests.helpers import tiny_models
from tests.helpers.sample_data import SHARED_DIRECTORY, requires_sample_data

STUDIES = Path(__file__).parents[2] / "studies"
BUNDLED_STUDIES = sorted([*STUDIES.glob("small/*.toml"), *STUDIES.glob("long/*.toml")])
UNFINISHED_RECORD_COUNTS = {"relevance-128K": 3 * 33, "alignment-30K": 3 * 45}
"""The record counts of the bundled runs that cover only the questions named in the findings."""
STORY = "Rain fell on the mill. Greta rang the bell. The baker swept the west steps before dawn."


@pytest.fixture(scope="module")
def benchmarks(tmp_path_factory):
    """Write one question for each of the paper's benchmarks, in its schema, and return the directory."""
    data_directory, question = tmp_path_factory.mktemp("benchmarks"), "Who rang the bell?"
    passages = [{"title": "Mill", "text": STORY, "has_answer": True}]
    passages += [{"title": f"Lane {i}", "text": f"The clerk walked past gate {i}."} for i in range(12)]
    kilt = {"question": question, "answers": ["Greta"], "ctxs": passages, "s_pop": 10}
    book = {"context": STORY * 20, "question": question, "answer": ["Greta"], "demo": ""}
    choice = book | {"options": "A. Greta\nB. Hugo\nC. Ada\nD. Omar", "answer": ["A", "A. Greta"]}
    files = dict.fromkeys(("nq", "triviaqa", "hotpotqa", "popqa"), kilt)
    for name, record in (files | {"narrativeqa": book, "infbench_qa": book, "infbench_mc": choice}).items():
        (data_directory / f"{name}.jsonl").write_text(json.dumps(record) + "\n")
    story = {"paragraphs": [{"idx": 0, "paragraph_text": STORY}]}
    claims = [
        {"label": label, "data": story | {"idx": i, "question": f"{name} rang the bell."}}
        for i, (label, name) in enumerate([(True, "Greta"), (False, "Hugo")])
    ]
    (data_directory / "clipper.json").write_text(json.dumps(claims))
    return data_directory


@pytest.mark.parametrize("table", range(1, 8))
def test_paper_table_runs_end_to_end(cli, benchmarks, tmp_path, monkeypatch, table):
    path = STUDIES / "paper" / f"table{table}.toml"
    assert Plan.load(path).wording == "paper"
    assert "The data is valid" in cli("eval", path, "--data-dir", benchmarks, "--dry-run")
    monkeypatch.setattr(
        embedding,
        "load_embedder",
        lambda name: type("Ones", (), {"encode": lambda _, texts, **__: np.ones((len(texts), 2))})(),
    )
    model = {"model": tiny_models.save_model(tmp_path / "tiny", "qwen3"), "thinking_tokens": 2}
    plan = Plan.load(path, benchmarks).apply_overrides(model, {"length": 110, "max_new_tokens": 2}, {})
    methods = [
        {"name": "amem", "field_tokens": 2, "label": "amem"} if name == "amem" else name for name in plan.methods
    ]
    plan = replace(plan, methods=methods)
    plan.run(tmp_path / "run")
    records = list(read_run(tmp_path / "run").records())
    assert not [record["error"] for record in records if "error" in record]
    expected_count = sum(
        len(open_task(job.task)) * len(measure.labels) for job in plan.build_jobs() for measure in job.measures
    )
    assert len(records) == len(plan.build_model_specs()) * expected_count > 0


def test_paper_figure_runs_end_to_end(benchmarks, tmp_path):
    model = {"model": tiny_models.save_model(tmp_path / "tiny", "qwen3")}
    plan = Plan.load(STUDIES / "paper" / "figure1.toml", benchmarks).apply_overrides(model, {"length": 110}, {})
    plan.run(tmp_path / "run")
    (curves, sink), _ = find_charts([tmp_path / "run"], ["concentration"])
    shares = [point.value for point in curves.panels[0].points if point.series == "whole context"]
    assert shares == sorted(shares) and shares[0] < shares[-1] == pytest.approx(1) and sink.name == "sink"


def test_cost_model_matches_known_llama_sizes():
    costs = build_cost_model(ModelSpec("meta-llama/Llama-3.1-8B-Instruct", dtype="bfloat16"))
    assert costs.weight_bytes == pytest.approx(8.03e9 * 2, rel=0.001)
    assert costs.compute_cache_bytes(131072) == 16 * 2**30


@requires_sample_data
@pytest.mark.parametrize("path", BUNDLED_STUDIES, ids=lambda path: path.stem)
def test_bundled_run_matches_its_toml_file(path):
    plan = Plan.load(path, SHARED_DIRECTORY / "data")
    run = read_run(STUDIES.parent / "paper_figs" / "results" / path.stem)
    ExistingRun(run.directory, run.manifest, set()).extend_settings(plan.build_settings())  # raises on a mismatch
    assert {record.method for record in run.records()} == set(plan.build_jobs()[0].labels)
    expected_count = 0
    for job in plan.build_jobs():
        dataset, stored = open_task(job.task), run.tasks[job.task.name]
        assert Wording(**stored["wording"]) == Wording(**job.wording)
        assert all(stored[key] == getattr(job.task, key) for key in ("scoring", "skip", "limit", "length"))
        assert run.manifest.pinned.get_data_digest(dataset.name) == dataset.digest
        expected_count += len(dataset) * sum(len(measure.labels) for measure in job.measures)
    assert sum(1 for _ in run.records()) == UNFINISHED_RECORD_COUNTS.get(
        path.stem, len(plan.build_model_specs()) * expected_count
    )
