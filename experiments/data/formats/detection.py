"""Detects a file's format from the fields of its first record, and parses its records into examples."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import PurePath

from experiments.data.example import Example, ParseResult, RecordWarning, compute_hash
from experiments.data.field_paths import normalise_field_name
from experiments.data.formats.chat import parse_longmemeval, parse_messages
from experiments.data.formats.field_mapping import FieldMapper
from experiments.data.formats.field_names import check_label_column, check_unambiguous
from experiments.data.formats.generic import parse_document_question, parse_generic
from experiments.data.formats.long_document import (
    parse_clipper,
    parse_infinitebench,
    parse_longbench,
    parse_longbench_v2,
    parse_narrativeqa,
    parse_narrativeqa_original,
)
from experiments.data.formats.multi_passage import parse_ctxs, parse_hotpotqa, parse_musique, parse_retrievalqa
from experiments.data.formats.multiple_choice import has_option_columns
from experiments.data.formats.ruler import parse_ruler
from experiments.data.formats.squad import parse_squad_file, parse_squad_row
from experiments.data.readers.raw_record import (
    BOOLEAN_ANSWERS,
    CONTEXT_FIELDS,
    QUESTION_FIELDS,
    RawRecord,
)
from experiments.data.task import Task
from recontext.errors import InputError

RecordParser = Callable[[RawRecord], Iterator[ParseResult]]
LocatedExample = tuple[str, Example]
"""The file and line of a record, and an example from it."""


def parse_records(
    records: Iterable[RawRecord], task: Task, document: str | None, *, quiet: bool, is_new_run: bool = False
) -> Iterator[LocatedExample]:
    """Yield the examples of `records`, which are those of `task.data`.

    If `document` is given, the records are questions about that text. Unless `quiet`, a warning counts the records
    that were skipped or corrected. Only if `is_new_run` is a `label` column checked, since stored runs ignored it.
    """
    records = _unwrap_records(records)
    if task.fields is not None:
        records = _map_fields(records, task)
    examples = _apply_parser(records, task, document, quiet, is_new_run)
    return _pair_claims(examples)


def _get_declared_parser(task: Task, document: str | None) -> RecordParser | None:
    """Return the parser that the options of `task` imply, or None if it must be detected."""
    if document is not None:
        return partial(parse_document_question, document)
    if "context" in task.parse_fields():
        return parse_generic
    return None if task.parse_fields().keys().isdisjoint(("messages", "content")) else parse_messages


def _map_fields(records: Iterable[RawRecord], task: Task) -> Iterator[RawRecord]:
    """Apply `task.fields` to `records`. Raise `InputError` at the end if one of its paths is in none of them."""
    mapper = FieldMapper(task.parse_fields())
    for record in records:
        yield from mapper.map_record(record)
    for field in mapper.list_unmatched_fields():
        path = ".".join(task.parse_fields()[field])
        raise InputError(f"fields gives {field} the path {path!r}, which no record of {task.data} has. Correct it.")


def _detect_parser(record: RawRecord, data_name: str) -> RecordParser:
    fields = record.fields
    if "ctxs" in fields:
        return parse_ctxs
    if "supporting_facts" in fields:
        return parse_hotpotqa
    if "paragraphs" in fields:
        return parse_musique
    if "ground_truth" in fields and isinstance(fields.get("context"), list):
        return parse_retrievalqa
    if isinstance(fields.get("data"), dict | list) and fields.get("context") is None:
        return parse_squad_file if isinstance(fields["data"], list) else parse_clipper
    if isinstance(fields.get("document"), dict):
        return parse_narrativeqa_original
    if fields.keys().isdisjoint(CONTEXT_FIELDS):
        if "haystack_sessions" in fields:
            return parse_longmemeval
        if "messages" in fields:
            return parse_messages
        if {"input", "outputs"} <= fields.keys():
            return parse_ruler
    if "answers" in record and _has_field(record.get_parsed_value("answers"), "answer_start"):
        return parse_squad_row
    if "is_impossible" in fields and fields.get("answers") == []:
        return parse_squad_row
    if "evidence" in fields:
        return parse_generic
    file_stem = PurePath(data_name).name.lower().partition(".")[0]
    return _detect_long_document_parser(record, file_stem) or parse_generic


def _detect_long_document_parser(record: RawRecord, file_stem: str) -> RecordParser | None:
    field_names = record.fields.keys()
    if {"_id", "input", "answers"} <= field_names:
        return partial(parse_longbench, file_stem)
    if "_id" in field_names and has_option_columns(record):
        return parse_longbench_v2
    if {"input", "options"} <= field_names:
        return partial(parse_infinitebench, file_stem)
    if "demo" not in field_names:
        return None
    # Preprocessed NarrativeQA and InfiniteBench QA can have the same fields, and differ only in the file name.
    if "options" in field_names or "input" in field_names or "infbench" in file_stem:
        return partial(parse_infinitebench, file_stem)
    return parse_narrativeqa


def _has_field(value: object, name: str) -> bool:
    """Return whether `value` is an object with the field `name`, or a list that starts with such an object."""
    first_value = value[0] if isinstance(value, list) and value else value
    return isinstance(first_value, dict) and name in map(normalise_field_name, first_value)


def _unwrap_records(records: Iterable[RawRecord]) -> Iterator[RawRecord]:
    """Replace each `{"data": [record, ...]}` with its records. SQuAD's list of articles is not unwrapped."""
    for record in records:
        data = record.fields.get("data")
        if isinstance(data, list) and any(_has_field(data, name) for name in (*QUESTION_FIELDS, "label")):
            yield from record.get_children("data")
        else:
            yield record


def _apply_parser(
    records: Iterable[RawRecord], task: Task, document: str | None, quiet: bool, is_new_run: bool
) -> Iterator[LocatedExample]:
    """Parse `records` with the parser that the options imply, or else the one that the first record indicates."""
    parser = _get_declared_parser(task, document)
    data_name = task.data
    example_count = 0
    warning_counts: Counter[RecordWarning] = Counter()
    for record in records:
        check_unambiguous(record)
        parser = parser or _detect_parser(record, data_name)
        for result in parser(record):
            if isinstance(result, RecordWarning):
                warning_counts[result] += 1
            else:
                if is_new_run:
                    check_label_column(record, (document or passage.text for passage in result.passages))
                example_count += 1
                yield record.location, _apply_common_fields(result, record, task)

    total_count = example_count + sum(count for warning, count in warning_counts.items() if warning.is_skipped)
    messages = [f"{count} of {total_count} records {warning.message}." for warning, count in warning_counts.items()]
    if not example_count:
        raise InputError(" ".join([f"{data_name} contains no questions.", *messages]))
    if messages and not quiet:
        logging.getLogger(__name__).warning("%s: %s", data_name, " ".join(sorted(messages)))


def _apply_common_fields(example: Example, record: RawRecord, task: Task) -> Example:
    """Return `example` with the optional fields that `record` can have in any format."""
    example = replace(example, cluster=example.cluster or record.get_text("cluster", ""))
    if not record.get_boolean("require_all_answers", default=task.require_all_answers):
        return example
    if example.kind != "qa":
        record.reject_record(f"is a {example.kind}, whose reply is one verdict. Remove require_all_answers")
    is_boolean = example.answers in BOOLEAN_ANSWERS.values() or "".join(example.answers).lower() in BOOLEAN_ANSWERS
    return replace(example, needs_all_answers=not is_boolean)


def _pair_claims(examples: Iterator[LocatedExample]) -> Iterator[LocatedExample]:
    """Give each two consecutive claims, one true and one false, the same `key`, so that they count as one question."""
    for location, example in examples:
        if example.kind != "claim":
            yield location, example
            continue
        partner_location, partner = next(examples, (location, None))
        if partner is None:
            raise InputError(
                f"{location}: the last claim has no partner. Claims come in pairs, one true and one false."
            )
        if partner.answers == example.answers:
            raise InputError(
                f"{partner_location}: field 'label' is the same in both claims of a pair, {example.answers[0]}. "
                "One must be true and one false."
            )
        if example.cluster or partner.cluster:
            raise InputError(
                f"{location}: field 'cluster' cannot be set for claims, whose cluster is their pair. Remove the field."
            )
        pair_key = compute_hash([example.question, partner.question])
        yield location, replace(example, key=pair_key)
        yield partner_location, replace(partner, key=pair_key)
