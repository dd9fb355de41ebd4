from pathlib import Path

import pytest

from paper_figs import published
from tests.helpers.sample_data import SHARED_DIRECTORY, requires_sample_data


def test_relative_gain_matches_paper():
    assert round(published.mean_accuracy("vanilla"), 4) == 0.2421
    assert round(published.mean_accuracy("recontext"), 4) == 0.3017
    assert round(100 * published.relative_gain(), 1) == 24.6


def test_average_ranks_match_paper():
    ranks = published.average_ranks()
    assert [round(by_method["recontext"], 2) for by_method in ranks.values()] == [1.00, 1.46, 1.25]
    published_ranks = published.published(1).query("metric == 'avg_rank'")
    assert len(published_ranks) == 18
    for cell in published_ranks.itertuples():
        assert ranks[cell.model][cell.method] == pytest.approx(cell.value, abs=0.22)  # Rounded cells tie.


def test_published_labels_source_and_rejects_unknown_table():
    assert set(published.published()["source"]) == {"as printed in the ReContext paper"}
    with pytest.raises(ValueError, match="no Table 8"):
        published.published(8)


@requires_sample_data
def test_published_csv_matches_source_tables():
    assert (
        Path(published.__file__).with_suffix(".csv").read_text() == (SHARED_DIRECTORY / "paper_tables.csv").read_text()
    )
