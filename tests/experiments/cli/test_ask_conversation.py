"""The system prompt, follow-up and sampling flags of `recontext ask`."""

import json

from recontext import Recipe
from tests.helpers import tiny_models


def test_flags_equal_python_options(cli, tiny_model_directory, tmp_path):
    (tmp_path / "note.txt").write_text("Olaf built the mill.")
    flags = "--json --rounds 0 --max-new-tokens 6 --dtype float32 --follow-up --system Concise."
    sampling_flags = "--temperature 0.7 --sample-top-p 0.8 --sample-top-k 9 --seed 4"
    arguments = ["--model", tiny_model_directory, *flags.split(), *sampling_flags.split()]
    output = cli("ask", tmp_path / "note.txt", "Who?", "Why?", *arguments)

    document = tiny_models.get_backbone().read("Olaf built the mill.", system="Concise.")
    options = {"temperature": 0.7, "top_p": 0.8, "top_k": 9, "seed": 4}
    first = document.ask("Who?", Recipe(rounds=0), 6, **options)
    second = document.ask("Why?", Recipe(rounds=0), 6, after=first, **options)
    assert [json.loads(line)["answer"] for line in output.splitlines()] == [first.answer, second.answer]
