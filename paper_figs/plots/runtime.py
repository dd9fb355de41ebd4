"""The figure of `recontext bench`: time relative to Hugging Face `generate`, and time by stage."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from paper_figs.figure_data import FigureSources
from paper_figs.rendering.chart import Chart, Panel, Point, drop_empty_panels


def plot_runtime(sources: FigureSources) -> Iterator[Chart]:
    """Yield one chart for each benchmark in `sources`."""
    for benchmark in sources.benchmarks:
        model_name = sources.model_names[benchmark["model"]]
        panels = list(_build_ratio_panels(benchmark["cases"]))
        stage_points = [Point("measured", stage, seconds) for stage, seconds in benchmark.get("stages", {}).items()]
        panels.append(Panel("forest", "By stage", "stage", "time (seconds)", stage_points, reference=0))
        source = (
            f"{model_name}, {benchmark['dtype']} on {benchmark['device']} ({benchmark['hardware']}), "
            f"{benchmark['tokens']:,} tokens in and {benchmark['new_tokens']} out"
        )
        yield Chart(
            name=f"runtime {model_name} {benchmark['device']}",
            title="Runtime beside Hugging Face generate",
            caption="Each case's time, over that of its reference.",
            panels=drop_empty_panels(panels),
            source=source,
            intervals="n counts repeats, and bars span their range.",
            column_count=1,
        )


def _build_ratio_panels(cases: Sequence[Mapping[str, Any]]) -> Iterator[Panel]:
    """Yield one panel for each reference case, with the time ratios of the `cases` that are compared with it."""
    points_by_reference = defaultdict(list)
    for case in cases:
        if case["name"] != case["against"]:
            ratio_interval = case["ratio"], case["ratio_low"], case["ratio_high"]
            point = Point("measured", case["name"], *ratio_interval, n=len(case["seconds"]))
            points_by_reference[case["against"]].append(point)
    limits = 0, 1.05 * max(case["ratio_high"] for case in cases)
    for name, points in points_by_reference.items():
        yield Panel("forest", f"Against {name}", "case", f"time ÷ that of {name}", points, reference=1, limits=limits)
