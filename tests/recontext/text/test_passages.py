"""Passage headings and excerpts."""

from recontext.text.passages import PassageIndex
from recontext.text.spans import split_sentences

TEXT = "Bees\nThey hum. They sting. They sleep.\n\nNo heading here. It is one line.\n \n\nShips\nThey sail. They sink."


def test_excerpt_keeps_document_order_and_has_each_heading_once():
    spans = split_sentences(TEXT)
    passages = PassageIndex.from_sentences(TEXT, spans)
    assert passages.headings == ["", "Bees", "Bees", "", "", "", "Ships"]
    indices = [6, 2, 4, 1]
    excerpt, excerpt_spans = passages.build_excerpt(indices)
    assert excerpt == "Bees\nThey sting. They sleep.\n\nIt is one line.\n\nShips\nThey sink."
    assert [excerpt[span.start : span.end] for span in excerpt_spans] == [spans[index].text for index in indices]
    assert passages.build_excerpt([0, 2])[0] == "Bees\nThey hum. They sleep."


def test_long_first_line_is_not_a_heading():
    text = "Rain fell. " * 30 + "\nThe mill stood."
    assert set(PassageIndex.from_sentences(text, split_sentences(text)).headings) == {""}
