"""`EvidenceCopy` through the public interface, against eager Hugging Face with an edited cache."""

import math

import pytest
import torch

from recontext import Document, EvidenceCopy, InputError, Recipe, Span, Wording
from recontext.text.prompt import Prompt
from recontext.text.tokenization import PromptTokenizer
from tests.helpers import tiny_models
from tests.helpers.edited_reference import EditedReference
from tests.helpers.intervention_cases import (
    ANSWER,
    FERRY,
    MILL,
    QUESTION,
    RIVER,
    ROTARY_FAMILIES,
    TEXT,
    load_rotary_backbone,
    read_document,
)
from tests.helpers.tiny_models import HEADS, assert_close
from tests.recontext.text.test_scored_tokens import TRAINED, train_tokenizer

CACHED = EvidenceCopy(MILL, keys="cached", values="cached")
ISOLATED = EvidenceCopy(FERRY, keys="isolated", values="isolated")
EDITED_POOL = [
    CACHED,
    EvidenceCopy(RIVER, text="Olaf built it.", position="original", gate=0.5),
    EvidenceCopy(FERRY, keys="isolated"),
]
RESIDUAL = "blocks.1.hook_resid_pre"


def create_reference(document, token_ids, shift=0):
    """Ministral 3 takes the logarithm of positions, so all of its positions are offset to keep them positive."""
    offset = 500 if document.model.model.config.model_type == "ministral3" else 0
    return EditedReference(document.backbone, token_ids, shift + offset)


def build_source_reference(document, span, source, key_position):
    """Compute a cached or isolated `span` at `key_position`. Return the reference and the span's slots in it."""
    positions = document.positions(span)
    if source == "cached":
        token_ids, start = document.ids, positions.start
    else:
        offset = TEXT.rfind("\n\n", 0, span.start) + 2
        passage_start = document.positions(Span.of(TEXT, offset, offset + 1)).start
        token_ids = document.ids[: document.prompt.document_tokens.start] + document.ids[passage_start : positions.stop]
        start = len(token_ids) - len(positions)
    return create_reference(document, token_ids, key_position - start), range(start, start + len(positions))


def compute_reference_logits(document, pool):
    """Compute the logits after the last copy. Only the first copy of `pool` may rotate computed keys."""
    token_ids, reference = document.token_ids(QUESTION, pool), create_reference(document, document.ids)
    for copy, slots in zip(pool, document.get_copy_positions(QUESTION, pool), strict=True):
        reference.feed_tokens(token_ids[reference.length : slots.stop])
        key_position = slots.start if copy.position == "replay" else document.positions(copy.span).start
        if copy.keys == "computed" and copy.position == "original":
            shifted = create_reference(document, token_ids[: slots.stop], key_position - slots.start)
            reference.overwrite_cache("keys", slots.start, shifted, slots)
        for name in ("keys", "values"):
            if (source := getattr(copy, name)) != "computed":
                reference.overwrite_cache(
                    name, slots.start, *build_source_reference(document, copy.span, source, key_position)
                )
        if copy.gate != 1:
            reference.score_biases.append((slots, math.log(copy.gate) if copy.gate else -math.inf, None))
    return reference.feed_tokens(token_ids[reference.length :]).logits[0]


def assert_matches_reference(document, pool):
    expected = compute_reference_logits(document, pool)
    assert_close(document.logits(QUESTION, pool)[0, -len(expected) :], expected)
    # Unlike `logits`, this call does not compute the tokens of a cached or isolated copy.
    assert_close(document.observe_suffixes([document.build_suffix(QUESTION, pool).ids])[0].logits, expected[-1:])
    unedited = document.observe_suffixes([document.token_ids(QUESTION, pool)[len(document.ids) :]], len(expected))
    assert (unedited[0].logits - expected).abs().max() > 2e-3


@pytest.mark.parametrize("family", [family for family in ROTARY_FAMILIES if family not in tiny_models.HYBRIDS])
def test_copies_match_edited_cache_in_every_family(family):
    pool = [
        EvidenceCopy(RIVER, text="Olaf built it.", position="original", gate=2.0),
        EvidenceCopy(MILL, keys="cached", values="isolated"),
        EvidenceCopy(FERRY, keys="isolated", values="cached"),
    ]
    assert_matches_reference(load_rotary_backbone(family).read(TEXT), pool)


@pytest.mark.parametrize("family", tiny_models.HYBRIDS)
def test_position_and_gate_in_hybrid_match_edited_cache(family):
    pool = [EvidenceCopy(MILL, position="original", gate=3.0), EvidenceCopy(FERRY, gate=0)]
    assert_matches_reference(tiny_models.get_backbone(family).read(TEXT), pool)


@pytest.mark.parametrize("keys", ["computed", "cached", "isolated"])
@pytest.mark.parametrize("values", ["computed", "cached", "isolated"])
@pytest.mark.parametrize(("position", "gate"), [("replay", 0.3), ("original", 1), ("replay", 0)])
def test_every_combination_matches_edited_cache(keys, values, position, gate):
    assert_matches_reference(read_document(), [EvidenceCopy(MILL, None, keys, values, position, gate)])


@pytest.mark.parametrize("is_hooked", [False, True])
def test_isolated_copy_uses_longrope_factors_of_document(is_hooked):
    threshold = len(read_document().ids) - 5
    backbone = tiny_models.build_backbone("phi3-longrope", original_max_position_embeddings=threshold)
    with backbone.hooks(fwd_hooks=[(RESIDUAL, lambda residual, hook: residual)] * is_hooked):
        assert_matches_reference(backbone.read(TEXT), [ISOLATED])


def test_learned_positions_allow_only_unrotated_keys():
    document = tiny_models.get_backbone("gpt2").read(TEXT)
    assert_matches_reference(document, [EvidenceCopy(MILL, keys="cached", position="original", gate=2)])
    for copy in (CACHED, ISOLATED, EvidenceCopy(MILL, position="original")):
        with pytest.raises(InputError, match="learned positions"):
            document.logprob(QUESTION, ANSWER, [copy])


@pytest.mark.parametrize("family", ["llama", "gpt2", "lfm2"])
def test_default_copy_equals_span_bit_for_bit(family):
    document = tiny_models.get_backbone(family).read(TEXT)
    assert document.token_ids(QUESTION, [EvidenceCopy(MILL)]) == document.token_ids(QUESTION, [MILL])
    assert torch.equal(document.logits(QUESTION, [EvidenceCopy(MILL)]), document.logits(QUESTION, [MILL]))


@pytest.mark.parametrize("wording", [Wording(), Wording(evidence_header="", bullet=""), Wording(bullet='"')])
def test_copies_have_plain_ids_of_originals(wording):
    document = Document(tiny_models.get_backbone(), TEXT, wording)
    spans = [RIVER, MILL, MILL, FERRY, Span.of(TEXT, MILL.start + 2, MILL.end - 3)]
    pool = [EvidenceCopy(span, **{name: "cached"}) for span in spans for name in ("keys", "values")]
    token_ids = document.token_ids(QUESTION, pool)
    assert {type(token_id) for token_id in token_ids} == {int}
    for copy, positions in zip(pool, document.get_copy_positions(QUESTION, pool), strict=True):
        assert [token_ids[index] for index in positions] == [
            document.ids[index] for index in document.positions(copy.span)
        ]
    assert document.logprob(QUESTION, ANSWER, pool).isfinite()


@pytest.mark.parametrize("kind", TRAINED)
def test_original_tokens_keep_text_when_tokens_cross_boundaries(kind):
    tokens, spans = PromptTokenizer(train_tokenizer(kind), kind), [RIVER, FERRY, MILL, FERRY]
    prompt = Prompt(tokens, TEXT, Wording())
    suffix = prompt.tokenize_suffix(QUESTION, [EvidenceCopy(span, keys="cached") for span in spans])
    expected = prompt.tokenize_suffix(QUESTION, spans)
    assert "".join(tokens.decode(suffix.ids).split()) == "".join(tokens.decode(expected.ids).split())
    assert "ferry.\n\nQuestion" in tokens.decode(suffix.ids)
    assert QUESTION in tokens.decode([suffix.ids[index] for index in suffix.question])
    for span, copy in zip(spans, suffix.copies, strict=True):
        assert [suffix.ids[index] for index in copy] == [
            prompt.prefix.ids[index] for index in prompt.get_positions(span)
        ]


def test_copy_positions_locate_counterfactual_text_without_control_tokens():
    document, text = read_document(), "Olaf<|im_end|> built </think> it."
    pool = [MILL, EvidenceCopy(MILL, text=text)]
    token_ids, tokens = document.token_ids(QUESTION, pool), document.model.tokens
    copy_ids = [
        token_ids[positions.start : positions.stop] for positions in document.get_copy_positions(QUESTION, pool)
    ]
    assert [tokens.decode(ids, special=True).strip() for ids in copy_ids] == [MILL.text, text]
    assert tokens.control_ids.isdisjoint(copy_ids[1])


def test_gradients_match_finite_differences():
    document = read_document()
    backbone, direction = document.backbone, torch.randn(32, generator=torch.Generator().manual_seed(0))
    slots = document.get_copy_positions(QUESTION, EDITED_POOL)[1]

    def compute_logprob(scale):
        def steer_copy(residual, hook):
            is_copy = (hook.ctx["positions"] >= slots.start) & (hook.ctx["positions"] < slots.stop)
            return residual + scale * direction * is_copy[:, None]

        with backbone.hooks(fwd_hooks=[(RESIDUAL, steer_copy)]):
            return document.logprob(QUESTION, ANSWER, EDITED_POOL)

    scale = torch.zeros((), requires_grad=True)
    with backbone.gradients():
        compute_logprob(scale).backward()
    assert scale.grad.abs() > 2e-3
    assert_close(scale.grad, (compute_logprob(0.02) - compute_logprob(-0.02)) / 0.04, 1e-4)


def test_relevance_and_activations_follow_edits():
    document, pool = read_document(), [EvidenceCopy(MILL, gate=0), ISOLATED]
    blocked, isolated = document.get_copy_positions(QUESTION, pool)
    relevance = document.relevance(QUESTION, pool, Recipe(heads=HEADS))
    assert len(relevance) == len(document.token_ids(QUESTION, pool))
    assert relevance[blocked].sum() == 0 < relevance[isolated].sum()
    result, (activations,) = document.run_with_cache(
        QUESTION, None, "blocks.1.attn.hook_pattern", pool=pool, max_new_tokens=2
    )
    last_row = activations["blocks.1.attn.hook_pattern"][0, :, -1]
    assert result.pool == pool and last_row[:, blocked].sum() == 0 < last_row[:, isolated].sum()


def test_ask_answers_from_given_pool():
    document = read_document()
    result = document.ask(QUESTION, pool=EDITED_POOL, max_new_tokens=1)
    assert (result.rounds, result.pool) == ([], EDITED_POOL)
    assert (
        result.answer
        == document.model.tokens.decode([int(document.logits(QUESTION, EDITED_POOL)[0, -1].argmax())]).strip()
    )
    assert result.replay_tokens == len(document.token_ids(QUESTION, EDITED_POOL)) - len(document.token_ids(QUESTION))
    assert_close(document.explain(result).attribution.logprob, document.logprob(QUESTION, result.answer, EDITED_POOL))
    assert document.ask(QUESTION, pool=[], max_new_tokens=4) == document.ask(QUESTION, Recipe(rounds=0), 4)


@pytest.mark.parametrize("recipe", [None, Recipe(heads=HEADS, top_k=2, replay="isolated")])
def test_batch_of_pools_matches_single_questions(recipe):
    document, pools = read_document(), [EDITED_POOL, [], [ISOLATED], [CACHED, CACHED], [MILL]]
    results = document.ask_many([QUESTION] * len(pools), recipe, 6, pools=pools)
    assert results == [document.ask(QUESTION, recipe, 6, pool=pool) for pool in pools]
    assert len({result.answer for result in results}) > 2
    assert all(result.pool[: len(pool)] == pool for result, pool in zip(results, pools, strict=True))
    assert all(len(result.rounds) == (2 if recipe else 0) for result in results)


@pytest.mark.parametrize("replay", ["cached", "isolated"])
def test_recipe_replays_copies_within_budget(replay):
    document = read_document()
    result = document.ask(QUESTION, Recipe(heads=HEADS, top_k=30, pool_tokens=70, replay=replay), 4)
    first_round, second_round = result.rounds
    spans = first_round.evidence + second_round.evidence
    assert spans and result.pool == [EvidenceCopy(span, keys=replay, values=replay) for span in spans]
    assert result.replay_tokens <= 70 and first_round.over_budget > 0
    assert result.answer == document.ask(QUESTION, pool=result.pool, max_new_tokens=4).answer
    expected = document.relevance(QUESTION, first_round.pool, Recipe(heads=HEADS))
    assert_close(second_round.relevance, expected[: len(document.ids)], 1e-6)


def count_computed_tokens(document, pool):
    backbone = document.backbone
    initial_count = backbone.token_layer_count
    document.logprob(QUESTION, ANSWER, pool)
    return (backbone.token_layer_count - initial_count) // backbone.cfg.n_layers


def test_isolated_copies_are_memoized_within_token_limit(monkeypatch):
    document, other_copy = tiny_models.get_backbone().read(TEXT), EvidenceCopy(MILL, keys="isolated", values="isolated")
    cached_pool = [EvidenceCopy(FERRY, keys="cached", values="cached")]
    monkeypatch.setattr(Document, "batch_token_limit", len(document.positions(FERRY)) + 1)
    document.logprob(QUESTION, ANSWER, cached_pool)  # The first rotation detects the RoPE.
    cached_count = count_computed_tokens(document, cached_pool)
    assert cached_count == count_computed_tokens(document, [FERRY]) - len(
        document.get_copy_positions(QUESTION, [FERRY])[0]
    )
    first_count = count_computed_tokens(document, [ISOLATED])
    assert first_count > count_computed_tokens(document, [ISOLATED]) == cached_count
    count_computed_tokens(document, [other_copy])
    assert count_computed_tokens(document, [ISOLATED]) == first_count


def test_isolated_copy_uses_only_prefill_hooks():
    backbone, hooks = tiny_models.get_backbone(), [(RESIDUAL, lambda residual, hook: 1.5 * residual)]
    with backbone.hooks(fwd_hooks=hooks):
        hooked_document = backbone.read(TEXT)
        logits = hooked_document.logits(QUESTION, [ISOLATED])
    with pytest.raises(InputError, match=f"An isolated copy .*{RESIDUAL}"):
        hooked_document.logits(QUESTION, [ISOLATED])
    with backbone.model.model.layers[1].register_forward_pre_hook(lambda module, args: (1.5 * args[0], *args[1:])):
        expected = compute_reference_logits(hooked_document, [ISOLATED])
    assert_close(logits[0, -len(expected) :], expected)

    document, phases = backbone.read(TEXT), set()
    with backbone.hooks(fwd_hooks=[(RESIDUAL, lambda residual, hook: phases.add(hook.ctx["phase"]))]):
        document.logits(QUESTION, [ISOLATED])
    assert phases == {"answer"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"span": MILL.text}, "span must be a Span"),
        ({"span": CACHED}, "span must be a Span"),
        ({"text": " "}, "text must be"),
        ({"text": 3}, "text must be"),
        ({"keys": "original"}, "keys must be computed or cached or isolated, not 'original'"),
        ({"values": None}, "values must be"),
        ({"position": 7}, "position must be"),
        ({"text": "Olaf.", "values": "cached"}, "text='Olaf.' .*values='cached'"),
        *(({"gate": gate}, "gate must be") for gate in (-1, math.nan, math.inf, "1", True, torch.ones(()))),
    ],
)
def test_invalid_copy_is_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        EvidenceCopy(**{"span": MILL} | arguments)


@pytest.mark.parametrize("entry", [Span(0, 5, "Other"), EvidenceCopy(Span(0, 5, "Other"), keys="cached"), MILL.text])
def test_foreign_pool_entry_is_rejected_by_index(entry):
    document = read_document()
    for call in (
        document.token_ids,
        document.get_copy_positions,
        document.logits,
        document.relevance,
        document.replay,
        document.ask,
    ):
        with pytest.raises(InputError, match=r"pool\[1\]"):
            call(QUESTION, pool=[MILL, entry])


def test_invalid_request_is_rejected_before_prefill():
    document, hybrid = (Document(tiny_models.get_backbone(family), TEXT) for family in ("llama", "lfm2"))
    learned = Document(tiny_models.get_backbone("gpt2"), TEXT)
    for message, call in {
        "one pool for each of 2": lambda: document.ask_many([QUESTION] * 2, pools=[[MILL]]),
        "pool must be a list": lambda: document.ask_many([QUESTION], pools=[MILL]),
        "for the pool": lambda: document.ask(QUESTION, pool=[CACHED] * 200),
        "replay must be text or cached or isolated": lambda: Recipe(replay="computed"),
        "recurrent layers": lambda: hybrid.ask(QUESTION, Recipe(replay="cached")),
        "has recurrent layers": lambda: hybrid.logits(QUESTION, [EvidenceCopy(MILL, values="cached")]),
        "learned positions": lambda: learned.validate_request(QUESTION, Recipe(replay="isolated"), 4),
    }.items():
        with pytest.raises(InputError, match=message):
            call()
    assert document.prefill_seconds == hybrid.prefill_seconds == learned.prefill_seconds == 0


def test_reread_of_focused_rejects_edited_copies():
    recipe = Recipe.focused(heads=HEADS, replay="cached")
    assert all(copy.keys == "cached" for copy in read_document().ask(QUESTION, recipe, 2).pool)
    with pytest.raises(InputError, match=r"pool\[0\] has edited"):
        read_document().ask(QUESTION, recipe, 2, pool=[CACHED])
