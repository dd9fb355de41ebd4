"""Flag groups that several commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from cyclopts import Parameter

from experiments.data.task import Task
from experiments.plan.recipe_options import RecipeOptions
from recontext.engine.model.spec import ModelSpec
from recontext.errors import InputError


class _FlagGroup:
    """Records which flags were passed, because a flag passed at its default value still overrides a TOML file."""

    explicit_flags: dict[str, Any]

    def __new__(cls, **explicit_flags: Any) -> Self:
        group = super().__new__(cls)
        object.__setattr__(group, "explicit_flags", explicit_flags)
        return group

    def __post_init__(self) -> None:
        """Skip the dataclass's validation. It runs later, on the flags merged with the TOML file's values."""


@dataclass(frozen=True)
class _ModelFlagGroup(_FlagGroup, ModelSpec):
    pass


@dataclass(frozen=True)
class _TaskFlagGroup(_FlagGroup, Task):
    fields: str | None = None
    """The path of each field that has another name or is nested, such as question=qa.text,answers=qa.gold."""


@dataclass(frozen=True)
class _RecipeFlagGroup(_FlagGroup, RecipeOptions):
    selector: Annotated[None, Parameter(parse=False)] = None


ModelFlags = Annotated[_ModelFlagGroup | None, Parameter(name="*", group="Model")]
TaskFlags = Annotated[_TaskFlagGroup | None, Parameter(name="*", group="Data")]
RecipeFlags = Annotated[_RecipeFlagGroup | None, Parameter(name="*", group="Recipe")]
CacheDir = Annotated[
    Path | None, Parameter(help="Store complete and partial prefills in this directory, and reuse them.")
]
WordingName = Annotated[
    Literal["quoted", "paper", "long"] | None,
    Parameter(help="The prompt's wording. Default: quoted, with which a reply starts with its answer."),
]


def get_explicit_flags(group: _FlagGroup | None) -> dict[str, Any]:
    """Return the flags of `group` that were passed on the command line."""
    return dict(group.explicit_flags) if group else {}


def reject_scoring_flag(task: _FlagGroup | None) -> None:
    """Raise InputError if `--scoring` is in `task`, for a command that scores no answer."""
    task_flags = get_explicit_flags(task)
    if "scoring" in task_flags:
        raise InputError(f"--scoring {task_flags['scoring']} would change nothing: probes score no answer. Remove it.")
