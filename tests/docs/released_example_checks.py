"""Assertions on the results of each page's released example.

Each function takes the example's global variables, and the arguments of its `print` calls. The models have random
weights, so their outputs are compared with eager Hugging Face or with each other.
"""

from pathlib import Path

import numpy as np
import pytest
import torch

from experiments.store import read_run
from tests.helpers import tiny_models


def assert_greedy_answer(document, question, result):
    """Assert that `result` has the start of the text that Hugging Face generates from its replayed prompt."""
    backbone = document.backbone
    prompt_ids = torch.tensor([document.token_ids(question, result.rounds[-1].pool if result.rounds else [])])
    output_ids = backbone.model.generate(prompt_ids, max_new_tokens=20, do_sample=False)
    expected = backbone.tokenizer.decode(output_ids[0, prompt_ids.shape[1] :], skip_special_tokens=True)
    assert result.answer and expected.strip().startswith(result.answer)


def assert_evidence_in_text(text, result):
    evidence = result.rounds[0].evidence
    assert evidence and all(text[span.start : span.end] == span.text for span in evidence)


def assert_hook_applied(document, hook, printed_answer, max_new_tokens):
    """Assert that `hook` changes the logits, and that `printed_answer` is the answer generated under it."""
    question = "Who built it?"
    unhooked_logits = document.logits(question)
    with document.backbone.hooks(fwd_hooks=[hook]):
        assert not torch.equal(document.logits(question), unhooked_logits)
        assert printed_answer == document.ask(question, max_new_tokens=max_new_tokens).answer != ""


def check_readme(variables, print_calls):
    document, result = variables["document"], variables["result"]
    assert_greedy_answer(document, "Who built it?", result)
    assert_evidence_in_text(document.text, result)
    hook = ("blocks.20.hook_resid_post", lambda resid, hook: resid * 1.1)
    assert_hook_applied(document, hook, print_calls[1][0], max_new_tokens=20)


def check_data_page(variables, print_calls):
    actual = [
        (question, [span.text for span in evidence], scores["exact_match"], scores["f1"])
        for question, evidence, scores in print_calls
    ]
    assert actual == [("Where?", ["It was in Oslo."], 1, 1), ("Who?", ["Greta rang."], 0, 0)]


def check_engine_page(variables, print_calls):
    backbone, document, logits = variables["backbone"], variables["document"], variables["logits"]
    assert backbone.tokenizer.decode(variables["sentence"]).strip() == "Greta Norby built it in 1871."
    expected_logits = tiny_models.run_eager_reference(backbone, variables["ids"]).logits[:, -logits.shape[1] :]
    tiny_models.assert_close(logits, expected_logits, 1e-3)
    tiny_models.assert_close(document.logits("Who built it?", variables["pool"]), logits)  # `document` was reopened
    assert 0 < abs(variables["gain"]) < float("inf")


def check_experiments_page(variables, print_calls):
    records = list(read_run("runs/longest").records())
    assert sorted(record.name for record in records) == ["longest", "longest", "vanilla", "vanilla"]
    assert len({record.metrics["answer_logprob"] for record in records}) == 4


def check_extending_page(variables, print_calls):
    metric_names = {"method": "answer_logprob", "probe": "last_norm"}
    assert sorted(role for role, *_ in print_calls) == ["method"] * 4 + ["probe"] * 2
    assert all(np.isfinite(metrics[metric_names[role]]) for role, _, _, metrics in print_calls)
    vanilla, amplified, norms = variables["records"]
    assert vanilla.metrics["answer_logprob"] != amplified.metrics["answer_logprob"]
    assert norms.metrics["last_norm"] == pytest.approx(norms.arrays["norm"][-1], rel=1e-3)
    [entropy] = variables["Entropy"]()(variables["document"], variables["items"][0])
    assert 0 < entropy.metrics["entropy"] < np.log(variables["document"].backbone.cfg.d_vocab)


def check_figures_page(variables, print_calls):
    assert Path("figure-1.pdf").read_bytes().startswith(b"%PDF")
    assert variables["drawn"].axes[0].get_title() == "(a) Retrieval" and "n = 36" in print_calls[0][0]


def check_hooks_page(variables, print_calls):
    document, question, answer = variables["document"], variables["question"], variables["answer"]
    hooked_logprob, erased_logprob = print_calls[0][0], print_calls[1][0]
    assert len({float(hooked_logprob), float(erased_logprob), float(document.logprob(question, answer))}) == 3
    assert variables["steering"].abs().max() > 0
    strongest_effects = [effect for _, effect, _ in print_calls[2:4]]
    assert all(sentence in variables["text"] and effect != 0 for sentence, effect, _ in print_calls[2:4])
    assert set(strongest_effects) <= set(variables["found"].by_sentence)
    config = document.backbone.cfg
    assert print_calls[4] == ((config.n_layers, config.n_heads),) and print_calls[5][0] > 0


def check_method_page(variables, print_calls):
    document, question = variables["document"], "Who built the mill?"
    assert_greedy_answer(document, question, variables["result"])
    assert_evidence_in_text(variables["text"], variables["result"])
    assert len(variables["relevance"]) == len(document.token_ids(question)) and variables["relevance"].min() >= 0
    custom_result = document.ask(question, variables["mine"], max_new_tokens=20)
    assert_greedy_answer(document, question, custom_result)
    assert print_calls == [(custom_result.answer,)]
    assert "The mill stands by the river." in [span.text for span in custom_result.rounds[0].evidence]
    if "results" in variables:  # release 0.1.0 had no `ask_many`
        first_result, second_result = variables["results"]
        assert_greedy_answer(document, question, first_result)
        assert_greedy_answer(document, "What did it grind?", second_result)


def check_probes_page(variables, print_calls):
    hook = ("blocks.21.attn.hook_z", variables["silence_head_8"])
    assert_hook_applied(variables["document"], hook, print_calls[0][0], max_new_tokens=12)
    cosines = np.asarray(print_calls[1][0])
    assert cosines.shape == (3,) and np.abs(cosines).max() <= 1 and cosines[0] != cosines[1]


def check_runs_page(variables, print_calls):
    row = variables["summary"].rows[0]
    values = [record.metrics[row.metric] for record in read_run("runs/nq").records()]
    assert (row.method, row.n) == ("vanilla", 2) and row.mean == pytest.approx(np.mean(values))
    assert print_calls == [("q1", {"f1": 0.5})]
    if "frame" in variables:  # release 0.1.0 had no `to_pandas` or `to_xarray`
        assert len(variables["frame"]) == len(list(read_run("paper_figs/results/main-135M").records()))
        assert variables["arrays"]["unembed_first"].dims == ("model", "item", "arm", "round", "layer")


def check_theory_page(variables, print_calls):
    cosines = variables["replay"]([1.5, 0, 0, 0], steps=4).cosine
    assert cosines == pytest.approx([0.933, 0.879, 0.927, 0.964, 0.981], abs=5e-4)
    claim = variables["CLAIMS"]["repaired"]
    assert claim.hypotheses(variables["mine"]) and claim.conclusion(variables["mine"])
    if "finding" in variables:  # release 0.1.0 had no slot model or user-defined claims
        assert variables["slot"](variables["attention"], [0], 0.25) == pytest.approx([0.325, 0.15, 0.525])
        assert variables["finding"].verdict == "refuted"
        assert variables["real"].n == 4 and not variables["conjecture"].hypotheses(variables["real"])


def check_replay_notebook(variables, print_calls):
    document, question, result = variables["document"], variables["question"], variables["result"]
    assert_greedy_answer(document, question, variables["vanilla"])
    assert_greedy_answer(document, question, result)
    assert_evidence_in_text(variables["text"], result)
    assert variables["states"].shape == (3, document.backbone.cfg.d_model)
    assert variables["moved"] > 0 and print_calls[-1] == ("same as before:", True)


def check_tracing_notebook(variables, print_calls):
    backbone, document = variables["backbone"], variables["document"]
    assert_greedy_answer(document, variables["question"], variables["result"])
    for name in ("through", "loss", "direct"):
        assert variables[name].shape == (backbone.cfg.n_layers, backbone.cfg.n_heads), name
        assert 0 < np.abs(variables[name]).max() < float("inf"), name
    assert float(variables["intact"]) == pytest.approx(variables["found"].logprob, abs=1e-3)
    tiny_models.assert_close(variables["lens"][-1, variables["token"]], variables["logit"], 1e-3)


CHECKS = {
    "README.md": check_readme,
    "docs/data.md": check_data_page,
    "docs/engine.md": check_engine_page,
    "docs/experiments.md": check_experiments_page,
    "docs/extending.md": check_extending_page,
    "docs/figures.md": check_figures_page,
    "docs/hooks.md": check_hooks_page,
    "docs/method.md": check_method_page,
    "docs/probes.md": check_probes_page,
    "docs/runs.md": check_runs_page,
    "docs/theory.md": check_theory_page,
    "examples/replay_and_hooks.ipynb": check_replay_notebook,
    "examples/trace_an_answer.ipynb": check_tracing_notebook,
}
