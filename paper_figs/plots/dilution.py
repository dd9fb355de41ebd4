"""Figures of the `dilution` probe: attention and gain by context length, depth and pool."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from paper_figs.confidence_level import format_count
from paper_figs.figure_data import (
    FigureSources,
    ModelResults,
    Observation,
    compute_mean_points,
    format_sources,
    get_array,
    measure_length,
)
from paper_figs.item_scores import Record
from paper_figs.plots.context_length import find_length_sweeps
from paper_figs.rendering.chart import Chart, Panel, drop_empty_panels

HIT_POOL = "hit+0"
"""The pool of gold alone."""
MISS_POOL = "miss+1"
"""The pool of the most attended distractor alone."""
_ARM_LABELS = {
    "none": "vanilla",
    "hit": "gold",
    "masked": "All but gold masked",
    "bias gold": "Bias on gold",
    "bias random": "Bias on a random sentence",
}
_DEPTH_BIN_CENTRES = (0.17, 0.5, 0.83)


def get_pool_name(record: Record) -> str:
    """Return the arm of `record`, followed by its number of distractors if it has that option."""
    distractor_count = record.options.get("distractors")
    return str(record.arm) if distractor_count is None else f"{record.arm}+{distractor_count}"


def plot_by_length(sources: FigureSources) -> Iterator[Chart]:
    """Yield a chart of how often gold is on top and of the gain from replay, for each length sweep in `sources`."""
    title = "Attention and replay by context length"
    caption = (
        "How often the answer's sentence has the most attention before replay, and the gain from replaying it, "
        "the most attended distractor or a random sentence. Each length comes from one run."
    )
    model_results = [results for results in sources.model_results if results.get_probe_records("dilution")]
    for sweep in find_length_sweeps(model_results, _get_lengths):
        records = [record for results in sweep for record in results.list_probe_records("dilution")]
        attention_panel = _build_length_panel(
            records, "Attention finds gold", "gold_on_top", "share of questions", ["none"]
        )
        gain_panel = _build_length_panel(
            records, "What replay gains", "gain", "Δ first-token log-prob. (nats)", [HIT_POOL, MISS_POOL, "random"]
        )
        panels = drop_empty_panels([replace(attention_panel, limits=(0, 1)), replace(gain_panel, reference=0)])
        yield Chart(f"by-length {sweep[0].name}", title, caption, panels, format_sources(sweep))


def plot_dilution(sources: FigureSources) -> Iterator[Chart]:
    """Yield a chart of all the probe's measurements for each run in `sources`."""
    caption = (
        "Each row of the first three panels is a replayed pool, or an edit of attention. Calibration bins "
        "sentences by their attention. Were it calibrated, a bin would hold as much of it as of the gold."
    )
    for results in sources.model_results:
        records = results.list_probe_records("dilution")
        calibration = compute_mean_points(records, _read_calibration, rate=True)
        panels = [
            _build_pool_panel(records, "The pool's attention", "pool_share", "share"),
            _build_pool_panel(records, "Gold's attention", "attention_gain", "Δ ln share"),
            _build_pool_panel(records, "The answer", "gain", "Δ log-prob. (nats)"),
            _build_length_panel(records, "Gold by length", "log_gold_share", "ln share of attention", ["none"]),
            _build_depth_panel(records),
            _build_length_panel(records, "The answer by length", "logprob", "log-prob. (nats)", ["none", "masked"]),
            Panel("forest", "Calibration, by a sentence's attention", "bin", "share, over all lengths", calibration),
        ]
        yield Chart(f"dilution {results.name}", "Dilution", caption, drop_empty_panels(panels), results.source)


def _build_pool_panel(records: Sequence[Record], title: str, metric: str, quantity: str) -> Panel:
    """Build a forest plot of `metric`, with a row for each pool and a series for each length."""
    lengths = _measure_lengths(records)

    def read_metric(record: Record) -> Iterator[Observation]:
        yield _format_length(record, lengths), _format_pool(record), record.metrics.get(metric)

    return Panel("forest", title, "arm", quantity, compute_mean_points(records, read_metric), reference=0)


def _build_length_panel(
    records: Sequence[Record], title: str, metric: str, quantity: str, pool_names: Sequence[str]
) -> Panel:
    """Build a panel of `metric` by measured length, with a line for each of `pool_names`."""
    lengths = _measure_lengths(records)

    def read_metric(record: Record) -> Iterator[Observation]:
        if get_pool_name(record) in pool_names and "length" in record.tags:
            yield _format_pool(record), lengths[record.tags["length"]], record.metrics.get(metric)

    points = compute_mean_points(records, read_metric, rate=None)
    return Panel("lines", title, "context length (tokens)", quantity, points, log_x=True)


def _build_depth_panel(records: Sequence[Record]) -> Panel:
    """Build a panel of gold's attention without replay, by the third of the context that contains it."""
    lengths = _measure_lengths(records)

    def read_gold_share(record: Record) -> Iterator[Observation]:
        if record.arm == "none" and "depth" in record.tags:
            bin_index = min(int(3 * record.tags["depth"]), 2)
            yield _format_length(record, lengths), _DEPTH_BIN_CENTRES[bin_index], record.metrics.get("log_gold_share")

    points = compute_mean_points(records, read_gold_share)
    return Panel("lines", "Gold by depth", "depth, in thirds", "ln share of attention", points)


def _read_calibration(record: Record) -> Iterator[Observation]:
    arrays = [get_array(record, name) for name in ("bin_floors", "bin_gold", "bin_attention")]
    for lower_edge, gold_share, attention_share in zip(*arrays, strict=True):
        yield "gold in the bin", f"from {lower_edge:g}", gold_share
        yield "attention in the bin", f"from {lower_edge:g}", attention_share


def _get_lengths(results: ModelResults) -> set[int]:
    return {record.tags["length"] for record in results.list_probe_records("dilution") if "length" in record.tags}


def _measure_lengths(records: Sequence[Record]) -> dict[int, int]:
    """Map each requested length to the mean measured length of its `records`."""
    requested_lengths = {record.tags["length"] for record in records if "length" in record.tags}
    return {
        length: measure_length((record for record in records if record.tags.get("length") == length), length)
        for length in requested_lengths
    }


def _format_length(record: Record, measured_lengths: Mapping[int, int]) -> str:
    return f"{measured_lengths[record.tags['length']]:,} tokens" if "length" in record.tags else "whole"


def _format_pool(record: Record) -> str:
    distractor_count = record.options.get("distractors")
    if not distractor_count:
        return _ARM_LABELS.get(str(record.arm), str(record.arm))
    distractors = format_count(distractor_count, "distractor")
    return f"Gold and {distractors}" if record.arm == "hit" else distractors
