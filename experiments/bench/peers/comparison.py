"""Repeat the cases of each installed peer, and summarise them. See docs/performance.md."""

import statistics
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from experiments.bench.peers.cases import PREFILL, CaseTiming, PeerCases
from experiments.bench.peers.floors import Floors
from experiments.bench.peers.gguf_export import find_export_problem
from experiments.bench.timing import collect_repeats
from experiments.bench.workload import Workload
from recontext.backbone import Backbone
from recontext.errors import InputError

_CASES = {"llama.cpp": PeerCases.time_llama_cpp, "nnsight": PeerCases.time_nnsight}
_MODULES = {"llama.cpp": "llama_cpp", "nnsight": "nnsight"}


def find_skipped_peers(backbone: Backbone) -> dict[str, str]:
    """Return, for each peer that cannot run `backbone` here, the reason."""
    reasons = {}
    if not (find_spec("llama_cpp") and find_spec("gguf")):
        reasons["llama.cpp"] = "it needs `pip install llama-cpp-python gguf`"
    elif problem := find_export_problem(backbone.model.config):
        reasons["llama.cpp"] = problem
    if not find_spec("nnsight"):
        reasons["nnsight"] = "it needs `pip install nnsight`"
    return reasons


def time_peers(workload: Workload, repeats: int) -> dict[str, Any]:
    """Time the cases of each peer that can run, `repeats` times. Raise InputError if none can, or outputs disagree."""
    backbone = workload.backbone
    if backbone.device.type != "cpu":
        raise InputError(f"--peers runs on a CPU, got the device {backbone.device}. Add --device cpu.")
    skipped = find_skipped_peers(backbone)
    peers = [peer for peer in _CASES if peer not in skipped]
    if not peers:
        raise InputError(f"No peer can run: {'; '.join(f'{peer}: {reason}' for peer, reason in skipped.items())}.")
    floors = Floors.measure(backbone)

    def run_repeat(repeat_workload: Workload) -> dict[str, list[CaseTiming]]:
        cases = PeerCases.from_workload(repeat_workload, floors)
        return {peer: list(_CASES[peer](cases)) for peer in peers}

    timings = collect_repeats(workload, repeats, run_repeat)
    return {
        "tokens": len(workload.build_document().ids),
        "new_tokens": workload.new_tokens,
        "questions": len(workload.items),
        "repeats": repeats,
        "matrix_flops_per_second": floors.flops_per_second,
        "bytes_per_second": floors.bytes_per_second,
        "peer_versions": {peer: import_module(_MODULES[peer]).__version__ for peer in peers},
        "skipped_peers": skipped,
        "peers": [case for peer in peers for case in summarise_peer(peer, [repeat[peer] for repeat in timings])],
    }


def summarise_peer(peer: str, repeats: Sequence[Sequence[CaseTiming]]) -> list[dict[str, Any]]:
    """Return the JSON entry of each case of `peer`. A speedup is [median, lowest, highest] over the `repeats`."""
    timings_by_case = {timings[0].name: timings for timings in zip(*repeats, strict=True)}
    entries = []
    for name, timings in timings_by_case.items():
        total_speedups = [
            (timing.peer_seconds + prefill.peer_seconds) / (timing.seconds + prefill.seconds)
            for timing, prefill in zip(timings, timings_by_case[PREFILL], strict=True)
        ]
        entries.append(
            {
                "peer": peer,
                "name": name,
                **{field: [getattr(timing, field) for timing in timings] for field in CaseTiming._fields[1:]},
                "speedup": _summarise_ratios([timing.peer_seconds / timing.seconds for timing in timings]),
                "speedup_with_prefill": _summarise_ratios(total_speedups),
            }
        )
    return entries


def _summarise_ratios(ratios: Sequence[float]) -> list[float]:
    return [statistics.median(ratios), min(ratios), max(ratios)]
