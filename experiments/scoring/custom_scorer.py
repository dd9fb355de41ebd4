"""Loads and calls a user's scorer, which the task option `scoring` names as `module:name`."""

import inspect
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np

from experiments.module_loader import import_reference
from recontext.errors import InputError
from recontext.text.item import Item

_MATCH_METRICS = ("exact_match", "substring_match", "f1")


def load_scorer(reference: str) -> Callable[[str, Item], Any]:
    """Import the scorer `reference`. Raise `InputError` unless it is a function of an output and an item."""
    scorer: Any = import_reference(reference)
    try:
        inspect.signature(scorer).bind("output", "item")
    except (TypeError, ValueError) as error:
        raise InputError(f"scoring is {reference}, which must be a function of (output, item): {error}.") from error
    return scorer


def apply_scorer(output: str, item: Item) -> dict[str, float]:
    """Return the match metrics that `item.scorer` gives `output`. A single number is the value of all three."""
    assert item.scorer is not None
    result = item.scorer(output, item)
    scores = dict(result) if isinstance(result, Mapping) else dict.fromkeys(_MATCH_METRICS, result)
    for name, value in scores.items():
        if name not in _MATCH_METRICS or not isinstance(value, Real | np.bool) or not 0 <= float(value) <= 1:
            raise InputError(
                f"The scorer returned {result!r:.60}. Return a number from 0 to 1, or a dict of such numbers with keys "
                f"among {', '.join(_MATCH_METRICS)}."
            )
    return {name: float(value) for name, value in scores.items()}
