"""Under default settings, data is read as intended or rejected with the cause."""

import json
from dataclasses import replace

import pytest

from experiments.data import Task, open_task
from experiments.execution.job import build_wording
from experiments.scoring import score
from recontext.errors import InputError
from recontext.text.prompt import Wording, get_named_wording_fields
from tests.experiments.data.task_factories import (
    RecordingTokenCounter,
    build_items,
    count_words,
    make_generic_records,
    write_jsonl_task,
)
from tests.helpers.sample_data import SHARED_DIRECTORY, requires_sample_data

STORY = "Olaf ran the ferry. Greta built the mill."
GENERIC = {"context": STORY, "question": "Who built it?", "answer": "Greta"}
HOTPOT = GENERIC | {"context": [["Mill", [STORY]]], "supporting_facts": [["Mill", 0]]}
RETRIEVED = {"question": "Who built it?", "answers": ["Greta"], "ctxs": [{"text": STORY, "isgold": True}]}
MUSIQUE = {"question": "Who?", "answer": "Greta", "paragraphs": [{"paragraph_text": STORY, "is_supporting": True}]}
SQUAD_QUESTION = {"question": "Who built it?", "answers": [{"text": "Greta", "answer_start": 20}]}
BOOK = GENERIC | {"demo": ""}


def wrap_squad(question):
    return {"data": [{"paragraphs": [{"context": STORY, "qas": [question]}]}]}


@pytest.fixture
def write_task(tmp_path):
    def write_task(records, document=None, **options):
        if document is not None:
            (tmp_path / "book.txt").write_text(document)
            options["document"] = str(tmp_path / "book.txt")
        return write_jsonl_task(tmp_path / "set.jsonl", records, **options)

    return write_task


@pytest.mark.parametrize(
    ("record", "first", "second"),
    [
        (GENERIC | {"ground_truth": "Olaf"}, "answer", "ground_truth"),
        (GENERIC | {"reference": "Olaf"}, "answer", "reference"),
        (GENERIC | {"references": ["Olaf"]}, "answer", "references"),
        (GENERIC | {"groundTruth": "Olaf"}, "answer", "groundtruth"),
        (GENERIC | {"GT answer": "Olaf"}, "answer", "gt_answer"),
        (GENERIC | {"target": "Olaf"}, "answer", "target"),
        ({"document": "mill.pdf", "content": STORY, "question": "Who?", "answer": "Greta"}, "document", "content"),
        (GENERIC | {"answers": ["Olaf"]}, "answers", "answer"),
        (GENERIC | {"Document": "mill.pdf"}, "context", "document"),
        (GENERIC | {"input": "Be brief."}, "question", "input"),
        (GENERIC | {"options": ["Greta", "Olaf"], "choices": ["Olaf", "Greta"]}, "options", "choices"),
        (GENERIC | {"options": ["Greta", "Olaf"], "choice_a": "Olaf", "choice_b": "Greta"}, "options", "choice_a"),
        (GENERIC | {"context": [{"text": STORY}], "ground_truth": "Olaf"}, "answer", "ground_truth"),
        (HOTPOT | {"ground_truth": "Olaf"}, "answer", "ground_truth"),
        (MUSIQUE | {"query": "Why?"}, "question", "query"),
        (RETRIEVED | {"context": "Rain fell."}, "ctxs", "context"),
        (BOOK | {"gold_answer": "Olaf"}, "answer", "gold_answer"),
        (wrap_squad(SQUAD_QUESTION | {"answer": "Olaf"}), "answers", "answer"),
    ],
)
def test_conflicting_columns_error_names_both(write_task, record, first, second):
    with pytest.raises(InputError, match=f"line 1: .*'{first}'.*'{second}'"):
        open_task(write_task([record]))


def test_conflicting_columns_are_rejected_in_document_csv(write_task, tmp_path):
    (tmp_path / "set.csv").write_text("question,answer,ground_truth\nWho ran it?,Olaf,Olaf\nWho built it?,Olaf,Greta\n")
    with pytest.raises(InputError, match=r"line 3: .*'answer' and 'ground_truth'"):
        open_task(replace(write_task([], STORY), data=str(tmp_path / "set.csv")))


@pytest.mark.parametrize("extra", [{"ground_truth": ["Greta"]}, {"ground_truth": ""}, {"answers": ["Greta", "G"]}])
def test_duplicate_column_is_accepted_if_equal_or_blank(write_task, extra):
    assert build_items(write_task([GENERIC | extra]))[0].answers[0] == "Greta"


def test_unrelated_columns_are_ignored(write_task):
    extra = {"correct": True, "label": "history", "gold_title": "Mill", "target_language": "en", "content_type": "text"}
    assert build_items(write_task([GENERIC | extra]))[0].answers == ("Greta",)


@pytest.mark.parametrize(
    ("value", "correct", "incorrect"),
    [(True, "Yes", "No"), (False, "False", "True"), ([False], "no", "yes"), ("TRUE", "Yes", "No")],
)
def test_boolean_answer_accepts_synonyms(write_task, value, correct, incorrect):
    [item] = build_items(write_task([GENERIC | {"answer": value}]))
    assert (score(correct, item)["exact_match"], score(incorrect, item)["exact_match"]) == (1, 0)


def test_boolean_answer_selects_option(write_task):
    [item] = build_items(write_task([GENERIC | {"answer": False, "options": ["True", "False"]}]))
    assert item.answers == ("B", "B. False")


def make_long_records():
    clauses = [" ".join(["clause"] * word_count) for word_count in (3, 40, 90)]
    return [GENERIC | {"question": f"Which {len(clause)}?", "answer": clause} for clause in clauses]


def test_long_answers_set_limit_and_wording_for_file(write_task):
    task = write_task(make_long_records())
    items = build_items(task)
    assert [item.max_new_tokens for item in items] == [128] * 3
    assert {build_wording(item) for item in items} == {Wording.named("long")}
    assert build_items(replace(task, limit=1)) == items[:1]
    assert build_wording(items[0], get_named_wording_fields("paper")) == Wording.named("paper")
    assert build_wording(items[0], {"bullet": "* "}) == replace(Wording.named("long"), bullet="* ")


@pytest.mark.parametrize("options", [{"answer_style": "short"}, {"max_new_tokens": 20}])
def test_answers_over_explicit_limit_are_tagged(write_task, options):
    items = build_items(write_task(make_long_records(), **options))
    assert [(item.max_new_tokens, item.tags.get("answer_over_limit")) for item in items] == [
        (20, None),
        (20, 1),
        (20, 1),
    ]
    assert items[0].long_answer == ("answer_style" not in options)


@pytest.mark.parametrize(("short_count", "expected_limit"), [(20, 128), (98, 128), (99, 20)])
def test_rare_long_answer_keeps_short_wording_unless_overridden(write_task, short_count, expected_limit):
    task = write_task([*make_generic_records(short_count), make_long_records()[-1]])
    assert {(item.max_new_tokens, build_wording(item)) for item in build_items(task)} == {(expected_limit, Wording())}
    assert build_items(replace(task, answer_style="long"))[0].long_answer


def test_short_answers_of_many_tokens_raise_only_limit(write_task):
    [item] = open_task(write_task([GENERIC | {"answer": "กรุงเทพมหานคร"}])).items(lambda text: len(text.encode()))
    assert (item.max_new_tokens, item.long_answer) == (64, False)


def test_multiline_answers_disable_stop_at_newline(write_task):
    assert not build_items(write_task([GENERIC | {"answer": "Olaf\nGreta"}]))[0].stop_at_newline


def test_benchmark_keeps_published_token_limit(write_task):
    items = build_items(write_task([record | {"demo": ""} for record in make_long_records()]))
    assert {(item.max_new_tokens, item.long_answer) for item in items} == {(100, False)}


@requires_sample_data
def test_default_token_limit_fits_cuad():
    dataset = open_task(Task(str(SHARED_DIRECTORY / "data/cuad/cuad_dev.json.gz"), limit=20))
    for item in dataset.items(count_words):
        assert item.long_answer and max(map(count_words, item.answers)) < item.max_new_tokens


@pytest.mark.parametrize("pack", [False, True])
def test_underfilled_context_is_rejected_despite_oversized_distractor(write_task, pack):
    task = write_task(
        [*make_generic_records(6), GENERIC | {"context": "Long road. " * 900}], limit=1, length=1500, pack=pack
    )
    with pytest.raises(InputError, match=r"fill only 30 of 1500 tokens.*has 1800"):
        build_items(task)


@pytest.mark.parametrize(("passage_words", "is_accepted"), [(150, True), (300, False)])
def test_fill_threshold_is_lowered_only_for_ordinary_passages(write_task, passage_words, is_accepted):
    passages = [{"text": f"w{index} " * passage_words, "isgold": index == 0} for index in range(9)]
    task = write_task([RETRIEVED | {"ctxs": passages}], length=720)
    if is_accepted:
        assert build_items(task)[0].tags["tokens"] == 600
    else:
        with pytest.raises(InputError, match="fill only 600 of 720 tokens"):
            build_items(task)


@pytest.mark.parametrize("cut", [False, True])
def test_length_beyond_document_is_rejected(write_task, cut):
    task = write_task([{"question": "Who?", "answer": "Greta"}], STORY, length=100, cut=cut)
    with pytest.raises(InputError, match="has only 8 of 100 tokens"):
        build_items(task)
    assert build_items(replace(task, length=8))[0].context == STORY


def test_tags_count_inferred_cut_and_non_gold_evidence(write_task):
    document = "Greta walked. Greta slept. The mill was built by Greta."
    question = {"question": "Who built the mill?", "answer": "Greta"}
    task = write_task([question, question | {"evidence": "built by Greta"}], document)
    assert [item.tags for item in build_items(task)] == [
        {"inferred_evidence": 3, "answer_elsewhere": 0},
        {"answer_elsewhere": 2},
    ]
    inferred, labelled = build_items(replace(task, length=4, cut=True))
    assert (inferred.tags["inferred_evidence"], inferred.tags["cut_evidence"]) == (2, 1)
    assert (labelled.evidence, labelled.tags["cut_evidence"]) == ((), 1)


def test_answer_elsewhere_counts_distractors_without_packing(write_task):
    [item] = build_items(write_task([HOTPOT | {"context": [*HOTPOT["context"], ["Town", ["Greta left."]]]}]))
    assert item.tags["answer_elsewhere"] == 1 and "inferred_evidence" not in item.tags


def test_cut_does_not_tokenise_huge_text_in_full(write_task):
    counter = RecordingTokenCounter()
    document = "Greta came home. " + "The mill stands. " * 199_998 + "Greta left again."
    task = write_task([{"question": "Who?", "answer": "Greta"}], document, length=100, cut=True)
    [item] = open_task(task).items(counter)
    assert item.tags["tokens"] == 100 and item.tags["cut_tokens"] == pytest.approx(599_900, rel=0.01)
    assert ([span.text for span in item.evidence], item.tags["cut_evidence"]) == (["Greta came home."], 1)
    with pytest.raises(InputError, match="set cut"):
        list(open_task(replace(task, cut=False)).items(counter))
    assert max(counter.text_lengths) < 10_000


@pytest.mark.parametrize(
    ("document_encoding", "data_encoding", "declared"),
    [
        ("cp1252", "utf-8", "cp1252"),
        ("utf-8-sig", "cp1252", "cp1252"),
        ("cp1252", "utf-16", "cp1252"),
        ("utf-16-le", "utf-8", "utf-16-le"),
    ],
)
def test_encoding_leaves_unicode_files_intact(tmp_path, document_encoding, data_encoding, declared):
    (tmp_path / "book.txt").write_text("Inès runs the crêperie.", document_encoding)
    (tmp_path / "set.csv").write_text("question,answer\nWho?,Inès\n", data_encoding)
    [item] = build_items(Task(str(tmp_path / "set.csv"), document=str(tmp_path / "book.txt"), encoding=declared))
    assert (item.context, item.answers) == ("Inès runs the crêperie.", ("Inès",))


@pytest.mark.parametrize(
    ("record", "options", "option"),
    [
        (BOOK, {"length": 8, "filler": "filler.jsonl"}, "filler"),
        (GENERIC, {"length": 8, "pack": True, "distractors": 3}, "distractors"),
        (GENERIC | {"context": ["One.", "Two."]}, {"length": 8, "pack": True, "distractors": 0}, "distractors"),
        (GENERIC | {"context": ["One.", "Two."]}, {"length": 8, "cut": True}, "cut"),
        (GENERIC, {"shuffle": True}, "shuffle"),
        (BOOK, {"answer_style": "long"}, "answer_style"),
        (None, {"shuffle": True, "limit": 2}, "shuffle"),
        (None, {"data": "builtin:needle", "pack": True, "length": 500, "distractors": 1}, "distractors"),
    ],
)
def test_ineffective_option_is_rejected_except_on_resume(write_task, tmp_path, monkeypatch, record, options, option):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "filler.jsonl").write_text(json.dumps(GENERIC))
    task = Task(**options) if record is None else write_task([record], **options)
    with pytest.raises(InputError, match=f"^{option} .*(no effect|has none)"):
        open_task(task)
    assert open_task(task, stored_digest="digest").ids


def test_huge_limit_is_rejected_only_for_builtin_tasks(write_task):
    with pytest.raises(InputError, match=r"limit is 1,000,001.*at most 100,000"):
        open_task(Task(limit=1_000_001))
    assert len(open_task(write_task([GENERIC], limit=10**9))) == 1
