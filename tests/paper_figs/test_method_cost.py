from experiments.record import Record
from paper_figs.figure_data import FigureSources, ModelResults
from paper_figs.registry import build_charts
from tests.paper_figs.chart_helpers import build_results, build_rows, select_values
from tests.paper_figs.synthetic_runs import generate_method_records

KIND = "runtime-by-method"


def build_record(method, item, total, document_part):
    metrics = {"seconds": total, "document_seconds": document_part}
    metrics |= {"tflops": 2 * total, "document_tflops": 2 * document_part}
    return Record("m", "t", str(item), method, name=method, document="d", metrics=metrics)


def test_costs_are_amortised_and_compared_on_shared_items():
    records = [build_record("vanilla", item, total, 8) for item, total in enumerate((9, 11, 500, 500))]
    records += [build_record("retrieve_rerank", item, 3, 2) for item in range(2)]
    rows = build_rows(KIND, ModelResults("run", "m", records))
    expected = {
        **{("vanilla", "one question"): 10, ("vanilla", "amortised"): 4},
        **{("retrieve_rerank", "one question"): 3, ("retrieve_rerank", "amortised"): 2},
    }
    assert select_values(rows, "seconds", "x", "series") == expected
    assert select_values(rows, "TFLOPs", "x", "series") == {key: 2 * cost for key, cost in expected.items()}
    assert {(row["n"], row["low"], row["panel"]) for row in rows} == {(2, None, "Wall time"), (2, None, "Computation")}


def test_records_with_only_a_total_time_are_flagged():
    (chart,) = build_charts(FigureSources([build_results(generate_method_records())]), [KIND])[0]
    (panel,) = chart.panels
    assert "may omit the prefill" in panel.title and "only a total time" in chart.full_caption
    assert {(point.series, point.value) for point in panel.points} == {("one question", 30)}


def test_single_method_has_no_chart():
    assert build_rows(KIND, build_results(generate_method_records({"vanilla": 0}))) == []
