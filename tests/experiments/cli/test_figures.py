import csv
import json
import subprocess
import sys

import pytest

from experiments.analysis.slot_forecast import fit_predictions
from experiments.cli.figures import figures
from experiments.record import Record
from experiments.report import bundled_results
from experiments.report.figure_inputs import read_sources
from experiments.ship import ship
from experiments.store import RunWriter
from paper_figs.registry import FIGURE_KINDS, build_charts
from paper_figs.rendering.chart import CSV_COLUMNS
from recontext.errors import InputError
from tests.experiments.synthetic_dilution_records import generate_dilution_records
from tests.paper_figs.synthetic_runs import (
    BENCHMARK,
    GAINS,
    generate_method_records,
    generate_probe_records,
    parse_records,
    write_run,
    write_sweep,
)
from tests.paper_figs.test_arm_table import build_records as build_mechanism_records


def read_csv_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_bundled_layout_produces_every_figure_kind(tmp_path, monkeypatch):
    gains = GAINS | {"recontext R=1": 0, "recontext K=16": 0}
    custom_record = next(generate_method_records()) | {"method": "mine:norms", "role": "probe"}
    runs = [
        write_run(
            tmp_path / "a",
            [*generate_method_records(gains), *generate_probe_records(), custom_record],
            tasks=[{"name": "nq"}],
        ),
        write_run(tmp_path / "b", generate_method_records(items=4, model="org/Big-1.7B")),
        write_sweep(tmp_path / "c"),
    ]
    for run in runs:
        ship(run, tmp_path / "results" / run.name)
    (tmp_path / "results" / "bench-cpu.json").write_text(json.dumps(BENCHMARK))
    with RunWriter(tmp_path / "results" / "d", {}) as writer:
        writer.write(generate_dilution_records("slot", [1600, 3200]))
    with RunWriter(tmp_path / "results" / "e", {}) as writer:
        writer.write(build_mechanism_records(item_count=2))
    (tmp_path / "results" / "predictions.json").write_text(
        fit_predictions(generate_dilution_records("slot", [100, 400]), [3200]).to_json()
    )
    monkeypatch.setattr(bundled_results, "RESULTS_DIRECTORY", tmp_path / "results")
    charts, skipped = build_charts(bundled_results.load_bundled_sources())
    assert skipped == {}
    assert all(any(chart.name.startswith(kind) for chart in charts) for kind in FIGURE_KINDS)


def test_figures_writes_four_files_per_figure_and_reports_skipped_kinds(tmp_path, capsys):
    failure = {**next(generate_method_records()), "item": "broken", "error": "too long", "metrics": {}}
    run = write_run(tmp_path / "mine", [*generate_method_records({"vanilla": 0, "=SUM(A1) $x$": 0.5}), failure])
    figures(run, out=tmp_path / "out")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        f"{kind}-mine.{suffix}" for kind in ("methods", "runtime-by-method") for suffix in ("csv", "pdf", "png", "txt")
    ]
    assert (tmp_path / "out/methods-mine.pdf").read_bytes().startswith(b"%PDF")
    first_row = read_csv_rows(tmp_path / "out/methods-mine.csv")[0]
    assert (first_row["x"], first_row["value"], first_row["n"]) == ("'=SUM(A1) $x$", "0.5", "6")
    assert "Skipped causal: needs the causal probe" in capsys.readouterr().err


def test_sweep_figure_uses_requested_lengths_and_depths(tmp_path):
    figures(write_sweep(tmp_path / "s", lengths=(10_000, 2000)), out=tmp_path, only="length-by-depth")
    cells = [row for row in read_csv_rows(tmp_path / "length-by-depth-s-nq.csv") if row["panel"] == "gold − vanilla"]
    assert [(row["x"], row["y"], row["value"]) for row in cells] == [
        (length, depth, "1.0") for length in ("2000", "10000") for depth in ("0", "0.5")
    ]


def test_run_directories_with_same_name_get_distinct_labels(tmp_path):
    runs = [write_run(tmp_path / parent / "run", generate_method_records()) for parent in "ab"]
    assert [model_results.run for model_results in read_sources([*runs, runs[0]]).model_results] == ["a/run", "b/run"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no such directory"),
        ("words", "not JSON"),
        ("[1]", "not a run directory, a head file or"),
        ('{"cases": []}', "lacks 'model'"),
        (json.dumps(BENCHMARK | {"stages": {"prefill": "slow"}}), "prefill has a value that is not a number"),
        ('{"heads": [[9, 9]], "model": "m", "score": "s", "data": "d", "scores": [[1]]}', "damaged"),
        ('{"heads": [[0, 0]]}', "nothing to draw"),
    ],
)
def test_figures_rejects_invalid_sources(tmp_path, content, message):
    if content:
        (tmp_path / "source").write_text(content)
    with pytest.raises(InputError, match=message):
        figures(tmp_path / "source", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_figures_rejects_invalid_options(tmp_path):
    run = write_run(tmp_path / "run", generate_method_records())
    with pytest.raises(InputError, match="no figure 'pie'"):
        figures(run, only="pie")
    with pytest.raises(InputError, match="Cannot write"):
        figures(run, out=run / "run.json")


def test_figures_and_html_report_do_not_import_torch(tmp_path):
    run = write_run(tmp_path / "run", generate_method_records({"vanilla": 0}))
    script = f"""
import sys
from experiments.cli import main
main(["figures", "--out", {str(tmp_path)!r}, "--only", "head-map,runtime,toy-trajectories"])
main(["report", {str(run)!r}, "--out", {str(tmp_path / "report.html")!r}])
assert "torch" not in sys.modules
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert {"head-map.png", "toy-trajectories.pdf", "report.html"} <= {path.name for path in tmp_path.iterdir()}
    assert any(row["series"] == "in the head set" for row in read_csv_rows(tmp_path / "head-map.csv"))


@pytest.mark.parametrize(("format", "start"), [("svg", b"<?xml"), ("pdf", b"%PDF"), ("png", b"\x89PNG")])
def test_figures_writes_requested_format_and_replaces_only_generated_files(cli, tmp_path, format, start):
    run, out = write_run(tmp_path / "run", generate_method_records({"vanilla": 0})), tmp_path / "out"
    for _ in range(2):
        cli("figures", run, "--out", out, "--format", format)
    assert {path.suffix for path in out.iterdir()} == {".csv", ".txt", f".{format}"}
    assert (out / f"methods-run.{format}").read_bytes().startswith(start)
    for path in sorted(out.iterdir()):
        path.write_bytes(start + b" of the user's")
        with pytest.raises(SystemExit, match="not an earlier output"):
            cli("figures", run, "--out", out, "--format", format)
        assert path.read_bytes().endswith(b"user's")
        path.unlink()


def get_chart_rows(kind, *run_directories):
    charts = build_charts(read_sources(run_directories), [kind])[0]
    return [dict(zip(CSV_COLUMNS, row, strict=True)) for chart in charts for row in chart.iter_csv_rows()]


def test_same_model_name_from_two_owners_gives_two_series(tmp_path):
    records = [*generate_method_records(model="orgA/model"), *generate_method_records(model="orgB/model", items=4)]
    rows = get_chart_rows("overview", write_run(tmp_path / "run", records))
    assert {(row["series"], row["n"]) for row in rows} == {("orgA/model", 6), ("orgB/model", 4)}


def test_figure_values_are_independent_of_labels(tmp_path):
    gains = GAINS | {"recontext R=1": 0.125, "recontext K=16": 0.375}
    records = parse_records([*generate_method_records(gains), *generate_probe_records()], tasks=[{"name": "nq"}])
    write_run(tmp_path / "a" / "run", map(dict, records))
    for record in records:
        record.method = f"<{record.method[::-1]}>"
        if "matched" in record.tags:
            record.tags["matched"] = f"<{record.tags['matched'][::-1]}>"
    write_run(tmp_path / "b" / "run", map(dict, records))
    for kind in ("methods", "controls", "variants", "rounds-and-k", "alignment-by-round", "causal", "head-map"):
        labelled, scrambled = (
            sorted(row["value"] for row in get_chart_rows(kind, tmp_path / name / "run")) for name in "ab"
        )
        assert labelled == scrambled != []


def test_custom_measures_get_default_figures_without_importing_their_code(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    with RunWriter("run", {"probes": ["planted:norms"], "methods": ["planted:longest"]}) as run:
        for item in range(3):
            arrays = {"norm": [item] * (2 + item), "map": [[0, item], [1, 1]], "cube": [[[1, 3]]], "odd": [[1], []]}
            fields = {"metrics": {"size": item}, "arrays": arrays, "axes": {"norm": ["layer"]}}
            run.write([Record("m", "t", str(item), "planted:norms", "probe", **fields)])
            run.write([Record("m", "t", str(item), "planted:longest", metrics={"f1": 0.5})])
    cli("figures", "run", "--format", "svg")
    rows = read_csv_rows(tmp_path / "figures" / "custom-planted-norms-run.csv")
    values = {(row["panel"].split(",")[0], row["x_name"], row["x"], row["y"]): (row["value"], row["n"]) for row in rows}
    assert values["size", "probe", "planted:norms", ""] == values["map", "map_0", "0", "1"] == ("1.0", "3")
    assert (values["norm", "layer", "3", ""], values["cube", "cube_0", "0", "0"]) == (("2.0", "1"), ("2.0", "3"))
    assert rows[0]["source"].endswith("cells: odd")
    assert {row["x"] for row in read_csv_rows(tmp_path / "figures" / "methods-run.csv")} == {"planted:longest"}
    assert (tmp_path / "figures" / "custom-planted-longest-run.svg").exists()
    assert "m, t: probes" in cli("report", "run")
    assert "The probe planted:norms" in cli("report", "run", "--format", "html")
    assert "planted" not in sys.modules
