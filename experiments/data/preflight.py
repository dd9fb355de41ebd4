"""Opens a task before its run, so that invalid data is rejected before torch is imported or a job is queued."""

import logging

from experiments.data import Dataset, Task, open_task


def preview_task(task: Task) -> Dataset:
    """Open `task` with its warnings suppressed, since the run logs them."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        # Options without effect are checked by the run, which accepts them if it has stored them.
        return open_task(task, stored_digest="")
    finally:
        logging.disable(previous_level)
