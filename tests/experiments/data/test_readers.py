"""The file readers, on the encodings and layouts in which users save data, and on malformed files."""

import gzip
import json
import os
import tracemalloc
import unicodedata
from dataclasses import replace

import pytest

from experiments.data import DataChanged, Task, open_task
from experiments.data.readers import csv_reader, json_reader
from recontext.errors import InputError
from tests.helpers.sample_data import SHARED_DIRECTORY, requires_sample_data

RECORDS = [
    {"context": 'The café, "Zoë", is old.\nIt opened in 1901.', "question": "When?", "answers": ["1901"]},
    {"context": "A bell rang; it came from Oslo.", "question": "From where?", "answers": ["Oslo", "Christiania"]},
]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
HEADER = "context,question,answers\n"
ROWS = (
    '"The café, ""Zoë"", is old.\nIt opened in 1901.",When?,1901\n'
    '"A bell rang; it came from Oslo.",From where?,"[""Oslo"", ""Christiania""]"\n'
)
TABLE = HEADER + ROWS


def make_table(delimiter):
    rows = ROWS
    for question in ("When?", "From where?"):
        rows = rows.replace(f",{question},", f"{delimiter}{question}{delimiter}")
    return HEADER.replace(",", delimiter) + rows


@pytest.fixture
def write_file_task(tmp_path):
    def write_file_task(file, data):
        (tmp_path / file).write_bytes(data.encode() if isinstance(data, str) else data)
        return Task(str(tmp_path / file))

    return write_file_task


EQUIVALENT_FILES = {
    "array.json": json.dumps(RECORDS, indent=2),
    "one-line-array.jsonl": json.dumps(RECORDS),
    "lines.json": LINES,
    "pretty-objects.jsonl": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "lines.jsonl.gz": gzip.compress(LINES.encode()),
    "array.json.gz": gzip.compress(json.dumps(RECORDS).encode()),
    "blank-lines.jsonl": "\n" + LINES.replace("}\n", "} \r\n \r\n"),
    "joined-boms.jsonl": "".join("\ufeff" + line for line in LINES.splitlines(keepends=True)),
    "utf-16.jsonl": LINES.encode("utf-16"),
    "cp1252.jsonl": LINES.encode("cp1252"),
    "decomposed.jsonl": unicodedata.normalize("NFD", LINES),
    "other-names.jsonl": LINES.replace('"answers"', '"Answer"').replace('"question"', '" QUERY "'),
    "number.jsonl": LINES.replace('["1901"]', "1901.0"),
    "no-suffix": LINES,
    "late-accent.jsonl": b"\n" * 2**18 + LINES.encode("cp1252"),
    "utf-32.jsonl": LINES.encode("utf-32"),
    "plain.csv": TABLE,
    "table.txt": TABLE,
    "fenced.csv": f"```csv\n{TABLE}```\n",
    "semicolons.csv": "sep=;\n" + make_table(";"),
    "tabs.tsv": make_table("\t").encode("utf-16"),
    "spaces.csv": make_table(", "),
    "excel.CSV": TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
    "cp1252.csv": TABLE.encode("cp1252"),
    "title.csv": '[Draft] My "questions,,\n,,\nContext, Question ,ANSWERS\n' + ROWS + ",,\n\n",
    "empty-columns.csv": "context,question,answers,,\n" + ROWS,
    "header-again.csv": TABLE.replace("1901\n", "1901\n" + HEADER),
    "pandas.csv": TABLE.replace('""Oslo"", ""Christiania""', "'Oslo', 'Christiania'"),
    "array.csv": TABLE.replace('[""Oslo"", ""Christiania""]', "array(['Oslo', 'Christiania'], dtype=object)"),
    "tuple.csv": TABLE.replace('[""Oslo"", ""Christiania""]', "('Oslo', 'Christiania')"),
    "numpy.csv": TABLE.replace('""Oslo"", ""Christiania""', "'Oslo' 'Christiania'"),
}


@pytest.mark.parametrize("file", EQUIVALENT_FILES)
def test_equivalent_files_give_identical_items(write_file_task, file):
    reference = open_task(write_file_task("reference.jsonl", LINES))
    dataset = open_task(write_file_task(file, EQUIVALENT_FILES[file]))
    items = list(dataset.items(len))
    expected = [(record["context"], record["answers"]) for record in RECORDS]
    assert [(item.context, list(item.answers)) for item in items] == expected
    assert (items, dataset.digest) == (list(reference.items(len)), reference.digest)


STRAY_QUOTES = HEADER + '"Stop. Greta left.,Who left?,Greta\nOla came.,Who came?,Ola\nThe pipe is 12",How long?,12\n'
MALFORMED_FILES = {
    "empty.jsonl": (" \n", "is empty"),
    "nothing.json": ("[]", "contains no questions"),
    "header.csv": (HEADER, "contains no questions"),
    "truncated.jsonl": (LINES[:-9], "line 2, column .*not valid JSON"),
    "truncated.json": (json.dumps(RECORDS)[:-1], "not valid JSON where it ends"),
    "comment.jsonl": (LINES + "// more soon\n", "line 3, column 1: not valid JSON at '// more soon'"),
    "two-arrays.json": (json.dumps(RECORDS) * 2, "Extra data after the array"),
    "field.json": (json.dumps([RECORDS[0], {"context": "x"}], indent=1), "line 9, record 2: field 'question'"),
    "truncated.jsonl.gz": (gzip.compress(LINES.encode())[:-20], "not a complete gzip file"),
    "sheet.xlsx": (b"PK\3\4\0\0\0", "is binary"),
    "joined.jsonl": (LINES.encode() + b"\n" * 2**17 + LINES.encode("cp1252"), "not utf-8 throughout: byte 0xe9 .*caf"),
    "repeated.jsonl": (LINES.replace('"question"', '"answers": 1, "question"'), "line 1: .*two fields named 'answers'"),
    "big-number.jsonl": (LINES.replace('["1901"]', "9" * 5000), "line 1: a number has more than 4300 digits"),
    "infinity.jsonl": (LINES.replace('["1901"]', "Infinity"), "line 1: field 'answers' must be text"),
    "deep.jsonl": ('{"answers": ' + "[" * 100_000, "line 1: the record is nested too deeply"),
    "deep-cell.csv": (HEADER + "x,q," + "[" * 100_000 + "]" * 100_000, "line 2: field 'answers' .* not a valid list"),
    "deep-object.csv": (HEADER + "x,q," + "{'a':" * 50_000, "line 2: field 'answers' .* not a valid list"),
    "object.csv": (HEADER + "x,q,{'value': 'Oslo'}", "line 2: field 'answers' must be text"),
    "unnamed.csv": ("context,question,answers,\nOld, but good,What?,good", "line 2: the row has 4 cells"),
    "stray.tsv": (STRAY_QUOTES.replace(",", "\t"), "line 2: a quotation mark opens a cell that continues to line 4"),
    "stray.csv": (STRAY_QUOTES, "line 2: a quotation mark opens a cell"),
    "report.json": ("{\\rtf1\\ansi " + LINES, "is RTF, not plain text"),
    "export.csv": ("<html><table><tr><td>context,question,answers", "is HTML, not plain text"),
    "headless.csv": (ROWS, "no header row with the columns context, question and answers"),
    "twice.csv": ("context,question,answers,Question\n", "line 1: there are two columns named 'question'"),
    "comma.csv": (TABLE + "Old, but good,What?,good\n", "line 5: the row has 4 cells and the header 3"),
    "short.csv": (TABLE + "Old,What?\n", "line 5: field 'answers' is empty"),
    "quote.csv": (TABLE + '"Old,What?,good\n', "line 5: a quotation mark is misplaced"),
}


@pytest.mark.parametrize("file", MALFORMED_FILES)
def test_malformed_file_is_rejected_with_cause(write_file_task, file):
    data, message = MALFORMED_FILES[file]
    with pytest.raises(InputError, match=f"{file}.*{message}"):
        open_task(write_file_task(file, data))


def test_csv_cell_accepts_book_length_text(write_file_task):
    book = "word " * 50_000 + "end"
    assert next(open_task(write_file_task("book.csv", f"{HEADER}{book},What?,end\n")).items(len)).context == book


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_file_longer_than_encoding_sample_is_streamed(write_file_task, encoding):
    record = {"context": "钟声响了。\u2028" * 3000, "question": "什么", "answers": ["钟"]}
    dataset = open_task(
        write_file_task("long.jsonl", ((json.dumps(record, ensure_ascii=False) + "\n") * 5).encode(encoding))
    )
    assert len(dataset) == 5


def test_size_limit_applies_per_record(write_file_task, monkeypatch):
    for reader in (json_reader, csv_reader):
        monkeypatch.setattr(reader, "MAX_RECORD_CHARACTERS", 400)
    for file, data in {"a.jsonl": LINES * 9, "a.json": json.dumps(RECORDS * 9), "a.csv": HEADER + ROWS * 9}.items():
        assert len(open_task(write_file_task(file, data))) == 18
        with pytest.raises(InputError, match=r"line \d.*one record is over the limit"):
            open_task(write_file_task(file, data.replace("A bell", "A bell" * 200)))


def test_json_reader_is_independent_of_chunk_size(write_file_task, monkeypatch):
    record = {"context": "A 😀 \\ bell", "question": "Q?", "answers": [-1.25e-7, 10], "x": [True, None, -float("inf")]}
    task = write_file_task("set.json", json.dumps([record, RECORDS[0]], indent=1))
    expected = list(open_task(task).items(len))
    assert expected[0].answers == ("-1.25e-07", "10")
    for chunk_size in range(1, 200):
        monkeypatch.setattr(json_reader, "_CHUNK_CHARACTERS", chunk_size)
        assert list(open_task(task).items(len)) == expected


@pytest.mark.parametrize(
    ("literal", "answer"), [("3.10", "3.10"), ("12.50", "12.50"), ("1e3", "1e3"), ("2.0", "2.0"), ("1901.0", "1901")]
)
def test_numeric_answer_keeps_source_text(write_file_task, literal, answer):
    context = "Version 2.0 came in 1901."
    lines = write_file_task("set.jsonl", f'{{"context": "{context}", "question": "Which?", "answer": {literal}}}')
    table = write_file_task("set.csv", f"{HEADER}{context},Which?,[{literal}]")
    assert [next(open_task(task).items(len)).answers for task in (lines, table)] == [(answer,)] * 2


@pytest.mark.parametrize(
    "table",
    [
        '# Mine\n\n| Context | Question | Answers |\n|:--|---|--:|\n| "Stop" \\| go. | Which? | go |\n',
        'context | question | answers\n--- | --- | ---\n"""Stop"" | go."| Which? | go\n',
    ],
)
def test_markdown_separator_row_is_skipped(write_file_task, table):
    [item] = open_task(write_file_task("set.md", table)).items(len)
    assert (item.context, item.question, item.answers) == ('"Stop" | go.', "Which?", ("go",))


@pytest.mark.parametrize(
    "cell",
    [
        "{'text': array(['Greta'], dtype=object), 'answer_start': array([18], dtype=int32)}",
        "{'text': ['Greta'], 'answer_start': [18]}",
        '[{""text"": ""Greta"", ""answer_start"": 18}]',
    ],
)
def test_csv_cell_with_squad_answers_is_parsed(write_file_task, cell):
    [item] = open_task(write_file_task("set.csv", f'{HEADER}Greta slept. Then Greta rang.,Who?,"{cell}"')).items(len)
    assert (item.answers, [span.text for span in item.evidence]) == (("Greta",), ["Then Greta rang."])


@pytest.mark.parametrize(
    ("cell", "context"), [("['One.', 'Two.']", "One.\n\nTwo."), ("[1] One.", "[1] One."), ("['tis so", "['tis so")]
)
def test_csv_cell_with_passage_list_is_parsed(write_file_task, cell, context):
    assert next(open_task(write_file_task("set.csv", f'{HEADER}"{cell}",What?,One')).items(len)).context == context


def test_csv_multiline_prose_is_one_cell(write_file_task):
    context = "Rain fell, wind blew, all slept.\nGreta rang the bell."
    assert next(open_task(write_file_task("set.csv", f'{HEADER}"{context}",Who?,Greta')).items(len)).context == context


def test_detected_encoding_is_logged_once_and_can_be_overridden(write_file_task, caplog):
    context = "The mill stands by the river and grinds rye for the whole valley. " * 3 + "It was built by 李明."
    task = write_file_task("set.csv", f"{HEADER}{context},Who built it?,李明".encode("gbk"))
    next(open_task(task).items(len))
    assert caplog.text.count("set.csv is not UTF-8, and was read as ") == 1
    caplog.clear()
    assert next(open_task(replace(task, encoding="gbk")).items(len)).answers == ("李明",)
    assert not caplog.text


@requires_sample_data
@pytest.mark.parametrize(
    ("file", "answers", "evidence"),
    [
        ("cp1250.csv", ("Łukasz",), ["Zbudował go Łukasz w Łodzi."]),
        ("mac-roman.csv", ("Jürgen",), ["Jürgen hat sie gebaut."]),
        ("float.jsonl", ("3.10",), ["Version 3.10 is out."]),
        ("inside-word.jsonl", ("art",), []),
        ("mc-choices.jsonl", ("B", "B. Greta"), []),
        ("mc-two.jsonl", ("B", "B. Greta", "C", "C. Greta N"), []),
        ("squad-to_csv.csv", ("Greta",), ["Greta built it."]),
        ("table.md", ("Greta",), ["Greta built it."]),
    ],
)
def test_regression_files_give_expected_answers_and_evidence(file, answers, evidence):
    [item] = open_task(Task(str(SHARED_DIRECTORY / "faults" / file))).items(len)
    assert (item.answers, [span.text for span in item.evidence]) == (answers, evidence)


@pytest.mark.parametrize("items_before", [0, 1])
@pytest.mark.parametrize(
    "new_content",
    [LINES.replace("A bell", "A gong"), "".join(reversed(LINES.splitlines(True))), LINES[:40], None],
    ids=["edited", "reordered", "truncated", "removed"],
)
def test_modified_file_raises_data_changed_at_next_item(write_file_task, new_content, items_before):
    task = write_file_task("set.jsonl", LINES)
    items = open_task(task).items(len)
    for _ in range(items_before):
        next(items)
    if new_content is None:
        os.remove(task.data)
    else:
        write_file_task("set.jsonl", new_content)
    with pytest.raises(DataChanged, match=r"set\.jsonl changed while it was in use"):
        next(items)


def test_rewritten_identical_file_is_accepted(write_file_task):
    dataset = open_task(write_file_task("set.jsonl", LINES))
    write_file_task("set.jsonl", LINES)
    assert tuple(item.id for item in dataset.items(len)) == dataset.ids


@pytest.mark.parametrize("file", ["set.jsonl", "set.json", "set.csv"])
def test_peak_memory_is_independent_of_question_count(write_file_task, file):
    text = ("w" * 99 + " ") * 2000  # few words, since tracemalloc slows every allocation

    def measure_peak_memory(count):
        rows = [{"context": f"{i % 3} " + text, "question": f"Q{i}?", "answers": "x"} for i in range(count)]
        contents = {
            "set.jsonl": "\n".join(map(json.dumps, rows)),
            "set.json": json.dumps(rows),
            "set.csv": HEADER + "\n".join(",".join(row.values()) for row in rows),
        }
        task = write_file_task(file, contents[file])
        tracemalloc.start()
        try:
            assert sum(1 for _ in open_task(task).items(len)) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak_memory(60) < 1.3 * measure_peak_memory(6)
