"""Reads and runs the Python examples of the README, the docs and the notebooks, current and released."""

import ast
import json
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
RELEASED_EXAMPLES_DIRECTORY = ROOT / "tests" / "fixtures" / "released_examples"


def read_code_blocks(path, language):
    """Return the fenced blocks of `language` in the Markdown file `path`."""
    return re.findall(rf"^```{language}\n(.*?)^```", path.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def read_current_example(page):
    """Return the Python code of `page`, a Markdown file or a notebook relative to the root. It is empty if removed."""
    path = ROOT / page
    if not path.exists():
        return ""
    if path.suffix == ".ipynb":
        cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
        return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    return "\n".join(read_code_blocks(path, "python"))


def read_released_examples():
    """Return the Python code of each release's pages, by `(release, page)`."""
    examples = {}
    for path in sorted(RELEASED_EXAMPLES_DIRECTORY.glob("*.md")):
        pages = re.findall(r"^## (\S+)$", path.read_text(encoding="utf-8"), re.MULTILINE)
        for page, code in zip(pages, read_code_blocks(path, "python"), strict=True):
            examples[path.stem, page] = code
    return examples


def normalise_code(code):
    """Return `code` without comments and formatting, for comparison."""
    return ast.unparse(ast.parse(code))


def create_input_files(code, cli, model_directory):
    """Create the files that the example `code` reads, in the working directory."""
    Path("questions.csv").write_text(
        "question,answer,context\nWhere?,Oslo,Rain fell. It was in Oslo.\nWho?,Greta,Greta rang. Snow fell.\n"
    )
    if "runs/nq" in code:
        cli("eval", "--model", model_directory, "--data", "questions.csv", "--methods", "vanilla", "--out", "runs/nq")
    if "paper_figs/results" in code:
        Path("paper_figs").mkdir()
        Path("paper_figs/results").symlink_to(ROOT / "paper_figs" / "results")


def run_example(code):
    """Execute `code`. Return its global variables, and the tuple of arguments of each `print` call."""
    print_calls = []
    variables = {"print": lambda *values: print_calls.append(values)}
    exec(code, variables)
    return variables, print_calls
