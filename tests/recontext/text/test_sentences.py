"""Splitting a text into sentences."""

import time

import pytest
import sentencex
from hypothesis import given, settings
from hypothesis import strategies as st

from recontext.text.spans import split_sentences


def get_sentence_texts(document):
    return [span.text for span in split_sentences(document)]


@pytest.mark.parametrize(
    "marked_text",
    [
        "Smith et al. [1998] showed it.|It was shown by Smith et al.|The rest followed.",
        "It weighs approx. 40 kg.|See Fig. 3 and pp. 12-14.|It has max. 20 seats.|40 people paid.",
        "Rain fell.|40 people left the war.|1902 was worse.",
        "We left at 7 a.m. Friday and drove.|We came at 9 p.m.|The road was empty.",
        "Dr. Norby met J. R. Lee of the U.S. Army.|It cost 2.75 dollars.",
        "It began in the '70s.|Rain fell.|Then the bakers' guild met.",
        "We got 'em all.|Rain fell.|The boys' team was runnin' late.",
        'The pipe is 12" long.|Rain fell.|The rod is 3" wide.',
        'He said "stop and left.|Rain fell.|She said "go" and came.',
        "Pick 1) or 2).|Rain fell :( all day.|Then sun :) came.",
        '"Who is it?" she asked.|Oh! what a day.|He said, "Stop."|She left.',
        "It held.[1]|Rain fell.[2][3]|Sun came.",
        "他说：“走吧。”|我们走了。|真的？！|是。",
        "यह घर है।|वह बाग है।",
        "هل هذا بيت؟|هذا باب.",
    ],
)
def test_split_sentences_finds_the_marked_boundaries(marked_text):
    assert get_sentence_texts(marked_text.replace("|", " ")) == marked_text.split("|")


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_blank_line_ends_a_sentence_and_line_break_does_not(newline):
    document = "Chapter One\n \nIt rained\nall day. Then".replace("\n", newline)
    assert get_sentence_texts(document) == ["Chapter One", f"It rained{newline}all day.", "Then"]


@settings(max_examples=200, deadline=None, database=None, derandomize=True)
@given(st.lists(st.sampled_from(["A", "b", "1", ".", ". ", "!", '"', "。", " ", "\n", "[1]", "é" * 210]), min_size=1))
def test_sentences_are_slices_that_cover_the_document(parts):
    document = "".join(parts)
    spans = split_sentences(document)
    assert all(document[span.start : span.end] == span.text for span in spans)
    assert "".join("".join(span.text for span in spans).split()) == "".join(document.split())


@pytest.mark.parametrize("unit", ["?!", 'a."', "\n ", " ", ' "a', "b. 1"])
def test_split_sentences_is_not_quadratic_on_repeated_punctuation(unit):
    start = time.process_time()
    assert split_sentences(f"It held. So{unit * 100_000}on.")[0].text == "It held."
    assert time.process_time() - start < 3


@pytest.mark.parametrize(
    "template",
    ["他走过第{}座城门。", "Dr. Norby said (Wait. Stop.) at gate {}. ", "It rained\non day {}.\n\n"],
    ids=["chinese", "one line", "paragraphs"],
)
def test_long_text_is_split_in_bounded_windows(template, monkeypatch):
    window_sizes = []
    get_boundaries = sentencex.get_sentence_boundaries

    def record_window_size(language, window):
        window_sizes.append(len(window))
        return get_boundaries(language, window)

    monkeypatch.setattr(sentencex, "get_sentence_boundaries", record_window_size)
    sentences = [template.format(index) for index in range(6000)]
    text = "".join(sentences)
    assert get_sentence_texts(text) == [sentence.strip() for sentence in sentences]
    assert max(window_sizes) <= 16_000
    assert sum(window_sizes) < 1.5 * len(text)


def test_long_text_without_punctuation_is_one_sentence():
    text = "worker took job " * 4000 + "done"
    assert get_sentence_texts(text) == [text]
