"""Rejects a record that has two candidate columns for one field, in any format."""

import contextlib
import itertools
import re
from collections.abc import Iterable

from experiments.data.answer_spans import find_whole_words
from experiments.data.readers.literal_parser import parse_literal
from experiments.data.readers.raw_record import ANSWER_FIELDS, CONTEXT_FIELDS, OPTION_FIELDS, QUESTION_FIELDS, RawRecord

_READ_NAMES = {
    "context": ("ctxs", "paragraphs", *CONTEXT_FIELDS),
    "question": QUESTION_FIELDS,
    "gold answer": ANSWER_FIELDS,
    "options": OPTION_FIELDS,
}
# These are not read. Beside one of them, however, `answer` is often a system's prediction, and `document` a file name.
_GOLD_PREFIXES = "gold|golden|gt|ground_?truth|ideal|reference|target"
_UNREAD_NAME_PATTERNS = {
    "context": re.compile(r"(page_?)?contents?|(context|doc|document|full|passage)_?(text|content)"),
    "gold answer": re.compile(
        rf"({_GOLD_PREFIXES})s?|({_GOLD_PREFIXES}|correct|expected|true)_?(answer|output|response)s?"
    ),
}
_CLOSED_ANSWER = re.compile("(?i:yes|no|true|false)|[A-Z]")


def check_unambiguous(record: RawRecord) -> None:
    """Raise `InputError` if two non-blank columns of `record` could be the same field, and their values differ."""
    for field in _READ_NAMES:
        _check_equal_values(record, field, _list_names(record, field))


def check_label_column(record: RawRecord, context_texts: Iterable[str]) -> None:
    """Raise `InputError` if `record` has a `label` that differs from its answer, and may be the gold one.

    It may be if it is a verdict or a letter, or occurs in `context_texts`. Any other label is taken for a category.
    """
    if "label" not in record or record.resolve_name(ANSWER_FIELDS) not in record:
        return
    labels = _flatten_value(record.fields["label"])
    if any(map(_CLOSED_ANSWER.fullmatch, labels)) or any(find_whole_words(text, labels) for text in context_texts):
        _check_equal_values(record, "gold answer", [record.resolve_name(ANSWER_FIELDS), "label"])


def list_candidate_names(record: RawRecord, mapped_field: str) -> list[str]:
    """List the columns of `record` that could conflict with `mapped_field`, a key of the task option `fields`."""
    if mapped_field == "answers":
        return [*_list_names(record, "gold answer"), "label"]
    if mapped_field in ("context", "messages", "content"):
        return [*_list_names(record, "context"), "messages"]
    return _list_names(record, mapped_field)


def _check_equal_values(record: RawRecord, field: str, names: list[str]) -> None:
    """Raise `InputError` if two of the columns `names`, which could each be `field`, have different values."""
    for first_name, second_name in itertools.combinations([name for name in names if name in record], 2):
        first_values = _flatten_value(record.fields[first_name])
        second_values = _flatten_value(record.fields[second_name])
        is_answer_subset = first_name == "answers" and set(second_values) <= set(first_values)
        is_blank = second_values in ([], ["nan"])  # pandas writes a missing value as NaN
        if first_values != second_values and not (is_answer_subset or is_blank):
            mapped_field = "answers" if field == "gold answer" else field
            record.reject_record(
                f"has both {first_name!r} and {second_name!r}, which differ, and either could be the {field}. "
                f"Rename or remove the one that is not, or choose one: --fields {mapped_field}={first_name}"
            )


def _list_names(record: RawRecord, field: str) -> list[str]:
    """List the names under which `field` is read, then those of the unread columns of `record` that could hold it."""
    pattern = _UNREAD_NAME_PATTERNS.get(field)
    unread_names = filter(pattern.fullmatch, record.fields) if pattern else ()
    return list(dict.fromkeys([*_READ_NAMES[field], *unread_names]))


def _flatten_value(value: object) -> list[str]:
    """Return the texts in `value`, so that `"Oslo"`, `["Oslo"]` and `{"text": ["Oslo"]}` compare equal."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = parse_literal(value.strip())
    if isinstance(value, dict) and "text" in value:
        return _flatten_value(value["text"])
    if isinstance(value, list):
        return [text for element in value for text in _flatten_value(element)]
    return [str(value).strip()]
