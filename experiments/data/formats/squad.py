"""Parsers for SQuAD's format, which XQuAD and FairytaleQA share: an answer is a span at a character offset."""

import re
from collections.abc import Iterator

from experiments.data.answer_spans import build_phrase_pattern, find_whole_words
from experiments.data.example import (
    UNANSWERABLE_WARNING,
    CharacterRange,
    Example,
    ParseResult,
    Passage,
    RecordWarning,
    compute_short_hash,
)
from experiments.data.formats.field_names import check_unambiguous
from experiments.data.readers.raw_record import RawRecord

_ALL_ANSWERS_MISSING_WARNING = RecordWarning("have no answer that occurs in their context, and are skipped")
_ANSWER_MISSING_WARNING = RecordWarning(
    "have an answer that is not in their context, which is dropped", is_skipped=False
)
_ANSWER_MOVED_WARNING = RecordWarning(
    "have an answer that is not at its answer_start, and was moved to its nearest occurrence", is_skipped=False
)


def parse_squad_file(record: RawRecord) -> Iterator[ParseResult]:
    """Parse `record`, which is an entire file of articles, their paragraphs and their questions."""
    for article in record.get_children("data"):
        title = article.get_text("title", "")
        paragraphs = article.get_children("paragraphs")
        texts = [paragraph.get_raw_text("context") for paragraph in paragraphs]
        source = title or compute_short_hash(texts)
        for paragraph, text in zip(paragraphs, texts, strict=True):
            cluster = paragraph.get_text("cluster", article.get_text("cluster", ""))
            check_unambiguous(paragraph)
            for question in paragraph.get_children("qas"):
                check_unambiguous(question)
                yield from _parse_extractive_question(question, Passage(title, text), source, cluster)


def parse_squad_row(record: RawRecord) -> Iterator[ParseResult]:
    """Parse `record`, which is one question with its context, as on the hub."""
    passage = Passage(record.get_text("title", ""), record.get_raw_text("context"))
    source = passage.title or compute_short_hash(passage.text)
    yield from _parse_extractive_question(record, passage, source, default_cluster="")


def _parse_extractive_question(
    record: RawRecord, passage: Passage, source: str, default_cluster: str
) -> Iterator[ParseResult]:
    question = record.get_text("question")
    answer_records = [] if record.get_boolean("is_impossible", False) else record.get_children("answers")
    answer_by_range, warnings = _locate_answers(answer_records, passage.text)
    if not answer_by_range:
        yield _ALL_ANSWERS_MISSING_WARNING if answer_records else UNANSWERABLE_WARNING
        return
    yield from warnings
    gold_passage = Passage(passage.title, passage.text, gold=True, mentions=tuple(answer_by_range))
    yield Example(
        question,
        tuple(dict.fromkeys(answer_by_range.values())),
        (gold_passage,),
        key=record.get_text("id", ""),  # XQuAD's ids are equal in every language, so translations share item ids
        source=source,
        cluster=record.get_text("cluster", default_cluster),
    )


def _locate_answers(answer_records: list[RawRecord], text: str) -> tuple[dict[CharacterRange, str], set[RecordWarning]]:
    """Return the answers by their range in `text`, and warnings for those that were moved or are missing."""
    answer_by_range: dict[CharacterRange, str] = {}
    warnings = set()
    for answer_record in answer_records:
        answer = answer_record.convert_to_text("text", answer_record.get_value("text"), text)
        start = int(answer_record.get_number("answer_start"))
        if start >= 0 and text.startswith(answer, start):
            answer_by_range[start, start + len(answer)] = answer.strip()
        elif nearest_range := _find_nearest_occurrence(text, answer, start):
            answer_by_range[nearest_range] = answer.strip()
            warnings.add(_ANSWER_MOVED_WARNING)
        else:
            warnings.add(_ANSWER_MISSING_WARNING)
    return answer_by_range, warnings


def _find_nearest_occurrence(text: str, answer: str, start: int) -> CharacterRange | None:
    """Return the occurrence of `answer` in `text` that is nearest to `start`, preferring whole-word matches."""
    ranges = find_whole_words(text, [answer])
    if not ranges:
        ranges = tuple(match.span() for match in re.finditer(build_phrase_pattern(answer), text))
    return min(ranges, key=lambda answer_range: abs(answer_range[0] - start), default=None)
