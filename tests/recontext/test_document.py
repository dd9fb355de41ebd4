"""The public methods of `Document`, its batches, and the independence of its results from earlier calls."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from probes.interventions import ablate, block_attention
from recontext import Backbone, Document, InputError, Recipe, Span, Wording
from recontext.engine import prefix_state
from recontext.engine.hardware import batch_limits
from tests.helpers.tiny_models import (
    HEADS,
    assert_close,
    build_model,
    build_tokenizer,
    get_backbone,
    make_item,
    run_eager_reference,
)

ITEM = make_item()
RECIPE = Recipe(heads=HEADS, top_k=3)
QUESTIONS = [make_item(index=index).question for index in range(6)] + ["Who?", "Who?"]


def double_activation(activation, hook):
    return 2 * activation


def raise_error(activation, hook):
    raise KeyboardInterrupt if hook.ctx["phase"] == "decode" else ZeroDivisionError


READ_ONLY_HOOKS = [("blocks.0.hook_resid_pre", lambda residual, hook: None)]
EDITING_HOOKS = [("blocks.0.hook_mlp_out", double_activation)]
HOOK_CONTEXTS = {
    "none": lambda backbone: backbone.hooks(),
    "read-only": lambda backbone: backbone.hooks(fwd_hooks=READ_ONLY_HOOKS),
    "edit": lambda backbone: backbone.hooks(fwd_hooks=EDITING_HOOKS),
    "ablate": lambda backbone: ablate(backbone, [(1, 2)]),
    "block": lambda backbone: block_attention(backbone, [1], range(20, 60), 4),
}
OPERATIONS = {
    "ask": lambda document: [result.answer for result in document.ask_many(QUESTIONS[:2], RECIPE, 3)],
    "logprob": lambda document: document.logprob(QUESTIONS[0], "Oslo").item(),
    "relevance": lambda document: document.relevance(QUESTIONS[0], recipe=RECIPE).tolist(),
}


@pytest.mark.parametrize("family", ["llama", "gemma3", "granite-4"])
def test_logits_logprob_and_positions_match_the_full_prompt(family):
    backbone = get_backbone(family)
    document = backbone.read(ITEM.context)
    (gold,) = ITEM.evidence
    prompt_ids = document.token_ids(ITEM.question, [gold])
    answer_ids = document.prompt.answer_ids("Oslo harbour")
    hf_logits = run_eager_reference(backbone, prompt_ids + answer_ids).logits
    assert_close(document.logits(ITEM.question, [gold]), hf_logits[:, len(document.ids) : len(prompt_ids)])

    hf_logprobs = hf_logits[0, len(prompt_ids) - 1 : -1].log_softmax(-1)
    expected_logprob = hf_logprobs[range(len(answer_ids)), answer_ids].mean()
    assert_close(document.logprob(ITEM.question, "Oslo harbour", [gold]), expected_logprob)

    assert backbone.tokens.decode([prompt_ids[position] for position in document.positions(gold)]).strip() == gold.text
    with pytest.raises(InputError, match="not a slice"):
        document.positions(Span(0, 5, "Other"))


@pytest.mark.parametrize("family", ["llama", "gemma3"])
@pytest.mark.parametrize("suffix_tokens", [8192, 90])
def test_ask_many_equals_ask_for_each_question(family, suffix_tokens, monkeypatch):
    document = get_backbone(family).read(ITEM.context)
    single_results = [document.ask(question, RECIPE, 5) for question in QUESTIONS]
    limits = replace(batch_limits.get_batch_limits(torch.device("cpu")), suffix_tokens=suffix_tokens, question_count=5)
    monkeypatch.setattr(prefix_state, "get_batch_limits", lambda device: limits)
    batched_results = document.ask_many(QUESTIONS, RECIPE, max_new_tokens=5)
    assert batched_results == single_results
    assert len({result.answer for result in single_results}) > 1
    for actual, expected in zip(batched_results, single_results, strict=True):
        assert_close(actual.rounds[1].relevance, expected.rounds[1].relevance, 1e-6)
    assert document.ask_many([]) == []


def create_document(backbone, text, hooks_name):
    """Read `text` under the named hooks. With no hooks, the prefill is deferred until first use."""
    with HOOK_CONTEXTS[hooks_name](backbone):
        return Document(backbone, text) if hooks_name == "none" else backbone.read(text)


def run_operation(document, operation, hooks_name):
    with HOOK_CONTEXTS[hooks_name](document.backbone):
        return OPERATIONS[operation](document)


def test_results_do_not_depend_on_earlier_calls():
    backbone = Backbone(build_model().bfloat16(), build_tokenizer())  # bfloat16 rounding would expose any stale value.
    texts = [make_item(index=index, length=140).context for index in range(2)]
    case_counts = Counter()
    expected_outputs = {}
    for seed in range(12):
        rng = random.Random(seed)
        documents = []
        for _ in range(12):
            if not documents or rng.random() < 0.2:
                text, prefill_hooks = rng.choice(texts), rng.choice(["none", "none", "read-only", "edit"])
                documents.append((create_document(backbone, text, prefill_hooks), prefill_hooks, []))
                continue
            document, prefill_hooks, history = rng.choice(documents)
            operation, call_hooks = rng.choice([*OPERATIONS]), rng.choice([*HOOK_CONTEXTS])
            if rng.random() < 0.25:
                with (
                    pytest.raises((ZeroDivisionError, KeyboardInterrupt)),
                    backbone.hooks(fwd_hooks=[("blocks.1.hook_attn_out", raise_error)]),
                ):
                    run_operation(document, operation, call_hooks)
                history.append("exception")
                continue

            key = document.text, prefill_hooks, operation, call_hooks
            if key not in expected_outputs:
                new_document = create_document(backbone, document.text, prefill_hooks)
                new_document.prefill()
                expected_outputs[key] = run_operation(new_document, operation, call_hooks)
            assert run_operation(document, operation, call_hooks) == expected_outputs[key], (seed, history, key[1:])

            is_first_use = prefill_hooks == "none" and not history
            case_counts["after an exception"] += "exception" in history
            case_counts["after other hooks"] += bool(set(history) - {call_hooks, "exception"})
            case_counts["first use under a hook"] += is_first_use and call_hooks in ("edit", "ablate")
            case_counts["outside the prefill's hook"] += prefill_hooks == "edit" and call_hooks != "edit"
            history.append(call_hooks)
    assert len(case_counts) == 4
    assert min(case_counts.values()) >= 3, case_counts
    assert len({str(output) for output in expected_outputs.values()}) > 20


def test_read_only_hook_during_the_prefill_does_not_change_later_results():
    backbone = get_backbone()
    observed_phases = []
    hook = ("blocks.0.hook_resid_pre", lambda residual, hook: observed_phases.append(hook.ctx["phase"]))
    with backbone.hooks(fwd_hooks=[hook]):
        observed_document = backbone.read(ITEM.context)
    assert observed_phases
    reference_document = backbone.read(ITEM.context)
    with ablate(backbone, [(0, 1)]):
        assert_close(observed_document.logits("Who?"), reference_document.logits("Who?"), 1e-5)


@pytest.mark.parametrize(
    ("text", "question"), [("A ~ note. Another.", "What?"), ("A note.", "What ~ is?")], ids=["document", "question"]
)
def test_float16_overflow_raises_an_error_that_names_the_dtype(text, question):
    model = build_model()
    model.model.embed_tokens.weight.data[get_backbone().to_single_token("~")] = 1e5
    backbone = Backbone(model.half(), build_tokenizer())
    for recipe in (RECIPE, Recipe(rounds=0)):
        with pytest.raises(InputError, match=r"not finite: an overflow in float16.*bfloat16"):
            backbone.read(text).ask(question, recipe, 2)


def test_ask_raises_on_a_nan_from_a_hook():
    document = get_backbone().read(ITEM.context)

    def inject_nan(scores, hook):
        return scores * np.nan if hook.ctx["phase"] == "decode" else scores

    with (
        document.backbone.hooks(fwd_hooks=[("blocks.1.attn.hook_attn_scores", inject_nan)]),
        pytest.raises(InputError, match="not finite"),
    ):
        document.ask("Who?", Recipe(rounds=0), 3)


def test_final_norm_and_unembedding_run_in_float32():
    backbone = Backbone(build_model().bfloat16(), build_tokenizer())
    logits, cache = backbone.run_with_cache(list(range(5, 40)))
    residual = cache["resid_post", -1].double()
    norm = backbone.model.model.norm
    inverse_rms = (residual.square().mean(-1, keepdim=True) + norm.variance_epsilon).rsqrt()
    normalized = residual * inverse_rms * norm.weight.double()
    assert_close(logits, (normalized @ backbone.W_U.double()).detach(), 1e-5)


@pytest.mark.parametrize(
    ("reply", "ending"), [("Answer: ", "Answer: Oslo"), ("Answer:", "Answer: Oslo"), ('It is "', 'is "Oslo')]
)
def test_scored_answer_follows_one_space_or_a_quotation_mark(reply, ending):
    document = Document(get_backbone(), "A note.", Wording(reply=reply))
    ids = document.token_ids("Where?") + document.prompt.answer_ids("Oslo")
    assert document.backbone.tokens.decode(ids).endswith(ending)


def test_prefill_variant_uses_the_hooks_of_the_original_prefill():
    backbone = get_backbone()
    suffixes = [[5, 6, 7]]
    unedited = backbone.read(ITEM.context)
    with backbone.hooks(fwd_hooks=EDITING_HOOKS):
        edited = backbone.read(ITEM.context)
        for document in (unedited, edited):
            variant_logits = document.prefill_variant(document.ids).observe_suffixes(suffixes)[0].logits
            assert torch.equal(variant_logits, document.observe_suffixes(suffixes)[0].logits)
    with pytest.raises(InputError, match="hooks that it was read under"):
        edited.prefill_variant(edited.ids)
