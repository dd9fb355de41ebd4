"""Steering methods in batches and after replay, and the replay modes as methods of `eval`."""

from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch

from experiments.bench.dry_run import describe_plan
from experiments.measuring import measure_items
from experiments.plan.catalogue import build_measures
from experiments.plan.plan import Plan
from paper_figs.metric_names import COST_METRICS
from probes.causal import measure_ablation
from probes.common.answer_position import AnswerPosition
from recontext import EvidenceCopy, InputError, Recipe, Span
from recontext.engine.forward.forward_pass import ForwardPass
from tests.experiments.run_factories import read_records
from tests.helpers import tiny_models

CONTEXT_ITEM = tiny_models.make_item("twohop", length=200)
ITEMS = [
    replace(
        tiny_models.make_item("needle", index),
        context=CONTEXT_ITEM.context,
        evidence=CONTEXT_ITEM.evidence[index % 2 :][:1],
        max_new_tokens=3,
        stop_at_newline=False,
    )
    for index in range(3)
]
RECIPE = {"heads": "0-1,1-0", "top_k": 2}
HOOK_NAME = "blocks.0.hook_attn_out"


def get_gain(item):
    return 2.0 + ITEMS.index(item)


def amplify_one(document, item):
    return document.backbone.hooks(fwd_hooks=[(HOOK_NAME, lambda output, hook: get_gain(item) * output)])


def amplify_each(document, items):
    gains = torch.tensor([get_gain(item) for item in items])
    hooks = [(HOOK_NAME, lambda output, hook: gains[hook.ctx["sequence"], None] * output)]
    return document.backbone.hooks(fwd_hooks=hooks, batched=True)


def bias_one(document, item):
    return document.bias_span(item.evidence[0], get_gain(item))


def bias_each(document, items):
    edits = ExitStack()
    for sequence, item in enumerate(items):
        edits.enter_context(document.bias_span(item.evidence[0], get_gain(item), sequence=sequence))
    return edits


amplify_each.batched = bias_each.batched = True


@pytest.fixture
def document():
    return tiny_models.get_backbone().read(CONTEXT_ITEM.context)


@pytest.fixture
def passes(document, monkeypatch):
    """Return a list that receives the phase and the row count of each pass after the prefill."""
    pass_log, run_pass = [], ForwardPass.run

    def run_logged(forward_pass, tokens):
        pass_log.append((forward_pass.phase, forward_pass.layout.row_count))
        return run_pass(forward_pass, tokens)

    monkeypatch.setattr(ForwardPass, "run", run_logged)
    return pass_log


def run_methods(document, *methods, recipe=None):
    records = measure_items(document, ITEMS, build_measures(methods, recipe=recipe))
    assert [record.error for record in records if record.failed] == []
    return records


def assert_same_results(records, expected_records):
    for record, expected in zip(records, expected_records, strict=True):
        assert (record.output, record.evidence) == (expected.output, expected.evidence)
        no_costs = dict.fromkeys(COST_METRICS, 0)
        assert record.metrics | no_costs == pytest.approx(expected.metrics | no_costs, abs=1e-4)


@pytest.mark.parametrize("pool_options", [{}, {"pool_from": "gold"}])
@pytest.mark.parametrize(("batched", "unbatched"), [(amplify_each, amplify_one), (bias_each, bias_one)])
def test_batched_steering_matches_unbatched_in_shared_passes(document, passes, batched, unbatched, pool_options):
    records = run_methods(document, {"name": batched} | pool_options)
    assert [phase for phase, _ in passes] == ["answer", "decode", "decode"]
    assert_same_results(records, run_methods(document, {"name": unbatched} | pool_options))
    for record, unsteered in zip(records, run_methods(document, pool_options.get("pool_from", "vanilla")), strict=True):
        assert abs(record.metrics["answer_logprob"] - unsteered.metrics["answer_logprob"]) > 1e-3


def test_batched_steering_computes_each_prompt_once(document):
    prompt_starts = []

    def record_sequences(output, hook):
        prompt_starts.extend(hook.ctx["sequence"][hook.ctx["positions"] == len(document.ids)].tolist())

    def observe(document, items):
        return document.backbone.hooks(fwd_hooks=[(HOOK_NAME, record_sequences)], batched=True)

    observe.batched = True
    records = run_methods(document, observe)
    assert all(record.metrics["answer_margin"] is not None for record in records)
    assert prompt_starts == [0, 1, 2]


@pytest.mark.parametrize("pool_options", [{}, {"pool_from": "gold"}])
def test_error_in_batched_steering_fails_only_its_item(document, pool_options):
    def fail_on_second(document, items):
        document.backbone.add_hook(HOOK_NAME, lambda output, hook: 0 * output if ITEMS[1] in items else None)
        assert ITEMS[1] not in items
        return amplify_each(document, items)

    fail_on_second.batched = True
    records = measure_items(document, ITEMS, build_measures([{"name": fail_on_second} | pool_options]))
    assert [record.failed for record in records] == [False, True, False]
    assert_same_results(records[::2], run_methods(document, {"name": amplify_one} | pool_options)[::2])


@pytest.mark.parametrize("replay", ["text", "cached", "isolated"])
def test_steering_answers_after_unsteered_pool(document, replay):
    steering = {"name": amplify_each, "pool_from": "recontext"}
    records = run_methods(document, "recontext", steering, recipe=RECIPE | {"replay": replay})
    recipe = Recipe(heads=[(0, 1), (1, 0)], top_k=2, replay=replay)
    for item, replayed, steered in zip(ITEMS, records[::2], records[1::2], strict=True):
        pool = document.replay(item.question, recipe)[-1].pool
        assert pool and steered.evidence == replayed.evidence
        assert steered.options["pool.top_k"] == 2 and steered.options.get("pool.replay", "text") == replay
        expected = document.logprob(item.question, item.answers[0], pool)
        tiny_models.assert_close(replayed.metrics["answer_logprob"], expected)
        with amplify_one(document, item):
            expected = document.logprob(item.question, item.answers[0], pool)
        tiny_models.assert_close(steered.metrics["answer_logprob"], expected)


@pytest.mark.parametrize(
    ("neutral_method", "replay"),
    [
        ({"name": "attnsharp", "tau": 1.0}, "text"),
        *(({"name": "dysco", "boost": 1.0}, mode) for mode in ("text", "cached")),
    ],
)
def test_neutral_built_in_steering_matches_its_pool_method(document, neutral_method, replay):
    records = run_methods(document, "gold", neutral_method | {"pool_from": "gold"}, recipe={"replay": replay})
    assert_same_results(records[1::2], records[::2])


def test_controls_replay_as_their_matched_method(document):
    methods = [{"name": "recontext", "replay": "cached", "label": "cached"}]
    methods += [{"name": name, "match": "cached"} for name in ("random", "gold")]
    for item, record in zip(
        ITEMS * 3, sorted(run_methods(document, *methods), key=lambda record: record.method), strict=True
    ):
        offsets = [offset for round_offsets in record.evidence for offset in round_offsets]
        spans = [Span.of(document.text, *offset) for offset in offsets]
        pool = [EvidenceCopy(span, keys="cached", values="cached") for span in spans]
        assert pool and record.options["replay"] == "cached"
        expected = document.logprob(item.question, item.answers[0], pool)
        tiny_models.assert_close(record.metrics["answer_logprob"], expected)


def test_cached_replay_computes_fewest_token_layers(document):
    model = document.model
    document.get_rotary_layouts()
    counts = {}
    for replay in ("text", "cached", "isolated"):
        initial_count = model.token_layer_count
        run_methods(document, {"name": "recontext", "rounds": 1, "replay": replay, "generate": False}, recipe=RECIPE)
        counts[replay] = model.token_layer_count - initial_count
    assert counts["cached"] < min(counts["text"], counts["isolated"])


def test_cached_copies_verify_model_state_once(document, monkeypatch):
    prefill_calls = []
    cache = document.prefill()
    monkeypatch.setattr(document, "prefill", lambda: prefill_calls.append(None) or cache)
    pool = [EvidenceCopy(span, keys="cached", values="cached") for span in CONTEXT_ITEM.evidence]
    document.build_suffixes([(item.question, pool) for item in ITEMS])
    assert len(prefill_calls) == 1


def test_cached_replay_computes_no_token_of_the_copy(document):
    item = ITEMS[0]
    document.get_rotary_layouts()
    computed_tokens = {}
    for replay in ("text", "cached"):
        initial_count = document.model.token_layer_count
        (record,) = measure_items(document, [item], build_measures([{"name": "gold", "replay": replay}]))
        token_count = (document.model.token_layer_count - initial_count) / document.model.cfg.n_layers
        computed_tokens[replay] = token_count - record.metrics["replay_tokens"]
    assert computed_tokens["text"] - computed_tokens["cached"] == len(document.positions(item.evidence[0]))


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ([{"name": "dysco", "pool_from": "dac"}], "pool_from='dac', which is no replay method"),
        ([{"name": "dysco", "pool_from": "closed_book"}], "cannot have pool_from='closed_book'"),
        (
            [{"name": "gold", "replay": "cached", "label": "gold"}, {"name": "attnsharp", "pool_from": "gold"}],
            "cannot answer after a pool with replay='cached'",
        ),
        ([{"name": "recontext", "replay": "cached", "alone": True}], "alone=true.*replay='cached'"),
        ([{"name": "gold", "replay": "cached", "match": "recontext"}], "does not use replay"),
        ([{"name": "recontext", "replay": "copied"}], "replay"),
        ([{"name": "focused", "replay": "cached", "rounds": 2}], "rounds must be 1, got 2"),
    ],
)
def test_invalid_combination_is_rejected(methods, message):
    with pytest.raises(InputError, match=message):
        build_measures(methods)


def test_function_parameter_called_replay_remains_its_option():
    def select_first(query, replay="text"):
        return query.sentences

    (measure,) = build_measures([select_first, {"name": select_first, "replay": "twice"}])
    assert [series.options["replay"] for series in measure.series] == ["text", "twice"]


def test_run_pins_replay_mode_and_pool_options(tiny_model_directory, tmp_path):
    def run_plan(*methods, **recipe):
        task = {"data": "builtin:needle", "limit": 1, "length": 120, "max_new_tokens": 1}
        Plan([tiny_model_directory], [task], methods=list(methods), recipe=RECIPE | recipe).run(tmp_path)
        return {record.method: record.options for record in read_records(tmp_path)}

    steering = {"name": "dysco", "pool_from": "recontext", "label": "steered"}
    options = run_plan({"name": "recontext", "replay": ["text", "cached"]}, "random", steering)
    assert "replay" not in options["recontext replay=text"] | options["random"]
    assert options["recontext replay=cached"]["replay"] == "cached"
    assert run_plan(steering, "random", replay="text") == options
    with pytest.raises(InputError, match=r"pool\.replay"):
        run_plan(steering, replay="cached")
    with pytest.raises(InputError, match="replay=text, but in this run recontext has replay=cached"):
        run_plan("recontext", replay="cached")


def test_dry_run_refuses_cached_replay_for_learned_positions(tmp_path):
    model_directory = tiny_models.save_model(tmp_path, "gpt2")
    plan = Plan([model_directory], [{"data": "builtin:needle", "limit": 1, "length": 120}], methods=["recontext"])
    assert "1 records" in describe_plan(plan)
    with pytest.raises(InputError, match="learned positions"):
        describe_plan(plan.apply_overrides({}, {}, {"replay": "cached"}))


def test_probes_batch_their_interventions(document, passes):
    item = replace(CONTEXT_ITEM, max_new_tokens=1)
    for probe in ({"name": "attribution", "blocked": [2, 6]}, {"name": "copies", "copies": [2, 6]}):
        pass_counts = []
        for measure in build_measures(probes=[probe], recipe={"heads": "0-1"}):
            passes.clear()
            assert not measure_items(document, [item], [measure])[0].failed
            pass_counts.append(len(passes))
        assert pass_counts[0] == pass_counts[1]
    passes.clear()
    metrics = measure_ablation(AnswerPosition.from_item(document, item), item.evidence, [(0, 1)], seed=0)
    assert len(metrics) == 8 and len(passes) == 2
