"""`heads`, `probe` and `study`, on a tiny model."""

import numpy as np
import pytest

from experiments.head_profiling.pipeline import compute_mean_tables
from experiments.store import read_run
from recontext import HeadSet
from recontext.method.head_profiling import select_top_heads
from tests.helpers import tiny_models


def test_heads_writes_file_that_only_its_model_accepts(cli, tiny_model_directory, tmp_path):
    first_path, second_path, note_path = tmp_path / "first.json", tmp_path / "second.json", tmp_path / "note.txt"
    common = ["--model", tiny_model_directory, "--limit", 6, "--length", 300, "--size", 4, "--run", tmp_path / "run"]
    common += ["--data", "builtin:needle", "--also", "builtin:twohop"]
    stdout = cli("heads", *common, "--out", first_path)
    assert all(
        phrase in stdout for phrase in ("upper half", "random", "halves of the data", "needle and twohop", "shorter")
    )
    head_set = HeadSet.load(first_path)
    records = [record for record in read_run(tmp_path / "run").records() if record.name == "heads"]
    profiled = [record for record in records if int(record.item[-1]) < 4]
    assert (len(profiled), len(records), {row["n"] for row in head_set.details["held_out"]}) == (8, 12, {4})
    assert head_set.heads == select_top_heads(compute_mean_tables(profiled)["qr/last"], 4)
    assert (head_set.model, head_set.score, head_set.seed) == (tiny_model_directory, "qr/last", 0)

    cli("heads", *common, "--out", second_path, "--score", "recall", "--cue", "question")
    shared_count = len(set(head_set.heads) & set(HeadSet.load(second_path).heads))
    assert f"Shared ({shared_count} of 4 and 4)" in cli("compare-heads", first_path, second_path)

    note_path.write_text("Rain fell. Greta rang the bell.")
    assert "Round 1" in cli(
        "ask", note_path, "Who?", "--heads", first_path, "--recipe", "focused", "--model", tiny_model_directory
    )
    with pytest.raises(SystemExit, match="made for the weights of"):
        cli(
            "ask",
            note_path,
            "Who?",
            "--heads",
            first_path,
            "--model",
            tiny_models.save_model(tmp_path / "other", "qwen3"),
        )
    with pytest.raises(SystemExit, match="is not replaced"):
        cli("heads", *common, "--out", note_path)
    assert note_path.read_text().startswith("Rain")


def test_probe_records_every_round_and_layer(cli, tiny_model_directory, tmp_path):
    probes = "alignment,copies,assumptions,concentration,causal"
    arguments = ["--limit", 2, "--length", 300, "--rounds", 3, "--probes", probes, "--out", tmp_path]
    assert "rises_every_round" in cli("probe", "--model", tiny_model_directory, *arguments)
    records = {record["method"]: record for record in read_run(tmp_path).records()}
    assert len(records) == 8 and not any("error" in record for record in records.values())
    assert {np.shape(values) for values in records["alignment gold"]["arrays"].values()} == {(4, 3)}


def test_study_writes_report_and_backs_up_unmarked_page(cli, tiny_model_directory, tmp_path, monkeypatch):
    import toy_memory

    verdicts = toy_memory.verdicts
    monkeypatch.setattr(toy_memory, "verdicts", lambda: verdicts(cases=50))
    command = ("study", "--model", tiny_model_directory, "--limit", 3, "--length", 300, "--out", tmp_path)
    stdout = " ".join(cli(*command).split())
    assert "3 questions (Built-in tasks) over 1 document" in stdout and "report.html" in stdout
    assert "Whether ReContext does better than random sentences of the same length is unsettled" in stdout
    assert (
        "Why replay works on" in stdout
        and "duplicate Cached copy" in stdout
        and "(n = 3). Its parts are format" in stdout
    )
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert page.count("<figure") >= 4 and "printed-hypothesis" in page and 'src="http' not in page
    tables = [record.arrays for record in read_run(tmp_path).records() if record.method == "head scores"]
    assert len(tables) == 3 and all("qr/last" in arrays and "causal" not in arrays for arrays in tables)
    records = [record for record in read_run(tmp_path).records() if record.method == "gold"]
    for texts in (record.texts for record in records):
        assert texts["replayed"] == [[[sentence, True] for sentence in texts["gold"]]]
        assert texts["answers"][0] in " ".join(texts["gold"])
    assert len(records) == 3 and any(f"<strong>{record.texts['question']}" in page for record in records)

    (tmp_path / "report.html").write_text("A page without a marker.")
    monkeypatch.setattr("experiments.page.write_report", lambda path, *_, **__: path.write_text("The new page."))
    cli(*command)
    assert (tmp_path / "report-backup-1.html").read_text() == "A page without a marker."
