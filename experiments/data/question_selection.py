"""Selects a task's questions by its options `shuffle`, `per_cluster`, `skip` and `limit`, in that order."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from experiments.data.example import compute_hash
from experiments.data.task import Task
from recontext.errors import InputError


def select_questions(cluster_by_question: Mapping[str, str], task: Task) -> set[str]:
    """Return the question ids that `task` selects. `cluster_by_question` has every question, in the file's order."""
    question_ids = list(cluster_by_question)
    if task.shuffle:
        question_ids.sort(key=lambda question_id: compute_hash([task.seed, question_id]))
    if task.per_cluster:
        if len(set(cluster_by_question.values())) == len(question_ids):
            raise InputError(
                f"per_cluster is {task.per_cluster}, but each question of {task.data} is its own cluster. "
                "Remove per_cluster."
            )
        question_ids = list(_limit_per_cluster(question_ids, cluster_by_question, task.per_cluster))
    if task.skip >= len(question_ids):
        qualifier = " within per_cluster" if task.per_cluster else ""
        raise InputError(
            f"{task.data} has {len(question_ids)} questions{qualifier}, and skip is {task.skip}: none is left. "
            "Lower skip."
        )
    return set(question_ids[task.skip :][: task.limit])


def _limit_per_cluster(
    question_ids: Iterable[str], cluster_by_question: Mapping[str, str], max_count: int
) -> Iterator[str]:
    """Yield the first `max_count` of `question_ids` in each cluster."""
    counts: Counter[str] = Counter()
    for question_id in question_ids:
        cluster = cluster_by_question[question_id]
        counts[cluster] += 1
        if counts[cluster] <= max_count:
            yield question_id
