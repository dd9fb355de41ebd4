"""The hooks through which the runner resumes a `Measure`: their defaults, and their overrides in `Replays`."""

from dataclasses import replace

from experiments.methods.replays import Arm, Replays
from experiments.plan.catalogue import build_measures
from recontext import Document, Recipe
from tests.experiments.reference_generation import ITEM
from tests.helpers import tiny_models


def test_default_hooks_leave_measure_unchanged():
    (measure,) = build_measures(["reread"])
    assert measure.exclude_labels(["reread"]) is measure
    assert measure.adopt_stored_options({"recontext": {"name": "recontext", "top_k": 1}}) is measure
    assert measure.attach_stored_evidence({"recontext": {ITEM.id: [[[0, 5]]]}}) is measure
    assert measure.get_matched_labels() == {}


def test_list_prefill_labels_omits_skipped_arms_and_methods_with_separate_prefill():
    measures = build_measures(["vanilla", "gold", "closed_book", "reread", "dac"])
    assert [measure.list_prefill_labels(ITEM) for measure in measures] == [["vanilla", "gold"], ["reread"], []]
    assert measures[0].list_prefill_labels(replace(ITEM, evidence=())) == ["vanilla"]


def test_exclude_labels_removes_arms():
    (measure,) = build_measures(["vanilla", "recontext", "random"])
    assert measure.exclude_labels(["recontext"]).labels == ["vanilla", "random"]


def test_get_matched_labels_omits_control_whose_options_are_not_validated():
    (declared,) = build_measures(["random", "gold"])
    assert declared.get_matched_labels() == {"random": "recontext"}
    control = Arm("control", control="random", matched="method")
    assert Replays([control]).get_matched_labels() == {}
    assert Replays([Arm("method"), control]).get_matched_labels() == {"control": "method"}


def test_adopt_stored_options_rebuilds_control_recipe():
    (stored_measure,) = build_measures([{"name": "recontext", "top_k": 3, "label": "recontext"}])
    stored = {"recontext": {"name": "recontext", **stored_measure.series[0].options}}
    (measure,) = build_measures(["random"])
    assert measure.adopt_stored_options(stored).list_recipes() == [Recipe(top_k=3)] != measure.list_recipes()


def test_attach_stored_evidence_sets_control_budget():
    document = Document(tiny_models.get_backbone(), ITEM.context)
    (gold,) = ITEM.evidence
    (measure,) = build_measures(["bm25"])
    (selected,) = measure(document, ITEM)
    (reused,) = measure.attach_stored_evidence({"recontext": {ITEM.id: [[[gold.start, gold.end]]]}})(document, ITEM)
    stored_tokens = document.prompt.count_replay_tokens([gold])
    assert 0 < reused.metrics["replay_tokens"] <= stored_tokens < selected.metrics["replay_tokens"]
