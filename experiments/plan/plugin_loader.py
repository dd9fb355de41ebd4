"""Discover the built-in methods and probes, and name a user's."""

import importlib
import pkgutil
from typing import TypeGuard

from probes.measure import Measure


def discover_measures(package: str) -> dict[str, type[Measure]]:
    """Return the measure classes with a `name` in the modules of `package`, sorted by that name."""
    measure_classes = {}
    for module_info in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}."):
        for value in vars(importlib.import_module(module_info.name)).values():
            if is_measure_class(value) and value.name:
                measure_classes[value.name] = value
    return dict(sorted(measure_classes.items()))


def is_measure_class(value: object) -> TypeGuard[type[Measure]]:
    """Return whether `value` is a subclass of `Measure`."""
    return isinstance(value, type) and issubclass(value, Measure)


def get_reference_name(definition: object) -> str:
    """Return `module:name` for the function or class `definition`, or only its name if it is defined in a script."""
    name = getattr(definition, "__name__", type(definition).__name__)
    module_name = getattr(definition, "__module__", None)
    return name if module_name in (None, "__main__", "__mp_main__", "builtins") else f"{module_name}:{name}"
