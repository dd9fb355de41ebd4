"""The default splitters of code, Markdown and tables."""

import random

import numpy as np
import pytest

from recontext.text.segments import Segment, join_segments
from recontext.text.spans import split_candidates
from recontext.text.splitters import get_splitter, split_code, split_markdown, split_table

PYTHON = '''"""Größe. Two sentences."""
import os
LIMIT = 3

# Loads it.
@cache
def load(path):
    """Read. Then parse."""

    return path
class Store:
    size = 1

    async def get(self):
        return 1
    def put(self): pass
print(LIMIT)
'''
MARKDOWN = """---
title: Guide
---
# Setup
Install it. Then
run it.

## Ports

| name | port |
|---|---|
| web | 80 |
| db | 5432 |

1. First step. Second step.

```sh
# not a heading

make. Then
```
Usage
=====
Call it.
"""


def list_first_lines(spans):
    return [(span.label, span.text.splitlines()[0]) for span in spans]


def test_python_splits_at_definitions_with_their_comments_and_decorators():
    assert list_first_lines(split_code(PYTHON)) == [
        ("", '"""Größe. Two sentences."""'),
        ("load", "# Loads it."),
        ("Store", "class Store:"),
        ("Store.get", "async def get(self):"),
        ("Store.put", "def put(self): pass"),
        ("", "print(LIMIT)"),
    ]


@pytest.mark.parametrize(
    ("suffix", "source", "expected_labels"),
    [
        (".js", "export const f = () => {\n\n};\nclass A {\n  g() {}\n  h() {}\n}", ["f", "A", "A.g", "A.h"]),
        (".ts", "interface I {\n  a: 1\n}\nexport function f(a: I) {\n}", ["I", "f"]),
        (".tsx", "function F() {\n  return <a/>\n}\nfunction G() {}", ["F", "G"]),
        (".go", "package a\n// F does.\nfunc F() {\n}\nfunc (t T) G() {}", ["", "F", "G"]),
        (".rs", "/// Doc.\n#[a]\nfn f() {}\nimpl T for S {\n  fn g() {}\n}", ["f", "S", "S.g"]),
        (".java", "class A\n{\n  @B\n  void f() {}\n  A() {}\n}", ["A", "A.f", "A.A"]),
        (".c", "#ifndef X\nint *f(void) {\n}\nint g() {}\n#endif", ["", "f", "g"]),
        (".cpp", "namespace n {\ntemplate <class T>\nT f() {}\nvoid A::g() {}\n}", ["n", "n.f", "n.A::g"]),
    ],
)
def test_other_languages_split_at_definitions(suffix, source, expected_labels):
    assert [span.label for span in split_code(source, suffix)] == expected_labels


def test_a_long_definition_is_split_between_lines_and_each_part_has_its_name_and_line():
    source = "def f():\n" + "    a = 'One. Two.'\n" * 6
    text = join_segments([Segment(source, "x.py", splitter=split_code, first_line=1)])
    spans = split_candidates(text, np.arange(len(text)), 50)  # One token for each character.
    assert [span.label for span in spans] == ["x.py:1, f", "x.py:4, f", "x.py:6, f"]


def test_markdown_spans_have_their_headings_and_header_row():
    columns = "Setup > Ports, columns | name | port |"
    assert list_first_lines(split_markdown(MARKDOWN)) == [
        ("", "---"),
        ("", "# Setup"),
        ("Setup", "Install it."),
        ("Setup", "Then"),
        ("Setup", "## Ports"),
        ("Setup > Ports", "| name | port |"),
        (columns, "| web | 80 |"),
        (columns, "| db | 5432 |"),
        ("Setup > Ports", "1. First step."),
        ("Setup > Ports", "Second step."),
        ("Setup > Ports", "```sh"),
        ("", "Usage"),
        ("Usage", "Call it."),
    ]


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(
    "title", ["", "Staff\n\n", "Staff,,\n,,\n", "sep=,\n", "Exported,7 May,\n", "# A, b\n", "Who,,Years\n"]
)
def test_table_rows_have_the_header_row_below_any_title(title, delimiter):
    header, *rows = (row.replace(",", delimiter) for row in ("name,note,age", 'Ann,"One.\nTwo.",3', "Bob,,4", "Cy,x,"))
    spans = split_table("\n".join([title.replace(",", delimiter) + header, *rows, delimiter * 2]))
    label = "columns " + header.replace("\t", " | ")
    assert [(span.label, span.text) for span in spans if span.label] == [(label, row.strip()) for row in rows]


@pytest.mark.parametrize(
    ("text", "header"),
    [
        (",age\n0,3\n1,4", ",age"),
        ("a,,c\nx,y,1\nx,y,2", "a,,c"),
        ("name\nAnn\nBob\nLee, Cy", "name"),
        ("a;b\n1,5;2\n3,5;4", "a;b"),
        ("a,b\n1,2,3", "a,b"),
    ],
)
def test_the_header_row_is_found_in_irregular_tables(text, header):
    assert split_table(text)[-1].label == f"columns {header}"


def test_a_long_header_row_is_shortened_in_labels():
    assert split_table("a" * 9000 + ",b\n1,2")[1].label == "columns " + "a" * 392 + "…"


@pytest.mark.parametrize("name", ["a.py", "a.cpp", "a.md", "a.csv", "a.yaml", "a.log"])
def test_the_spans_of_any_text_cover_all_its_words(name):
    generator = random.Random(0)
    pieces = [*PYTHON.splitlines(True), *MARKDOWN.splitlines(True), "\r", "\r\n", "\x0c", "\u2028", "😀", '"', "{", "}"]
    for _ in range(40):
        source = "x" + "".join(generator.choices(pieces, k=12))
        text = join_segments([Segment(source, splitter=get_splitter(name))])
        covered = "".join(text[chunk.start : chunk.end] for chunk in text.extents[0].chunks)
        assert list(filter(str.isalnum, covered)) == list(filter(str.isalnum, source))
