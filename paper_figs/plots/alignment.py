"""Figures of the `alignment` probe: alignment to the answer by round and by layer."""

from collections.abc import Iterator
from functools import partial

from paper_figs.figure_data import (
    FigureSources,
    ModelResults,
    Observation,
    assign_names,
    compute_mean_points,
    format_sources,
    get_array,
    subtract_optional,
)
from paper_figs.item_scores import Record
from paper_figs.rendering.chart import Chart, Panel, drop_empty_panels

_QUANTITY_ARRAYS = {
    "Δ cosine to the answer": ("unembed_first", None),
    "Δ cosine, net of wrong answers": ("unembed_first", "null_unembed_first"),
    "Δ logit-lens log-prob. (nats)": ("lens_logprob", None),
}
"""For each plotted quantity, the name of its array and of the null array to subtract."""
_QUANTITIES_BY_LAYER = {"Cosine": "Δ cosine to the answer", "Logit lens": "Δ logit-lens log-prob. (nats)"}
_CAPTION = (
    "The change from round 0 at the position that predicts the answer. Control arms replay as many tokens as "
    "recontext. The cosine is between the normalised residual stream and the unembedding of the answer's first token."
)
_NET_CAPTION = "Its net form subtracts the change for wrong answers of the same kind."


def plot_by_round(sources: FigureSources) -> Iterator[Chart]:
    """Yield one chart of the last layer's alignment by round, with a row of panels for each run in `sources`."""
    model_results = [results for results in sources.model_results if results.get_probe_records("alignment")]
    panels = []
    for name, results in assign_names(model_results):
        panel_title = f"{name}\n{_format_tasks(results)}"
        for quantity in _QUANTITY_ARRAYS:
            points = []
            for series, records in _group_by_series(results).items():
                points += compute_mean_points(records, partial(_read_last_layer, series=series, quantity=quantity))
            panels.append(Panel("lines", panel_title, "round", quantity, points, reference=0))
    title = "Alignment to the answer by round, at the last layer"
    caption = f"{_CAPTION} {_NET_CAPTION}"
    yield Chart("alignment-by-round", title, caption, drop_empty_panels(panels), format_sources(model_results))


def plot_by_layer(sources: FigureSources) -> Iterator[Chart]:
    """Yield a chart of alignment by layer, after the last round, for each run in `sources`."""
    for results in sources.model_results:
        panels = []
        for panel_title, quantity in _QUANTITIES_BY_LAYER.items():
            points = []
            for series, records in _group_by_series(results).items():
                points += compute_mean_points(records, partial(_read_last_round, series=series, quantity=quantity))
            panels.append(Panel("lines", panel_title, "layer", quantity, points, reference=0))
        title = "Alignment to the answer by layer, after the last round"
        source = f"{results.source}, {_format_tasks(results)}"
        yield Chart(f"alignment-by-layer {results.name}", title, _CAPTION, drop_empty_panels(panels), source)


def _group_by_series(results: ModelResults) -> dict[str, list[Record]]:
    """Group the probe's records by arm, or by label if an arm was run with several settings."""
    records_by_label = results.get_probe_records("alignment")
    records_by_arm = {str(records[0].arm): records for records in records_by_label.values()}
    return records_by_arm if len(records_by_arm) == len(records_by_label) else records_by_label


def _format_tasks(results: ModelResults) -> str:
    return results.format_pooled_title(results.list_probe_records("alignment"))


def _compute_changes(record: Record, quantity: str, layers: slice) -> list[list[float | None]]:
    """Compute the change of `quantity` from round 0 in `layers`, [round, layer]."""
    array_name, null_array_name = _QUANTITY_ARRAYS[quantity]
    table = [row[layers] for row in get_array(record, array_name)]
    if null_array_name:
        row_pairs = zip(table, get_array(record, null_array_name), strict=False)
        table = [list(map(subtract_optional, row, null_row[layers])) for row, null_row in row_pairs]
    return [list(map(subtract_optional, row, table[0])) for row in table]


def _read_last_layer(record: Record, series: str, quantity: str) -> Iterator[Observation]:
    for round_index, (change,) in enumerate(_compute_changes(record, quantity, slice(-1, None))):
        yield series, round_index, change


def _read_last_round(record: Record, series: str, quantity: str) -> Iterator[Observation]:
    changes = _compute_changes(record, quantity, slice(None))
    if len(changes) > 1:
        for layer, change in enumerate(changes[-1]):
            yield series, layer, change
