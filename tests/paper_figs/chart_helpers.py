"""Build charts from synthetic records, and query their plotted values."""

from operator import itemgetter

from paper_figs.figure_data import FigureSources, ModelResults
from paper_figs.registry import build_charts
from paper_figs.rendering.chart import CSV_COLUMNS
from tests.paper_figs.synthetic_runs import parse_records


def build_results(records, run="run", settings=None, **options):
    records = parse_records(records, **settings or {})
    return ModelResults(run, records[0].model, records, **options)


def build_rows(kind, *model_results, **sources):
    charts = build_charts(FigureSources(model_results, **sources), [kind])[0]
    return [dict(zip(CSV_COLUMNS, row, strict=True)) for chart in charts for row in chart.iter_csv_rows()]


def select_values(rows, quantity, *keys, **conditions):
    """Return the values of the `rows` that match `quantity` and `conditions`, indexed by the columns `keys`."""
    get_key = itemgetter(*keys)
    matching_rows = [row for row in rows if quantity in row["quantity"] and conditions.items() <= row.items()]
    return {get_key(row): round(row["value"], 6) for row in matching_rows}
