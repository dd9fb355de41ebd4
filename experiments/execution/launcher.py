"""Run each shard of a run: in local worker processes, or as a Slurm job array."""

import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from experiments.storage.shards import Shard
from recontext.errors import InputError

ShardFunction = Callable[[Shard], None]

RESUME_HINT = "Finished records are stored. Rerun the command to resume."

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_MAX_POLL_SECONDS = 30
_RESULT_TIMEOUT_SECONDS = 15


@dataclass(frozen=True)
class SlurmOptions:
    """The resources that each task of the job array requests."""

    partition: str | None = None
    """Submit the workers to this Slurm partition, as a job array."""
    minutes: int = 240
    """Time limit. A task that nears it is requeued, and resumes."""
    gpus: int = 1
    """GPUs for each task; 0 for none."""
    cpus: int = 4
    """Cores for each task."""
    memory_gb: int | None = None
    """Memory for each task, if not the cluster's default."""
    account: str | None = None
    """Account to charge."""
    qos: str | None = None
    """Quality of service."""
    constraint: str | None = None
    """Node features, such as a kind of GPU."""
    requeues: int = 10
    """How often a task may reach its time limit and start again. Pre-emptions are not counted."""

    def __post_init__(self) -> None:
        for name, minimum in {"minutes": 1, "gpus": 0, "cpus": 1, "memory_gb": 1, "requeues": 0}.items():
            value = getattr(self, name)
            if value is not None and value < minimum:
                raise InputError(f"slurm.{name} must be at least {minimum}, got {value}.")


def launch_shards(
    run_shard: ShardFunction, *, workers: int = 1, slurm: SlurmOptions | None = None, run_directory: str | Path
) -> None:
    """Call `run_shard((i, workers))` for each i, and wait for all calls.

    Args:
        run_shard: Runs or resumes one shard. It must be picklable.
        workers: The number of shards. A single local worker runs in this process.
        slurm: If given, the workers are tasks of a Slurm job array, and otherwise local processes.
        run_directory: Slurm's logs are written to its `slurm` subdirectory.

    Raises:
        InputError: If a worker raises one or crashes, or Slurm rejects the job.
    """
    if workers < 1:
        raise InputError(f"workers must be at least 1, got {workers}.")
    if slurm is not None:
        _run_on_slurm(run_shard, workers, slurm, Path(run_directory))
    elif workers == 1:
        run_shard((0, 1))
    else:
        _run_locally(run_shard, workers)


def _try_shard(run_shard: ShardFunction, shard: Shard) -> str | None:
    """Run `shard`, and return the message of any InputError, which must cross a process boundary as a value."""
    try:
        run_shard(shard)
    except InputError as error:
        return str(error)
    return None


def _run_locally(run_shard: ShardFunction, workers: int) -> None:
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
    pickled_function = pickle.dumps(run_shard)
    processes: dict[Any, tuple[int, BaseProcess]] = {}
    crashes = []
    try:
        for index, variables in enumerate(_build_worker_environments(workers)):
            receiver, sender = context.Pipe(duplex=False)
            worker = context.Process(target=_run_worker, args=(pickled_function, (index, workers), sender))
            with sender, _set_environment(variables):
                worker.start()
                processes[receiver] = index, worker
        while processes:
            ready: Any = wait(list(processes))[0]
            try:
                message = ready.recv()
            except EOFError:
                message = None
            if message is not None:
                raise InputError(message)
            index, process = processes[ready]
            process.join()
            del processes[ready]
            ready.close()
            if exit_code := process.exitcode:
                cause = f"ended with status {exit_code}" if exit_code > 0 else f"was killed by signal {-exit_code}"
                crashes.append(f"Shard {index}/{workers} {cause}.")
    finally:
        for _, process in processes.values():
            process.kill()  # Records are durable, so no cleanup is needed.
        for _, process in processes.values():
            process.join()
    if crashes:
        raise InputError(" ".join([*sorted(crashes), RESUME_HINT]))


def _run_worker(pickled_function: bytes, shard: Shard, sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches every process, and the parent handles it.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    sender.send(_try_shard(pickle.loads(pickled_function), shard))


def _exit_with_parent() -> None:
    """Exit when the parent process does, since an orphan would keep its GPU and its shard's lock."""
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()
        os._exit(1)


def _build_worker_environments(workers: int) -> list[dict[str, str]]:
    """Return each worker's environment variables: an equal share of the threads, and one GPU if there are any."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    thread_limit = os.environ.get("OMP_NUM_THREADS", "")
    thread_count = int(thread_limit) if thread_limit.isdecimal() else core_count
    thread_variables = dict.fromkeys(_THREAD_VARIABLES, str(max(1, thread_count // workers)))
    gpus = _list_gpus()
    if not gpus:
        return [thread_variables] * workers
    if workers > len(gpus):
        print(f"{workers} workers share {len(gpus)} GPU(s), and each loads a copy of the model.", file=sys.stderr)
    return [thread_variables | {"CUDA_VISIBLE_DEVICES": gpus[index % len(gpus)]} for index in range(workers)]


def _list_gpus() -> list[str]:
    device_list = os.environ.get("CUDA_VISIBLE_DEVICES")
    if device_list is None and shutil.which("nvidia-smi"):
        # By UUID, as CUDA may number the GPUs in another order than nvidia-smi does.
        query = subprocess.run(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True)
        device_list = query.stdout.decode() if query.returncode == 0 else ""
    names = (device_list or "").replace(",", " ").split()
    return names[: names.index("-1")] if "-1" in names else names


@contextmanager
def _set_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set `variables` for the block. A child must inherit them, since it may import torch before this module runs."""
    original = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)


def _run_on_slurm(run_shard: ShardFunction, workers: int, options: SlurmOptions, run_directory: Path) -> None:
    try:
        import submitit
    except ImportError as error:
        raise InputError("Slurm needs submitit: pip install '.[slurm]'.") from error
    for program in ("sbatch", "srun", "squeue"):
        if not shutil.which(program):
            raise InputError(f"Slurm's {program} is not on the PATH. Submit from a login node, or use local workers.")

    class CheckpointableShard(submitit.helpers.Checkpointable):
        """A stateless task, since submitit requeues only a checkpointable one. The run directory has the state."""

        def __call__(self, shard: Shard) -> str | None:
            return _try_shard(run_shard, shard)

    log_directory = run_directory / "slurm"
    executor = submitit.SlurmExecutor(log_directory, max_num_timeout=options.requeues)
    executor.update_parameters(
        job_name="recontext",
        partition=options.partition,
        time=options.minutes,
        gpus_per_node=options.gpus or None,
        cpus_per_task=options.cpus,
        mem=f"{options.memory_gb}G" if options.memory_gb else None,
        account=options.account,
        qos=options.qos,
        constraint=options.constraint,
        wckey=None,
        signal_delay_s=min(90, options.minutes * 15),
        srun_args=[f"--cpus-per-task={options.cpus}"],  # From Slurm 22.05, srun does not inherit it.
        additional_parameters={"requeue": True},
    )
    try:
        tasks = executor.map_array(CheckpointableShard(), [(index, workers) for index in range(workers)])
    except submitit.core.utils.FailedJobError as error:
        raise InputError(f"Slurm rejected the job: {error}") from error
    except OSError as error:
        raise InputError(f"Cannot submit from {log_directory}: {error}") from error
    job_id = tasks[0].job_id.split("_")[0]
    print(f"Submitted Slurm job {job_id} with {workers} task(s). Logs are in {log_directory}.", file=sys.stderr)
    try:
        _wait_for_job(job_id)
    except KeyboardInterrupt:
        print(f"Slurm job {job_id} is still running. To stop it: scancel {job_id}", file=sys.stderr)
        raise
    _raise_failures(tasks)


def _wait_for_job(job_id: str) -> None:
    """Poll squeue until the job ends. submitit polls sacct, and hangs on a killed task if accounting is disabled."""
    delay = 1.0
    previous_status = None
    while True:
        queue = subprocess.run(["squeue", "-h", "-r", "-o", "%T", "-j", job_id], capture_output=True, text=True)
        states = queue.stdout.lower().split()
        if not states and (queue.returncode == 0 or "Invalid job id" in queue.stderr):
            return
        status = ", ".join(f"{states.count(state)} {state}" for state in sorted(set(states))) or queue.stderr.strip()
        if status != previous_status:
            print(f"Slurm job {job_id}: {status}", file=sys.stderr)
        time.sleep(delay)
        delay = min(delay * 1.2, _MAX_POLL_SECONDS)
        previous_status = status


def _raise_failures(tasks: list[Any]) -> None:
    # A shared file system may show the last result late.
    deadline = time.monotonic() + _RESULT_TIMEOUT_SECONDS
    while not all(task.paths.result_pickle.exists() for task in tasks) and time.monotonic() < deadline:
        time.sleep(1)
    crashes = []
    for index, task in enumerate(tasks):
        if not task.paths.result_pickle.exists() or task.exception():
            crashes.append(f"Shard {index}/{len(tasks)} did not finish; see {task.paths.stderr}.")
        elif task.result() is not None:
            raise InputError(task.result())
    if crashes:
        raise InputError(" ".join([*crashes, RESUME_HINT]))
