"""The runner prefills each document once, and its batches and shards do not change the results."""

import gc
import json
import random
import tracemalloc
from dataclasses import dataclass

import pytest
import torch

from experiments.data import DataChanged, Task
from experiments.execution.job import Job, select_shard_groups
from experiments.measuring import measure_items
from experiments.plan.catalogue import METHODS, PROBES, build_measures
from experiments.runner import run_jobs
from paper_figs.metric_names import COST_METRICS
from probes.interventions import ablate
from probes.measure import Probe
from probes.measurement import Measurement
from recontext import Backbone, Document, InputError
from recontext.engine import prefix_state
from tests.experiments.run_factories import build_story, read_metrics, read_records, write_questions
from tests.helpers import tiny_models


@pytest.fixture(scope="module")
def backbone():
    profiled = Backbone(tiny_models.build_model(), tiny_models.build_tokenizer())
    assert profiled.head_set  # Profile now, so that the cost is not counted as a run's.
    return profiled


def run_job(run_directory, backbone, data, methods=(), probes=(), shard=(0, 1), **task):
    job = Job(Task(str(data), max_new_tokens=2, **task), build_measures(methods, probes))
    run_jobs(run_directory, {}, [backbone], [job], shard)


def test_hundred_questions_cost_one_prefill(backbone, tmp_path):
    data = write_questions(tmp_path / "q.jsonl", questions_per_document=100, sentence_count=90)
    document, before = Document(backbone, build_story(0, 90)), backbone.token_layer_count
    run_job(tmp_path / "run", backbone, data, ["vanilla"])
    cost, layers = backbone.token_layer_count - before, backbone.cfg.n_layers
    prefill = len(document.ids) * (layers - 1)
    suffixes = 100 * (len(document.prompt.build_suffix("Where did keeper 0 ring bell 99?").ids) + 8) * layers
    assert prefill < cost < prefill + suffixes < 10 * prefill
    assert (
        len(read_records(tmp_path / "run")) == 100
        and len({record.document for record in read_records(tmp_path / "run")}) == 1
    )


@pytest.fixture
def prefills(backbone, monkeypatch):
    """The length of each prefill, with every command running on this module's backbone."""
    lengths, prefill = [], prefix_state.prefill_prefix

    def record_prefill(model, ids, *arguments, **options):
        lengths.extend([len(ids)] if ids else [])
        return prefill(model, ids, *arguments, **options)

    monkeypatch.setattr(prefix_state, "prefill_prefix", record_prefill)
    monkeypatch.setattr(Backbone, "load", lambda *_, **__: backbone)
    monkeypatch.setattr("experiments.page.write_report", lambda *_, **__: None)
    monkeypatch.setattr("toy_memory.verdicts", list)
    return lengths


ONE_TOKEN = ["--max-new-tokens", 1]
COMMANDS = [
    ["eval", *ONE_TOKEN],
    ["probe", "--probes", "concentration,copies"],
    ["heads"],
    ["study", *ONE_TOKEN],
]


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
@pytest.mark.parametrize("documents", [1, 2])
def test_command_prefills_each_document_once_for_interleaved_questions(cli, prefills, tmp_path, command, documents):
    data = write_questions(tmp_path / "q.jsonl", documents, questions_per_document=2, sentence_count=8)
    cli(*command, "--data", data, "--out", tmp_path / "out")
    assert len(prefills) == documents


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
def test_command_packs_and_caches_its_prefill(cli, backbone, prefills, tmp_path, command):
    options = ["--data", "builtin:needle", "--limit", 2, "--pack", "--length", 700]
    costs = []
    for out in ("first", "second"):
        before = backbone.token_layer_count
        cli(*command, *options, "--cache-dir", tmp_path / "cache", "--out", tmp_path / out)
        costs.append(backbone.token_layer_count - before)
    layers = backbone.cfg.n_layers - 1  # A prefill stops at the last layer's keys.
    assert len(prefills) == 2 and prefills[0] > 600 and costs[0] - costs[1] == prefills[0] * layers


def test_method_with_a_separate_prefill_computes_it_once_per_document(backbone, prefills, tmp_path):
    data = write_questions(tmp_path / "q.jsonl", questions_per_document=34, sentence_count=5)
    run_job(tmp_path / "run", backbone, data, ["vanilla", "attnsharp", "dac"])
    assert len(prefills) == 3 and len(read_metrics(tmp_path / "run")) > 3 * 34


def test_prefill_overflow_fails_the_documents_items_without_retry(prefills, tmp_path):
    model = tiny_models.build_model().half()
    model.model.embed_tokens.weight.data[tiny_models.build_tokenizer().encode("¤", add_special_tokens=False)] = (
        torch.inf
    )
    data = write_questions(tmp_path / "q.jsonl", document_count=2, questions_per_document=3, sentence_count=5)
    data.write_text(data.read_text().replace("Keeper 1", "Keeper ¤"), encoding="utf-8")
    overflowing = Backbone(model, tiny_models.build_tokenizer())
    prefills.clear()
    run_job(tmp_path / "run", overflowing, data, ["vanilla"])
    errors = [record.error for record in read_records(tmp_path / "run")]
    assert errors[:3] == [None] * 3 and all("float16" in error for error in errors[3:]) and len(prefills) == 2


@dataclass(frozen=True, kw_only=True)
class BatchSize(Probe):
    batched = True

    def measure_all(self, document, items):
        if any("bell 13?" in item.question for item in items) and self.label == "failing":
            raise KeyError("thirteen")
        return [[Measurement(self.label, {"size": len(items)})] for _ in items]


def test_resumed_run_repeats_the_batches_of_an_uninterrupted_run(backbone, tmp_path):
    data, run_directory = (
        write_questions(tmp_path / "q.jsonl", questions_per_document=70, sentence_count=5),
        tmp_path / "run",
    )
    run_job(run_directory, backbone, data, probes=[BatchSize])
    clean, path = read_metrics(run_directory), run_directory / "records-0-of-1.jsonl"
    assert sorted(clean.values()) == [6] * 6 + [32] * 64
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:40]))
    run_job(run_directory, backbone, data, probes=[BatchSize])
    assert read_metrics(run_directory) == clean and len(path.read_text().splitlines()) == 70


def test_batch_failure_is_isolated_to_its_item(backbone, tmp_path):
    data = write_questions(tmp_path / "q.jsonl", questions_per_document=15, sentence_count=5)
    run_job(tmp_path / "run", backbone, data, probes=[{"name": BatchSize, "label": "failing"}])
    assert [record.error for record in read_records(tmp_path / "run") if record.failed] == ["KeyError: 'thirteen'"]


def test_records_are_on_disk_after_each_batch(backbone, tmp_path):
    data, run_directory = (
        write_questions(tmp_path / "q.jsonl", questions_per_document=40, sentence_count=5),
        tmp_path / "run",
    )

    def interrupt(document, item):
        if "bell 35?" in item.question:
            raise KeyboardInterrupt
        return {"one": 1}

    with pytest.raises(KeyboardInterrupt):
        run_job(run_directory, backbone, data, probes=[interrupt])
    assert len(read_records(run_directory)) == 35


def test_shards_split_by_document_or_else_by_question():
    assert select_shard_groups([["a", "b"], ["c"], ["d", "e"]], (0, 2)) == [["a", "b"], ["d", "e"]]
    assert [select_shard_groups([list("abcde"), ["f"]], (index, 3)) for index in range(3)] == [
        [["a", "b"]],
        [["c", "d"]],
        [["e"], ["f"]],
    ]
    rng, question_split_count = random.Random(0), 0
    for _ in range(200):
        groups = [[f"{g}-{i}" for i in range(rng.randint(1, 6))] for g in range(rng.randint(1, 5))]
        count = rng.randint(1, 8)
        shard_ids = [sum(select_shard_groups(groups, (index, count)), []) for index in range(count)]  # noqa: RUF017
        all_ids = [item for group in groups for item in group]
        assert sorted(item for item_ids in shard_ids for item in item_ids) == sorted(all_ids)
        assert sum(map(bool, shard_ids)) == min(count, len(all_ids))
        question_split_count += len(groups) < count
    assert question_split_count > 50


@pytest.mark.parametrize("documents", [1, 3])
def test_sharded_runs_match_an_unsharded_run(backbone, tmp_path, documents):
    data, methods = (
        write_questions(tmp_path / "q.jsonl", documents, questions_per_document=2, sentence_count=12),
        ["vanilla", "recontext", "random"],
    )
    run_job(tmp_path / "unsharded", backbone, data, methods)
    for count in (2, 2 * documents + 2):
        for index in range(count):
            run_job(tmp_path / str(count), backbone, data, methods, shard=(index, count))
        assert read_metrics(tmp_path / str(count)) == pytest.approx(read_metrics(tmp_path / "unsharded"), abs=1e-4)
    lines = [path.read_text().splitlines() for path in sorted((tmp_path / "2").glob("*.jsonl"))]
    assert [len({json.loads(line)["document"] for line in shard_lines}) for shard_lines in lines] == (
        [1, 1] if documents == 1 else [2, 1]
    )


def test_memory_is_flat_in_the_number_of_questions(backbone, tmp_path):
    traced_bytes = {}

    def record_memory(document, item):
        index = int(item.question.split()[-1][:-1])
        if index in (33, 161):
            gc.collect()
            traced_bytes[index] = tracemalloc.get_traced_memory()[0]
        return {"one": 1}

    data = write_questions(tmp_path / "q.jsonl", questions_per_document=192, sentence_count=80)
    tracemalloc.start()
    try:
        run_job(tmp_path / "run", backbone, data, [{"name": "gold", "generate": False}], [record_memory])
    finally:
        tracemalloc.stop()
    assert (
        traced_bytes[161] - traced_bytes[33] < 128 * 1500
    )  # Each item's keys remain. Its text isolated is twice this.


def measure_ablation(document, item):
    with ablate(document.backbone, tiny_models.HEADS):
        return {"logprob": document.logprob(item.question, item.answers[0])}


def leak_hook_and_draw(document, item):
    document.backbone.add_hook("blocks.0.hook_resid_post", lambda resid, hook: 3 * resid)
    return {"draw": float(torch.rand(())) + random.random()}


def select_shuffled(query):
    return random.sample(query.sentences, len(query.sentences))


def test_results_are_independent_of_measure_order(backbone):
    item = tiny_models.make_item(length=120)
    methods = [[name] for name in METHODS if name not in ("amem", "embedding", "rerank", "random", "bm25")] + [
        [select_shuffled],
        ["recontext", "random"],
    ]
    measures = [build_measures(names)[0] for names in methods] + build_measures(
        probes=[*PROBES, measure_ablation, leak_hook_and_draw]
    )

    def compute_metrics(order):
        metrics = {}
        for record in measure_items(Document(backbone, item.context), [item], order):
            assert not record.failed, record.error
            metrics |= {
                (record.method, name): value for name, value in record.metrics.items() if name not in COST_METRICS
            }
        return metrics

    isolated = {}
    for measure in measures:
        isolated |= compute_metrics([measure])
    assert len(isolated) > 100
    for seed in range(2):
        assert compute_metrics(random.Random(seed).sample(measures, len(measures))) == pytest.approx(isolated, abs=1e-4)


def test_method_past_the_window_fails_alone(backbone, tmp_path):
    data = write_questions(tmp_path / "q.jsonl", questions_per_document=2)
    run_job(
        tmp_path / "run",
        backbone,
        data,
        ["vanilla", {"name": "recontext", "pool_tokens": 2000, "label": "big"}, "gold"],
    )
    failed = [record for record in read_records(tmp_path / "run") if record.failed]
    assert [record.method for record in failed] == ["big", "big"] and "window is 2048" in failed[0].error


def test_data_change_during_a_run_stops_it(backbone, tmp_path):
    data = write_questions(tmp_path / "q.jsonl", document_count=3, questions_per_document=1, sentence_count=5)
    questions = [json.loads(line)["question"] for line in data.read_text().splitlines()]

    def edit_data(document, item):
        data.write_text(data.read_text().replace("Keeper 1", "Warden 1"))
        return {"index": questions.index(item.question), "is_edited": "Warden" in item.context}

    with pytest.raises(DataChanged):
        run_job(tmp_path / "run", backbone, data, probes=[edit_data])
    stored = read_records(tmp_path / "run")
    assert [record.metrics for record in stored] == [{"index": 0, "is_edited": 0}]
    with pytest.raises(InputError, match="different run: data q"):
        run_job(tmp_path / "run", backbone, data, probes=[edit_data])


def test_measure_that_changes_the_model_ends_the_run(tmp_path):
    def modify_model(document, item):
        document.backbone.model.model.norm.register_forward_hook(lambda module, inputs, output: 2 * output)
        return {"one": 1}

    data = write_questions(tmp_path / "q.jsonl", document_count=2, questions_per_document=1, sentence_count=5)
    with pytest.raises(InputError, match="modify_model changed the model"):
        run_job(
            tmp_path / "run",
            Backbone(tiny_models.build_model(), tiny_models.build_tokenizer()),
            data,
            ["vanilla"],
            [modify_model],
        )
    assert [record.method for record in read_records(tmp_path / "run")] == ["vanilla"]


def test_job_rejects_a_function_as_a_measure():
    with pytest.raises(InputError, match="build_measures"):
        Job(Task(), [measure_ablation])
