"""`recontext eval`, on a tiny model."""

import gc
import json
import re
import signal
import subprocess
import sys
import time
import tracemalloc

import pytest

from experiments.plan.catalogue import METHODS
from experiments.plan.plan import Plan
from experiments.runner import run_jobs
from experiments.store import read_run
from experiments.summary import summarise
from recontext import Document
from tests.helpers.sample_data import SHARED_DIRECTORY, requires_sample_data


@pytest.fixture
def evaluate(cli, tiny_model_directory):
    return lambda *arguments: cli("eval", "--model", tiny_model_directory, "--dtype", "float32", *arguments)


def read_summary_rows(run_directory):
    rows = [row for row in summarise(run_directory).rows if not row.metric.endswith("seconds")]
    return {
        (row.task, row.method, row.metric): (row.n, round(row.mean, 4), row.low and round(row.low, 4)) for row in rows
    }


def write_questions(path, contexts):
    records = (
        {"context": text, "question": f"Who rang bell {i}?", "answers": "Greta"} for i, text in enumerate(contexts)
    )
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_eval_reports_resumes_and_rejects_changed_settings(evaluate, cli, tmp_path):
    arguments = ["--limit", 3, "--length", 300, "--methods", "vanilla, recontext,gold,bm25", "--out", tmp_path]
    stdout = evaluate(*arguments)
    assert "bm25 was given the replay tokens of recontext" in stdout
    report = {(row["method"], row["metric"]): row for row in json.loads(cli("report", tmp_path, "--json"))["rows"]}
    gain = report["gold", "answer_logprob"]
    assert gain["n"] == 3 and gain["delta"] == pytest.approx(gain["mean"] - report["vanilla", "answer_logprob"]["mean"])
    pinned = json.dumps(read_run(tmp_path).manifest.pinned.to_json())
    assert all(key_part in pinned for key_part in ("data builtin", "weights", "revision", "options", "heads"))
    assert evaluate(*arguments) == stdout
    with pytest.raises(SystemExit, match=r"different run: .*recontext\.top_k"):
        evaluate(*arguments, "--top-k", 2)


def test_killed_and_sharded_runs_match_uninterrupted_run(evaluate, tiny_model_directory, tmp_path):
    task_flags = ["--limit", "30", "--length", "300", "--max-new-tokens", "4"]
    arguments = [*task_flags, "--methods", "vanilla,recontext,random", "--out"]
    evaluate(*arguments, tmp_path / "clean")
    model_flags = ["--model", tiny_model_directory, "--dtype", "float32"]
    command = ["eval", *model_flags, *arguments, str(tmp_path / "killed")]
    records_path = tmp_path / "killed" / "records-0-of-1.jsonl"
    with subprocess.Popen([sys.executable, "-c", "from experiments.cli import main; main()", *command]) as process:
        while process.poll() is None and not (records_path.exists() and records_path.read_bytes().count(b"\n") >= 6):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    records_path.write_bytes(records_path.read_bytes()[:-40])  # also truncate the last line
    assert len(list(read_run(tmp_path / "killed").records())) < 90
    evaluate(*arguments, tmp_path / "killed")
    evaluate(*arguments, tmp_path / "workers", "--workers", 2)
    assert (
        read_summary_rows(tmp_path / "killed")
        == read_summary_rows(tmp_path / "workers")
        == read_summary_rows(tmp_path / "clean")
    )
    assert len(list((tmp_path / "workers").glob("*.jsonl"))) == 2


def test_eval_counts_failed_item_and_continues(evaluate, tmp_path):
    data = write_questions(tmp_path / "q.jsonl", ["Greta rang it.", "Greta rang it. " * 900, "It was Greta."])
    evaluate("--data", data, "--out", tmp_path / "run")
    summary = summarise(tmp_path / "run")
    assert {(failure.failed, failure.attempted) for failure in summary.failures} == {(1, 3)}
    assert "window is 2048" in summary.failures[0].commonest_error
    assert {row.n for row in summary.rows if not row.metric.endswith("_third")} == {2}
    with pytest.raises(SystemExit, match=r"Every item failed\. This needs"):
        evaluate("--data", data, "--skip", 1, "--limit", 1, "--out", tmp_path / "none")


def test_eval_rejects_invalid_record_before_loading_model(cli, tmp_path):
    data = write_questions(tmp_path / "q.jsonl", ["Greta rang it."])
    data.write_text(data.read_text() + '{"context": "Rain.", "answers": "x"}\n')
    with pytest.raises(SystemExit, match=r"q\.jsonl, line 2.*question"):
        cli("eval", "--data", data, "--model", tmp_path / "no-model", "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("command", ["eval", "probe", "heads", "study"])
def test_bad_data_is_refused_before_torch_is_imported(tmp_path, command):
    (tmp_path / "q.jsonl").write_text("{}")
    program = "import sys, experiments.cli\ntry: experiments.cli.main()\nfinally: print('torch' in sys.modules)"
    arguments = [command, "--data", tmp_path / "q.jsonl", "--out", tmp_path / "out"]
    process = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    assert process.stderr.startswith("Error:") and "q.jsonl" in process.stderr and process.stdout == "False\n"


def test_eval_expands_toml_sweeps(evaluate, tmp_path):
    write_questions(tmp_path / "q.jsonl", ["Rain fell. Greta rang it."])
    (tmp_path / "sweep.toml").write_text(
        """
        models = [{ model = "replaced", thinking = [false, true], thinking_tokens = 3 }]
        methods = ["vanilla", { name = "recontext", rounds = [1, 2], source = "prompt" }]
        tasks = [
            { data = "builtin:needle", limit = 1, length = [100, 200], recipe = { top_k = 1 } },
            { data = "q.jsonl", wording = { reply = ["Answer:", "It was"] } },
        ]
        """
    )
    evaluate(tmp_path / "sweep.toml", "--out", tmp_path / "run")
    records = list(read_run(tmp_path / "run").records())
    assert len(records) == 2 * 3 * 4 and not any("error" in record for record in records)
    assert {record["task"] for record in records} == {
        "needle length=100",
        "needle length=200",
        "q wording=1",
        "q wording=2",
    }
    assert {record["method"] for record in records} == {
        "vanilla",
        "recontext R=1 source=prompt",
        "recontext R=2 source=prompt",
    }
    assert all(
        len(round_evidence) <= 1
        for record in records
        if "needle" in record["task"]
        for round_evidence in record["evidence"]
    )
    logprobs = [
        record["metrics"]["answer_logprob"]
        for record in records
        if record["task"][0] == "q" and record["method"] == "vanilla"
    ]
    assert logprobs[0] != logprobs[1] and logprobs[2:] == [None, None]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("methods = [", "not valid TOML"),
        ('method = ["vanilla"]', "no option 'method'"),
        ('methods = "vanilla"', "methods: Input should be a valid list"),
        ('methods = ["vanilla"]\ntasks = [{ lenght = 5 }]', "A task has no option 'lenght'"),
        ('methods = ["vanilla"]\ntasks = ["builtin", "builtin"]', "both called builtin"),
        ('methods = [{ name = "recontext", rounds = [] }]', "rounds is an empty list"),
        ('probes = [{ name = "alignment", arms = ["best"] }]', "no arm 'best'"),
        ('methods = ["vanilla"]\ntasks = ["gone.csv"]', r"gone\.csv"),
        ("seed = 1", "nothing to run"),
        ('methods = ["gold", "gold"]', "gold is listed twice"),
        ('methods = ["gold"]\nrecipe_flags = {}', "no option 'recipe_flags'"),
        pytest.param("seed = " + "[" * 2000 + "]" * 2000, r"bad\.toml", id="deep"),
        pytest.param(
            f"tasks = [{{ skip = {[*range(99)]}, seed = {[*range(99)]} }}]\nmethods = ['gold']", "9801", id="vast"
        ),
    ],
)
def test_eval_rejects_invalid_toml(evaluate, tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(SystemExit, match=message):
        evaluate(tmp_path / "bad.toml", "--out", tmp_path / "run")


def test_eval_memory_is_constant_in_item_count(evaluate, tmp_path, monkeypatch):
    samples, generate_replies = [], Document.generate_replies

    def sample_memory(self, *arguments):
        if len(samples) in (3, 39):
            gc.collect()
        document_count = (
            sum(type(instance) is Document for instance in gc.get_objects()) if len(samples) in (3, 39) else None
        )
        samples.append((tracemalloc.get_traced_memory()[0], document_count))
        tracemalloc.start()
        generate_replies(self, *arguments)

    monkeypatch.setattr(Document, "generate_replies", sample_memory)
    try:
        evaluate("--limit", 40, "--length", 900, "--max-new-tokens", 1, "--methods", "recontext", "--out", tmp_path)
    finally:
        tracemalloc.stop()
    (early_bytes, early_documents), (late_bytes, late_documents) = samples[3], samples[39]
    assert late_documents <= early_documents  # each retained document would retain its KV cache
    assert late_bytes - early_bytes < 36 * 4000  # an item's text and tokens would take ten times this


@requires_sample_data
@pytest.mark.pretrained
def test_all_methods_run_on_pretrained_model_and_real_item(smol, tmp_path):
    task = {
        "data": str(SHARED_DIRECTORY / "data/hotpotqa/hotpot_dev_distractor_103.json"),
        "limit": 1,
        "length": 240,
        "max_new_tokens": 3,
    }
    methods = [{"name": "amem", "field_tokens": 6, "label": "amem"} if name == "amem" else name for name in METHODS]
    plan = Plan(tasks=[task], methods=methods)
    run_jobs(tmp_path, plan.build_settings(), [smol], plan.build_jobs())
    records = {record["method"]: record for record in read_run(tmp_path).records()}
    assert records.keys() == set(METHODS)
    assert re.fullmatch("[0-9a-f]{40}", read_run(tmp_path).manifest.pinned.get_revision(smol.spec.model))
    assert all(record["output"] and -15 < record["metrics"]["answer_logprob"] < 0 for record in records.values())
