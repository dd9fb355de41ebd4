"""Keep a control matched to the stored records of its method when the two join a run at different times."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from experiments.execution.job import Job
from experiments.methods.stored_options import UNMATCHED_OPTIONS
from experiments.record import to_json_value
from experiments.storage.source_hash import serialize_option
from experiments.store import RunWriter
from probes.measure import IMPLICIT_OPTIONS
from recontext.errors import InputError


def match_controls(run: RunWriter, job: Job, task: str) -> Job:
    """Return `job` with each control given the options of its method, if that has results on `task` but is not listed.

    Raise InputError if a control would still have other options than the method that it matches.
    """
    measured_labels = {label for _, result_task, _, label in run.result_keys if result_task == task}
    stored = {
        label: options for label, options in run.read_pins().get_options(task).items() if label in measured_labels
    }
    listed_labels = job.labels
    unlisted = {label: options for label, options in stored.items() if label not in listed_labels}
    job = replace(job, measures=[measure.adopt_stored_options(unlisted) for measure in job.measures])
    _check_control_options(job, stored)
    return job


def _check_control_options(job: Job, stored: Mapping[str, Mapping[str, Any]]) -> None:
    listed = {series.label: to_json_value(serialize_option(series.options)) for series in job.series}
    options_by_label = {label: {**IMPLICIT_OPTIONS, **options} for label, options in {**stored, **listed}.items()}
    for label, control_options in options_by_label.items():
        match = control_options.get("match")
        if not isinstance(match, str) or match not in options_by_label or listed.keys().isdisjoint((label, match)):
            continue
        if label not in listed and match in stored:  # A stored mismatch does not stop the method itself.
            continue
        method_options = options_by_label[match]
        for name in sorted((control_options.keys() & method_options.keys()) - set(UNMATCHED_OPTIONS)):
            if control_options[name] != method_options[name]:
                raise InputError(
                    f"The control {label} matches {match} with {name}={control_options[name]}, but in this run {match} "
                    f"has {name}={method_options[name]}. Use the same options for both, or a new run directory."
                )
