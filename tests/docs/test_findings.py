"""Check the numbers and figures of the README, the findings and their appendix against the bundled records."""

import json
import re
from itertools import chain

import pandas as pd
import pytest

from experiments.report.bundled_results import FINDINGS, RESULTS_DIRECTORY, build_finding_chart
from paper_figs.rendering.chart import CSV_COLUMNS
from tests.docs.expected_numbers import appendix, findings, readme
from tests.docs.expected_numbers.common import NO_PREFILL_LABEL, NO_PREFILL_RUN, ROOT, RUN_30K
from tests.helpers.bundled_results import load_results
from tools import write_tables


def read_normalized_page(page):
    """Read `page` with whitespace collapsed and plus signs before numbers removed."""
    return re.sub(r"\+(?=\d)", "", " ".join((ROOT / page).read_text(encoding="utf-8").split()))


@pytest.mark.parametrize(
    ("page", "claims_module"),
    [("README.md", readme), ("docs/findings.md", findings), ("docs/appendix.md", appendix)],
    ids=["readme", "findings", "appendix"],
)
def test_all_intervals_match_bundled_records(page, claims_module):
    text, claims = read_normalized_page(page), list(claims_module.generate_claims())
    assert [claim for claim in claims if claim not in text] == []
    for claim in claims:
        text = text.replace(claim, "")
    assert re.findall(r".{,30}\[-?[\d.]+, -?[\d.]+\]", text) == []


def test_findings_are_within_word_limit():
    assert len(read_normalized_page("docs/findings.md").split()) <= 2000


def test_tables_page_is_current():
    stored_text = (ROOT / write_tables.PAGE_PATH).read_text(encoding="utf-8")
    assert stored_text.splitlines() == write_tables.render_page().splitlines(), "Run `python -m tools.write_tables`."


def test_readme_speedup_matches_benchmark():
    cases = json.loads((RESULTS_DIRECTORY / "bench-Qwen3-8B-H200.json").read_text())["cases"]
    medians = {case["name"]: case["median"] for case in cases}
    recontext_seconds = medians["prefill"] + medians["answers with recontext"]
    baseline_seconds = medians["stock prefill"] + medians["stock answers over its cache"]
    run_count = len(cases[0]["seconds"])
    readme_text = read_normalized_page("README.md")
    assert f"[{baseline_seconds / recontext_seconds:.1f} times as fast]" in readme_text
    assert f"({recontext_seconds:.0f} s against {baseline_seconds:.0f} s, medians of {run_count} runs)" in readme_text


def test_no_prefill_run_has_the_questions_and_documents_of_the_main_run():
    no_prefill_items, main_items = (
        {(record.task, record.item, record.document) for record in load_results(run).records_by_label[label]}
        for run, label in ((NO_PREFILL_RUN, NO_PREFILL_LABEL), (RUN_30K, "focused"))
    )
    assert len(main_items) == 200
    assert no_prefill_items == main_items


def test_excluded_records_have_no_answer_scores():
    records = list(chain.from_iterable(appendix.load_excluded_records().values()))
    assert {record.role for record in records} == {"method", "probe"}
    for record in records:
        names = {name for name, value in record.metrics.items() if value is not None} | record.arrays.keys()
        assert names.isdisjoint({"answer_logprob", "answer_margin", "cosine_gain", "replay_gain", "causal"})


@pytest.mark.parametrize("name", FINDINGS)
def test_docs_figure_is_referenced_and_matches_bundled_records(name):
    assert any(f"figures/{name}.png" in page.read_text(encoding="utf-8") for page in (ROOT / "docs").glob("*.md"))
    numeric_columns = ["value", "low", "high", "n"]
    stored = pd.read_csv(ROOT / "docs" / "figures" / f"{name}.csv")[numeric_columns]
    recomputed = pd.DataFrame(build_finding_chart(name).iter_csv_rows(), columns=CSV_COLUMNS)[numeric_columns]
    pd.testing.assert_frame_equal(stored.astype(float), recomputed.astype(float))
