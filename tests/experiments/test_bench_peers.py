"""`recontext bench --peers`. The peers are not dependencies, so a test that runs one is skipped without it."""

import json

import pytest

from experiments.bench.peers import cases, comparison
from experiments.bench.peers.cases import CaseTiming
from experiments.bench.peers.floors import Floors
from tests.helpers import tiny_models


@pytest.fixture
def run_bench(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(Floors, "measure", lambda backbone: Floors(backbone, 1e9, 1e9))

    def run(family):
        model_flags = ["--model", tiny_models.save_model(tmp_path / "model", family), "--dtype", "float32"]
        sizes = ["--tokens", 150, "--new-tokens", 3, "--questions", 3, "--repeats", 1]
        stdout = cli("bench", "--peers", *model_flags, *sizes, "--out", tmp_path / "peers.json")
        return stdout, json.loads((tmp_path / "peers.json").read_text())

    return run


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_peers_agree_with_engine(run_bench, family):
    for module in ("llama_cpp", "gguf", "nnsight"):
        pytest.importorskip(module)
    stdout, results = run_bench(family)
    compared = [case for case in results["peers"] if case["name"] != "prefill"]
    assert [case["peer"] for case in compared] == ["llama.cpp"] * 2 + ["nnsight"] * 2
    assert all(case["name"] in stdout and case["error"][0] < 0.01 for case in compared)
    assert [case["equal_answers"] for case in compared[:2]] == [[1.0], [1.0]]


def test_peer_with_other_output_is_rejected(run_bench, monkeypatch):
    pytest.importorskip("nnsight")
    sweep = cases.NNsightPeer.sweep_steering
    monkeypatch.setattr(cases.NNsightPeer, "sweep_steering", lambda *arguments: sweep(*arguments).flip(0))
    with pytest.raises(SystemExit, match=r"steering sweep.*not comparable"):
        run_bench("llama")


def test_missing_peers_are_named(run_bench, monkeypatch):
    monkeypatch.setattr(comparison, "find_spec", lambda name: None)
    with pytest.raises(SystemExit, match=r"pip install llama-cpp-python gguf.*pip install nnsight"):
        run_bench("llama")


def test_speedup_with_prefill_adds_each_sides_own_prefill():
    repeats = [[CaseTiming("prefill", 10, 20, 8), CaseTiming("decoding", seconds, 10, 1)] for seconds in (2, 5, 10)]
    _, decoding = comparison.summarise_peer("peer", repeats)
    assert decoding["speedup"] == [2, 1, 5] and decoding["speedup_with_prefill"] == [2, 1.5, 2.5]


def test_floor_is_bound_by_reads_or_by_arithmetic():
    backbone = tiny_models.get_backbone()
    reads, arithmetic = Floors(backbone, 1e30, 1.0), Floors(backbone, 1.0, 1e30)
    assert reads.estimate_pass(100, 32, 32) - reads.estimate_pass(0, 1, 1) == 100 * backbone.cache_bytes_per_token
    assert arithmetic.estimate_pass(100, 32, 32) == 32 * arithmetic.estimate_pass(100, 1, 1)
