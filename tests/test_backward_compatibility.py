"""The documented examples of every release still run, and the results of release 0.1.0 are reproduced."""

import json
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from probes.alignment import align
from recontext import Recipe, Wording, tasks
from tests.docs.released_example_checks import CHECKS
from tests.helpers import doc_examples, tiny_models

RELEASED_NUMBERS = json.loads((Path(__file__).parent / "fixtures/released_numbers.json").read_text(encoding="utf-8"))
PRETRAINED_MODEL = "SmolLM2-135M"
# The test of each of these pages asserts the results of its current code.
SEPARATELY_TESTED_PAGES = (
    "docs/extending.md",
    "docs/theory.md",
    "examples/replay_and_hooks.ipynb",
    "examples/trace_an_answer.ipynb",
)
# These index no late layer, so they run on a model with 3 layers, which is several times faster than `deep_backbone`.
SHALLOW_MODEL_PAGES = (
    "docs/extending.md",
    "docs/method.md",
    "examples/replay_and_hooks.ipynb",
    "examples/trace_an_answer.ipynb",
)
MODEL_NAME_LITERAL = re.compile(r'"(?:HuggingFaceTB|ibm-granite)/[^"]+"')


def collect_distinct_examples():
    """Return a parameter set for each released example, except one whose identical code another test runs."""
    covered_code = {
        doc_examples.normalise_code(doc_examples.read_current_example(page)) for page in SEPARATELY_TESTED_PAGES
    }
    parameter_sets = []
    for (release, page), code in doc_examples.read_released_examples().items():
        normalised_code = doc_examples.normalise_code(code)
        if normalised_code not in covered_code:
            covered_code.add(normalised_code)
            parameter_sets.append(pytest.param(page, code, id=f"{release}-{page}"))
    return parameter_sets


@pytest.mark.parametrize(
    "model_name",
    [
        pytest.param(name, marks=pytest.mark.pretrained) if name == PRETRAINED_MODEL else name
        for name in RELEASED_NUMBERS
    ],
)
def test_float32_results_match_first_release(model_name, request):
    if model_name == PRETRAINED_MODEL:
        backbone, heads = request.getfixturevalue("smol"), None
    else:
        backbone, heads = tiny_models.get_backbone(model_name), tiny_models.HEADS
    item = tasks.generate("twohop", 0, seed=0, length=300, depth=0.5, count_tokens=backbone.tokens.count)
    document = backbone.read(item.context, Wording.named("paper"))
    recipe = Recipe(heads=heads, top_k=4)

    result = document.ask(item.question, recipe, 6, False)
    relevance = document.relevance(item.question, result.rounds[0].pool, recipe)
    [alignment] = align(document, item, recipe, ["recontext"])

    expected = RELEASED_NUMBERS[model_name]
    assert result.answer == expected["answer"]
    assert [[span.start for span in replay_round.evidence] for replay_round in result.rounds] == expected["evidence"]
    tiny_models.assert_close(relevance[::40], expected["relevance"], 1e-6)
    tiny_models.assert_close(alignment.arrays["lens_logprob"][:, -1], expected["lens_logprob"], 1e-4)


@pytest.mark.parametrize(("page", "code"), collect_distinct_examples())
def test_released_example_gives_expected_results(page, code, cli, tiny_model_directory, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(lambda: plt.close("all"))
    doc_examples.create_input_files(code, cli, tiny_model_directory)
    if page in SHALLOW_MODEL_PAGES:
        code = MODEL_NAME_LITERAL.sub(lambda _: repr(tiny_model_directory), code)
    elif "Backbone.load" in code:
        request.getfixturevalue("deep_backbone")
    code = code.replace("16_000", "1_600")  # the tracing notebook's document must fit in the tiny model's window
    CHECKS[page](*doc_examples.run_example(code))
