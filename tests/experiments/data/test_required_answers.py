"""Items that need all of their answers: users' files, RULER, and the built-in variable-tracking task."""

import re

import pytest

from experiments.data import Task, open_task
from experiments.execution.job import build_wording
from experiments.scoring import score, starts_with_answer
from recontext.errors import InputError
from recontext.text.item import Item
from tests.experiments.data.task_factories import build_groups, build_items, get_evidence_texts, write_jsonl_task

RECORD = {"context": "Ada rang. Rain fell. Omar rang.", "question": "Who rang?", "answers": ["Ada", "Omar"]}
NEEDLE_CONTEXT = "Rain fell. The number for owl is 111. What is that? The number for owl is 222."
NEEDLE_INSTRUCTION = "Some special magic numbers are hidden below. You are asked afterwards."
NEEDLE_QUESTION = "What are all the special magic numbers for owl?"
VARIABLES_INSTRUCTION = "Memorize and track the names in the following text."
VARIABLES_QUESTION = "Find all variables with {} in the text above."
VARIABLES_DEMO = f"{VARIABLES_INSTRUCTION}\n\nVAR X = 1\nQuestion: {VARIABLES_QUESTION.format(1)} Answer: X"
QA_INSTRUCTION = "Answer the question based on these."


@pytest.fixture
def write_task(tmp_path):
    return lambda records, **options: write_jsonl_task(tmp_path / "set.jsonl", records, **options)


def make_list_item(*answers):
    return Item("id", "", "Which are they?", (", ".join(answers),), required_answers=answers)


@pytest.mark.parametrize(
    ("output", "answers", "expected"),
    [
        ("KQZ, MTR, BXD", "KQZ|MTR|BXD", (1, 1, 1)),
        ("BXD, kqz and MTR.", "KQZ|MTR|BXD", (1, 1, 1)),
        ("Answer:\n1. MTR\n2. BXD\n3. KQZ", "KQZ|MTR|BXD", (1, 1, 1)),
        ("KQZ", "KQZ|MTR|BXD", (0, 0, 0.5)),
        ("KQZ KQZ KQZ", "KQZ|MTR|BXD", (0, 0, 1 / 3)),
        ("KQZ, MTR, BXD, WWW, VVV", "KQZ|MTR|BXD", (0, 1, 0.75)),
        ("", "KQZ|MTR", (0, 0, 0)),
        ("456,123", "123|456", (1, 1, 1)),
        ("2,000 and 1,000", "1000|2000", (1, 1, 1)),
        ("1234, 456", "123|456", (0, 0, 0.5)),
        ("C, B and A", "A|B|C", (1, 1, 1)),
        ("B, C", "A|B|C", (0, 0, 0.8)),
        ("A, B, C", "B|C", (0, 1, 0.8)),
        ("New York", "New York|York", (0, 0, 0.8)),
        ("Ada Berg, Omar Lind", "Ada Lind|Omar Berg", (0, 0, 1)),
        ("the Hague, Trinidad and Tobago", "Trinidad and Tobago|The Hague", (1, 1, 1)),
        ("上海和北京", "北京|上海", (1, 1, 1)),
    ],
)
def test_list_matches_only_with_all_answers(output, answers, expected):
    scores = score(output, make_list_item(*answers.split("|")))
    assert (scores["exact_match"], scores["substring_match"], scores["f1"]) == pytest.approx(expected)


def test_other_metrics_cover_the_whole_list():
    item = make_list_item("KQZ", "MTR")
    assert score("KQZ only", item, "helmet")["substring_match"] == 0.5
    assert score("- KQZ\n- MTR", item)["answer_words"] == 2
    assert [starts_with_answer(text, item) for text in ("MTR, KQZ", "They are MTR, KQZ", "MTR")] == [1, 0, None]


def test_option_or_field_makes_the_list_the_one_gold_answer(write_task):
    [default] = build_items(write_task([RECORD]))
    [item] = build_items(write_task([RECORD], require_all_answers=True))
    assert build_items(write_task([RECORD | {"require_all_answers": True}])) == [item]
    assert (default.answers, default.required_answers) == (("Ada", "Omar"), ())
    assert (item.answers, item.required_answers) == (("Ada, Omar",), ("Ada", "Omar"))
    assert get_evidence_texts(item) == ["Ada rang.", "Omar rang."]
    assert not item.stop_at_newline and '"' not in build_wording(item).reply


def test_token_limit_fits_the_whole_list(write_task):
    record = RECORD | {"answers": [f"N{index}" for index in range(60)]}
    assert build_items(write_task([record]))[0].max_new_tokens == 20
    assert build_items(write_task([record], require_all_answers=True))[0].max_new_tokens == 96
    [item] = build_items(write_task([record], require_all_answers=True, max_new_tokens=20))
    assert item.tags["answer_over_limit"] == 1


def test_boolean_stays_one_answer_and_a_choice_is_rejected(write_task):
    [item] = build_items(write_task([RECORD | {"answers": True}], require_all_answers=True))
    assert score("Yes", item)["exact_match"] == 1
    with pytest.raises(InputError, match="Remove require_all_answers"):
        open_task(write_task([RECORD | {"options": ["Ada", "Omar", "Lena"]}], require_all_answers=True))


@pytest.mark.parametrize("options", [{"length": 200}, {"length": 2000, "pack": True}])
def test_builtin_variables_are_exactly_those_with_the_value(options):
    items = [item for group in build_groups(Task("builtin:variables", limit=20, **options)) for item in group]
    assert len(items) == 20
    for item in items:
        assignments = re.findall(r"variable (\w+) has the (?:same )?value (?:as )?(\w+)", item.context)
        sources = dict(assignments)
        assert len(sources) == len(assignments) >= 12
        chain = [re.findall(r"\d+", item.question)[0]]
        for source in chain:
            chain += [name for name in sources if sources[name] == source]
        assert item.required_answers == tuple(chain[1:]) and len(item.evidence) == len(chain[1:]) == 3
        assert score(" ".join(chain[:0:-1]), item)["exact_match"] == 1
        assert (item.max_new_tokens, item.stop_at_newline) == (32, False)


@pytest.mark.parametrize(
    ("template", "outputs", "parts", "evidence", "is_list"),
    [
        (
            "[INST] {demo}\n{context}\n{question} [/INST] The numbers are",
            ["222", "111"],
            (NEEDLE_INSTRUCTION, NEEDLE_CONTEXT, NEEDLE_QUESTION),
            ["The number for owl is 111.", "The number for owl is 222."],
            True,
        ),
        (
            "{demo}\n\n{context}\nQuestion: {question} Answer: They are",
            ["AB", "CD"],
            (
                f"{VARIABLES_DEMO}\n\n{VARIABLES_INSTRUCTION}",
                "VAR AB = 7 Rain.\nVAR EF = 8 VAR CD = VAR AB",
                VARIABLES_QUESTION.format(7),
            ),
            ["VAR AB = 7", "VAR CD = VAR AB"],
            True,
        ),
        (
            "{demo}\n{context}\nQuestion: {question}",
            ["owl", "elm"],
            (
                "Below is a numbered list of words, some most often.",
                "1. owl 2. elm",
                "What are the 2 most common words?",
            ),
            [],
            True,
        ),
        (
            "{demo} {context}\nQuestion: {question}",
            ["ab", "cd"],
            ("Read the following coded text and count coded words.", "ab ... cd", "Do not provide more. Which?"),
            [],
            True,
        ),
        (
            f"{{demo}}\n\n{{context}}\n\n{QA_INSTRUCTION}\n\nQuestion: {{question}}<|im_end|>\n Answer:",
            ["Greta", "G. Berg"],
            (f"{QA_INSTRUCTION}\n\nThe following are given documents.", "Question: Why? Greta rang.", "Who? Name one."),
            ["Greta rang."],
            False,
        ),
    ],
    ids=["niah", "vt", "cwe", "fwe", "qa"],
)
def test_ruler_input_is_split_into_demo_context_and_question(write_task, template, outputs, parts, evidence, is_list):
    prompt = template.format(**dict(zip(("demo", "context", "question"), parts, strict=True)))
    [item] = build_items(write_task([{"index": 0, "input": prompt, "outputs": outputs, "length": 99}]))
    assert (item.demo, item.context, item.question) == parts
    assert get_evidence_texts(item) == evidence
    assert (item.required_answers if is_list else item.answers) == tuple(outputs)


def test_unknown_ruler_template_is_rejected(write_task):
    with pytest.raises(InputError, match=r"line 1: field 'input' has the instruction and question of none.*--fields"):
        open_task(write_task([{"input": "Greta rang.\nWho rang?", "outputs": ["Greta"]}]))
