"""Inspection of users' Python code, shared by the digests of hooks and of measures. It does not import torch."""

import ast
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

FunctionNode = ast.FunctionDef | ast.Lambda

_PROJECT_PACKAGES = ("recontext", "probes", "experiments", "paper_figs", "toy_memory")
_INSTALL_DIRECTORIES = {"site-packages", "dist-packages"}


def is_project_module(name: str) -> bool:
    """Return whether the module `name` is part of this toolkit."""
    return name.partition(".")[0] in _PROJECT_PACKAGES


def is_user_module(name: str, location: str | None, root_package: str = "") -> bool:
    """Return whether the module at `location` is the user's: not an installed library, unless in `root_package`."""
    if is_project_module(name):
        return False
    package, path = name.partition(".")[0], Path(location or "")
    if _INSTALL_DIRECTORIES.intersection(path.parts):
        return package == root_package
    if location is None:
        return package not in sys.stdlib_module_names
    return not path.is_relative_to(sysconfig.get_path("stdlib"))


def find_definitions(tree: ast.AST, code: CodeType) -> list[FunctionNode]:
    """Return the functions in `tree` with the name and first line of `code`, outermost first.

    There are several only for lambdas that share a line.
    """
    functions = [node for node in ast.walk(tree) if isinstance(node, FunctionNode)]
    return [node for node in functions if _get_name_and_line(node) == (code.co_name, code.co_firstlineno)]


def _get_name_and_line(node: FunctionNode) -> tuple[str, int]:
    if isinstance(node, ast.Lambda):
        return "<lambda>", node.lineno
    return node.name, node.decorator_list[0].lineno if node.decorator_list else node.lineno


def get_closure_variables(function: FunctionType) -> dict[str, Any]:
    """Return the closure variables of `function` by name, without those that are not assigned yet."""
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            variables[name] = cell.cell_contents
    return variables
