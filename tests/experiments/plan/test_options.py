"""Every option is either applied or rejected, and an explicit flag overrides a TOML file."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from experiments.measuring import measure_items
from experiments.methods import embedding, reranker
from experiments.plan.catalogue import METHODS, PROBES, build_measures
from experiments.plan.plan import Plan
from experiments.plan.recipe_options import RECIPE_KEYS
from experiments.record import to_json_value
from paper_figs.metric_names import COST_METRICS
from recontext import Document, InputError
from tests.experiments.run_factories import read_records
from tests.helpers import tiny_models

ITEM = replace(tiny_models.make_item("twohop", length=330), max_new_tokens=3, stop_at_newline=False)
CHAIN_ITEM = tiny_models.make_item("twohop", index=1, length=600)
"""For `second_hop`, which skips `ITEM` because its gold sentences share a passage."""
NON_DEFAULT_VALUES = {
    "rounds": 3,
    "top_k": 1,
    "top_p": 0.01,
    "cue": "question",
    "cue_window": 1,
    "decay": 9.0,
    "heads": "2-2",
    "source": "prompt",
    "backfill": True,
    "span_tokens": 4,
    "pool_tokens": 30,
    "order": "best_last",
    "replay": "cached",
    "replay_labels": False,
    "readout_compression": 64,
    "pool_from": "gold",
    "without": "words",
    "both_cues": True,
    "bridge": True,
    "sentences": 1,
    "generate": False,
    "evidence_only": True,
    "alone": True,
    "match": "few",
    "shortlist": 1,
    "reranker": "reversed",
    "arms": ["recontext"],
    "copies": 2,
    "answer_tokens": 1,
    "blocked": 3,
    "blocking": False,
    "causal": False,
    "distractors": [2],
    "controls": ["masked"],
    "bias": 1.0,
    "tau": 0.5,
    "boost": 9.0,
    "max_positions": 3,
    "keep": 0.8,
    "chunk_tokens": 50,
    "threshold": 0.95,
    "repeats": 2,
    "note_tokens": 60,
    "field_tokens": 6,
    "embedder": "reversed",
    "retriever": "embedding",
}
"""For each option of any measure, a value that is not its default."""
VALUE_OVERRIDES = {
    ("focused", "order"): "document",
    ("amem", "top_k"): 4,
    ("theorem", "arms"): ["gold"],
    ("mechanism", "arms"): ["text"],
    ("rerank", "order"): "document",
    ("embedding", "order"): "document",
    ("retrieve_rerank", "alone"): False,
    ("gold", "match"): "recontext",
}
BASE_OPTIONS = {
    "dysco": {"decay": 3.0},
    "focused": {"top_k": 4},
    "recall": {"top_k": 40},
    "mechanism": {"arms": ["cached"]},
    "rerank": {"top_k": 4},
    "embedding": {"top_k": 4},
    "retrieve_rerank": {"top_k": 4},
    "amem": {"note_tokens": 30, "top_k": 2, "field_tokens": 2},
}
MEASURE_CLASSES = METHODS | PROBES


@pytest.fixture(autouse=True)
def _byte_count_encoders(monkeypatch):
    class ByteCountEncoder:
        def __init__(self, name):
            self.part = slice(None, 12) if name == "reversed" else slice(None)

        def encode(self, texts, **_):
            if not isinstance(texts, str):
                return np.array([self.encode(text) for text in texts])
            counts = np.bincount(list(texts.encode()[self.part]), minlength=256)
            return counts / np.linalg.norm(counts)

        def score_texts(self, question, texts, **_):
            return self.encode(texts) @ self.encode(question)

    monkeypatch.setattr(embedding, "load_embedder", ByteCountEncoder)
    monkeypatch.setattr(reranker, "load_cross_encoder", ByteCountEncoder)
    monkeypatch.setattr(reranker.Reranker, "check_question", lambda *_: None)


@cache
def compute_results(name, changes="{}"):
    """Return the record contents of the measure `name` with the JSON options `changes`, without options and time."""
    entry = {"name": name, "label": "it"} | BASE_OPTIONS.get(name, {}) | json.loads(changes)
    match_targets = (
        [{"name": "recontext", "label": "few", "top_k": 1}]
        if "match" in MEASURE_CLASSES[name].list_option_fields()
        else []
    )
    measures = build_measures([entry, *match_targets]) if name in METHODS else build_measures(probes=[entry])
    results = []
    item = CHAIN_ITEM if name == "second_hop" else ITEM
    for record in measure_items(Document(tiny_models.get_backbone(), item.context), [item], measures):
        assert not record.failed, record.error
        metrics = {key: value and round(value, 4) for key, value in record.metrics.items() if key not in COST_METRICS}
        results.append(to_json_value([metrics, record.arrays, record.output, record.evidence]))
    return results


def list_options(name):
    return list(dict.fromkeys([*MEASURE_CLASSES[name].list_option_fields(), *MEASURE_CLASSES[name].recipe_options]))


@pytest.mark.parametrize(
    ("name", "option"), [(name, option) for name in MEASURE_CLASSES for option in list_options(name)]
)
def test_option_changes_records_or_is_rejected(name, option, tmp_path):
    value = VALUE_OVERRIDES.get((name, option), NON_DEFAULT_VALUES[option])
    base_options = {}
    if name == "causal" and option not in ("arms", "blocking", "heads", "pool_tokens"):
        with pytest.raises(InputError, match=f"does not use {option}"):
            compute_results(name, json.dumps({option: value}))
        base_options = {"arms": ["recontext"]}
    if (name, option) == ("retrieve_rerank", "embedder"):
        with pytest.raises(InputError, match="does not use embedder"):
            compute_results(name, json.dumps({option: value}))
        base_options = {"retriever": "embedding"}
    if option == "bridge":
        base_options = {"rounds": 2}
    results = compute_results(name, json.dumps(base_options | {option: value}))
    if option == "replay_labels":  # The item is plain text, which has no labels.
        assert results == compute_results(name, json.dumps(base_options))
    else:
        assert results != compute_results(name, json.dumps(base_options))


@pytest.mark.parametrize("name", MEASURE_CLASSES)
def test_recipe_flag_is_applied_or_rejected(name):
    plan = Plan(methods=[name]) if name in METHODS else Plan(probes=[name])
    applied = set()
    for option in RECIPE_KEYS:
        value = NON_DEFAULT_VALUES[option]
        required_options = {"rounds": 2} if option == "bridge" else {}
        try:
            (job,) = plan.apply_overrides({}, {}, {option: value, **required_options}).build_jobs()
        except InputError as error:
            assert f"{option} would change nothing" in str(error)
        else:
            assert job.series[0].options[option] == ([[2, 2]] if option == "heads" else value)
            applied.add(option)
    expected = {"random": set(RECIPE_KEYS) - {"without", "both_cues", "bridge"}, "causal": {"heads", "pool_tokens"}}
    assert applied == expected.get("random" if name == "bm25" else name, set(MEASURE_CLASSES[name].recipe_options))


@pytest.mark.parametrize(
    ("method", "recipe", "message"),
    [
        ({"name": "recontxt"}, {}, "no method 'recontxt'"),
        ({"name": "recontext", "round": 2}, {}, "no option 'round'"),
        ({"name": "recontext", "rounds": "two"}, {}, "rounds: Input should be a valid integer"),
        ({"name": "recontext", "rounds": True}, {}, "rounds: write a number"),
        ({"name": "recontext", "cue": "question", "decay": 0.5}, {}, "does not use decay"),
        ({"name": "attnsharp", "tau": 0}, {}, "tau must be above 0"),
        ({"name": "attnsharp", "tau": float("inf")}, {}, "tau: write a finite number"),
        ({"name": "reread", "repeats": -1}, {}, "repeats must be"),
        ({"name": "focused", "decay": 0.5}, {}, "no option 'decay'"),
        ({"name": "focused", "without": "verbs"}, {}, "no part 'verbs'"),
        ({"name": "bm25", "match": "focused"}, {}, "cannot match 'focused'"),
        ({"rounds": 1}, {}, "needs a name"),
        ("focused", {"top_k": 1}, "top_k would change nothing in focused"),
        ("recontext", {"topk": 1}, "no option 'topk'"),
    ],
)
def test_build_measures_rejects_invalid_options(method, recipe, message):
    with pytest.raises(InputError, match=message):
        build_measures([method], recipe=recipe)


def test_flags_at_default_values_override_toml(cli, tiny_model_directory, tmp_path):
    (tmp_path / "flags.toml").write_text(
        """
        seed = 3
        models = [{ model = "m", dtype = "float16", thinking = true }]
        methods = [{ name = "recontext", rounds = [1, 3], backfill = true }, "focused"]
        recipe = { top_k = 4 }
        tasks = [{ data = "builtin:needle", limit = 2, length = 120, skip = 1, shuffle = true, recipe = { top_k = 5 } }]
        """
    )
    flags = "--seed 0 --skip 0 --no-shuffle --dtype auto --no-thinking --rounds 2 --top-k 8 --no-backfill"
    cli("eval", tmp_path / "flags.toml", "--model", tiny_model_directory, *flags.split(), "--out", tmp_path / "run")
    records = read_records(tmp_path / "run")
    assert [(record.model, record.item) for record in records] == [
        (tiny_model_directory, f"needle-0-{i // 2}") for i in range(4)
    ]
    assert {record.method for record in records} == {"recontext R=2 backfill=False", "focused"}
    assert {(record.options["rounds"], record.options["top_k"], len(record.evidence)) for record in records} == {
        (2, 8, 2)
    }
    settings = json.loads((tmp_path / "run" / "run.json").read_text())["settings"]
    assert (settings["seed"], settings["models"][0]["dtype"], settings["tasks"][0]["shuffle"]) == (0, "auto", False)


def test_shared_recipe_preserves_focused_top_k_and_drops_unused_options():
    plan = Plan(methods=["recontext", "focused"], recipe={"top_k": 4, "span_tokens": 50})
    recontext, focused = plan.build_jobs()[0].series
    assert (recontext.options["top_k"], focused.options["top_k"], focused.options["span_tokens"]) == (4, 2, 50)
    assert plan.replace_methods(["focused"]).build_settings()["recipe"] == {"span_tokens": 50}


def test_probe_options_are_swept_but_arms_are_not():
    (job,) = Plan(probes=[{"name": "alignment", "arms": ["gold", "random"], "rounds": [1, 3]}]).build_jobs()
    assert [(series.label, series.arm, series.options["rounds"]) for series in job.series] == [
        (f"alignment R={rounds} {arm}", arm, rounds) for rounds in (1, 3) for arm in ("gold", "random")
    ]


@pytest.mark.parametrize("command", ["probe", "heads"])
def test_probe_and_heads_reject_scoring_flag(cli, tmp_path, command):
    with pytest.raises(SystemExit, match="would change nothing"):
        cli(command, "--scoring", "helmet", "--out", tmp_path / "out")
