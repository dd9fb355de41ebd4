"""The estimates and figures of the `mechanism` probe, on records with known values."""

import numpy as np
import pytest

from experiments.record import Record
from experiments.report.mechanism_summary import build_arm_table, describe_causes
from paper_figs.arm_table import CAUSES, list_arm_tables
from paper_figs.figure_data import FigureSources, ModelResults
from paper_figs.registry import build_charts
from paper_figs.rendering.render import render_chart
from paper_figs.stats import mean_interval

GAINS = {"vanilla": 0.0, "header": 0.1, "duplicate": 0.5, "cached": 1.7, "text": 2.0}


def build_records(item_count=64, items_per_document=32, task="nq", tokens=30000):
    """Build records in which an item's gains are `GAINS` times a factor that its document's items share."""
    records = []
    for index in range(item_count):
        document = index // items_per_document
        factor = 1 + (-1) ** document / 2
        for arm, gain in GAINS.items():
            record = Record("org/model", task, f"q{index}", f"mechanism {arm}", "probe", "mechanism", {}, arm)
            record.document, record.cluster, record.tags = f"d{document}", f"q{index}", {"tokens": tokens}
            record.metrics = {"logprob": factor * gain - index, "gold_log_odds": 2 * gain, "substring_match": gain > 1}
            record.arrays = {"cosine": [0.0, gain / 10]}
            records.append(record)
    return records


def build_sources(records, **fields):
    return FigureSources([ModelResults("run", "org/model", records, **fields)])


def build_table(records):
    (table,) = list_arm_tables(build_sources(records).model_results[0])
    return table


def test_causes_sum_to_the_text_copys_gain():
    table = build_table(build_records())
    shares = {cause: table.estimate_share(*arms).estimate for cause, arms in CAUSES.items()}
    assert shares == pytest.approx({"format": 0.05, "duplication": 0.2, "distance": 0.6, "re-encoding": 0.15})
    assert "distance +1.200 [" in describe_causes(table)
    assert [row[0] for row in build_arm_table(table).rows] == ["header", "duplicate", "cached", "text"]


@pytest.mark.parametrize(("items_per_document", "covers_documents"), [(2, True), (32, False)])
def test_intervals_cover_documents_if_there_are_enough(items_per_document, covers_documents):
    estimate = build_table(build_records(64, items_per_document)).estimate_difference("text", "vanilla")
    documents = np.arange(64) // items_per_document
    gains = 2 + (-1.0) ** documents
    assert estimate.interval == pytest.approx(mean_interval(gains, documents if covers_documents else None))
    assert estimate.n == 64


def test_skipped_and_missing_arms_are_left_out():
    records = [record for record in build_records() if record.arm != "duplicate"]
    skipped = next(record for record in records if record.arm == "cached")
    skipped.tags, skipped.metrics = {"skipped": "no gold evidence"}, {}
    table = build_table(records)
    assert table.estimate_difference("cached", "vanilla").n == 63
    assert table.estimate_difference("duplicate", "vanilla") is None
    assert describe_causes(table) is None


def test_figure_has_a_series_for_each_swept_length():
    records = [*build_records(task="long"), *build_records(task="short", tokens=2010)]
    sources = build_sources(records, task_settings={"long": {"length": 30000}, "short": {"length": 2000}})
    (arms_chart, *layer_charts), _ = build_charts(sources, ["mechanism", "mechanism-by-layer"])
    text_points = [point for point in arms_chart.panels[1].points if point.y == "5"]
    assert [(point.series, point.x, point.value) for point in text_points] == [
        ("2,000 tokens", 4, 2),
        ("30,000 tokens", 4, 2),
    ]
    assert [point.value for point in layer_charts[0].panels[0].points] == pytest.approx([0, 0.2])
    assert b"5. Text copy" in render_chart(arms_chart, ["svg"])["svg"]
