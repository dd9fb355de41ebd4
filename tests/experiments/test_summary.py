import random

import pytest

from experiments.record import Record
from experiments.report.table_formats import export_summary
from experiments.store import RunWriter
from experiments.summary import summarise
from paper_figs.stats import mean_interval
from recontext.errors import InputError
from tests.experiments.fixtures.fake_worker import METHODS, build_record, write_fake_run
from tests.experiments.report.summary_helpers import summarise_records


def build_records(method, values, metric="exact_match", task="t", per_cluster=1, model="m", **fields):
    """Build one record for each of `values`. The value "failed" gives a failed record."""
    records = []
    for index, value in enumerate(values):
        outcome = {"error": "out of memory"} if value == "failed" else {"metrics": {metric: value}}
        records.append(Record(model, task, str(index), method, cluster=str(index // per_cluster), **fields, **outcome))
    return records


def find_row(summary, method, metric="exact_match", task="t"):
    (match,) = (row for row in summary.rows if (row.method, row.metric, row.task) == (method, metric, task))
    return match


def write_run(run_directory, records, tasks=(), **pins):
    with RunWriter(run_directory, {"name": run_directory.name, "tasks": tasks}) as run:
        run.write(records)
        for key, value in pins.items():
            run.pin(key, value)
    return run_directory


def test_summary_pairs_shared_items_and_counts_failures():
    summary = summarise_records(
        build_records("vanilla", [0, 1, "failed", 1, 1]) + build_records("replay", [1, 1, 0, None])
    )
    vanilla, replay = summary.rows
    assert (vanilla.n, vanilla.mean, vanilla.delta) == (4, 0.75, None)
    assert (replay.n, replay.mean, replay.n_paired, replay.delta) == (3, 2 / 3, 2, 0.5)
    assert [(failure.method, failure.failed, failure.attempted) for failure in summary.failures] == [("vanilla", 1, 5)]
    assert "replay has 4 of 5 items" in summary.notes[0]


def test_summary_does_not_treat_zero_counts_as_rates():
    summary = summarise_records(build_records("vanilla", [0] * 30, "replay_tokens") + build_records("replay", [0] * 30))
    assert find_row(summary, "vanilla", "replay_tokens").mean_high is None
    assert find_row(summary, "replay").mean_high > 0.1
    assert find_row(summary, "replay").delta is None


def test_summary_accepts_only_existing_baseline():
    records = build_records("K=16", [1, 1]) + build_records("K=8", [0, 1]) + build_records("K=1", [0, 0])
    assert [(row.method, row.delta) for row in summarise_records(records).rows] == [
        (f"K={k}", None) for k in (1, 8, 16)
    ]
    assert "no vanilla" in summarise_records(records).notes[0]
    assert [row.delta for row in summarise_records(records, "K=8").rows] == [None, -0.5, 0.5]
    with pytest.raises(InputError, match="'K=2' is not in this run, which has: K=1"):
        summarise_records(records, "K=2")


def test_pooled_task_clusters_repeated_questions():
    short, long = [0.1, 0.5, 0.9, 0.3] * 10, [0.2, 0.4, 0.8, 0.1] * 10
    summary = summarise_records(
        build_records("vanilla", short, "f1", "1k") + build_records("vanilla", long, "f1", "4k")
    )
    pooled = find_row(summary, "vanilla", "f1", "all")
    assert (pooled.n, pooled.clusters) == (80, 40) and pooled.mean_low is not None
    assert (pooled.mean, pooled.mean_low, pooled.mean_high) == mean_interval(short + long, [*range(40)] * 2, rate=True)


def test_summary_pairs_within_each_model():
    summary = summarise_records(build_records("vanilla", [0, 0]) + build_records("replay", [1, 1], model="other"))
    assert [(row.model, row.task, row.delta) for row in summary.rows] == [("m", "t", None), ("other", "t", None)]


def test_pair_accuracy_excludes_incomplete_pairs():
    claims = build_records("vanilla", [1, 1, 1, 0, 0, 0, 1, "failed", 1], per_cluster=2, kind="claim")
    pairs = find_row(summarise_records(claims), "vanilla", "pair_accuracy")
    assert (pairs.n, pairs.mean) == (3, 1 / 3)


def test_ranks_use_paper_columns_on_shared_items():
    records = [
        *build_records("vanilla", [1, 1, 0, 0], task="clipper", per_cluster=2, kind="claim"),
        *build_records("replay", [1, 0, 1, 0], task="clipper", per_cluster=2, kind="claim"),
        *build_records("vanilla", [1, 0, 0], task="mc", kind="choice"),
        *build_records("replay", [1, "failed", "failed"], task="mc", kind="choice"),
    ]
    ranks = summarise_records(records).ranks
    assert [(row.method, row.columns, row.average_rank) for row in ranks] == [("vanilla", 2, 1.25), ("replay", 2, 1.75)]


def test_gold_share_is_ratio_of_gains():
    records = build_records("vanilla", [-4, -6, -5], "answer_logprob") + build_records(
        "replay", [-3, -5, -4.5], "answer_logprob"
    )
    (share,) = summarise_records(records + build_records("gold", [-2, -2, -1], "answer_logprob")).gold_shares
    assert (share.method, share.n, share.share) == ("replay", 3, 0.25)


@pytest.mark.parametrize(
    ("gold", "reason"),
    [([-9] * 4, "under 0.05"), ([-4.9999] * 4, "under 0.05"), ([-1, -8, -2, -7], "not clearly above zero")],
)
def test_gold_share_is_omitted_with_reason_for_small_gain(gold, reason):
    records = build_records("vanilla", [-5] * 4, "answer_logprob") + build_records(
        "replay", [-3.1] * 4, "answer_logprob"
    )
    summary = summarise_records(records + build_records("gold", gold, "answer_logprob"))
    assert not summary.gold_shares
    assert "no share of gold's gain" in summary.notes[0] and reason in summary.notes[0]


def test_summary_identifies_methods_by_name_and_role():
    def build_measure_records(label, name, value, **fields):
        return build_records(label, [value] * 3, "answer_logprob", name=name, **fields)

    records = (
        build_measure_records("plain", "vanilla", -5)
        + build_measure_records("oracle", "gold", -1)
        + build_measure_records("gold", "mine:longest", -4)
    )
    summary = summarise_records(records + build_measure_records("vanilla", "mine:norms", 7, role="probe"))
    assert [(row.method, row.role, row.delta) for row in summary.rows] == [
        *[("plain", "method", None), ("gold", "method", 1), ("oracle", "method", 4)],
        ("vanilla", "probe", None),
    ]
    assert [(share.method, share.share) for share in summary.gold_shares] == [("gold", 0.25)]
    assert {description.method: description.name for description in summary.measured}["vanilla"] == "mine:norms"


def test_intervals_depend_on_cluster_count():
    values = [random.Random(index // 10).gauss(0, 1) for index in range(120)]
    by_story = summarise_records(build_records("vanilla", values, "answer_logprob", per_cluster=10, document="book"))
    (sizes,), (row,) = by_story.bases, by_story.rows
    assert (sizes.items, sizes.documents, sizes.clusters, row.mean_low) == (120, 1, 12, None)
    assert "n = 120, in 1 document and 12 clusters" in export_summary(by_story, "table")
    assert (
        summarise_records(build_records("vanilla", values, "answer_logprob", per_cluster=4)).rows[0].mean_low
        is not None
    )


def test_time_metric_has_no_interval():
    (row,) = summarise_records(build_records("vanilla", range(50), "seconds")).rows
    assert (row.mean, row.mean_low) == (24.5, None)


def test_summary_names_matched_method():
    summary = summarise_records(build_records("bm25", [0, 1], tags={"matched": "focused"}))
    assert find_row(summary, "bm25").matched == "focused"
    assert summary.notes == ["bm25 was given the replay tokens of focused, item by item."]


def test_summary_is_independent_of_record_order():
    records = [build_record(index, method, task) for index in range(10) for method in METHODS for task in "ab"]
    assert summarise_records(records) == summarise_records(random.Random(0).sample(records, len(records)))


def test_sharded_and_resumed_runs_match_clean_run(tmp_path):
    write_fake_run(tmp_path / "clean")
    for index in (2, 0, 1):
        write_fake_run(tmp_path / "sharded", (index, 3))
        write_fake_run(tmp_path / f"apart{index}", (index, 3))
    write_fake_run(tmp_path / "resumed", item_count=7)
    records_path = tmp_path / "resumed" / "records-0-of-1.jsonl"
    records_path.write_bytes(records_path.read_bytes()[:-300])
    write_fake_run(tmp_path / "resumed")
    clean = summarise(tmp_path / "clean")
    assert len(clean.rows) == 11
    for pattern in ("sharded", "resumed", "apart*"):
        other = summarise(*tmp_path.glob(pattern))
        assert (other.rows, other.ranks, other.gold_shares) == (clean.rows, clean.ranks, clean.gold_shares)
        assert not any("only some" in note for note in other.notes)
    assert "only some of its run's shards" in summarise(tmp_path / "apart0").notes[0]


def test_merge_compares_runs_on_same_items(tmp_path):
    first = write_run(
        tmp_path / "a", build_records("vanilla", [0, 0]) + build_records("replay", [0, 1]), dtype="float32"
    )
    second = write_run(tmp_path / "b", build_records("replay", [1, 1]), dtype="bfloat16")
    summary = summarise(first, second, first)
    assert {row.method: row.delta for row in summary.rows} == {"vanilla": None, "replay": 0.5, f"replay ({second})": 1}
    assert 'dtype is "float32" in one and "bfloat16" in the other' in summary.notes[-1]


@pytest.mark.parametrize(("values", "digest", "cause"), [([1], "x", "2 and 1 items"), ([1, 1], "y", "data_hash.t is")])
def test_merge_rejects_different_items(tmp_path, values, digest, cause):
    first = write_run(tmp_path / "a", build_records("vanilla", [0, 0]), data_hash={"t": "x"})
    second = write_run(tmp_path / "b", build_records("replay", values), data_hash={"t": digest})
    with pytest.raises(InputError, match=f"not compared.*{cause}"):
        summarise(first, second)


@pytest.mark.parametrize(
    ("first_settings", "second_settings", "cause"),
    [
        ({"length": 150}, {"length": 1200}, "length is 150 in one and 1200"),
        ({"depth": None}, {"depth": 0.5}, "depth is null"),
        ({"seed": 0}, {"seed": 1}, "seed is 0"),
        ({"max_new_tokens": 5}, {"max_new_tokens": 50}, "max_new_tokens is 5"),
        ({"wording": {}}, {"wording": {"reply": "A:"}}, "wording.reply is not set"),
        ({"scoring": "strict"}, {"scoring": "helmet"}, 'scoring is "strict" in one and "helmet"'),
    ],
)
def test_merge_rejects_different_task_settings(tmp_path, first_settings, second_settings, cause):
    first = write_run(tmp_path / "a", build_records("vanilla", [0, 0]), [{"name": "t", "limit": 2, **first_settings}])
    second = write_run(tmp_path / "b", build_records("replay", [1, 1]), [{"name": "t", **second_settings}])
    with pytest.raises(InputError, match=f"not compared.*{cause}"):
        summarise(first, second)
    third = write_run(tmp_path / "c", build_records("replay", [1, 1]), [{"name": "t", "limit": 9, **first_settings}])
    assert find_row(summarise(first, third), "replay").delta == 1


@pytest.mark.parametrize("field", [{"document": "other"}, {"tags": {"tokens": 1200}}])
def test_merge_rejects_different_contexts(tmp_path, field):
    context = {"document": "one", "tags": {"tokens": 150}}
    first = write_run(tmp_path / "a", build_records("vanilla", [0, 0], **context))
    with pytest.raises(InputError, match="item 0 has another context"):
        summarise(first, write_run(tmp_path / "b", build_records("replay", [1, 1], **context | field)))


def test_merge_rejects_different_weights_under_one_name(tmp_path):
    first = write_run(tmp_path / "a", build_records("vanilla", [0, 0]), **{"model m": {"weights": "x"}})
    with pytest.raises(InputError, match=r"model m\.weights is"):
        summarise(first, write_run(tmp_path / "b", build_records("replay", [1, 1]), **{"model m": {"weights": "y"}}))


def test_different_scoring_rules_are_not_pooled_or_compared(tmp_path):
    strict = write_run(tmp_path / "a", build_records("vanilla", [0, 1]), [{"name": "t", "scoring": "strict"}])
    helmet = write_run(tmp_path / "b", build_records("vanilla", [0, 1], task="u"), [{"name": "u", "scoring": "helmet"}])
    summary = summarise(strict, helmet)
    assert [(sizes.task, sizes.scoring) for sizes in summary.bases] == [("t", "strict"), ("u", "helmet")]
    assert all("helmet" in export_summary(summary, format) for format in ("table", "csv", "markdown", "latex"))
    other = write_run(tmp_path / "c", build_records("vanilla", [0, 1], model="n"), [{"name": "t", "scoring": "helmet"}])
    with pytest.raises(InputError, match="scoring is"):
        summarise(strict, other)


def test_merge_lists_runs_of_different_tasks(tmp_path):
    runs = [write_run(tmp_path / task, build_records("vanilla", [0, 1], task=task), data_hash=task) for task in "ab"]
    assert [(row.task, row.n) for row in summarise(*runs).rows] == [("a", 2), ("b", 2), ("all", 4)]


def test_rise_metric_is_split_by_gold_and_growth_tags():
    records = build_records("alignment", [1, 1, 0, 0, 1], "rises_every_round")
    for record, gold in zip(records, [True, True, True, False, None], strict=True):
        record.tags = {"grew_every_round": gold is not False} | ({} if gold is None else {"holds_gold": gold})
    assert {row.metric: (row.n, row.mean) for row in summarise_records(records).rows} == {
        "rises_every_round": (5, 0.6),
        "rises_if_pool_holds_gold": (3, 2 / 3),
        "rises_if_pool_lacks_gold": (1, 0),
        "rises_if_pool_grew": (4, 0.75),
    }
