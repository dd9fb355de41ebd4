"""Each method compared with a reference computation on a tiny model, and at its neutral setting with vanilla."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from experiments.methods import amem, embedding
from experiments.methods.dac import DAC
from recontext import Document, HeadSet, Span
from tests.experiments.reference_generation import (
    ITEM,
    assert_matches_reference,
    build_prompt_ids,
    run_methods,
    run_single_method,
)
from tests.helpers import tiny_models
from tests.helpers.tiny_models import run_eager_reference


@pytest.fixture(scope="module")
def backbone():
    backbone = tiny_models.build_backbone()
    backbone.head_set = HeadSet("tiny", tiny_models.HEADS, "qr", "none", fingerprint=backbone.fingerprint)
    return backbone


class ByteCountEmbedder:
    def encode(self, texts, **_):
        counts = np.array([np.bincount(list(text.encode()), minlength=256) for text in texts])
        return counts / np.linalg.norm(counts, axis=1, keepdims=True)


@pytest.fixture
def fake_embedder(monkeypatch):
    monkeypatch.setattr(embedding, "load_embedder", lambda name: ByteCountEmbedder())


def count_token_layers(backbone, *methods, item):
    """Run `methods`, and return the work done as tokens times layers."""
    start_count = backbone.token_layer_count
    assert len(run_methods(backbone, *methods, item=item)) == len(methods)
    return backbone.token_layer_count - start_count


@pytest.mark.parametrize(
    ("name", "neutral_options", "active_options"),
    [
        ("recontext", {"rounds": 0}, {}),
        ("attnsharp", {"tau": 1.0}, {}),
        ("dysco", {"boost": 1.0}, {}),
        ("dac", {"keep": 1.0}, {}),
        ("amem", {"top_k": 99, "field_tokens": 2}, {"top_k": 1, "field_tokens": 2}),
        ("selfelicit", {"threshold": 1.5}, {}),
        ("reread", {"repeats": 0}, {}),
    ],
)
def test_method_equals_vanilla_only_at_neutral_setting(backbone, fake_embedder, name, neutral_options, active_options):
    neutral = run_single_method(backbone, name, **neutral_options)
    assert_matches_reference(neutral, backbone, build_prompt_ids(backbone))
    active = run_single_method(backbone, name, **active_options)
    assert abs(active.metrics["answer_logprob"] - neutral.metrics["answer_logprob"]) > 1e-3


def test_attnsharp_matches_model_with_scaled_query_weights(backbone):
    reference = tiny_models.build_backbone()
    for layer in reference.model.model.layers:
        layer.self_attn.q_proj.weight.data /= 0.8
    assert_matches_reference(run_single_method(backbone, "attnsharp", tau=0.8), reference, build_prompt_ids(backbone))


def test_dysco_matches_model_with_explicit_attention_mask(backbone):
    prompt = Document(backbone, ITEM.context).prompt
    prompt_ids = build_prompt_ids(backbone)
    reply_start = len(prompt.prefix.ids) + prompt.build_suffix(ITEM.question).reply_start
    template_positions = {*prompt.template_tokens, *range(reply_start, len(prompt_ids))}
    attention_by_prefix = {}

    def compute_last_attention(ids, mask):
        if tuple(ids) not in attention_by_prefix:
            prefix_mask = mask[None, None, : len(ids), : len(ids)]
            patterns = run_eager_reference(backbone, ids, attention_mask=prefix_mask).attentions
            rows = [patterns[layer][0, head, -1] for layer, head in tiny_models.HEADS]
            attention_by_prefix[tuple(ids)] = torch.stack(rows).mean(0)
        return attention_by_prefix[tuple(ids)]

    def compute_logits(ids):
        mask = torch.full((len(ids), len(ids)), -torch.inf).triu(1)
        relevance = torch.zeros(len(ids))
        for row in range(reply_start - 8, len(ids)):
            relevance *= 0.75
            relevance[: row + 1] += compute_last_attention(ids[: row + 1], mask)
            relevance /= relevance.sum()
            if row >= reply_start:
                order = relevance.argsort(descending=True)
                nucleus = order[: 1 + int((relevance[order].cumsum(0) < 0.6).sum())].tolist()
                mask[row, sorted(set(nucleus) - template_positions | {row})] = math.log(2)
        return run_eager_reference(backbone, ids, attention_mask=mask[None, None]).logits[0, -1]

    measurements = run_methods(backbone, {"name": "dysco", "top_p": 0.6, "label": "dysco"}, "reread")
    assert_matches_reference(measurements["dysco"], backbone, prompt_ids, compute_logits)
    # `reread` runs second, over the cache that DySCO wrote to.
    repeated_question = f"{ITEM.question}\nRead the question again: {ITEM.question}"
    assert_matches_reference(measurements["reread"], backbone, build_prompt_ids(backbone, question=repeated_question))


def test_dac_retains_tokens_with_highest_importance(backbone):
    def normalise(values):
        return (values - values.min()) / (values.max() - values.min())

    positions = Document(backbone, ITEM.context).prompt.document_tokens
    prompt_ids = build_prompt_ids(backbone)
    retained_ids = prompt_ids[positions.start : positions.stop]
    assert len(retained_ids) // 100 == 2, "the reference below has two stages"
    for length in (round(len(positions) * 0.5**0.5), round(len(positions) * 0.5)):
        output = run_eager_reference(backbone, retained_ids)
        received_attention = torch.cat(output.attentions).mean((0, 1)).sum(0)[1:]
        surprisal = -output.logits[0, :-1].log_softmax(-1)[range(len(retained_ids) - 1), retained_ids[1:]]
        importance = 0.8 * normalise(received_attention) + 0.2 * normalise(surprisal)
        top_indices = sorted(importance.argsort(descending=True)[: length - 1])
        retained_ids = [retained_ids[0], *(retained_ids[1 + index] for index in top_indices)]
    expected_ids = prompt_ids[: positions.start] + retained_ids + prompt_ids[positions.stop :]
    assert_matches_reference(run_single_method(backbone, "dac"), backbone, expected_ids)


def test_dac_retains_single_token_chunk(backbone):
    assert DAC().compress_chunks(backbone, [[5]]) == [5]


def test_selfelicit_marks_sentences_that_upper_layers_attend_to(backbone):
    prompt = Document(backbone, ITEM.context).prompt
    upper_patterns = run_eager_reference(backbone, build_prompt_ids(backbone)).attentions[1:]
    by_layer = torch.cat(upper_patterns)[:, :, -1].mean(1)
    attention = (by_layer / by_layer[:, list(prompt.document_tokens)].sum(-1, keepdim=True)).mean(0)
    scores = {span: attention[list(prompt.get_positions(span))].mean() for span in prompt.candidates(128).spans}
    marked = [span for span, score in scores.items() if score >= 0.8 * max(scores.values())]
    assert 0 < len(marked) < len(scores)

    text = ITEM.context
    for span in marked:
        text = text.replace(span.text, f"<important>{span.text}</important>")
    instruction = f"{prompt.wording.instruction} Key sentences are between <important> and </important>."
    expected_ids = build_prompt_ids(backbone, text, wording=replace(prompt.wording, instruction=instruction))
    assert_matches_reference(run_single_method(backbone, "selfelicit", threshold=0.8), backbone, expected_ids)


def test_amem_follows_links_and_revises_tags():
    spans = [Span(0, 0, text) for text in ("ships", "bees", "harbour")]
    vectors = {"ships": [1, 0, 0.1], "bees": [0, 1, 0], "harbour": [0.3, 0, 1], "port": [0, 0, 1]}
    embedded_texts = []

    def get_fields(text, first_field):
        if first_field == "Links":
            return {"links": "1 and 9", "tags": "sea"} if "New note: harbour" in text else {"links": "none"}
        return {"keywords": "port" if text == "Where?" else text}

    def generate_fields(texts, request, first_field):
        return [get_fields(text, first_field) for text in texts]

    def embed_texts(texts):
        embedded_texts.extend(texts)
        return np.array([vectors[text.split()[0]] for text in texts])

    memory = amem.NoteMemory.build(spans, generate_fields, embed_texts)
    assert memory.search("Where?", generate_fields, embed_texts, top_k=1) == [0, 2]
    assert "ships\nKeywords: ships\nDescription: \nTags: sea" in embedded_texts


def test_amem_answers_from_retrieved_notes_only(backbone, fake_embedder, monkeypatch):
    notes = amem.AMem(note_tokens=60).split_into_notes(Document(backbone, ITEM.context))
    assert len(notes) > 3 and " ".join(note.text for note in notes).split() == ITEM.context.split()
    monkeypatch.setattr(amem.NoteMemory, "search", lambda *_: [0, 2])
    expected_ids = build_prompt_ids(backbone, f"{notes[0].text}\n\n{notes[2].text}")
    assert_matches_reference(run_single_method(backbone, "amem", note_tokens=60), backbone, expected_ids)


@pytest.mark.pretrained
def test_amem_pretrained_embedder_retrieves_paraphrase():
    def embed_texts(texts):
        return embedding.load_embedder(amem.AMem.embedder).encode(texts)

    def generate_no_fields(texts, *_):
        return [{} for _ in texts]

    spans = [Span(0, 0, text) for text in ("Bees make honey.", "The ship docked at noon.", "Snow fell all night.")]
    memory = amem.NoteMemory.build(spans, generate_no_fields, embed_texts)
    assert memory.search("When did the vessel reach port?", generate_no_fields, embed_texts, top_k=1) == [1]


@pytest.mark.parametrize("other_methods", [[], ["recontext"], ["recontext", "focused"]])
def test_controls_match_replay_tokens_per_item(backbone, other_methods):
    matched_label = other_methods[-1] if other_methods else "recontext"
    for item in (ITEM, tiny_models.make_item(index=1)):
        measurements = run_methods(backbone, "random", "bm25", *other_methods, item=item)
        budget = run_methods(backbone, matched_label, item=item)[matched_label].metrics["replay_tokens"]
        for name in ("random", "bm25"):
            assert measurements[name].tags["matched"] == matched_label
            assert 0 <= budget - measurements[name].metrics["replay_tokens"] < 20


def test_gold_replays_gold_evidence(backbone):
    measurement = run_single_method(backbone, "gold")
    assert_matches_reference(measurement, backbone, build_prompt_ids(backbone, pool=ITEM.evidence))
    assert measurement.metrics["evidence_recall"] == measurement.metrics["evidence_precision"] == 1


def test_gold_skips_item_without_evidence(backbone):
    measurement = run_methods(backbone, "gold", "vanilla", item=replace(ITEM, evidence=()))["gold"]
    assert measurement.metrics == {} and measurement.tags == {"skipped": "no gold evidence"}


def test_option_sweep_shares_prefill_and_rounds(backbone):
    item = tiny_models.make_item(length=1500)
    vanilla_cost = count_token_layers(backbone, "vanilla", item=replace(item, max_new_tokens=1))
    methods = [
        {"name": "recontext", "rounds": rounds, "top_k": top_k, "generate": False}
        for rounds in (1, 2, 3)
        for top_k in (1, 2)
    ]
    assert count_token_layers(backbone, *methods, item=item) < 1.7 * vanilla_cost


def test_option_sweep_cost_is_independent_of_order(backbone):
    item = tiny_models.make_item(length=900)
    by_rounds = [{"name": "recontext", "rounds": rounds, "top_k": top_k} for rounds in (1, 2, 3, 4) for top_k in (1, 2)]
    by_top_k = sorted(by_rounds, key=lambda method: method["top_k"])
    assert count_token_layers(backbone, *by_rounds, item=item) == count_token_layers(backbone, *by_top_k, item=item)
