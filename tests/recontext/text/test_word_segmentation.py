"""Search terms and word boundaries in any script."""

import unicodedata

import pytest

from recontext.text.bm25 import BM25Index
from recontext.text.word_segmentation import split_terms, splits_word


@pytest.mark.parametrize(
    "words",
    [
        ("किला", "कील", "केला"),
        ("কাল", "কুল", "কিল"),
        ("கடல்", "குடல்", "காடு"),
        ("كَتَبَ", "كُتُب", "كُتِبَ"),
        ("ปี", "ปู", "ป่า"),
    ],
)
def test_bm25_distinguishes_words_that_differ_in_combining_marks(words):
    index = BM25Index([f"one {word} two" for word in words])
    for position, word in enumerate(words):
        assert index.compute_scores(word).nonzero()[0].tolist() == [position]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("किताब पढ़ो।", ["किताब", "पढ़ो"]),
        (unicodedata.normalize("NFD", "Việt Zoë"), ["việt", "zoë"]),
        ("İZMİR Irmak ırmak", ["izmir", "irmak", "irmak"]),
        ("co\u00adoperate a\u200bb", ["cooperate", "a", "b"]),
        ("北京abc・ปีนี้", ["北", "京", "abc", "ปี", "นี้"]),
        ("ភ្នំពេញ", ["ភ្", "នំ", "ពេ", "ញ"]),
        ("km² snake_case ❤️", ["km²", "snake_case"]),
    ],
)
def test_terms_keep_combining_marks_and_fold_case(text, expected):
    assert split_terms(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"), [("ab c", [1]), ("माला है", [1, 2, 3, 6]), ("ปีนี้", [1, 3, 4]), ("北京a", [])]
)
def test_splits_word_is_true_only_inside_a_word(text, expected):
    assert [index for index in range(len(text) + 1) if splits_word(text, index)] == expected
