"""Chat histories: the built-in task, `messages`, and LongMemEval."""

import re
from collections import Counter

import pytest

from experiments.data import Task, open_task
from recontext.errors import InputError
from recontext.text.spans import split_sentences
from tests.experiments.data.task_factories import build_groups, build_items, count_words, write_jsonl_task

MESSAGES = [
    {"role": "user", "name": "Ada", "date": "7 May", "content": "Hello. I live in Porto now."},
    {"role": "assistant", "content": None},
    {"role": "user", "name": "Omar", "date": "9 May", "content": [{"type": "text", "text": "I live in Oslo now."}]},
]
CHAT = {"messages": MESSAGES, "question": "Where does Ada live?", "answer": "Porto"}
LONGMEMEVAL = {
    "question_id": "q1",
    "question_type": "knowledge-update",
    "question": "How many cats do I have?",
    "question_date": "2023/06/01 (Thu) 10:00",
    "answer": 3,
    "haystack_dates": ["2023/05/20 (Sat) 02:21", "2023/04/02 (Sun) 18:00"],
    "haystack_sessions": [
        [{"role": "user", "content": "A third cat came. She is grey.", "has_answer": True}],
        [{"role": "user", "content": "I have two cats.", "has_answer": False}, {"role": "assistant", "content": "3!"}],
    ],
}


@pytest.fixture
def write_task(tmp_path):
    return lambda records, **options: write_jsonl_task(tmp_path / "chat.jsonl", records, **options)


def get_labelled_evidence(item):
    assert set(item.evidence) <= set(split_sentences(item.context))
    return [span.labelled_text for span in item.evidence]


@pytest.mark.parametrize(("options", "group_sizes"), [({}, [25, 25, 25]), ({"pack": True}, [50, 25])])
def test_builtin_answer_follows_from_the_labels(options, group_sizes):
    groups = build_groups(Task("builtin:chat", limit=75, length=1800, **options))
    assert list(map(len, groups)) == group_sizes
    question_types = Counter()
    for group in groups:
        sentences = split_sentences(group[0].context)
        assert 1750 < count_words(group[0].context) <= 1800
        for item in group:
            [gold] = item.evidence
            speaker, date = gold.label.split(", ")
            pattern = re.escape(gold.text).replace(item.answers[0], r"\w+")
            on_topic = [span for span in sentences if re.fullmatch(pattern, span.text)]
            by_speaker = [span for span in on_topic if span.label.startswith(f"{speaker},")]
            assert item.answers[0] in gold.text and speaker in item.question and len(on_topic) >= 5
            assert (date in item.question) if item.tags["later_statements"] else (gold == by_speaker[-1])
            assert len({span.label for span in by_speaker}) == len(by_speaker)
            assert by_speaker.index(gold) == item.tags["earlier_statements"]
            question_types[len(by_speaker), by_speaker.index(gold)] += 1
    assert question_types == {(1, 0): 25, (2, 0): 25, (2, 1): 25}


def test_builtin_item_is_independent_of_selection_and_keeps_its_question_at_any_length():
    items = build_items(Task("builtin:chat", limit=30, length=900))
    assert build_items(Task("builtin:chat", skip=27, limit=1, length=900)) == [items[27]]
    [longer] = build_items(Task("builtin:chat", skip=27, limit=1, length=3000))
    assert longer.question == items[27].question
    assert get_labelled_evidence(longer) == get_labelled_evidence(items[27])
    assert build_items(Task("builtin:chat", limit=1, length=900, seed=1))[0].context != items[0].context


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depth": 0.5}, "depth cannot be set"),
        ({"length": 100}, "Raise the length from 100"),
        ({"shuffle": True}, "shuffle"),
    ],
)
def test_builtin_rejects_invalid_options(options, message):
    with pytest.raises(InputError, match=message):
        build_items(Task("builtin:chat", **options))


def test_messages_become_labelled_segments_that_questions_share(write_task):
    other = CHAT | {"question": "Who greets?", "answer": "Ada", "evidence": "Hello."}
    [[first, second]] = build_groups(write_task([CHAT, other]))
    assert first.context == "Ada, 7 May: Hello. I live in Porto now.\n\nOmar, 9 May: I live in Oslo now."
    assert get_labelled_evidence(first) == ["Ada, 7 May: I live in Porto now."]
    assert first.tags["inferred_evidence"] == 1
    assert get_labelled_evidence(second) == ["Ada, 7 May: Hello."]


def test_chats_that_differ_only_in_speakers_do_not_share_a_context(write_task):
    renamed = CHAT | {"messages": [MESSAGES[0] | {"name": "Lena"}, *MESSAGES[1:]]}
    assert [group[0].context[:4] for group in build_groups(write_task([CHAT, renamed]))] == ["Ada,", "Lena"]


def test_last_messages_are_the_question_and_answer_if_the_record_has_none(write_task):
    turns = [{"role": "user", "content": "Where does Ada live?"}, {"role": "assistant", "content": "Porto"}]
    expected = build_items(write_task([CHAT]))
    assert build_items(write_task([{"messages": MESSAGES + turns}])) == expected
    assert build_items(write_task([{"messages": MESSAGES + turns[:1], "answer": "Porto"}])) == expected


def test_longmemeval_is_sorted_by_date_with_labelled_evidence(write_task, caplog):
    abstention = LONGMEMEVAL | {"question_id": "q2_abs"}
    preference = LONGMEMEVAL | {"question": "Any advice?", "question_type": "single-session-preference"}
    item, _ = build_items(write_task([LONGMEMEVAL, abstention, preference]))
    assert (item.question, item.answers) == ("Today is 2023/06/01 (Thu) 10:00. How many cats do I have?", ("3",))
    assert item.context.startswith("user, 2023/04/02 (Sun) 18:00: I have two cats.\n\nassistant, 2023/04/02")
    label = "user, 2023/05/20 (Sat) 02:21"
    assert get_labelled_evidence(item) == [f"{label}: A third cat came.", f"{label}: She is grey."]
    assert "1 of 3 records are unanswerable" in caplog.text and "1 of 3 records have a rubric" in caplog.text


def test_length_drops_the_oldest_messages_that_are_not_evidence(write_task):
    messages = [{"role": "user", "content": f"Note {index} here.", "has_answer": index == 1} for index in range(20)]
    [item] = build_items(write_task([CHAT | {"messages": messages}], length=16))
    assert re.findall(r"\d+", item.context) == ["1", "17", "18", "19"]
    assert get_labelled_evidence(item) == ["user: Note 1 here."]
    with pytest.raises(InputError, match="only 80 of 200 tokens"):
        build_items(write_task([CHAT | {"messages": messages}], length=200))


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        (CHAT | {"messages": []}, {}, "line 1: field 'messages' has no message with text"),
        (CHAT | {"messages": [{"content": "Hi."}]}, {}, "line 1: field 'messages' has an invalid message.*'role'"),
        (CHAT | {"messages": ["Hi."]}, {}, r"field 'messages\[0\]' must be an object"),
        (LONGMEMEVAL | {"haystack_dates": ["2023/05/20"]}, {}, "has 1 dates for 2 sessions"),
        (CHAT, {"depth": 0.5}, "messages of a chat keep their order"),
        (CHAT, {"pack": True, "length": 50}, "cannot be packed"),
        (CHAT, {"cut": True, "length": 50}, "cut is True, which has no effect"),
    ],
)
def test_invalid_chat_is_rejected(write_task, record, options, message):
    with pytest.raises(InputError, match=message):
        open_task(write_task([record], **options))
