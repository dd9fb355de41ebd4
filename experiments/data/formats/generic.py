"""The format for users' questions: `context`, `question`, `answers`, and optional `evidence`, `title` and `options`."""

import contextlib
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from experiments.data.answer_spans import build_phrase_pattern, make_gold_passage
from experiments.data.example import CharacterRange, Example, Passage, compute_hash, hash_passages
from experiments.data.formats.field_names import check_unambiguous
from experiments.data.formats.multiple_choice import apply_options
from experiments.data.readers.literal_parser import parse_literal
from experiments.data.readers.raw_record import ANSWER_FIELDS, CONTEXT_FIELDS, QUESTION_FIELDS, RawRecord
from recontext.text.file_io import read_text
from recontext.text.word_segmentation import splits_word


def parse_generic(record: RawRecord) -> Iterator[Example]:
    """Parse `record`, whose context is a single text or a list of passages."""
    context_field = record.resolve_name(CONTEXT_FIELDS)
    if _is_passage_list(record.get_value(context_field)):
        yield _parse_passage_list(record, context_field)
    else:
        yield _parse_single_text(record, context_field)


def read_document(path: str, encoding: str | None) -> str:
    """Read the text file at `path`, stripped and normalised to NFC. `encoding` applies if it is not Unicode."""
    return normalise_unicode(read_text(Path(path).expanduser(), encoding=encoding).strip())


def parse_document_question(document: str, record: RawRecord) -> Iterator[Example]:
    """Parse `record` as a question about `document`.

    The example's passage has an empty text, so that the document is not hashed and stored for each question.
    """
    context_field = record.resolve_name(CONTEXT_FIELDS)
    if context_field in record:
        record.reject_field(context_field, "gives a context, and so does document. Remove one of them")
    if _has_evidence_offsets(record):
        record.reject_field("evidence", "must be quotes from the document, since offsets depend on its line endings")
    passage = Passage("", document)
    example = parse_question(record, (), document)
    [evidence] = locate_quotes(record, [passage])
    gold_passage = _mark_gold(passage, evidence, example)
    yield replace(example, passages=(replace(gold_passage, text=""),), layout="whole")


def parse_question(record: RawRecord, passages: tuple[Passage, ...], document: str = "") -> Example:
    """Parse the question, answers and options of `record`, which is about `passages` or else about `document`.

    The example's `key` includes `passages`, so the same question about another text is a distinct question.
    """
    question = normalise_unicode(record.get_text(record.resolve_name(QUESTION_FIELDS)))
    context = document or "\n".join(passage.text for passage in passages)
    answers = tuple(map(normalise_unicode, record.get_answers(record.resolve_name(ANSWER_FIELDS), context)))
    title = passages[0].title if len(passages) == 1 else ""
    example = Example(
        question,
        answers,
        passages,
        key=compute_hash([question, answers, passages]),
        demo=record.get_text("demo", ""),
        source=title or hash_passages(passages),
    )
    return apply_options(record, example)


def _parse_passage_list(record: RawRecord, context_field: str) -> Example:
    passages = [_parse_passage(child, "text") for child in record.get_children(context_field, string_field="text")]
    if not passages:
        record.reject_field(context_field, "is empty")
    example = parse_question(record, tuple(passages))
    labelled_passages = tuple(
        replace(passage, gold=bool(mentions), mentions=mentions)
        for passage, mentions in zip(passages, locate_quotes(record, passages), strict=True)
    )
    return replace(example, passages=labelled_passages, layout="given")


def _parse_single_text(record: RawRecord, context_field: str) -> Example:
    passage = _parse_passage(record, context_field)
    example = parse_question(record, (passage,))
    if _has_evidence_offsets(record):
        evidence = _parse_evidence_offsets(record, record.get_raw_text(context_field))
    else:
        [evidence] = locate_quotes(record, [passage])
    return replace(example, passages=(_mark_gold(passage, evidence, example),))


def _is_passage_list(context: object) -> bool:
    """Return whether `context` is a list, or a table cell that represents a list of passages."""
    if not isinstance(context, str):
        return isinstance(context, list)
    with contextlib.suppress(ValueError):
        value = parse_literal(context.strip())
        return isinstance(value, list) and bool(value) and all(map(_is_passage, value))
    return False


def _is_passage(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, dict) and value.keys() - {"title"} == {"text"})


def _parse_passage(record: RawRecord, text_field: str) -> Passage:
    check_unambiguous(record)
    return Passage(normalise_unicode(record.get_text("title", "")), normalise_unicode(record.get_text(text_field)))


def _mark_gold(passage: Passage, evidence: tuple[CharacterRange, ...], example: Example) -> Passage:
    """Label `passage` as gold with `evidence`. If that is empty, infer it from the free-text answers of `example`."""
    if not evidence and example.kind == "qa":
        return make_gold_passage(passage.title, passage.text, example.answers)
    return replace(passage, gold=True, mentions=evidence)


def normalise_unicode(text: str) -> str:
    """Convert `text` to NFC. Some systems save decomposed accents, which tokenise differently."""
    return unicodedata.normalize("NFC", text)


def _has_evidence_offsets(record: RawRecord) -> bool:
    evidence = record.fields.get("evidence")
    return isinstance(evidence, list) and bool(evidence) and not isinstance(evidence[0], str)


def _parse_evidence_offsets(record: RawRecord, raw_context: str) -> tuple[CharacterRange, ...]:
    """Convert the `evidence` offsets of `record` from `raw_context` to the stripped and normalised context."""

    def convert_offset(offset: int) -> int:
        return len(normalise_unicode(raw_context[:offset]).lstrip())

    ranges = []
    for child in record.get_children("evidence", ("start", "end")):
        start, end = child.get_index("start"), child.get_index("end")
        if not start < end <= len(raw_context):
            child.reject_record(
                f"is from {start} to {end}, which is not a range within the context's {len(raw_context)} characters"
            )
        ranges.append((convert_offset(start), convert_offset(end)))
    return tuple(ranges)


def locate_quotes(record: RawRecord, passages: list[Passage]) -> list[tuple[CharacterRange, ...]]:
    """Return, for each of `passages`, the ranges of the `evidence` quotes of `record` that first occur in it."""
    ranges_by_passage: list[tuple[CharacterRange, ...]] = [() for _ in passages]
    for quote in record.get_texts("evidence"):
        if quote.isdigit():
            record.reject_field("evidence", f"has the bare number {quote}. Quote the sentence from the context")
        match = _find_first_match(build_phrase_pattern(normalise_unicode(quote)), passages)
        if match is None:
            record.reject_field(
                "evidence", f"has {quote[:60]!r}, which is not in the context. Quote the context exactly"
            )
        passage_index, quote_range = match
        ranges_by_passage[passage_index] += (quote_range,)
    return ranges_by_passage


def _find_first_match(pattern: str, passages: list[Passage]) -> tuple[int, CharacterRange] | None:
    """Return the passage index and range of the first whole-word match of `pattern`, else of its first match."""
    first_match = None
    for index, passage in enumerate(passages):
        for match in re.finditer(pattern, passage.text):
            if not any(splits_word(passage.text, offset) for offset in match.span()):
                return index, match.span()
            first_match = first_match or (index, match.span())
    return first_match
