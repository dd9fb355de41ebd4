"""Parsers for datasets whose context is a list of titled passages."""

from collections.abc import Iterator
from dataclasses import replace

from experiments.data.answer_spans import make_gold_passage
from experiments.data.example import UNANSWERABLE_WARNING, Example, ParseResult, Passage, RecordWarning
from experiments.data.formats.multiple_choice import apply_options
from experiments.data.readers.raw_record import RawRecord

_POPULARITY_THRESHOLD = 1000  # PopQA keeps log10(s_pop) < 3
_POPULAR_SUBJECT_WARNING = RecordWarning(
    f"have s_pop of {_POPULARITY_THRESHOLD} or more, and are skipped, since PopQA keeps rare subjects"
)

_Paragraph = tuple[str, list[str]]
"""A title and its sentences."""


def parse_hotpotqa(record: RawRecord) -> Iterator[Example]:
    """Parse a HotpotQA or 2WikiMultihopQA `record`, whose evidence is labelled by sentence."""
    paragraphs = [_parse_paragraph(child) for child in record.get_children("context", ("title", "sentences"))]
    supporting_facts = _parse_supporting_facts(record, paragraphs)
    # HotpotQA's sentences include their leading space, and 2WikiMultihopQA's do not.
    has_leading_spaces = any(sentence.startswith(" ") for _, sentences in paragraphs for sentence in sentences[1:])
    separator = "" if has_leading_spaces else " "
    passages = []
    for title, sentences in paragraphs:
        gold_ranges = []
        offset = 0
        for index, sentence in enumerate(sentences):
            if (title, index) in supporting_facts:
                gold_ranges.append((offset, offset + len(sentence)))
            offset += len(sentence) + len(separator)
        passages.append(Passage(title, separator.join(sentences), gold=bool(gold_ranges), labelled=tuple(gold_ranges)))
    yield _make_example(record, record.get_answers("answer"), "context", passages)


def _parse_paragraph(paragraph: RawRecord) -> _Paragraph:
    title = paragraph.get_text("title", "")
    value = paragraph.get_value("sentences")
    sentences = value if isinstance(value, list) else [value]
    return title, [paragraph.convert_to_text("sentences", sentence) for sentence in sentences]


def _parse_supporting_facts(record: RawRecord, paragraphs: list[_Paragraph]) -> set[tuple[str, int]]:
    """Return the title and sentence index of each supporting fact of `record`, which must be in `paragraphs`."""
    supporting_facts = set()
    for fact in record.get_children("supporting_facts", ("title", "sent_id")):
        fact_title = fact.get_text("title")
        index = fact.get_index("sent_id")
        if not any(title == fact_title and index < len(sentences) for title, sentences in paragraphs):
            fact.reject_record(f"names sentence {index} of {fact_title!r}, which is not in the context")
        supporting_facts.add((fact_title, index))
    return supporting_facts


def parse_musique(record: RawRecord) -> Iterator[ParseResult]:
    """Parse a MuSiQue `record`, in which each supporting paragraph contains the answer of one hop."""
    if not record.get_boolean("answerable", True):
        yield UNANSWERABLE_WARNING
        return
    answers = record.get_answers("answer") + record.get_texts("answer_aliases")
    steps = record.get_children("question_decomposition") if "question_decomposition" in record else []
    hops = [(step.get_index("paragraph_support_idx"), step.get_text("answer")) for step in steps]
    passages = []
    for paragraph in record.get_children("paragraphs"):
        title = paragraph.get_text("title", "")
        text = paragraph.get_text("paragraph_text")
        if paragraph.get_boolean("is_supporting"):
            hop_answers = tuple(answer for index, answer in hops if index == paragraph.get_index("idx"))
            passages.append(make_gold_passage(title, text, hop_answers or answers))
        else:
            passages.append(Passage(title, text))
    yield _make_example(record, answers, "paragraphs", passages)


def parse_ctxs(record: RawRecord) -> Iterator[ParseResult]:
    """Parse a `record` with `ctxs`: Natural Questions from "Lost in the Middle", or one of HELMET's `kilt` files.

    HELMET's records have no `isgold`. Their order encodes the depth, so it is preserved.
    """
    answers = record.get_answers(record.resolve_name(("answers", "answer")))
    if "s_pop" in record and record.get_number("s_pop") >= _POPULARITY_THRESHOLD:
        yield _POPULAR_SUBJECT_WARNING
        return
    children = record.get_children("ctxs")
    passages = []
    for child, is_gold in zip(children, _get_gold_flags(record, children), strict=True):
        title = child.get_text("title", "")
        text = child.get_passage_text("text")
        passages.append(make_gold_passage(title, text, answers) if is_gold else Passage(title, text))
    has_isgold = any("isgold" in child for child in children)
    yield replace(_make_example(record, answers, "ctxs", passages), layout="seeded" if has_isgold else "given")


def _get_gold_flags(record: RawRecord, children: list[RawRecord]) -> list[bool]:
    """Return whether each of `children` is gold: by `isgold` or `positive_ctxs`, or if none is, by `has_answer`."""
    positives = record.get_children("positive_ctxs") if "positive_ctxs" in record else []
    positive_texts = {positive.get_text("text") for positive in positives}
    gold_flags = [
        child.get_boolean("isgold", False) or child.get_passage_text("text") in positive_texts for child in children
    ]
    if any(gold_flags):
        return gold_flags
    return [child.get_boolean(child.resolve_name(("has_answer", "hasanswer")), False) for child in children]


def parse_retrievalqa(record: RawRecord) -> Iterator[Example]:
    """Parse a RetrievalQA `record`, whose passages are in retrieval order and have no gold labels."""
    children = record.get_children("context")
    passages = [Passage(child.get_text("title", ""), child.get_passage_text("text")) for child in children]
    yield replace(_make_example(record, record.get_answers("ground_truth"), "context", passages), layout="given")


def _make_example(record: RawRecord, answers: tuple[str, ...], context_field: str, passages: list[Passage]) -> Example:
    if not any(passage.text for passage in passages):
        record.reject_field(context_field, "contains no passage with text")
    return apply_options(record, Example(record.get_text("question"), answers, tuple(passages)))
