"""The `recontext` command. A command's module is imported only when it runs, so that `--help` is fast."""

import gc
import io
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from cyclopts import App

from recontext.errors import InputError

__all__ = ["COMMANDS", "build_app", "main"]

COMMANDS = {
    "study": ("study:study", "Run a small study of every kind, and write report.html."),
    "ask": ("ask:ask", "Answer questions about files or a chat, showing the evidence by round."),
    "theorem": ("theorem:theorem", "Check Theorem 1 and its repairs on the toy memory."),
    "heads": ("heads:heads", "Profile attention heads, and write a head file."),
    "compare-heads": ("heads:compare_heads", "Compare two head files."),
    "probe": ("evaluate:probe", "Measure alignment to the answer by round and layer."),
    "eval": ("evaluate:evaluate", "Compare methods on a question set, or run a TOML file."),
    "report": ("report:report", "Summarise runs with intervals. Needs no model."),
    "predict": ("predict:predict", "Fit the slot model and its baselines, and predict other lengths."),
    "score-predictions": ("predict:score_predictions", "Compare those predictions with a later run."),
    "figures": ("figures:figures", "Draw the figures of the findings, or of your runs. Needs no model."),
    "bench": ("bench:bench", "Compare time and memory with Hugging Face generate."),
    "selfcheck": ("selfcheck:selfcheck", "Check the engine on this device, with no download."),
}
"""By command name: its function, as `module:name` in this package, and its help text."""

_FULL_COLLECTION_THRESHOLD = 100
"""The collections of the middle generation before a full one. The young generations are collected as often as usual."""


def build_app() -> App:
    """Build the cyclopts application, without importing any command's module."""
    app = App(
        name="recontext",
        help="Study why evidence replay helps language models.",
        version=lambda: version("recontext-lab"),
        result_action="return_value",
        suppress_keyboard_interrupt=False,
    )
    for order, (name, (target, description)) in enumerate(COMMANDS.items()):
        app.command(f"experiments.cli.{target}", name=name, help=description, sort_key=order)
    return app


def _reduce_full_collections() -> None:
    """Avoid garbage collections that traverse the objects of torch and transformers while they are imported."""
    young_threshold, middle_threshold, _ = gc.get_threshold()
    gc.set_threshold(young_threshold, middle_threshold, _FULL_COLLECTION_THRESHOLD)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command in `arguments`, by default `sys.argv`. Input and I/O errors exit with a one-line message."""
    if arguments is None:  # The command owns the process.
        _reduce_full_collections()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a pipe on Windows cannot encode every character
    try:
        build_app()(arguments)
    except InputError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        print("\nInterrupted. Rerun the command to resume.", file=sys.stderr)
        sys.exit(130)
    except BrokenPipeError:
        # Otherwise Python raises the error again when it flushes stdout at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except OSError as error:
        sys.exit(f"Error: {error}")
