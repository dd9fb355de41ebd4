"""Compute numbers from the bundled records, and format them as the docs do."""

from functools import cache

import numpy as np

from experiments.report.bundled_results import RESULTS_DIRECTORY
from experiments.report.figure_inputs import read_sources
from paper_figs.item_scores import ItemKey, align_scores, estimate_metric
from paper_figs.stats import mean_interval


@cache
def load_results(run):
    """Load the bundled `run`, which must have one model."""
    (results,) = read_sources([RESULTS_DIRECTORY / run]).model_results
    return results


def get_scores(run, label, metric, **tags):
    """Return `metric` for `label` in `run`, on the items that have all `tags`."""
    records = [record for record in load_results(run).records_by_label[label] if tags.items() <= record.tags.items()]
    values = {ItemKey(record.task, record.item, record.cluster): record.metrics.get(metric) for record in records}
    return {key: value for key, value in values.items() if value is not None}


def format_estimate(interval, decimals=2):
    """Format `interval`, as a percentage if `decimals` is 0. A half is rounded away from zero."""
    scale, unit = (1, "") if decimals else (100, "%")
    scale *= 1 + 1e-9
    value, *bounds = (f"{scale * number:z.{decimals}f}" for number in interval if number is not None)
    return f"{value}{unit} [{', '.join(bounds)}]" if bounds else f"{value}{unit}"


def format_mean(run, label, metric, decimals=2, **tags):
    """Format the mean over the items that have all `tags`."""
    return format_estimate(estimate_metric(metric, get_scores(run, label, metric, **tags)).interval, decimals)


def format_gain(run, label, baseline="vanilla", metric="answer_logprob", decimals=2, task=None):
    """Format the paired difference between `label` and `baseline` within `run`."""
    score_sets = (load_results(run).get_scores(name, metric, task) for name in (label, baseline))
    return format_estimate(estimate_metric(metric, *score_sets).interval, decimals)


def format_task_difference(run, label, metric, task, baseline_task, decimals=2):
    """Format `metric` on `task` minus that on `baseline_task`, which has the same questions under another condition."""
    score_sets = (
        {key._replace(task=""): value for key, value in load_results(run).get_scores(label, metric, name).items()}
        for name in (task, baseline_task)
    )
    return format_estimate(estimate_metric(metric, *score_sets).interval, decimals)


def format_group_difference(values, in_group, decimals):
    """Format the mean of `values` within a group minus the mean outside it, with the interval of a regression slope."""
    (y, x), clusters = align_scores(values, in_group)
    y, x = np.array(y) - np.mean(y), np.array(x) - np.mean(x)
    slope = x @ y / (x @ x)
    return format_estimate(mean_interval(slope + x * (y - slope * x) / x.var(), clusters), decimals)


def format_derived_mean(run, label, read_value, decimals=2):
    """Format the mean of `read_value(record)` over the records that were not skipped."""
    records = [record for record in load_results(run).records_by_label[label] if "skipped" not in record.tags]
    return format_estimate(
        mean_interval(list(map(read_value, records)), [record.cluster for record in records]), decimals
    )
