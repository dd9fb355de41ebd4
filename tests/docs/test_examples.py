"""The examples in the README and the docs run, with a tiny model substituted for the one that they name."""

import re
import shlex
import subprocess
import sys
import zipfile
from shutil import copytree, ignore_patterns

import pytest

from experiments.cli import build_app
from experiments.plan.plan import Plan
from tests.docs.released_example_checks import CHECKS
from tests.helpers import doc_examples, tiny_models
from tests.helpers.doc_examples import ROOT, read_code_blocks

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MODEL_PAGES = [
    "README.md",
    *(f"docs/{name}.md" for name in ("method", "engine", "experiments", "probes", "hooks", "interventions", "sweeps")),
]
RELEASED_CODE = set(map(doc_examples.normalise_code, doc_examples.read_released_examples().values()))


def read_example_unless_released(page):
    """Return the Python code of `page`. Skip the test if test_backward_compatibility.py runs identical code."""
    code = doc_examples.read_current_example(page)
    assert code, f"{page} has no Python example"
    if doc_examples.normalise_code(code) in RELEASED_CODE:
        pytest.skip("test_backward_compatibility.py runs the identical released example")
    return code


def read_commands(path):
    """Return the arguments of each `recontext` command in the shell blocks of `path`, except abbreviated ones."""
    lines = (line for block in read_code_blocks(path, "sh") for line in block.splitlines() if "..." not in line)
    matches = (re.search(r"(?:^|\| |\.venv/bin/)recontext (.*)", line) for line in lines)
    return [shlex.split(match[1], comments=True) for match in matches if match]


@pytest.mark.parametrize("page", MODEL_PAGES)
def test_python_example_runs_model(page, monkeypatch, tmp_path, request):
    code = read_example_unless_released(page)
    backbone = request.getfixturevalue("deep_backbone")
    monkeypatch.chdir(tmp_path)
    initial_count = backbone.token_layer_count
    doc_examples.run_example(code)
    assert backbone.token_layer_count > initial_count


@pytest.mark.parametrize("page", ["docs/data.md", "docs/runs.md"])
def test_python_example_on_files_gives_expected_results(page, cli, tiny_model_directory, monkeypatch, tmp_path):
    code = read_example_unless_released(page)
    monkeypatch.chdir(tmp_path)
    doc_examples.create_input_files(code, cli, tiny_model_directory)
    CHECKS[page](*doc_examples.run_example(code))


def test_figure_example_writes_pdf_and_prints_caption(monkeypatch, tmp_path):
    code = read_example_unless_released("docs/figures.md")
    monkeypatch.chdir(tmp_path)
    _, [(caption,)] = doc_examples.run_example(code)
    assert (tmp_path / "figure-1.pdf").read_bytes().startswith(b"%PDF")
    assert "n = 36" in caption


def test_documented_commands_parse():
    commands = [command for path in PAGES for command in read_commands(path)]
    assert len(commands) > 20
    for command in commands:
        build_app().parse_args(command, exit_on_error=False)


def test_readme_commands_produce_outputs(cli, tiny_model_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "book.txt").write_text(tiny_models.make_item().context)
    extra_flags = {
        "ask": ["--model", tiny_model_directory],
        "eval": ["--model", tiny_model_directory, "--limit", 2],
        "figures": ["--only", "gain-by-length"],
    }
    stdout_by_command = {}
    for command, *arguments in read_commands(ROOT / "README.md"):
        stdout_by_command[command] = cli(command, *arguments, *extra_flags.get(command, []))
    assert stdout_by_command["ask"].count("Question:") == 2
    assert "answer_logprob" in stdout_by_command["eval"]
    assert "recontext" in (tmp_path / "twohop.html").read_text()
    assert (tmp_path / "figures/gain-by-length.pdf").exists()


def test_toml_example_loads(tmp_path):
    (tmp_path / "sweep.toml").write_text(read_code_blocks(ROOT / "docs/experiments.md", "toml")[0])
    plan = Plan.load(tmp_path / "sweep.toml")
    assert (len(plan.build_model_specs()), len(plan.build_jobs())) == (3, 4)


@pytest.mark.parametrize("page_path", PAGES, ids=lambda path: path.name)
def test_link_targets_exist(page_path):
    links = re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page_path.read_text(encoding="utf-8"))
    for relative_path, anchor in links:
        target = page_path.parent / relative_path if relative_path else page_path
        assert target.exists(), relative_path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_wheel_contains_all_package_files(tmp_path):
    ignore = ignore_patterns(".*", "__pycache__", "*.egg-info", "runs", "build", "dist", "tests")
    source_directory = copytree(ROOT, tmp_path / "source", ignore=ignore)
    packages = [path.parent for path in source_directory.glob("*/__init__.py")]
    assert len(packages) == 5
    package_files = [path for package in packages for path in package.rglob("*") if path.is_file()]
    expected_names = {path.relative_to(source_directory).as_posix() for path in package_files}
    command = [sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, source_directory]
    subprocess.run(command, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert expected_names - set(wheel.namelist()) == set()
