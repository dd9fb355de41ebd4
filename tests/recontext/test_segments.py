"""Documents made of labelled segments, through the public interface."""

import pytest

from recontext import EvidenceCopy, InputError, Recipe, Segment, Span
from recontext.text.item import Item, compute_evidence_recall, is_gold
from recontext.text.segments import join_segments
from recontext.text.spans import split_sentences
from tests.helpers.doc_examples import read_current_example, run_example
from tests.helpers.tiny_models import HEADS, assert_close, get_backbone

SEGMENTS = [
    Segment("I live in Porto now. It rains", label="Caroline, 7 May"),
    Segment("and so it goes. I live in Porto now.", label="Olaf, 9 May"),
    Segment("No label here."),
]
QUESTION = "Where does Caroline live?"


@pytest.fixture(scope="module")
def document():
    return get_backbone().read(SEGMENTS)


def decode_suffix(document, pool):
    return document.model.tokens.decode(document.token_ids(QUESTION, pool)[len(document.ids) :])


def test_no_span_crosses_a_segment_and_each_has_its_label(document):
    assert document.text.startswith("Caroline, 7 May: I live in Porto now. It rains\n\nOlaf, 9 May: and so")
    assert [(span.label, span.text) for span in document.prompt.candidates(64).spans] == [
        ("Caroline, 7 May", "I live in Porto now."),
        ("Caroline, 7 May", "It rains"),
        ("Olaf, 9 May", "and so it goes."),
        ("Olaf, 9 May", "I live in Porto now."),
        ("", "No label here."),
    ]


def test_an_unlabelled_segment_has_the_tokens_of_its_text():
    backbone = get_backbone()
    assert backbone.read([Segment("One. Two.")]).ids == backbone.read("One. Two.").ids


def test_a_span_built_from_offsets_is_replayed_with_its_label(document):
    labelled = split_sentences(document.text)[3]
    bare = Span(labelled.start, labelled.end, labelled.text)
    assert bare == labelled
    for entry in (bare, labelled, EvidenceCopy(bare), EvidenceCopy(bare, keys="cached", values="cached")):
        assert "\n- Olaf, 9 May: I live in Porto now.\n" in decode_suffix(document, [entry])
    assert "\n- I live" in decode_suffix(document, [EvidenceCopy(bare, label="")])
    assert "\n- Ines: I left.\n" in decode_suffix(document, [EvidenceCopy(bare, text="I left.", label="Ines")])


@pytest.mark.parametrize("source", ["computed", "cached", "isolated"])
def test_copy_positions_exclude_the_label(document, source):
    spans = split_sentences(document.text)[1:4]
    pool = [EvidenceCopy(span, keys=source, values=source) for span in spans]
    ids = document.token_ids(QUESTION, pool)
    copies = [ids[positions.start : positions.stop] for positions in document.get_copy_positions(QUESTION, pool)]
    assert [document.model.tokens.decode(copy).strip() for copy in copies] == [span.text for span in spans]
    assert document.logits(QUESTION, pool).isfinite().all()


def test_an_isolated_copy_of_the_first_segment_equals_its_cached_copy(document):
    span = split_sentences(document.text)[1]
    cached, isolated = ([EvidenceCopy(span, keys=source, values=source)] for source in ("cached", "isolated"))
    assert_close(document.logits(QUESTION, isolated), document.logits(QUESTION, cached))


def test_a_label_produces_no_control_token():
    backbone = get_backbone()
    control_text = backbone.tokenizer.eos_token
    counts = []
    for label in ("Olaf", f"Olaf{control_text}"):
        document = backbone.read([Segment("It rains.", label)])
        ids = document.token_ids(QUESTION, split_sentences(document.text))
        counts.append(sum(token_id in backbone.tokens.control_ids for token_id in ids))
    assert counts[0] == counts[1] > 0


def test_another_speakers_equal_sentence_is_not_gold():
    text = join_segments(SEGMENTS)
    caroline, _, _, olaf, _ = split_sentences(text)
    item = Item("id", text, QUESTION, ("Porto",), (Span(caroline.start, caroline.end, caroline.text),))
    assert [is_gold(span, item.evidence) for span in (caroline, olaf)] == [True, False]
    assert [compute_evidence_recall([span], item.evidence) for span in (caroline, olaf)] == [1, 0]


def test_a_splitter_returns_strings_or_labelled_spans():
    text = join_segments(
        [
            Segment("a b\na b\n", "list.txt", splitter=str.splitlines, first_line=7),
            Segment("x;y", "pair", splitter=lambda _: [Span(0, 1, "x"), Span(2, 3, "y", "second\nhalf")]),
        ]
    )
    assert [span.labelled_text for span in split_sentences(text)] == [
        "list.txt:7: a b",
        "list.txt:8: a b",
        "pair: x",
        "pair, second half: y",
    ]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "empty"),
        ([Segment(" ", "Olaf")], "empty"),
        (None, "list of Segment"),
        ([{"role": "user", "content": "Hi."}], "read_messages"),
        ([Segment("a b", splitter=lambda text: text)], "must return a list"),
        ([Segment("a b", splitter=lambda _: ["b", "a"])], "not a slice"),
        ([Segment("a b", splitter=lambda _: [])], "no text"),
    ],
)
def test_invalid_segments_are_rejected(source, message):
    with pytest.raises(InputError, match=message):
        get_backbone().read(source)


@pytest.mark.parametrize(
    "recipe",
    [
        Recipe(top_k=500, heads=HEADS),
        Recipe.focused(top_k=9, heads=HEADS),
        Recipe(selector=lambda query: query.sentences),
    ],
    ids=["attention", "focused", "selector"],
)
def test_equal_texts_with_different_labels_are_both_replayed_once(document, recipe):
    pool = document.ask(QUESTION, recipe, max_new_tokens=0).pool
    assert sorted(span.labelled_text for span in pool) == [
        span.labelled_text for span in sorted(split_sentences(document.text), key=lambda span: span.labelled_text)
    ]


@pytest.mark.parametrize("replay", ["text", "cached"])
def test_a_recipe_can_omit_the_labels(document, replay):
    recipe = Recipe(top_k=500, heads=HEADS, replay=replay, replay_labels=False)
    pool = document.ask(QUESTION, recipe, max_new_tokens=0).pool
    assert len(pool) == 5
    assert "May" not in decode_suffix(document, pool)


def test_labels_count_towards_the_pool_budget():
    document = get_backbone().read([Segment(f"Item {index}.", "zq" * 20) for index in range(8)])
    recipe = Recipe(rounds=1, selector=lambda query: query.sentences, pool_tokens=200)
    result = document.ask(QUESTION, recipe, max_new_tokens=0)
    assert len(result.pool) > 1
    assert result.rounds[0].over_budget > 0
    assert result.replay_tokens <= 200


def test_labels_and_chunks_survive_save_and_open(tmp_path):
    backbone = get_backbone()
    code = Segment("a = 1\nb = 2", "x.py", splitter=lambda _: [Span(0, 5, "a = 1", "setup"), "b = 2"], first_line=4)
    saved = backbone.read([*SEGMENTS, code])
    saved.save(tmp_path / "saved")
    opened = backbone.open(tmp_path / "saved")
    assert opened.text.extents == saved.text.extents
    assert [span.label for span in opened.prompt.candidates(64).spans[-2:]] == ["x.py:4, setup", "x.py:5"]


@pytest.mark.usefixtures("deep_backbone")
def test_the_documented_examples_print_labels(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    _, (*spans, (chat_text,), (file_labels,)) = run_example(read_current_example("docs/contexts.md"))
    assert spans and all(label.startswith(("Caroline, ", "Olaf, ")) for label, _ in spans)
    assert chat_text == "Caroline, 7 May: I live in Porto now.\n\nassistant: Enjoy the city."
    assert file_labels and all(label.startswith("notes/") for label in file_labels)
