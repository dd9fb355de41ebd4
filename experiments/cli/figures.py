"""`recontext figures`."""

import sys
import warnings
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from experiments.cli.arguments import split_names
from recontext.errors import InputError

ImageFormats = Annotated[list[Literal["png", "pdf", "svg"]] | None, Parameter(negative="")]


def figures(
    *sources: Path,
    out: Path = Path("figures"),
    only: str | None = None,
    format: ImageFormats = None,
    style: str | None = None,
) -> None:
    """Draw figures, each with its caption and its data. Needs no model and no network.

    Parameters
    ----------
    sources
        Run directories, head files and the JSON of `recontext bench` or `predict`. Default: the bundled results.
    out
        The output directory. Only previously generated figures are replaced.
    only
        Draw only these figures, or kinds of figure, separated by commas, such as gain-by-length or methods,head-map.
    format
        The image format. Repeat the flag for several. Default: png and pdf.
    style
        The name or file of a matplotlib style. Your matplotlibrc applies in any case.
    """
    import matplotlib.style

    from experiments.figures import find_charts
    from experiments.report.figure_writer import write_figures

    if style and style not in matplotlib.style.available and not Path(style).is_file():
        raise InputError(
            f"--style {style!r} is not a file or a style. Choose from {', '.join(matplotlib.style.available)}."
        )
    requested_names = list(dict.fromkeys(split_names(only)))
    charts, missing_inputs = find_charts(sources, requested_names)
    for missing_input in dict.fromkeys(missing_inputs.values()):
        kinds = ", ".join(kind for kind in missing_inputs if missing_inputs[kind] == missing_input)
        print(f"Skipped {kinds}: needs {missing_input}.", file=sys.stderr)
    if not charts:
        raise InputError(f"There is nothing to draw from {', '.join(map(str, sources)) or 'the bundled results'}.")
    image_formats: list[str] = list(dict.fromkeys(format or ("png", "pdf")))
    with matplotlib.style.context(style or {}), warnings.catch_warnings(record=True) as caught_warnings:
        for path in write_figures(charts, out, image_formats):
            print(path, flush=True)
    for warning in caught_warnings:
        print(warning.message, file=sys.stderr)
