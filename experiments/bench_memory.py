"""Peak memory of the engine against Hugging Face `generate`, and of `TransformerBridge` by length."""

import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from experiments.bench import hf_baseline
from experiments.bench.cost_model import count_weight_bytes
from experiments.bench.sweep_timing import build_bridge
from experiments.bench.workload import Workload
from recontext.backbone import Backbone


def measure_peak_bytes(function: Callable[[], Any], device: torch.device) -> int:
    """Return torch's peak allocation on `device` during `function()`, minus the allocation before the call."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        initial_bytes = torch.cuda.memory_allocated(device)
        function()
        return torch.cuda.max_memory_allocated(device) - initial_bytes
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    autograd_profiler: Any = profiler.profiler
    allocations = (event for event in autograd_profiler.kineto_results.events() if event.name() == "[memory]")
    changes = sorted((event.start_ns(), event.nbytes()) for event in allocations)
    return int(torch.tensor([0, *(byte_count for _, byte_count in changes)]).cumsum(0).max())


def compare_memory(workload: Workload) -> dict[str, float]:
    """Measure the peak memory, including weights, of both implementations for the first question of `workload`."""
    backbone = workload.backbone
    weight_bytes = count_weight_bytes(backbone)
    document = workload.build_document()
    token_ids = document.token_ids(workload.items[0].question)
    run_baseline = partial(hf_baseline.generate_answer, backbone.model, token_ids, 1)
    run_recontext = partial(workload.run_measures, document, workload.items[:1], methods=["recontext"])
    baseline_bytes = weight_bytes + measure_peak_bytes(run_baseline, backbone.device)
    recontext_bytes = weight_bytes + measure_peak_bytes(run_recontext, backbone.device)
    return {
        "weights_bytes": weight_bytes,
        "cache_bytes": len(document.ids) * backbone.cache_bytes_per_token,
        "recontext_bytes": recontext_bytes,
        "stock_bytes": baseline_bytes,
        "ratio": recontext_bytes / baseline_bytes,
    }


def bridge_memory(backbone: Backbone, lengths: list[int]) -> list[dict[str, int | None]]:
    """Measure the peak memory of one `TransformerBridge` forward pass at each length.

    Args:
        backbone: The model. The bridge modifies it, so it is unusable afterwards.
        lengths: Sequence lengths in tokens, in ascending order.

    Returns:
        One `{"tokens": length, "bytes": peak}` per length, excluding the weights. The list ends at the first length
        that runs out of memory, whose `bytes` is None.
    """
    device = backbone.model.device
    bridge = build_bridge(backbone)
    rows: list[dict[str, int | None]] = []
    for length in lengths:
        input_ids = torch.full((1, length), 10, device=device)
        try:
            with torch.no_grad():
                rows.append({"tokens": length, "bytes": measure_peak_bytes(partial(bridge, input_ids), device)})
        except RuntimeError as error:
            if "memory" not in str(error).lower():
                raise
            return [*rows, {"tokens": length, "bytes": None}]
    return rows
