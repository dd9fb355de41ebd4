"""Write the manual's Markdown: docs/, the CLI reference, and a page for each file outside docs/ that is linked."""

import json
import os
import re
import shutil
from pathlib import Path

from cyclopts.docs import generate_markdown_docs

from experiments.cli import build_app

CLI_PAGE = Path("reference/cli.md")
_FENCE = "````"  # longer than any fence in the text that it encloses
_CODE_OR_LINK = re.compile(
    r"^(?P<fence>`{3,}).*?^(?P=fence)|`[^`\n]+`|\]\((?P<path>[^\s():#]+)(?P<anchor>#[^\s)]*)?\)",
    re.DOTALL | re.MULTILINE,
)
"""Matches a relative link's target. Code is matched too, so that a link inside it is skipped."""


def write_pages(root: Path, output_directory: Path) -> None:
    """Write the pages of the repository `root` to `output_directory`, with links that stay inside it.

    Raises:
        FileNotFoundError: If a page links to a file outside docs/ that is not in `root`.
    """
    root = root.resolve()
    shutil.copytree(root / "docs", output_directory)
    pending_sources = set((root / "docs").rglob("*.md"))
    written_sources = set()
    while pending_sources:
        source = pending_sources.pop()
        page_path = _get_page_path(source, root)
        text = _convert_to_markdown(source)
        if page_path == CLI_PAGE:
            text += "\n" + _generate_cli_reference()
        text, external_targets = _rewrite_links(text, source, root)
        (output_directory / page_path).parent.mkdir(parents=True, exist_ok=True)
        (output_directory / page_path).write_text(text, encoding="utf-8")
        written_sources.add(source)
        pending_sources |= external_targets - written_sources


def _generate_cli_reference() -> str:
    return generate_markdown_docs(build_app(), heading_level=2, generate_toc=False, no_root_title=True)


def _get_page_path(source: Path, root: Path) -> Path:
    """Return the path of the page for the file or directory `source`, relative to the output directory."""
    if source.is_relative_to(root / "docs"):
        return source.relative_to(root / "docs")
    path = "repository" / source.relative_to(root)
    return path if path.suffix == ".md" else path.with_name(f"{path.name}.md")


def _rewrite_links(text: str, source: Path, root: Path) -> tuple[str, set[Path]]:
    """Point the links in `text`, the Markdown of `source`, at pages. Also return their targets outside docs/."""
    external_targets = set()
    page_directory = _get_page_path(source, root).parent

    def rewrite_link(match: re.Match[str]) -> str:
        if not match["path"]:
            return match[0]
        target = (source.parent / match["path"]).resolve()
        if not target.is_relative_to(root / "docs"):
            if not (target.is_relative_to(root) and target.exists()):
                raise FileNotFoundError(f"{source} links to {match['path']}, which is not in the repository.")
            external_targets.add(target)
        relative_path = Path(os.path.relpath(_get_page_path(target, root), page_directory))
        return f"]({relative_path.as_posix()}{match['anchor'] or ''})"

    return _CODE_OR_LINK.sub(rewrite_link, text), external_targets


def _convert_to_markdown(source: Path) -> str:
    """Return a page that shows `source`: a directory, a notebook, a Markdown file or another text file."""
    if source.is_dir():
        entries = "".join(f"- `{path.name}`\n" for path in sorted(source.iterdir()))
        return f"# `{source.name}/`\n\nThis directory of the repository holds:\n\n{entries}"
    text = source.read_text(encoding="utf-8")
    if source.suffix == ".md":
        return text
    if source.suffix == ".ipynb":
        cells = "\n\n".join(map(_format_cell, json.loads(text)["cells"]))
        return f"{cells}\n\nTo run this notebook, open `{source.parent.name}/{source.name}` in the repository.\n"
    return f"# `{source.name}`\n\n{_format_code(text, source.suffix.removeprefix('.'))}\n"


def _format_cell(cell: dict) -> str:
    """Return the Markdown of a notebook's `cell`, with its stored text and PNG outputs."""
    source = "".join(cell["source"])
    if cell["cell_type"] != "code":
        return source
    blocks = [_format_code(source, "python")]
    for output in cell["outputs"]:
        data = output.get("data", {})
        if "image/png" in data:
            blocks.append(f"![The cell's figure](data:image/png;base64,{''.join(data['image/png']).strip()})")
        elif text := "".join(output.get("text", data.get("text/plain", ""))):
            blocks.append(_format_code(text, "text"))
    return "\n\n".join(blocks)


def _format_code(code: str, language: str) -> str:
    return f"{_FENCE}{language}\n{code.rstrip()}\n{_FENCE}"
