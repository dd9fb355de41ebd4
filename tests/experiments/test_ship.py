import gzip
import json

import numpy as np
import pytest

from experiments.record import Record
from experiments.ship import main, ship, strip_directories
from experiments.store import RunWriter, read_run
from experiments.summary import summarise
from recontext.errors import InputError
from tests.experiments.run_factories import read_file_bytes
from tests.paper_figs.synthetic_runs import generate_method_records, generate_probe_records, write_run


def test_copy_holds_no_text_and_no_paths(tmp_path):
    model = "/home/secret user/models/Small"
    records = list(generate_method_records({"vanilla": 0, "recontext heads=/secret/h.json K=4": 1}, model=model))
    records[0] |= {"item": "a secret question", "cluster": "secret", "tags": {"title": "secret", "depth": 0.5}}
    records[1] |= {"error": "secret file not found", "metrics": {}, "arrays": {"words": ["secret"]}}
    run = write_run(tmp_path / "run", records, models=[{"model": model}], recipe={"heads": "C:\\secret\\h.json"})
    ship(run, tmp_path / "copy")
    files = read_file_bytes(tmp_path / "copy")
    assert b"secret" not in files["run.json"] + gzip.decompress(files["records.jsonl.gz"])
    (failure,) = summarise(tmp_path / "copy").failures
    assert (failure.model, failure.method, failure.failed) == ("Small", "recontext heads=h.json K=4", 1)


@pytest.mark.parametrize(
    "text", ["HuggingFaceTB/SmolLM2-135M-Instruct", "model org/name", "qr/last/8", "yes / no / so"]
)
def test_strip_directories_keeps_names_that_are_not_paths(text):
    assert strip_directories({text: [text]}) == {text: [text]}


def test_copy_gives_the_same_summary(tmp_path):
    run = write_run(tmp_path / "run", generate_method_records(tasks=("a", "b"), noise=1))
    ship(run, tmp_path / "copy")
    for expected_row, actual_row in zip(summarise(run).rows, summarise(tmp_path / "copy").rows, strict=True):
        assert vars(actual_row) == pytest.approx(vars(expected_row), abs=1e-5)


def test_alignment_is_reduced_to_its_last_layer(tmp_path):
    record = next(generate_probe_records())
    ship(write_run(tmp_path / "run", [record]), tmp_path / "copy")
    arrays = next(read_run(tmp_path / "copy").records())["arrays"]
    assert arrays.pop("embed_mean") == [[0], [0.01], [0.02]]
    assert sorted(arrays) == ["lens_logprob", "null_unembed_first", "unembed_first"]
    for name, table in arrays.items():
        np.testing.assert_allclose(table, record["arrays"][name], atol=5e-4)


def test_copy_is_independent_of_record_order_and_time(tmp_path, monkeypatch):
    records = [*generate_method_records(), *generate_probe_records()]
    main([str(write_run(tmp_path / "a", records)), str(tmp_path / "first")])
    monkeypatch.setattr("time.time", lambda: 1e9)
    ship(write_run(tmp_path / "b", records[::-1]), tmp_path / "second")
    assert read_file_bytes(tmp_path / "first") == read_file_bytes(tmp_path / "second")


def test_ship_rejects_overwriting_a_run_and_missing_shards(tmp_path):
    run, other = (write_run(tmp_path / name, generate_method_records()) for name in "ab")
    with pytest.raises(InputError, match="would replace the run"):
        ship(run, run)
    with pytest.raises(SystemExit, match="holds other records"):
        main([str(run), str(other)])
    (run / "records-0-of-1.jsonl").rename(run / "records-0-of-2.jsonl")
    with pytest.raises(InputError, match="only some"):
        ship(run, tmp_path / "copy")


def test_ship_replaces_only_an_earlier_copy_of_the_same_run(tmp_path):
    records = list(generate_method_records())
    ship(write_run(tmp_path / "early", records[:12]), tmp_path / "copy")
    ship(write_run(tmp_path / "extended", records), tmp_path / "copy")
    before = read_file_bytes(tmp_path / "copy")
    for name, other in (
        ("early", None),
        ("noisy", generate_method_records(noise=1)),
        ("big", generate_method_records(model="Big")),
    ):
        with pytest.raises(InputError, match="holds another run"):
            ship(write_run(tmp_path / name, other) if other else tmp_path / name, tmp_path / "copy")
    assert read_file_bytes(tmp_path / "copy") == before


def test_copy_keeps_record_fields_and_the_unfinished_state(tmp_path):
    arrays = {"arrays": {"norm": [1, 2]}, "axes": {"norm": ["layer"]}}
    record = Record("m", "t", "secret-0", "n", "probe", "mine:norms", {"p": 2}, "left", "secret", revision=1, **arrays)
    with RunWriter(tmp_path / "run", {}, (0, 2)) as run:
        run.plan("m", "t", ["secret-0", "secret-1"], ["n"])
        run.write([record])
    ship(tmp_path / "run", tmp_path / "copy")
    (copy,) = read_run(tmp_path / "copy").records()
    assert all(copy[field] == record[field] for field in ("role", "name", "options", "arm", "arrays", "axes"))
    assert copy.revision == 1
    assert "secret" not in f"{copy} {read_run(tmp_path / 'copy').manifest}"
    assert summarise(tmp_path / "copy").unfinished == "1 of 2 items"


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("mine(/home/ann/h.json)", "mine(h.json)"),
        ("heads:/home/ann/h.json", "heads:h.json"),
        ("mine files=['/home/ann/a', '~/b/c'] K=4", "mine files=['a', 'c'] K=4"),
        ("a=/home/ann/x,b=/home/ann/y", "a=x,b=y"),
        ("run-/home/ann/lr=0.1/model", "run-model"),
        ("file:///home/ann/model", "model"),
        ("/home/ann/model/", "model"),
        (r"\\server\ann\model", "model"),
        ("heads=private/ann/h.json", "heads=h.json"),
        ("mine pattern=/yes/", "mine pattern=/yes/"),
        ("Say /yes/ or /no/.", "Say /yes/ or /no/."),
    ],
)
def test_path_in_a_label_is_reduced_to_its_last_component(tmp_path, label, expected):
    with RunWriter(tmp_path / "run", {}) as writer:
        writer.plan("m", "t", ["q"], [label])
        writer.write([Record("m", "t", "q", label, arm=label, metrics={"f1": 1.0})])
    ship(tmp_path / "run", tmp_path / "copy")
    (copy,) = read_run(tmp_path / "copy").records()
    assert (copy.method, copy.name, copy.arm) == (expected,) * 3
    assert summarise(tmp_path / "copy").complete


def test_wording_is_copied_unchanged(tmp_path):
    wording = {"instruction": "Reply /yes/ or /yes/no/maybe.", "reply": "/yes/"}
    settings = {"tasks": [{"name": "nq", "wording": wording}], "default_wording": wording}
    ship(write_run(tmp_path / "run", generate_method_records(), **settings), tmp_path / "copy")
    assert json.loads((tmp_path / "copy" / "run.json").read_text())["settings"] == settings


def test_small_metric_keeps_six_significant_digits(tmp_path):
    def ship_value(name, value, destination):
        record = next(generate_method_records()) | {"metrics": {"gap": value}}
        ship(write_run(tmp_path / name, [record]), tmp_path / destination)
        return next(read_run(tmp_path / destination).records()).metrics["gap"]

    assert ship_value("small", 3.14159265e-8, "copy") == 3.14159e-8
    with pytest.raises(InputError, match="holds another run"):
        ship_value("other", 5e-8, "copy")
    assert ship_value("rounded", 0.012346, "rounded-copy") == 0.012346
    assert ship_value("precise", 0.01234567, "rounded-copy") == 0.0123457
