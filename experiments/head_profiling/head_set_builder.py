"""Build a head set from the records of a profiling run, with held-out recall, stability and overlap."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any

from experiments.head_profiling.agreement import compute_agreement
from experiments.head_profiling.measures import ScoreTables
from experiments.head_profiling.pipeline import ProfilingRun, compute_mean_tables
from experiments.record import Record
from experiments.report.table_formats import Table, format_interval
from experiments.store import read_run
from paper_figs.stats import mean_interval, paired_difference
from recontext.backbone import Backbone
from recontext.errors import InputError
from recontext.method.head_profiling import build_head_set
from recontext.method.head_set import HeadSet

_AGREEMENT_KEYS = ("shared", "of", "spearman")


def build_profiled_head_set(profiling_run: ProfilingRun, backbone: Backbone, score: str) -> HeadSet:
    """Rank the heads of `backbone` by `score` on the profiled items of `profiling_run`, excluding the held-out ones."""
    run = read_run(profiling_run.run_directory)
    score_records = profiling_run.read_score_records()
    profiled_records = profiling_run.select_profiled_records(score_records)
    tables = compute_mean_tables(profiled_records)
    if not tables:
        raise InputError(
            "No head could be scored: the items have no gold evidence, or they all failed. "
            f"See the records in {profiling_run.run_directory}."
        )
    if score == "causal" and not all(score in record.arrays for record in profiled_records):
        raise InputError(
            f"Some records in {profiling_run.run_directory} lack the causal score: they failed, or are older than it. "
            "See their errors, or give another --run."
        )
    if score not in tables:
        raise InputError(f"The model predicted no token of any answer, so there is no {score} score. Use --score qr.")

    settings = run.manifest.settings
    size, layers = profiling_run.size, backbone.attention_layers
    recall_label = profiling_run.recall_label
    recall_records = [record for record in run.records() if record.method == recall_label and record.metrics]
    details = {
        "items": len(profiled_records),
        "tasks": settings["tasks"],
        "pinned": run.manifest.pinned.export_provenance(),
        "held_out": list(_summarise_held_out_recall(recall_records)),
        "stability": list(_measure_stability(score_records, size, layers)),
        "overlap": list(_measure_score_overlap(tables, size, layers)),
    }
    data = ", ".join(task["data"] for task in settings["tasks"])
    return build_head_set(backbone, tables[score], size, score=score, data=data, seed=settings["seed"], details=details)


def build_head_tables(head_set: HeadSet) -> Iterator[Table]:
    """Yield the tables of held-out recall, stability and overlap in the details of `head_set`."""
    details = head_set.details
    recall_rows = []
    for row in sorted(details["held_out"], key=itemgetter("cue", "score", "size")):
        over_random = format_interval(*row["over_random"]) if "over_random" in row else ""
        recall_rows.append(
            [row["cue"], row["score"], row["size"], row["n"], format_interval(*row["recall"]), over_random]
        )
    recall_columns = ["cue", "score", "heads", "n", "recall", "over random"]
    yield Table("Held-out evidence recall of one round, K = 8, with 95% intervals", recall_columns, recall_rows)

    stability_rows = [
        [row["between"], row["score"], "{} + {}".format(*row["n"]), *map(row.get, _AGREEMENT_KEYS)]
        for row in details["stability"]
    ]
    yield Table("Stability of the top heads", ["between", "score", "n", *_AGREEMENT_KEYS], stability_rows)

    overlap_rows = [[*row["scores"], *map(row.get, _AGREEMENT_KEYS)] for row in details["overlap"]]
    yield Table("Overlap between scores", ["score", "other", *_AGREEMENT_KEYS], overlap_rows)


def _split_in_half(records: Sequence[Record], key: Callable[[Record], Any]) -> tuple[list[Record], list[Record]]:
    sorted_records = sorted(records, key=lambda record: (key(record), record.task, record.item))
    middle = len(sorted_records) // 2
    return sorted_records[:middle], sorted_records[middle:]


def _iter_splits(records: Sequence[Record]) -> Iterator[tuple[str, list[Record], list[Record]]]:
    """Yield a description and two disjoint subsets of `records`: by cluster, by length and by task."""
    yield "halves of the data", *_split_in_half(records, lambda record: record.cluster[::-1])
    if len({record.tags["tokens"] for record in records}) > 1:
        yield "shorter and longer contexts", *_split_in_half(records, lambda record: record.tags["tokens"])
    records_by_task = defaultdict(list)
    for record in records:
        records_by_task[record.task].append(record)
    for first_task, second_task in itertools.combinations(sorted(records_by_task), 2):
        yield f"{first_task} and {second_task}", records_by_task[first_task], records_by_task[second_task]


def _measure_stability(records: Sequence[Record], size: int, layers: list[int]) -> Iterator[dict[str, Any]]:
    for description, *subsets in _iter_splits(records):
        first_tables, second_tables = map(compute_mean_tables, subsets)
        for score in sorted(first_tables.keys() & second_tables.keys()):
            item_counts = [sum(score in record.arrays for record in subset) for subset in subsets]
            agreement = compute_agreement(first_tables[score], second_tables[score], size, layers)
            yield {"between": description, "score": score, "n": item_counts} | agreement


def _measure_score_overlap(tables: ScoreTables, size: int, layers: list[int]) -> Iterator[dict[str, Any]]:
    for first_score, second_score in itertools.combinations(sorted(tables), 2):
        agreement = compute_agreement(tables[first_score], tables[second_score], size, layers)
        yield {"scores": [first_score, second_score]} | agreement


def _summarise_held_out_recall(records: Sequence[Record]) -> Iterator[dict[str, Any]]:
    """Yield the mean recall of each head set in `records`, and its difference from random sets of the same size."""
    clusters = [record.cluster for record in records]
    recalls_by_metric = defaultdict(list)
    for record in records:
        for metric, recall in record.metrics.items():
            recalls_by_metric[metric].append(recall or 0.0)
    for metric, recalls in recalls_by_metric.items():
        score, cue, size = metric.split("/")
        row = {
            "score": score,
            "cue": cue,
            "size": int(size),
            "n": len(recalls),
            "clusters": len(set(clusters)),
            "recall": _round_interval(mean_interval(recalls, clusters, rate=True)),
        }
        control_metric = f"random/{cue}/{size}"
        if score != "random" and control_metric in recalls_by_metric:
            difference = paired_difference(recalls, recalls_by_metric[control_metric], clusters, rate=True)
            row["over_random"] = _round_interval(difference)
        yield row


def _round_interval(interval: Sequence[float | None]) -> list[float | None]:
    return [None if value is None else round(value, 3) for value in interval]
