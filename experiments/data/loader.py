"""Opens a task as a dataset."""

from collections.abc import Callable

from experiments.data.chat_dataset import ChatDataset
from experiments.data.dataset import Dataset
from experiments.data.file_dataset import FileDataset
from experiments.data.paraphrase_dataset import ParaphraseDataset
from experiments.data.synthetic_dataset import SyntheticDataset
from experiments.data.task import Task
from recontext import tasks
from recontext.errors import InputError

_BUILTIN_DATASETS: dict[str, Callable[[Task], Dataset]] = {
    "builtin": SyntheticDataset,
    **{f"builtin:{kind}": SyntheticDataset for kind in tasks.ALL_KINDS},
    "builtin:chat": ChatDataset,
    "builtin:paraphrase": ParaphraseDataset,
}


def open_task(task: Task, *, stored_digest: str | None = None) -> Dataset:
    """Validate the options and every record of `task`, without a tokenizer or a model.

    Args:
        task: The data, and how to build its contexts.
        stored_digest: The `Dataset.digest` of the run being resumed, if any. That run's options are fixed, so one that
            has no effect is accepted, and a hub set is hashed over the same rows as in that run.

    Returns:
        The dataset, which builds its items on demand.

    Raises:
        InputError: If an option is invalid or has no effect, or if a record is invalid. The message names the option,
            or the file, line and field.
    """
    task.check_option_combinations()
    if task.is_builtin and task.data not in _BUILTIN_DATASETS:
        kind = task.data.partition(":")[2]
        raise InputError(f"There is no built-in task {kind!r}. Choose from {', '.join(_BUILTIN_DATASETS)}.")
    dataset = _BUILTIN_DATASETS[task.data](task) if task.is_builtin else FileDataset(task, stored_digest)
    if stored_digest is None:
        dataset.check_options()
    return dataset
