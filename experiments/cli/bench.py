"""`recontext bench`."""

import json as json_module
import statistics
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from experiments.cli.arguments import Switch
from experiments.cli.flags import ModelFlags, get_explicit_flags
from experiments.report.table_formats import Cell, Table, render_tables
from experiments.storage.overwrite_check import build_json_keys_check, check_output, write_output
from recontext.engine.model.spec import ModelSpec
from recontext.errors import InputError
from recontext.text.file_io import read_text

if TYPE_CHECKING:
    from experiments.bench.workload import Workload
    from recontext import Backbone

_is_benchmark_file = build_json_keys_check("model", "hardware", "torch", "tokens")
_DEFAULT_TOKENS = 6000
_OPTIONAL_TABLE_TITLES = {"host": "Host work, seconds", "bridge": "TransformerBridge, excluding its weights"}


def bench(
    *,
    shape: str | None = None,
    tokens: int = _DEFAULT_TOKENS,
    text: Path | None = None,
    new_tokens: int = 20,
    questions: int = 32,
    repeats: int = 3,
    memory: bool = True,
    saved: Switch = False,
    hooked: Switch = False,
    drift: Switch = False,
    host: Switch = False,
    bridge: Switch = False,
    sweeps: Switch = False,
    interventions: Switch = False,
    peers: Switch = False,
    json: Switch = False,
    out: Path | None = None,
    spec: ModelFlags = None,
) -> None:
    """Compare time and memory with Hugging Face `generate`, at the same dtype and number of new tokens.

    Parameters
    ----------
    shape
        Use random weights with the dimensions of Qwen3-4B, Qwen3-8B or Llama-3.1-8B. Downloads nothing.
    tokens
        The length of the generated document.
    text
        Use this entire file as the document.
    new_tokens
        The length of every answer.
    questions
        The number of questions answered over the cached document.
    repeats
        The number of times that each case is timed.
    memory
        Measure peak memory, which takes one more prefill for each implementation.
    saved
        Also time opening a saved document. It is written to the temporary directory.
    hooked
        Instead of the cases, read the document with hooks on every layer, answer once, and report time and memory.
    drift
        Also compare the relevance with that of the same weights in float32.
    host
        Also time tokenising, splitting and selecting, at 128K and 1.28M tokens.
    bridge
        Also measure TransformerBridge's memory at lengths that double up to the document's.
    sweeps
        Instead of the cases, time attribution, and compare a sweep over all heads with TransformerBridge's.
    interventions
        Time only the answers with and without hooks, span edits and edited copies, and not Hugging Face.
    peers
        Instead of the cases, compare answers with llama.cpp and sweeps with nnsight, if they are installed.
    json
        Print JSON instead of tables.
    out
        Also write the JSON to this file.
    """
    _check_counts({"tokens": tokens, "new-tokens": new_tokens, "questions": questions, "repeats": repeats})
    _check_modes(
        {"sweeps": sweeps, "hooked": hooked, "interventions": interventions, "peers": peers},
        {"saved": saved, "drift": drift, "host": host, "bridge": bridge},
    )
    model_flags = get_explicit_flags(spec)
    _check_sources(shape, model_flags, text, tokens)
    model_spec = ModelSpec(**model_flags)
    if out:
        check_output(out, _is_benchmark_file)
    document_text = read_text(text) if text else None

    from experiments.bench.cost_model import describe_machine
    from experiments.bench.peers.comparison import time_peers
    from experiments.bench.preprocessing import time_preprocessing
    from experiments.bench.sweep_timing import time_sweeps
    from experiments.bench.timing import time_cases, time_interventions
    from experiments.bench.workload import Workload, generate_document_text
    from experiments.bench_memory import bridge_memory, compare_memory
    from experiments.cli.unused_flags import reject_unused_model_flags

    if not shape:
        reject_unused_model_flags([model_spec], model_flags)
    backbone = _load_backbone(model_spec, shape)
    if backbone.is_hybrid and not (hooked or sweeps or interventions):
        raise InputError(
            f"{backbone.spec.model} is a hybrid, so the Hugging Face baseline cannot crop its cache. "
            "Use --hooked, --sweeps or --interventions."
        )
    workload = Workload.build(
        backbone, document_text or generate_document_text(backbone, tokens), questions, new_tokens
    )
    results: dict[str, Any] = {
        "model": backbone.spec.model + (" (random weights)" if shape else ""),
        "dtype": backbone.get_state_snapshot().dtype,
        **describe_machine(backbone.device),
    }
    if hooked:
        results |= _measure_hooked_document(workload)
    elif sweeps:
        results |= time_sweeps(workload, repeats)
    elif interventions:
        results |= time_interventions(workload, repeats)
    elif peers:
        results |= time_peers(workload, repeats)
    else:
        results |= time_cases(workload, repeats, time_reopening=saved)
        if memory and backbone.device.type in ("cpu", "cuda"):
            results["memory"] = compare_memory(workload)
    if drift:
        results["drift"] = _measure_drift(workload, model_spec, shape)
    if host:
        results["host"] = list(time_preprocessing(backbone.tokens))
    if bridge:
        lengths = [results["tokens"] // divisor for divisor in (16, 8, 4, 2, 1)]
        results["bridge"] = bridge_memory(backbone, lengths)

    if json:
        print(json_module.dumps(results))
    elif sweeps:
        print(_format_sweeps(results))
    elif peers:
        print(_format_peers(results))
    elif hooked:
        print(_format_hooked_document(results))
    elif interventions:
        print(render_tables([_build_main_table(results)], [], "table", None))
    else:
        print(_format_cases(results))
    if out:
        write_output(out, json_module.dumps(results, indent=1) + "\n", _is_benchmark_file)


def _check_counts(counts: dict[str, int]) -> None:
    for flag, count in counts.items():
        if count < 1:
            raise InputError(f"--{flag} must be at least 1, got {count}.")


def _check_sources(shape: str | None, model_flags: dict[str, Any], text: Path | None, tokens: int) -> None:
    for flag in ("model", "revision"):
        if shape and flag in model_flags:
            raise InputError(
                f"--{flag} {model_flags[flag]} would change nothing: --shape {shape} loads no model. Remove one."
            )
    if text and tokens != _DEFAULT_TOKENS:
        raise InputError(f"--tokens {tokens} would change nothing: --text {text} is read in full. Remove one.")


def _check_modes(exclusive_modes: dict[str, bool], additions: dict[str, bool]) -> None:
    enabled = [flag for flag, is_enabled in (exclusive_modes | additions).items() if is_enabled]
    for exclusive_flag in exclusive_modes:
        if exclusive_flag in enabled and len(enabled) > 1:
            conflicts = ", ".join(f"--{flag}" for flag in enabled if flag != exclusive_flag)
            raise InputError(f"--{exclusive_flag} cannot be combined with {conflicts}. Run them separately.")


def _load_backbone(spec: ModelSpec, shape: str | None) -> "Backbone":
    from experiments.bench.model_configs import build_random_backbone
    from recontext import Backbone

    return build_random_backbone(replace(spec, model=shape)) if shape else Backbone.load(**asdict(spec))


def _measure_hooked_document(workload: "Workload") -> dict[str, Any]:
    from experiments.bench.cost_model import count_weight_bytes
    from experiments.bench.timing import time_hooked_document
    from experiments.bench_memory import measure_peak_bytes

    results: dict[str, Any] = {}
    peak_bytes = measure_peak_bytes(lambda: results.update(time_hooked_document(workload)), workload.backbone.device)
    return results | {"peak_bytes": count_weight_bytes(workload.backbone) + peak_bytes}


def _measure_drift(workload: "Workload", spec: ModelSpec, shape: str | None) -> dict[str, float]:
    from experiments.bench.timing import measure_readout_drift

    reference = _load_backbone(replace(spec, dtype="float32"), shape)
    reference.model.load_state_dict(workload.backbone.model.state_dict())  # random weights depend on the dtype
    return measure_readout_drift(workload, reference)


def _format_hooked_document(results: dict[str, Any]) -> str:
    return (
        "{model}, {dtype}, on {hardware}: with hooks, {tokens} tokens were read in {read_seconds:.1f} s, and a "
        "question was answered in {ask_seconds:.1f} s. Peak memory with weights: {peak_gb:.1f} GB."
    ).format(**results, peak_gb=results["peak_bytes"] / 1e9)


def _build_case_table(title: str, cases: list[dict[str, Any]]) -> Table:
    rows: list[list[Cell]] = []
    for case in cases:
        ratio = "{ratio:.2f} [{ratio_low:.2f}, {ratio_high:.2f}]".format(**case)
        rows.append([case["name"], case["median"], ratio, case["against"]])
    return Table(title, ["case", "seconds", "ratio", "to"], rows)


def _format_sweeps(results: dict[str, Any]) -> str:
    title = "{model}, {dtype}, {tokens} tokens, on {hardware}: median [range] of {repeats}".format(**results)
    note = f"With the strongest head ablated, the two log-probabilities differ by {results['logprob_difference']:.1e}."
    return render_tables([_build_case_table(title, results["sweeps"])], [note], "table", None)


def _format_peers(results: dict[str, Any]) -> str:
    title = "{model}, {dtype}, {tokens} tokens, on {hardware}: median [range] of {repeats}".format(**results)
    rows: list[list[Cell]] = []
    notes = [f"{peer} was skipped: {reason}." for peer, reason in results["skipped_peers"].items()]
    for case in results["peers"]:
        seconds = [statistics.median(case[key]) for key in ("floor_seconds", "seconds", "peer_seconds")]
        speedups = ["{:.2f} [{:.2f}, {:.2f}]".format(*case[key]) for key in ("speedup", "speedup_with_prefill")]
        rows.append([case["peer"], case["name"], *seconds, *speedups])
        if None not in case["error"]:
            note = f"{case['peer']}, {case['name']}: a relative error of at most {max(case['error']):.1e}"
            if None not in case["equal_answers"]:
                note += f", and {statistics.mean(case['equal_answers']):.0%} of the answers are equal"
            notes.append(f"{note}.")
    rates = results["matrix_flops_per_second"] / 1e9, results["bytes_per_second"] / 1e9
    notes.append("The floors are for {:.0f} GFLOP/s and {:.1f} GB/s.".format(*rates))
    columns = ["peer", "case", "floor", "seconds", "peer's seconds", "times as fast", "with the prefill"]
    return render_tables([Table(title, columns, rows)], notes, "table", None)


def _build_main_table(results: dict[str, Any]) -> Table:
    case_title = (
        "{model}, {dtype}, {tokens} + {new_tokens} tokens, {questions} questions, on {hardware}: "
        "median [range] of {repeats}"
    ).format(**results)
    return _build_case_table(case_title, results["cases"])


def _format_cases(results: dict[str, Any]) -> str:
    tables = [
        _build_main_table(results),
        Table("Stages of recontext", ["stage", "seconds"], list(results["stages"].items())),
    ]
    for key, title in _OPTIONAL_TABLE_TITLES.items():
        if key in results:
            rows = [["out of memory" if cell is None else cell for cell in row.values()] for row in results[key]]
            tables.append(Table(title, list(results[key][0]), rows))
    return render_tables(tables, _build_case_notes(results), "table", None)


def _build_case_notes(results: dict[str, Any]) -> list[str]:
    prefill_rate = results["prefill_flops_per_second"] / 1e9
    matmul_rate = results["matrix_flops_per_second"] / 1e9
    utilisation = prefill_rate / matmul_rate
    notes = [f"The prefill ran at {prefill_rate:.0f} GFLOP/s, {utilisation:.0%} of the device's {matmul_rate:.0f}."]
    if memory := results.get("memory"):
        recontext_mib = memory["recontext_bytes"] / 2**20
        baseline_mib = memory["stock_bytes"] / 2**20
        comparison = f"{memory['ratio']:.2f}x Hugging Face's {baseline_mib:.0f}"
        notes.append(f"Peak memory with weights: {recontext_mib:.0f} MiB, {comparison}.")
    if drift := results.get("drift"):
        template = "Against float32: total variation {total_variation:.4f}, {top_8_shared} of the top 8."
        notes.append(template.format(**drift))
    return notes
