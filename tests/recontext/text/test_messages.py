"""Chat messages as segments."""

import json
from datetime import date

import pydantic
import pytest

from recontext.errors import InputError
from recontext.text.message_files import parse_chat
from recontext.text.messages import convert_messages

CALL = {"type": "function", "function": {"name": "find", "arguments": '{"city": "Porto"}'}}
MESSAGES = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Olá."}]


class ClientMessage(pydantic.BaseModel):
    role: str = "assistant"
    content: str = "Done."
    tool_calls: None = None


@pytest.mark.parametrize(
    ("message", "label", "text"),
    [
        ({"name": " Caroline ", "date": "7 May", "content": " A.\r\nB. "}, "Caroline, 7 May", "A.\nB."),
        ({"name": None, "date": date(2023, 5, 7), "content": None}, "user, 2023-05-07", ""),
        ({"timestamp": 1683451800, "content": 42}, "user, 2023-05-07 09:30 UTC", "42"),
        ({"timestamp": 1683451800000, "content": "A"}, "user, 2023-05-07 09:30 UTC", "A"),
        (
            {"content": [{"type": "text", "text": "Look."}, {"type": "image_url", "image_url": {"url": "data:AA"}}]},
            "user",
            "Look.\n\n[image_url]",
        ),
        ({"content": None, "tool_calls": [CALL]}, "user", 'find({"city": "Porto"})'),
        ({"content": [{"type": "tool_use", "name": "find", "input": {"a": "é"}}]}, "user", 'find({"a": "é"})'),
        ({"content": [{"type": "tool_result", "content": [{"type": "text", "text": "Rain."}]}]}, "user", "Rain."),
        ({"content": {"value": 21, "unit": "C"}}, "user", '{"value": 21, "unit": "C"}'),
        ({"content": {"type": "city", "value": 2, "url": "u"}}, "user", '{"type": "city", "value": 2, "url": "u"}'),
        ({"parts": [{"text": "A."}, {"inline_data": {"data": "AA"}}]}, "user", "A.\n\n[inline_data]"),
    ],
)
def test_a_message_becomes_its_text_and_label(message, label, text):
    (segment,) = convert_messages([{"role": "user"} | message])
    assert (segment.label, segment.text) == (label, text)


def test_a_clients_message_object_is_accepted():
    assert convert_messages([ClientMessage()]) == convert_messages([{"role": "assistant", "content": "Done."}])


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        (MESSAGES[0], "must be a list"),
        (["Hi."], r"messages\[0\] must be a mapping"),
        ([MESSAGES[0], {"content": "Hi."}], r"messages\[1\] must have a string as its 'role'"),
        ([{"role": "user", "body": "Hi."}], "has no 'content'"),
        ([{"role": "user", "content": b"Hi."}], "must be a string, a list of parts or None"),
        ([{"role": "user", "content": "Hi.", "date": float("nan")}], "not a Unix time"),
        ([{"role": "user", "tool_calls": [{}]}], "function's name"),
        ([{"role": "user", "tool_calls": 3}], "function's name"),
    ],
)
def test_an_invalid_message_is_named(messages, expected):
    with pytest.raises(InputError, match=expected):
        convert_messages(messages)


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(MESSAGES, indent=2),
        json.dumps({"model": "m", "messages": MESSAGES}),
        "\n".join(map(json.dumps, MESSAGES)) + "\n\n",
        json.dumps({"conversations": [{"from": m["role"], "value": m["content"]} for m in MESSAGES]}),
    ],
)
def test_each_layout_of_a_chat_file_gives_its_messages(text):
    assert parse_chat(text, "chat.json") == convert_messages(MESSAGES)


@pytest.mark.parametrize(
    "text", ["Prose. role: x", "[]", "1 2", '[{"name": "Ann", "role": "chef"}]', "[" * 2000 + "]" * 2000], ids=len
)
def test_other_text_is_not_a_chat(text):
    assert parse_chat(text, "a.txt") is None


def test_a_truncated_chat_file_is_rejected():
    with pytest.raises(InputError, match=r"chat\.json is not valid JSON: .*line 1"):
        parse_chat(json.dumps(MESSAGES)[:-3], "chat.json")
