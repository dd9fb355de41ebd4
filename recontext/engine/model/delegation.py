"""A descriptor that exposes an attribute of a component as an attribute of its owner."""

from typing import Any


class Delegate:
    """Reads `owner.name` as `getattr(owner, component_name).name`, where `name` is the descriptor's own name."""

    def __init__(self, component_name: str) -> None:
        self._component_name = component_name

    def __set_name__(self, owner_class: type, name: str) -> None:
        self._name = name

    def __get__(self, owner: object | None, owner_class: type | None = None) -> Any:
        if owner is None:
            return self
        return getattr(getattr(owner, self._component_name), self._name)
