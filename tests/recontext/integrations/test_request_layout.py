"""The document and the question in the prompts of RULER, BABILong and LongBench, from lm-eval's installed templates."""

import ast
import re
from pathlib import Path

import lm_eval
import pytest
import yaml
from datasets import Dataset
from lm_eval.api.task import ConfigurableTask

from recontext.integrations.lm_eval import ReContextLM
from recontext.integrations.lm_eval.request_layout import ChatMarkers, LayoutFinder
from tests.helpers.tiny_models import get_backbone

TASKS = Path(lm_eval.__file__).parent / "tasks"
DOCUMENT = "Mary went to the hall.\n\nQuestion: is this the end?\nNo. John took the key."
QUESTION = "Where is the key?\nName the room."
RULER_MODULES = ["niah_utils", "qa_utils", "vt_utils", "cwe_utils", "fwe_utils"]


def read_config(path):
    return yaml.safe_load(re.sub(r"!function ", "", path.read_text(encoding="utf-8")))


def read_ruler_template(module):
    """Return the template in the source of `module`, which cannot be imported without RULER's own extra."""
    nodes = ast.walk(ast.parse((TASKS / "ruler" / f"{module}.py").read_text(encoding="utf-8")))
    return next(node.value for node in nodes if isinstance(node, ast.Constant) and "{context}" in str(node.value))


def build_task(record, **config):
    dataset = Dataset.from_list([record])
    common = {"task": "local", "test_split": "test", "doc_to_target": "target", "generation_kwargs": {"until": []}}
    return ConfigurableTask(config=common | config | {"custom_dataset": lambda **_: {"test": dataset}})


@pytest.fixture(params=[False, True], ids=["plain", "chat"])
def split_request(request):
    """Return a function from a task to the document, the question and the text after the evidence of its prompt."""
    render = ReContextLM(get_backbone()).apply_chat_template
    finder = LayoutFinder(ChatMarkers.from_template(render), None, None)

    def split_first_prompt(task, shot_count=0):
        record = task.eval_docs[0]
        text = task.fewshot_context(
            record,
            shot_count,
            apply_chat_template=request.param,
            fewshot_as_multiturn=request.param,
            chat_template=render,
            gen_prefix=task.doc_to_prefix(record),
        )
        layout = finder.find_layout(text, record)
        parts = layout.document, layout.question, range(layout.suffix_start, len(text))
        return [text[part.start : part.stop] for part in parts]

    return split_first_prompt


def test_longbench_document_is_context_field(split_request):
    paths = [*(TASKS / "longbench").glob("[!_]*.yaml"), TASKS / "longbench2" / "_longbench_common_yaml"]
    templates = {read_config(path)["doc_to_text"] for path in paths}
    assert len(templates) >= 20
    task = build_task(
        {"context": DOCUMENT, "question": QUESTION, "choices": list("abcd"), "target": "x"}, doc_to_text="x"
    )
    for template in templates:
        task.set_config("doc_to_text", template)
        document, question, suffix = split_request(task)
        assert document == DOCUMENT
        assert (question == QUESTION) == ("{{question" in template)
        assert question in suffix
        assert "</text>" not in suffix


def test_babilong_document_is_input_field_after_examples(split_request):
    config = read_config(TASKS / "babilong" / "babilong_qa1.yaml")
    config = {key: config[key] for key in ("description", "doc_to_text", "fewshot_config")}
    task = build_task({"input": f"{DOCUMENT} ", "question": "Where is Mary? ", "target": "hall"}, **config)
    assert split_request(task, shot_count=2)[:2] == [DOCUMENT, "Where is Mary?"]


@pytest.mark.parametrize("module", RULER_MODULES)
def test_ruler_question_is_last_line_of_input(split_request, module):
    text = read_ruler_template(module).format(context=DOCUMENT, query="red-fox", type_needle_v="numbers")
    config = read_config(TASKS / "ruler" / "niah_single_1.yaml")
    delimiter = read_config(TASKS / "ruler" / "cwe.yaml")["target_delimiter"] if module == "cwe_utils" else " "
    record = {"input": text, "gen_prefix": "The words in the list are", "target": "x"}
    task = build_task(
        record, doc_to_text=config["doc_to_text"], gen_prefix=config["gen_prefix"], target_delimiter=delimiter
    )
    document, question, suffix = split_request(task)
    assert (document, question) == (text.rpartition("\n")[0].strip(), text.rpartition("\n")[2])
    assert DOCUMENT in document
    assert suffix.startswith(question)
    assert suffix.endswith(record["gen_prefix"])


@pytest.mark.parametrize(
    ("field", "pattern", "expected"),
    [
        (None, None, ("Read.\nA story.\nQ: Who?\n(a) Olaf", "(b) Greta\nAnswer:")),
        ("story", None, ("A story.", "Q: Who?\n(a) Olaf\n(b) Greta\nAnswer:")),
        (None, "^Q:", ("Read.\nA story.", "Q: Who?\n(a) Olaf\n(b) Greta\nAnswer:")),
        ("missing", None, None),
        (None, "^Query:", None),
    ],
)
def test_options_replace_default_rule(field, pattern, expected):
    text = "Read.\nA story.\nQ: Who?\n(a) Olaf\n(b) Greta\nAnswer:"
    layout = LayoutFinder(ChatMarkers(), field, pattern).find_layout(text, {"story": "A story."})
    assert (layout and tuple(text[part.start : part.stop] for part in (layout.document, layout.question))) == expected
