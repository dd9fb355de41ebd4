import pytest

from tests.paper_figs.chart_helpers import build_results, build_rows, select_values
from tests.paper_figs.synthetic_runs import GAINS, generate_method_records

KIND = "methods-by-length"


def build_run(length, scale=1, items=6, model="org/Small-1M", gains=GAINS, recipe=None, **settings):
    records = generate_method_records(
        {method: scale * gain for method, gain in gains.items()}, items=items, model=model
    )
    run_settings = {"tasks": [{"name": "nq"}], "recipe": recipe or {}}
    task = {"data": "nq.jsonl", "length": length, "limit": items} | settings
    return build_results(records, f"at-{length}", run_settings, task_settings={"nq": task})


def test_length_chart_pairs_within_each_run():
    table = build_rows(KIND, build_run(8000, scale=2), build_run(2000))
    assert select_values(table, "Δ", "series", "x") == {
        **{("focused − random", 2000): 0.75, ("focused − random", 8000): 1.5},
        **{("focused − bm25", 2000): 0.375, ("focused − bm25", 8000): 0.75},
    }
    assert {row["series"] for row in table if row["panel"] == "The answer"} == {
        *("vanilla", "recontext", "focused", "gold", "random match=focused", "bm25 match=focused")
    }


def test_length_chart_includes_sweep_within_one_run():
    tasks = {f"nq length={length}": {"sweep": "nq", "length": length} for length in (500, 900)}
    table = build_rows(KIND, build_results(generate_method_records(tasks=list(tasks)), task_settings=tasks))
    assert {(row["x"], row["n"]) for row in table} == {(500, 6), (900, 6)}


def test_length_chart_uses_shared_questions_only():
    assert {row["n"] for row in build_rows(KIND, build_run(2000, items=9), build_run(8000, items=4))} == {4}


@pytest.mark.parametrize(
    "changed_settings",
    [{"model": "B"}, {"data": "other.jsonl"}, {"wording": {"reply": "So:"}}, {"scoring": "helmet"}, {"pack": True}],
)
def test_length_chart_excludes_run_with_other_settings(changed_settings):
    assert {
        row["x"] for row in build_rows(KIND, build_run(2000), build_run(8000), build_run(30000, **changed_settings))
    } == {2000, 8000}


def test_length_chart_requires_two_lengths():
    assert build_rows(KIND, build_run(2000), build_run(2000, scale=2)) == []


def test_length_chart_omits_missing_or_changed_methods():
    without_gold = {method: gain for method, gain in GAINS.items() if method != "gold"}
    table = build_rows(KIND, build_run(2000), build_run(8000, gains=without_gold, recipe={"top_k": 3}))
    series = {row["series"] for row in table}
    assert {"vanilla", "focused"} <= series and series.isdisjoint({"gold", "recontext"})
