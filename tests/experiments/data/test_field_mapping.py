"""The task option `fields`, and the `label` column."""

import json

import pytest

from experiments.cli import build_app
from experiments.cli.flags import get_explicit_flags
from experiments.data import Task, open_task
from experiments.plan.plan import Plan
from recontext.errors import InputError
from tests.experiments.data.task_factories import build_items, get_evidence_texts, write_jsonl_task

TEXT = "Rain fell. Greta rang."
STANDARD = {"context": TEXT, "question": "Who rang?", "answers": ["Greta", "G"]}


@pytest.fixture
def write_task(tmp_path):
    return lambda records, **options: write_jsonl_task(tmp_path / "set.jsonl", records, **options)


@pytest.mark.parametrize(
    ("record", "fields"),
    [
        ({"Story Text": TEXT, "q": "Who rang?", "a": ["Greta", "G"]}, "context=story text, question=Q, answer=a"),
        (
            {"document": {"Body": TEXT}, "data": {"turns": ["Hi", "Who rang?"], "gold": [{"s": "Greta"}, {"s": "G"}]}},
            {"context": "document.body", "question": "data.turns[-1]", "answers": "data.gold[*].s"},
        ),
        ({"context": TEXT, "qa.q": "Who rang?", "qa.a": ["Greta", "G"]}, "question=qa.q,answers=qa.a"),
        (
            {"context": TEXT, "text": "Who rang?", "answer": "Olaf", "target": ["Greta", "G"]},
            "question=text,answers=target",
        ),
    ],
    ids=["renamed", "nested", "flattened", "ambiguous"],
)
def test_mapped_record_gives_the_standard_item(write_task, record, fields):
    expected = build_items(write_task([STANDARD]))
    assert build_items(write_task([record], fields=fields)) == expected


def test_table_header_and_nested_cells_are_found_by_mapped_names(write_task, tmp_path):
    path = tmp_path / "set.csv"
    cell = json.dumps({"gold": ["Greta", "G"]}).replace('"', '""')
    path.write_text(f'Export\nStory;Frage, kurz;Meta\n{TEXT};Who rang?;"{cell}"\n')
    with pytest.raises(InputError, match="--fields context=COLUMN"):
        open_task(Task(str(path)))
    task = Task(str(path), fields="context=Story,question=Frage, kurz,answers=meta.gold")
    assert build_items(task) == build_items(write_task([STANDARD]))


@pytest.mark.parametrize(
    "questions",
    [
        [{"q": "Who?", "a": "Greta", "quote": "Greta rang."}, {"q": "What?", "a": "Rain"}],
        {"q": ["Who?", "What?"], "a": ["Greta", "Rain"], "quote": ["Greta rang.", None]},
    ],
    ids=["rows", "columns"],
)
def test_each_element_of_a_list_is_a_question_with_its_own_fields(write_task, questions):
    record = {
        "pages": [{"head": "A", "body": "Rain fell."}, {"head": "B", "body": "Greta rang."}],
        "qa": questions,
    }
    fields = "context=pages.body,title=pages.head,question=qa.q,answers=qa.a,evidence=qa.quote"
    items = build_items(write_task([record], fields=fields))
    assert {item.context for item in items} == {"Title: A\nRain fell.\n\nTitle: B\nGreta rang."}
    actual = [(item.question, item.answers, get_evidence_texts(item)) for item in items]
    assert actual == [("Who?", ("Greta",), ["Greta rang."]), ("What?", ("Rain",), [])]


def test_message_takes_the_date_of_its_enclosing_session(write_task):
    sessions = [
        {"day": "7 May", "turns": [{"who": "Ada", "said": "Hi."}, {"who": "Omar", "said": "Bye.", "has_answer": True}]},
        {"day": "9 May", "turns": [{"role": "user", "said": "Back."}]},
    ]
    fields = "content=log.turns.said,name=log.turns.who,date=log.day"
    [item] = build_items(write_task([{"log": sessions, "question": "Who left?", "answer": "Omar"}], fields=fields))
    assert item.context == "Ada, 7 May: Hi.\n\nOmar, 7 May: Bye.\n\nuser, 9 May: Back."
    assert get_evidence_texts(item) == ["Bye."]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (None, r"field 'question' is missing \(found: context, qa, answer\).*--fields question="),
        ("question=qa.text", r"line 1: field 'qa.text' is missing \('qa' has: q\). Correct the path of question"),
        ("question=qa.q.0", r"'qa.q' is 'Who\?'"),
        ("question=qa.q,evidence=qa.quote", "the path 'qa.quote', which no record"),
        ("qa.q=question", "'qa.q' is not a field"),
        ("question", "not FIELD=PATH"),
        ("question=a,question=b", "question twice"),
        ("role=a", "Add content=PATH"),
        ("context=a,content=b", "both context and content"),
    ],
)
def test_error_shows_how_to_map_the_field(write_task, fields, message):
    with pytest.raises(InputError, match=message):
        open_task(write_task([{"context": TEXT, "qa": {"q": "Who?"}, "answer": "Greta"}], fields=fields))


def test_flag_and_toml_table_give_the_same_task(tmp_path):
    path = tmp_path / "plan.toml"
    path.write_text('methods = ["vanilla"]\n[[tasks]]\ndata = "a/b"\nfields = { question = "qa.q", answers = "a" }\n')
    _, arguments, _ = build_app().parse_args(["eval", "--fields", "question=qa.q,answers=a"], exit_on_error=False)
    [job] = Plan.load(path).build_jobs()
    assert job.task == Task("a/b", name="b", **get_explicit_flags(arguments.kwargs["task"]))


@pytest.mark.parametrize("label", ["Greta", "yes", "B"])
def test_label_that_may_be_the_gold_answer_is_rejected_except_in_a_stored_run(write_task, label):
    task = write_task([{"context": TEXT, "question": "Who rang?", "answer": "Olaf", "label": label}])
    with pytest.raises(InputError, match=r"both 'answer' and 'label'.*--fields answers=answer"):
        open_task(task)
    assert len(open_task(task, stored_digest="stored")) == 1
    assert build_items(task, fields="answers=answer")[0].answers == ("Olaf",)
