"""Parsers for questions about a chat history: a list of `messages`, or LongMemEval's sessions."""

import re
from collections.abc import Iterator
from dataclasses import replace

from experiments.data.answer_spans import make_gold_passage
from experiments.data.example import UNANSWERABLE_WARNING, Example, ParseResult, Passage, RecordWarning
from experiments.data.formats.generic import locate_quotes, normalise_unicode, parse_question
from experiments.data.readers.raw_record import ANSWER_FIELDS, QUESTION_FIELDS, RawRecord
from recontext.errors import InputError
from recontext.text.messages import convert_messages

_YEAR_FIRST_DATE = re.compile(r"\d{4}([/-])\d\d\1\d\d")
_RUBRIC_WARNING = RecordWarning(
    "have a rubric as their answer, which no string match can score. Set scoring to a judge, as module:name",
    is_skipped=False,
)


def parse_messages(record: RawRecord) -> Iterator[Example]:
    """Parse `record`, whose context is its `messages`.

    Without a question field, the question is the last user message, and the answer may be the reply to it.
    """
    messages = record.get_children("messages")
    fields = dict(record.fields)
    if fields.keys().isdisjoint(QUESTION_FIELDS):
        if fields.keys().isdisjoint(ANSWER_FIELDS) and _get_last_roles(messages, 2) == ["user", "assistant"]:
            fields["answers"] = [_pop_last_text(record, messages)]
        if _get_last_roles(messages, 1) == ["user"]:
            fields["question"] = _pop_last_text(record, messages)
    passages = _convert_to_passages(record, "messages", messages)
    yield _build_example(RawRecord(fields, record.location), "messages", passages)


def parse_longmemeval(record: RawRecord) -> Iterator[ParseResult]:
    """Parse a LongMemEval `record`. Each message is labelled with its session's date."""
    if record.get_text("question_id", "").endswith("_abs"):
        yield UNANSWERABLE_WARNING
        return
    if record.get_text("question_type", "") == "single-session-preference":
        yield _RUBRIC_WARNING
    sessions = record.get_parsed_value("haystack_sessions")
    if not isinstance(sessions, list):
        record.reject_field("haystack_sessions", "must be a list of sessions, each of which is a list of messages")
    dates = record.get_texts("haystack_dates")
    if len(dates) != len(sessions):
        record.reject_field("haystack_dates", f"has {len(dates)} dates for {len(sessions)} sessions. Give one for each")
    indices = list(range(len(sessions)))
    if all(map(_YEAR_FIRST_DATE.match, dates)):  # The oracle file's sessions are not in date order.
        indices.sort(key=dates.__getitem__)
    passages = []
    for index in indices:
        field = f"haystack_sessions[{index}]"
        messages = RawRecord({field: sessions[index]}, record.location).get_children(field)
        passages += _convert_to_passages(record, field, messages, dates[index])
    yield _build_example(record, "haystack_sessions", passages)


def _get_last_roles(messages: list[RawRecord], count: int) -> list[str]:
    return [message.get_text("role", "").lower() for message in messages[-count:]]


def _pop_last_text(record: RawRecord, messages: list[RawRecord]) -> str:
    """Remove the last of `messages`, and return its text."""
    return "".join(passage.text for passage in _convert_to_passages(record, "messages", [messages.pop()]))


def _convert_to_passages(record: RawRecord, field: str, messages: list[RawRecord], date: str = "") -> list[Passage]:
    """Return a labelled passage for each of `messages` that has text. One with `has_answer` is gold in full."""
    try:
        segments = convert_messages([message.fields | ({"date": date} if date else {}) for message in messages])
    except InputError as error:
        record.reject_field(field, f"has an invalid message: {str(error).removesuffix('.')}")
    passages = []
    for message, segment in zip(messages, segments, strict=True):
        text = normalise_unicode(message.convert_to_text("content", segment.text))
        label = normalise_unicode(message.convert_to_text("name", segment.label))
        is_gold = message.get_boolean("has_answer", default=False)
        if text:
            passages.append(Passage("", text, is_gold, mentions=((0, len(text)),) if is_gold else (), label=label))
    return passages


def _build_example(record: RawRecord, field: str, passages: list[Passage]) -> Example:
    """Parse the question of `record` about `passages`, which come from `field`, and mark their evidence."""
    if not passages:
        record.reject_field(field, "has no message with text before the question")
    if date := record.get_text("question_date", ""):
        question_field = record.resolve_name(QUESTION_FIELDS)
        question = f"Today is {date}. {record.get_text(question_field)}"
        record = RawRecord(record.fields | {question_field: question}, record.location)
    example = parse_question(record, tuple(passages))
    passages = [
        replace(passage, gold=True, mentions=passage.mentions + quotes) if quotes else passage
        for passage, quotes in zip(passages, locate_quotes(record, passages), strict=True)
    ]
    if example.kind == "qa" and not any(passage.gold for passage in passages):
        passages = [_infer_evidence(passage, example.answers) for passage in passages]
    return replace(example, passages=tuple(passages), layout="whole")


def _infer_evidence(passage: Passage, answers: tuple[str, ...]) -> Passage:
    gold_passage = make_gold_passage("", passage.text, answers)
    return replace(gold_passage, label=passage.label) if gold_passage.mentions else passage
