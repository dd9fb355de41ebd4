"""The three long-context models on their real weights. `make test-models` runs these, and downloads 10 GB."""

import json

import pytest
import torch

from experiments.plan.catalogue import METHODS, PROBES
from experiments.store import read_run
from recontext import Backbone, Recipe
from recontext.engine.attention.readout import Readout
from recontext.engine.context import Context
from recontext.engine.forward.prefill import prefill_prefix
from tests.helpers.tiny_models import assert_close

pytestmark = pytest.mark.large
MODELS = ["ibm-granite/granite-4.0-350m", "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"]
TEXT = "The mill stands by the river. Greta Norby built it in 1871. Her son Olav painted it red. It closed in 1950."
CHEAP_OPTIONS = {
    "amem": {"field_tokens": 2},
    "attribution": {"blocked": 3},
    "copies": {"copies": 2},
    "dilution": {"distractors": [0, 1]},
}


@pytest.fixture(scope="module", params=MODELS)
def backbone(request):
    """Load each model once, and make `Backbone.load` return it for every command."""
    loaded = Backbone.load(request.param, dtype="float32", device="cpu")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Backbone, "load", lambda *_, **__: loaded)
        patch.setattr("recontext.backbone._PROFILED_ITEMS", 2)
        patch.setattr("recontext.backbone._PROFILED_LENGTH", 60)
        yield loaded


def test_logits_and_attention_equal_eager_hugging_face(backbone):
    ids = backbone.read(TEXT).token_ids("Who built it?")
    backbone.model.set_attn_implementation("eager")
    with torch.no_grad():
        expected = backbone.model(torch.tensor([ids]), use_cache=False, output_attentions=True)
    backbone.model.set_attn_implementation("sdpa")
    context = Context(backbone, ids[:-20], cache=prefill_prefix(backbone, ids[:-20], chunk_size=40))
    (observation,) = context.observe_suffixes([ids[-20:]], 20, readouts=[Readout(backbone.all_heads, [{-1: 1.0}])])
    assert_close(observation.logits, expected.logits[0, -20:], 1e-3)
    # The 1B's first layer has scores of 2,500, where float32 has a resolution of 2e-4.
    assert_close(observation.attention[:, 0], torch.cat(expected.attentions).flatten(0, 1)[:, -1], 1e-3)


def test_reopened_document_batch_matches_single_questions(backbone, tmp_path):
    document, recipe, questions = (
        backbone.read(TEXT),
        Recipe(rounds=1, top_k=2),
        ["Who built it?", "When did it close?"],
    )
    single_results = [document.ask(question, recipe, max_new_tokens=5) for question in questions]
    document.save(tmp_path / "mill.safetensors")
    batch_results = backbone.open(tmp_path / "mill.safetensors").ask_many(questions, recipe, max_new_tokens=5)
    assert [result.answer for result in batch_results] == [result.answer for result in single_results]
    assert [result.rounds[0].evidence for result in batch_results] == [
        result.rounds[0].evidence for result in single_results
    ]
    assert "Greta Norby" in single_results[0].answer and "1950" in single_results[1].answer


def test_ask_answers_from_file(backbone, cli, tmp_path):
    (tmp_path / "mill.txt").write_text(TEXT)
    stdout = cli("ask", tmp_path / "mill.txt", "Who painted it?", "--max-new-tokens", 5, "--json")
    assert "Olav" in json.loads(stdout)["answer"]


@pytest.mark.parametrize(("role", "names"), [("methods", METHODS), ("probes", PROBES)])
def test_all_methods_and_probes_run(backbone, cli, tmp_path, role, names):
    lines = ["[[tasks]]", 'data = "builtin:needle"', "limit = 1", "length = 60"]
    if role == "methods":
        lines.append("max_new_tokens = 3")
    for name in names:
        options = {"name": name} | CHEAP_OPTIONS.get(name, {})
        lines += [f"[[{role}]]", *(f"{key} = {json.dumps(value)}" for key, value in options.items())]
    (tmp_path / "all.toml").write_text("\n".join(lines))
    cli("eval", tmp_path / "all.toml", "--model", backbone.spec.model, "--out", tmp_path / "run")
    records = list(read_run(tmp_path / "run").records())
    assert [record.error for record in records if record.failed] == []
    assert {record.name for record in records} >= set(names)


def test_heads_writes_sixteen_heads(backbone, cli, tmp_path):
    data = ["--data", "builtin:needle", "--limit", 2, "--length", 60]
    cli("heads", "--model", backbone.spec.model, *data, "--out", tmp_path / "heads.json")
    assert len(json.loads((tmp_path / "heads.json").read_text())["heads"]) == 16
