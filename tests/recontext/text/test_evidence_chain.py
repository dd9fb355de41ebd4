"""The complete-chain metric."""

import pytest

from recontext.text.evidence_chain import compute_complete_chain
from recontext.text.item import Item
from recontext.text.spans import split_sentences

TEXT = "Ann built the mill. Ann sold it. It is red.\n\nRye grows here.\n\nAnn was born in Oslo. Oslo is cold."
BUILT, SOLD, RED, RYE, BORN, COLD = split_sentences(TEXT)


def make_item(*evidence):
    return Item("mill", TEXT, "Where was the mill's builder born?", ("Oslo",), evidence)


@pytest.mark.parametrize(
    ("pool", "expected"),
    [([BUILT, BORN], 1), ([BORN, RYE, SOLD], 1), ([BUILT, SOLD], 0), ([RED, BORN], 0), ([BUILT, COLD], 0), ([], 0)],
)
def test_chain_needs_a_gold_sentence_of_every_gold_passage(pool, expected):
    assert compute_complete_chain(pool, make_item(BUILT, SOLD, BORN)) == expected


@pytest.mark.parametrize("evidence", [(), (BUILT,), (BUILT, SOLD)])
def test_fewer_than_two_gold_passages_are_no_chain(evidence):
    assert compute_complete_chain([BUILT, SOLD], make_item(*evidence)) is None
