"""Validates a task's options against its data: an option either has an effect or is an error."""

import functools
from collections.abc import Set

from experiments.data.example import Example
from experiments.data.task import Task
from recontext.errors import InputError

_NO_EFFECT_REASONS = {
    "filler": "each is about one whole text, which takes no distractors",
    "distractors": "none has both a gold passage and other passages",
    "cut": "each has several passages, of which length drops whole ones",
    "answer_style": "their format sets the wording and the token limit",
}


def find_option_conflict(example: Example, task: Task) -> str | None:
    """Return the reason why `example` cannot be built with the options of `task`, or None if it can."""
    if task.pack and example.layout == "whole":
        return "the record cannot be packed, since it is one whole text. Questions about one text share it without pack"
    if task.depth is None:
        return None
    if example.is_chat:
        return "depth cannot be set, since the messages of a chat keep their order. Remove depth"
    if not any(passage.gold for passage in example.passages):
        return "depth cannot be set, since the record has no gold passage to move. Remove depth"
    if len(example.passages) == 1 and task.length is None:
        return "depth cannot be set, since the record has one passage. Set a length, to put distractors around it"
    return None


def get_applicable_options(example: Example) -> frozenset[str]:
    """Return the names of the data-dependent task options that can have an effect on `example`."""
    gold_count = sum(passage.gold for passage in example.passages)
    is_applicable = {
        "filler": example.layout != "whole",
        "distractors": 0 < gold_count < len(example.passages),
        "cut": len(example.passages) == 1 and not example.is_chat,
        "answer_style": example.has_adjustable_limit,
    }
    return _get_interned_set(*(option for option in is_applicable if is_applicable[option]))


@functools.cache
def _get_interned_set(*options: str) -> frozenset[str]:
    """Return one shared set for equal `options`, since a dataset keeps a reference for every example."""
    return frozenset(options)


def check_options_apply(task: Task, applicable_options: Set[str]) -> None:
    """Raise `InputError` if `task` sets a data-dependent option outside `applicable_options`, or a useless shuffle."""
    for option, reason in _NO_EFFECT_REASONS.items():
        value = getattr(task, option)
        # answer_style="short" only disables the fitting, so it is valid for any data.
        is_set = value not in (getattr(Task, option), "short")
        if is_set and option not in applicable_options:
            raise InputError(
                f"{option} is {value!r}, which has no effect on the selected questions of {task.data}: {reason}. "
                f"Remove {option}."
            )
    if task.shuffle and task.limit is None and not task.skip and task.per_cluster is None:
        raise InputError(
            "shuffle has no effect without limit, skip or per_cluster, since every question is selected. "
            "Set one of them, or remove shuffle."
        )


def check_builtin_options(task: Task) -> None:
    """Raise `InputError` if `task` sets an option that has no effect on any generated task."""
    if task.shuffle:
        raise InputError(
            f"shuffle has no effect on {task.data}, whose questions are generated from the seed. "
            "Remove shuffle, and set seed or skip for other questions."
        )
    if task.answer_style == "long":
        raise InputError(f"answer_style is 'long', but the answers of {task.data} are short. Remove answer_style.")
