"""Rebuild a control's recipe from the stored options of the method that it matches."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from experiments.methods.arm import Arm
from experiments.methods.replay_methods import Focused, ReContext, ReplayMethod
from probes.measure import RECIPE_OPTIONS

UNMATCHED_OPTIONS = ("name", "code", "seed", "generate", "alone", "evidence_only", "match")
"""The options in which a control may differ from its matched method."""

_REBUILDABLE_METHODS: dict[str, type[ReplayMethod]] = {"recontext": ReContext, "focused": Focused}


def apply_stored_options(arm: Arm, stored: Mapping[str, Any]) -> Arm:
    """Return the control `arm` with the `stored` options of its matched method in place of that method's defaults.

    Options that the user set are retained, so that the runner rejects them if they differ from `stored`.
    """
    method_class = _REBUILDABLE_METHODS.get(stored["name"])
    if method_class is None or arm.declared is None:
        return arm
    defaults = method_class(recipe=method_class.default_recipe).options
    method_options = {name: value for name, value in stored.items() if name not in UNMATCHED_OPTIONS}
    control_options = {}
    for name, value in arm.declared.options.items():
        if name in UNMATCHED_OPTIONS:
            control_options[name] = value
        elif value != defaults.get(name):
            method_options[name] = value
    method = _build_method(method_class, method_options)
    series = replace(arm.declared, options={**method.series[0].options, **control_options})
    return replace(arm, recipe=method.build_full_recipe(), declared=series)


def _build_method(method_class: type[ReplayMethod], options: Mapping[str, Any]) -> ReplayMethod:
    recipe_values = {name: options[name] for name in RECIPE_OPTIONS if name in options}
    if recipe_values.get("heads") is not None:
        recipe_values["heads"] = [tuple(head) for head in recipe_values["heads"]]
    field_values = {name: options[name] for name in method_class.list_option_fields() if name in options}
    return method_class(recipe=replace(method_class.default_recipe, **recipe_values), **field_values)
