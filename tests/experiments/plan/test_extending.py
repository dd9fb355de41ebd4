"""Custom probes, selectors and steering methods, as docs/extending.md shows them."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch

from experiments.measuring import measure_items
from experiments.plan.catalogue import build_measures
from experiments.plan.plan import Plan
from recontext import Document, InputError, Recipe
from tests.experiments.run_factories import read_metrics, read_records
from tests.helpers import tiny_models

PAGE = (Path(__file__).parents[3] / "docs" / "extending.md").read_text(encoding="utf-8")
ITEM = tiny_models.make_item(length=120)


def extract_code_blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


@pytest.fixture
def run_command(cli, tiny_model_directory, tmp_path, monkeypatch):
    """Return a function that runs a command in a directory that contains the documented `mine.py`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "restores the path")
    Path("mine.py").write_text(extract_code_blocks("python")[0])
    model_and_task_flags = [
        "--model",
        tiny_model_directory,
        "--dtype",
        "float32",
        "--length",
        120,
        "--max-new-tokens",
        2,
    ]
    return lambda name, *arguments, limit=2: cli(name, *arguments, *model_and_task_flags, "--limit", limit)


def run_measures(methods=(), probes=(), **options):
    document = Document(tiny_models.get_backbone(), ITEM.context)
    return measure_items(document, [ITEM], build_measures(methods, probes, **options))


def test_documented_toml_runs_and_draws_figure(cli, run_command):
    Path("mine.toml").write_text(extract_code_blocks("toml")[0])
    eval_arguments, figure_arguments = (shlex.split(line)[1:] for line in extract_code_blocks("sh")[0].splitlines())
    run_command(*eval_arguments, limit=30)
    Path("mine.py").write_text("raise SystemExit('reports must not import this')")
    rows = {(row["method"], row["metric"]): row for row in json.loads(cli("report", "runs/mine", "--json"))["rows"]}
    for label in ("mine:longest R=1 K=2", "mine:amplify gain=0.5", "mine:amplify gain=2.0"):
        gain = rows[label, "answer_logprob"]
        assert gain["n"] == 30 and gain["low"] < gain["delta"] < gain["high"]
    norm = rows["mine:norms", "last_norm"]
    assert norm["mean_low"] < norm["mean"] < norm["mean_high"] and norm["delta"] is None
    probe = next(record for record in read_records("runs/mine") if record.role == "probe")
    assert (probe.name, probe.axes, len(probe.arrays["norm"])) == ("mine:norms", {"norm": ["layer"]}, 3)
    cli(*figure_arguments, "--format", "svg")
    assert any("norms" in path.name for path in Path("figures").glob("*.svg"))


def test_documented_python_examples_run(tiny_model_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec(
        "\n".join(extract_code_blocks("python")).replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_model_directory),
        namespace,
    )
    steering_names = ("amplify", "amplify_all", "add_answer_direction")
    unbatched, batched, directed = (
        record.metrics["answer_logprob"] for record in run_measures([namespace[name] for name in steering_names])
    )
    assert batched == pytest.approx(unbatched, abs=1e-4)
    assert directed > run_measures(["vanilla"])[0].metrics["answer_logprob"]
    assert len(read_metrics("runs/python")) > 10 and [record.failed for record in namespace["records"]] == [False] * 3
    cold, warm = run_measures(probes=[{"name": namespace["Entropy"], "temperature": [0.5, 2]}])
    assert cold.metrics["entropy"] < warm.metrics["entropy"] and warm.options == {"temperature": 2}


def test_user_measures_match_direct_api_calls():
    namespace, backbone = {}, tiny_models.get_backbone()
    exec(extract_code_blocks("python")[0], namespace)
    document = backbone.read(ITEM.context)
    selected, steered, probed = run_measures(
        [namespace["longest"], {"name": namespace["amplify"], "gain": 3}], [namespace["norms"]]
    )
    rounds = document.replay(ITEM.question, Recipe(selector=namespace["longest"]))
    assert selected.evidence == [[(span.start, span.end) for span in replay_round.evidence] for replay_round in rounds]
    with backbone.hooks(fwd_hooks=[("blocks.1.hook_attn_out", lambda output, hook: 3 * output)]):
        tiny_models.assert_close(steered.metrics["answer_logprob"], document.logprob(ITEM.question, ITEM.answers[0]))
    reference = tiny_models.run_eager_reference(backbone, document.token_ids(ITEM.question))
    tiny_models.assert_close(probed.arrays["norm"][0], reference.hidden_states[1][0, -1].norm())
    assert steered.options == {"layer": 1, "gain": 3.0}


def test_worker_processes_import_user_measures(run_command):
    run_command("probe", "--probes", "mine:norms", "--out", "workers", "--workers", 2)
    run_command("probe", "--probes", "mine:norms", "--out", "alone")
    assert read_metrics("workers") == pytest.approx(read_metrics("alone"))
    assert len(list(Path("workers").glob("*.jsonl"))) == 2


def test_probe_exception_logs_traceback_and_run_resumes_after_fix(run_command):
    source = "def helper():\n    return {}\n\ndef Probe(document, item):\n    return {{'x': helper()}}\n"
    Path("Lab.py").write_text(source.format("1 / 0"))
    with pytest.raises(SystemExit, match="ZeroDivisionError"):
        run_command("probe", "--probes", "Lab:Probe", "--out", "run")
    assert 'Lab.py", line 2, in helper' in Path("run/errors-0-of-1.log").read_text()
    Path("Lab.py").write_text(source.format("1 / 2"))
    run_command("probe", "--probes", "Lab:Probe", "--out", "run")
    assert list(read_metrics("run").values()) == [0.5, 0.5]
    Path("Lab.py").write_text(source.format("1 / 4"))
    with pytest.raises(SystemExit, match=r"different run: .*Lab:Probe\.code"):
        run_command("probe", "--probes", "Lab:Probe", "--out", "run")


def test_selector_exception_fails_only_its_records(run_command):
    Path("mine.py").write_text("def broken(query):\n    return query.sentences[999]\n")
    run_command("eval", "--methods", "vanilla,mine:broken,gold", "--out", "run")
    assert {record.method for record in read_records("run") if record.failed} == {"mine:broken"}
    assert "query.sentences[999]" in Path("run/errors-0-of-1.log").read_text()


def test_run_can_be_extended_with_new_function_in_same_file(run_command):
    run_command("probe", "--probes", "mine:norms", "--out", "run")
    Path("mine.py").write_text(
        f"# mine\ndef one(document, item):\n    return {{'one': 1}}\n\n{extract_code_blocks('python')[0]}"
    )
    run_command("probe", "--probes", "mine:norms,mine:one", "--out", "run", limit=3)
    assert len(Path("run/records-0-of-1.jsonl").read_text().splitlines()) == 6


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are deferred from Python 3.14")
def test_probe_accepts_annotations_with_undefined_types():
    namespace = {"__name__": "lab"}
    exec("def probe(document: Document, item: Item, gain: float = 1) -> Unknown:\n    return {'x': gain}\n", namespace)
    (record,) = run_measures(probes=[{"name": namespace["probe"], "label": "mine", "gain": 2.5}])
    assert record.metrics["x"] == 2.5


def test_resume_ignores_probe_accumulators_but_rejects_edited_state(tiny_model_directory, tmp_path):
    visited_ids, config, direction = [], {"gain": 1}, torch.nn.Linear(2, 1)

    direction.bias.data.zero_()

    def probe(document, item, vector=None, dtype=torch.float32):
        visited_ids.append(item.id)
        return {"x": config["gain"] * direction(vector.to(dtype))[0]}

    def run_plan(limit, vector=(1, 1)):
        probes = [{"name": probe, "label": "mine", "vector": torch.tensor(vector)}]
        Plan([tiny_model_directory], [{"limit": limit, "length": 120}], probes=probes).run(tmp_path)

    run_plan(1)
    run_plan(2)
    assert len(visited_ids) == len(read_metrics(tmp_path)) == 2
    with pytest.raises(InputError, match=r"mine\.vector"):
        run_plan(3, vector=(1, 2))
    for edit in (lambda step: config.update(gain=config["gain"] + step), direction.bias.data.add_):
        edit(1)
        with pytest.raises(InputError, match=r"mine\.code"):
            run_plan(3)
        edit(-1)
        run_plan(2)


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ({"x": float("nan")}, "metric x is not finite"),
        ({"fine": 1, "x": torch.tensor([[1, -torch.inf]])}, "array x is not finite"),
        ({"x": [[1, 2], [3]]}, "rows of different lengths"),
        ({"x": [1, None]}, "must be a number or an array"),
        ({"x": {"y": 1}}, "must be a number or an array"),
        ({"declared": [[1]]}, r"shape \[1, 1\], and is declared as \['layer'\]"),
        (1.5, "must return a dict"),
    ],
)
def test_invalid_probe_value_fails_its_item(returned, message):
    def probe(document, item):
        return returned

    probe.axes = {"declared": ["layer"]}
    vanilla, record = run_measures(["vanilla"], [probe])
    assert re.search(message, record.error) and not record.metrics and not record.arrays and not vanilla.failed


@pytest.mark.parametrize("tag", ["tokens", "length", "depth", "pair", "matched", "over_budget", "cut_evidence"])
def test_reserved_tag_fails_with_the_list_of_reserved_tags(tag):
    (record,) = run_measures(probes=[lambda document, item: {"x": 1.0, tag: "Greta"}])
    assert re.search(f"the tag {tag}='Greta'.* reserved: tokens, length, depth", record.error)
    assert "Greta" not in record.tags.values()


def test_page_renders_after_a_probe_returns_a_reserved_tag(cli, run_command):
    Path("mine.py").write_text("def probe(document, item):\n    return {'x': 1.0, 'tokens': 'Greta'}\n")
    Path("plan.toml").write_text('methods = ["vanilla"]\nprobes = ["mine:probe"]\n')
    run_command("eval", "plan.toml", "--out", "run")
    cli("report", "run", "--out", "run.html")
    assert "tags are reserved" in Path("run.html").read_text()


def test_small_values_keep_their_significant_digits_in_records(run_command):
    Path("mine.py").write_text(
        "from probes.measurement import round_for_storage\n"
        "def probe(document, item):\n"
        "    return {'x': 3.21e-8, 'curve': round_for_storage([3.2109876e-8, 0.0, -1234.5678912])}\n"
    )
    run_command("probe", "--probes", "mine:probe", "--out", "run", limit=1)
    (record,) = read_records("run")
    assert (record.metrics, record.arrays) == ({"x": 3.21e-8}, {"curve": [3.2110e-8, 0.0, -1234.56789]})


def test_list_option_cannot_be_modified_for_later_items():
    def probe(document, item, layers=(0,)):
        return {"layer": layers.pop()}

    assert "read-only" in run_measures(probes=[{"name": probe, "layers": [0, 1]}])[0].error


def test_probe_values_are_classified_by_type():
    def probe(document, item, recipe, seed, layers=(0,)):
        grid = torch.ones(2, len(layers), dtype=torch.bfloat16, requires_grad=True)
        return {
            "k": recipe.top_k,
            "seed": seed,
            "yes": True,
            "none": None,
            "word": "a",
            "grid": grid,
            "sum": grid.sum(),
        }

    (record,) = run_measures(probes=[{"name": probe, "layers": [0, 1, 2]}], recipe={"top_k": 3}, seed=5)
    assert record.metrics == {"k": 3, "seed": 5, "yes": 1, "none": None, "sum": 6} and record.tags["word"] == "a"
    assert record.axes == {"grid": ["grid_0", "grid_1"]} and record.options["layers"] == [0, 1, 2]
    probe.metrics = ["k"]
    assert "declares only k" in run_measures(probes=[probe])[0].error


@pytest.mark.parametrize(
    ("methods", "probes", "message"),
    [
        (["nowhere:f"], [], r"there is no nowhere\.py in"),
        (["mine:Longest"], [], "mine has no 'Longest'. It defines: norms, longest, amplify"),
        (["mine.py:longest"], [], "leave out .py"),
        (["./mine:longest"], [], "is not module:name"),
        (["mine:torch"], [], "a name, a function, or a subclass"),
        (["broken:f"], [], r"NameError.*broken\.py, line 2"),
        (["odd:needy"], [], "needs a value for width"),
        (["odd:clash"], [], "cannot have an option called label"),
        ([], ["mine:longest"], r"must take \(document, item\)"),
        ([], [{"name": "mine:norms", "layer": 1}], "no option 'layer'"),
        ([{"name": "mine:amplify", "gain": "much"}], [], "gain: Input should be a valid number"),
        ([{"name": "mine:longest", "decay": 0.5}], [], "no option 'decay'"),
    ],
)
def test_build_measures_rejects_invalid_user_measures(run_command, methods, probes, message):
    Path("broken.py").write_text("import torch\nf = missing\n")
    Path("odd.py").write_text("def needy(query, *, width): ...\ndef clash(query, label=''): ...\n")
    with pytest.raises(InputError, match=message):
        build_measures(methods, probes)


def test_probe_listed_as_method_fails_with_hint():
    assert "list it under probes" in run_measures([lambda document, item: {"x": 1}])[0].error
