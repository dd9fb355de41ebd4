"""Evidence counts, measured lengths, small numbers, generator markers and atomic writes."""

import csv
import io
import json
import resource
import signal
from contextlib import contextmanager

import pytest
from matplotlib.figure import Figure

from experiments.record import Record
from experiments.ship import ship
from experiments.store import RunWriter
from experiments.summary import summarise
from recontext.errors import InputError
from tests.paper_figs.synthetic_runs import generate_method_records, write_run


def write_records(directory, records):
    with RunWriter(directory, {}) as writer:
        writer.write(records)
    return directory


def read_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.fixture
def tagged_run(tmp_path):
    item_tags = [
        {"inferred_evidence": 5, "answer_elsewhere": 0},
        {"inferred_evidence": 2, "cut_evidence": 1, "answer_elsewhere": 4},
        {"answer_over_limit": 1},
    ]
    records = []
    for index, tags in enumerate(item_tags):
        for method in ("vanilla", "gold"):
            budget = {"over_budget": 9} if (method, index) == ("gold", 0) else {}
            records.append(Record("m", "t", f"q{index}", method, tags=tags | budget, metrics={"f1": 3e-8}))
    return write_records(tmp_path / "run", records)


def test_evidence_counts_are_per_item_and_over_budget_per_method(cli, tagged_run, tmp_path):
    expected = [
        (None, "answer_elsewhere", 4, 1, 3),
        (None, "answer_over_limit", 1, 1, 3),
        (None, "cut_evidence", 1, 1, 3),
        (None, "inferred_evidence", 7, 2, 3),
        ("gold", "over_budget", 9, 1, 3),
    ]
    ship(tagged_run, tmp_path / "copy")
    for arguments in ([tagged_run], [tagged_run, "--items"], [tmp_path / "copy"]):
        counts = json.loads(cli("report", *arguments, "--json"))["evidence_counts"]
        assert [tuple(count.values())[2:] for count in counts] == expected
    values = {row["metric"]: row["mean"] for row in read_csv(cli("report", tagged_run, "--format", "csv"))}
    assert (values["inferred_evidence_total"], values["inferred_evidence_items"]) == ("7", "2")


@pytest.mark.parametrize("format", ["table", "markdown", "latex", "html"])
def test_evidence_counts_appear_in_every_format(cli, tagged_run, format):
    text = cli("report", tagged_run, "--format", format)
    assert all(phrase in text for phrase in ("inferred from", "cut from", "pool budget", "outside the gold", "2 of 3"))


def test_evidence_table_is_omitted_without_tags(cli, tmp_path):
    text = cli("report", write_run(tmp_path / "run", generate_method_records()))
    assert "answer_logprob" in text and "Limits of the evidence" not in text


@pytest.mark.parametrize("options", [[], ["--items"]])
def test_report_keeps_significant_digits_of_small_metric(cli, tagged_run, options):
    assert "3e-08" in cli("report", tagged_run, *options)


@pytest.mark.parametrize(("top_k", "tokens", "expected"), [(8, 171, None), (1, 31, "recontext")])
def test_control_with_other_options_is_not_reported_as_matched(tmp_path, top_k, tokens, expected):
    method = Record("m", "t", "q", "recontext", options={"top_k": 1}, metrics={"replay_tokens": 32})
    control = Record("m", "t", "q", "random", options={"top_k": top_k}, metrics={"replay_tokens": tokens})
    control.tags["matched"] = "recontext"
    summary = summarise(write_records(tmp_path, [method, control]))
    assert [row.matched for row in summary.rows if row.method == "random"] == [expected]
    assert any("not matched" in note for note in summary.notes) == (expected is None)


@pytest.mark.parametrize("kind", ["methods-by-length", "length-by-depth", "by-length"])
def test_figures_plot_measured_length(cli, tmp_path, kind):
    tasks, records = [], []
    for requested, measured in ((100, 97), (1500, 141)):
        name, tags = f"nq length={requested}", {"length": requested, "tokens": measured}
        tasks.append({"name": name, "length": requested})
        records += [
            record | {"tags": tags} for record in generate_method_records({"vanilla": 0, "recontext": 1}, [name])
        ]
        probe = {"method": "dilution none", "role": "probe", "name": "dilution", "arm": "none"}
        records.append(records[-1] | probe | {"metrics": {"gold_on_top": 1.0}})
    cli(
        "figures",
        write_run(tmp_path / "run", records, tasks=tasks),
        "--only",
        kind,
        "--format",
        "svg",
        "--out",
        tmp_path,
    )
    (table,) = tmp_path.glob("*.csv")
    assert {row["x"] for row in read_csv(table.read_text())} == {"97", "141"}


@pytest.mark.parametrize("suffix", ["txt", "md", "tex", "html", "json", "csv"])
def test_report_does_not_overwrite_unmarked_file(cli, tagged_run, tmp_path, suffix):
    path = tmp_path / f"report.{suffix}"
    for _ in range(2):
        cli("report", tagged_run, "--out", path)
    unmarked = path.read_text().replace("recontext report", "my script")
    path.write_text(unmarked)
    with pytest.raises(SystemExit, match="not an earlier output"):
        cli("report", tagged_run, "--out", path)
    assert path.read_text() == unmarked


@pytest.mark.parametrize("format", ["png", "pdf", "svg"])
def test_figures_do_not_overwrite_user_image(cli, tmp_path, format):
    path = tmp_path / f"methods-run.{format}"
    Figure().savefig(path)
    original = path.read_bytes()
    with pytest.raises(SystemExit, match="not an earlier output"):
        cli("figures", write_run(tmp_path / "run", generate_method_records()), "--out", tmp_path, "--format", format)
    assert path.read_bytes() == original


@contextmanager
def limit_file_size(byte_count):
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("command", ["ship", "report", "figures"])
def test_failed_write_preserves_existing_output(cli, tmp_path, command):
    run, output_directory = write_run(tmp_path / "run", generate_method_records({"vanilla": 0})), tmp_path / "out"
    write = {
        "ship": lambda: ship(run, output_directory),
        "report": lambda: cli("report", run, "--out", output_directory / "report.json"),
        "figures": lambda: cli("figures", run, "--out", output_directory, "--format", "svg"),
    }[command]
    write()
    original_contents = {path: path.read_bytes() for path in output_directory.iterdir()}
    with pytest.raises((OSError, InputError, SystemExit), match="File too large"), limit_file_size(100):
        write()
    assert {path: path.read_bytes() for path in output_directory.iterdir()} == original_contents
    write()


def test_overwrite_follows_symlink_and_preserves_mode(cli, tagged_run, tmp_path):
    target, link = tmp_path / "target.json", tmp_path / "link.json"
    target.touch(0o640)
    link.symlink_to(target)
    cli("report", tagged_run, "--out", link)
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o640
    assert len(json.loads(target.read_text())["rows"]) == 2
