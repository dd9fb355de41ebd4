"""`recontext selfcheck` passes on correct kernels, and detects injected faults."""

import json

import pytest
import torch

from experiments.plan.catalogue import METHODS, PROBES
from experiments.selfcheck import check_runner, engine_checks, intervention_checks, measure_checks
from experiments.selfcheck.model_pair import PREFIX_LENGTH, ModelPair
from recontext.engine import ScoreBias
from recontext.engine.attention import kernels
from recontext.engine.attention.segment_layout import SegmentLayout
from recontext.engine.cache.kv_cache import KVCache
from recontext.engine.cache.rotary import KeyShift
from recontext.engine.forward.forward_pass import ForwardPass
from recontext.engine.forward.rotary_detection import detect_rotary_layouts


def test_selfcheck_passes_on_cpu(cli, tmp_path):
    stdout = cli("selfcheck", "--device", "cpu", "--out", tmp_path / "check.json")
    results = json.loads((tmp_path / "check.json").read_text())
    assert results["passed"] and "All checks passed" in stdout and "FAILED" not in stdout
    for dtype in check_runner.list_supported_dtypes(torch.device("cpu")):
        passed = {
            check["check"].split()[-1]
            for check in results["checks"]
            if (check["dtype"], check["status"]) == (dtype, "ok")
        }
        assert passed > {*METHODS, *PROBES, "prefill", "batch", "decoding", "gradients", "spans", "copies", "replay"}


def test_recall_probe_selection_is_unaffected_by_bfloat16(tmp_path):
    """Cover bfloat16 explicitly, because `selfcheck` skips it on a CPU without native support."""
    pair = ModelPair.from_name("full attention", torch.device("cpu"), torch.bfloat16)
    checks = dict(measure_checks.list_checks(tmp_path))
    assert checks["probe recall"](pair) == 0
    assert 0 < checks["recall's relevance"](pair) < check_runner.TOLERANCES["bfloat16"]


def test_recall_relevance_check_detects_negated_queries(tmp_path):
    pair = ModelPair.from_name("full attention", torch.device("cpu"), torch.float32)
    check = dict(measure_checks.list_checks(tmp_path))["recall's relevance"]
    assert check(pair) < check_runner.TOLERANCES["float32"]
    with pair.backbone.hooks(fwd_hooks=[("blocks.0.attn.hook_q", lambda q, hook: -q)]):
        assert check(pair) > check_runner.TOLERANCES["bfloat16"]


@pytest.mark.parametrize(
    ("name", "owner", "attribute", "faulty_method"),
    [
        ("moved spans", KeyShift, "rotate_keys", lambda shift, layer, keys: keys),
        ("edited copies", KeyShift, "rotate_keys", lambda shift, layer, keys: keys),
        ("biased spans", SegmentLayout, "repeat_by_row", lambda layout, _: torch.zeros_like(layout.depths)),
        ("batched hooks", SegmentLayout, "repeat_by_row", lambda layout, _: torch.zeros_like(layout.depths)),
        ("gated copies", ForwardPass, "_get_gate_bias", lambda _, slot_count: torch.zeros(1, slot_count)),
        ("sweep cells", ScoreBias, "to_dense", lambda bias, length, device: torch.zeros(length)),
    ],
)
def test_intervention_check_separates_fault_from_bfloat16_rounding(monkeypatch, name, owner, attribute, faulty_method):
    pair = ModelPair.from_name("sliding window", torch.device("cpu"), torch.bfloat16)
    check = intervention_checks.CHECKS[name]
    assert check(pair) < check_runner.TOLERANCES["bfloat16"]
    # RoPE detection also rotates keys, and would reject the model, so it keeps its result from before the fault.
    layouts = detect_rotary_layouts(pair.backbone, PREFIX_LENGTH)
    monkeypatch.setattr("recontext.engine.prefix_state.detect_rotary_layouts", lambda *_: layouts)
    monkeypatch.setattr(owner, attribute, faulty_method)
    assert check(pair) > check_runner.TOLERANCES["bfloat16"]


def test_hybrid_and_compression_checks_separate_faults_from_bfloat16_rounding(tmp_path, monkeypatch):
    pair = ModelPair.from_name("full attention", torch.device("cpu"), torch.bfloat16)
    checks, tolerance = dict(measure_checks.list_checks(tmp_path)), check_runner.TOLERANCES["bfloat16"]
    assert checks["hybrid"](pair) < tolerance and checks["compressed readout"](pair) < tolerance
    with pair.backbone.hooks(fwd_hooks=[("blocks.0.attn.hook_q", lambda q, hook: -q)]):
        assert checks["compressed readout"](pair) > tolerance
    select_snapshots = KVCache.select_snapshots
    monkeypatch.setattr(KVCache, "select_snapshots", lambda cache, indices: select_snapshots(cache, indices[::-1]))
    assert checks["hybrid"](pair) > tolerance


def zero_early_values(compute_attention):
    """Return a kernel that is wrong only from 300 keys, so that the load check passes."""
    return lambda q, k, v, *arguments, **keywords: compute_attention(
        q, k, v * (k.shape[2] < 300 or torch.arange(k.shape[2])[:, None] > 200), *arguments, **keywords
    )


def swap_reply_paths(append_step):
    def append_faulty_step(layout, first_slot):
        new_layout = append_step(layout, first_slot)
        new_layout.paths = new_layout.paths.roll(1, 0)
        return new_layout

    return append_faulty_step


@pytest.mark.parametrize(
    ("owner", "name", "inject_fault", "failing_checks", "passing_check"),
    [
        (
            kernels,
            "compute_attention",
            zero_early_values,
            {"long kernels", "tail", "batch", "decoding", "readouts"},
            "load check",
        ),
        (SegmentLayout, "append_step", swap_reply_paths, {"decoding"}, "batch"),
    ],
)
def test_selfcheck_detects_injected_fault(
    cli, tmp_path, monkeypatch, owner, name, inject_fault, failing_checks, passing_check
):
    monkeypatch.setattr(owner, name, inject_fault(getattr(owner, name)))
    monkeypatch.setattr(measure_checks, "list_checks", lambda scratch: [])
    monkeypatch.setattr(intervention_checks, "CHECKS", {})
    monkeypatch.setattr(
        engine_checks,
        "CHECKS",
        {key: check for key, check in engine_checks.CHECKS.items() if key in {*failing_checks, passing_check}},
    )
    with pytest.raises(SystemExit, match="Do not trust"):
        cli("selfcheck", "--device", "cpu", "--out", tmp_path / "check.json")
    results = json.loads((tmp_path / "check.json").read_text())
    assert not results["passed"]
    for check in results["checks"]:
        assert check["status"] == ("ok" if check["check"] in (passing_check, "load check") else "failed"), check
