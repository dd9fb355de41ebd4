"""Packing the passages of many questions into shared documents, and filling them from another file."""

from collections import Counter
from dataclasses import replace

import pytest

from experiments.data import Task, open_task
from experiments.data.answer_spans import WordCountIndex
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


def generate_passage_records(count):
    """Yield `count` questions with a gold passage and five distractors, all of ten words."""
    for i in range(count):
        gold = {"title": f"Gold{i}", "text": f"It is old. The keeper is Name{i} now.", "isgold": True}
        distractors = [{"title": f"Own{i}", "text": f"Rival {j} of {i} is not the keeper."} for j in range(5)]
        yield {"question": f"Q{i}", "answers": [f"name{i}"], "ctxs": [gold, *distractors]}


@pytest.fixture
def packed_task(tmp_path):
    return write_jsonl_task(tmp_path / "keepers.jsonl", generate_passage_records(100), limit=20, pack=True, length=300)


@pytest.mark.parametrize(("length", "group_sizes"), [(30, [1] * 20), (200, [5] * 4), (300, [10] * 2), (3000, [20])])
def test_pack_minimises_documents_and_includes_gold_and_hard_distractors(packed_task, length, group_sizes):
    groups = build_groups(replace(packed_task, length=length))
    assert list(map(len, groups)) == group_sizes
    for group in groups:
        passages = group[0].context.split("\n\n")
        assert len(set(passages)) == len(passages) == length // 10
        for item in group:
            i = item.question[1:]
            assert [span.text for span in item.evidence] == [f"The keeper is Name{i} now."]
            assert f"Rival 0 of {i} " in item.context and f"Rival 1 of {i} " in item.context
            gold_index = passages.index(f"Title: Gold{i}\nIt is old. The keeper is Name{i} now.")
            assert item.tags == {
                "length": length,
                "tokens": length,
                "questions": len(group),
                "depth": pytest.approx(gold_index / (len(passages) - 1), abs=0.02),
                "distractors": item.context.count(f"Title: Own{i}\n"),
                "answer_elsewhere": 0,
                "inferred_evidence": 1,
            }


def test_pack_applies_distractors_option(packed_task):
    assert [len(build_groups(replace(packed_task, distractors=count))) for count in (0, 2, 5)] == [1, 2, 4]


def test_pack_depth_depends_on_seed_and_not_on_length(packed_task):
    def get_depths(**options):
        return {item.id: item.tags["depth"] for item in open_task(replace(packed_task, **options)).items(count_words)}

    depths = get_depths(length=2000)
    assert min(depths.values()) < 0.2 and max(depths.values()) > 0.8
    assert get_depths(length=5000) == pytest.approx(depths, abs=0.1)
    assert get_depths(length=2000, seed=1) != pytest.approx(depths, abs=0.1)


def test_pack_item_is_independent_of_build_order(packed_task):
    all_items = list(open_task(packed_task).items(count_words))
    assert open_task(packed_task).item(count_words, all_items[13].id) == all_items[13]


@pytest.mark.parametrize(
    "get_correction",
    [lambda separator_count: separator_count**2 // 5, lambda separator_count: -2 * max(0, separator_count - 1)],
    ids=["more", "fewer"],
)
def test_pack_length_holds_for_nonadditive_token_counts(packed_task, get_correction):
    def count_nonadditive(text):
        return count_words(text) + get_correction(text.count("\n\n"))

    groups = build_groups(replace(packed_task, length=200, distractors=0), count_nonadditive)
    assert all(180 <= count_nonadditive(group[0].context) <= 200 for group in groups)
    assert all(len(item.evidence) == 1 for group in groups for item in group)


def test_pack_oversized_gold_fails_only_its_item(tmp_path):
    records = list(generate_passage_records(30))
    records[1]["ctxs"][0]["text"] += " More." * 100
    items = open_task(write_jsonl_task(tmp_path / "set.jsonl", records, limit=3, pack=True, length=100)).items(
        count_words
    )
    assert next(items).question == "Q0"
    with pytest.raises(InputError, match="line 2: the gold passages alone have 110 tokens"):
        next(items)
    assert next(items).question == "Q2"


def test_pack_rejects_insufficient_filler(packed_task):
    with pytest.raises(InputError, match="distractors for only 6000 of 9000 tokens"):
        build_groups(replace(packed_task, length=9000))


@pytest.mark.parametrize("pack", [True, False])
def test_filler_reaches_length_changes_digest_and_adds_no_questions(packed_task, tmp_path, pack):
    def make_task_with_filler(word):
        passages = [{"title": "Far", "text": f"The {word} number {i} is far from here."} for i in range(400)]
        filler_task = write_jsonl_task(
            tmp_path / f"{word}.jsonl", [{"question": "Where?", "answers": ["far"], "ctxs": passages}]
        )
        return replace(packed_task, limit=2, pack=pack, length=9000, filler=filler_task.data)

    items = [item for group in build_groups(make_task_with_filler("mill")) for item in group]
    assert [item.question for item in items] == ["Q0", "Q1"]
    assert all(8900 < count_words(item.context) <= 9000 and "The mill number" in item.context for item in items)
    assert (
        len(
            {
                open_task(task).digest
                for task in (packed_task, make_task_with_filler("mill"), make_task_with_filler("gate"))
            }
        )
        == 3
    )


def test_filler_rejects_book(packed_task, tmp_path):
    with pytest.raises(InputError, match="line 1: a whole text cannot be filler"):
        open_task(
            replace(packed_task, filler=write_jsonl_task(tmp_path / "books.jsonl", make_story_records(demo="")).data)
        )


def test_pack_counts_answer_elsewhere(tmp_path):
    texts = ["Greta Berg rang. Greta left.", "Omar met GRETA BERG, not Gretas.", "No, Greta slept."]
    answers = [["Greta", "Greta Berg"], ["Omar"], ["no"]]
    records = [{"context": text, "question": "Q", "answers": gold} for text, gold in zip(texts, answers, strict=True)]
    [group] = build_groups(write_jsonl_task(tmp_path / "set.jsonl", records, pack=True, length=14))
    assert [item.tags["answer_elsewhere"] for item in group] == [2, 0, 0]
    assert WordCountIndex("他得了308分，308分").count_occurrences(["308分", "得"]) == 3


def test_pack_keeps_all_unlabelled_passages(tmp_path):
    def make_record(i):
        return {"question": f"Q{i}", "ground_truth": ["x"], "context": [{"text": f"P {i} {j}"} for j in range(4)]}

    groups = build_groups(write_jsonl_task(tmp_path / "set.jsonl", map(make_record, range(4)), pack=True, length=24))
    assert get_questions(groups) == [["Q0", "Q1"], ["Q2", "Q3"]]
    assert all(f"P {i} {j}" in groups[1][0].context for i in (2, 3) for j in range(4))


def test_pack_keeps_builtin_questions_unambiguous():
    [group] = build_groups(Task(limit=300, pack=True, length=20_000))
    assert 19_900 < count_words(group[0].context) <= 20_000
    town_counts = Counter(item.question.replace("?", "").split(" the ")[-1].split()[0] for item in group)
    for item, town in zip(group, town_counts, strict=True):
        assert item.context.count(f" {town} ") == 1 and any(town in span.text for span in item.evidence)
        assert any(item.answers[0] in span.text for span in item.evidence)
    assert Counter(item.tags["distractors"] for item in group) == {0: 100, 5: 100, 10: 100}


def test_pack_tokenises_linearly_in_length():
    def count_tokenised_characters(scale):
        counter = RecordingTokenCounter()
        build_groups(Task(limit=20 * scale, pack=True, length=2000 * scale), counter)
        return sum(counter.text_lengths)

    assert count_tokenised_characters(10) < 12 * count_tokenised_characters(1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": None}, "pack needs a length"),
        ({"depth": 0}, "depth cannot be set with pack"),
        ({"cut": True}, "cut cannot be set with pack"),
        ({"document": "book.txt"}, "document cannot be set with pack"),
        ({"pack": False, "distractors": 1}, "distractors is for pack"),
        ({"data": "builtin", "encoding": "gbk"}, "encoding cannot be set with a built-in task"),
        ({"pack": False, "length": None, "filler": "more.jsonl"}, "filler needs a length"),
        ({"data": "builtin", "filler": "more.jsonl"}, "filler cannot be set with a built-in task"),
        ({"scoring": "loose"}, "scoring must be strict or helmet"),
        ({}, "depend on the tokenizer"),
    ],
)
def test_pack_rejects_conflicting_options(packed_task, options, message):
    with pytest.raises(InputError, match=message):
        open_task(replace(packed_task, **options)).groups()


def test_pack_rejects_book(tmp_path):
    with pytest.raises(InputError, match="line 1: the record cannot be packed"):
        open_task(write_jsonl_task(tmp_path / "set.jsonl", make_story_records(demo=""), pack=True, length=500))


@requires_sample_data
@pytest.mark.parametrize(
    "file",
    [
        "hotpotqa/hotpot_dev_distractor_103.json",
        "musique/musique_ans_train_60.jsonl",
        "nq_open/nq-open-oracle.jsonl",
        "xquad/xquad.en.json",
    ],
)
def test_pack_retains_evidence_of_sample_datasets(file):
    task = Task(str(SHARED_DIRECTORY / "data" / file), limit=40)
    groups = build_groups(replace(task, pack=True, length=4000))
    alone = {item.id: sorted(span.text for span in item.evidence) for item in open_task(task).items(count_words)}
    assert {item.id: sorted(span.text for span in item.evidence) for group in groups for item in group} == alone
    assert len(groups) <= 6 and all(3800 < count_words(group[0].context) <= 4000 for group in groups)
