"""Evidence recall and precision."""

import pytest

from recontext.text.item import compute_evidence_precision, compute_evidence_recall
from recontext.text.spans import Span

TEXT = "aaaa bbbb cccc dddd aaaa"
GOLD = [Span.of(TEXT, 0, 4), Span.of(TEXT, 5, 14)]
DUPLICATE_OF_GOLD = Span.of(TEXT, 20, 24)
GOLD_START = Span.of(TEXT, 5, 9)
GOLD_END = Span.of(TEXT, 10, 14)
NON_GOLD = Span.of(TEXT, 15, 19)


def test_recall_counts_equal_text_and_half_coverage():
    assert compute_evidence_recall([DUPLICATE_OF_GOLD, GOLD_START, NON_GOLD], GOLD) == 0.5
    assert compute_evidence_recall([GOLD_START, GOLD_END], GOLD) == 0.5


def test_precision_counts_equal_text_and_overlapping_spans():
    assert compute_evidence_precision([DUPLICATE_OF_GOLD, GOLD_START, NON_GOLD], GOLD) == pytest.approx(2 / 3)


def test_metrics_are_none_for_an_empty_denominator():
    assert compute_evidence_recall([DUPLICATE_OF_GOLD], []) is None
    assert compute_evidence_precision([], GOLD) is None
