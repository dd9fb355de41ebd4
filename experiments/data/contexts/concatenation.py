"""Joins passages into a context, and locates their gold evidence in it."""

import bisect
import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from experiments.data.answer_spans import find_whole_words
from experiments.data.example import Example, Passage
from recontext.text.item import Item, Tags
from recontext.text.segments import Segment, join_segments
from recontext.text.spans import Span, split_sentences

PASSAGE_SEPARATOR = "\n\n"
MAX_EXACT_CHARACTERS = 2**21
"""A longer text is neither tokenised nor split into sentences in full if only its prefix is used."""
_SENTENCE_LOOKAHEAD = 2**16  # an upper bound on the sentence splitter's lookahead, in characters

# Cached, since the questions about a book are built consecutively.
_split_sentences_cached = functools.lru_cache(maxsize=1)(split_sentences)

PositionedPassage = tuple[Passage, int]
"""A passage and its start offset in a context."""


def join_passages(passages: Iterable[Passage]) -> str:
    """Return the context that consists of `passages`, with their titles. Chat messages become labelled segments."""
    passages = list(passages)
    if passages and passages[0].label:
        return join_segments(Segment(passage.text, passage.label) for passage in passages)
    return PASSAGE_SEPARATOR.join(map(str, passages))


def compute_start_offsets(passages: Sequence[Passage]) -> list[int]:
    """Return the offset of each passage in `join_passages(passages)`."""
    offsets = []
    offset = 0
    for passage in passages:
        offsets.append(offset)
        offset += len(passage.heading) + len(passage.text) + len(PASSAGE_SEPARATOR)
    return offsets


def sort_answer_first(passages: Iterable[Passage], example: Example) -> list[Passage]:
    """Sort `passages` stably, so that those which contain an answer of `example` come first."""
    return sorted(passages, key=lambda passage: not find_whole_words(passage.text, example.answers))


def locate_evidence(positioned_passages: Iterable[PositionedPassage]) -> set[Span]:
    """Return the gold sentences of `positioned_passages`, with offsets into their context."""
    evidence = set()
    for passage, start in positioned_passages:
        offset = start + len(passage.heading)
        for span in _find_gold_sentences(passage):
            evidence.add(Span(offset + span.start, offset + span.end, span.text))
    return evidence


def _find_gold_sentences(passage: Passage) -> list[Span]:
    """Return the labelled ranges of `passage`, and the sentences that overlap its mentions."""
    gold_spans = [Span.of(passage.text, start, end) for start, end in passage.labelled]
    for mention_start, mention_end in passage.mentions:
        sentence_spans = _split_sentences_cached(passage.text)
        start_index = bisect.bisect_right(sentence_spans, mention_start, key=lambda span: span.end)
        end_index = bisect.bisect_left(sentence_spans, mention_end, key=lambda span: span.start)
        gold_spans += sentence_spans[start_index:end_index]
    return [span for span in gold_spans if span.text]


def truncate_huge_passage(passage: Passage, cut_offset: int) -> tuple[Passage, int]:
    """Drop the text far past `cut_offset` from a huge `passage`, so that it is not split into sentences.

    Return the passage, and the number of mentions that were dropped with the text.
    """
    if len(passage.text) - cut_offset <= MAX_EXACT_CHARACTERS:
        return passage, 0
    end = cut_offset + _SENTENCE_LOOKAHEAD
    mentions = tuple(mention for mention in passage.mentions if mention[0] < end)
    return replace(passage, text=passage.text[:end], mentions=mentions), len(passage.mentions) - len(mentions)


def make_inferred_evidence_tag(positioned_passages: Iterable[PositionedPassage], context_length: int) -> Tags:
    """Count the inferred gold sentences within `context_length` characters. Return no tag if there are none."""
    spans = locate_evidence((passage, start) for passage, start in positioned_passages if passage.inferred)
    span_count = sum(span.end <= context_length for span in spans)
    return {"inferred_evidence": span_count} if span_count else {}


def make_item(item_id: str, example: Example, context: str, evidence: Iterable[Span], tags: Tags) -> Item:
    """Return the item that asks the question of `example` about `context`."""
    return Item(
        id=item_id,
        context=context,
        question=example.question,
        answers=example.complete_answers,
        required_answers=example.required_answers,
        evidence=tuple(sorted(evidence)),
        kind=example.kind,
        demo=example.demo,
        max_new_tokens=example.max_new_tokens,
        stop_at_newline=example.stop_at_newline and not example.needs_all_answers,
        tags=tags,
    )
