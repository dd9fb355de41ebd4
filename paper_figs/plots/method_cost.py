"""The figure of each method's time and FLOPs for a question, from the records of a run."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean

from paper_figs.amortised_cost import compute_amortised_cost
from paper_figs.figure_data import FigureSources, ModelResults
from paper_figs.item_scores import Record
from paper_figs.rendering.chart import Chart, Panel, Point, drop_empty_panels

_MAX_LINEAR_RATIO = 100
"""Costs that differ by a larger factor get a logarithmic axis."""
_CAPTION = "The mean cost of a question, on those that every method has, with the tasks pooled."
_AMORTISED_CAPTION = (
    "One question pays for all the work on its document, such as the prefill. Amortised, that work is divided among "
    "the questions about the document. FLOPs are estimated from the model's shape, and time depends on the machine's "
    "load."
)
_TOTALS_CAPTION = (
    "These records have only a total time. It omits a prefill that was read from a cache, and may include the "
    "prefill for only some methods."
)


def plot_runtime_by_method(sources: FigureSources) -> Iterator[Chart]:
    """Yield a chart of time and FLOPs by method, for each run in `sources` that has the cost of several methods."""
    for results in sources.model_results:
        timed_records = [record for record in results.records if _has_cost(record, "seconds")]
        separates_document = all(_has_cost(record, "document_seconds") for record in timed_records)
        time_title = "Wall time" if separates_document else "Wall time: some methods may omit the prefill"
        panels = [
            _build_panel(results, "seconds", time_title, "seconds a question"),
            _build_panel(results, "tflops", "Computation", "TFLOPs a question"),
        ]
        yield Chart(
            name=f"runtime-by-method {results.name}",
            title="Runtime by method",
            caption=f"{_CAPTION} {_AMORTISED_CAPTION if separates_document else _TOTALS_CAPTION}",
            panels=drop_empty_panels(panels),
            source=results.source,
            intervals="Means over items, without intervals.",
            column_count=2,
        )


def _has_cost(record: Record, metric: str) -> bool:
    return record.role == "method" and record.metrics.get(metric) is not None


def _build_panel(results: ModelResults, unit: str, title: str, quantity: str) -> Panel:
    """Build a forest plot of the metric `unit`. It is empty unless several methods have it on the same items."""
    items_by_label = {
        label: {(record.task, record.item) for record in records if _has_cost(record, unit)}
        for label, records in results.records_by_label.items()
    }
    items_by_label = {label: items for label, items in items_by_label.items() if items}
    points: list[Point] = []
    if len(items_by_label) > 1 and (shared_items := set.intersection(*items_by_label.values())):
        for label in items_by_label:
            row_label, name = results.format_method_label(label), results.methods[label].name
            for series, cost in _compute_mean_costs(results.records_by_label[label], unit, shared_items).items():
                points.append(Point(series, row_label, cost, n=len(shared_items), method=name))
    costs = [point.value or 0 for point in points]
    is_log_scale = bool(costs) and 0 < _MAX_LINEAR_RATIO * min(costs) < max(costs)
    return Panel("forest", title, "method", quantity, points, log_x=is_log_scale, reference=None if is_log_scale else 0)


def _compute_mean_costs(records: Sequence[Record], unit: str, items: set[tuple[str, str]]) -> dict[str, float]:
    """Average the `unit` of one method's `records` over `items`: for one question and, if all allow it, amortised."""
    question_counts = Counter((record.task, record.document) for record in records)
    totals, amortised_costs = [], []
    for record in records:
        if (record.task, record.item) in items:
            question_count = 1 if record.document is None else question_counts[record.task, record.document]
            totals.append(record.metrics[unit] or 0)
            if (cost := compute_amortised_cost(record.metrics, unit, question_count)) is not None:
                amortised_costs.append(cost)
    mean_costs = {"one question": fmean(totals)}
    if len(amortised_costs) == len(totals):
        mean_costs["amortised"] = fmean(amortised_costs)
    return mean_costs
