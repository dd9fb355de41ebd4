"""Flag types and parsers that, unlike `flags`, import neither the data readers nor the recipe."""

from typing import Annotated

from cyclopts import Parameter

Switch = Annotated[bool, Parameter(negative="")]
"""A boolean flag without a `--no-` form."""


def split_names(text: str | None) -> list[str]:
    """Return the non-empty, stripped names in the comma-separated `text`."""
    return [name.strip() for name in (text or "").split(",") if name.strip()]
