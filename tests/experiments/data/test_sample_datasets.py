"""The real samples in the shared directory load in full, with the digests that stored runs have pinned."""

import pytest

from experiments.data import Task, open_task
from tests.experiments.data.task_factories import (
    get_evidence_texts,
)
from tests.helpers.sample_data import SHARED_DIRECTORY, requires_sample_data


@requires_sample_data
@pytest.mark.parametrize(
    ("file", "count", "digest"),
    [
        ("hotpotqa/hotpot_dev_distractor_103.json", 103, "a1ffe8c1"),
        ("hotpotqa/hotpot_train_200.jsonl", 200, "1134dfb7"),
        ("2wikimultihopqa/2wiki_10.jsonl", 10, "9e3c66f7"),
        ("musique/musique_ans_train_60.jsonl", 60, "62b1cf7e"),
        ("nq_open/nq-open-20_total_documents_gold_at_0.jsonl", 300, "213850d9"),
        ("nq_open/nq-open-oracle.jsonl", 400, "2f4e12eb"),
        ("popqa/retrievalqa_popqa.jsonl", 35, "d9e77871"),
        ("triviaqa/retrievalqa_triviaqa.jsonl", 35, "da24ef71"),
        ("xquad/xquad.en.json", 632, "59eab3b0"),
        ("xquad/xquad.de.json", 632, "622b1353"),
        ("xquad/xquad.zh.json", 632, "1bfc37ac"),
        ("xquad/xquad.th.json", 632, "2fd335fb"),
    ],
)
def test_sample_datasets_keep_item_counts_and_digests(file, count, digest):
    dataset = open_task(Task(str(SHARED_DIRECTORY / "data" / file)))
    items = list(dataset.items(len))
    assert (len(dataset), len({item.id for item in items}), dataset.digest[:8]) == (count, count, digest)
    assert {bool(get_evidence_texts(item)) for item in items} == {"retrievalqa" not in file}
    if "gold_at_0" in file:
        assert 0.45 < sum(item.tags["depth"] for item in items) / count < 0.55
