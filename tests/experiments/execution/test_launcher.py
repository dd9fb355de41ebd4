import json
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from experiments.execution.launcher import SlurmOptions, launch_shards
from experiments.store import read_run
from experiments.summary import summarise
from recontext.errors import InputError
from tests.experiments.fixtures import fake_jobs
from tests.experiments.fixtures.fake_worker import write_fake_run


def install_fake_commands(directory, monkeypatch, **scripts):
    """Make these shell scripts the only programs on the PATH."""
    (directory / "bin").mkdir()
    for name, script in scripts.items():
        path = directory / "bin" / name.replace("_", "-")
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
    monkeypatch.setenv("PATH", str(directory / "bin"))


def test_workers_give_the_same_summary_as_one_process(tmp_path):
    for workers in (1, 3):
        launch_shards(partial(write_fake_run, tmp_path / str(workers)), workers=workers, run_directory=tmp_path)
    assert len(list(tmp_path.glob("3/*.jsonl"))) == 3
    assert summarise(tmp_path / "3").rows == summarise(tmp_path / "1").rows != []


@pytest.mark.parametrize(
    ("visible", "expected"), [("3,5,6", ["3", "5"]), ("3", ["3", "3"]), ("", ["", ""]), (None, ["GPU-a", "GPU-b"])]
)
def test_worker_gets_one_gpu_and_a_share_of_the_threads(tmp_path, monkeypatch, visible, expected):
    install_fake_commands(tmp_path, monkeypatch, nvidia_smi="echo GPU-a; echo GPU-b")
    monkeypatch.setenv("OMP_NUM_THREADS", "6")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    before = dict(os.environ)
    launch_shards(partial(fake_jobs.write_environment, tmp_path), workers=2, run_directory=tmp_path)
    assert [json.loads((tmp_path / f"{i}.json").read_text()) for i in range(2)] == [[gpu, "3"] for gpu in expected]
    assert dict(os.environ) == before


def test_worker_input_error_stops_other_workers_and_is_raised(tmp_path, capfd):
    with pytest.raises(InputError, match=r"^No such model\.$"):
        launch_shards(fake_jobs.raise_in_second_shard, workers=2, run_directory=tmp_path)
    assert "Traceback" not in capfd.readouterr().err


def test_killed_worker_is_reported_and_other_workers_finish(tmp_path):
    with pytest.raises(InputError, match=r"^Shard 0/2 was killed by signal 9\. Finished"):
        launch_shards(partial(fake_jobs.crash_in_first_shard, tmp_path), workers=2, run_directory=tmp_path)
    assert {record["item"] for record in read_run(tmp_path).records()} == {f"i{i}" for i in (0, 2, 1, 3, 5, 7, 9, 11)}


@pytest.mark.parametrize(
    ("send_signal", "signal_number", "status"), [(os.killpg, signal.SIGINT, 130), (os.kill, signal.SIGKILL, -9)]
)
def test_workers_exit_with_their_parent(tmp_path, send_signal, signal_number, status):
    parent = subprocess.Popen(
        [sys.executable, "-m", fake_jobs.__name__, tmp_path],
        cwd=Path(__file__).parents[3],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    assert [parent.stdout.readline() for _ in range(2)] == ["hanging\n"] * 2
    send_signal(parent.pid, signal_number)
    _, errors = parent.communicate(timeout=20)  # The pipes close only when every worker has exited.
    assert (parent.returncode, "Traceback" in errors) == (status, False)


def test_launcher_rejects_invalid_options(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="workers must be at least 1"):
        launch_shards(print, workers=0, run_directory=tmp_path)
    with pytest.raises(InputError, match=r"slurm\.minutes must be at least 1"):
        SlurmOptions(minutes=0)
    monkeypatch.setitem(sys.modules, "submitit", None)
    with pytest.raises(InputError, match=r"\.\[slurm\]"):
        launch_shards(print, slurm=SlurmOptions(), run_directory=tmp_path)


def test_slurm_requires_its_commands(tmp_path, monkeypatch):
    pytest.importorskip("submitit")
    install_fake_commands(tmp_path, monkeypatch)
    with pytest.raises(InputError, match="sbatch is not on the PATH"):
        launch_shards(print, slurm=SlurmOptions(), run_directory=tmp_path)


def test_slurm_submits_a_requeueable_array_and_reports_rejection(tmp_path, monkeypatch):
    pytest.importorskip("submitit")
    sbatch = f"/bin/cp \"$1\" '{tmp_path}/script'; echo 'invalid partition' >&2; exit 1"
    install_fake_commands(tmp_path, monkeypatch, sbatch=sbatch, srun="", squeue="")
    with pytest.raises(InputError, match=r"Slurm rejected the job: .*invalid partition"):
        launch_shards(print, workers=3, slurm=SlurmOptions(partition="gpu", memory_gb=8), run_directory=tmp_path)
    flags = {line.removeprefix("#SBATCH --") for line in (tmp_path / "script").read_text().splitlines()}
    assert {"array=0-2%3", "partition=gpu", "gpus-per-node=1", "mem=8G", "time=240", "requeue"} <= flags
