"""`recontext heads` and `compare-heads`: the item split, extending a run, and the output."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from experiments.data import Task, open_task
from experiments.head_profiling.pipeline import split_items
from recontext import Backbone, Document, HeadSet
from recontext.method.head_profiling import build_head_set
from tests.experiments.run_factories import read_records, write_questions
from tests.helpers import tiny_models


@pytest.fixture
def heads(cli, tiny_model_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model_flags = ["--model", tiny_model_directory, "--dtype", "float32"]
    common = ["heads", *model_flags, "--data", "builtin:needle", "--length", 120]
    return lambda out, *arguments, limit=3: cli(*common, "--limit", limit, "--size", 3, "--out", out, *arguments)


@pytest.mark.parametrize(
    ("document_count", "questions_per_document", "held_out_count"), [(1, 9, 3), (9, 1, 3), (4, 3, 3), (2, 5, 5)]
)
def test_split_items_holds_out_one_third_at_document_boundary(
    tmp_path, document_count, questions_per_document, held_out_count
):
    task = Task(str(write_questions(tmp_path / "q.jsonl", document_count, questions_per_document, sentence_count=9)))
    (profiled_ids, held_out_ids), dataset = split_items(task, len), open_task(task)
    assert sorted(profiled_ids + held_out_ids) == sorted(dataset.ids) and len(held_out_ids) == held_out_count
    profiled_contexts, held_out_contexts = (
        {item.context for item in dataset.items(len, ids)} for ids in (profiled_ids, held_out_ids)
    )
    assert profiled_contexts.isdisjoint(held_out_contexts) == (document_count > 1)


def test_heads_with_higher_limit_reuses_scores_and_matches_new_run(heads):
    heads("extended.json")
    original_records = Path("extended.json.run/records-0-of-1.jsonl").read_text()
    heads("extended.json", limit=6)
    heads("clean.json", limit=6)
    assert Path("extended.json.run/records-0-of-1.jsonl").read_text().startswith(original_records)
    assert sum(record.name == "heads" for record in read_records("extended.json.run")) == 6
    extended, expected = HeadSet.load("extended.json"), HeadSet.load("clean.json")
    assert extended == expected and {row["n"] for row in extended.details["held_out"]} == {2}


def test_heads_replaces_only_head_file_of_same_run(heads):
    heads("heads.json")
    heads("heads.json", "--score", "recall")
    assert HeadSet.load("heads.json").score == "recall/last"
    HeadSet("another model", [(0, 0)], "qr", "unrelated").save("unrelated.json")
    write_questions(Path("q.jsonl"))
    for target in ("unrelated.json", "q.jsonl", "heads.json.run/records-0-of-1.jsonl", "heads.json.run/run.json"):
        original_bytes = Path(target).read_bytes()
        with pytest.raises(SystemExit, match="Choose another name"):
            heads(target, "--run", "heads.json.run")
        assert Path(target).read_bytes() == original_bytes


def test_heads_runs_backward_pass_only_for_causal_score(heads, monkeypatch):
    calls, compute_attribution = [], Document.attribution
    monkeypatch.setattr(
        Document, "attribution", lambda *args, **kw: calls.append(1) or compute_attribution(*args, **kw)
    )
    heads("added.json")
    assert not calls
    heads("added.json", "--score", "causal")
    heads("direct.json", "--score", "causal")
    assert len(calls) == 6
    added, direct = HeadSet.load("added.json"), HeadSet.load("direct.json")
    assert added.scores == direct.scores and added.details["held_out"] == direct.details["held_out"]
    heads("direct.json", limit=4)  # A run that began with the causal score resumes under any --score.
    assert all("causal" in record.arrays for record in read_records("direct.json.run") if record.name == "heads")


def test_heads_rejects_cue_for_retrieval_score(heads):
    with pytest.raises(SystemExit, match="takes no --cue"):
        heads("heads.json", "--score", "retrieval", "--cue", "last")


def test_heads_with_thinking_omits_causal_score(heads):
    heads("heads.json", "--thinking")
    assert {"qr", "causal"} & {row["score"] for row in HeadSet.load("heads.json").details["held_out"]} == {"qr"}
    with pytest.raises(SystemExit, match="thinking off"):
        heads("other.json", "--thinking", "--score", "causal")


@pytest.mark.parametrize(
    ("first", "second", "is_different"),
    [
        ("current", "released", False),
        ("released", "current", False),
        ("current", "current", False),
        ("current", "edited", True),
    ],
)
def test_compare_heads_matches_released_fingerprint_of_model_with_buffers(cli, tmp_path, first, second, is_different):
    def build_file_content(backbone):
        scores = np.random.default_rng(0).random((backbone.cfg.n_layers, backbone.cfg.n_heads))
        return build_head_set(backbone, scores, 2, score="qr/last", data="builtin", seed=0)

    backbone = tiny_models.get_backbone("gemma4-shared")
    edited_model = tiny_models.build_model("gemma4-shared")
    edited_model.model.layers[0].layer_scalar.fill_(0.5)
    current = build_file_content(backbone)
    head_sets = {
        "current": current,
        "released": replace(current, fingerprint=backbone.get_state_snapshot().parameter_fingerprint, details={}),
        "edited": build_file_content(Backbone(edited_model, tiny_models.build_tokenizer())),
    }
    assert len({head_set.fingerprint for head_set in head_sets.values()}) == 3
    for name, head_set in head_sets.items():
        head_set.save(tmp_path / name)
    assert ("different models" in cli("compare-heads", tmp_path / first, tmp_path / second)) == is_different
