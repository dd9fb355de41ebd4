"""Failures that are known in advance are reported before the prefill, and by --dry-run."""

import json
from dataclasses import replace

import pytest

from experiments.data import Dataset
from experiments.execution.preflight import find_refusals
from experiments.measuring import measure_items
from experiments.plan.catalogue import build_measures
from experiments.plan.plan import Plan
from recontext import Backbone, Document, InputError
from recontext.engine import prefix_state
from tests.experiments.reference_generation import ITEM
from tests.experiments.run_factories import read_records, write_questions
from tests.helpers import tiny_models


@pytest.fixture
def prefill_lengths(monkeypatch):
    """The token count of each non-empty prefill."""
    lengths, prefill = [], prefix_state.prefill_prefix

    def record_prefill(model, ids, *args, **kwargs):
        lengths.extend([len(ids)] if ids else [])
        return prefill(model, ids, *args, **kwargs)

    monkeypatch.setattr(prefix_state, "prefill_prefix", record_prefill)
    return lengths


@pytest.fixture
def model_flags(tiny_model_directory):
    return "--model", tiny_model_directory, "--dtype", "float32"


def create_document(free_tokens, item=ITEM):
    """Create a document whose window has `free_tokens` after the prompt."""
    prompt_tokens = len(Document(tiny_models.get_backbone(), item.context).token_ids(item.question))
    backbone = Backbone(
        tiny_models.build_model(max_position_embeddings=prompt_tokens + free_tokens), tiny_models.build_tokenizer()
    )
    return Document(backbone, item.context)


def test_packed_document_near_the_window_runs_with_default_settings(cli, model_flags, tmp_path):
    flags = "eval", *model_flags, "--pack", "--length", 1800, "--limit", 2, "--heads", "0-1,1-0"
    assert "The data is valid" in cli(*flags, "--dry-run")
    cli(*flags, "--out", tmp_path)
    replayed = [record for record in read_records(tmp_path) if record.method == "recontext"]
    assert len(replayed) == 2 and not any(record.failed for record in replayed)
    assert all(record.metrics["replay_tokens"] > 0 for record in replayed)


def test_dry_run_rejects_a_document_past_the_window(cli, model_flags, tmp_path):
    rows = [{"context": f"Greta rang bell {index}.", "question": "Who?", "answers": ["Greta"]} for index in range(30)]
    rows[-1]["context"] += " Rain fell all day." * 2000
    (tmp_path / "q.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with pytest.raises(SystemExit, match=r"1 record\(s\) would fail.\n.*vanilla: 1 item.*window is 2048"):
        cli("eval", *model_flags, "--data", tmp_path / "q.jsonl", "--methods", "vanilla", "--dry-run")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("eval --length 1000 --pool-tokens 1500", "recontext: 2 item.*1500 for the pool"),
        ("eval --length 1000 --max-new-tokens 1500 --methods dysco", "1500 for the answer"),
        ("eval --length 3000000 --pack", "length is 3000000 tokens, and the model's window is 2048"),
        ("eval --length 300 --heads 9-0", "Head 9-0 is out of range"),
        ("eval --length 300 --cue-window 500", "cue_window is 500"),
        ("probe --length 1000 --pool-tokens 1500 --probes alignment", "1500 for the pool"),
        ("probe --length 300 --max-new-tokens 5", "max_new_tokens = 5 would change nothing"),
    ],
)
def test_dry_run_reports_the_cause(cli, model_flags, arguments, message):
    with pytest.raises(SystemExit, match=message):
        cli(*arguments.split(), *model_flags, "--limit", 2, "--dry-run")


def test_dry_run_uses_the_published_window_of_a_model_that_is_not_downloaded(cli, monkeypatch):
    monkeypatch.setattr("experiments.bench.window_check.try_to_load_from_cache", lambda *_, **__: None)
    with pytest.raises(SystemExit, match="window is 40960"):
        cli("eval", "--model", "Qwen/Qwen3-4B", "--length", 100_000, "--limit", 1, "--dry-run")


@pytest.mark.parametrize(
    ("methods", "probes"),
    [
        (["header"], []),
        (["recontext"], []),
        ([{"name": "reread", "repeats": 3}], []),
        (["selfelicit"], []),
        ([], ["copies"]),
        ([], ["theorem"]),
        ([], ["dilution"]),
        ([], ["causal"]),
        ([], ["alignment"]),
    ],
    ids=str,
)
def test_measure_that_lengthens_the_prompt_is_rejected_in_advance(methods, probes):
    document, item = create_document(free_tokens=8), replace(ITEM, answers=("a",))
    assert not find_refusals(document, item, build_measures(["vanilla"]))
    (measure,) = build_measures(methods, probes)
    errors = find_refusals(document, item, [measure])
    assert list(errors) == measure.labels and all("window" in message for message in errors.values())
    assert not find_refusals(create_document(free_tokens=1000), item, [measure])


def test_selfelicit_marks_the_best_sentences_that_fit_the_window():
    item = replace(ITEM, answers=("a",))
    measures = build_measures([{"name": "selfelicit", "threshold": 0.0}])
    sentence_count = len(create_document(0).prompt.candidates(128).spans)
    (unlimited,) = measure_items(create_document(free_tokens=2000), [item], measures)
    (limited,) = measure_items(create_document(free_tokens=120), [item], measures)
    assert "over_budget" not in unlimited.tags
    assert not limited.failed and 0 < limited.tags["over_budget"] < sentence_count - 1


def test_dilution_skips_only_the_pools_that_exceed_the_window():
    measures = build_measures([], [{"name": "dilution", "heads": "0-1", "distractors": [0, 8], "controls": []}])
    records = list(measure_items(create_document(free_tokens=70), [ITEM], measures))
    assert not any(record.failed for record in records)
    skipped = {record.method: record.tags["skipped"] for record in records if "skipped" in record.tags}
    assert skipped == dict.fromkeys(measures[0].labels[2:], "pool exceeds the window") and len(skipped) == 2


def test_gold_answer_past_the_window_is_rejected_before_the_prefill(prefill_lengths):
    document, item = create_document(free_tokens=8), replace(ITEM, answers=("Zyxwv " * 10,))
    prefill_lengths.clear()
    results = measure_items(document, [item], build_measures(["vanilla", "reread"]))
    assert all("window" in record.error for record in results) and not prefill_lengths


def test_pool_that_fills_the_window_reserves_tokens_for_wrong_answers():
    item = replace(ITEM, answers=("A",), max_new_tokens=1)
    methods = [{"name": "recontext", "top_k": 0, "top_p": 1.0, "heads": "0-1", "label": "recontext"}, "random"]
    results = measure_items(create_document(150, item), [item], build_measures(methods))
    assert results[0].tags["over_budget"] > 0 and "over_budget" not in results[1].tags
    assert all(record.metrics["answer_margin"] is not None for record in results)


def test_gold_counts_the_sentences_that_exceed_the_budget():
    document = Document(tiny_models.get_backbone(), ITEM.context)
    item = replace(ITEM, evidence=tuple(document.prompt.candidates(128).spans[:8]))
    methods = [
        {"name": "gold", "pool_tokens": 70, "label": "unmatched"},
        {"name": "recontext", "pool_tokens": 70, "heads": "0-1", "label": "recontext"},
        {"name": "gold", "match": "recontext", "label": "matched"},
    ]
    probes = [{"name": "causal", "pool_tokens": 70, "heads": "0-1", "blocking": False}]
    unmatched, _, matched, causal = measure_items(document, [item], build_measures(methods, probes))
    for record in (unmatched, matched):
        assert record.tags["over_budget"] == round(8 * (1 - record.metrics["evidence_recall"])) > 0
    assert causal.tags["over_budget"] == unmatched.tags["over_budget"]
    (complete,) = measure_items(document, [item], build_measures(["gold"]))
    assert complete.metrics["evidence_recall"] == 1 and "over_budget" not in complete.tags


@pytest.mark.parametrize(("without", "prefill_count"), [("question", 0), ("attention", 0), ("words", 1)])
def test_focused_alone_prefills_only_if_it_reads_the_document(prefill_lengths, without, prefill_count):
    document = Document(tiny_models.get_backbone(), ITEM.context)
    prefill_lengths.clear()
    method = {"name": "focused", "without": without, "alone": True, "heads": "0-1"}
    (record,) = measure_items(document, [ITEM], build_measures([method]))
    assert record.metrics["replay_tokens"] > 0 and len(prefill_lengths) == prefill_count


def test_max_new_tokens_is_an_error_with_built_in_probes_only(cli, model_flags, tmp_path):
    data = write_questions(tmp_path / "q.jsonl", questions_per_document=1, sentence_count=5)
    flags = *model_flags, "--data", data, "--max-new-tokens", 3, "--heads", "0-1", "--out", tmp_path / "run"
    with pytest.raises(SystemExit, match="max_new_tokens = 3 would change nothing"):
        cli("probe", "--probes", "concentration", *flags)
    cli("eval", *flags)
    cli("probe", "--probes", "concentration", *flags)
    assert {record.method for record in read_records(tmp_path / "run")} == {
        "vanilla",
        "recontext",
        "retrieve_rerank",
        "concentration",
    }


@pytest.mark.parametrize("flag", ["--thinking-tokens 9", "--revision main", "--data-dir elsewhere"])
def test_flag_with_no_effect_is_an_error(cli, model_flags, tmp_path, flag):
    with pytest.raises(SystemExit, match=f"{flag} would change nothing"):
        cli("eval", *model_flags, "--limit", 1, *flag.split(), "--out", tmp_path / "run")


@pytest.mark.parametrize("arguments", ["eval --methods recontext", "probe --probes alignment"])
def test_run_with_no_fitting_item_prefills_nothing(cli, model_flags, tmp_path, prefill_lengths, arguments):
    flags = ["--pack", "--length", "1800", "--limit", "2", "--pool-tokens", "256", "--heads", "0-1"]
    with pytest.raises(SystemExit, match=r"Every item failed.*256 for the pool"):
        cli(*arguments.split(), *model_flags, *flags, "--out", tmp_path)
    assert max(prefill_lengths, default=0) < 100  # Only the load-time parity check prefills.


def test_rejected_method_is_reported_before_the_prefill_and_causes_none_on_resume(
    cli, model_flags, tmp_path, monkeypatch, capsys
):
    stderr_before_prefill, prefill = [], prefix_state.prefill_prefix

    def record_stderr(model, ids, *args, **kwargs):
        if len(ids) > 100:
            stderr_before_prefill.append(capsys.readouterr().err)
        return prefill(model, ids, *args, **kwargs)

    monkeypatch.setattr(prefix_state, "prefill_prefix", record_stderr)
    flags = ["--length", "400", "--limit", "1", "--methods", "vanilla,gold", "--pool-tokens", "2000"]
    for _ in range(2):
        cli("eval", *model_flags, *flags, "--out", tmp_path)
    (stderr,) = stderr_before_prefill
    assert "gold will fail" in stderr and "lower pool_tokens" in stderr


@pytest.mark.parametrize("arguments", ["eval --methods vanilla", "eval --methods vanilla --pack", "heads --pack"])
def test_length_past_the_window_builds_no_context(cli, model_flags, tmp_path, monkeypatch, arguments):
    for name in ("item", "groups"):
        monkeypatch.setattr(Dataset, name, lambda *_: pytest.fail("a context was built"))
    with pytest.raises(SystemExit, match="length is 3000000 tokens, and the model's window is 2048"):
        cli(*arguments.split(), *model_flags, "--length", 3_000_000, "--out", tmp_path / "run")


def test_length_past_the_window_loads_no_weights_unless_another_length_fits(
    tiny_model_directory, tmp_path, monkeypatch
):
    def run_lengths(lengths, name):
        task = {"data": "builtin:needle", "limit": 1, "length": lengths, "max_new_tokens": 1}
        Plan(models=[str(tiny_model_directory)], tasks=[task], methods=["vanilla"]).run(tmp_path / name)

    run_lengths([3_000_000, 200], "mixed")
    assert [record.failed for record in read_records(tmp_path / "mixed")] == [True, False]
    monkeypatch.setattr(Backbone, "load", lambda *_, **__: pytest.fail("weights were loaded"))
    with pytest.raises(InputError, match="length is 3000 tokens"):
        run_lengths([3000, 3_000_000], "too long")


def test_max_new_tokens_is_an_error_when_profiling_heads(cli, model_flags, tmp_path):
    with pytest.raises(SystemExit, match="max_new_tokens = 3 would change nothing"):
        cli("heads", *model_flags, "--max-new-tokens", 3, "--out", tmp_path / "heads.json")
