"""The figure of the `causal` probe: blocking, patching, ablation and direct logit attribution."""

from collections.abc import Iterator, Sequence
from itertools import product

from paper_figs.figure_data import (
    FigureSources,
    Observation,
    compute_mean_points,
    compute_metric_points,
    get_array,
    subtract_optional,
)
from paper_figs.item_scores import Record
from paper_figs.rendering.chart import Chart, Panel, drop_empty_panels
from paper_figs.rendering.display_names import format_display_name

_LOGPROB_CHANGE = "Δ first-token log-prob. (nats)"
_BLOCKING_CAPTION = (
    "Blocking keeps the question from attending to the replayed copies, or to their originals, and is measured against "
    "intact replay."
)
_CAPTION = (
    "Patching puts the replay run's last position into the vanilla run after one layer, and is measured against "
    "vanilla. Ablation sets heads to zero or to their mean, and is measured against the same prompt intact; random "
    "heads come from their range of layers."
)
_ATTRIBUTION_LABELS = {
    "logit_gain": "whole model",
    "logit_gain_all_heads": "all heads",
    "logit_gain_selecting_heads": "selecting heads",
    "logit_gain_mlps": "MLPs",
}


def plot_causal_tests(sources: FigureSources) -> Iterator[Chart]:
    """Yield a chart of the four tests for each run in `sources` and each label of the probe."""
    for results in sources.model_results:
        for label, records in results.get_probe_records("causal").items():
            arm = records[0].arm
            has_blocking = any("block_copy" in record.metrics for record in records)
            panels = drop_empty_panels(_build_panels(records))
            yield Chart(
                name=f"causal {results.name} {arm}",
                title=f"Causal tests, replaying {format_display_name(arm)}",
                caption=f"{_BLOCKING_CAPTION} {_CAPTION}" if has_blocking else _CAPTION,
                panels=panels,
                source=f"{results.source}, {label}, {results.format_pooled_title(records)}",
                column_count=2 if len(panels) == 4 else 3,
            )


def _build_panels(records: Sequence[Record]) -> list[Panel]:
    blocking = compute_mean_points(records, _read_blocking)
    patching = compute_mean_points(records, _read_patching)
    ablation = compute_mean_points(records, _read_ablation)
    attribution = compute_metric_points(records, "", _ATTRIBUTION_LABELS)
    return [
        Panel("forest", "Blocking attention", "band", _LOGPROB_CHANGE, blocking, reference=0),
        Panel("lines", "Patching into vanilla", "layer", _LOGPROB_CHANGE, patching, reference=0),
        Panel("forest", "Ablating heads", "ablation", _LOGPROB_CHANGE, ablation, reference=0),
        Panel("forest", "Direct attribution", "part", "Δ answer logit from replay", attribution, reference=0),
    ]


def _read_blocking(record: Record) -> Iterator[Observation]:
    bands = get_array(record, "bands")
    replay_logprob = record.metrics.get("replay_logprob")
    for array_name, series in (("block_copy", "copies blocked"), ("block_original", "originals blocked")):
        for (first_layer, last_layer), logprob in zip(bands, get_array(record, array_name), strict=False):
            yield series, f"layers {first_layer} to {last_layer}", subtract_optional(logprob, replay_logprob)


def _read_patching(record: Record) -> Iterator[Observation]:
    vanilla_logprob = record.metrics.get("vanilla_logprob")
    for layer, logprob in zip(get_array(record, "patch_layers"), get_array(record, "patch"), strict=False):
        yield "", layer, subtract_optional(logprob, vanilla_logprob)


def _read_ablation(record: Record) -> Iterator[Observation]:
    prompts = (("", "Replay"), ("vanilla_", "Vanilla"))
    head_sets = (("heads", "selecting heads"), ("random", "random heads"))
    for (prefix, prompt), mode, (suffix, series) in product(prompts, ("zero", "mean"), head_sets):
        yield series, f"{prompt}, {mode}", record.metrics.get(f"{prefix}ablate_{mode}_{suffix}")
