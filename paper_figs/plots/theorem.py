"""Figures that test Theorem 1 on a real model: the `theorem`, `copies` and `assumptions` probes."""

from collections.abc import Iterator, Sequence

from paper_figs.figure_data import (
    FigureSources,
    Observation,
    compute_mean_points,
    compute_metric_points,
    format_sources,
    get_array,
    group_comparable,
    subtract_optional,
)
from paper_figs.item_scores import Record
from paper_figs.rendering.chart import Chart, Panel, Point, drop_empty_panels

_OVERLAP_LABELS = {
    "key_coherence": "keys, largest",
    "key_mean_cosine": "keys, mean",
    "key_coherence_centred": "keys centred, largest",
    "key_mean_cosine_centred": "keys centred, mean",
    "value_coherence": "values, largest",
    "value_mean_cosine": "values, mean",
    "value_coherence_centred": "values centred, largest",
    "value_mean_cosine_centred": "values centred, mean",
}


def plot_theorem(sources: FigureSources) -> Iterator[Chart]:
    """Yield a chart for each run in `sources`: the cosine's rise where the hypothesis holds, and on all questions."""
    caption = (
        "Each round adds a copy of the answer's sentence, or weight on it with no copy (the positive control), or "
        "a copy of a random sentence (the negative one). If that sentence has the most attention, the theorem says "
        "that its copies raise the cosine in every round."
    )
    for results in sources.model_results:
        all_records = results.list_probe_records("theorem")
        gold_on_top_records = [record for record in all_records if record.tags.get("gold_on_top")]
        panels = []
        for title, records in (("Gold has the most attention", gold_on_top_records), ("All questions", all_records)):
            rise_rates = compute_mean_points(records, _read_rises, rate=True)
            rise_rates = [point._replace(method=str(point.x)) for point in rise_rates]
            cosine_changes = compute_mean_points(records, _read_cosine_changes)
            panels += [
                Panel("forest", title, "arm", "share that rise in every round", rise_rates, limits=(0, 1)),
                Panel("lines", title, "round", "Δ cosine to the answer", cosine_changes, reference=0),
            ]
        name = f"theorem {results.name}"
        source = f"{results.source}, {results.format_pooled_title(all_records)}"
        yield Chart(name, "Theorem 1 on a real model", caption, drop_empty_panels(panels), source, column_count=2)


def _format_arm(record: Record) -> str:
    return "Weight on gold" if record.arm == "weighted" else str(record.arm)


def _read_rises(record: Record) -> Iterator[Observation]:
    yield "the answer", _format_arm(record), record.metrics.get("rises_every_round")
    yield "wrong answers", _format_arm(record), record.metrics.get("null_rises_every_round")


def _read_cosine_changes(record: Record) -> Iterator[Observation]:
    return _read_changes(record, _format_arm(record), "cosine")


def _read_changes(record: Record, series: str, array_name: str) -> Iterator[Observation]:
    """Yield each entry of the array `array_name` minus its first entry."""
    values = get_array(record, array_name)
    for index, value in enumerate(values):
        yield series, index, subtract_optional(value, values[0])


def plot_toy_against_model(sources: FigureSources) -> Iterator[Chart]:
    """Yield one chart of attention and cosine by number of copies, in the toy and in each model of `sources`."""
    probe_results = sources.get_probe_results("copies")
    x_name = "copies of the gold sentence"
    panels = []
    for results in probe_results:
        shares = compute_mean_points(results.records, _read_attention_shares)
        toy_changes = _compute_change_points(results.records, "toy", "toy_cosine")
        model_changes = _compute_change_points(results.records, "model", "cosine")
        panels += [
            Panel("lines", results.title, x_name, "gold's share of attention", shares, limits=(0, 1)),
            Panel("lines", results.title, x_name, "Δ cosine in the toy", toy_changes, reference=0),
            Panel("lines", results.title, x_name, "Δ cosine in the model", model_changes, reference=0),
        ]
    caption = (
        "One gold sentence is copied again and again. The toy starts from the model's own attention over sentences, "
        "and lets each copy draw as much as the original. The two cosines live in different spaces: compare their "
        "shapes, not their sizes."
    )
    title = "The toy against the real model"
    yield Chart("toy-against-model", title, caption, drop_empty_panels(panels), format_sources(probe_results))


def _read_attention_shares(record: Record) -> Iterator[Observation]:
    arrays = [get_array(record, name) for name in ("toy_share", "original_share", "copies_share")]
    for copy_count, (toy_share, original_share, copies_share) in enumerate(zip(*arrays, strict=False)):
        total_share = None if None in (original_share, copies_share) else original_share + copies_share
        yield "toy", copy_count, toy_share
        yield "model", copy_count, total_share
        yield "model, the original alone", copy_count, original_share


def _compute_change_points(records: Sequence[Record], series: str, array_name: str) -> list[Point]:
    return compute_mean_points(records, lambda record: _read_changes(record, series, array_name))


def plot_assumptions(sources: FigureSources) -> Iterator[Chart]:
    """Yield one chart of the overlap between sentences and of gold's score gap, for all models in `sources`."""
    probe_results = sources.get_probe_results("assumptions")
    panels = []
    for group in group_comparable(probe_results):
        overlaps: list[Point] = []
        gaps: list[Point] = []
        for results in group:
            overlaps += compute_metric_points(results.records, results.name, _OVERLAP_LABELS)
            gaps += compute_metric_points(results.records, results.name, {"score_gap": results.name})
        tasks = group[0].tasks_title
        panels += [
            Panel("forest", f"Overlap of sentences\n{tasks}", "trace", "absolute cosine", overlaps, limits=(0, 1.02)),
            Panel("forest", f"Lead of the gold sentence\n{tasks}", "model", "score gap (nats)", gaps, reference=0),
        ]
    caption = (
        "The toy assumes orthogonal traces and an answer with the top score. Here a trace is the mean key or value of "
        "a sentence, and the gap is the log of the gold sentence's attention over its best rival's."
    )
    title = "The toy's assumptions, measured"
    yield Chart("assumptions", title, caption, drop_empty_panels(panels), format_sources(probe_results), column_count=2)
