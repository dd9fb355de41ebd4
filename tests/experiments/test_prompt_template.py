"""The default wording and the paper's, and whether a reply starts with its answer."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from experiments.execution.job import build_wording
from experiments.plan.plan import Plan
from experiments.scoring import starts_with_answer
from experiments.summary import summarise
from recontext import Document, InputError, Recipe, Wording
from recontext.engine.forward.generation_state import GenerationState
from recontext.text.item import Item
from tests.experiments.reference_generation import ITEM, run_methods
from tests.experiments.run_factories import read_metrics
from tests.helpers import tiny_models

CHOICE_ITEM = Item("id", "", "Who?\nA. Hugo\nB. Greta", ("B",), kind="choice")


@pytest.mark.parametrize(
    ("output", "item", "expected"),
    [
        ("The Oslo harbour, at dawn.", ITEM, 1),
        ("oslo harbour", replace(ITEM, scoring="helmet"), 1),
        ("It was in Oslo harbour.", ITEM, 0),
        ("Oslo, or rather Oslo harbour", ITEM, 0),
        ("Answer: Oslo harbour", ITEM, 0),
        ("Oslo", ITEM, None),
        ("", ITEM, None),
        ("北京的港口", replace(ITEM, answers=("北京",)), 1),
        ("B. Greta", CHOICE_ITEM, 1),
        ("I think the answer is B.", CHOICE_ITEM, 0),
        ("A", CHOICE_ITEM, None),
    ],
)
def test_starts_with_answer_applies_only_to_correct_replies(output, item, expected):
    assert starts_with_answer(output, item) == expected


def build_scripted_backbone(reply_text, monkeypatch):
    """Build a backbone that generates `reply_text` repeatedly, whatever the prompt."""
    backbone = tiny_models.build_backbone()
    reply_ids = tiny_models.build_tokenizer().encode(reply_text, add_special_tokens=False)
    append_token = GenerationState.append_token

    def append_scripted_token(reply, _):
        return append_token(reply, reply_ids[len(reply.ids) % len(reply_ids)])

    monkeypatch.setattr(GenerationState, "append_token", append_scripted_token)
    return backbone


def test_quoted_reply_stops_at_closing_mark(monkeypatch):
    backbone = build_scripted_backbone('Oslo harbour". And so on', monkeypatch)
    measurement = run_methods(backbone, "vanilla", item=replace(ITEM, max_new_tokens=30))["vanilla"]
    assert measurement.output == "Oslo harbour"
    assert [measurement.metrics[name] for name in ("exact_match", "starts_with_answer", "cut_off")] == [1, 1, 0]
    for wording, is_quoted in ((None, True), (Wording.named("paper"), False), (Wording(reply="It is “"), False)):
        result = Document(backbone, "A note.", wording).ask("Where?", Recipe(rounds=0), 30)
        assert (result.answer == "Oslo harbour", result.cut_off) == (is_quoted, not is_quoted)


@pytest.mark.parametrize(
    ("plan", "expected_replies"),
    [
        (Plan(), [None]),
        (Plan(wording="paper"), ["Answer:"]),
        (Plan(wording={"reply": ["A:", "B:"]}), ["A:", "B:"]),
        (Plan(wording="paper", tasks=[{"wording": {"reply": "A:"}}]), ["A:"]),
        (Plan(wording="quoted", tasks=[{"wording": "paper"}]), ["Answer:"]),
        (Plan(wording={"reply": "A:"}, tasks=[{"wording": "paper"}]), ["Answer:"]),
        (Plan(tasks=[{"wording": {"reply": "A:"}}]).replace_wording("paper"), ["Answer:"]),
    ],
)
def test_plan_resolves_wording_by_precedence(plan, expected_replies):
    jobs = replace(plan, methods=["vanilla"]).build_jobs()
    assert [job.wording.get("reply") for job in jobs] == expected_replies


def test_build_wording_omits_default_question_suffix_for_choices():
    assert build_wording(ITEM) == Wording() and build_wording(CHOICE_ITEM).question_suffix == ""
    assert build_wording(CHOICE_ITEM, {"question_suffix": " Mine."}).question_suffix == " Mine."


def test_plan_rejects_unknown_wording():
    with pytest.raises(InputError, match="no wording 'terse'"):
        Plan(methods=["vanilla"], wording="terse").build_jobs()


@pytest.mark.parametrize("command", [["eval", "--methods", "vanilla", "--out"], ["heads", "--size", 2, "--run"]])
def test_resumed_run_retains_its_default_wording(cli, tiny_model_directory, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    is_eval = command[0] == "eval"

    def run_command(run_directory, limit, *extra_flags):
        output_flags = ["--max-new-tokens", 1] if is_eval else ["--out", f"{run_directory}.json"]
        data_flags = ["--data", "builtin:needle", "--length", 100, "--limit", limit]
        cli(*command, run_directory, *output_flags, "--model", tiny_model_directory, *data_flags, *extra_flags)

    # Simulate a run from a release whose default was the paper's wording.
    run_command("old", 2, "--wording", "paper")
    manifest_path = Path("old/run.json")
    manifest = json.loads(manifest_path.read_text())
    if is_eval:
        manifest["settings"]["default_wording"] = Wording.named("paper").to_dict()
        manifest["settings"]["tasks"][0]["wording"] = {}
    else:
        manifest["settings"].pop("default_wording", None)
    manifest_path.write_text(json.dumps(manifest))

    if is_eval:
        run_command("paper", 2, "--wording", "paper")
        run_command("new", 2)
        assert read_metrics("old") == read_metrics("paper") != read_metrics("new")
        assert summarise("old", "paper").rows
        with pytest.raises(InputError, match=r"wording\.question_suffix"):
            summarise("old", "new")

    run_command("old", 3)  # extends the run
    run_command("old", 3)  # resumes it from the updated manifest
    assert json.loads(manifest_path.read_text())["pinned"]["task needle"]["wording"]["reply"] == "Answer:"
    with pytest.raises(SystemExit, match=r"different run.*wording\.question_suffix"):
        run_command("old", 3, "--wording", "quoted")
