"""The data model of a figure. The image, the caption and the CSV all derive from it, so they cannot disagree."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from string import ascii_lowercase
from typing import Literal, NamedTuple

from paper_figs.confidence_level import INTERVALS_CAPTION
from paper_figs.rendering.display_names import format_display_name

CSV_COLUMNS = ("source", "panel", "quantity", "series", "x_name", "x", "y_name", "y", "value", "low", "high", "n")

PanelKind = Literal["lines", "scatter", "forest", "map", "cells"]
"""`lines` is a line plot, `scatter` has unconnected points, and `forest` has one row per x. `map` is a heatmap over
numeric coordinates, and `cells` a heatmap over categories with the values printed in it."""


class Point(NamedTuple):
    """One plotted value, with its interval and sample size."""

    series: str
    x: float | str
    value: float | None
    low: float | None = None
    high: float | None = None
    n: int | None = None
    y: float | str | None = None
    """The second coordinate in a heatmap, or the label of a point in a scatter plot."""
    method: str = ""
    """The registered name of the method or arm that was measured. It decides the colour, whatever the label."""


@dataclass(frozen=True)
class Panel:
    """The content of one set of axes."""

    kind: PanelKind
    title: str
    x_name: str
    quantity: str
    points: Sequence[Point]
    y_name: str = ""
    log_x: bool = False
    log_y: bool = False
    reference: float | None = None
    """The value that means no effect. It is drawn as a line, or is the centre of a heatmap's colour scale."""
    limits: tuple[float, float] | None = None
    """The range of the value axis or the colour scale."""
    boundary: Sequence[Point] = ()
    """A curve drawn over a `map`."""
    highlights: Sequence[Point] = ()
    """The cells of a `map` that get a marker."""
    independent_scale: bool = False
    """Whether to exclude the panel from `share_axis_limits`."""
    omits_empty_rows: bool = False
    """Whether a `forest` shares its row labels only with the neighbours that have points in the same rows."""

    @property
    def has_method_rows(self) -> bool:
        """Return whether this is a `forest` whose rows have their methods' colours, and whose series only markers."""
        return self.kind == "forest" and any(point.method for point in self.points)

    @property
    def all_points(self) -> tuple[Point, ...]:
        """Return the points, the boundary and the highlights."""
        return *self.points, *self.boundary, *self.highlights


@dataclass(frozen=True)
class Chart:
    """A figure: a grid of panels, and the parts of its caption."""

    name: str
    title: str
    caption: str
    panels: Sequence[Panel]
    source: str
    """The provenance of the numbers."""
    intervals: str = INTERVALS_CAPTION
    """The sentence of the caption that explains the intervals."""
    column_count: int = 3

    def iter_csv_rows(self) -> Iterator[tuple[str | float | None, ...]]:
        """Yield one row of `CSV_COLUMNS` for each plotted point."""
        for panel in self.panels:
            labels = self.source, panel.title.replace("\n", ", "), panel.quantity
            for series, x, value, low, high, n, y, _ in panel.all_points:
                yield *labels, series, panel.x_name, x, panel.y_name, y, value, low, high, n

    def iter_lettered_panels(self) -> Iterator[tuple[str, Panel]]:
        """Yield each panel with its title prefix: "(a) " to "(z) ", then "(aa) ". A single panel has no prefix."""
        for index, panel in enumerate(self.panels):
            cycle_index, letter_index = divmod(index, len(ascii_lowercase))
            letters = ascii_lowercase[letter_index] * (cycle_index + 1)
            yield f"({letters}) " if len(self.panels) > 1 else "", panel

    @property
    def label_text(self) -> str:
        """Return all the text that the image may show, in arbitrary order."""
        labels: set[object] = set()
        for panel in self.panels:
            labels.update((panel.title, panel.quantity, panel.x_name, panel.y_name))
            for point in panel.all_points:
                labels.update((point.series, point.x, point.y))
        return " ".join(label for label in labels if isinstance(label, str))

    @property
    def full_caption(self) -> str:
        """Join the title, the caption, the sample sizes, the source and the explanation of the intervals."""
        sample_sizes = self._format_sample_sizes()
        sentences = (
            f"{format_display_name(self.title)}.",
            self.caption,
            sample_sizes and f"{sample_sizes}.",
            f"{self.source}.",
            self.intervals,
        )
        return " ".join(filter(None, sentences))

    def _format_sample_sizes(self) -> str:
        """Return the n that all panels share, or else each panel's n after its letter."""
        sizes = [_format_sample_size(panel.points) for panel in self.panels]
        if len(set(sizes)) > 1:
            prefixes = [prefix for prefix, _ in self.iter_lettered_panels()]
            sizes = [prefix + size for prefix, size in zip(prefixes, sizes, strict=True) if size]
        return "; ".join(dict.fromkeys(sizes))


def _format_sample_size(points: Iterable[Point]) -> str:
    sizes = sorted({point.n for point in points if point.n is not None})
    if not sizes:
        return ""
    return f"n = {sizes[0]}" if len(sizes) == 1 else f"n = {sizes[0]} to {sizes[-1]}"


def drop_empty_panels(panels: Iterable[Panel]) -> list[Panel]:
    """Return the `panels` that have points."""
    return [panel for panel in panels if panel.points]


def share_axis_limits(panels: Sequence[Panel]) -> list[Panel]:
    """Give equal limits to the `panels` of one kind and quantity, unless they set `limits` or `independent_scale`."""
    index_groups = defaultdict(list)
    for index, panel in enumerate(panels):
        if panel.limits is None and not panel.independent_scale:
            index_groups[panel.kind, panel.quantity].append(index)
    scaled_panels = list(panels)
    for indices in index_groups.values():
        limits = _compute_limits([panels[index] for index in indices]) if len(indices) > 1 else None
        for index in indices:
            scaled_panels[index] = replace(panels[index], limits=limits)
    return scaled_panels


def _compute_limits(panels: Sequence[Panel]) -> tuple[float, float] | None:
    """Compute the range of all that `panels` draw, or None if it has fewer than two distinct values."""
    is_heatmap = panels[0].kind in ("map", "cells")
    values = [panel.reference for panel in panels]
    for panel in panels:
        for point in panel.points:
            values += [point.value] if is_heatmap else [point.value, point.low, point.high]
    finite_values = [value for value in values if value is not None and math.isfinite(value)]
    if len(set(finite_values)) < 2:
        return None
    low, high = min(finite_values), max(finite_values)
    margin = 0 if is_heatmap else (high - low) / 20
    return low - margin, high + margin
