"""Write charts as files: images, a caption and a CSV of the plotted numbers."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from experiments.report.marker import FIGURES, add_marker, build_marker_check
from experiments.report.table_formats import Table, escape_control_characters, render_csv
from experiments.storage.overwrite_check import check_output, write_outputs
from paper_figs.rendering.chart import CSV_COLUMNS, Chart
from paper_figs.rendering.render import render_chart

_is_figure_file = build_marker_check(FIGURES)


def write_figures(charts: Sequence[Chart], output_directory: Path, image_formats: Sequence[str]) -> Iterator[Path]:
    """Write `charts` to `output_directory`, after checking all paths. Yield the path of each chart's first image."""
    for chart in charts:
        for suffix in (*image_formats, "csv", "txt"):
            check_output(output_directory / f"{chart.name}.{suffix}", _is_figure_file)
    for chart in charts:
        contents = render_chart(chart, image_formats, creator=FIGURES)
        contents["csv"] = render_csv(Table("", CSV_COLUMNS, list(chart.iter_csv_rows())), FIGURES).encode()
        contents["txt"] = add_marker(f"{escape_control_characters(chart.full_caption)}\n", "table", FIGURES).encode()
        files = {output_directory / f"{chart.name}.{suffix}": content for suffix, content in contents.items()}
        write_outputs(files, _is_figure_file)
        yield output_directory / f"{chart.name}.{image_formats[0]}"
