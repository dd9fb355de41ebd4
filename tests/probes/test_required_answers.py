"""Probes on an item whose answer lists several required parts, which its evidence states separately."""

from probes.common.answer_attention import is_distractor
from probes.head_scores import find_copy_sources
from recontext import Span
from recontext.text.item import Item
from tests.helpers import tiny_models

TEXT = "One key is the mill. The bell rang. Another key is the river. We left the mill."
FIRST, BELL, SECOND, LAST = (Span.of(TEXT, *ends) for ends in ((0, 20), (21, 35), (36, 61), (62, 79)))
ITEM = Item(
    id="keys",
    context=TEXT,
    question="Which?",
    answers=("mill, river",),
    evidence=(FIRST, SECOND),
    required_answers=("mill", "river"),
)


def test_sentence_with_one_part_is_no_distractor():
    assert is_distractor(BELL, ITEM) and not is_distractor(LAST, ITEM)


def test_each_part_is_copied_from_its_own_sentence():
    document = tiny_models.get_backbone().read(TEXT)
    sources = find_copy_sources(document, ITEM, document.prompt.answer_ids(ITEM.answers[0]))
    positions = sorted({position for step_sources in sources for position in step_sources})
    assert document.model.tokens.decode([document.ids[position] for position in positions]).split() == ["mill", "river"]
    assert set(sources[-1]) <= set(document.positions(SECOND)) and sources[-1]
