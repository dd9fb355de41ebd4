"""`Context` against eager Hugging Face, on every model family."""

import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from recontext import Backbone, Recipe
from recontext.engine import Context, GenerationState, Readout
from recontext.engine.attention import onednn
from recontext.engine.forward.prefill import prefill_prefix
from tests.helpers import tiny_models
from tests.helpers.tiny_models import assert_close, run_eager_reference

parametrize_families = pytest.mark.parametrize("family", tiny_models.FAMILIES)
RECIPE = Recipe(heads=tiny_models.HEADS, top_k=3)


def sample_ids(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, tiny_models.VOCABULARY_SIZE, (count,), generator=generator).tolist()


def compute_reference_logits(backbone, prompt_ids, continuation_ids):
    """Return the eager logits at the prompt's last token and at each token of the continuation."""
    return run_eager_reference(backbone, [*prompt_ids, *continuation_ids]).logits[0, len(prompt_ids) - 1 :]


def assert_matches_reference(context, suffixes, observations, replies):
    for suffix, observation, reply in zip(suffixes, observations, replies, strict=True):
        expected = compute_reference_logits(context.model, [*context.ids, *suffix], reply.ids)
        assert_close(observation.logits[0], expected[0])
        assert reply.ids == expected[:-1].argmax(-1).tolist()


@pytest.fixture(params=["fused", "onednn"])
def cpu_kernel(request, monkeypatch):
    if request.param == "onednn" and not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setattr(onednn, "IS_PREFERRED", request.param == "onednn")
    monkeypatch.setattr(onednn, "_MIN_KEY_COUNT", 50)  # Decoding steps then use oneDNN too.


@parametrize_families
def test_logits_match_eager_with_and_without_prefix(family, cpu_kernel, monkeypatch):
    monkeypatch.setattr(onednn, "_BLOCK_SCORES", 2**16)
    backbone = tiny_models.get_backbone(family)
    ids = sample_ids(700)  # Longer than a sliding window, a band of rows and a prefill chunk.
    expected = run_eager_reference(backbone, ids).logits[0]
    assert_close(backbone(ids)[0], expected)
    context = Context(backbone, ids[:540], cache=prefill_prefix(backbone, ids[:540], chunk_size=200))
    assert_close(context.observe_suffixes([ids[540:]], 160)[0].logits, expected[540:])


@parametrize_families
def test_branching_suffixes_match_separate_runs(family, cpu_kernel):
    backbone = tiny_models.get_backbone(family)
    context = Context(backbone, sample_ids(60))
    shared_ids = sample_ids(30, 1)
    suffixes = [shared_ids + sample_ids(170, 2), shared_ids + sample_ids(9, 3), sample_ids(40, 4), shared_ids[:20]]
    replies = [GenerationState.from_model(backbone, count) for count in (3, 1, 4, 3)]
    with context.share_kv_cache():
        observations = context.observe_suffixes(suffixes)
        context.generate_replies(suffixes, replies)
    assert_matches_reference(context, suffixes, observations, replies)
    assert max(len(reply.ids) for reply in replies) > 2


@parametrize_families
def test_attention_rows_and_relevance_match_eager(family):
    backbone, ids = tiny_models.get_backbone(family), sample_ids(90)
    patterns = torch.cat(run_eager_reference(backbone, ids).attentions)
    readout = Readout(backbone.all_heads, [{-10: 1.0}, {-1: 1.0}])
    (rows,) = Context(backbone, ids[:80]).read_attention([ids[80:]], [readout])
    assert_close(rows, patterns.flatten(0, 1)[:, [80, 89]], 1e-5)
    relevance = torch.zeros(90)
    for position in range(82, 90):
        attention = torch.stack([patterns[layer, head, position] for layer, head in tiny_models.HEADS]).mean(0)
        relevance = attention + 0.75 * relevance
        relevance /= relevance.sum()
    assert_close(backbone.relevance(ids, tiny_models.HEADS), relevance, 1e-6)


@parametrize_families
@pytest.mark.parametrize("has_template", [True, False])
def test_ask_matches_hf_generate(family, has_template):
    backbone, item = tiny_models.get_backbone(family, has_template), tiny_models.make_item()
    document = backbone.read(item.context)
    result = document.ask(item.question, RECIPE, max_new_tokens=6, stop_at_newline=False)
    assert result.rounds[0].evidence
    prompt = torch.tensor([document.token_ids(item.question, result.rounds[-1].pool)])
    hf_output = backbone.model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=6)
    assert result.answer == backbone.tokens.decode(hf_output[0, prompt.shape[1] :].tolist()).strip()


def test_batched_replies_and_gold_logprobs_match_eager():
    backbone, item = tiny_models.get_backbone(), tiny_models.make_item()
    document = backbone.read(item.context)
    spans = document.prompt.candidates(128).spans
    suffixes = [document.prompt.build_suffix(item.question, pool).ids for pool in (spans[:3], [], spans[:1], [])]
    replies = [GenerationState.from_model(backbone, count) for count in (5, 3, 0, 5)]
    gold_answers = ["Oslo harbour", "Oslo"]
    document.generate_replies(suffixes, replies, [document.prompt.encode_scorable_answers(gold_answers)] * 4)
    for suffix, reply in zip(suffixes, replies, strict=True):
        prompt_ids = document.ids + suffix
        assert len(reply.ids) == reply.max_new_tokens
        assert compute_reference_logits(backbone, prompt_ids, reply.ids)[:-1].argmax(-1).tolist() == reply.ids
        mean_logprobs = []
        for answer_ids in map(document.prompt.answer_ids, gold_answers):
            logprobs = compute_reference_logits(backbone, prompt_ids, answer_ids)[:-1].log_softmax(-1)
            mean_logprobs.append(logprobs[range(len(answer_ids)), answer_ids].mean())
        assert_close(reply.logprob, max(mean_logprobs))


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_reused_document_matches_new_document_in_any_order(family):
    backbone, item = tiny_models.get_backbone(family), tiny_models.make_item()
    requests = [
        (item.question, RECIPE),
        (item.question, Recipe(rounds=0)),
        ("Who swept it?", Recipe(3, 2, heads=[(0, 0)])),
    ]

    def run_request(document, question, recipe):
        rounds, reply = document.replay(question, recipe), GenerationState.from_model(backbone, 4)
        document.generate_answer(question, rounds[-1].pool if rounds else [], reply, ["Oslo"])
        return rounds, reply.ids, reply.logprob

    expected = [run_request(backbone.read(item.context), *request) for request in requests]
    document = backbone.read(item.context)
    for index in itertools.chain(*itertools.permutations(range(3))):
        assert run_request(document, *requests[index]) == expected[index]


def test_exception_inside_pass_leaves_cache_and_model_intact():
    backbone = tiny_models.get_backbone()
    prefix, suffix = sample_ids(50), sample_ids(20, 1)
    context = Context(backbone, prefix)
    with context.share_kv_cache():
        context.observe_suffixes([suffix])
        with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(type(backbone.layers[1].parts.mlp), "forward", lambda *_: 1 / 0)
            context.observe_suffixes([suffix[:9] + sample_ids(600, 2)])
        expected = run_eager_reference(backbone, prefix + suffix).logits[0, -1]
        assert_close(context.observe_suffixes([suffix])[0].logits[0], expected)
    assert backbone.model.config._attn_implementation == "eager"
    assert not any({"forward", "name"} & vars(module).keys() for module in backbone.model.modules())


def test_ask_computes_only_suffix_tokens_after_one_prefill():
    backbone, item = tiny_models.get_backbone(), tiny_models.make_item(length=1200)
    layer_count = backbone.cfg.n_layers
    initial_count = backbone.token_layer_count
    document = backbone.read(item.context)
    assert backbone.token_layer_count - initial_count == len(document.ids) * (layer_count - 1)

    keys_address = document.prefill().keys[0].data_ptr()
    initial_count = backbone.token_layer_count
    result = document.ask(item.question, RECIPE, max_new_tokens=5)
    pools = [[], *(replay_round.pool for replay_round in result.rounds)]
    question_ids, first_ids, second_ids = (document.prompt.build_suffix(item.question, pool).ids for pool in pools)
    shared_count = next(index for index, token in enumerate(first_ids) if token != second_ids[index])
    assert shared_count > 50
    # The first readout completes one layer, as the deepest head is in the second. The second readout caches its pool
    # for the answer pass, after which four more tokens are decoded.
    expected = len(question_ids) + len(first_ids) * layer_count + (len(second_ids) - shared_count + 4) * layer_count
    assert backbone.token_layer_count - initial_count == expected
    assert document.prefill().keys[0].data_ptr() == keys_address


def test_full_shared_tree_retains_its_earliest_suffixes(monkeypatch):
    monkeypatch.setattr(Context, "batch_token_limit", 100)
    backbone = tiny_models.get_backbone()
    context = Context(backbone, sample_ids(50, 9))
    suffixes = sorted(sample_ids(100, seed) for seed in range(5))
    replies = [GenerationState.from_model(backbone, 3) for _ in suffixes]
    with context.share_kv_cache():
        context.observe_suffixes(suffixes)
        initial_count = backbone.token_layer_count
        observations = context.observe_suffixes(suffixes)
        assert backbone.token_layer_count - initial_count == (2 * 1 + 3 * 100) * backbone.cfg.n_layers
        context.generate_replies(suffixes, replies)
    assert_matches_reference(context, suffixes, observations, replies)


class TensorSizeRecorder(TorchDispatchMode):
    max_element_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.max_element_count = max(self.max_element_count, result.numel())
        return result


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_largest_tensor_grows_linearly_with_document_length(family, cpu_kernel):
    backbone = Backbone(tiny_models.build_model(family, max_position_embeddings=8192), tiny_models.build_tokenizer())
    max_sizes = []
    for length in (1500, 6000):
        item = tiny_models.make_item(length=length)
        with TensorSizeRecorder() as recorder:
            document = backbone.read(item.context)
            with backbone.hooks(fwd_hooks=[("blocks.1.attn.hook_pattern", lambda pattern, hook: None)]):
                document.ask(item.question, Recipe(1, 1, heads=tiny_models.HEADS), max_new_tokens=2)
        max_sizes.append(recorder.max_element_count)
    assert max_sizes[1] < 5 * max_sizes[0] and max_sizes[1] < 6000**2 / 8
