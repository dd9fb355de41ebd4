"""Timings of the engine and of the Hugging Face baseline, interleaved in one run. See docs/performance.md."""

import gc
import statistics
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from experiments.bench import hf_baseline
from experiments.bench.cost_model import measure_matmul_rate
from experiments.bench.intervention_cases import INTERVENTION_CASES, PLAIN_ANSWERS, REPLAYED_ANSWERS, AnswerCase
from experiments.bench.workload import Workload, generate_document_text
from experiments.record import Record
from recontext.backbone import Backbone
from recontext.document import Document
from recontext.engine.hardware.devices import get_synchronized_time
from recontext.method.defaults import SPAN_TOKENS
from recontext.progress import track_progress
from recontext.text.item import Item

# Stored benchmark files and the runtime figure identify cases by name.
_HF_ANSWER = "stock"
_HF_PREFILL = "stock prefill"
_HF_CACHED_ANSWERS = "stock answers over its cache"
_ENGINE_PREFILL = "prefill"

_SWEEP = {"name": "recontext", "rounds": [1, 2, 3, 4], "top_k": [1, 8, 16, 32]}
_ALIGNMENT = {"name": "alignment", "arms": ["recontext"]}
_HF_TIMED_QUESTIONS = 4
"""The baseline answers one question at a time, so only this many are timed, and the time is scaled to all."""
_CHARACTERS_REMOVED_PER_REPEAT = 97


def time_call(function: Callable[[], Any]) -> float:
    """Return the seconds that `function()` takes, including pending device work."""
    gc.collect()
    start = get_synchronized_time()
    function()
    return get_synchronized_time() - start


@dataclass
class _RepeatTimings:
    """The measurements of one repeat."""

    seconds: dict[str, float] = field(default_factory=dict)
    baselines: dict[str, str] = field(default_factory=dict)
    """By case name, the name of the case that it is compared with."""
    stage_seconds: dict[str, float] = field(default_factory=dict)
    document_tokens: int = 0
    replay_tokens: float = 0.0

    def add_case(self, name: str, seconds: float, baseline: str) -> None:
        """Record that the case `name` took `seconds`, and is compared with the case `baseline`."""
        self.seconds[name] = seconds
        self.baselines[name] = baseline


def _time_hf_baseline(workload: Workload, timings: _RepeatTimings) -> None:
    model = workload.backbone.model
    documents, caches = [], []
    tokenise_seconds = time_call(lambda: documents.append(workload.build_document()))
    prompts = [documents[0].token_ids(item.question) for item in workload.items[:_HF_TIMED_QUESTIONS]]
    prefill_seconds = time_call(lambda: caches.append(hf_baseline.prefill_cache(model, documents[0].ids)))
    answer_seconds = [
        time_call(partial(hf_baseline.generate_with_cache, model, caches[0], prompt, workload.new_tokens))
        for prompt in prompts
    ]
    timings.add_case(_HF_ANSWER, tokenise_seconds + prefill_seconds + answer_seconds[0], _HF_ANSWER)
    timings.add_case(_HF_PREFILL, prefill_seconds, _HF_PREFILL)
    timings.add_case(_HF_CACHED_ANSWERS, statistics.median(answer_seconds) * len(workload.items), _HF_CACHED_ANSWERS)


def _time_engine(workload: Workload, timings: _RepeatTimings, time_reopening: bool) -> None:
    """Add the engine's cases to `timings`. One prefill is timed, and added to every case that needs one."""
    stages = timings.stage_seconds
    start = get_synchronized_time()
    document = workload.build_document()
    document.prompt.candidates(SPAN_TOKENS)
    stages["tokenise and split"] = get_synchronized_time() - start
    stages["prefill"] = time_call(document.prefill)
    read_seconds = sum(stages.values())
    timings.document_tokens = len(document.ids)
    records: list[Record] = []

    def time_measures(items: list[Item], **measure_entries: Any) -> float:
        return time_call(lambda: records.extend(workload.run_measures(document, items, **measure_entries)))

    time_first_item = partial(time_measures, workload.items[:1])
    time_all_items = partial(time_measures, workload.items)
    stages["replay and answer"] = time_first_item(methods=["recontext"])
    recontext_seconds = read_seconds + stages["replay and answer"]
    timings.add_case(_ENGINE_PREFILL, stages["prefill"], _HF_PREFILL)
    timings.add_case("recontext", recontext_seconds, _HF_ANSWER)
    timings.add_case("recontext with alignment", recontext_seconds + time_first_item(probes=[_ALIGNMENT]), _HF_ANSWER)
    timings.add_case("another question", time_measures(workload.items[-1:], methods=["recontext"]), _HF_ANSWER)
    timings.add_case("scoring every head", read_seconds + time_first_item(probes=["heads"]), _HF_ANSWER)
    timings.add_case("sweep of 16", read_seconds + time_first_item(methods=[_SWEEP]), _HF_ANSWER)
    timings.add_case("focused", read_seconds + time_first_item(methods=["focused"]), _HF_ANSWER)
    timings.add_case(PLAIN_ANSWERS, time_all_items(methods=["vanilla"]), _HF_CACHED_ANSWERS)
    timings.add_case("answers with focused", time_all_items(methods=["focused"]), _HF_CACHED_ANSWERS)
    records.clear()
    timings.add_case(REPLAYED_ANSWERS, time_all_items(methods=["recontext"]), _HF_CACHED_ANSWERS)
    timings.replay_tokens = statistics.mean(record.metrics["replay_tokens"] or 0 for record in records)
    _time_answer_cases(workload, document, INTERVENTION_CASES, timings)
    if time_reopening:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory) / "document.safetensors"
            document.save(path)
            open_seconds = time_call(lambda: workload.backbone.open(path))
        timings.add_case("opening a saved document", open_seconds, _ENGINE_PREFILL)


def _time_answer_cases(
    workload: Workload, document: Document, cases: Sequence[AnswerCase], timings: _RepeatTimings
) -> None:
    for name, method, baseline in cases:
        seconds = time_call(partial(workload.run_measures, document, workload.items, methods=[method]))
        timings.add_case(name, seconds, baseline)


def _run_intervention_repeat(workload: Workload) -> _RepeatTimings:
    document = workload.build_document()
    document.prefill()
    document.prompt.candidates(SPAN_TOKENS)
    timings = _RepeatTimings(document_tokens=len(document.ids))
    for baseline, method in ((PLAIN_ANSWERS, "vanilla"), (REPLAYED_ANSWERS, "recontext")):
        if baseline == REPLAYED_ANSWERS and workload.backbone.is_hybrid:  # A hybrid has no cached or isolated copies.
            continue
        cases = [case for case in INTERVENTION_CASES if case.baseline == baseline]
        _time_answer_cases(workload, document, [AnswerCase(baseline, method, baseline), *cases], timings)
    return timings


def _run_repeat(workload: Workload, time_reopening: bool) -> _RepeatTimings:
    timings = _RepeatTimings()
    _time_hf_baseline(workload, timings)
    _time_engine(workload, timings, time_reopening)
    return timings


def summarise_case(name: str, seconds: list[float], baseline: str, baseline_seconds: list[float]) -> dict[str, Any]:
    """Return the JSON entry of the case `name`: its `seconds`, and their per-repeat ratios to `baseline_seconds`."""
    ratios = [case_time / baseline_time for case_time, baseline_time in zip(seconds, baseline_seconds, strict=True)]
    return {
        "name": name,
        "against": baseline,
        "seconds": seconds,
        "median": statistics.median(seconds),
        "ratio": statistics.median(ratios),
        "ratio_low": min(ratios),
        "ratio_high": max(ratios),
    }


def collect_repeats[T](workload: Workload, repeats: int, run_repeat: Callable[[Workload], T]) -> list[T]:
    """Call `run_repeat` on a small workload to warm up, and then `repeats` times on `workload`.

    Each repeat is a few tokens shorter than the previous one, so that none reuses a kernel's cached execution plan.
    """
    backbone = workload.backbone
    warm_up_text = generate_document_text(backbone, min(400, backbone.cfg.n_ctx // 2))
    run_repeat(Workload.build(backbone, warm_up_text, 1, 2))
    return [
        run_repeat(workload.shorten_text(index * _CHARACTERS_REMOVED_PER_REPEAT))
        for index in track_progress(range(repeats), "Timing")
    ]


def _summarise_repeats(workload: Workload, all_timings: list[_RepeatTimings]) -> dict[str, Any]:
    first = all_timings[0]
    seconds = {name: [timings.seconds[name] for timings in all_timings] for name in first.seconds}
    cases = [
        summarise_case(name, seconds[name], baseline, seconds[baseline]) for name, baseline in first.baselines.items()
    ]
    return {
        "tokens": first.document_tokens,
        "new_tokens": workload.new_tokens,
        "questions": len(workload.items),
        "repeats": len(all_timings),
        "cases": cases,
    }


def time_interventions(workload: Workload, repeats: int) -> dict[str, Any]:
    """Time the answers of `workload` with and without each intervention, `repeats` times, with no Hugging Face case."""
    return _summarise_repeats(workload, collect_repeats(workload, repeats, _run_intervention_repeat))


def time_cases(workload: Workload, repeats: int, time_reopening: bool = False) -> dict[str, Any]:
    """Time every case of `workload` `repeats` times. `time_reopening` adds opening a saved document."""
    backbone = workload.backbone
    all_timings = collect_repeats(workload, repeats, partial(_run_repeat, time_reopening=time_reopening))
    first = all_timings[0]
    stages = {
        name: statistics.median(timings.stage_seconds[name] for timings in all_timings) for name in first.stage_seconds
    }
    prefill_flops = backbone.dimensions.estimate_prefill_flops(first.document_tokens)
    return {
        **_summarise_repeats(workload, all_timings),
        "replay_tokens": statistics.median(timings.replay_tokens for timings in all_timings),
        "stages": stages,
        "prefill_flops_per_second": prefill_flops / stages["prefill"],
        "matrix_flops_per_second": measure_matmul_rate(backbone.device, backbone.model.dtype),
    }


def measure_readout_drift(workload: Workload, reference: Backbone) -> dict[str, float]:
    """Compare the first round's relevance on `workload` with that of `reference`, the same model in float32."""
    relevance, top_indices = _compute_relevance(workload, workload.backbone)
    reference_relevance, reference_top_indices = _compute_relevance(workload, reference)
    return {
        "total_variation": float(np.abs(relevance - reference_relevance).sum() / 2),
        "top_8_shared": len(top_indices & reference_top_indices),
    }


def _compute_relevance(workload: Workload, backbone: Backbone) -> tuple[np.ndarray, set[int]]:
    """Return the first question's relevance under `backbone`, and the indices of the top 8 candidate tokens."""
    document = backbone.read(workload.text)
    is_candidate = document.prompt.candidates(SPAN_TOKENS).span_indices >= 0
    relevance = document.relevance(workload.items[0].question)
    top_indices = np.argsort(-relevance[: len(is_candidate)][is_candidate])[:8]
    return relevance, set(top_indices.tolist())


def time_hooked_document(workload: Workload) -> dict[str, Any]:
    """Time the prefill and one answer of `workload`, with hooks on every residual stream and attention pattern."""
    backbone = workload.backbone
    hooked_lengths = []

    def scale_residual(residual: torch.Tensor, hook: Any) -> torch.Tensor:
        hooked_lengths.append(residual.shape[1])
        return residual.mul_(1.001)

    hooks = [
        (lambda name: name.endswith("hook_resid_post"), scale_residual),
        (lambda name: name.endswith("hook_pattern"), lambda pattern, hook: None),
    ]
    start = get_synchronized_time()
    with backbone.hooks(fwd_hooks=hooks):
        document = workload.build_document()
        document.prefill()
        prefill_end = get_synchronized_time()
        result = document.ask(workload.items[0].question, max_new_tokens=workload.new_tokens, stop_at_newline=False)
    return {
        "tokens": max(hooked_lengths),
        "replay_tokens": result.replay_tokens,
        "read_seconds": prefill_end - start,
        "ask_seconds": get_synchronized_time() - prefill_end,
    }
