"""The default figure style. Any matplotlib setting that the user has changed takes precedence over it.

It uses Okabe and Ito's colours, then Paul Tol's, each with a marker, and fonts at their printed size.
"""

import itertools
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple, get_args

from matplotlib import rcParams, rcParamsDefault
from matplotlib.font_manager import FontProperties
from matplotlib.rcsetup import cycler

from paper_figs.rendering.display_names import format_display_name

LineStyle = Literal["-", "--", ":"]


class SeriesStyle(NamedTuple):
    """The appearance of one series."""

    colour: Any
    marker: str
    line_style: LineStyle = "-"
    is_filled: bool = True

    def get_line_properties(self) -> dict[str, Any]:
        """Return the keywords of a matplotlib `Line2D` in this style."""
        properties = {"color": self.colour, "marker": self.marker, "linestyle": self.line_style}
        if not self.is_filled:
            properties |= {"markerfacecolor": rcParams["axes.facecolor"], "markeredgewidth": 0.7}
        return properties


_COLUMN_WIDTH_INCHES = 3.5
_PAGE_WIDTH_INCHES = 7.2
_FONT_SIZE_POINTS = 7.5
_PALETTE = [
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"),
    *("#882255", "#332288", "#999933", "#44AA99", "#CC6677", "#117733", "#AA4499", "#663333", "#DDCC77", "#6699CC"),
]

_DEFAULT_SETTINGS: Any = {
    "font.size": _FONT_SIZE_POINTS,
    "axes.titlesize": "medium",
    "axes.titlelocation": "left",
    "axes.prop_cycle": cycler(color=_PALETTE),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
    "legend.frameon": False,
    "legend.columnspacing": 1.2,
    "legend.handletextpad": 0.2,
    "savefig.dpi": 200,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "paper_figs",
    "font.enable_last_resort": False,  # Font embedding dominates the time to write a PDF.
}
_LITERAL_TEXT_SETTINGS = {"text.parse_math": False, "text.usetex": False, "axes.formatter.use_mathtext": False}
"""These always apply, so that a label is never parsed as TeX or mathtext."""

_TEXT_COLOUR = "text.color"
"""A placeholder for the rcParam of this name."""
_GREY = "#808080"
_STYLE_CYCLE = (
    *(SeriesStyle(f"C{index}", marker) for index, marker in enumerate("os^DvP")),
    SeriesStyle(_TEXT_COLOUR, "d"),
    SeriesStyle(_GREY, "*"),
)
_METHOD_STYLES = {
    "vanilla": _STYLE_CYCLE[6],
    "recontext": _STYLE_CYCLE[0],
    "bm25": _STYLE_CYCLE[1],
    "focused": _STYLE_CYCLE[2],
    "distractor": _STYLE_CYCLE[3],
    "gold": _STYLE_CYCLE[4],
    "retrieve_rerank": _STYLE_CYCLE[5],
    "random": SeriesStyle(_GREY, "x", ":"),
    "embedding": SeriesStyle("C6", "p"),
    "rerank": SeriesStyle("C7", "X"),
    "attnsharp": SeriesStyle("C8", "<"),
    "dysco": SeriesStyle("C9", ">"),
    "dac": SeriesStyle("C10", "h"),
    "selfelicit": SeriesStyle("C11", "8"),
    "amem": SeriesStyle("C12", "*"),
    "reread": SeriesStyle("C13", "H"),
    "header": SeriesStyle("C14", "+"),
    "closed_book": SeriesStyle("C15", "1"),
}
_FIXED_STYLES = _METHOD_STYLES | {
    "": _STYLE_CYCLE[6],
    "1 distractor": _METHOD_STYLES["distractor"],
    "random heads": _METHOD_STYLES["random"],
    "Weight on gold": _METHOD_STYLES["gold"]._replace(marker="s", line_style="--"),
    "toy": SeriesStyle(_TEXT_COLOUR, "d", "--"),
    "measured": _STYLE_CYCLE[1],
}
_OPEN_MARKERS = "os^vDpPX"


def get_default_style() -> Any:
    """Return the rcParams to apply on top of the current ones, omitting those that the user has changed."""
    settings = {name: value for name, value in _DEFAULT_SETTINGS.items() if _has_default_value(name)}
    return settings | _LITERAL_TEXT_SETTINGS


def get_figure_width(column_count: int) -> float:
    """Return the width in inches of a figure with `column_count` columns, or the width of the user's `figsize`."""
    if not _has_default_value("figure.figsize"):
        return rcParams["figure.figsize"][0]
    return _COLUMN_WIDTH_INCHES if column_count == 1 else _PAGE_WIDTH_INCHES


def get_font_scale() -> float:
    """Return the ratio of the largest current label size to the default font size."""
    sizes = (rcParams["axes.labelsize"], rcParams["axes.titlesize"], rcParams["ytick.labelsize"])
    return max(FontProperties(size=size).get_size_in_points() for size in sizes) / _FONT_SIZE_POINTS


def assign_series_styles(
    series_names: Iterable[str], methods_by_series: Mapping[str, str] | None = None
) -> dict[str, SeriesStyle]:
    """Assign a style to each of `series_names`. A known method has a fixed one; others get the unused colours.

    `methods_by_series` gives the method of each series that is not named after it.
    """
    names = list(dict.fromkeys(series_names))
    fixed_styles = _find_fixed_styles({name: (methods_by_series or {}).get(name, name) for name in names})
    used_colours = {style.colour for style in fixed_styles.values()}
    unused_styles = [style for style in _STYLE_CYCLE if style.colour not in used_colours]
    available_styles = []
    for rotation, line_style in enumerate(get_args(LineStyle)):
        markers = [style.marker for style in unused_styles[rotation:] + unused_styles[:rotation]]
        for style, marker in zip(unused_styles, markers, strict=True):
            available_styles.append(SeriesStyle(style.colour, marker, line_style))
    style_iterator = itertools.cycle(available_styles)
    return {name: _resolve_colour(fixed_styles.get(name) or next(style_iterator)) for name in names}


def _find_fixed_styles(methods_by_series: Mapping[str, str]) -> dict[str, SeriesStyle]:
    """Style each series of a known method. Its later series keep its colour, with dashes and an open marker."""
    styles = {}
    series_counts: Counter[str] = Counter()
    for series, method in methods_by_series.items():
        if style := _FIXED_STYLES.get(method):
            if earlier_count := series_counts[method]:
                style = SeriesStyle(style.colour, _get_open_marker(earlier_count - 1), "--", is_filled=False)
            styles[series] = style
            series_counts[method] += 1
    return styles


def assign_marker_styles(series_names: Iterable[str]) -> dict[str, SeriesStyle]:
    """Assign styles that differ only in their marker to `series_names`. The first is filled, and the others open."""
    colour = rcParams["text.color"]
    return {
        name: SeriesStyle(colour, _get_open_marker(index - 1), is_filled=False) if index else SeriesStyle(colour, "D")
        for index, name in enumerate(dict.fromkeys(series_names))
    }


def get_method_colour(method: str) -> Any:
    """Return the colour of the registered name `method`, or that of the text if it is not built in."""
    return _resolve_colour(_FIXED_STYLES.get(method, _FIXED_STYLES[""])).colour


def _get_open_marker(index: int) -> str:
    return _OPEN_MARKERS[index % len(_OPEN_MARKERS)]


def format_label(label: object, width: float = 200, max_lines: int = 3) -> str:
    """Return the display name of `label` with unprintable characters escaped, wrapped to `width` characters."""
    escaped_text = "".join(
        character if character.isprintable() or character == "\n" else ascii(character)[1:-1]
        for character in format_display_name(label)
    )
    wrapper = textwrap.TextWrapper(max(8, int(width)), max_lines=max_lines, placeholder="…")
    return "\n".join(map(wrapper.fill, escaped_text.split("\n")))


def _has_default_value(setting: Any) -> bool:
    return setting in rcParams and rcParams[setting] == rcParamsDefault[setting]


def _resolve_colour(style: SeriesStyle) -> SeriesStyle:
    """Replace a symbolic colour by its current value, because a figure may be saved outside its style context."""
    cycle = rcParams["axes.prop_cycle"].by_key().get("color", [rcParams["text.color"]])
    colours = {f"C{index}": cycle[index % len(cycle)] for index in range(len(_PALETTE))}
    colours[_TEXT_COLOUR] = rcParams["text.color"]
    return style._replace(colour=colours.get(style.colour, style.colour))
