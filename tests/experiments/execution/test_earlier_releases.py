"""Resuming measures an earlier release's record again if, and only if, a corrected fault affects it."""

import json

import pytest

from experiments.data import Task
from experiments.plan.catalogue import build_measures
from experiments.runner import Job, run_jobs
from recontext import Backbone
from recontext.engine.model.spec import ModelSpec
from tests.experiments.run_factories import read_records
from tests.helpers import tiny_models

HEADS = "0-1,1-0"
ENGLISH = {"context": "Greta built the mill. Rain fell.", "question": "Who built the mill?", "answers": ["Greta"]}
HINDI_QUESTION = "मिल किसने बनाई?"
HINDI_SENTENCE = " ग्रेटा ने मिल बनाई।"


def build_template(turn_end="<|im_end|>", answer_header="", thought=""):
    """Return a chat template with these delimiters. `thought` is rendered for a message that has reasoning."""
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
        f"{{% if m.reasoning_content %}}{thought}{{% endif %}}{answer_header}{{% endif %}}"
        f"{{{{ m.content }}}}{turn_end}\n{{% endfor %}}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% if enable_thinking %}{% endif %}{% endif %}"
    )


def convert_to_earlier_release(run_directory):
    """Remove what earlier releases did not store: the pin of the defaults, and each record's revision."""
    manifest_path = run_directory / "run.json"
    manifest = json.loads(manifest_path.read_text())
    del manifest["pinned"]["defaults"]
    manifest_path.write_text(json.dumps(manifest))
    lines = [json.dumps(dict(record) | {"revision": None}) + "\n" for record in read_records(run_directory)]
    (run_directory / "records-0-of-1.jsonl").write_text("".join(lines))


def find_remeasured_records(directory, backbone, rows, measures):
    """Resume a finished run as one of an earlier release, and return the records that were measured again."""
    data_path, run_directory = directory / "questions.jsonl", directory / "run"
    data_path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    job = Job(Task(str(data_path), max_new_tokens=1, answer_style="short"), measures)
    run_jobs(run_directory, {}, [backbone], [job])
    convert_to_earlier_release(run_directory)
    run_jobs(run_directory, {}, [backbone], [job])
    records = read_records(run_directory)
    assert [record.error for record in records] == [None] * len(rows) * len(job.labels)
    return [record for record in records if record.revision]


@pytest.mark.parametrize(
    ("delimiters", "thinking", "expected_labels"),
    [
        ({}, False, set()),
        ({"turn_end": "<s>"}, False, {"vanilla"}),
        ({"turn_end": "\n### End"}, False, {"vanilla"}),
        ({"answer_header": "<|im_start|>final\n"}, False, {"vanilla", "concentration"}),
        ({"thought": "<think>{{ m.reasoning_content }}</think>"}, True, set()),
        ({"thought": "[THINK]{{ m.reasoning_content }}[/THINK]"}, True, {"vanilla"}),
        ({"thought": "[THINK]{{ m.reasoning_content }}[/THINK]"}, False, set()),
    ],
    ids=["eos", "stop token", "stop text", "answer header", "think tags", "other thought end", "thinking disabled"],
)
def test_resume_remeasures_records_that_depend_on_a_template_marker(tmp_path, delimiters, thinking, expected_labels):
    spec = ModelSpec("tiny", thinking=True, thinking_tokens=2) if thinking else ModelSpec("tiny")
    backbone = Backbone(tiny_models.build_model(), tiny_models.build_tokenizer(build_template(**delimiters)), spec)
    probes = [] if thinking else [{"name": "concentration", "heads": HEADS, "label": "concentration"}]
    measures = build_measures(["vanilla"], probes)
    records = find_remeasured_records(tmp_path, backbone, [ENGLISH], measures)
    assert {record.method for record in records} == expected_labels


def test_resume_remeasures_bm25_records_on_text_with_combining_marks(tmp_path):
    rows = [ENGLISH, ENGLISH | {"question": HINDI_QUESTION}, ENGLISH | {"context": ENGLISH["context"] + HINDI_SENTENCE}]
    methods = [
        "vanilla",
        {"name": "recontext", "heads": HEADS, "label": "recontext"},
        {"name": "focused", "heads": HEADS, "label": "focused"},
        {"name": "bm25", "match": "recontext", "label": "bm25"},
        {"name": "random", "match": "recontext", "label": "recontext control"},
        {"name": "random", "match": "focused", "label": "focused control"},
    ]
    records = find_remeasured_records(tmp_path, tiny_models.get_backbone(), rows, build_measures(methods))
    assert sorted(record.method for record in records) == sorted(["focused", "bm25", "focused control"] * 2)
    assert {record.texts["question"] for record in records} == {HINDI_QUESTION, ENGLISH["question"]}
    assert len({record.document for record in records}) == 2
