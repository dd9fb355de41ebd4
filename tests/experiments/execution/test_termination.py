"""A request to end the process is never recorded as a failed item."""

import signal
import sys
from types import SimpleNamespace

import pytest

from experiments.data import Task
from experiments.plan.catalogue import build_measures
from experiments.runner import Job, run_jobs
from tests.experiments.run_factories import read_records
from tests.helpers import tiny_models


def run_until_interrupted(output_directory, role, interrupt):
    """Run two items with a measure that calls `interrupt`."""

    def probe(document, item):
        interrupt()

    def select_spans(query):
        interrupt()

    measures = build_measures(probes=[probe]) if role == "probe" else build_measures([select_spans])
    job = Job(Task("builtin:needle", limit=2, length=120, max_new_tokens=1), measures)
    run_jobs(output_directory, {"command": "eval"}, [tiny_models.get_backbone()], [job])


@pytest.mark.parametrize("role", ["probe", "selector"])
def test_system_exit_ends_the_run(tmp_path, role):
    with pytest.raises(SystemExit):
        run_until_interrupted(tmp_path, role, sys.exit)
    assert read_records(tmp_path) == []


@pytest.mark.parametrize("role", ["probe", "selector"])
@pytest.mark.parametrize("requeues_left", [1, 0])
def test_submitit_signal_handler_ends_the_run(tmp_path, role, requeues_left):
    submitit = pytest.importorskip("submitit")
    utils, requeues = submitit.core.utils, []

    class Resumable(submitit.helpers.Checkpointable):
        def __call__(self): ...

    submission = utils.DelayedSubmission(Resumable())
    submission.set_timeout(1, requeues_left)
    environment = SimpleNamespace(global_rank=0, _requeue=requeues.append)
    paths = SimpleNamespace(submitted_pickle=tmp_path / "submission.pkl")
    handler = submitit.core.job_environment.SignalHandler(environment, paths, submission)
    with pytest.raises(SystemExit if requeues_left else utils.UncompletedJobError):
        run_until_interrupted(tmp_path / "run", role, lambda: handler.checkpoint_and_try_requeue(signal.SIGUSR2))
    assert read_records(tmp_path / "run") == [] and len(requeues) == requeues_left
