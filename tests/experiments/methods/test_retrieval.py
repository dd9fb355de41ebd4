"""`retrieve_rerank` and the embedding retriever, compared with reference computations on tiny models."""

from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from experiments.methods import embedding
from experiments.plan.catalogue import build_measures
from experiments.plan.default_methods import get_default_methods
from experiments.plan.plan import Plan
from recontext import Document, Span
from recontext.text.bm25 import BM25Index
from recontext.text.segments import Segment, join_segments
from tests.experiments.methods.test_controls import encode_with_chat_template, get_pool
from tests.experiments.reference_generation import ITEM, assert_matches_reference, build_prompt_ids, run_single_method
from tests.helpers import tiny_models
from tests.paper_figs.synthetic_runs import write_run

HEADS = ",".join(f"{layer}-{head}" for layer, head in tiny_models.HEADS)


@pytest.fixture
def backbone():
    return tiny_models.get_backbone()


@pytest.fixture
def sentences(backbone):
    return Document(backbone, ITEM.context).prompt.candidates(128).spans


def count_bytes(texts, **_):
    counts = np.array([np.bincount(list(text.strip().encode()), minlength=256) for text in texts])
    return counts / np.linalg.norm(counts, axis=1, keepdims=True)


@pytest.fixture
def embedded_batches(monkeypatch):
    batches = []

    def encode(texts, **_):
        batches.append(texts)
        return count_bytes(texts)

    monkeypatch.setattr(embedding, "load_embedder", lambda name: SimpleNamespace(encode=encode))
    return batches


def score_by_bytes(sentences):
    return count_bytes([span.text for span in sentences]) @ count_bytes([ITEM.question])[0]


def compute_reference_relevance(backbone, shortlist):
    """Return the paper's relevance of each sentence in `shortlist`, from eager Hugging Face attention."""
    excerpt = shortlist[0].text
    for previous, span in pairwise(shortlist):
        excerpt += ("\n\n" if "\n\n" in ITEM.context[previous.end : span.start] else " ") + span.text
    reference = tiny_models.build_backbone().model
    reference.set_attn_implementation("eager")
    with torch.no_grad():
        patterns = reference(torch.tensor([encode_with_chat_template(excerpt)]), output_attentions=True).attentions
    relevance = 0
    for row in torch.stack([patterns[layer][0, head, -8:] for layer, head in tiny_models.HEADS]).mean(0):
        relevance = row + 0.75 * relevance
        relevance = relevance / relevance.sum()
    prompt = Document(backbone, excerpt).prompt
    return [float(relevance[prompt.get_positions(span)].sum()) for span in prompt.candidates(128).spans]


@pytest.mark.parametrize("retriever", ["bm25", "embedding"])
def test_retrieve_rerank_answers_from_most_attended_sentences_of_shortlist(
    backbone, sentences, embedded_batches, retriever
):
    bm25_scores = BM25Index([span.text for span in sentences]).compute_scores(ITEM.question)
    scores = bm25_scores if retriever == "bm25" else score_by_bytes(sentences)
    retrieved = [sentences[index] for index in np.argsort(-scores, kind="stable")[:6]]
    shortlist = sorted(retrieved)
    expected_pool = [shortlist[index] for index in np.argsort(compute_reference_relevance(backbone, shortlist))[-2:]]
    assert expected_pool != retrieved[1::-1], "the retriever alone must select a different pool"

    document = Document(backbone, ITEM.context)
    (measure,) = build_measures([{"name": "retrieve_rerank", "retriever": retriever, "shortlist": 6, "heads": HEADS}])
    (measurement,) = measure(document, ITEM)
    assert get_pool(measurement) == expected_pool
    assert not measure.shares_prefill and document.prefill_seconds == 0
    pool_text = "\n".join(span.text for span in expected_pool)
    assert_matches_reference(measurement, backbone, encode_with_chat_template(pool_text))


def test_recipe_flags_of_other_methods_leave_retrieve_rerank_unchanged():
    plan = Plan(methods=get_default_methods(None))
    flagged_plan = plan.apply_overrides({}, {}, {"top_k": 32, "rounds": 3, "replay": "cached"})
    default, flagged = (variant.build_jobs()[0].series[-1] for variant in (plan, flagged_plan))
    assert flagged == default
    assert (default.name, default.options["top_k"], default.options["shortlist"]) == ("retrieve_rerank", 2, 16)


def test_embedding_replays_nearest_sentences(backbone, sentences, embedded_batches):
    expected_pool = [sentences[index] for index in np.argsort(score_by_bytes(sentences))[-2:]]
    measurement = run_single_method(backbone, "embedding")
    assert get_pool(measurement) == expected_pool
    assert_matches_reference(measurement, backbone, build_prompt_ids(backbone, pool=expected_pool))


def test_document_is_embedded_once(backbone, sentences, embedded_batches):
    (measure,) = build_measures(
        ["embedding", {"name": "retrieve_rerank", "retriever": "embedding"}], recipe={"heads": HEADS}
    )
    document = Document(backbone, ITEM.context)
    for _ in range(2):
        assert not any(measurement.error for measurement in measure(document, ITEM))
    assert [len(batch) for batch in embedded_batches if batch != [ITEM.question]] == [len(sentences)]


def test_embedder_reads_all_of_text_longer_than_window():
    tokenizer = tiny_models.build_tokenizer()
    chunks = []

    def encode(texts, **_):
        chunks.extend(texts)
        return count_bytes(texts)

    embedder = embedding.Embedder(
        SimpleNamespace(tokenizer=tokenizer, max_seq_length=16, transformers_model=None, encode=encode)
    )
    long_text = "The mill was built in the year. " * 9 + "Zzz!"
    vectors = embedder.encode(["The mill.", long_text])
    assert "".join(chunks) == "The mill." + long_text and len(chunks) > 3
    assert max(len(tokenizer(chunk).input_ids) for chunk in chunks) <= 16
    assert np.allclose(vectors[0], count_bytes(["The mill."])[0]) and vectors[1, ord("Z")] > 0
    assert np.linalg.norm(vectors[1]) == pytest.approx(1)


def test_default_methods_of_stored_run_are_those_it_began_with(tmp_path):
    for index, methods in enumerate([["vanilla", "recontext"], ["vanilla", "recontext", "retrieve_rerank"]]):
        assert get_default_methods(write_run(tmp_path / str(index), [], methods=methods)) == methods
    assert "retrieve_rerank" in get_default_methods(tmp_path / "new")


@pytest.mark.parametrize("name", ["gold", "embedding"])
def test_replay_labels_option_removes_labels_from_prompt(backbone, embedded_batches, name):
    context = join_segments([Segment("I live in Porto.", "Caroline"), Segment("Rain fell.", "Omar")])
    start = context.index("I live")
    item = replace(ITEM, context=context, evidence=(Span.of(context, start, start + 16),))
    (measure,) = build_measures([{"name": name, "replay_labels": [True, False], "evidence_only": True}])
    labelled, unlabelled = measure(Document(backbone, context), item)
    assert labelled.evidence == unlabelled.evidence
    assert labelled.metrics["replay_tokens"] > unlabelled.metrics["replay_tokens"] > 0
