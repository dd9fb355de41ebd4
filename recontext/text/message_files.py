"""Recognition of a chat history in JSON or JSON Lines."""

import json
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from recontext.errors import InputError
from recontext.text.messages import convert_messages, is_message
from recontext.text.segments import Segment

CHAT_SUFFIXES = (".json", ".jsonl", ".ndjson")
_LIST_FIELDS = ("messages", "conversation", "conversations", "contents")
_WHITESPACE = re.compile(r"\s*")
_ROLE_FIELD = re.compile(r"""\b(?:role|speaker)["'”]?\s*:""")


def parse_chat(text: str, name: str) -> list[Segment] | None:
    """Return the messages in `text`, the content of the file `name`, or None if it is not a chat history.

    Raises:
        InputError: A message is invalid, or a JSON file that has roles cannot be parsed.
    """
    has_json_suffix = PurePath(name).suffix.lower() in CHAT_SUFFIXES
    try:
        messages = [message for value in _iterate_json_values(text) for message in _list_messages(value)]
    except (ValueError, RecursionError) as error:
        if has_json_suffix and _ROLE_FIELD.search(text):
            raise InputError(
                f"{name} is not valid JSON: {error}. Repair it, or rename it to .txt to read it as plain text."
            ) from error
        return None
    if 2 * sum(map(is_message, messages)) < max(1, len(messages)):
        return None
    try:
        return convert_messages(messages)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error


def _iterate_json_values(text: str) -> Iterator[Any]:
    decoder = json.JSONDecoder()
    offset = 0
    while (offset := _WHITESPACE.match(text, offset).end()) < len(text):  # type: ignore[union-attr]
        value, offset = decoder.raw_decode(text, offset)
        yield value


def _list_messages(value: Any) -> list[Any]:
    """Flatten `value`: a message, an object with a list of messages, or a list of those."""
    if isinstance(value, list):
        return [message for element in value for message in _list_messages(element)]
    for field in _LIST_FIELDS if isinstance(value, dict) else ():
        if isinstance(value.get(field), list):
            system_messages = [{"role": "system", "content": value["system"]}] if value.get("system") else []
            return system_messages + value[field]
    return [value]
