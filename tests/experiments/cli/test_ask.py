import io
import json
import re
import subprocess
import sys

import pytest
import torch

from recontext.engine import prefix_state
from tests.helpers import tiny_models

TEXT = "The café opened in 1921.\nIts owner’s name was Zoë.\n\nThe mill closed early.\n"
HEAD_FLAGS = ("--heads", "0-1,1-3")


@pytest.fixture
def ask(cli, tiny_model_directory):
    return lambda *arguments: cli("ask", *arguments, "--model", tiny_model_directory, "--max-new-tokens", 3)


@pytest.fixture
def note_path(tmp_path):
    (tmp_path / "note.txt").write_text(TEXT, encoding="utf-8")
    return tmp_path / "note.txt"


@pytest.fixture
def prefills(monkeypatch):
    calls, prefill = [], prefix_state.prefill_prefix

    def record_prefill(model, ids, *arguments, **options):
        if len(ids) > 20:
            calls.append(ids)
        return prefill(model, ids, *arguments, **options)

    monkeypatch.setattr(prefix_state, "prefill_prefix", record_prefill)
    return calls


def test_ask_shares_one_prefill_and_prints_one_json_line_per_question(ask, note_path, prefills):
    lines = [
        json.loads(line) for line in ask(note_path, "When?", "Who?", "--json", "--rounds", 3, *HEAD_FLAGS).splitlines()
    ]
    assert [line["question"] for line in lines] == ["When?", "Who?"] and len(prefills) == 1
    for line in lines:
        evidence = [span for replay_round in line["rounds"] for span in replay_round["evidence"]]
        assert len(line["rounds"]) == 3 and evidence and line["replay_tokens"] > 0 and isinstance(line["answer"], str)
        assert all(TEXT[span["start"] : span["end"]] == span["text"] for span in evidence)


def test_ask_output_is_independent_of_encoding_and_stdin(ask, note_path, monkeypatch):
    expected = ask(note_path, "Who?", "--json", *HEAD_FLAGS)
    for encoding in ("utf-16", "utf-8-sig", "cp1252"):
        note_path.write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
        assert ask(note_path, "Who?", "--json", *HEAD_FLAGS) == expected
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(TEXT.encode())))
    assert ask("-", "Who?", "--json", *HEAD_FLAGS) == expected


def test_ask_text_and_html_show_rounds(ask, note_path, tmp_path):
    note_path.write_text("A bell \x1b[31m rang.")
    stdout = ask(note_path, "Who?", "--recipe", "focused", "--html", tmp_path / "new" / "view.html")
    assert "Round 1:\n  [0:18] A bell \\x1b[31m rang.\nAnswer:" in stdout and "cut off" in stdout
    assert "A bell" in (tmp_path / "new" / "view.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (None, ["Who?"], "No such file"),
        (b" \n", ["Who?"], "is empty"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", ["Who?"], "binary"),
        (b"A note.", [], "question is empty or missing"),
        (b"A note.", ["Who?", " "], "question is empty"),
        (b"A note.", ["Who?", "--heads", "7-0"], "Head 7-0 is out of range"),
        (b"A note.", ["Who?", "--rounds", "-1"], "rounds must be"),
        (b"A note.", ["Who?", "Why? " * 900], r"needs \d+ tokens .* window is 2048"),
        (b"word " * 3000, ["Who?"], r"needs \d+ tokens .* window is 2048: shorten"),
        (b"a" * (32 * 2**20 + 1), ["Who?"], "size limit of 32 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ask_rejects_invalid_input_before_prefill(ask, tmp_path, prefills, content, arguments, message):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        ask(tmp_path / "file", *arguments)
    assert not prefills


def test_ask_html_does_not_overwrite_input_file(ask, note_path):
    with pytest.raises(SystemExit, match="is a directory or the input file"):
        ask(note_path, "Who?", "--html", note_path)
    assert note_path.read_text(encoding="utf-8") == TEXT


def test_help_and_missing_file_do_not_import_torch():
    script = (
        "import sys\nfrom experiments.cli import COMMANDS, main\nmain(['--help'])\n"
        "assert 'numpy' not in sys.modules\n"
        "for name in COMMANDS: main([name, '--help'])\n"
        "try: main(['ask', 'missing.txt', 'Who?'])\n"
        "finally: assert 'torch' not in sys.modules"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert re.fullmatch(r"Error: Cannot read missing.txt.*\n", process.stderr) and process.returncode == 1
    assert "--top-k" in process.stdout


@pytest.mark.pretrained
def test_ask_on_pretrained_model_replays_needle_and_matches_hf_generate(smol):
    item = tiny_models.make_item("needle", length=500)
    result = smol.read(item.context).ask(item.question, max_new_tokens=24)
    assert item.evidence[0] in result.rounds[0].evidence
    prompt_ids = result.prompt.prefix.ids + result.prompt.build_suffix(item.question, result.rounds[-1].pool).ids
    expected_ids = smol.model.generate(torch.tensor([prompt_ids]), max_new_tokens=24, do_sample=False)[
        0, len(prompt_ids) :
    ]
    assert (
        result.answer == smol.tokenizer.decode(expected_ids, skip_special_tokens=True).partition('"')[0].strip() != ""
    )


@pytest.mark.parametrize("name", ["b.py", "my notes", "missing.md"])
def test_ask_rejects_path_as_question(ask, note_path, tmp_path, monkeypatch, prefills, name):
    monkeypatch.chdir(tmp_path)
    for existing in ("b.py", "my notes"):
        (tmp_path / existing).write_text("Text.")
    with pytest.raises(SystemExit, match=f"{name!r} is a path.*recontext ask --file .*note.txt --file "):
        ask(note_path, name, "Who?")
    assert prefills == []


def test_ask_accepts_thinking_tokens_with_thinking(ask, note_path):
    assert "Answer:" in ask(note_path, "Who?", *HEAD_FLAGS, "--thinking", "--thinking-tokens", 2)


@pytest.mark.parametrize("command", ["ask", "heads", "study", "bench"])
@pytest.mark.parametrize(("flag", "value"), [("--thinking-tokens", 5), ("--revision", "main")])
def test_command_rejects_model_flag_without_effect(
    cli, tiny_model_directory, note_path, tmp_path, prefills, command, flag, value
):
    arguments = [note_path, "Who?"] if command == "ask" else ["--out", tmp_path / "out"]
    with pytest.raises(SystemExit, match=f"{flag} {value} would change nothing"):
        cli(command, *arguments, "--model", tiny_model_directory, flag, value)
    assert prefills == []


def list_labels(json_line):
    return {span["label"] for replay_round in json.loads(json_line)["rounds"] for span in replay_round["evidence"]}


def test_ask_cites_the_file_and_line_of_a_directory_or_of_files(ask, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "a.md").write_text("\nThe mill closed.")
    (tmp_path / "notes" / "b.py").write_text("PORT = 80\n")
    flags = ("--top-k", 100, *HEAD_FLAGS)
    from_directory = ask("notes", "Who?", "--json", *flags)
    assert list_labels(from_directory) == {"notes/a.md:2", "notes/b.py:1"}
    assert ask("--file", "notes/a.md", "--file", "notes/b.py", "Who?", "--json", *flags) == from_directory
    assert "\n  [notes/b.py:1] PORT = 80\n" in ask("Who?", "--file", "notes/b.py", *flags)
    with pytest.raises(SystemExit, match="no option --typo"):
        ask("--file", "notes", "--typo", "Who?")


def test_ask_reads_a_chat_file_as_messages(ask, tmp_path):
    messages = [{"role": "user", "name": "Caroline", "date": "7 May", "content": "I live in Porto now."}]
    (tmp_path / "chat.json").write_text(json.dumps({"messages": messages}))
    assert list_labels(ask(tmp_path / "chat.json", "Where?", "--json", *HEAD_FLAGS)) == {"Caroline, 7 May"}
