"""Questions that share a context: groups, clusters, and one document with many questions."""

from dataclasses import replace
from pathlib import Path

import pytest

from experiments.data import DataChanged, Task, open_task
from recontext.errors import InputError
from tests.experiments.data.task_factories import (
    RecordingTokenCounter,
    build_groups,
    count_words,
    get_questions,
    make_story_records,
    write_jsonl_task,
)
from tests.helpers.sample_data import SHARED_DIRECTORY, requires_sample_data


def test_groups_and_clusters_follow_shared_text(tmp_path):
    task = write_jsonl_task(tmp_path / "set.jsonl", make_story_records(), scoring="helmet")
    groups = build_groups(task)
    assert get_questions(groups) == [["Q0", "Q2", "Q4"], ["Q1", "Q3", "Q5"]]
    items = list(open_task(task).items(count_words))
    assert [item.cluster for item in items] == [items[0].cluster, items[1].cluster] * 3
    assert items[0].cluster != items[1].cluster and {item.scoring for item in items} == {"helmet"}
    assert list(open_task(task).items(count_words, [items[4].id, items[1].id])) == [items[4], items[1]]


def test_groups_separate_different_prompts(tmp_path):
    records = [
        make_story_records()[0],
        make_story_records()[2] | {"options": ["Omar", "Greta"]},
        make_story_records()[4],
    ]
    for options in ({}, {"pack": True, "length": 110}):
        groups = build_groups(write_jsonl_task(tmp_path / "set.jsonl", records, **options))
        assert [[item.kind for item in group] for group in groups] == [["qa", "qa"], ["choice"]]


@pytest.mark.parametrize("fields", [{}, {"demo": ""}], ids=["generic", "book"])
def test_shared_text_is_tokenised_and_cut_once(tmp_path, fields):
    def count_tokenised_characters(count):
        counter = RecordingTokenCounter()
        groups = build_groups(
            write_jsonl_task(tmp_path / "set.jsonl", make_story_records(count, **fields), length=40, cut=True), counter
        )
        assert [(len(group), count_words(group[0].context)) for group in groups] == [(count // 2, 40)] * 2
        return sum(size for size in counter.text_lengths if size != len("Greta"))  # answers are counted for each item

    assert count_tokenised_characters(40) == count_tokenised_characters(4)


def test_per_cluster_applies_before_skip_and_limit(tmp_path):
    task = write_jsonl_task(tmp_path / "set.jsonl", make_story_records(7), per_cluster=2)
    assert get_questions(build_groups(task)) == [["Q0", "Q2"], ["Q1", "Q3"]]
    assert get_questions(build_groups(replace(task, skip=1, limit=2))) == [["Q1"], ["Q2"]]
    with pytest.raises(InputError, match="has 4 questions within per_cluster"):
        open_task(replace(task, skip=4))


def test_shuffled_per_cluster_is_seeded_and_nested(tmp_path):
    task = write_jsonl_task(tmp_path / "set.jsonl", make_story_records(40), shuffle=True, per_cluster=3)
    assert list(map(len, build_groups(task))) == [3, 3]
    ids = set(open_task(task).ids)
    assert ids < set(open_task(replace(task, per_cluster=5)).ids)
    assert ids != set(open_task(replace(task, seed=1)).ids)


def test_per_cluster_is_rejected_without_clusters(tmp_path):
    with pytest.raises(InputError, match="its own cluster"):
        open_task(write_jsonl_task(tmp_path / "set.jsonl", make_story_records(2), per_cluster=1))
    with pytest.raises(InputError, match=r"per_cluster cannot be set with a built-in task.*got 1"):
        open_task(Task(per_cluster=1))


def test_cluster_field_is_used_and_hashed(tmp_path):
    records = [
        record | {"cluster": cluster}
        for record, cluster in zip(make_story_records(), [0, 0, 0, "x", "x", ""], strict=True)
    ]
    task = write_jsonl_task(tmp_path / "set.jsonl", records)
    clusters = [item.cluster for item in open_task(task).items(count_words)]
    assert [clusters.index(cluster) for cluster in clusters] == [0, 0, 0, 3, 3, 5] and "x" not in clusters
    assert len(open_task(replace(task, limit=2))) == 2
    assert (
        open_task(task).digest
        != open_task(write_jsonl_task(tmp_path / "unclustered.jsonl", make_story_records())).digest
    )


@requires_sample_data
@pytest.mark.parametrize(
    ("file", "cluster_count", "context_count"), [("xquad/xquad.en.json", 24, 120), ("fairytaleqa/val.json", 18, 18)]
)
def test_squad_format_is_clustered_by_article(file, cluster_count, context_count):
    groups = build_groups(Task(str(SHARED_DIRECTORY / "data" / file)))
    cluster_titles = {(item.cluster, item.context.partition("\n")[0]) for group in groups for item in group}
    assert (len(groups), len(cluster_titles), len(dict(cluster_titles))) == (
        context_count,
        cluster_count,
        cluster_count,
    )


@pytest.fixture
def document_task(tmp_path):
    (tmp_path / "book.txt").write_bytes("Rain fell.\r\nZoë rang the\r\nbell. The town slept.\r\n".encode("utf-16"))
    (tmp_path / "questions.csv").write_text("question,answer,evidence\nWho?,Zoë,\nWhat?,bell,the bell\nThen?,x,town\n")
    return Task(str(tmp_path / "questions.csv"), document=str(tmp_path / "book.txt"))


def test_document_is_shared_by_questions(document_task):
    [group] = build_groups(document_task)
    assert group[0].context == "Rain fell.\nZoë rang the\nbell. The town slept."
    assert [span.text for item in group for span in item.evidence] == ["Zoë rang the\nbell."] * 2 + ["The town slept."]
    assert len({item.cluster for item in group}) == 3
    [cut_group] = build_groups(replace(document_task, length=6, cut=True))
    assert [item.tags.get("cut_evidence") for item in cut_group] == [None, None, 1]


def test_document_is_covered_by_digest_and_change_detection(document_task):
    dataset = open_task(document_task)
    Path(document_task.document).write_text("Zoë rang the bell in town.")
    assert open_task(document_task).digest != dataset.digest
    with pytest.raises(DataChanged, match=r"book\.txt changed"):
        next(dataset.items(count_words))


def test_document_rejects_records_with_context(document_task, tmp_path):
    with pytest.raises(InputError, match="line 1: field 'context' gives a context, and so does document"):
        open_task(write_jsonl_task(tmp_path / "set.jsonl", make_story_records(), document=document_task.document))
