"""The costs and the recall by depth in methods' records, and the summary's tables of them."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from experiments.analysis.grouped_scores import group_scores
from experiments.measuring import measure_items
from experiments.methods import embedding
from experiments.methods.depth_recall import compute_recall_by_depth
from experiments.plan.catalogue import build_measures
from experiments.record import Record
from experiments.report.table_formats import export_summary
from recontext import Document, Span
from recontext.text.item import Item
from tests.experiments.methods.test_retrieval import HEADS, count_bytes
from tests.experiments.reference_generation import ITEM, build_prompt_ids
from tests.experiments.report.summary_helpers import summarise_records
from tests.helpers import tiny_models

SHORT_ITEM = replace(ITEM, max_new_tokens=2)
RECONTEXT = {"name": "recontext", "label": "recontext", "heads": HEADS}
RETRIEVE_RERANK = {"name": "retrieve_rerank", "label": "retrieve_rerank", "heads": HEADS, "shortlist": 3}


@pytest.fixture
def backbone():
    return tiny_models.get_backbone()


def measure_metrics(backbone, *methods, cache_dir=None):
    document = Document(backbone, ITEM.context, cache_dir=cache_dir)
    records = measure_items(document, [SHORT_ITEM], build_measures(methods))
    assert not [record.error for record in records if record.failed]
    return {record.method: record.metrics for record in records}


def test_vanilla_flops_equal_those_of_its_prompt_and_reply(backbone):
    metrics = measure_metrics(backbone, "vanilla")["vanilla"]
    dimensions = backbone.dimensions
    prefix_length = len(Document(backbone, ITEM.context).ids)
    positions = range(prefix_length, len(build_prompt_ids(backbone)) + SHORT_ITEM.max_new_tokens)
    question_flops = sum(dimensions.estimate_token_flops(position + 0.5) for position in positions)
    assert metrics["document_tflops"] * 1e12 == pytest.approx(dimensions.estimate_prefill_flops(prefix_length))
    assert (metrics["tflops"] - metrics["document_tflops"]) * 1e12 == pytest.approx(question_flops, rel=1e-4)


def test_flops_do_not_depend_on_other_methods_or_their_order(backbone):
    methods = ["vanilla", RECONTEXT, RECONTEXT | {"label": "same"}, RETRIEVE_RERANK, "reread"]
    forward, backward = measure_metrics(backbone, *methods), measure_metrics(backbone, *methods[::-1])
    for method in methods:
        ((label, alone),) = measure_metrics(backbone, method).items()
        for name in ("tflops", "document_tflops"):
            assert forward[label][name] == pytest.approx(alone[name], rel=1e-5) == backward[label][name], label
    assert forward["recontext"]["tflops"] > forward["vanilla"]["tflops"] > forward["retrieve_rerank"]["tflops"] > 0
    assert forward["retrieve_rerank"]["document_tflops"] == 0


@pytest.mark.parametrize("method", ["vanilla", "reread", "attnsharp"])
def test_stored_prefill_is_charged_as_computed(backbone, tmp_path, method):
    computed = measure_metrics(backbone, method, cache_dir=tmp_path)[method]
    (seconds_path,) = tmp_path.glob("*/*.seconds")
    assert float(seconds_path.read_text()) > 0
    seconds_path.write_text("1000000")
    restored = measure_metrics(backbone, method, cache_dir=tmp_path)[method]
    assert restored["seconds"] >= restored["document_seconds"] >= 1_000_000
    seconds_path.unlink()
    untimed = measure_metrics(backbone, method, cache_dir=tmp_path)[method]
    assert untimed["seconds"] is None
    assert computed["tflops"] == restored["tflops"] == untimed["tflops"] > computed["document_tflops"] > 0


def test_embedding_of_document_is_charged_once_to_each_method_that_uses_it(backbone, monkeypatch):
    def encode(texts, backbone):
        backbone.requested_flops += 1e12 if len(texts) > 1 else 0
        return count_bytes(texts)

    monkeypatch.setattr(embedding, "load_embedder", lambda name: SimpleNamespace(encode=encode))
    reranked = RETRIEVE_RERANK | {"retriever": "embedding"}
    two_rounds = {"name": "embedding", "rounds": 2, "alone": True}
    for metrics in measure_metrics(backbone, reranked, reranked | {"label": "same"}, two_rounds).values():
        assert metrics["document_tflops"] == 1 < metrics["tflops"] < 1.01


def test_evidence_only_measures_same_pool_without_answering(backbone):
    full = measure_metrics(backbone, RECONTEXT)["recontext"]
    pool_only = measure_metrics(backbone, RECONTEXT | {"evidence_only": True})["recontext"]
    assert all(pool_only[name] == full[name] for name in ("evidence_recall", "replay_tokens", "document_tflops"))
    assert pool_only["answer_logprob"] is None and pool_only["tflops"] < full["tflops"]
    start_count = backbone.token_layer_count
    assert measure_metrics(backbone, {"name": "gold", "label": "gold", "evidence_only": True})["gold"]["replay_tokens"]
    assert backbone.token_layer_count == start_count


def test_amortised_cost_divides_document_part_among_its_questions():
    metrics = {"tflops": 13.0, "document_tflops": 12.0}
    records = [Record("m", "t", str(index), "a", document=name, metrics=metrics) for index, name in enumerate("xxxy")]
    records.append(Record("m", "t", "failed", "a", document="y", error="out of memory"))
    assert list(group_scores(records)["m"]["t"]["a"].scores["amortised_tflops"].values()) == [5, 5, 5, 13]
    assert "| a | 13.000 | 7.000 |" in export_summary(summarise_records(records), "markdown")


def test_each_gold_sentence_counts_in_its_own_third():
    context = "A one. B two. C six. D ten. E red. F tan."
    first, second, *_, last = (Span.of(context, start, start + 6) for start in range(0, len(context), 7))
    item = Item("i", context, "Which?", ("A",), (first, second, last))
    expected = {"recall_first_third": 0.5, "recall_middle_third": None, "recall_last_third": 1.0}
    assert compute_recall_by_depth([second, last], item) == expected


def test_summary_gives_recall_by_depth_for_records_that_have_only_depth_tag():
    records = [
        Record("m", "t", str(index), "a", tags={"depth": index % 2}, metrics={"evidence_recall": index % 4 == 1})
        for index in range(80)
    ]
    summary = summarise_records(records)
    rows = {row.metric: row for row in summary.rows}
    assert "recall_middle_third" not in rows and rows["recall_first_third"].mean == 0
    last_third = rows["recall_last_third"]
    assert last_third.n == 40 and last_third.mean_low < last_third.mean == 0.5 < last_third.mean_high
    assert "| method | first third | last third |" in export_summary(summary, "markdown")
