"""`ReContextLM` in the real lm-evaluation-harness, against its `HFLM` and eager Hugging Face."""

import json
import sys

import lm_eval
import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from recontext import Backbone, InputError, Recipe
from recontext.engine import prefix_state
from recontext.integrations.lm_eval import ReContextLM
from recontext.integrations.lm_eval.__main__ import main
from tests.helpers import tiny_models
from tests.helpers.tiny_models import HEADS, assert_close, get_backbone
from tests.recontext.integrations.local_tasks import CONTEXTS, RECORDS, build_task_configs

RECIPE = Recipe(heads=HEADS, top_k=3)
PROMPT = f"{CONTEXTS[0]}\nWho built it?\nAnswer:"
OPTIONS = {"max_gen_toks": 6, "until": []}


def build_reference(model=None, **options):
    return HFLM(model or tiny_models.build_model(), tokenizer=tiny_models.build_tokenizer(), **options)


def build_requests(*arguments):
    return [Instance("loglikelihood", {}, request_arguments, 0) for request_arguments in arguments]


def evaluate_responses(model, **options):
    """Return the raw responses to each record, by task."""
    task_manager = TaskManager(include_defaults=False)
    results = lm_eval.simple_evaluate(
        model, tasks=build_task_configs(), task_manager=task_manager, bootstrap_iters=0, **options
    )
    return {task: [sample["resps"] for sample in samples] for task, samples in results["samples"].items()}


@pytest.fixture(autouse=True)
def _skip_environment_report(monkeypatch):
    """lm-eval's report of the environment runs `pip list`, which takes seconds."""
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)


@pytest.fixture
def prefilled_ids(monkeypatch):
    """Return a list that receives the tokens of each prefill."""
    calls, prefill = [], prefix_state.prefill_prefix

    def record_prefill(model, ids, *arguments, **options):
        calls.append(ids)
        return prefill(model, ids, *arguments, **options)

    monkeypatch.setattr(prefix_state, "prefill_prefix", record_prefill)
    return calls


@pytest.mark.parametrize("options", [{}, {"apply_chat_template": True, "system_instruction": "Be exact."}])
def test_no_rounds_equals_hugging_face_model(options):
    actual = evaluate_responses(ReContextLM(get_backbone(), rounds=0), **options)
    expected = evaluate_responses(build_reference(), **options)
    assert actual["generation"] == expected["generation"]
    assert any(text for ((text,),) in actual["generation"])
    assert_close(actual["choice"], expected["choice"])
    assert_close(actual["rolling"], expected["rolling"])


def test_edge_case_scores_equal_hugging_face_model():
    model, reference = ReContextLM(get_backbone(), rounds=0), build_reference()
    greedy_text = reference.generate_until(build_requests(("The", {"max_gen_toks": 1})))[0]
    requests = build_requests(
        ("The", greedy_text), ("", "No context"), ("", "<s>A BOS"), ("<s>A BOS", " too"), (PROMPT + " \n", "Olaf"),
        ("A <|im_end|> token\nWhy?", " é"),
    )  # fmt: skip
    actual, expected = model.loglikelihood(requests), reference.loglikelihood(requests)
    assert_close(actual, expected)
    assert {is_greedy for _, is_greedy in actual} == {True, False}


def test_rolling_windows_equal_hugging_face_model():
    requests = build_requests((CONTEXTS[0],), ("Short.",))
    expected = build_reference(max_length=40).loglikelihood_rolling(requests)
    assert_close(ReContextLM(get_backbone(), RECIPE, max_length=40).loglikelihood_rolling(requests), expected)


def test_stop_strings_and_repetition_penalty_equal_hugging_face_model():
    models = [tiny_models.build_model(), tiny_models.build_model()]
    for hf_model in models:
        hf_model.generation_config.repetition_penalty = 3.0
    model, reference = (
        ReContextLM(Backbone(models[0], tiny_models.build_tokenizer()), rounds=0),
        build_reference(models[1]),
    )
    options = {"max_gen_toks": 12}
    (text,) = reference.generate_until(build_requests((PROMPT, options)))
    requests = build_requests(
        (PROMPT, options), (PROMPT, options | {"until": [text[6:9]]}), (PROMPT, options | {"repetition_penalty": 1.0})
    )
    replies = model.generate_until(requests)
    assert replies == reference.generate_until(requests)
    assert len(set(replies)) == 3


def test_repeated_samples_differ_and_follow_torch_seed():
    model = ReContextLM(get_backbone(), RECIPE)
    requests = build_requests(*[(PROMPT, OPTIONS | {"temperature": 1.0})] * 2)
    samples = []
    for _ in range(2):
        torch.manual_seed(1)
        samples.append(model.generate_until(requests))
    assert samples[0] == samples[1]
    assert samples[0][0] != samples[0][1]


@pytest.mark.parametrize("has_template", [False, True])
def test_replay_equals_hugging_face_model_on_prompt_with_evidence(has_template, tmp_path):
    model, reference = ReContextLM(get_backbone(), RECIPE, evidence_path=tmp_path / "log"), build_reference()

    def build_prompt(evidence):
        text = f"{CONTEXTS[0]}\n{evidence}Who built it?\nAnswer:"
        return model.apply_chat_template([{"role": "user", "content": text}]) if has_template else text

    scores = model.loglikelihood(build_requests((build_prompt(""), " Olaf"), (build_prompt(""), " the old mill")))
    replies = model.generate_until(build_requests((build_prompt(""), OPTIONS)))
    scored, generated = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert scored["question"] == "Who built it?\nAnswer:"
    assert scored["evidence"]
    assert all(CONTEXTS[0][span["start"] : span["end"]] == span["text"] for span in scored["evidence"])

    def insert_evidence(record):
        lines = [f"- {span['text']}\n" for span in record["evidence"]]
        return build_prompt("".join(["Evidence from the document:\n", *lines, "\n"]))

    prompt = insert_evidence(scored)
    assert_close(scores, reference.loglikelihood(build_requests((prompt, " Olaf"), (prompt, " the old mill"))))
    assert replies == reference.generate_until(build_requests((insert_evidence(generated), OPTIONS)))


def test_selection_reads_context_and_not_continuation():
    relevances = []

    def record_relevance(query):
        relevances.append(query.document.relevance(query.question, recipe=RECIPE))
        return query.sentences

    model = ReContextLM(get_backbone(), Recipe(rounds=1, selector=record_relevance))
    for continuation in (" Olaf", " " + CONTEXTS[0][:80]):
        model.loglikelihood(build_requests((PROMPT, continuation)))
    expected = get_backbone().relevance(get_backbone().tokenizer.encode(PROMPT), HEADS)
    assert_close(relevances[0], expected, 1e-6)
    assert_close(relevances[1], expected, 1e-6)


@pytest.mark.parametrize(
    "options",
    [{"rounds": 0}, {"heads": HEADS}, {"heads": HEADS, "recipe": "focused"}, {"heads": HEADS, "replay": "cached"}],
)
def test_interleaved_requests_have_one_prefill_per_context(options, prefilled_ids):
    requests = [
        Instance("loglikelihood", record, (f"{record['context']}\n\n{record['question']}", f" {choice}"), 0)
        for choice in RECORDS[0]["choices"]
        for record in RECORDS
    ]
    model = ReContextLM(get_backbone(), **options)
    prefilled_ids.clear()
    scores = model.loglikelihood(requests)
    assert len([ids for ids in prefilled_ids if ids]) == len(CONTEXTS)
    assert_close(scores[:3], [model.loglikelihood([request])[0] for request in requests[:3]])


def test_prefill_is_shared_between_request_types_but_not_with_hooks(prefilled_ids):
    backbone = get_backbone()
    model, requests = ReContextLM(backbone, RECIPE), build_requests((PROMPT, " Olaf"))
    prefilled_ids.clear()
    model.generate_until(build_requests((PROMPT, OPTIONS)))
    scores = model.loglikelihood(requests)
    assert len(prefilled_ids) == 1
    with backbone.hooks(fwd_hooks=[("blocks.0.hook_resid_post", lambda value, hook: -value)]):
        assert model.loglikelihood(requests) != scores
    assert model.loglikelihood(requests) == scores


def test_nothing_is_truncated_or_ignored():
    model = ReContextLM(get_backbone(), RECIPE, max_length=100)
    with pytest.raises(InputError, match=r"max_length is 100\. No prompt is truncated"):
        model.loglikelihood(build_requests((PROMPT, " Olaf")))
    with pytest.raises(InputError, match="and 256 for its answer"):
        model.generate_until(build_requests(("A note.\nWho?", {})))
    with pytest.raises(InputError, match="nothing to replay"):
        model.loglikelihood(build_requests(("One line", " only")))
    with pytest.raises(InputError, match="no option 'num_beams'"):
        model.generate_until(build_requests((PROMPT, {"num_beams": 4})))
    for options, message in [
        ({"round": 1}, "no option 'round'"),
        ({"dtype": "float16"}, "no effect"),
        ({"max_length": 4096}, "window, 2048"),
        ({"question_pattern": "("}, "regular expression"),
        ({"evidence_path": "missing/log.jsonl"}, "existing directory"),
        ({"recipe": "best"}, "recontext or focused"),
    ]:
        with pytest.raises(InputError, match=message):
            ReContextLM(get_backbone(), **options)


def test_command_line_runs_registered_model(tiny_model_directory, tmp_path, monkeypatch, capsys):
    config = build_task_configs()[0]
    del config["custom_dataset"]
    lines = [f"{key}: {json.dumps(value)}" for key, value in config.items()]
    lines.append("custom_dataset: !function tests.recontext.integrations.local_tasks.load_records")
    (tmp_path / "choice.yaml").write_text("\n".join(lines))
    # Indexing lm-eval's 10,000 bundled tasks would take longer than all of these tests.
    initialize = TaskManager.__init__
    monkeypatch.setattr(
        TaskManager, "__init__", lambda *args, **options: initialize(*args, **options, include_defaults=False)
    )
    monkeypatch.setattr("recontext.backbone._PROFILED_ITEMS", 2)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")  # lm-eval sets it, and this restores it.
    model_args = f"pretrained={tiny_model_directory},dtype=float32,rounds=1,evidence_path={tmp_path / 'log'}"
    arguments = f"run --model recontext --model_args {model_args} --include_path {tmp_path} --tasks choice"
    monkeypatch.setattr(sys, "argv", ["recontext-lm-eval", *arguments.split()])
    monkeypatch.setattr("concurrent.futures.ProcessPoolExecutor", None)  # The table needs no other process.
    main()
    table = capsys.readouterr().out.replace(" ", "")
    assert "|Tasks|Version|" in table
    assert "|choice|" in table
    assert len((tmp_path / "log").read_text().splitlines()) == len(RECORDS)
    assert (get_model("recontext"), get_model("hf")) == (ReContextLM, HFLM)
