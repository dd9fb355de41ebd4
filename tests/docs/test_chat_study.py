"""Check the numbers of the chat study in docs/data.md against its bundled records."""

from tests.docs.expected_numbers import chat
from tests.docs.test_findings import read_normalized_page
from tests.helpers.bundled_results import load_results


def test_chat_numbers_match_bundled_records():
    page = read_normalized_page("docs/data.md")
    assert [claim for claim in chat.generate_claims() if claim not in page] == []


def test_all_arms_read_the_same_four_documents():
    records_by_label = load_results(chat.RUN).records_by_label
    [documents] = {frozenset((record.item, record.document) for record in records_by_label[arm]) for arm in chat.ARMS}
    assert (len(documents), len({document for _, document in documents})) == (100, 4)
