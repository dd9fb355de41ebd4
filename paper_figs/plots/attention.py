"""Figures of attention: its concentration, scores by head, and recall by the size of the head set."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from paper_figs.confidence_level import INTERVALS_CAPTION
from paper_figs.figure_data import (
    FigureSources,
    Observation,
    ProbeResults,
    compute_mean_points,
    compute_metric_points,
    format_sources,
    get_array,
    group_comparable,
    measure_length,
)
from paper_figs.item_scores import Record
from paper_figs.rendering.chart import Chart, Panel, Point, drop_empty_panels

_CURVE_LABELS = {"context": "whole context", "without_sink": "without the first token", "document": "document alone"}
_SHARE_LABELS = {
    "sink_share_of_context": "first token (the sink)",
    **{f"top_0.1%_{name}": f"top 0.1%, {label}" for name, label in _CURVE_LABELS.items()},
}


class MeanHeadScores(NamedTuple):
    """One score of every attention head, averaged over items."""

    score_name: str
    table: np.ndarray
    """[layer, head]."""
    item_count: int


def plot_concentration(sources: FigureSources) -> Iterator[Chart]:
    """Yield the concentration curves of all runs in `sources`, then a chart of the attention sink's share."""
    probe_results = sources.get_probe_results("concentration")
    source = format_sources(probe_results)
    quantity = "share of relevance"
    caption = (
        "The share of the first round's relevance that the top tokens hold. The context is all that precedes the "
        "question, and its first token is the attention sink. Each curve is normalised over its own tokens."
    )
    curve_panels = []
    for results in probe_results:
        points = compute_mean_points(results.records, _read_concentration_curves)
        panel = Panel("lines", results.title, "top tokens (%)", quantity, points, log_x=True, limits=(0, 1.03))
        curve_panels.append(panel)
    yield Chart("concentration", "Concentration of relevance", caption, drop_empty_panels(curve_panels), source)

    sink_panels = []
    for group in group_comparable(probe_results):
        points = []
        for results in group:
            points += compute_metric_points(results.records, results.name, _SHARE_LABELS)
        sink_panels.append(Panel("forest", group[0].tasks_title, "tokens", quantity, points, reference=0))
    yield Chart("sink", "The attention sink's share", caption, drop_empty_panels(sink_panels), source)


def _read_concentration_curves(record: Record) -> Iterator[Observation]:
    for array_name, label in _CURVE_LABELS.items():
        for fraction, share in zip(get_array(record, "fractions"), get_array(record, array_name), strict=False):
            yield label, round(100 * fraction, 6), share


def compute_mean_head_scores(records: Sequence[Record]) -> MeanHeadScores | None:
    """Average a head score over the `records` that are not held out, or return None if they have no scores.

    The score is `qr/last`, which the recipe uses, or else the first in alphabetical order.
    """
    profiling_records = [record for record in records if not record.tags.get("held_out")]
    score_names = sorted({name for record in profiling_records for name in record.arrays})
    if not score_names:
        return None
    score_name = "qr/last" if "qr/last" in score_names else score_names[0]
    tables = [record.arrays[score_name] for record in profiling_records if score_name in record.arrays]
    return MeanHeadScores(score_name, np.array(tables, dtype=float).mean(0), len(tables))


def plot_head_map(sources: FigureSources) -> Iterator[Chart]:
    """Yield one chart with a heatmap of head scores for each head file and each profiling run in `sources`."""
    head_files = [file for file in sources.head_files if file.get("scores")]
    source_names = _describe_head_files(head_files)
    panels = []
    for file in head_files:
        title = f"{sources.model_names[file['model']]}\nwhere H was chosen"
        item_count = file.get("details", {}).get("items")
        panels.append(_build_head_panel(title, file["score"], file["scores"], item_count, file["heads"]))
    for results in sources.get_probe_results("heads"):
        if scores := compute_mean_head_scores(results.records):
            model_results = results.model_results
            head_sets = [file["heads"] for file in head_files if file["model"] == model_results.model]
            heads = head_sets[0] if len(head_sets) == 1 else _reconstruct_head_set(results)
            length = measure_length(results.records, 0)
            title = f"{results.name}\nat {length:,} tokens" if length else results.name
            panel = _build_head_panel(title, scores.score_name, scores.table.tolist(), scores.item_count, heads)
            panels.append(replace(panel, independent_scale=True))  # Scores shrink as the context grows.
            source_names.append(f"{results.source}, {results.tasks_title}")
    yield Chart(
        name="head-map",
        title="Which heads find the evidence",
        caption=(
            "Each head's score for attending to the gold evidence, averaged over the profiling items. Dots mark the "
            "head set H: that of the model's head file, or without one the best heads on the run's profiled items. "
            "A run's panel has its own colour scale."
        ),
        panels=panels,
        source="; ".join(source_names),
        intervals="Means over items, without intervals.",
        column_count=2,
    )


def _reconstruct_head_set(results: ProbeResults) -> list[tuple[int, int]]:
    """Return the (layer, head) pairs that rank first on the items that `results` did not hold out to measure recall.

    The result is empty if the run held out no items, because only their records give the size of the set.
    """
    recall_records = results.model_results.list_probe_records("head recall")
    held_out_items = {(record.task, record.item) for record in recall_records}
    profiled_records = [record for record in results.records if (record.task, record.item) not in held_out_items]
    scores = compute_mean_head_scores(profiled_records)
    if not recall_records or not scores:
        return []
    size = recall_records[0].options.get("size", 0)
    best_indices = np.argsort(-scores.table, axis=None, kind="stable")[:size].tolist()
    return [divmod(index, scores.table.shape[1]) for index in best_indices]


def _describe_head_files(head_files: Sequence[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(f"Heads profiled on {file['data']}" for file in head_files))


def _build_head_panel(
    title: str,
    score_name: str,
    table: Sequence[Sequence[float]],
    item_count: int | None,
    selected_heads: Sequence[Any] = (),
) -> Panel:
    """Build a heatmap of `table`, [layer, head], with a marker on each (layer, head) of `selected_heads`."""
    points = []
    for layer, row in enumerate(table):
        points += [Point("", layer, score, n=item_count, y=head) for head, score in enumerate(row)]
    highlights = [
        Point("in the head set", layer, table[layer][head], n=item_count, y=head) for layer, head in selected_heads
    ]
    has_negative_scores = any(point.value is not None and point.value < 0 for point in points)
    reference = 0 if has_negative_scores else None
    quantity = f"{score_name} score"
    return Panel("map", title, "layer", quantity, points, y_name="head", reference=reference, highlights=highlights)


def plot_head_recall(sources: FigureSources) -> Iterator[Chart]:
    """Yield one chart of held-out recall by head set size, for each head file and profiling run in `sources`."""
    head_files = [file for file in sources.head_files if file.get("details", {}).get("held_out")]
    probe_results = sources.get_probe_results("head recall")
    panels: list[Panel] = []
    for file in head_files:
        panels += _build_recall_panels(sources.model_names[file["model"]], list(_read_head_file_recalls(file)))
    for results in probe_results:
        panels += _build_recall_panels(results.name, compute_mean_points(results.records, _read_recalls, rate=True))
    yield Chart(
        name="head-recall",
        title="Recall against the size of the head set",
        caption="Recall of one round on held-out items, for the best heads by each score, random heads and all heads.",
        panels=panels,
        source="; ".join([*_describe_head_files(head_files), *(results.source for results in probe_results)]),
        intervals=f"{INTERVALS_CAPTION} None from head files that do not count their clusters.",
        column_count=2,
    )


def _read_recalls(record: Record) -> Iterator[Observation]:
    """Yield the recalls of `record`, whose metrics are named SCORE/CUE/SIZE."""
    for metric, recall in record.metrics.items():
        score_and_cue, _, set_size = metric.rpartition("/")
        yield score_and_cue, int(set_size), recall


def _read_head_file_recalls(head_file: Mapping[str, Any]) -> Iterator[Point]:
    for row in head_file["details"]["held_out"]:
        recall, low, high = row["recall"]
        if "clusters" not in row:  # An older head file, whose bootstrap intervals have too low a coverage.
            low = high = None
        yield Point(f"{row['score']}/{row['cue']}", row["size"], recall, low, high, row["n"])


def _build_recall_panels(name: str, points: Sequence[Point]) -> Iterator[Panel]:
    """Yield one panel for each cue. The series of `points` are named SCORE/CUE."""
    points_by_cue = defaultdict(list)
    for point in points:
        score_name, _, cue = point.series.rpartition("/")
        points_by_cue[cue].append(point._replace(series=score_name))
    for cue, cue_points in points_by_cue.items():
        title = f"{name}\ncue: {cue}"
        yield Panel("lines", title, "heads in the set", "evidence recall (share)", cue_points, log_x=True, reference=0)
