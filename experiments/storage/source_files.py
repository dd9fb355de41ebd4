"""Find, parse and hash a user's source files, following their import statements. Nothing is imported."""

import ast
import hashlib
import importlib.util
import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from recontext.engine.model.code_inspection import is_user_module

_DYNAMIC_LOOKUPS = {"globals", "locals", "vars", "getattr", "eval", "exec", "__dict__"}

_loaded_sources: dict[int, tuple[ModuleSpec, bytes]] = {}
"""By the id of a loaded module's spec, its source when it was first hashed. A reload creates a new spec."""


def read_source(spec: ModuleSpec) -> bytes:
    """Return the module's source. A loaded module keeps running its old code, so later edits are not read."""
    if id(spec) in _loaded_sources:
        return _loaded_sources[id(spec)][1]
    source = Path(str(spec.origin)).read_bytes()
    if getattr(sys.modules.get(spec.name), "__spec__", None) is spec:
        _loaded_sources[id(spec)] = spec, source
    return source


def serialize_syntax(node: Any) -> Any:
    """Return a syntax tree as JSON data, without positions or the empty fields that vary between Python versions."""
    if isinstance(node, ast.AST):
        children = {name: serialize_syntax(child) for name, child in ast.iter_fields(node) if child}
        if isinstance(node, ast.Constant):
            children = {"value": repr(node.value)}
        return [type(node).__name__, children]
    return [serialize_syntax(child) for child in node] if isinstance(node, list) else repr(node)


def find_imports(tree: ast.AST, package: str | None) -> Iterator[str]:
    """Yield the absolute name of each module that `tree` may import, also inside functions or by a literal name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # A relative import outside a package fails when it runs.
                parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{parent}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            yield from (str(argument.value) for argument in node.args[:1] if isinstance(argument, ast.Constant))


class _SourceFile:
    """The top-level statements of one parsed file."""

    def __init__(self, name: str, statements: Sequence[ast.stmt]) -> None:
        self.name = name
        self.statements = statements
        # A decorator may register its function, and Python itself calls a module's __getattr__.
        self._prunable_functions = {
            statement.name
            for statement in statements
            if isinstance(statement, ast.FunctionDef)
            and not (statement.decorator_list or statement.name.startswith("__"))
        }

    def is_reachable(self, statement: ast.stmt, used_names: set[str]) -> bool:
        """Return False for a function that no used code can call, and for an assignment to its attributes."""
        match statement:
            case ast.FunctionDef(name=name) | ast.Assign(targets=[ast.Attribute(value=ast.Name(id=name))]):
                is_used = name in used_names or not _DYNAMIC_LOOKUPS.isdisjoint(used_names)
                return is_used or name not in self._prunable_functions
        return True


class SourceFiles:
    """A set of the user's source files that is closed under imports. `root_package` counts even if installed."""

    def __init__(self, root_package: str) -> None:
        self._root_package = root_package
        self._files: dict[str, _SourceFile] = {}

    def add_import(self, name: str) -> None:
        """Add the user's files that `import name` executes: the module and its parent packages."""
        top_level, *parts = name.split(".")
        try:
            spec = importlib.util.find_spec(top_level)
        except (ImportError, ValueError):  # A module such as __main__ has no spec.
            return
        while spec is not None:
            locations = list(spec.submodule_search_locations or ())
            if not is_user_module(spec.name, next(iter(locations), spec.origin), self._root_package):
                return
            self.add_module(spec)
            if not (parts and locations):
                return
            child = f"{spec.name}.{parts.pop(0)}"
            spec = getattr(sys.modules.get(child), "__spec__", None) or _find_submodule(child, locations)

    def add_module(self, spec: ModuleSpec) -> None:
        """Add the module's file, and every file of the user's that it imports."""
        path = Path(spec.origin or "")
        if path.suffix != ".py" or str(path) in self._files:
            return
        try:
            tree = ast.parse(read_source(spec))
        except (OSError, SyntaxError):  # The item that imports it fails, with the traceback.
            return
        self._files[str(path)] = _SourceFile(path.name, tree.body)
        for name in (spec.parent or "", *find_imports(tree, spec.parent)):
            self.add_import(name)

    def compute_digest(self, entry_names: Iterable[str]) -> str:
        """Hash the files' syntax, without top-level functions that `entry_names` and the other code never name."""
        used_names = set(entry_names)
        pending = [(file, statement) for file in self._files.values() for statement in file.statements]
        while reachable := [pair for pair in pending if pair[0].is_reachable(pair[1], used_names)]:
            pending = [pair for pair in pending if not pair[0].is_reachable(pair[1], used_names)]
            for _, statement in reachable:
                used_names.update(_find_identifiers(statement))
        serialized = []
        for file in self._files.values():
            statements = [statement for statement in file.statements if file.is_reachable(statement, used_names)]
            serialized.append(json.dumps([file.name, serialize_syntax(statements)], sort_keys=True))
        return hashlib.sha256("\n".join(sorted(serialized)).encode()).hexdigest()


def _find_submodule(name: str, locations: list[str]) -> ModuleSpec | None:
    """Search by the last part of `name`, since a namespace package's dotted name needs its parent to be loaded."""
    match = PathFinder.find_spec(name.rpartition(".")[2], locations)
    if match is None:
        return None
    spec = ModuleSpec(name, None, origin=match.origin)
    spec.submodule_search_locations = match.submodule_search_locations and list(match.submodule_search_locations)
    return spec


def _find_identifiers(statement: ast.stmt) -> Iterator[str]:
    """Yield the names that `statement` uses, including the words of its strings, which may be looked up as names."""
    docstrings = {id(node.value) for node in ast.walk(statement) if isinstance(node, ast.Expr)}
    for node in ast.walk(statement):
        if isinstance(node, ast.Name):
            yield node.id
        elif isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.alias):
            yield node.name
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and id(node) not in docstrings:
            yield from set(re.findall(r"\w+", node.value)) - _DYNAMIC_LOOKUPS
