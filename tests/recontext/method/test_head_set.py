"""Head files, bundled head sets, and profiling on first use."""

import json
from dataclasses import replace

import numpy as np
import pytest

from recontext import Backbone, HeadSet, InputError, Recipe
from recontext.engine.model.spec import ModelSpec
from recontext.method.head_profiling import select_top_heads
from recontext.method.head_set import BUNDLED_HEAD_SET_DIRECTORY
from tests.helpers.tiny_models import HEADS, build_model, build_tokenizer, get_backbone, make_item


def test_model_without_a_head_set_is_profiled_once_and_without_user_hooks(capsys):
    first, second = (Backbone(build_model(seed=11), build_tokenizer()) for _ in range(2))
    with first.hooks(fwd_hooks=[("hook_embed", lambda embedding, hook: 1 / 0)]):
        profiled = first.head_set
    assert "Profiling" in capsys.readouterr().err
    initial_count = second.token_layer_count
    assert second.head_set == profiled
    assert second.token_layer_count == initial_count
    assert second.read(make_item().context).ask("Who?", Recipe.focused(), 2).rounds[0].evidence


@pytest.mark.parametrize(
    ("name", "best_head"),
    [("Qwen/Qwen3-4B", (20, 15)), ("Qwen/Qwen3-8B", (21, 31)), ("meta-llama/Llama-3.1-8B-Instruct", (17, 24))],
)
def test_paper_head_sets_match_by_model_name(name, best_head):
    heads = Backbone(build_model(), build_tokenizer(), ModelSpec(name)).head_set.heads
    assert len(set(heads)) == 16
    assert heads[0] == best_head


@pytest.mark.parametrize("path", sorted(BUNDLED_HEAD_SET_DIRECTORY.glob("*.json")), ids=lambda path: path.stem)
def test_bundled_head_set_is_consistent_with_its_scores(path):
    head_set = HeadSet.load(path)
    assert len(head_set.heads) == 16
    assert head_set.model.endswith(path.stem)
    if head_set.scores:  # The paper's sets have no scores.
        assert head_set.fingerprint
        assert head_set.heads == select_top_heads(np.array(head_set.scores))


def test_format_1_head_file_round_trips_every_field(tmp_path):
    content = {"format": 1, "model": "m", "heads": [[1, 2]], "score": "qr/last", "data": "d", "seed": 3}
    content |= {"fingerprint": "ab", "scores": [[0.5]], "details": {"items": 1}}
    content["focused"] = {"attention": [[[1, 2], [3, 4]]], "text": {"bm25": 0.5}, "items": 1, "without": {}}
    (tmp_path / "old.json").write_text(json.dumps(content), encoding="utf-16")
    HeadSet.load(tmp_path / "old.json").save(tmp_path / "new.json")
    assert json.loads((tmp_path / "new.json").read_text()) == content


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[1, 2]", "not a head file"),
        ("{", "not a head file"),
        ('{"format": 1}', "model: Field required"),
        ('{"format": 2}', "later release"),
        ('{"format": 1, "model": "m", "heads": [[1, 2], [1, 2]], "score": "s", "data": "d"}', "twice: 1-2"),
    ],
)
def test_load_rejects_an_invalid_head_file(tmp_path, text, message):
    (tmp_path / "heads.json").write_text(text)
    with pytest.raises(InputError, match=message):
        HeadSet.load(tmp_path / "heads.json")


@pytest.mark.parametrize("make_recipe", [Recipe, Recipe.focused], ids=["paper", "focused"])
def test_replay_rejects_a_head_set_for_other_weights(make_recipe):
    backbone = get_backbone()
    document = backbone.read("A note.")
    head_set = HeadSet("elsewhere", HEADS, "qr", "d", fingerprint=backbone.fingerprint)
    assert document.replay("What?", make_recipe(heads=head_set))[0].evidence
    with pytest.raises(InputError, match="made for the weights of elsewhere"):
        document.replay("What?", make_recipe(heads=replace(head_set, fingerprint="0")))
