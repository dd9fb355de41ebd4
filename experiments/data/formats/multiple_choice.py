"""Parses a record's multiple-choice options, in any supported layout, and resolves its answers to their letters."""

import re
import string
import unicodedata
from dataclasses import replace

from experiments.data.example import Example
from experiments.data.readers.raw_record import ANSWER_FIELDS, CONTEXT_FIELDS, OPTION_FIELDS, RawRecord

_LETTERS = string.ascii_uppercase
_PREFIXED_COLUMN = re.compile(r"(?:(?:answer_?)?(?:choice|option)_?|op)([a-z]|\d\d?)")  # choice_a, option_1, opa
_LETTER_COLUMN = re.compile(r"([a-z])")
_LETTERED_LINE_START = re.compile(r"^[ \t]*\(?([A-Z])[.):] ", re.MULTILINE)


def has_option_columns(record: RawRecord) -> bool:
    """Return whether `record` has options in columns such as `choice_A` or `option_1`."""
    return bool(_read_option_columns(record, _PREFIXED_COLUMN))


def apply_options(record: RawRecord, example: Example) -> Example:
    """Convert `example` to multiple choice if `record` has options, and otherwise return it unchanged.

    The options are appended to the question, and each correct one gives two answers, such as `B` and `B. text`.
    """
    answer_field = record.resolve_name(ANSWER_FIELDS)
    question = example.question
    option_texts = _read_explicit_options(record)
    if not option_texts and all(_is_letter(answer) for answer in example.answers):
        question, option_texts = _read_implicit_options(record, question)
        if not option_texts:
            _reject_unrecognised_options(record, answer_field, example.answers[0])
    if not option_texts:
        return example
    if len(option_texts) > len(_LETTERS):
        record.reject_record(f"has {len(option_texts)} options, but only {len(_LETTERS)} can have a letter")

    options = dict(zip(_LETTERS, (unicodedata.normalize("NFC", text) for text in option_texts), strict=False))
    lines = {letter: f"{letter}. {text}" for letter, text in options.items()}
    answers: list[str] = []
    for letter in _resolve_answer_letters(record, answer_field, example.answers, options):
        answers += [letter, lines[letter]]
    return replace(example, question="\n".join([question, *lines.values()]), answers=tuple(answers), kind="choice")


def _is_letter(text: str) -> bool:
    return len(text) == 1 and text in _LETTERS


def _read_explicit_options(record: RawRecord) -> list[str]:
    """Read the options field of `record`, or its columns such as `choice_A`. If it has both, they must agree."""
    from_field = _read_options_field(record)
    from_columns = _read_option_columns(record, _PREFIXED_COLUMN)
    if from_field and from_columns and from_field != from_columns:
        options_field = record.resolve_name(OPTION_FIELDS)
        column = next(name for name in record.fields if name not in OPTION_FIELDS and _PREFIXED_COLUMN.fullmatch(name))
        record.reject_record(f"has options both in {options_field!r} and in columns such as {column!r}. Remove one")
    return from_field or from_columns


def _read_implicit_options(record: RawRecord, question: str) -> tuple[str, list[str]]:
    """Return `question` without its lettered lines, and their texts. If it has none, read columns `A`, `B`, ..."""
    question_stem, option_texts = _split_lettered_lines(question)
    if option_texts:
        return question_stem, option_texts
    return question, _read_option_columns(record, _LETTER_COLUMN)


def _read_options_field(record: RawRecord) -> list[str]:
    """Read options from a list, an object by letter, the hub's `text` and `label`, or lines `A. ...`, `B. ...`."""
    field = record.resolve_name(OPTION_FIELDS)
    value = record.get_parsed_value(field) if field in record else []
    if isinstance(value, dict) and "text" not in record.get_child(field).fields:
        texts = _read_option_columns(record.get_child(field), _LETTER_COLUMN) or [""]
    elif isinstance(value, dict) or (isinstance(value, list) and value and isinstance(value[0], dict)):
        texts = _read_labelled_options(record, field)
    else:
        elements = value if isinstance(value, list) else [value]
        texts = [record.convert_to_text(field, element).strip() for element in elements]
        texts = _strip_trailing_blanks(record, field, texts)

    preamble, texts_without_letters = _split_lettered_lines("\n".join(texts))
    if len(texts) == 1:
        if preamble or not texts_without_letters:
            record.reject_field(field, "must be a list of two or more, or lines that start with 'A. ', 'B. ' and so on")
        return texts_without_letters
    is_each_lettered = not preamble and len(texts_without_letters) == len(texts)
    return texts_without_letters if is_each_lettered else texts


def _read_labelled_options(record: RawRecord, field: str) -> list[str]:
    """Read options that are objects with a `text` and an optional `label`."""
    options = record.get_children(field)
    for letter, option in zip(_LETTERS, options, strict=False):
        label = option.get_text("label", letter)
        if label.upper() != letter:
            option.reject_field("label", f"must be {letter}, got {label!r}: options are lettered in their order")
    return [option.get_text("text") for option in options]


def _read_option_columns(record: RawRecord, pattern: re.Pattern[str]) -> list[str]:
    """Read the consecutive fields that match `pattern`, whose group is a letter or a number.

    Return no options unless there are at least two, starting at A, 0 or 1.
    """
    field_by_index = {}
    for field in record.fields:
        if match := pattern.fullmatch(field):
            label = match[1]
            field_by_index[int(label) if label.isdigit() else _LETTERS.index(label.upper())] = field
    index = min(field_by_index, default=0)
    if index > 1 or index + 1 not in field_by_index:
        return []
    texts: list[str] = []
    while index in field_by_index:
        texts.append(record.get_text(field_by_index[index], ""))
        index += 1
    return _strip_trailing_blanks(record, "", texts)


def _strip_trailing_blanks(record: RawRecord, field: str, texts: list[str]) -> list[str]:
    """Remove the blank options at the end of `texts`. An earlier blank is an error, since it would shift letters."""
    while texts and not texts[-1]:
        texts.pop()
    if not all(texts):
        record.reject_field(field, "has a blank option before its last. Fill it in or remove it")
    return texts


def _split_lettered_lines(text: str) -> tuple[str, list[str]]:
    """Split `text` into its preamble and the texts of its lines `A. ...`, `B. ...`, if it has at least two."""
    preamble, *parts = _LETTERED_LINE_START.split(text)
    letters = "".join(parts[::2])
    option_texts = [part.strip() for part in parts[1::2]]
    is_option_list = len(option_texts) >= 2 and _LETTERS.startswith(letters)
    return preamble.strip(), option_texts if is_option_list else []


def _reject_unrecognised_options(record: RawRecord, answer_field: str, letter: str) -> None:
    """Raise `InputError` if an unknown field is a list that `letter` could index, so that no options go unread."""
    known_fields = (*ANSWER_FIELDS, *CONTEXT_FIELDS, "evidence")
    for field, value in record.fields.items():
        is_string_list = isinstance(value, list) and all(isinstance(element, str) for element in value)
        if field not in known_fields and is_string_list and len(value) > max(1, _LETTERS.index(letter)):
            record.reject_field(
                answer_field, f"is the letter {letter}. If {field!r} contains its options, name that field options"
            )


def _resolve_answer_letters(
    record: RawRecord, answer_field: str, answers: tuple[str, ...], options: dict[str, str]
) -> list[str]:
    """Return the distinct letters of the `options` that `answers` name, by text or else by letter."""
    # A preprocessed file gives the letter and then "letter. text", which disambiguates options that are letters.
    if answers[1:] == (f"{answers[0]}. {options.get(answers[0])}",):
        return [answers[0]]
    if record.is_boolean(answer_field):
        answers = tuple(text for text in options.values() if text.lower() in answers) or answers
    letters = []
    for answer in answers:
        matching_letters = [letter for letter, text in options.items() if answer in (text, f"{letter}. {text}")]
        bare_letter = answer.strip("().").upper()
        if not matching_letters and bare_letter in options:
            matching_letters = [bare_letter]
        if not matching_letters:
            record.reject_field(
                answer_field, f"is {answer[:60]!r}, which is neither the letter nor the text of an option"
            )
        letters += matching_letters
    return list(dict.fromkeys(letters))
