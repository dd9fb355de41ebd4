from dataclasses import astuple

import pytest

from experiments.storage.pins import PinKey, PinKind, Pins

MODEL = {"weights": "a1", "dtype": "float32"}


@pytest.mark.parametrize("task", ["nq", "nq length=1000", "open / closed"])
@pytest.mark.parametrize("label", ["recontext R=3", "mine sep=a / b"])
def test_keys_are_restored_from_their_stored_text(task, label):
    keys = [
        PinKey.build(PinKind.DATA, task=task),
        PinKey.build(PinKind.TASK, task=task),
        PinKey.build(PinKind.OPTIONS, task=task, label=label),
        PinKey.build(PinKind.HEADS, model="org/m", task=task, label=label),
        PinKey.build(PinKind.MODEL, model="org/m"),
        PinKey.build(PinKind.DEFAULTS),
    ]
    texts = [f"data {task}", f"task {task}", f"options {task} / {label}", f"heads org/m / {task} / {label}"]
    stored = {text: {"match": "focused"} for text in [*texts, "model org/m", "defaults"]}
    pins = Pins.model_validate(stored)
    assert list(map(astuple, pins.root)) == list(map(astuple, keys))
    assert list(pins.to_json().items()) == list(stored.items())
    assert pins.get_options(task) == {label: {"match": "focused"}}
    assert pins.get_matched_labels() == {label: "focused"}


@pytest.mark.parametrize("text", ["data_hash", "revision", "options only", "defaults old", ""])
def test_user_defined_key_has_no_kind(text):
    assert astuple(PinKey.parse(text)) == (text, None, None, None, None)


@pytest.mark.parametrize(
    ("key", "value", "path", "is_incompatible"),
    [
        ("data nq", "other", "data nq", True),
        ("data_hash", "other", "data_hash", True),
        ("task nq", {"seed": 1}, "task nq.seed", True),
        ("model m", MODEL | {"weights": "b2"}, "model m.weights", True),
        ("model m", MODEL | {"dtype": "bfloat16"}, "model m.dtype", False),
        ("options nq / mine", {"top_k": 2}, "options nq / mine.top_k", False),
    ],
)
def test_conflict_is_incompatible_for_other_items_or_another_model(key, value, path, is_incompatible):
    stored = {"data nq": "d", "data_hash": "d", "task nq": {"seed": 0}, "model m": MODEL}
    stored["options nq / mine"] = {"top_k": 8}
    pins, other = Pins.model_validate(stored), Pins.model_validate(stored | {key: value})
    (conflict,) = pins.find_conflicts(other)
    assert (conflict.key, conflict.is_incompatible) == (path, is_incompatible)
    assert pins.contradicts(other)


def test_value_that_only_one_run_pins_is_no_conflict():
    pins = Pins.model_validate({"task nq": {"seed": 0}})
    other = Pins.model_validate({"task nq": {"seed": 0, "pack": True}, "model m": MODEL})
    assert pins.find_conflicts(other) == []
    assert not pins.contradicts(other)


def test_provenance_requires_the_same_data_and_model_label():
    pins = Pins.model_validate({"data nq": "d", "task nq": {}, "model m": MODEL})
    provenance = pins.export_provenance()
    assert provenance == {"data nq": "d", "model m": MODEL}
    assert pins.matches_provenance(provenance | {"model m": {"fingerprint": "f"}})
    for other in (provenance | {"data nq": "other"}, provenance | {"model other": MODEL}, {}, None):
        assert not pins.matches_provenance(other)
