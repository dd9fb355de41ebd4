"""Recipe options and sweeps, as the command line and TOML files write them."""

import itertools
import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from recontext.engine.model.spec import Head
from recontext.errors import InputError
from recontext.method.defaults import TOP_K
from recontext.method.head_set import HeadSet
from recontext.method.recipe import Recipe
from recontext.validation import parse_field_values

_MAX_SWEEP_POINTS = 1000


@dataclass(frozen=True)
class RecipeOptions(Recipe):
    """The fields of `Recipe`, with the types that they have in flags and TOML files."""

    top_k: int | None = TOP_K
    """Tokens selected per round, K; for focused or a custom selector, sentences. 0 sets no limit."""
    heads: str | None = None  # type: ignore[assignment]
    """A head file, or layer-head pairs such as 23-7,22-7."""
    without: str | None = None
    """For focused: the part to disable, one of reread, attention, question, null, words or passage."""
    both_cues: bool = False
    """For focused: shortlist by the attention from the prompt's last tokens too, not only from the question's."""
    bridge: bool = False
    """For focused, with two or more rounds: search other passages for what the last round's best sentence names."""


RECIPE_KEYS = tuple(option.name for option in fields(RecipeOptions) if option.name != "selector")


def apply_recipe_options(recipe: Recipe, options: Mapping[str, Any], subject: str) -> Recipe:
    """Return `recipe` with `options`, which are values of `RecipeOptions`. Error messages start with `subject`."""
    values = parse_field_values(RecipeOptions, options, subject)
    if values.get("top_k") == 0:
        values["top_k"] = None
    if values.get("heads") is not None:
        values["heads"] = _parse_heads(values["heads"])
    return replace(recipe, **values)


def _parse_heads(text: str) -> HeadSet | list[Head]:
    """Parse `text` as layer-head pairs, or else load it as the path of a head file."""
    matches = [re.fullmatch(r"(\d{1,6})-(\d{1,6})", pair) for pair in text.replace(",", " ").split()]
    if not matches or not all(matches):
        return HeadSet.load(text)
    return [(int(match[1]), int(match[2])) for match in matches if match]


def expand_grid(table: Mapping[str, Any], list_options: Collection[str] = ()) -> Iterator[dict[str, Any]]:
    """Iterate over all combinations of the list values in `table`.

    The options in `list_options` take a list as their value, so only a list of lists sweeps them.
    """
    axes = [_get_axis_values(name, value, name in list_options) for name, value in table.items()]
    point_count = math.prod(map(len, axes))
    if point_count > _MAX_SWEEP_POINTS:
        raise InputError(
            f"A sweep of {', '.join(table)} has {point_count} points, and the limit is {_MAX_SWEEP_POINTS}. "
            "Split it into several tables."
        )
    return (dict(zip(table, point, strict=True)) for point in itertools.product(*axes))


def _get_axis_values(name: str, value: Any, is_list_option: bool) -> list[Any]:
    if not isinstance(value, list):
        return [value]
    if is_list_option:
        return value if any(isinstance(element, list) for element in value) else [value]
    if not value:
        raise InputError(f"{name} is an empty list, so there is nothing to run. Give at least one value.")
    return value
