"""From lm-eval's `model_args` to a backbone and a recipe."""

from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any

import torch

from recontext.backbone import Backbone
from recontext.engine.model.spec import ModelSpec
from recontext.errors import InputError
from recontext.method.head_set import HeadSet
from recontext.method.recipe import Recipe

RECIPE_OPTIONS = tuple(field.name for field in fields(Recipe))
LOADING_OPTIONS = tuple(
    field.name for field in fields(ModelSpec) if field.name not in ("model", "thinking", "thinking_tokens")
)
HARNESS_OPTIONS = ("batch_size", "max_batch_size", "trust_remote_code")
"""lm-eval passes these to every model. The engine sizes its own batches, and runs no remote code."""
_NAMED_RECIPES: dict[str, Callable[[], Recipe]] = {"recontext": Recipe, "focused": Recipe.focused}


def build_recipe(recipe: Recipe | str, options: Mapping[str, Any]) -> Recipe:
    """Return `recipe`, or the recipe of that name, with the fields in `options`. `heads` may be a head file."""
    if isinstance(recipe, str) and recipe in _NAMED_RECIPES:
        recipe = _NAMED_RECIPES[recipe]()
    if not isinstance(recipe, Recipe):
        raise InputError(f"recipe must be a Recipe, {' or '.join(_NAMED_RECIPES)}, not {recipe!r:.60}.")
    changes = {name: options[name] for name in RECIPE_OPTIONS if name in options}
    if isinstance(changes.get("heads"), str):
        changes["heads"] = HeadSet.load(changes["heads"])
    return replace(recipe, **changes)


def load_backbone(pretrained: Backbone | str, options: Mapping[str, Any]) -> Backbone:
    """Return `pretrained`, or load the model of that name with the loading options in `options`."""
    loading_options = {name: options[name] for name in LOADING_OPTIONS if name in options}
    # This is the default of lm-eval's command line, even without a GPU.
    if loading_options.get("device") == "cuda:0" and not torch.cuda.is_available():
        del loading_options["device"]
    if not isinstance(pretrained, Backbone):
        return Backbone.load(pretrained, **loading_options)
    if loading_options:
        raise InputError(f"pretrained is a loaded Backbone, so {loading_options} would have no effect. Remove it.")
    return pretrained
