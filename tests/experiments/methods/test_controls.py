"""The controls and `answer_margin`, compared with reference computations on a tiny model."""

from dataclasses import replace

import pytest
import torch
from transformers import BertConfig, BertForSequenceClassification, BertModel

from experiments.measuring import measure_items
from experiments.methods.reranker import load_cross_encoder
from experiments.plan.catalogue import METHODS, build_measures
from recontext import Document, InputError, Span
from recontext.engine.context import Context
from recontext.text.bm25 import BM25Index
from recontext.text.prompt import Wording
from tests.experiments.reference_generation import (
    ITEM,
    assert_matches_reference,
    build_prompt_ids,
    compute_reference_logits,
    compute_reference_logprob,
    run_methods,
    run_single_method,
)
from tests.experiments.run_factories import read_records, write_questions
from tests.helpers import tiny_models
from tests.helpers.tiny_models import assert_close


@pytest.fixture
def backbone():
    return tiny_models.get_backbone()


def get_pool(measurement):
    return [Span.of(ITEM.context, start, end) for offsets in measurement.evidence for start, end in offsets]


def encode_with_chat_template(text, before_question=""):
    """Build the prompt with the Hugging Face tokenizer and its chat template."""
    tokenizer = tiny_models.build_tokenizer()
    message = f"{Wording.instruction}\n\n{text}\n\n{before_question}Question: {ITEM.question}{Wording.question_suffix}"
    prompt_text = tokenizer.apply_chat_template(
        [{"role": "user", "content": message}], tokenize=False, add_generation_prompt=True, enable_thinking=False
    )
    return tokenizer.encode(prompt_text + Wording.reply, add_special_tokens=False)


def save_encoder(directory, model_class=BertForSequenceClassification, **overrides):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = BertConfig(
        vocab_size=tiny_models.VOCABULARY_SIZE, num_labels=1, initializer_range=0.5, **sizes | overrides
    )
    torch.manual_seed(0)
    model = model_class(config)
    model.save_pretrained(directory)
    tokenizer = tiny_models.build_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(directory)
    return model.eval()


def test_header_adds_evidence_header_without_sentences(backbone):
    measurements = run_methods(backbone, "header", "vanilla")
    header_ids = encode_with_chat_template(ITEM.context, "Evidence from the document:\n\n")
    assert_matches_reference(measurements["header"], backbone, header_ids)
    assert_matches_reference(measurements["vanilla"], backbone, encode_with_chat_template(ITEM.context))
    assert measurements["header"].metrics["replay_tokens"] == len(header_ids) - len(build_prompt_ids(backbone)) > 0


def test_closed_book_omits_document(backbone):
    measurement = run_single_method(backbone, "closed_book")
    assert_matches_reference(measurement, backbone, encode_with_chat_template(""))
    assert measurement.metrics["replay_tokens"] == 0


@pytest.mark.parametrize("name", ["recontext", "focused", "gold", "random", "bm25"])
def test_alone_replaces_document_with_same_pool(backbone, name):
    (measure,) = build_measures([{"name": name, "alone": [False, True]}])
    with_document, alone = measure(Document(backbone, ITEM.context), ITEM)
    pool = get_pool(alone)
    assert pool and alone.evidence == with_document.evidence
    assert_matches_reference(alone, backbone, encode_with_chat_template("\n".join(span.text for span in pool)))


def test_eval_skips_prefill_when_no_method_reads_document(cli, tiny_model_directory, tmp_path, monkeypatch):
    prefill_lengths = []
    compute_cache = Context._compute_cache

    def record_prefill(context):
        prefill_lengths.append(len(context.ids))
        return compute_cache(context)

    monkeypatch.setattr(Context, "_compute_cache", record_prefill)
    write_questions(tmp_path / "q.jsonl", sentence_count=80)
    plan = 'methods = ["closed_book", { name = "gold", alone = true }]\n[[tasks]]\ndata = "q.jsonl"'
    (tmp_path / "plan.toml").write_text(plan)
    cli("eval", tmp_path / "plan.toml", "--model", tiny_model_directory, "--out", tmp_path / "run")
    records = read_records(tmp_path / "run")
    assert len(records) == 8 and all(record.metrics["answer_margin"] for record in records)
    assert max(prefill_lengths) < 0.5 * records[0].tags["tokens"]


@pytest.mark.parametrize("other_methods", [[], ["recontext"]])
def test_matched_gold_is_padded_to_matched_token_count(backbone, other_methods):
    measurement = run_methods(backbone, {"name": "gold", "match": "recontext"}, *other_methods)["gold match=recontext"]
    matched_tokens = run_single_method(backbone, "recontext").metrics["replay_tokens"]
    assert measurement.metrics["evidence_recall"] == 1 > measurement.metrics["evidence_precision"]
    assert 0 <= matched_tokens - measurement.metrics["replay_tokens"] < 20
    assert measurement.tags["matched"] == "recontext"
    assert_matches_reference(measurement, backbone, build_prompt_ids(backbone, pool=get_pool(measurement)))


def test_matched_gold_is_not_truncated_to_shorter_pool(backbone):
    short_method = {"name": "recontext", "label": "short", "rounds": 1, "top_k": 1, "span_tokens": 2}
    measurements = run_methods(backbone, short_method, "gold", {"name": "gold", "match": "short"})
    assert measurements["short"].metrics["replay_tokens"] < measurements["gold"].metrics["replay_tokens"]
    assert measurements["gold match=short"].evidence == measurements["gold"].evidence


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ({"name": "gold", "match": "recontext", "pool_tokens": 9}, "does not use pool_tokens"),
        ({"name": "gold", "match": "vanilla"}, "cannot match 'vanilla'"),
        ({"name": "closed_book", "alone": False}, "no option 'alone'"),
        ({"name": "dysco", "alone": True}, "no option 'alone'"),
        ({"name": "rerank", "shortlist": 0}, "shortlist must be"),
        ({"name": "dysco", "top_p": 1.5}, r"top_p must be .*, got 1\.5"),
        ({"name": "dac", "chunk_tokens": 1}, "chunk_tokens must be above 1, got 1"),
        ({"name": "amem", "field_tokens": 0}, "field_tokens must be at least 1, got 0"),
    ],
)
def test_build_measures_rejects_invalid_options(method, message):
    with pytest.raises(InputError, match=message):
        build_measures([method])


def test_rerank_replays_top_scored_sentences_of_bm25_shortlist(backbone, tmp_path):
    encoder = save_encoder(tmp_path)
    sentences = Document(backbone, ITEM.context).prompt.candidates(128).spans
    index = BM25Index([span.text for span in sentences])
    bm25_scores = dict(zip(sentences, index.compute_scores(ITEM.question), strict=True))
    shortlist = sorted(sentences, key=bm25_scores.get, reverse=True)[:6]

    def score_span(span):
        return encoder(**tiny_models.build_tokenizer()(ITEM.question, span.text, return_tensors="pt")).logits.item()

    expected_pool = sorted(shortlist, key=score_span)[-2:]
    assert expected_pool != shortlist[1::-1], "BM25 alone must select a different pool"
    assert expected_pool != sorted(sentences, key=score_span)[-2:], "the encoder alone must select a different pool"
    measurement = run_single_method(backbone, "rerank", reranker=str(tmp_path), shortlist=6)
    assert get_pool(measurement) == expected_pool
    assert_matches_reference(measurement, backbone, build_prompt_ids(backbone, pool=expected_pool))


def test_rerank_rejects_model_without_trained_head(backbone, tmp_path):
    save_encoder(tmp_path, BertModel)
    (measure,) = build_measures([{"name": "rerank", "reranker": str(tmp_path)}])
    with pytest.raises(InputError, match="not a cross-encoder"):
        measure.prepare(backbone)


def test_rerank_rejects_pair_longer_than_encoder_window(backbone, tmp_path):
    save_encoder(tmp_path, max_position_embeddings=8)
    assert "its window is 8" in run_single_method(backbone, "rerank", reranker=str(tmp_path)).error
    (measure,) = build_measures([{"name": "rerank", "reranker": str(tmp_path), "label": "rerank"}])
    assert "its window is 8" in measure.find_refusals(Document(backbone, ITEM.context), ITEM)["rerank"]


@pytest.mark.pretrained
def test_pretrained_reranker_prefers_answer_to_lexical_overlap():
    texts = ["The vessel was painted in the port.", "The ship docked at noon.", "Bees make honey."]
    encoder = load_cross_encoder(METHODS["rerank"].reranker)
    assert encoder.score_texts("At what time did the ship arrive in the port?", texts).argmax() == 1
    assert encoder.tokenizer("a [SEP] b").input_ids.count(encoder.tokenizer.sep_token_id) == 1


def test_choice_margin_uses_best_alias_of_each_other_option(backbone):
    item = replace(ITEM, question="Which?\nA. mill\nB. tower\nC. bridge", answers=("B", "B. tower"), kind="choice")
    ids = build_prompt_ids(backbone, question=item.question)
    logprobs = {}
    for line in item.question.splitlines()[1:]:
        logprobs[line[0]] = max(compute_reference_logprob(backbone, ids, alias) for alias in (line[0], line))
    margin = run_methods(backbone, "vanilla", item=item)["vanilla"].metrics["answer_margin"]
    assert_close(margin, logprobs["B"] - (logprobs["A"] + logprobs["C"]) / 2)


def test_steering_method_scores_and_generates_under_its_hooks(backbone):
    prefix_length = len(Document(backbone, ITEM.context).ids)
    steering_vector = 3 * torch.randn(backbone.cfg.d_model, generator=torch.Generator().manual_seed(0))

    def steer(document, item):
        hooks = [("blocks.0.hook_resid_post", lambda residual, hook: residual + steering_vector)]
        return document.backbone.hooks(fwd_hooks=hooks)

    def steer_suffix(module, inputs, residual):
        residual[:, prefix_length:] += steering_vector

    reference = tiny_models.build_backbone()

    def compute_steered_logits(ids):
        with reference.model.model.layers[0].register_forward_hook(steer_suffix):
            return compute_reference_logits(reference, ids)

    (steered,) = run_methods(backbone, steer).values()
    assert_matches_reference(steered, backbone, build_prompt_ids(backbone), compute_steered_logits)
    vanilla = run_single_method(backbone, "vanilla")
    assert steered.output != vanilla.output
    for name in ("answer_logprob", "answer_margin"):
        assert abs(steered.metrics[name] - vanilla.metrics[name]) > 1e-2, name


def test_wrong_answers_cost_only_their_tokens_and_are_omitted_past_window(backbone):
    item = replace(ITEM, context="go to Zyxwvutsrqponmlk.", question="Where?", answers=("A",), max_new_tokens=1)
    prompt_length = len(build_prompt_ids(backbone, item.context, item.question))
    wrong_length = len(Document(backbone, "x").prompt.answer_ids("Zyxwvutsrqponmlk"))
    costs = []
    for available_tokens in (wrong_length - 1, wrong_length):
        short_backbone = tiny_models.build_backbone(max_position_embeddings=prompt_length + available_tokens)
        document = short_backbone.read(item.context)
        start_count = short_backbone.token_layer_count
        (record,) = measure_items(document, [item], build_measures(["vanilla"]))
        assert not record.failed
        assert (record.metrics["answer_margin"] is None) == (available_tokens < wrong_length)
        costs.append(short_backbone.token_layer_count - start_count)
    assert 0 < costs[1] - costs[0] <= wrong_length * backbone.cfg.n_layers
