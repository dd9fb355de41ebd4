"""A run directory of the previous release opens in full, and resumes with the settings that it was started with.

The fixture's `run` is what commit 15ded27 wrote for `recontext eval plan.toml --out run`, on the tiny model. Its
answers are longer than that release's limit of 20 tokens, and its pools are cut by that release's default budget.
"""

import json
import shutil
from pathlib import Path

import pytest

from experiments.store import read_run
from experiments.summary import summarise
from recontext import Backbone
from tests.experiments.run_factories import read_file_bytes, read_metrics, read_records

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format_2"
RECORDS = Path("run/records-0-of-1.jsonl")
RELEASED_LINES = (FIXTURE / RECORDS).read_text().splitlines(keepends=True)
RELEASED_RECORDS = [json.loads(line) for line in RELEASED_LINES]
QUOTED_ITEM = next(row["item"] for row in RELEASED_RECORDS if row["texts"]["answers"] == ['"Harbour Lights"'])
LABEL_COUNT = 8


@pytest.fixture
def resume(cli, tiny_model_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    shutil.copytree(tiny_model_directory, "tiny")
    return lambda *arguments, out="run": cli("eval", "plan.toml", "--out", out, *arguments)


def write_records(rows):
    RECORDS.write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_run_opens_with_all_its_records():
    assert [dict(record) for record in read_records(FIXTURE / "run")] == RELEASED_RECORDS
    assert len(RELEASED_RECORDS) == 4 * LABEL_COUNT and summarise(FIXTURE / "run").complete


def test_interrupted_run_finishes_with_the_released_results(resume):
    write_records(row for row in RELEASED_RECORDS if row["item"] == RELEASED_RECORDS[0]["item"])
    first_lines = RECORDS.read_text()
    resume()
    assert RECORDS.read_text().startswith(first_lines) and summarise("run").complete
    resumed = {(record.item, record.method): record for record in read_records("run")}
    for row in RELEASED_RECORDS:
        record = resumed[row["item"], row["method"]]
        assert (record.output, record.evidence, record.options) == tuple(
            row.get(name, default) for name, default in (("output", None), ("evidence", None), ("options", {}))
        )
        for name in row["metrics"].keys() - {"seconds"} if row["item"] != QUOTED_ITEM else ():
            assert record.metrics[name] == pytest.approx(row["metrics"][name], abs=1e-3), (record.key, name)


def test_extended_run_keeps_its_original_defaults(resume):
    methods = ["--methods", "vanilla,recontext"]
    resume(*methods)
    resume(*methods, "--limit", 5)
    resume(*methods, "--skip", 4, out="new")
    last_item = read_records("run")[-1].item
    old, new = (
        {record.method: record for record in read_records(directory) if record.item == last_item}
        for directory in ("run", "new")
    )
    assert old["recontext"].metrics["replay_tokens"] <= 2048 // 8 < new["recontext"].metrics["replay_tokens"]
    assert len(old["vanilla"].output) < len(new["vanilla"].output)


@pytest.mark.parametrize("shard_file", ["records-0-of-1.jsonl", "records-1-of-2.jsonl"])
def test_only_records_that_a_corrected_fault_affects_are_measured_again(resume, shard_file):
    first = RELEASED_RECORDS[0]
    write_records([first | {"metrics": first["metrics"] | {"exact_match": 1.0}}, *RELEASED_RECORDS[1:]])
    RECORDS.rename(RECORDS.with_name(shard_file))
    before = read_metrics("run")
    resume()
    replaced = {(record.item, record.method) for record in read_records("run") if record.revision}
    expected = {(row["item"], row["method"]) for row in RELEASED_RECORDS if row["item"] == QUOTED_ITEM}
    assert replaced == expected | {(first["item"], first["method"])}
    after = read_metrics("run")
    assert after[first["item"], first["method"], "exact_match"] == 0
    assert after[QUOTED_ITEM, "vanilla", "answer_logprob"] != before[QUOTED_ITEM, "vanilla", "answer_logprob"]
    finished = read_file_bytes(Path("run"))
    resume()
    assert read_file_bytes(Path("run")) == finished


def test_report_counts_outdated_log_probabilities_until_the_run_is_resumed(resume, cli):
    assert f"{LABEL_COUNT} record(s) of 1 question(s) may have wrong log-probabilities" in cli("report", "run")
    resume()
    assert "may have wrong" not in cli("report", "run")


def test_report_has_no_outdated_scores_if_the_reply_opens_no_quotation(resume, cli):
    manifest = Path("run/run.json")
    manifest.write_text(manifest.read_text().replace('The answer is \\"', "Answer:"))
    assert "may have wrong" not in cli("report", "run")


def test_run_is_compared_with_a_new_run_of_the_same_model(resume):
    resume("--methods", "header", "--answer-style", "short", out="new")
    assert {"header", "vanilla"} <= {row.method for row in summarise("run", "new").rows}


def test_torch_hook_missing_from_the_stored_pin_is_rejected(resume, monkeypatch):
    backbone = Backbone.load("tiny", dtype="float32")
    backbone.model.model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: 5 * output)
    monkeypatch.setattr(Backbone, "load", lambda **spec: backbone)
    with pytest.raises(SystemExit, match="buffers or hooks have changed"):
        resume("--limit", 5)
    assert read_file_bytes(Path("run")) == read_file_bytes(FIXTURE / "run")


def test_bytecode_pins_become_source_pins(resume):
    resume()
    assert read_run("run").manifest.pinned.get_options("questions")["mine:measure_logits"]["code"].startswith("source:")


@pytest.mark.parametrize(("old", "new"), [(".max()", ".min()"), ("[len(", "[-len(")], ids=["probe", "selector"])
def test_edited_measure_with_a_bytecode_pin_is_rejected(resume, old, new):
    Path("mine.py").write_text(Path("mine.py").read_text().replace(old, new))
    with pytest.raises(SystemExit, match="code has changed: for mine:"):
        resume("--limit", 5)
    assert read_file_bytes(Path("run")) == read_file_bytes(FIXTURE / "run")
