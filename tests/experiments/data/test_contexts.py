"""Selecting questions, and building contexts of a given length and depth."""

import json
import os
import random
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from experiments.data import Task, open_task
from experiments.data.answer_spans import find_whole_words
from experiments.data.contexts.distractors import DistractorPool
from experiments.data.example import Example, Passage, compute_hash
from recontext.errors import InputError
from tests.experiments.data.task_factories import (
    build_items,
    count_words,
    write_jsonl_task,
)


@pytest.fixture
def task(tmp_path):
    """20 questions with 10 passages of 10 words, gold first. Every record mentions the next one's answer."""

    def make_record(i):
        gold = {"title": f"Gold{i}", "text": f"It is old. The keeper is Name{i} now.", "isgold": True}
        texts = [f"Filler {i} {j} speaks of Name{i + 1} at length." for j in range(9)]
        distractors = [{"title": f"Own{i}", "text": text, "isgold": False} for text in texts]
        return {"question": f"Who keeps {i}?", "answers": [f"name{i}"], "ctxs": [gold, *distractors]}

    return write_jsonl_task(tmp_path / "keepers.jsonl", map(make_record, range(20)))


@pytest.mark.parametrize("length", [10, 45, 100, 600])
def test_length_is_approached_and_gold_is_retained(task, length):
    for i, item in enumerate(build_items(task, length=length)):
        passages = item.context.split("\n\n")
        assert length - 10 < count_words(item.context) == item.tags["tokens"] <= item.tags["length"] == length
        assert {count_words(passage) for passage in passages} == {10} and len(set(passages)) == len(passages)
        assert item.context.count(f"Title: Own{i}\n") == min(9, len(passages) - 1)
        assert len(find_whole_words(item.context, item.answers)) == 1
        [span] = item.evidence
        assert item.context[span.start : span.end] == span.text == f"The keeper is Name{i} now."


def test_length_holds_for_superadditive_token_counts(task):
    def count_superadditive(text):
        return count_words(text) + text.count("\n\n") ** 2 // 10

    assert all(
        180 < count_superadditive(item.context) <= 200 for item in build_items(task, count_superadditive, length=200)
    )


@pytest.mark.parametrize("depth", [0, 0.3, 1])
def test_depth_positions_gold_passage(task, depth):
    for i, item in enumerate(build_items(task, length=510, depth=depth, limit=3)):
        gold_index = [passage.startswith(f"Title: Gold{i}\n") for passage in item.context.split("\n\n")].index(True)
        assert gold_index / 50 == pytest.approx(depth, abs=0.021)
        assert item.tags["depth"] == pytest.approx(depth, abs=0.011)


def test_depth_changes_only_passage_order(task):
    first, last = (build_items(task, length=300, depth=depth, limit=1)[0].context.split("\n\n") for depth in (0, 1))
    assert first == [last[-1], *last[:-1]]


def test_default_depth_is_seeded_per_item(task):
    depths = [[item.tags["depth"] for item in build_items(task, seed=seed)] for seed in (0, 1)]
    assert depths[0] != depths[1]
    assert min(depths[0]) < 0.2 and max(depths[0]) > 0.8


def test_items_are_identical_across_processes_and_releases(task):
    task = replace(task, length=300, shuffle=True, limit=5)
    code = (
        "from experiments.data import Task, open_task; from experiments.data.example import compute_hash;"
        f"print(compute_hash(list(open_task({task!r}).items(lambda text: len(text.split())))))"
    )
    environment = {**os.environ, "PYTHONHASHSEED": "123", "PYTHONPATH": str(Path(__file__).parents[3])}
    stdout = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert stdout.strip() == compute_hash(build_items(task))
    assert (
        compute_hash([(item.id, item.cluster, item.context, item.evidence) for item in build_items(task)])[:8]
        == "f864dc89"
    )


@pytest.mark.parametrize("shuffle", [False, True])
def test_skip_and_limit_partition_items_unchanged(task, shuffle):
    all_items = build_items(task, length=200)
    development_items = build_items(task, length=200, shuffle=shuffle, limit=6)
    test_items = build_items(task, length=200, shuffle=shuffle, skip=6)
    assert sorted(development_items + test_items, key=all_items.index) == all_items
    assert (development_items == all_items[:6]) != shuffle


@pytest.mark.parametrize("builtin", [False, True])
def test_items_builds_only_requested_ids(task, builtin):
    dataset = open_task(Task() if builtin else replace(task, length=200))
    all_items = list(dataset.items(count_words))
    assert dataset.ids == tuple(item.id for item in all_items)
    assert list(dataset.items(count_words, ids={dataset.ids[3], dataset.ids[7]})) == [all_items[3], all_items[7]]
    assert list(dataset.items(count_words, ids=set())) == []


def test_ids_are_hashes_and_digest_depends_on_content(task):
    dataset = open_task(task)
    assert dataset.name == "keepers" and set("".join(dataset.ids)) <= set("0123456789abcdef-")
    Path(task.data).write_text(Path(task.data).read_text().replace("Filler 19 8", "Filler 19 x"))
    assert open_task(task).digest != dataset.digest


def test_items_iterator_continues_after_error(task):
    items = open_task(replace(task, length=9)).items(count_words)
    for line in (1, 2):
        with pytest.raises(InputError, match=f"line {line}: the gold passages alone have 10 tokens"):
            next(items)


def test_length_rejects_insufficient_distractors(task):
    with pytest.raises(InputError, match="distractors for only 2000 of 5000 tokens"):
        build_items(task, length=5000)


def test_length_drops_unlabelled_answer_passage_last(tmp_path):
    context = [{"text": text} for text in ("One two.", "Three four.", "Greta did.")]
    task = write_jsonl_task(
        tmp_path / "set.jsonl", [{"question": "Who?", "ground_truth": ["Greta"], "context": context}]
    )
    assert build_items(task, length=4)[0].context == "One two.\n\nGreta did."
    with pytest.raises(InputError, match="line 1: depth cannot be set, since the record has no gold passage"):
        open_task(replace(task, depth=0.5))


def test_cut_is_required_to_truncate_single_text(tmp_path):
    record = {"context": "One two three. Four five six. Seven.", "question": "What?", "answers": ["x"]}
    task = write_jsonl_task(tmp_path / "set.jsonl", [{**record, "evidence": ["One two", "Seven"]}])
    with pytest.raises(InputError, match=r"line 1: the text has 7 tokens.*set cut"):
        build_items(task, length=4)
    [item] = build_items(task, length=4, cut=True)
    assert (item.context.strip(), [span.text for span in item.evidence]) == ("One two three. Four", ["One two three."])
    assert item.tags == {"length": 4, "tokens": 4, "cut_tokens": 3, "cut_evidence": 1, "answer_elsewhere": 0}
    with pytest.raises(InputError, match="Set a length"):
        open_task(replace(task, depth=0.5))


def test_length_adds_distractors_to_generic_text_but_not_to_book(tmp_path):
    records = [{"context": f"Name{i} rang.", "question": "Who?", "answer": f"Name{i}"} for i in range(9)]
    generic_item = build_items(write_jsonl_task(tmp_path / "generic.jsonl", records), length=10)[0]
    book_task = write_jsonl_task(tmp_path / "books.jsonl", ({**record, "demo": ""} for record in records))
    book_item = build_items(book_task, length=10, cut=True)[0]
    assert (count_words(generic_item.context), [span.text for span in generic_item.evidence]) == (10, ["Name0 rang."])
    assert (book_item.context, book_item.tags) == ("Name0 rang.", {"length": 10, "tokens": 2})


def test_distractor_pool_size_is_bounded():
    pool = DistractorPool(length=100)
    example = Example("Who?", ("x",), ())
    for i in range(100):
        pool.add_passages(replace(example, passages=(Passage("", f"{i:03}" + "." * (2**16 - 3)),)))
    assert len(list(pool.draw_distractors(example, random.Random(0)))) == 32


@pytest.mark.parametrize(
    ("text", "answer", "count"),
    [
        ("Oslo, OSLO and Osloite", "oslo", 2),
        ("New\nYork", "new york", 1),
        ("1850s", "1850", 0),
        ("得了308分", "308", 1),
    ],
)
def test_find_whole_words_respects_word_boundaries(text, answer, count):
    assert len(find_whole_words(text, [answer])) == count


def test_builtin_task_generates_requested_items():
    items = build_items(Task())
    assert [item.id.partition("-")[0] for item in items] == ["needle", "lookalike", "twohop"] * 8
    assert all(550 < count_words(item.context) <= 600 and item.evidence for item in items)
    assert build_items(Task(skip=20, limit=4)) == items[20:]
    [item] = build_items(Task("builtin:twohop", limit=1, length=200, depth=1, max_new_tokens=5))
    assert (item.tags, item.max_new_tokens, len(item.evidence)) == ({"depth": 1, "length": 200}, 5, 2)
    assert open_task(Task("builtin:needle")).name == "needle"
    assert open_task(Task(seed=1)).digest != open_task(Task()).digest


def test_task_round_trips_through_json():
    task = Task("runs/set.JSONL.gz", limit=3, depth=0.5)
    assert Task(**json.loads(json.dumps(asdict(task)))) == task
    assert (task.label, replace(task, name="dev").label) == ("set", "dev")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limit": 0}, "limit must be an integer of at least 1, got 0"),
        ({"skip": -1}, "skip must be"),
        ({"length": "8k"}, "length must be"),
        ({"depth": 50}, "depth must be from 0"),
        ({"cut": True}, "cut needs a length"),
        ({"skip": 20}, "has 20 questions, and skip is 20"),
        ({"split": "test"}, "subset and split are for hub sets"),
        ({"data": "builtin:haystack"}, "no built-in task 'haystack'"),
        ({"data": "absent.jsonl"}, "There is no file absent.jsonl"),
    ],
)
def test_open_task_rejects_invalid_options(task, options, message):
    with pytest.raises(InputError, match=message):
        open_task(replace(task, **options))
