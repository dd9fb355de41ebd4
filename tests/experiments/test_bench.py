"""`recontext bench`, on a tiny model."""

import json

import pytest
import torch

from experiments.bench import hf_baseline
from experiments.bench.model_configs import SHAPES, build_random_backbone
from experiments.bench.preprocessing import time_preprocessing
from experiments.bench.workload import Workload, generate_document_text
from experiments.bench_memory import measure_peak_bytes
from recontext import Backbone
from recontext.engine.model.spec import ModelSpec
from tests.helpers import tiny_models


def test_bench_times_every_case_against_baseline(cli, tiny_model_directory, tmp_path):
    sizes = ["--tokens", 600, "--new-tokens", 2, "--repeats", 2, "--questions", 3]
    switches = ["--bridge", "--drift", "--saved"]
    stdout = cli("bench", "--model", tiny_model_directory, *sizes, *switches, "--out", tmp_path / "bench.json")
    results = json.loads((tmp_path / "bench.json").read_text())
    cases = {case["name"]: case for case in results["cases"]}
    assert {"recontext with alignment", "answers under a batched hook", "opening a saved document"} < set(cases)
    for name, case in cases.items():
        ratios = sorted(
            case_seconds / baseline_seconds
            for case_seconds, baseline_seconds in zip(case["seconds"], cases[case["against"]]["seconds"], strict=True)
        )
        assert name in stdout and [case["ratio_low"], case["ratio_high"]] == ratios
    assert results["drift"]["total_variation"] < 0.1 and results["drift"]["top_8_shared"] >= 5
    assert results["memory"]["recontext_bytes"] > results["memory"]["weights_bytes"] + results["memory"]["cache_bytes"]
    assert results["bridge"][-1]["bytes"] > 3 * results["bridge"][-2]["bytes"]  # twice the length, so quadratic


def test_bench_interventions_skips_hugging_face(cli, tiny_model_directory, tmp_path, monkeypatch):
    monkeypatch.delattr(hf_baseline, "prefill_cache")
    sizes = ["--tokens", 300, "--new-tokens", 2, "--repeats", 1, "--questions", 3]
    stdout = cli("bench", "--model", tiny_model_directory, *sizes, "--interventions", "--out", tmp_path / "bench.json")
    baselines = {case["name"]: case["against"] for case in json.loads((tmp_path / "bench.json").read_text())["cases"]}
    assert len(baselines) == 9 and all(name in stdout for name in baselines)
    assert baselines["answers under a batched hook"] == "plain answers"
    assert baselines["answers with cached replay"] == "answers with recontext"
    cli("figures", tmp_path / "bench.json", "--out", tmp_path / "figures", "--format", "svg")
    assert any("runtime" in path.name for path in (tmp_path / "figures").glob("*.svg"))


def test_bench_hooked_passes_entire_document_to_hooks(cli, tiny_model_directory):
    results = json.loads(
        cli("bench", "--model", tiny_model_directory, "--tokens", 1400, "--new-tokens", 2, "--hooked", "--json")
    )
    assert results["tokens"] > 1300 and results["replay_tokens"] > 0


def test_measure_peak_bytes_returns_largest_allocation():
    def allocate_tensors():
        for size in (3, 5, 4):
            torch.empty(size * 2**20, dtype=torch.uint8)

    assert measure_peak_bytes(allocate_tensors, torch.device("cpu")) == 5 * 2**20


def test_time_preprocessing_covers_three_text_types():
    rows = list(time_preprocessing(tiny_models.get_backbone().tokens, (5000,)))
    assert len(rows) == 3 and all(4000 < row["tokens"] < 6000 and row["spans"] > 40 for row in rows)


@pytest.mark.parametrize("name", SHAPES)
def test_paper_models_build_without_download(name):
    narrow = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 4, "vocab_size": 2000}
    backbone = build_random_backbone(ModelSpec(name.partition("/")[2][:12], "cpu", "float32"), **narrow)
    assert backbone.cfg.n_ctx == 131072 and backbone.head_set.score == "published"
    assert backbone.read("The baker swept. The clerk did not.").ask("Who swept?", max_new_tokens=2).rounds[0].evidence


def test_bench_sweep_effect_matches_bridge(cli, tiny_model_directory):
    options = ["--model", tiny_model_directory, "--dtype", "float32", "--tokens", 200, "--repeats", 1, "--questions", 1]
    results = json.loads(cli("bench", "--sweeps", *options, "--json"))
    assert [case["against"] for case in results["sweeps"]] == ["logprob", "our sweep", "logprob"]
    assert results["logprob_difference"] < 1e-4
    assert "sweep of 12 heads" in cli("bench", "--sweeps", *options)


def test_benchmark_generation_ignores_stop_characters(monkeypatch):
    # A workload clears its backbone's stop tokens, so the shared backbone cannot be used.
    backbone = Backbone(tiny_models.build_model(), tiny_models.build_tokenizer())
    workload = Workload.build(backbone, generate_document_text(backbone, 200), 1, new_tokens=5)
    monkeypatch.setattr(backbone.tokens, "decode", lambda ids, **_: '"\n' * len(ids))
    (record,) = workload.run_measures(workload.build_document(), workload.items, methods=["vanilla"])
    assert record.metrics["cut_off"] == 1
    (quoted,) = workload.run_measures(backbone.read(workload.text), workload.items, methods=["vanilla"])
    assert quoted.metrics["cut_off"] == 0


@pytest.mark.parametrize(
    "arguments", ["--model gpt2 --shape Qwen3-4B", "--revision main --shape Qwen3-4B", "--tokens 100 --text book.txt"]
)
def test_bench_rejects_a_flag_without_effect(cli, arguments):
    flag, value, *_ = arguments.split()
    with pytest.raises(SystemExit, match=f"{flag} {value} would change nothing"):
        cli("bench", *arguments.split())
