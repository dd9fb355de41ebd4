"""Parsers for benchmarks whose context is one long text, which takes no distractors."""

from collections.abc import Iterator
from dataclasses import replace

from experiments.data.example import Example, Passage
from experiments.data.formats.field_names import check_unambiguous
from experiments.data.formats.generic import parse_question
from experiments.data.readers.raw_record import RawRecord

# The subsets that LongBench scores by F1, with its `max_new_tokens` for each.
_LONGBENCH_TOKEN_LIMITS = {
    "narrativeqa": 128,
    "qasper": 128,
    "multifieldqa_en": 64,
    "multifieldqa_zh": 64,
    "hotpotqa": 32,
    "2wikimqa": 32,
    "musique": 32,
    "triviaqa": 32,
}
_LONGBENCH_UNSUPPORTED = (
    *("dureader", "gov_report", "qmsum", "multi_news", "vcsum", "trec", "samsum", "lsht", "passage_count"),
    *("passage_retrieval_en", "passage_retrieval_zh", "lcc", "repobench-p"),
)
_INFINITEBENCH_UNSUPPORTED = ("longbook_sum_eng", "math_calc", "math_find", "code_run", "kv_retrieval", "number_string")
_PARAGRAPH_SEPARATOR = "\n\n"


def parse_narrativeqa(record: RawRecord) -> Iterator[Example]:
    """Parse a preprocessed NarrativeQA `record`, which has flat fields."""
    yield _parse_long_document(record, max_new_tokens=100)


def parse_narrativeqa_original(record: RawRecord) -> Iterator[Example]:
    """Parse a NarrativeQA `record` in the original format, in which each text is nested in an object."""
    answers = [answer.get_text("text") for answer in record.get_children("answers")]
    fields = {
        "context": record.get_child("document").get_text("text"),
        "question": record.get_child("question").get_text("text"),
        "answers": answers,
    }
    yield from parse_narrativeqa(RawRecord(fields, record.location))


def parse_infinitebench(file_stem: str, record: RawRecord) -> Iterator[Example]:
    """Parse an InfiniteBench `record`. It has no field for its subset, so `file_stem` identifies that."""
    if file_stem in _INFINITEBENCH_UNSUPPORTED:
        record.reject_record(
            f"is from InfiniteBench's {file_stem}, whose metric is not implemented. Use its QA or choice sets"
        )
    yield _parse_long_document(record, max_new_tokens=10)


def parse_longbench(file_stem: str, record: RawRecord) -> Iterator[Example]:
    """Parse a LongBench `record`. Its subset is its `dataset` field, or else `file_stem`."""
    subset = record.get_text("dataset", file_stem).lower().removesuffix("_e")
    if subset in _LONGBENCH_UNSUPPORTED or ("dataset" in record and subset not in _LONGBENCH_TOKEN_LIMITS):
        supported = ", ".join(_LONGBENCH_TOKEN_LIMITS)
        record.reject_record(f"is from LongBench's {subset}, whose metric is not implemented. Use one of {supported}")
    yield _parse_long_document(record, max_new_tokens=_LONGBENCH_TOKEN_LIMITS.get(subset, 128))


def parse_longbench_v2(record: RawRecord) -> Iterator[Example]:
    """Parse a LongBench v2 `record`, which is multiple choice."""
    yield _parse_long_document(record, max_new_tokens=128)


def parse_clipper(record: RawRecord) -> Iterator[Example]:
    """Parse a CLIPPER `record`, which is one claim. Its `gt_docs` lists the paragraphs that are evidence."""
    data = record.get_child("data")
    check_unambiguous(data)
    passage = _join_clipper_paragraphs(data)
    yield Example(
        data.get_text("question"),
        ("true" if record.get_boolean("label") else "false",),
        (passage,),
        layout="whole",
        kind="claim",
        max_new_tokens=512,
        stop_at_newline=False,
    )


def _join_clipper_paragraphs(data: RawRecord) -> Passage:
    """Join the paragraphs of `data` in the order of their `idx`, with a mention for each one in `gt_docs`."""
    children = data.get_children("paragraphs")
    text_by_index = {child.get_index("idx"): child.get_passage_text("paragraph_text") for child in children}
    if len(text_by_index) < len(children) or not any(text_by_index.values()):
        data.reject_field("paragraphs", "must contain text, and each idx must be unique")
    gold_indices = set(data.get_texts("gt_docs"))
    unknown_indices = gold_indices - set(map(str, text_by_index))
    if unknown_indices:
        data.reject_field("gt_docs", f"names paragraph {min(unknown_indices)}, which is not in the record")
    texts = []
    mentions = []
    offset = 0
    for index, text in sorted(text_by_index.items()):
        if str(index) in gold_indices:
            mentions.append((offset, offset + len(text)))
        texts.append(text)
        offset += len(text) + len(_PARAGRAPH_SEPARATOR)
    return Passage("", _PARAGRAPH_SEPARATOR.join(texts), mentions=tuple(mentions))


def _parse_long_document(record: RawRecord, max_new_tokens: int) -> Example:
    example = parse_question(record, (Passage("", record.get_text("context")),))
    return replace(example, layout="whole", max_new_tokens=max_new_tokens, stop_at_newline=False)
