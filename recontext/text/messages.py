"""Conversion of chat messages to labelled segments."""

import json
from collections.abc import Iterable, Mapping
from datetime import UTC, date, datetime
from numbers import Real
from typing import Any

from recontext.errors import InputError
from recontext.text.segments import Segment

_SPEAKER_FIELDS = ("name", "speaker", "role", "from")
_CONTENT_FIELDS = ("content", "text", "value", "parts")
_DATE_FIELDS = ("date", "timestamp", "time", "created_at")
_BODY_FIELDS = (*_CONTENT_FIELDS, "refusal", "tool_calls", "function_call")
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal", "thinking", "tool_result")
_CALL_TYPES = ("tool_use", "tool_call", "function_call")
_MEDIA_TYPES = (
    *(prefix + medium for medium in ("image", "audio", "video", "file") for prefix in ("", "input_")),
    *("image_url", "audio_url", "video_url", "inline_data", "inlineData", "redacted_thinking"),
)
_MAX_EPOCH_SECONDS = 1e11
"""A larger Unix time, which would be after the year 5000, is in milliseconds."""


def convert_messages(messages: Iterable[Any]) -> list[Segment]:
    """Convert chat messages to segments that are labelled with their speaker and date. See docs/contexts.md.

    Args:
        messages: Mappings, or an API client's pydantic models, with `role` and `content`.

    Returns:
        One segment for each message. Its text is empty if the message has none.

    Raises:
        InputError: A message has no speaker or no content field, or a field has the wrong type.
    """
    if isinstance(messages, str | bytes | Mapping) or not isinstance(messages, Iterable):
        raise InputError(f"messages must be a list of {{'role': ..., 'content': ...}}, not {messages!r:.60}.")
    return [_convert_message(_dump_model(message), f"messages[{index}]") for index, message in enumerate(messages)]


def is_message(value: Any) -> bool:
    """Return whether `value` is a mapping with a role and content. A name and a text alone may be any record."""
    if not isinstance(value, Mapping):
        return False
    has_role = "role" in value or "speaker" in value
    return (has_role and not value.keys().isdisjoint(_BODY_FIELDS)) or value.keys() >= {"from", "value"}


def _dump_model(value: Any) -> Any:
    return value.model_dump() if hasattr(value, "model_dump") else value


def _get_first_value(message: Mapping[str, Any], fields: Iterable[str]) -> Any:
    return next((message[field] for field in fields if message.get(field) not in (None, "")), None)


def _convert_message(message: Any, name: str) -> Segment:
    if not isinstance(message, Mapping):
        raise InputError(f"{name} must be a mapping with 'role' and 'content', not {message!r:.60}.")
    speaker = _get_first_value(message, _SPEAKER_FIELDS)
    if not isinstance(speaker, str):
        raise InputError(f"{name} must have a string as its 'role' or 'name', but is {message!r:.80}.")
    if message.keys().isdisjoint(_BODY_FIELDS):
        raise InputError(
            f"{name} has no 'content'. Its fields are {list(message)!r:.80}: rename the one with its text."
        )
    calls = message.get("tool_calls") or message.get("function_call") or []
    lines = [_format_content(_get_first_value(message, (*_CONTENT_FIELDS, "refusal")), name)]
    lines += [
        _format_tool_call(_dump_model(call), name) for call in (calls if isinstance(calls, list | tuple) else [calls])
    ]
    label = ", ".join(filter(None, [speaker.strip(), _format_date(_get_first_value(message, _DATE_FIELDS), name)]))
    return Segment(_join_paragraphs(lines), label)


def _join_paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(text.strip() for text in texts if text.strip())


def _format_content(content: Any, name: str) -> str:
    """Return the text of `content`: None, a string, a number, a part or a list of parts."""
    content = _dump_model(content)
    if content is None:
        return ""
    if isinstance(content, str | Real):
        return str(content).replace("\r\n", "\n")
    if isinstance(content, list | tuple):
        return _join_paragraphs(_format_content(part, name) for part in content)
    if isinstance(content, Mapping):
        return _format_part(content, name)
    raise InputError(f"The content of {name} must be a string, a list of parts or None, not {content!r:.60}.")


def _format_part(part: Mapping[str, Any], name: str) -> str:
    """Return the text of a content part. Media are only named, and a mapping of another kind is JSON."""
    kind = part.get("type") or (next(iter(part)) if len(part) == 1 else None)
    if kind in _CALL_TYPES:
        return _format_tool_call(part.get(kind, part), name)
    if kind == "document" and isinstance(source := part.get("source"), Mapping):
        is_text = source.get("type") in ("text", "content")
        return _format_content(_get_first_value(source, ("data", "content")), name) if is_text else "[document]"
    if kind in _TEXT_TYPES:
        return _format_content(_get_first_value(part, (*_CONTENT_FIELDS, kind)), name)
    return f"[{kind}]" if kind in _MEDIA_TYPES else _format_json(part)


def _format_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _format_tool_call(call: Any, name: str) -> str:
    function = call.get("function") or call.get("custom") or call if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not function.get("name"):
        raise InputError(f"A tool call of {name} must be a mapping with a function's name, not {call!r:.80}.")
    arguments = _get_first_value(function, ("arguments", "input", "args")) or ""
    return f"{function['name']}({arguments if isinstance(arguments, str) else _format_json(arguments)})"


def _format_date(value: Any, name: str) -> str:
    """Return a string unchanged, and a date or a Unix time in ISO order."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, Real):
        seconds = float(value) / (1000 if abs(float(value)) > _MAX_EPOCH_SECONDS else 1)
        try:
            value = datetime.fromtimestamp(seconds, UTC)
        except (OverflowError, OSError, ValueError) as error:
            raise InputError(f"The date of {name}, {value!r:.60}, is not a Unix time. Pass a string.") from error
    if isinstance(value, datetime):
        return value.strftime("%Y-%m-%d %H:%M %Z").strip()
    if isinstance(value, date):
        return value.isoformat()
    raise InputError(f"The date of {name} must be a string, a date or a Unix time, not {value!r:.60}.")
