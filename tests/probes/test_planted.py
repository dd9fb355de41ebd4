"""The probes on ground truth: a model with one planted retrieval circuit."""

import itertools
import random

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from probes.common.answer_position import AnswerPosition
from probes.direct_logit_attribution import attribute_logit
from probes.head_recall import Recall, compute_recall_by_set
from probes.head_scores import score_heads
from probes.interventions import ablate
from probes.sweeps import Asked, ablate_heads, patch_paths
from recontext import Backbone, HeadSet, Recipe, Span, Wording
from recontext.method.head_profiling import select_top_heads
from recontext.text.item import Item
from tests.helpers import tiny_models

PAPER_WORDING = Wording.named("paper")
QUERY_HEAD = (0, 0)
RETRIEVAL_HEAD = (1, 2)
PAIR_COUNT = 12
WORDS = ["?", ".", "Answer:", *(f"{kind}{index}" for kind in ("Key", "value") for index in range(PAIR_COUNT))]
KEY_TOKENS = slice(3, 3 + PAIR_COUNT)
VALUE_TOKENS = slice(3 + PAIR_COUNT, None)

# Dimensions of the residual stream.
KEY_DIMS, VALUE_DIMS, QUERY_DIMS, OUTPUT_DIMS = (
    slice(block * PAIR_COUNT, (block + 1) * PAIR_COUNT) for block in range(4)
)
IS_KEY_DIM = 4 * PAIR_COUNT
POSITION_DIM = IS_KEY_DIM + 1


def build_word_tokenizer():
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="?"))
    splitters = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Split(".", "isolated")]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splitters)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def plant_embeddings(model):
    """Set one-hot embeddings and unembeddings, and disable the layer norms and the MLPs."""
    transformer = model.transformer
    embedding = transformer.wte.weight
    for weight in (embedding, transformer.wpe.weight, model.lm_head.weight):
        weight.zero_()
    # Two large opposite entries fix every layer norm's mean and scale, which makes it the identity.
    embedding[:, 62] = 100
    embedding[:, 63] = -100
    for norm in (transformer.ln_f, *(block.ln_1 for block in transformer.h)):
        norm.weight.fill_(100 / 32**0.5)
        norm.weight[62:] = 0
    for block in transformer.h:
        block.mlp.c_proj.weight.zero_()
    embedding[KEY_TOKENS, KEY_DIMS] = torch.eye(PAIR_COUNT)
    embedding[VALUE_TOKENS, VALUE_DIMS] = torch.eye(PAIR_COUNT)
    embedding[KEY_TOKENS, IS_KEY_DIM] = 1
    transformer.wpe.weight[:, POSITION_DIM] = torch.arange(256) / 256
    model.lm_head.weight[VALUE_TOKENS, OUTPUT_DIMS] = 10 * torch.eye(PAIR_COUNT)


def clear_head(model, layer, head):
    """Zero a head's weights, and return views of its query, key, value [d_model, d_head] and output weights."""
    attention = model.transformer.h[layer].attn
    input_weights = attention.c_attn.weight.view(64, 3, 4, 16)[:, :, head].zero_()
    output_weights = attention.c_proj.weight.view(4, 16, 64)[head].zero_()
    return *input_weights.unbind(1), output_weights


def plant_circuit(model):
    """Make `QUERY_HEAD` move the question's key to the last position, and `RETRIEVAL_HEAD` copy that key's value."""
    identity = torch.eye(PAIR_COUNT)
    _, keys, values, outputs = clear_head(model, *QUERY_HEAD)
    model.transformer.h[0].attn.c_attn.bias[0] = 4  # a constant query
    keys[IS_KEY_DIM, 0] = 100
    keys[POSITION_DIM, 0] = 256  # the last key has the highest score
    values[KEY_DIMS, :PAIR_COUNT] = identity
    outputs[:PAIR_COUNT, QUERY_DIMS] = identity

    queries, keys, values, outputs = clear_head(model, *RETRIEVAL_HEAD)
    queries[QUERY_DIMS, :PAIR_COUNT] = 8 * identity
    keys[VALUE_DIMS, :PAIR_COUNT] = 8 * identity
    values[VALUE_DIMS, :PAIR_COUNT] = identity
    outputs[:PAIR_COUNT, OUTPUT_DIMS] = identity


@pytest.fixture(scope="module")
def backbone():
    """Build a model that answers `Key3` with `value3`. The heads outside the circuit have small random weights."""
    sizes = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256, "vocab_size": len(WORDS)}
    config = transformers.GPT2Config(**sizes, tie_word_embeddings=False, bos_token_id=None, eos_token_id=None)
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(config).requires_grad_(False)
    plant_embeddings(model)
    plant_circuit(model)
    return Backbone(model, build_word_tokenizer())


def iter_cases(backbone, count=PAIR_COUNT):
    """Yield a document and an item for each of the first `count` keys."""
    for key in range(count):
        order = random.Random(key).sample(range(PAIR_COUNT), PAIR_COUNT)
        context = "\n\n".join(f"Key{index} value{index}." for index in order)
        start = context.index(f"Key{key} ")
        gold = Span.of(context, start, context.index(".", start) + 1)
        yield backbone.read(context, PAPER_WORDING), Item(str(key), context, f"Key{key}", (f"value{key}",), (gold,))


def measure_accuracy(backbone, ablated_heads):
    is_correct = []
    for document, item in iter_cases(backbone):
        with ablate(backbone, ablated_heads):
            is_correct.append(document.ask(item.question, Recipe(rounds=0), 1).answer == item.answers[0])
    return np.mean(is_correct)


def test_attention_scores_rank_retrieval_head_first(backbone):
    scores_by_item = [score_heads(document, item, top_k=1) for document, item in iter_cases(backbone)]
    assert len(scores_by_item[0]) == 6
    for name in scores_by_item[0].keys() - {"causal"}:
        mean_scores = np.mean([scores[name] for scores in scores_by_item], axis=0)
        assert select_top_heads(mean_scores, 1) == [RETRIEVAL_HEAD], name
        assert mean_scores[RETRIEVAL_HEAD] > 0.5 > np.sort(mean_scores.ravel())[-2], name


def test_attribution_finds_retrieval_head_and_gold_sentence(backbone):
    # The retrieval head's softmax is saturated, so its gradient is near zero. Scaling the query down restores it.
    hooks = [("blocks.1.attn.hook_q", lambda query, hook: query / 4)]
    for document, item in iter_cases(backbone):
        with backbone.hooks(fwd_hooks=hooks):
            attribution = document.attribution(item.question, item.answers[0])
            causal_scores = score_heads(document, item)["causal"]
        layer, head, sentence_index = np.unravel_index(attribution.scores.argmax(), attribution.scores.shape)
        assert (layer, head) == RETRIEVAL_HEAD
        assert attribution.sentences[sentence_index] == item.evidence[0]
        assert attribution.strongest(1) == [sentence_index]
        assert select_top_heads(causal_scores, 1) == [RETRIEVAL_HEAD]


def test_ablate_heads_finds_both_heads_of_circuit(backbone):
    for document, item in iter_cases(backbone, 4):
        effects = ablate_heads(Asked(document, item.question), item.answers[0]).effects
        assert {tuple(head) for head in np.argwhere(effects < -1)} == {QUERY_HEAD, RETRIEVAL_HEAD}


def test_patch_paths_finds_only_planted_query_composition(backbone):
    for key, (document, item) in enumerate(iter_cases(backbone, 3)):
        asked, source = Asked(document, item.question), Asked(document, f"Key{key + 1}")
        strong_paths = set()
        for part, head in itertools.product("qkv", range(4)):
            effects = patch_paths(asked, source, item.answers[0], [(1, head)], part, at="last").effects
            strong_paths |= {(tuple(sender), (1, head), part) for sender in np.argwhere(abs(effects) > 1)}
        assert strong_paths == {(QUERY_HEAD, RETRIEVAL_HEAD, "q")}


def test_ablate_reduces_accuracy_only_within_circuit(backbone):
    other_heads = [head for head in backbone.all_heads if head not in (QUERY_HEAD, RETRIEVAL_HEAD)]
    assert measure_accuracy(backbone, other_heads) == 1
    assert measure_accuracy(backbone, [RETRIEVAL_HEAD]) <= 0.25


def test_recall_by_set_separates_retrieval_head_from_other_head(backbone):
    head_sets = [([RETRIEVAL_HEAD], "last"), ([(1, 0)], "last")]
    recalls = [compute_recall_by_set(document, item, head_sets, top_k=1) for document, item in iter_cases(backbone)]
    retrieval_recall, other_recall = np.mean(recalls, axis=0)
    assert retrieval_recall == 1 and other_recall < 0.5


def test_direct_attribution_ranks_retrieval_head_first(backbone):
    for document, item in iter_cases(backbone):
        attribution = attribute_logit(AnswerPosition.from_item(document, item), [[]])
        assert select_top_heads(attribution.heads[0], 1) == [RETRIEVAL_HEAD]


def test_recall_probe_compares_heads_with_default_and_random_sets(backbone, monkeypatch):
    monkeypatch.setattr(backbone.head_resolver, "assigned", HeadSet("gpt2", [(1, 0)], "qr", "none"))
    probe = Recall(recipe=Recipe(heads=[RETRIEVAL_HEAD], top_k=1))
    measurements = [measurement for document, item in iter_cases(backbone) for measurement in probe(document, item)]
    means = {name: np.mean([measurement.metrics[name] for measurement in measurements]) for name in probe.metrics}
    assert means["recall"] == 1 and means["standing_recall"] < 0.5 and 0 < means["random_recall"] < 0.5
    assert means["recall_over_standing"] == pytest.approx(1 - means["standing_recall"])
    assert means["recall_over_random"] == pytest.approx(1 - means["random_recall"])


@pytest.mark.parametrize(("separator", "has_same_tokens"), [(" ", True), ("\n", False), (" (", False)])
def test_retrieval_score_is_independent_of_answer_tokenization(separator, has_same_tokens):
    backbone = tiny_models.get_backbone()
    text = f"The keeper rang the bell.{separator}harbour lights came on."
    item = Item("one", text, "What?", ("harbour",), (Span.of(text, text.index("harbour"), len(text)),))
    document = backbone.read(text, PAPER_WORDING)
    answer_ids = document.prompt.answer_ids("harbour")
    start = document.positions(item.evidence[0]).start
    assert (document.ids[start : start + len(answer_ids)] == answer_ids) == has_same_tokens

    def attend_to_answer(pattern, hook):
        return torch.nn.functional.one_hot(torch.tensor(start), pattern.shape[-1]).expand_as(pattern).to(pattern)

    def predict_first_token(residual, hook):
        return backbone.W_U[:, answer_ids[0]].div(backbone.ln_final.w).expand_as(residual)

    hooks = [("blocks.1.attn.hook_pattern", attend_to_answer), ("blocks.2.hook_resid_post", predict_first_token)]
    with backbone.hooks(fwd_hooks=hooks):
        assert score_heads(document, item)["retrieval"][1].tolist() == [1.0] * 4
