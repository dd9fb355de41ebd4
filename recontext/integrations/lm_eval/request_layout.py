"""The rule that finds the document and the question in the text of a request."""

import os
import re
import uuid
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jinja2 import TemplateError

from recontext.errors import InputError

_ANSWER_LABEL = re.compile(r"(?:\S+ ){0,3}\S*[:：]")
"""A whole line such as `Answer:` or `The final answer is:`."""
_DOCUMENT_END = re.compile(r"\s*(?:</\w+>\s*)?")
"""What may separate a document's field from the question: whitespace, and a closing tag such as `</text>`."""


class RequestLayout(NamedTuple):
    """Character offsets into the text of a request."""

    document: range
    suffix_start: int
    """The offset at which the evidence is inserted."""
    question: range
    message_end: int
    """The end of the user's text. The chat template and the task's `gen_prefix` follow it."""


class ChatMarkers(NamedTuple):
    """The text directly before and after a user's message in a chat template. Both are empty if there is none."""

    opening: str = ""
    closing: str = ""

    @classmethod
    def from_template(cls, render: Callable[[list[dict[str, str]], bool], str]) -> "ChatMarkers":
        """Find the markers with `render`, which takes messages and whether to add the generation prompt."""
        placeholder = uuid.uuid4().hex
        user, reply = {"role": "user", "content": placeholder}, {"role": "assistant", "content": uuid.uuid4().hex}
        try:
            conversations = [
                render([user], True),
                render([user, reply], False),
                render([{"role": "user", "content": uuid.uuid4().hex}, reply, user], True),
            ]
        except (TemplateError, TypeError, ValueError):  # lm-eval cannot apply this template either.
            return cls()
        heads, _, tails = zip(*(text.partition(placeholder) for text in conversations), strict=True)
        opening = os.path.commonprefix([head[::-1] for head in heads])[::-1]  # noqa: RUF071
        return cls(opening, os.path.commonprefix(tails).rstrip())  # noqa: RUF071

    def find_last_message(self, text: str) -> range:
        """Return the offsets of the last user's message in `text`, or of all of `text` if it is not templated."""
        end = text.rfind(self.closing) if self.closing else -1
        start = text.rfind(self.opening, 0, end) if self.opening and end >= 0 else -1
        return range(start + len(self.opening), end) if start >= 0 else range(len(text))


class LayoutFinder:
    """Applies the rule of docs/integrations.md. See `ReContextLM` for the options."""

    def __init__(self, markers: ChatMarkers, document_field: str | None, question_pattern: str | None) -> None:
        self._markers = markers
        self._document_field = document_field
        try:
            self._pattern = None if question_pattern is None else re.compile(question_pattern, re.MULTILINE)
        except (re.error, TypeError) as error:
            raise InputError(f"question_pattern must be a regular expression, not {question_pattern!r}.") from error
        if document_field is not None and question_pattern is not None:
            raise InputError(
                f"Got both document_field={document_field!r} and question_pattern={question_pattern!r}. Set one."
            )

    def find_layout(self, text: str, record: Mapping[str, Any]) -> RequestLayout | None:
        """Return the layout of `text`, which was rendered from `record`, or None if it lacks a document or question."""
        message = self._find_user_text(text, record)
        document = self._find_document_field(text, message, record) if self._pattern is None else None
        if document is not None:
            separator = _DOCUMENT_END.match(text, document.stop, message.stop)
            suffix_start = separator.end() if separator else document.stop
        elif self._document_field is not None:
            return None
        else:
            suffix_start = self._find_question_start(text, message)
            document = _strip_range(text, message.start, suffix_start)
        suffix = _strip_range(text, suffix_start, message.stop)
        if not document or not suffix:
            return None
        question = _find_field(text, suffix, record.get("question")) or suffix
        return RequestLayout(document, suffix.start, question, message.stop)

    def _find_user_text(self, text: str, record: Mapping[str, Any]) -> range:
        """Return the last user's message. Without a template, the start of the reply has to be removed from it."""
        message = self._markers.find_last_message(text)
        message = _strip_range(text, message.start, message.stop)
        reply_start = _find_field(text, message, record.get("gen_prefix"))
        if reply_start and reply_start.stop == message.stop:
            return _strip_range(text, message.start, reply_start.start)
        return message

    def _find_document_field(self, text: str, message: range, record: Mapping[str, Any]) -> range | None:
        # BABILong's `input` is the document. RULER's includes the question, and its records have no `question`.
        default_field = "input" if "question" in record and "context" not in record else "context"
        document = _find_field(text, message, record.get(self._document_field or default_field))
        return document if document and document.stop < message.stop else None

    def _find_question_start(self, text: str, message: range) -> int:
        if self._pattern is not None:
            matches = self._pattern.finditer(text[message.start : message.stop])
            return message.start + max((match.start() for match in matches), default=0)
        last_line = _find_last_line(text, message)
        if _ANSWER_LABEL.fullmatch(text, last_line.start, last_line.stop):
            return _find_last_line(text, _strip_range(text, message.start, last_line.start)).start
        return last_line.start


def _strip_range(text: str, start: int, stop: int) -> range:
    """Return the offsets of `text[start:stop]` without its leading and trailing whitespace."""
    stop = start + len(text[start:stop].rstrip())
    return range(stop - len(text[start:stop].lstrip()), stop)


def _find_last_line(text: str, bounds: range) -> range:
    return _strip_range(text, max(bounds.start, text.rfind("\n", bounds.start, bounds.stop) + 1), bounds.stop)


def _find_field(text: str, bounds: range, value: object) -> range | None:
    """Return the last occurrence of a record's `value` within `bounds`. Few-shot examples come before it."""
    if not isinstance(value, str) or not (value := value.strip()):
        return None
    start = text.rfind(value, bounds.start, bounds.stop)
    return range(start, start + len(value)) if start >= 0 else None
