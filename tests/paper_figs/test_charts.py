import io
from xml.etree import ElementTree

import matplotlib
import pytest
from matplotlib.colors import to_hex
from matplotlib.image import imread

from experiments.plan.catalogue import METHODS
from paper_figs.figure_data import FigureSources
from paper_figs.published import published
from paper_figs.registry import build_charts
from paper_figs.rendering.render import draw_chart, render_chart
from paper_figs.rendering.style import assign_series_styles, get_default_style, get_method_colour
from tests.paper_figs.chart_helpers import build_results, build_rows, select_values
from tests.paper_figs.synthetic_runs import (
    BENCHMARK,
    GAINS,
    generate_method_records,
    generate_probe_records,
)


def test_methods_chart_pairs_shared_items_only():
    records = [entry for entry in generate_method_records() if (entry["method"], entry["item"]) != ("vanilla", "q0")]
    (row,) = [
        entry
        for entry in build_rows("methods", build_results(records))
        if entry["x"] == "gold" and "log-prob" in entry["quantity"]
    ]
    assert (row["value"], row["low"], row["high"], row["n"]) == (1, None, None, 5)


def test_methods_chart_leads_with_pooled_estimate_unless_scoring_differs():
    records = [
        *generate_method_records(tasks=["a"], items=6),
        *generate_method_records(GAINS | {"gold": 3}, tasks=["b"], items=2),
    ]
    gains = select_values(build_rows("methods", build_results(records)), "log-prob", "series", "n", x="gold")
    assert list(gains.items()) == [(("Tasks pooled", 8), 1.5), (("a", 6), 1), (("b", 2), 3)]
    run = build_results(records, task_settings={"a": {"scoring": "strict"}, "b": {"scoring": "helmet"}})
    assert {row["series"] for row in build_rows("methods", run)} == {"a", "b"}


def test_overview_pools_shared_tasks_and_has_no_empty_rows():
    gains = {"vanilla": 0, "recontext": 1, "gold": 2, "random match=recontext": 0}
    first = build_results(generate_method_records(gains, ["a", "b", "unshared"]), "first")
    second = build_results(generate_method_records(gains, ["a", "b"], model="B"), "second")
    (chart,) = build_charts(FigureSources([first, second]), ["overview"])[0]
    assert {(panel.title, point.n) for panel in chart.panels for point in panel.points} == {("a\nb", 12)}
    assert [len(axes.get_yticks()) for axes in draw_chart(chart).axes] == [3, 2]


def test_overview_pairs_within_each_run():
    first = build_results(generate_method_records(), "a")
    second = build_results(
        generate_method_records({method: 2 * gain - 3 for method, gain in GAINS.items()}, items=4, model="Big-2M"), "b"
    )
    gains = select_values(build_rows("overview", first, second), "log-prob", "series", "n", x="recontext")
    assert gains == {("Small-1M", 6): 0.25, ("Big-2M", 4): 0.5}
    assert build_rows("overview", first) == []
    matched = {method.replace("random", "random match=recontext"): gain for method, gain in GAINS.items()}
    runs = (
        first,
        build_results(generate_method_records(matched, model="M"), "c"),
        build_results(generate_method_records(model="M"), "d"),
    )
    assert {row["series"] for row in build_rows("overview", *runs)} == {"Small-1M", "M, run c", "M, run d"}


@pytest.mark.parametrize("changed_settings", [{"length": 700}, {"wording": {"reply": "So:"}}, {"pack": True}])
@pytest.mark.parametrize("kind", ["overview", "concentration", "assumptions"])
def test_panels_separate_runs_with_different_conditions(kind, changed_settings):
    def build_run(model, **changes):
        records = [*generate_method_records(model=model), *generate_probe_records(model=model)]
        return build_results(records, model, task_settings={"nq": {"length": 1400} | changes})

    charts = build_charts(FigureSources([build_run("A"), build_run("B"), build_run("C", **changed_settings)]), [kind])[
        0
    ]
    series_by_panel = [{point.series for point in panel.points} for chart in charts for panel in chart.panels]
    assert {"A", "B"} in series_by_panel and not any("C" in series and len(series) > 1 for series in series_by_panel)


def test_panels_share_limits_that_contain_every_interval():
    small = build_results(generate_probe_records(items=40, noise=1), "a")
    large = build_results(generate_probe_records(items=40, noise=20, model="B"), "b")
    (chart,) = build_charts(FigureSources([small, large]), ["alignment-by-round"])[0]
    limits = [axes.get_ylim() for axes in draw_chart(chart).axes]
    assert limits[:3] == limits[3:] and len(set(limits)) == 3
    for panel, (low, high) in zip(chart.panels, limits, strict=True):
        assert all(low < point.low and point.high < high for point in panel.points if point.low is not None)


def test_controls_chart_pairs_control_with_matched_method():
    run = build_results(generate_method_records(GAINS | {"bm25 match=recontext": 0.0}))
    assert select_values(build_rows("controls", run), "log-prob", "x") == {
        **{"focused − bm25": 0.375, "focused − random": 0.75, "recontext − bm25": 0.25},
        **{"focused − gold": -0.5, "recontext − gold": -0.75},
    }
    assert "random match=focused" in select_values(build_rows("methods", run), "log-prob", "x")


def test_methods_chart_shows_means_without_baseline():
    table = build_rows("methods", build_results(generate_method_records({"recontext": 0.25})))
    assert {(row["panel"], row["quantity"][0]) for row in table} == {("Mean", "a"), ("Mean", "F"), ("Mean", "e")}


def test_rounds_and_k_grid_includes_base_configuration():
    gains = {"vanilla": 0, "recontext": 2, "recontext R=1": 1, "recontext K=32": 3, "recontext source=prompt": 9}
    run = build_results(generate_method_records(gains), settings={"tasks": [{"name": "nq"}], "recipe": {"top_k": 16}})
    gains = select_values(build_rows("rounds-and-k", run), "log-prob", "series", "x")
    assert gains == {("K = 16", 1): 1, ("K = 16", 2): 2, ("R = 1", 16): 1, ("R = 2", 16): 2, ("R = 2", 32): 3}
    assert select_values(build_rows("variants", run), "log-prob", "x")["recontext source=prompt"] == 7


def test_alignment_chart_subtracts_round_zero():
    run = build_results(generate_probe_records())
    assert select_values(build_rows("alignment-by-round", run), "to the answer", "x", series="gold") == {
        0: 0,
        1: 0.02,
        2: 0.04,
    }
    assert select_values(build_rows("alignment-by-round", run), "net of", "x", series="gold") == {
        0: 0,
        1: 0.01,
        2: 0.02,
    }
    by_layer = select_values(build_rows("alignment-by-layer", run), "lens", "x", series="recontext")
    assert by_layer == pytest.approx({0: 0, 1: 0.2 / 3, 2: 0.4 / 3, 3: 0.2}, abs=1e-4)


def test_head_map_marks_head_file_or_heads_chosen_on_profiled_items():
    def list_marked_heads(**sources):
        rows = build_rows("head-map", run, **sources)
        return [(row["x"], row["y"]) for row in rows if row["series"] == "in the head set"]

    records = [record for record in generate_probe_records(items=2) if record["method"] == "head scores"]
    records[1]["arrays"] = {"qr/last": [[0, 0, 9], [0, 0, 0]]}
    recall = {"method": "head recall", "role": "probe", "name": "head recall", "options": {"size": 2}, "arrays": {}}
    run = build_results([*records, records[1] | recall])
    assert list_marked_heads() == [(0, 1), (1, 0)]
    head_file = {"model": "org/Small-1M", "data": "d", "score": "qr", "scores": [[0] * 3] * 2, "heads": [[1, 2]]}
    assert list_marked_heads(head_files=[head_file]) == [(1, 2), (1, 2)]


def test_alignment_chart_excludes_items_with_missing_arrays():
    records = [record for record in generate_probe_records() if record["method"] == "alignment gold"]
    del records[0]["arrays"], records[1]["arrays"]["null_unembed_first"]
    records[2]["arrays"]["lens_logprob"][0][-1] = None
    sizes = {row["quantity"]: row["n"] for row in build_rows("alignment-by-round", build_results(records))}
    assert list(sizes.values()) == [5, 4, 4]


def test_theorem_chart_shows_hypothesis_subset_and_all_items():
    table = build_rows("theorem", build_results(generate_probe_records()))
    assert select_values(table, "rise", "panel", "n", x="gold") == {
        ("Gold has the most attention", 1): 1,
        ("All questions", 6): 1,
    }
    assert select_values(table, "cosine", "x", series="gold", panel="All questions") == {0: 0, 1: 0.125, 2: 0.25}


def test_causal_chart_subtracts_reference_of_each_test():
    table = build_rows("causal", build_results(generate_probe_records()))
    assert select_values(table, "log-prob", "x", series="copies blocked") == {
        "layers 0 to 1": -0.5,
        "layers 0 to 3": -1,
    }
    assert select_values(table, "log-prob", "x", x_name="layer") == {0: 0, 3: 1}


def test_probe_charts_plot_copies_concentration_and_head_scores():
    run = build_results(generate_probe_records())
    assert select_values(build_rows("toy-against-model", run), "share", "series", x=8) == {
        "toy": 0.75,
        "model": 0.5,
        "model, the original alone": 0.25,
    }
    curve = select_values(build_rows("concentration", run), "share", "x", series="without the first token")
    assert curve == {0.1: 0.3, 10: 0.8, 100: 1}
    scores = select_values(build_rows("head-map", run), "qr/last", "x", "y")
    assert {head: score for head, score in scores.items() if score} == {(0, 1): 0.5, (1, 0): 0.25}


def test_head_recall_chart_omits_intervals_without_cluster_count():
    legacy_row = {"score": "qr", "cue": "last", "size": 1, "n": 50, "recall": [0.5, 0.4, 0.6]}
    head_file = {
        "model": "m",
        "data": "d",
        "details": {"held_out": [legacy_row, legacy_row | {"size": 2, "clusters": 50}]},
    }
    assert [(row["value"], row["low"]) for row in build_rows("head-recall", head_files=[head_file])] == [
        (0.5, None),
        (0.5, 0.4),
    ]


def test_runtime_chart_groups_cases_by_reference():
    table = [row for row in build_rows("runtime", benchmarks=[BENCHMARK]) if row["panel"] != "By stage"]
    assert [(row["panel"], row["x"], row["value"], row["low"], row["n"]) for row in table] == [
        ("Against stock", "ask", 0.9, 0.8, 2),
        ("Against prefill", "open", 1.05, 0.8, 2),
    ]


def test_published_charts_match_and_cite_paper():
    table = build_rows("published", include_published=True)
    assert all("as printed in the ReContext paper" in row["source"] for row in table)
    drawn = [row["value"] for row in table if row["panel"].startswith("The paper's Table 1")]
    assert sorted(drawn) == sorted(published(1).query("metric != 'avg_rank'")["value"])
    assert build_rows("published", build_results(generate_method_records())) == []


@pytest.mark.filterwarnings("ignore::paper_figs.rendering.render.MissingFontWarning")
def test_render_chart_keeps_labels_literal_and_is_reproducible():
    label = r"$\frac{$ <b>"
    run = build_results(generate_method_records({"vanilla": 0, label: 1, "日本\x00": 2}, tasks=["_task $x$"]), "../up")
    (chart,) = build_charts(FigureSources([run]), ["methods"])[0]
    files = render_chart(chart, ["svg", "png", "pdf"])
    texts = {text.strip() for text in ElementTree.fromstring(files["svg"]).itertext()}
    assert {label, "_task $x$", r"日本\x00"} <= texts
    assert chart.name == "methods-__-up"
    assert imread(io.BytesIO(files["png"])).std() > 0.05
    assert render_chart(chart, ["svg", "png", "pdf"]) == files
    assert matplotlib.rcParams["text.parse_math"]


def test_every_built_in_method_has_a_distinct_colour():
    with matplotlib.rc_context(get_default_style()):
        assert len({to_hex(get_method_colour(name)) for name in METHODS}) == len(METHODS)


def test_method_keeps_its_colour_across_labels_and_kinds():
    def build_run(length):
        records = generate_method_records({"vanilla": 0, "focused": 1, "bm25": 0.5})
        return build_results(records, str(length), task_settings={"nq": {"length": length}})

    sources = FigureSources([build_run(2000), build_run(8000)])
    forest, _, lines = (draw_chart(chart) for chart in build_charts(sources, ["methods", "methods-by-length"])[0])
    focused, bm25 = "#009E73", "#D55E00"
    assert [line.get_color() for line in forest.axes[0].lines[:2]] == [focused, bm25]
    assert [line.get_color() for line in lines.axes[0].lines[1:]] == [focused, bm25]
    assert lines.axes[1].lines[0].get_color() == focused  # focused minus bm25


def test_chart_names_and_series_styles_are_unique():
    charts = build_charts(
        FigureSources([build_results(generate_method_records(), name) for name in ("a b", "A/b")]), ["methods"]
    )[0]
    assert [chart.name for chart in charts] == ["methods-a-b", "methods-A-b-2"]
    assert len(set(assign_series_styles(["gold", *"abcdefghijkl"]).values())) == 13
