"""Paired estimates over the arms of the `mechanism` probe."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from paper_figs.figure_data import ModelResults, measure_length
from paper_figs.item_scores import RATE_METRICS, MetricEstimate, Record
from paper_figs.stats import Interval, gain_ratio, has_enough_clusters, paired_difference

CAUSES = {
    "format": ("header", "vanilla"),
    "duplication": ("duplicate", "header"),
    "distance": ("cached", "duplicate"),
    "re-encoding": ("text", "cached"),
}
"""Each cause is the difference between two arms. Together they sum to `text` minus `vanilla`."""
ARM_DESCRIPTIONS = {
    "header": "Header alone (control)",
    "wrong": "Wrong sentence (control)",
    "duplicate": "Cached copy, in place",
    "cached": "Cached copy, near",
    "text": "Text copy: replay",
    "isolated": "Isolated copy, near",
    "moved": "Moved near, no copy",
    "biased": "Matched bias, no copy",
}
"""The main arms but `vanilla`, in the order of figures and tables."""

_ItemKey = tuple[str, str]


@dataclass(frozen=True)
class ArmTable:
    """One model's records of the probe in one run, at one length."""

    results: ModelResults
    records: Mapping[str, Mapping[_ItemKey, Record]]
    """By arm, and then by task and item. Skipped arms have no entry."""

    @classmethod
    def from_records(cls, results: ModelResults, records: Iterable[Record]) -> "ArmTable":
        """Index `records`, which are records of the probe in `results` with equal options."""
        records_by_arm: dict[str, dict[_ItemKey, Record]] = defaultdict(dict)
        for record in records:
            if "skipped" not in record.tags:
                records_by_arm[str(record.arm)][record.task, record.item] = record
        return cls(results, dict(records_by_arm))

    @cached_property
    def length(self) -> int:
        """The mean length of the documents in tokens."""
        return measure_length((record for records in self.records.values() for record in records.values()), 0)

    def align_records(self, *arms: str) -> tuple[list[list[Record]], list[str]]:
        """Return the records [arm, item] of the items that have all `arms`, and each item's cluster.

        The clusters are the documents if those are enough for an interval and no cluster of questions spans two.
        """
        tables = [self.records.get(arm, {}) for arm in arms]
        keys = [key for key in tables[0] if all(key in table for table in tables)]
        records = [[table[key] for key in keys] for table in tables]
        clusters = [record.cluster for record in records[0]]
        documents = [str(record.document) for record in records[0]]
        is_nested = len(set(zip(clusters, documents, strict=True))) == len(set(clusters))
        return records, documents if is_nested and has_enough_clusters(documents) else clusters

    def align_metric(self, metric: str, *arms: str) -> tuple[NDArray[np.float64], list[str]]:
        """Return `metric` as [arm, item] for the records of `align_records`, and the same clusters."""
        records, clusters = self.align_records(*arms)
        values = [[record.metrics[metric] for record in arm_records] for arm_records in records]
        return np.array(values, dtype=float), clusters

    def select_shared_items(self, other: "ArmTable") -> "ArmTable":
        """Return this table with only the items that `other` has too."""
        keys = {key for records in other.records.values() for key in records}
        shared = (record for records in self.records.values() for key, record in records.items() if key in keys)
        return ArmTable.from_records(self.results, shared)

    def estimate_difference(self, arm: str, baseline: str, metric: str = "logprob") -> MetricEstimate | None:
        """Estimate the mean of `metric` in `arm` minus that in `baseline`. None if no item has both arms."""
        (values, baseline_values), clusters = self.align_metric(metric, arm, baseline)
        if not clusters:
            return None
        is_rate = metric in (*RATE_METRICS, "greedy_match")
        return MetricEstimate(paired_difference(values, baseline_values, clusters, rate=is_rate), len(clusters))

    def estimate_share(self, arm: str, baseline: str, metric: str = "logprob") -> Interval | None:
        """Estimate `arm` minus `baseline` as a share of the text copy's gain. None unless that gain is clear."""
        (values, baseline_values, text, vanilla), clusters = self.align_metric(metric, arm, baseline, "text", "vanilla")
        if not clusters:
            return None
        return gain_ratio(values - baseline_values, text - vanilla, np.zeros(len(clusters)), clusters)


def list_arm_tables(results: ModelResults) -> list[ArmTable]:
    """List a table for each setting of the probe in `results`. Tasks are pooled, unless the run sweeps their length."""
    lengths = {task: results.task_settings.get(task, {}).get("length") for task in results.tasks}
    sweeps_length = len(set(lengths.values()) - {None}) > 1
    groups = defaultdict(list)
    for record in results.list_probe_records("mechanism"):
        probe_label = record.method.removesuffix(str(record.arm))
        groups[probe_label, lengths[record.task] if sweeps_length else None].append(record)
    return [ArmTable.from_records(results, records) for records in groups.values()]
