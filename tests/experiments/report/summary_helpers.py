"""Summarise records that are not stored in a run directory."""

from experiments.analysis.merge_runs import MergedRuns
from experiments.summary import summarise_merged_runs


def summarise_records(records, baseline=None):
    """Summarise `records`, whose keys must be distinct, against the label `baseline`."""
    return summarise_merged_runs(MergedRuns(list(records)), baseline)
