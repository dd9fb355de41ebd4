"""Check the development figures of docs/focused.md against the bundled records."""

from tests.docs.test_findings import read_normalized_page
from tests.helpers.bundled_results import format_mean, get_scores

WORDS_RUN = "selection-words-30K"


def generate_claims():
    yield f"| {format_mean(WORDS_RUN, 'second_hop', 'complete_chain')} |"
    for control in ("one_round", "wrong_bridge", "true_bridge"):
        cells = [format_mean(WORDS_RUN, "second_hop", name) for name in (f"{control}_chain", f"chain_over_{control}")]
        yield f"| {' | '.join(cells)} |"
    counts = [len(get_scores(WORDS_RUN, "second_hop", name)) for name in ("complete_chain", "true_bridge_chain")]
    yield "n = {}, of which {} have a true bridge".format(*counts)


def test_focused_page_matches_bundled_records():
    page = read_normalized_page("docs/focused.md")
    assert [claim for claim in generate_claims() if claim not in page] == []
