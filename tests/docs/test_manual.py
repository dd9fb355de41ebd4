"""The manual's build is strict, and its pages read the same on the site as on a git host."""

import html
import json
import re
import shutil
import subprocess
import sys
import tomllib

import markdown
import pytest
from markdown_it import MarkdownIt

from experiments.cli import COMMANDS
from tests.helpers.doc_examples import ROOT
from tests.paper_figs.browser import launch_chromium
from tools.build_manual import build_manual
from tools.manual_pages import write_pages

CONFIG_TEXT = (ROOT / "zensical.toml").read_text(encoding="utf-8")
PAGES = sorted((ROOT / "docs").rglob("*.md"))


def write_files(root, texts_by_path):
    for path, text in texts_by_path.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text, encoding="utf-8")


def build_small_manual(root, home_text):
    """Build a manual with the project's settings, a home page of `home_text`, and one other page."""
    config_text = re.sub(r"^nav = \[.*?^\]", "", CONFIG_TEXT, flags=re.DOTALL | re.MULTILINE)
    write_files(
        root, {"zensical.toml": config_text, "docs/index.md": home_text, "docs/mill.md": "# Mill\n\nWaterwheel"}
    )
    shutil.copytree(ROOT / "docs" / "assets", root / "docs" / "assets")
    return build_manual(root)


def extract_words(html_text):
    return re.findall(r"\S+", html.unescape(re.sub(r"<[^>]*>", " ", html_text)))


def test_navigation_lists_every_page():
    listed_paths = set(re.findall(r'"([^"]+\.md)"', CONFIG_TEXT))
    assert {path.relative_to(ROOT / "docs").as_posix() for path in PAGES} - listed_paths == set()


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_site_and_git_host_show_same_words(path):
    """The site's parser drops `<x, y>` as a tag, and needs a blank line before a list. CommonMark does neither."""
    extensions = set(tomllib.loads(CONFIG_TEXT)["project"]["markdown_extensions"]) - {"toc", "pymdownx"}
    text = path.read_text(encoding="utf-8")
    site_html = markdown.markdown(text, extensions=[*extensions, "fenced_code"])
    assert extract_words(site_html) == extract_words(MarkdownIt().enable("table").render(text))


def test_files_outside_docs_become_pages(tmp_path):
    cell = {"cell_type": "code", "source": ["print(6 * 7)"], "outputs": [{"text": ["42\n"]}]}
    links = (
        "[a](../../CHANGELOG.md#new) [b](../../studies) [c](../../demo.ipynb) `f[0](../x)` [d](https://example.org/a)"
    )
    files = {
        "docs/guides/page.md": links,
        "CHANGELOG.md": "# New\n\n[back](docs/guides/page.md) [study](studies/a.toml)",
        "studies/a.toml": "seed = 0",
        "demo.ipynb": json.dumps({"cells": [cell]}),
    }
    write_files(tmp_path, files)
    write_pages(tmp_path, tmp_path / "out")
    pages = {path.relative_to(tmp_path / "out").as_posix(): path.read_text() for path in tmp_path.glob("out/**/*.md")}
    assert pages["guides/page.md"] == (
        "[a](../repository/CHANGELOG.md#new) [b](../repository/studies.md) [c](../repository/demo.ipynb.md) "
        "`f[0](../x)` [d](https://example.org/a)"
    )
    assert pages["repository/CHANGELOG.md"].endswith("[back](../guides/page.md) [study](studies/a.toml.md)")
    assert "seed = 0" in pages["repository/studies/a.toml.md"]
    assert "a.toml" in pages["repository/studies.md"]
    assert "print(6 * 7)" in pages["repository/demo.ipynb.md"] and "42" in pages["repository/demo.ipynb.md"]


def test_cli_reference_has_every_command_without_importing_torch(tmp_path):
    write_files(tmp_path, {"docs/reference/cli.md": "# Command line\n"})
    code = (
        "import sys, pathlib; from tools.manual_pages import write_pages; root = pathlib.Path(sys.argv[1]);"
        "write_pages(root, root / 'out'); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], cwd=ROOT, check=True)
    text = (tmp_path / "out/reference/cli.md").read_text(encoding="utf-8")
    assert re.findall(r"^## recontext (\S+)", text, re.MULTILINE) == list(COMMANDS)
    assert "--slurm.partition" in text


@pytest.mark.parametrize(
    ("target", "error_type"),
    [
        ("missing.md", subprocess.CalledProcessError),
        ("mill.md#missing", subprocess.CalledProcessError),
        ("../missing.toml", FileNotFoundError),
    ],
)
def test_broken_link_fails_build(tmp_path, target, error_type):
    with pytest.raises(error_type):
        build_small_manual(tmp_path, f"# Home\n\n[link]({target})")


def test_search_works_offline_from_file_system(tmp_path):
    home_path = build_small_manual(tmp_path, "# Home\n\n[link](mill.md#mill)")
    with launch_chromium(allowed_directory=home_path.parent) as open_page:
        page = open_page(home_path)
        page.locator(".md-search__button").click()
        page.keyboard.type("waterwheel")
        page.locator("a", has_text="Waterwheel").click()
        page.wait_for_url("**/mill.html*")
