import base64
import re
from statistics import median

import pytest

import toy_memory
from experiments.cli.report import report
from experiments.page import render_report_page, write_report
from experiments.plan.catalogue import METHODS
from experiments.report.figure_inputs import read_sources
from experiments.report.method_descriptions import DEFINITIONS
from experiments.report.paper_comparison import build_paper_tables
from experiments.report.text_summary import describe_findings
from experiments.report.theorem_summary import describe_theorem_status
from experiments.store import RunWriter
from paper_figs.published import published
from recontext.errors import InputError
from tests.experiments.analysis.test_completeness import write_partial_run
from tests.experiments.report.summary_helpers import summarise_records
from tests.paper_figs.browser import HOSTILE_TEXT, launch_chromium
from tests.paper_figs.synthetic_runs import generate_method_records, generate_probe_records, parse_records, write_run
from tests.paper_figs.test_arm_table import build_records as build_mechanism_records

GAINS = {"vanilla": 0, "recontext": 0.25}


@pytest.fixture(scope="module")
def open_page():
    with launch_chromium() as open_page:
        yield open_page


def test_page_contains_tables_claims_and_figures(tmp_path, open_page):
    run = write_run(
        tmp_path / "study", [*generate_method_records(GAINS, items=40, noise=0.001), *generate_probe_records(items=3)]
    )
    verdicts = toy_memory.verdicts(cases=5, ids=list(toy_memory.CLAIMS)[:3])
    write_report(tmp_path / "new/report.html", [run], verdicts=verdicts, notes=["A small study."])
    page = open_page(tmp_path / "new/report.html")
    assert page.locator(".headline tbody td:first-child").all_text_contents() == ["vanilla", "recontext"]
    assert page.locator(".headline .excludes-zero").last.text_content().startswith("Δ +0.250 [+0.2")
    assert page.locator(".claims td:first-child").all_text_contents() == [claim["id"] for claim in verdicts]
    figures = page.evaluate("[...document.images].filter(i => i.naturalWidth > 300).map(i => i.closest('figure').id)")
    assert {"methods-study", "alignment-by-round", "head-map", "toy-trajectories", "toy-phases"} <= set(figures)
    assert len(figures) == page.locator("figure").count()
    assert "n = 40. Small-1M, run study (40 clusters). 95%" in page.text_content("#methods-study figcaption")
    assert "cosine_gain" in page.text_content("body")
    assert "cosine_gain" not in page.inner_text("body")
    assert "A small study." in page.inner_text("body")
    assert page.locator(".paper").count() == 0

    page.set_viewport_size({"width": 390, "height": 800})
    page.get_by_text("The claims", exact=True).click()
    page.wait_for_function("[...document.images].every(image => image.complete && image.naturalWidth < 400)")
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert len(font_sizes := measure_figure_font_sizes(page)) > 3 and min(font_sizes) >= 10
    statement_boxes = [cell.bounding_box() for cell in page.locator('.claims [data-label="statement"]').all()]
    assert len(statement_boxes) == 3 and all(300 < box["width"] <= 390 - box["x"] for box in statement_boxes)


def measure_figure_font_sizes(page):
    """Return the median size of the text in each visible figure, in CSS pixels."""
    sizes = []
    for image in page.locator("img:visible").all():
        svg = base64.b64decode(image.evaluate("image => image.currentSrc").partition(",")[2]).decode()
        scale = image.bounding_box()["width"] / float(re.search(r'viewBox="0 0 ([\d.]+)', svg)[1])
        sizes.append(scale * median(map(float, re.findall(r"font(?:-size)?: ([\d.]+)px", svg))))
    return sizes


def generate_answer_records(correct_items, items=40, text="Where is the mill?"):
    """Yield records with each method's `correct_items`. All methods have equal log-probabilities, up to noise."""
    for record in generate_method_records(dict.fromkeys(correct_items, 0), items=items, noise=0.1):
        index, method = int(record["item"][1:]), record["method"]
        record["metrics"]["substring_match"] = float(index in correct_items[method])
        record["output"] = f"{method} on {index}"
        rounds = [[[f"It is in {text}", True], ["Rain fell.", False]], []]
        texts = {"question": f"{text} {index}", "answers": [text], "gold": [text], "replayed": rounds}
        yield record | {"texts": texts}


CORRECT_ITEMS = {"vanilla": range(10), "recontext": range(1, 30), "random match=recontext": range(28), "gold": range(0)}


def test_page_starts_with_computed_findings(tmp_path, open_page):
    run = write_run(tmp_path / "run", [*generate_answer_records(CORRECT_ITEMS), *generate_probe_records(items=3)])
    write_report(tmp_path / "r.html", [run])
    page = open_page(tmp_path / "r.html")
    assert page.locator(".findings p").first.inner_text() == (
        "Small-1M was asked 40 questions (NQ). With no replay, the share of its replies that held the answer "
        f"(substring match) was {page.locator('.lead .score').first.inner_text()}."
    )
    better, unsettled, worse = page.locator(".findings").first.locator("li").all_inner_texts()
    assert better.startswith("ReContext does better than no replay: substring match 0.725 against 0.250, +0.475")
    assert unsettled.startswith("Whether ReContext does better than random sentences of the same length is unsettled")
    assert worse.startswith("Replaying the gold evidence does worse than no replay: substring match 0.000 against")
    assert all("log-probability differs by" in sentence for sentence in (better, unsettled, worse))
    assert page.locator("h2").all_inner_texts()[:4] == ["Run run", "The theorem", "Alignment", "Heads"]
    assert "It does not stand as printed" in page.inner_text(".theorem-status")
    assert {"H1", "H2", "D_i(j)", "s_i, d_i"} <= set(page.locator(".symbols dt").all_inner_texts())
    assert "rises with every copy for 0% in the arm random (n = 3), 100% in the arm gold" in page.inner_text("body")
    assert "(layer-head, from 0): 0-1, 1-0," in page.inner_text("body")


def test_page_lists_corrected_and_broken_questions(tmp_path, open_page):
    write_report(
        tmp_path / "r.html", [write_run(tmp_path / "run", generate_answer_records(CORRECT_ITEMS, text=HOSTILE_TEXT))]
    )
    page = open_page(tmp_path / "r.html")
    assert page.inner_text(".example strong") == f"{HOSTILE_TEXT} 10"
    assert page.locator(".example .round").all_inner_texts() == [
        f"It is in {HOSTILE_TEXT} (gold)\nRain fell.",
        "Nothing",
    ]
    changes = page.locator(".changes").first
    assert "ReContext corrected 20 and broke 1 of 40" in changes.inner_text()
    assert changes.locator(".corrected .question").count() == 20 and "recontext on 0" not in changes.inner_text()
    changes.locator(".broken > summary").click()
    changes.locator(".broken .question summary").click()
    assert "✓ Vanilla: vanilla on 0\n✗ ReContext: recontext on 0" in changes.inner_text()
    assert page.locator("script, img[onerror]").count() == 0


def generate_task_records(task, correct_items):
    for record in generate_answer_records(correct_items):
        yield record | {"task": task, "cluster": f"{task}/{record['item']}"}


def test_page_leads_with_pooled_result_and_opens_each_changed_question(tmp_path, open_page):
    baselines = {"vanilla": range(14), "retrieve_rerank": range(36)}
    records = [
        *generate_task_records("nq", baselines | {"recontext": range(1, 38)}),
        *generate_task_records("xquad", baselines | {"recontext": range(1, 38)}),
        *generate_task_records("hotpotqa", baselines | {"recontext": ()}),
    ]
    write_report(tmp_path / "r.html", [write_run(tmp_path / "run", records)])
    page = open_page(tmp_path / "r.html")
    assert "120 questions (HotpotQA + NQ + XQuAD, pooled)" in page.locator(".findings p").first.inner_text()
    against_vanilla, against_retrieval, _ = page.locator(".findings li:visible").all_inner_texts()
    assert page.locator(".lead th").nth(2).inner_text() == "substring_match"
    table_difference = page.locator(".lead tbody tr").nth(1).locator(".difference").first.inner_text()
    assert table_difference.startswith("Δ +0.267 [")
    assert f"better than no replay: substring match 0.617 against 0.350, {table_difference[2:]};" in against_vanilla
    assert against_vanilla.endswith("It does worse on HotpotQA.")
    assert against_retrieval.startswith("ReContext does worse than retrieve-and-rerank")
    assert page.locator(".methods dd").all_inner_texts() == [
        DEFINITIONS[name] for name in ("vanilla", "recontext", "retrieve_rerank")
    ]
    page.click(".by-task summary")
    assert page.locator(".by-task .findings:visible").count() == 3

    broken = page.locator(".changes").first.locator(".broken")
    broken.locator("> summary").click()
    assert broken.locator(".question:visible").count() == 14 + 1 + 1
    for index in (0, 1):
        broken.locator(".question summary").nth(index).press("Enter")
    assert [text.splitlines()[1] for text in broken.locator(".replies:visible").all_inner_texts()] == [
        "✗ ReContext: recontext on 0",
        "✗ ReContext: recontext on 1",
    ]


def test_page_does_not_pool_tasks_with_different_scoring(tmp_path):
    correct_items = {"vanilla": (), "recontext": range(9)}
    records = [record for task in ("a", "b") for record in generate_task_records(task, correct_items)]
    tasks = [{"name": "a", "scoring": "strict"}, {"name": "b", "scoring": "helmet"}]
    (results,) = read_sources([write_run(tmp_path / "run", records, tasks=tasks)]).model_results
    setups = [sentences[0] for sentences in describe_findings(results)]
    assert len(setups) == 2 and all("40 questions" in setup for setup in setups)


def test_unfinished_warning_precedes_findings_on_first_screen(tmp_path, open_page):
    write_report(tmp_path / "r.html", [write_partial_run(tmp_path / "run", range(3))])
    page = open_page(tmp_path / "r.html")
    assert page.inner_text(".unfinished") == "Unfinished: 3 of 8 items."
    warning_box, findings_box = (page.locator(name).first.bounding_box() for name in (".unfinished", ".findings"))
    assert warning_box["y"] < findings_box["y"] < page.viewport_size["height"]


def test_page_explains_mechanism_probe_before_other_sections(tmp_path):
    with RunWriter(tmp_path / "run", {}) as run:
        run.write(build_mechanism_records())
    page = render_report_page([tmp_path / "run"])
    assert re.findall("<h2[^>]*>(.*?)</h2>", page)[:2] == ["Run run", "Why replay works"]
    assert "distance +1.200 [" in page and "Cached copy, near" in page and '<figure id="mechanism' in page


def test_every_built_in_method_has_definition():
    assert DEFINITIONS.keys() == METHODS.keys()


def test_theorem_status_follows_verdicts():
    status, *reasons = describe_theorem_status([{"id": "repaired", "verdict": "refuted"}])
    assert "did not confirm" in status and not any("corrected theorem holds" in reason for reason in reasons)
    assert "corrected version does" in describe_theorem_status()[0]


def test_page_gives_no_verdict_with_few_questions(tmp_path):
    run = write_run(tmp_path / "run", generate_answer_records({"vanilla": (), "recontext": range(12)}, items=12))
    page = render_report_page([run])
    assert "there is no interval, so nothing is settled" in page
    assert "Whether ReContext does better than no replay is unsettled at this n</strong>: substring match 1.000" in page


def test_page_escapes_user_text(tmp_path, open_page):
    records = list(generate_method_records({"vanilla": 0, HOSTILE_TEXT: 1}, tasks=[HOSTILE_TEXT], model=HOSTILE_TEXT))
    records[-1] |= {"error": f"failed: {HOSTILE_TEXT} \ud800", "metrics": {}}
    write_report(tmp_path / "r.html", [write_run(tmp_path / "<i>", records, note=HOSTILE_TEXT)], notes=[HOSTILE_TEXT])
    page = open_page(tmp_path / "r.html")
    assert page.locator(".headline tbody td:first-child").all_text_contents() == ["vanilla", HOSTILE_TEXT]
    assert f"failed: {HOSTILE_TEXT}" in page.inner_text("body")
    assert page.locator("script, i, img[onerror]").count() == 0
    assert page.evaluate("document.images[0].naturalWidth") > 300
    assert str(tmp_path) not in page.content()


def test_page_accepts_runs_with_different_items_and_cites_paper(tmp_path, capsys):
    runs = [
        write_run(tmp_path / f"n{n}", generate_method_records(GAINS, items=n, model="Qwen/Qwen3-4B")) for n in (3, 5)
    ]
    report(*runs, format="html", baseline="recontext")
    page = capsys.readouterr().out
    assert page.count("beside the paper&#39;s Table 1<") == 2
    assert "as printed in the ReContext paper" in page
    assert "Δ -0.250" in page


def test_report_rejects_invalid_input(tmp_path):
    run = write_run(tmp_path / "run", [])
    with pytest.raises(InputError, match="no scored records"):
        report(run, out=tmp_path / "r.html")
    with pytest.raises(InputError, match="leave out --items"):
        report(run, items=True, format="html")
    with pytest.raises(InputError, match="Cannot write"):
        write_report(run / "run.json" / "r.html", [])


def compare_with_paper(records, **settings):
    records = parse_records(records, **settings)
    tables = build_paper_tables(summarise_records(records).rows, records, settings.get("paper_table"))
    return [dict(zip(table.columns, row, strict=True)) for table in tables for row in table.rows]


def get_published_value(table, **conditions):
    cells = published(table).to_dict("records")
    (value,) = [cell["value"] for cell in cells if conditions.items() <= cell.items()]
    return value


@pytest.mark.parametrize(
    ("model", "table", "published_model"),
    [
        ("meta-llama/Llama-3.1-8B-Instruct", 1, "Llama-3.1-8B"),
        ("Qwen/Qwen3-8B yarn=4.0", 1, "Qwen3-8B"),
        ("Qwen/Qwen3-4B@abc thinking", 2, "Qwen3-4B"),
    ],
)
def test_paper_comparison_matches_model_rows(model, table, published_model):
    rows = compare_with_paper(generate_method_records(GAINS | {"recontext K=1": 0}, ("nq", "mine"), model=model))
    assert [(row["task"], row["metric"], row["method"]) for row in rows] == [
        ("nq", metric, method) for metric in ("acc", "f1") for method in GAINS
    ]
    assert float(rows[1]["the paper"]) == get_published_value(
        table, model=published_model, task="nq", metric="acc", method="recontext"
    )
    assert rows[1]["this run"].startswith("1.000")


@pytest.mark.parametrize("model", ["Qwen/Qwen3-4B-Instruct-2507", "Qwen/Qwen3-14B", "SmolLM2-135M-Instruct"])
def test_paper_comparison_requires_paper_table_for_other_models(model):
    assert compare_with_paper(generate_method_records(GAINS, model=model)) == []
    rows = compare_with_paper(generate_method_records(GAINS, model=model), paper_table=3)
    assert {row["the paper's setting"] for row in rows} == {"Qwen3-4B, 64K"}


def test_paper_comparison_matches_ablation_settings():
    records = [
        record | {"metrics": {"f1": 0.5}} for record in generate_method_records({"recontext": 0, "recontext R=4": 0})
    ]
    rows = compare_with_paper(records, paper_table=6, tasks=[{"name": "nq"}], recipe={"rounds": 3})
    assert [(row["method"], float(row["the paper"])) for row in rows] == [
        (method, get_published_value(6, task="nq", metric="f1", setting=setting))
        for method, setting in (("recontext", "R=3"), ("recontext R=4", "R=4"))
    ]


def test_paper_comparison_totals_runtime_and_uses_pair_accuracy():
    records = list(generate_method_records({"recontext": 1}, ["clipper"], items=4, model="Llama-3.1-8B"))
    for index, record in enumerate(records):
        record |= {"kind": "claim", "cluster": str(index // 2)}
    records[0]["metrics"]["exact_match"] = 0.0
    assert compare_with_paper(records, paper_table=5)[0]["this run"].startswith("2.000")
    assert compare_with_paper(records)[0]["this run"].startswith("0.500")
