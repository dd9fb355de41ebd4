"""Each format, on records written to its schema."""

import json

import pytest

from experiments.data import Task, open_task
from recontext.errors import InputError
from tests.experiments.data.task_factories import (
    build_items,
    get_evidence_texts,
    write_jsonl_task,
)

STORY = "Rain fell all week. Greta rang the bell. The town slept."
GENERIC = {"context": STORY, "question": "Who?", "answers": ["Greta"]}
HOTPOT = {
    "question": "Who rang it?",
    "answer": "Greta",
    "context": [["Bell", ["It is old.", " Greta rang it."]], ["Mill", ["It grinds."]], ["Town", ["It has a bell."]]],
    "supporting_facts": [["Bell", 1], ["Town", 0]],
}


@pytest.fixture
def load_items(tmp_path):
    def load_items(records, file="set.jsonl", **options):
        return build_items(write_jsonl_task(tmp_path / file, records, **options), len)

    return load_items


def make_kilt_record(question, position, **fields):
    ctxs = [{"title": f"T{i}", "text": f"Filler {i}.", "has_answer": False} for i in range(3)]
    ctxs.insert(position, {"title": "Bell", "text": STORY, "has_answer": True})
    return {"question": question, "answers": ["Greta"], "ctxs": ctxs, **fields}


def make_claim_record(label, text, **fields):
    paragraphs = [{"idx": "10", "paragraph_text": "Last."}, {"idx": 2, "paragraph_text": "First. Second."}]
    return {"label": label, "data": {"idx": 0, "question": text, "paragraphs": paragraphs, **fields}}


def test_hotpotqa_evidence_is_labelled_sentences(load_items):
    [item] = load_items([HOTPOT], depth=0)
    assert item.context.startswith("Title: Bell\nIt is old. Greta rang it.\n\nTitle: ")
    assert get_evidence_texts(item) == ["Greta rang it.", "It has a bell."]
    assert (item.answers, item.kind, item.max_new_tokens, item.stop_at_newline) == (("Greta",), "qa", 20, True)


def test_hotpotqa_hub_format_without_leading_spaces_is_equivalent(load_items):
    context = {"title": ["Bell", "Mill", "Town"], "sentences": [["It is old.", "Greta rang it."], ["It grinds."]]}
    context["sentences"].append(["It has a bell."])
    facts = {"title": ["Bell", "Town"], "sent_id": [1, 0]}
    assert load_items([{**HOTPOT, "context": context, "supporting_facts": facts}]) == load_items([HOTPOT])


def test_musique_evidence_is_sentence_with_hop_answer(load_items):
    texts = ["It is old. It hangs in Oslo.", "Greta lives in Oslo.", "Oslo is cold. Its mayor is Greta."]
    record = {
        "question": "Who leads the bell's town?",
        "answer": "Greta",
        "answer_aliases": ["G."],
        "question_decomposition": [
            {"answer": "Oslo", "paragraph_support_idx": 0},
            {"answer": "Greta", "paragraph_support_idx": 2},
        ],
        "paragraphs": [
            {"idx": i, "title": "T", "paragraph_text": text, "is_supporting": i != 1} for i, text in enumerate(texts)
        ],
    }
    [item] = load_items([record])
    assert sorted(get_evidence_texts(item)) == ["It hangs in Oslo.", "Its mayor is Greta."]
    assert item.answers == ("Greta", "G.")


def test_squad_evidence_is_sentence_at_offset(load_items):
    text = "Greta slept. Then Greta rang it."
    qa = {"id": "q", "question": "Who?", "answers": [{"text": "Greta", "answer_start": 18}]}
    [item] = load_items([{"data": [{"title": "Bell", "paragraphs": [{"context": text, "qas": [qa]}]}]}])
    assert (item.context, get_evidence_texts(item)) == (f"Title: Bell\n{text}", ["Then Greta rang it."])
    hub_row = {**qa, "title": "Bell", "context": text, "answers": {"text": ["Greta"], "answer_start": [18]}}
    assert load_items([hub_row]) == [item]


def test_kilt_preserves_depths_and_counts_by_question(load_items):
    records = [
        make_kilt_record(question, position) for position in (0, 3) for question in ("Who?", "Which one?", "By whom?")
    ]
    first, second = load_items(records, skip=1, limit=1)
    assert (first.question, first.tags["depth"], second.tags["depth"]) == ("Which one?", 0, 1)
    assert first.cluster == second.cluster and first.id != second.id
    assert get_evidence_texts(second) == ["Greta rang the bell."]
    assert load_items([{"data": records}], "wrapped.json") == load_items(records)


def test_positive_ctxs_override_has_answer(load_items):
    record = make_kilt_record("Who?", 0, positive_ctxs=[{"title": "Other", "text": "Greta did."}])
    record["ctxs"].append({"title": "Other", "text": "Greta did."})
    assert get_evidence_texts(load_items([record])[0]) == ["Greta did."]


def test_evidence_is_not_inferred_from_yes_or_no(load_items):
    assert (
        load_items([{"context": "There is no bell in the north.", "question": "Any?", "answer": "no"}])[0].evidence
        == ()
    )


def test_popqa_skips_popular_subjects_with_warning(load_items, caplog):
    items = load_items([make_kilt_record("Rare?", 0, s_pop=999), make_kilt_record("Famous?", 0, s_pop=1000)])
    assert [item.question for item in items] == ["Rare?"]
    assert caplog.text.count("1 of 2 records") == 1


PREPROCESSED_BOOK = {"context": STORY, "question": "Who?", "answer": ["Greta"], "demo": "For example: ..."}
INFINITEBENCH = {"id": 0, "context": STORY, "input": "Who?", "answer": ["Greta"], "options": []}


@pytest.mark.parametrize(
    ("file", "record", "max_new_tokens"),
    [
        ("narrativeqa_100.json", PREPROCESSED_BOOK, 100),
        ("n.json", {"document": {"text": STORY}, "question": {"text": "Who?"}, "answers": [{"text": "Greta"}]}, 100),
        ("infbench_qa_eng_100.json", PREPROCESSED_BOOK, 10),
        ("renamed.json", {**INFINITEBENCH, **PREPROCESSED_BOOK}, 10),
        ("longbook_qa_eng.jsonl", INFINITEBENCH, 10),
        ("longbench.jsonl", {"_id": "a", "input": "Who?", "context": STORY, "answers": ["Greta"]}, 128),
    ],
)
def test_long_document_formats_set_token_limit(load_items, file, record, max_new_tokens):
    [item] = load_items([record], file)
    assert (item.context, item.question, item.answers, item.evidence) == (STORY, "Who?", ("Greta",), ())
    assert (item.max_new_tokens, item.stop_at_newline, item.demo) == (max_new_tokens, False, record.get("demo", ""))
    assert load_items([record], file, max_new_tokens=7)[0].max_new_tokens == 7


@pytest.mark.parametrize(
    "record",
    [
        {**PREPROCESSED_BOOK, "options": "A. Omar\nB. Greta\nC. Ada\nD. Hugo", "answer": ["B", "B. Greta"]},
        {**INFINITEBENCH, "options": ["Omar", "Greta", "Ada", "Hugo"]},
    ],
)
def test_infinitebench_options_give_multiple_choice(load_items, record):
    [item] = load_items([record])
    assert item.question == "Who?\nA. Omar\nB. Greta\nC. Ada\nD. Hugo"
    assert (item.kind, item.answers, item.max_new_tokens) == ("choice", ("B", "B. Greta"), 10)


LETTER_ANSWER = {"context": STORY, "question": "Who?", "answer": "B"}


@pytest.mark.parametrize(
    "fields",
    [
        {"choices": ["Omar", "Greta", ""]},
        {"Choices": "['Omar' 'Greta']", "answer": "(b)"},
        {"options": ["A. Omar", "B. Greta"], "answer": "B. Greta"},
        {"options": ["(A) Omar", "(B) Greta"], "answer": "Greta"},
        {"options": {"B": "Greta", "A": "Omar"}},
        {"choices": {"text": ["Omar", "Greta"], "label": ["A", "B"]}, "answer": None, "answerKey": "B"},
        {"choices": [{"text": "Omar", "label": "A"}, {"text": "Greta", "label": "B"}]},
        {"choice_A": "Omar", "choice_B": "Greta", "choice_C": ""},
        {"Option 1": "Omar", "Option 2": "Greta"},
        {"A": "Omar", "B": "Greta"},
        {"question": "Who?\nA. Omar\nB. Greta"},
    ],
)
def test_options_are_read_in_any_layout(load_items, fields):
    [item] = load_items([LETTER_ANSWER | fields])
    assert (item.kind, item.question, item.answers) == ("choice", "Who?\nA. Omar\nB. Greta", ("B", "B. Greta"))
    assert item.evidence == ()


def test_options_are_not_inferred_for_free_text_answer(load_items):
    assert load_items([GENERIC | {"a": 1, "b": 2, "candidates": ["x", "y"]}]) == load_items([GENERIC])


def test_options_are_read_in_multi_passage_record(load_items):
    [item] = load_items([make_kilt_record("Who?", 0, choices=["Omar", "Greta"])])
    assert (item.kind, item.answers, get_evidence_texts(item)) == (
        "choice",
        ("B", "B. Greta"),
        ["Greta rang the bell."],
    )


def test_options_retain_all_accepted_answers(load_items):
    [item] = load_items([LETTER_ANSWER | {"options": ["Omar", "Greta", "G."], "answer": ["B", "G."]}])
    assert item.answers == ("B", "B. Greta", "C", "C. G.")


def test_longbench_v2_is_multiple_choice(load_items):
    [item] = load_items(
        [LETTER_ANSWER | {"_id": "a", "domain": "QA"} | {f"choice_{letter}": letter * 2 for letter in "ABCD"}]
    )
    assert (item.question, item.answers) == ("Who?\nA. AA\nB. BB\nC. CC\nD. DD", ("B", "B. BB"))
    assert (item.kind, item.evidence, item.max_new_tokens) == ("choice", (), 128)


LONGBENCH = {"_id": "a", "input": "Who?", "context": STORY, "answers": ["Greta"]}


@pytest.mark.parametrize(("name", "max_new_tokens"), [("hotpotqa", 32), ("multifieldqa_en_e", 64), ("qasper", 128)])
def test_longbench_subset_sets_token_limit(load_items, name, max_new_tokens):
    assert load_items([LONGBENCH | {"dataset": name}])[0].max_new_tokens == max_new_tokens
    assert load_items([LONGBENCH], f"{name}.jsonl")[0].max_new_tokens == max_new_tokens


@pytest.mark.parametrize(
    ("file", "record", "name"),
    [
        ("set.jsonl", LONGBENCH | {"dataset": "passage_retrieval_en"}, "LongBench's passage_retrieval_en"),
        ("set.jsonl", LONGBENCH | {"dataset": "newer"}, "LongBench's newer"),
        ("gov_report_e.jsonl", LONGBENCH | {"input": ""}, "LongBench's gov_report"),
        ("longbook_sum_eng.jsonl", INFINITEBENCH, "InfiniteBench's longbook_sum_eng"),
    ],
)
def test_unsupported_benchmark_subset_is_rejected_by_name(load_items, file, record, name):
    with pytest.raises(InputError, match=name):
        load_items([record], file)


def test_squad_warns_of_moved_and_skipped_answers(load_items, caplog):
    def make_question(question, *answers, **fields):
        return {
            "question": question,
            "answers": [{"text": text, "answer_start": start} for text, start in answers],
            **fields,
        }

    qas = [
        make_question("Unanswerable?", is_impossible=True),
        make_question("Late?", ("Greta", 21)),
        make_question("Early?", (" Greta", -1)),
        make_question("Absent?", ("Omar", 0)),
        make_question("Partly?", ("Omar", 0), ("slept", 6)),
    ]
    items = load_items([{"data": [{"paragraphs": [{"context": "Greta slept. Then Greta rang it.", "qas": qas}]}]}])
    assert [(item.question, item.answers, get_evidence_texts(item)) for item in items] == [
        ("Late?", ("Greta",), ["Then Greta rang it."]),
        ("Early?", ("Greta",), ["Greta slept."]),
        ("Partly?", ("slept",), ["Greta slept."]),
    ]
    for message in (
        "1 of 5 records are unanswerable",
        "1 of 5 records have no answer",
        "2 of 5 records have an answer",
    ):
        assert caplog.text.count(message) == 1


@pytest.mark.parametrize(
    ("context", "answer"),
    [("The party left. Parts fell.", "art"), ("It is 2.8 or 8,100.", "8"), ("A bell rang.", "A"), ("किताब", "त")],
)
def test_evidence_is_not_inferred_from_part_of_word_or_number(load_items, context, answer):
    assert load_items([{"context": context, "question": "What?", "answer": answer}])[0].evidence == ()
    record = {"question": "What?", "answer": answer, "ctxs": [{"text": context, "isgold": True}]}
    assert load_items([record])[0].evidence == ()


def test_clipper_pair_counts_as_one_question(load_items):
    records = [
        make_claim_record(label, f"Claim {pair} {label}", gt_docs=["2"]) for pair in range(3) for label in (True, False)
    ]
    true_claim, false_claim = load_items(records, skip=1, limit=1)
    assert (true_claim.question, true_claim.answers, false_claim.answers) == ("Claim 1 True", ("true",), ("false",))
    assert true_claim.cluster == false_claim.cluster != load_items(records)[0].cluster
    assert (true_claim.context, get_evidence_texts(true_claim)) == ("First. Second.\n\nLast.", ["First.", "Second."])
    assert (true_claim.kind, true_claim.max_new_tokens, true_claim.stop_at_newline) == ("claim", 512, False)


@pytest.mark.parametrize(
    ("evidence", "expected"),
    [
        (None, ["Greta rang the bell."]),
        ("town  slept", ["The town slept."]),
        (["week. Greta"], ["Rain fell all week.", "Greta rang the bell."]),
        ([[2, 21]], ["Rain fell all week."]),
        ([{"start": 43, "end": 58}], ["The town slept."]),
    ],
)
def test_generic_evidence_is_widened_to_sentences(load_items, evidence, expected):
    [item] = load_items([{"context": "  " + STORY, "question": "Who?", "answers": "Greta", "evidence": evidence}])
    assert (item.context, get_evidence_texts(item)) == (STORY, expected)


def test_generic_context_accepts_passage_list(load_items):
    context = ["Filler.", {"title": "Bell", "text": STORY}]
    record = {"context": context, "question": "Who?", "answers": ["Greta"], "evidence": ["Greta rang"]}
    assert load_items([record])[0].context == f"Filler.\n\nTitle: Bell\n{STORY}"
    assert load_items([record], depth=0)[0].context == f"Title: Bell\n{STORY}\n\nFiller."


@pytest.mark.parametrize(
    ("valid_record", "invalid_record", "message"),
    [
        (GENERIC, {"context": STORY, "answers": ["x"]}, r"field 'question' is missing \(found: context, answers\)"),
        (GENERIC, {**GENERIC, "context": " "}, "field 'context' is empty"),
        (GENERIC, {**GENERIC, "answers": [""]}, "field 'answers' contains no answer"),
        (GENERIC, {**GENERIC, "answers": [None]}, "field 'answers' must be text"),
        (GENERIC, {**GENERIC, "answers": "Greta|G"}, "field 'answers' .* one answer or several"),
        (GENERIC, {**GENERIC, "answers": '["Greta", "G'}, "field 'answers' .* not a valid list"),
        (GENERIC, {**GENERIC, "question": "\ud83d"}, "field 'question' .* not valid Unicode"),
        (GENERIC, {**GENERIC, "Question": "What?"}, "the record has two fields with the same name"),
        (GENERIC, {**GENERIC, "evidence": "Omar rang"}, "field 'evidence' .* not in the context"),
        (GENERIC, {**GENERIC, "evidence": "[0, 4]"}, "field 'evidence' has the bare number 0"),
        (GENERIC, {**GENERIC, "evidence": [[5, 900]]}, r"field 'evidence\[0\]' is from 5 to 900"),
        (GENERIC, {**GENERIC, "options": ["Omar", "Ada"]}, "field 'answers' .* neither the letter nor the text"),
        (GENERIC, {**GENERIC, "options": "Omar or Greta"}, "field 'options' must be a list"),
        (GENERIC, {**GENERIC, "options": ["Omar", "", "Greta"]}, "field 'options' has a blank option"),
        (
            GENERIC,
            {**LETTER_ANSWER, "options": ["Omar", "Ada"], "answer": 1},
            "field 'answer' .* neither the letter nor",
        ),
        (
            GENERIC,
            {**LETTER_ANSWER, "endings": ["Omar", "Ada"]},
            "field 'answer' is the letter B. If 'endings' contains its options",
        ),
        (GENERIC, {**GENERIC, "answers": "[Greta, G]"}, "field 'answers' .* one answer or several"),
        (GENERIC, {**GENERIC, "answers": "[1901 1902]"}, "field 'answers' .* one answer or several"),
        (GENERIC, "text", "the record must be an object"),
        (HOTPOT, {**HOTPOT, "supporting_facts": [["Bell", 2]]}, r"field 'supporting_facts\[0\]' names sentence 2"),
        (
            make_kilt_record("Who?", 0),
            make_kilt_record("Who?", 0, ctxs=[{"title": "T"}]),
            r"field 'ctxs\[0\].text' is missing",
        ),
        (make_kilt_record("Who?", 0), make_kilt_record("Who?", 0, ctxs=[]), "field 'ctxs' contains no passage"),
        (make_kilt_record("Who?", 0), make_kilt_record("Who?", 0, s_pop="inf"), "field 's_pop' must be a number"),
        (make_claim_record(True, "a"), make_claim_record(True, "b"), "field 'label' is the same in both claims"),
        (make_claim_record(True, "a"), make_claim_record("maybe", "b"), "field 'label' must be true or false"),
        (
            make_claim_record(True, "a"),
            make_claim_record(False, "b", gt_docs=[7]),
            "field 'data.gt_docs' names paragraph 7",
        ),
    ],
)
def test_open_task_locates_invalid_record_beyond_limit(tmp_path, valid_record, invalid_record, message):
    (tmp_path / "set.jsonl").write_text(f"{json.dumps(valid_record)}\n\n{json.dumps(invalid_record)}\n")
    with pytest.raises(InputError, match=rf"set\.jsonl, line 3: {message}"):
        open_task(Task(str(tmp_path / "set.jsonl"), limit=1))


def test_unpaired_claim_is_rejected(load_items):
    with pytest.raises(InputError, match="line 1: the last claim has no partner"):
        load_items([make_claim_record(True, "a")])
