"""The notebooks in examples/ run on a small pretrained model, and are stored in the intended state."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.conftest import SMOL

REPLAY_NOTEBOOK = Path(__file__).parents[2] / "examples" / "replay_and_hooks.ipynb"
TRACING_NOTEBOOK = REPLAY_NOTEBOOK.with_name("trace_an_answer.ipynb")
COPY_NOTEBOOK = REPLAY_NOTEBOOK.with_name("keys_or_values.ipynb")


def get_code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def get_outputs(notebook):
    return [output for cell in get_code_cells(notebook) for output in cell.outputs]


def get_stdout(notebook):
    return "".join(output.text for output in get_outputs(notebook) if output.get("name") == "stdout")


def execute_notebook(notebook, working_directory):
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": working_directory}}).execute()


def test_replay_notebook_is_stored_without_outputs():
    cells = get_code_cells(nbformat.read(REPLAY_NOTEBOOK, as_version=4))
    assert cells
    assert all(not cell.outputs and cell.execution_count is None for cell in cells)


@pytest.mark.pretrained
def test_replay_notebook_finds_evidence_and_applies_hooks(tmp_path):
    notebook = nbformat.read(REPLAY_NOTEBOOK, as_version=4)
    execute_notebook(notebook, tmp_path)
    stdout = get_stdout(notebook)
    assert re.search(r"round 1, .*Marta Quill", stdout)
    assert float(re.search(r"\(L1\): (\S+)", stdout)[1]) > 0
    assert "same as before: True" in stdout
    assert any(output.get("data", {}).get("text/html", "").startswith("<iframe") for output in get_outputs(notebook))


def test_tracing_notebook_is_stored_with_outputs_of_complete_run():
    notebook = nbformat.read(TRACING_NOTEBOOK, as_version=4)
    counts = [cell.execution_count for cell in get_code_cells(notebook)]
    assert counts == list(range(1, len(counts) + 1))
    assert re.match(r"16\d\d\d tokens", get_stdout(notebook))


@pytest.mark.pretrained
def test_tracing_notebook_attributes_answer_in_short_document(tmp_path):
    notebook = nbformat.read(TRACING_NOTEBOOK, as_version=4)
    first_cell = get_code_cells(notebook)[0]
    first_cell.source = re.sub(r"MODEL, TOKENS = .*", f'MODEL, TOKENS = "{SMOL}", 1600', first_cell.source)
    execute_notebook(notebook, tmp_path)
    stdout = get_stdout(notebook)
    assert re.match(r"1\d\d\d tokens", stdout)
    effect, blocked_effect = re.search(r"(\S+) +(\S+) +The bell of the Kelfenham museum", stdout).groups()
    assert float(effect) > 0 > float(blocked_effect)


def test_copy_notebook_is_short_and_cites_its_stored_outputs():
    notebook = nbformat.read(COPY_NOTEBOOK, as_version=4)
    assert sum(bool(line) for cell in get_code_cells(notebook) for line in cell.source.splitlines()) < 20
    cited_numbers = re.findall(r"\d\.\d\d", notebook.cells[-1].source)
    assert cited_numbers and all(number in get_stdout(notebook) for number in cited_numbers)


@pytest.mark.pretrained
def test_copy_notebook_compares_six_copies_in_short_document(tmp_path):
    notebook = nbformat.read(COPY_NOTEBOOK, as_version=4)
    first_cell = get_code_cells(notebook)[0]
    first_cell.source = re.sub(r"QUESTION_COUNT = .*", f'QUESTION_COUNT = "{SMOL}", 5, 3', first_cell.source)
    execute_notebook(notebook, tmp_path)
    gains = [float(gain) for gain in re.findall(r"values \w+ +(\S+) \[", get_stdout(notebook))]
    assert len(set(gains)) > 1 and len(gains) == 6 and gains[-1] > 0
