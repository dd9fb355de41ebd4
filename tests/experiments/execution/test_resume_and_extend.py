"""Resuming rejects a change to what the stored results depend on. Other changes extend the run."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from experiments.store import read_run
from experiments.summary import summarise
from paper_figs.metric_names import DEPTH_RECALL_METRICS
from recontext import Backbone, HeadSet
from recontext.engine.context import Context
from tests.experiments.run_factories import read_file_bytes, read_metrics, read_records, write_questions
from tests.helpers import tiny_models

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "resumable_v1"
SMALL_TASK = ["--data", "builtin:needle", "--length", 120, "--max-new-tokens", 2]


@pytest.fixture
def evaluate(cli, tiny_model_directory, tmp_path, monkeypatch):
    """Return a function that runs `eval` into the directory `run`, on a copy of the tiny model in `tiny`."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_model_directory, "tiny")

    def run_eval(*arguments, methods="vanilla", limit=2, model="tiny", dtype="float32", out="run"):
        flags = ["--methods", methods, "--limit", limit, "--model", model, "--dtype", dtype, "--out", out]
        return cli("eval", *flags, *(arguments if "--data" in arguments else [*SMALL_TASK, *arguments]))

    return run_eval


def is_complete():
    return summarise("run").complete


def write_head_file(path, heads):
    HeadSet("tiny", heads, "qr", "none").save(path)
    return path


def merge_adapter():
    model = tiny_models.build_model()
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.q_proj.weight *= 1.2
            layer.self_attn.v_proj.weight *= 1.2
    model.save_pretrained("tiny")


def change_template():
    path = Path("tiny/chat_template.jinja")
    path.write_text(path.read_text().replace("Be brief", "Be kind"))


@pytest.mark.parametrize("limit", [2, 3], ids=["finished", "pending"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (merge_adapter, "model tiny.weights"),
        (change_template, "model tiny.template"),
        (lambda: write_head_file("heads.json", [(2, 2)]), "recontext.heads"),
    ],
)
def test_resume_rejects_changed_model_or_head_file(evaluate, change, cause, limit):
    arguments = ["--heads", write_head_file("heads.json", tiny_models.HEADS)]
    evaluate(*arguments, methods="recontext")
    before = read_file_bytes(Path("run"))
    change()
    with pytest.raises(SystemExit, match=f"different run: .*{cause}"):
        evaluate(*arguments, methods="recontext", limit=limit)
    assert read_file_bytes(Path("run")) == before


def test_resume_rejects_changed_pinned_setting(evaluate):
    evaluate(methods="recontext")
    before = read_file_bytes(Path("run"))
    shutil.copytree("tiny", "other")
    for cause, arguments, options in [
        ("recontext.top_k was 8, and is now 2", ["--top-k", 2], {}),
        ("needle.length was 120, and is now 150", ["--data", "builtin:needle", "--length", 150], {}),
        ("needle.scoring", ["--scoring", "helmet"], {}),
        ("tiny.dtype", [], {"dtype": "bfloat16"}),
        ("results for the model tiny", [], {"model": "other"}),
        ("1 of them are now left out", [], {"limit": 1}),
        ("1 of them are now left out", ["--skip", 1], {}),
    ]:
        with pytest.raises(SystemExit, match=f"different run: .*{cause}"):
            evaluate(*arguments, methods="recontext", **options)
    assert read_file_bytes(Path("run")) == before


def test_resume_rejects_changed_wording(cli, evaluate):
    plan = 'models = ["tiny"]\nmethods = ["vanilla"]\ntasks = [{{ limit = 1, length = 120 }}]\nwording.reply = "{}"'
    Path("plan.toml").write_text(plan.format("Answer:"))
    cli("eval", "plan.toml", "--out", "run")
    Path("plan.toml").write_text(plan.format("It is"))
    with pytest.raises(SystemExit, match=r"different run: task builtin\.wording\.reply"):
        cli("eval", "plan.toml", "--out", "run")


def test_run_extends_by_questions_and_methods_and_keeps_its_records(evaluate):
    evaluate(methods="vanilla,random")
    first = Path("run/records-0-of-1.jsonl").read_text()
    evaluate(methods="vanilla,random,reread,gold", limit=4)
    evaluate(methods="recontext", limit=4)
    evaluate(methods="vanilla,random,reread,gold,recontext", limit=4, out="clean")
    extended = Path("run/records-0-of-1.jsonl").read_text()
    assert extended.startswith(first) and extended.count("\n") == 20 and is_complete()
    assert read_metrics("run") == pytest.approx(read_metrics("clean"), abs=1e-4)
    settings = read_run("run").manifest.settings
    assert (len(settings["methods"]), settings["tasks"][0]["limit"]) == (5, 4)


@pytest.mark.parametrize("selector", ["recontext", "focused"])
def test_added_control_reuses_the_stored_evidence_of_its_method(evaluate, monkeypatch, selector):
    heads, methods = ["--heads", write_head_file("heads.json", tiny_models.HEADS)], f"vanilla,{selector},random,bm25"
    evaluate(*heads, methods=methods, out="clean")
    evaluate(*heads, methods=f"vanilla,{selector}")
    replies, generate_replies = [], Context.generate_replies

    def record_replies(*arguments):
        replies.extend(arguments[2])
        return generate_replies(*arguments)

    def reject_readout(context, suffixes, *arguments):
        assert not suffixes, "the method selected its evidence again"
        return []

    monkeypatch.setattr(Context, "read_attention", reject_readout)
    monkeypatch.setattr(Context, "generate_replies", record_replies)
    evaluate(*heads, methods=methods)
    assert read_metrics("run") == pytest.approx(read_metrics("clean"), abs=1e-4) and is_complete()
    assert sum(reply.max_new_tokens > 0 for reply in replies) == 2 * 2


@pytest.mark.parametrize("method", ["recontext", "focused"])
def test_control_matches_the_stored_options_of_an_unlisted_method(evaluate, method):
    options = ["--top-k", 1, "--rounds", 1, "--heads", "0-1,1-0"]
    evaluate(*options, methods=method)
    evaluate(methods="random", limit=3)
    evaluate(*options, methods=f"{method},random", limit=3, out="clean")
    assert read_metrics("run", "random") == pytest.approx(read_metrics("clean", "random"), abs=1e-4)
    assert {(record.options["match"], record.options["top_k"]) for record in read_records("run")[2:]} == {(method, 1)}


@pytest.mark.parametrize(("first", "second"), [("random", "recontext"), ("recontext", "random")])
def test_control_and_its_method_cannot_have_different_options(evaluate, first, second):
    evaluate("--top-k", 3, methods=first)
    before = read_file_bytes(Path("run"))
    with pytest.raises(SystemExit, match=r"random matches recontext with top_k=\d, but .* has top_k=\d"):
        evaluate("--top-k", 1, methods=second)
    assert read_file_bytes(Path("run")) == before


def test_control_keeps_its_match_when_focused_is_added(evaluate):
    evaluate(methods="recontext,random")
    evaluate(methods="recontext,random,focused", limit=3)
    assert [record.options["match"] for record in read_records("run") if record.name == "random"] == ["recontext"] * 3


def test_packed_run_extends_by_methods_but_not_by_questions(evaluate):
    packed = ["--data", "builtin:needle", "--pack", "--length", 900, "--max-new-tokens", 1]
    evaluate(*packed)
    evaluate(*packed, methods="vanilla,gold")
    assert len(read_records("run")) == 4 and len({record.document for record in read_records("run")}) == 1
    with pytest.raises(SystemExit, match=r"needle\.limit was 2"):
        evaluate(*packed, limit=3)


def test_run_extends_per_cluster_limit_unless_packed(evaluate):
    rows = [
        {"question": f"Who rang bell {i}?", "answer": "Greta", "cluster": i % 2}
        | {"ctxs": [{"text": f"Greta rang bell {i}.", "has_answer": True}]}
        for i in range(6)
    ]
    Path("set.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = ["--data", "set.jsonl", "--max-new-tokens", 1, "--per-cluster"]
    for per_cluster in (1, 2):
        evaluate(*data, per_cluster, limit=9)
        assert len(read_records("run")) == 2 * per_cluster and is_complete()
    packed = ["--pack", "--length", 50]
    evaluate(*data, 1, *packed, limit=9, out="packed")
    with pytest.raises(SystemExit, match="per_cluster was 1"):
        evaluate(*data, 2, *packed, limit=9, out="packed")


def test_mistyped_model_can_be_corrected(evaluate):
    Path("tinny").mkdir()
    with pytest.raises(SystemExit, match="tinny"):
        evaluate(model="tinny", limit=5)
    assert not is_complete()
    evaluate()
    assert {record.model for record in read_records("run")} == {"tiny"} and is_complete()


def test_mistyped_second_model_can_be_corrected(cli, evaluate):
    plan = 'models = ["tiny", "{}"]\nmethods = ["vanilla"]\ntasks = [{{ limit = 1, length = 120 }}]'
    Path("othr").mkdir()
    shutil.copytree("tiny", "other")
    Path("plan.toml").write_text(plan.format("othr"))
    with pytest.raises(SystemExit, match="othr"):
        cli("eval", "plan.toml", "--out", "run")
    assert not is_complete()
    Path("plan.toml").write_text(plan.format("other"))
    cli("eval", "plan.toml", "--out", "run")
    assert len(read_records("run")) == 2 and is_complete()


@pytest.mark.parametrize("first", ["float32", "bfloat16"])
def test_auto_dtype_resumes_in_the_dtype_of_the_run(evaluate, monkeypatch, first):
    evaluate(dtype=first)
    loaded_dtypes, load = [], Backbone.load
    monkeypatch.setattr(Backbone, "load", lambda **spec: loaded_dtypes.append(spec["dtype"]) or load(**spec))
    evaluate(dtype="auto", limit=3)
    assert loaded_dtypes == [first] and len(read_records("run")) == 3


def test_tasks_can_have_different_heads(cli, evaluate):
    Path("plan.toml").write_text(
        """
        models = ["tiny"]
        methods = ["recontext"]
        probes = ["concentration"]
        tasks = [
            { data = "builtin:needle", limit = 1, length = 120, recipe = { heads = "0-1" } },
            { data = "builtin:twohop", limit = 1, length = 160, recipe = { heads = "1-2,2-0" } },
        ]
        """
    )
    cli("eval", "plan.toml", "--out", "run")
    heads = [(record.task, record.options["heads"]) for record in read_records("run") if not record.failed]
    assert heads == [("needle", [[0, 1]])] * 2 + [("twohop", [[1, 2], [2, 0]])] * 2


def test_cluster_field_is_stored_in_records(evaluate):
    rows = [json.loads(line) for line in write_questions(Path("q.jsonl"), 2, 2, 5).read_text().splitlines()]
    Path("q.jsonl").write_text("".join(json.dumps(row | {"cluster": i // 3}) + "\n" for i, row in enumerate(rows)))
    evaluate("--data", "q.jsonl", limit=4)
    assert len({record.cluster for record in read_records("run")}) == 2


class TestFormat1:
    """The fixture is what `eval` wrote in that format for `vanilla,recontext`, two questions and these heads."""

    HEADS = ("--heads", "0-1,1-0,1-3")

    @pytest.fixture(autouse=True)
    def copy_stored_run(self, evaluate):
        shutil.copytree(FORMAT_1, "run")

    def test_run_extends_with_its_original_scoring(self, evaluate):
        first = Path("run/records-0-of-1.jsonl").read_text()
        for limit in (3, 4):
            evaluate(*self.HEADS, methods="vanilla,recontext,gold", limit=limit)
        evaluate(
            *self.HEADS,
            "--scoring",
            "helmet",
            "--wording",
            "paper",
            methods="vanilla,recontext,gold",
            limit=4,
            out="clean",
        )
        assert Path("run/records-0-of-1.jsonl").read_text().startswith(first) and is_complete()
        extended, clean = read_metrics("run"), read_metrics("clean")
        missing_metrics = sorted(
            name for _, _, name in clean.keys() - extended.keys() if name not in DEPTH_RECALL_METRICS
        )
        assert missing_metrics == ["answer_margin"] * 4 + ["starts_with_answer"] * 4  # Format 1 had neither metric.
        assert extended == pytest.approx({key: clean[key] for key in extended}, abs=1e-3)
        assert read_run("run").manifest.settings["tasks"][0]["scoring"] == "helmet"

    @pytest.mark.parametrize(
        ("arguments", "cause"), [(["--scoring", "strict"], "HELMET"), (["--top-k", 9], r"recipe\.top_k")]
    )
    def test_resume_rejects_changed_settings(self, evaluate, arguments, cause):
        with pytest.raises(SystemExit, match=cause):
            evaluate(*self.HEADS, *arguments, methods="vanilla,recontext", limit=3)
        assert read_file_bytes(Path("run")) == read_file_bytes(FORMAT_1)

    @pytest.mark.parametrize("change", [merge_adapter, change_template])
    def test_resume_rejects_changed_model_with_the_same_fingerprint(self, evaluate, change):
        change()
        with pytest.raises(SystemExit, match="different run"):
            evaluate(*self.HEADS, methods="vanilla,recontext", limit=3)
        assert read_file_bytes(Path("run")) == read_file_bytes(FORMAT_1)
