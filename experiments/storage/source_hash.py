"""Pin a user's measure by its `version`, or else by its source and the values that the source reads.

A measure from a module is pinned by that file and the user's files that it imports. A script or a notebook also holds
the plan, which changes as a run grows, so there only the definitions that the measure names count.
"""

import ast
import dataclasses
import functools
import hashlib
import inspect
import json
import linecache
import re
import sys
import types
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from experiments.storage.source_files import SourceFiles, find_imports, read_source, serialize_syntax
from recontext.engine.model.code_inspection import (
    FunctionNode,
    find_definitions,
    get_closure_variables,
    is_project_module,
    is_user_module,
)
from recontext.engine.model.fingerprint import hash_tensor
from recontext.errors import InputError

SOURCE, VERSION, NO_SOURCE = "source:", "version:", "no-source:"
"""The prefixes of a code pin. `NO_SOURCE` marks code that cannot be read, such as a string passed to `exec`."""

_SCALARS = (type(None), bool, int, float, complex, str, bytes, range, slice, PurePath, np.generic, torch.dtype)
_MAX_LIST_LENGTH = 1000
_MAIN_MODULES = ("__main__", "__mp_main__")
_MUTATING_METHODS = {"append", "extend", "insert", "add", "update", "setdefault", "pop", "clear"}
_LAZY_IMPORT = getattr(types, "LazyImportType", None)  # new in Python 3.15


def serialize_option(value: Any) -> Any:
    """Return `value` as JSON data. Other values, such as a tensor or a function, become `type#hash`."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, list | tuple) and len(value) <= _MAX_LIST_LENGTH:
        return [serialize_option(element) for element in value]
    if isinstance(value, Mapping):
        return {str(key): serialize_option(member) for key, member in value.items()}
    return f"{type(value).__name__}#{_ValueHasher(value).compute_digest()}"


def compute_code_pin(code: object) -> str | None:
    """Return the pin of `code`, a measure's function or class, or None for a built-in measure."""
    if code is None or (isinstance(code, type) and is_project_module(code.__module__)):
        return None
    version = getattr(code, "version", None)
    if version is not None:
        if not isinstance(version, str | int | float):
            raise InputError(f"A measure's version must be a string or a number, got {version!r:.60}.")
        return f"{VERSION}{version}"
    hasher = _ValueHasher(code)
    digest = hasher.compute_digest()
    return (SOURCE if hasher.has_source else NO_SOURCE) + digest


def _get_module_name(value: object) -> str:
    return value.__name__ if isinstance(value, ModuleType) else str(getattr(value, "__module__", None))


def _parse_definitions(function: FunctionType) -> list[FunctionNode]:
    """Return the function's syntax tree: several for lambdas that share a line, and none if there is no source."""
    code = function.__code__
    spec = function.__globals__.get("__spec__")
    try:
        if spec is not None and spec.origin == code.co_filename:
            tree = _parse_source(read_source(spec))
        else:  # Notebooks and the REPL register their input with linecache.
            tree = _parse_source("".join(linecache.getlines(code.co_filename) or inspect.findsource(function)[0]))
    except (OSError, SyntaxError):
        return []
    return find_definitions(tree, code)


_parse_source = functools.lru_cache(maxsize=32)(ast.parse)


def _find_mutated_names(tree: ast.AST) -> Iterator[str]:
    """Yield the variables and attributes that the code modifies, as in `log.append(x)` or `self.calls += 1`."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name, ctx=ast.Store()):
                yield f".{name}"
            case ast.Call(func=ast.Attribute(value=target, attr=method)) if method in _MUTATING_METHODS:
                yield getattr(target, "id", getattr(target, "attr", ""))
            case ast.Subscript(value=target, ctx=ast.Store()):
                yield getattr(target, "id", getattr(target, "attr", ""))


class _ValueHasher:
    """Hashes one value, with the source and the values that it reaches."""

    def __init__(self, root: object) -> None:
        self._root = root
        self._root_package = _get_module_name(root).partition(".")[0]
        self._files = SourceFiles(self._root_package)
        self._entry_names: set[str] = set()
        self._mutated_names: set[str] = set()
        self._visited: dict[int, object] = {}
        self.has_source = True

    def compute_digest(self) -> str:
        """Return the digest of the root value, combined with that of the source files that it reaches."""
        digest = self._hash_value(self._root)
        return (
            self._hash_value((digest, self._files.compute_digest(self._entry_names))) if self._entry_names else digest
        )

    def _hash_value(self, value: object) -> str:
        return hashlib.sha256("\0".join(self._serialize_value(value)).encode(errors="surrogatepass")).hexdigest()[:16]

    def _serialize_value(self, value: Any) -> Iterator[str]:
        if isinstance(value, _SCALARS):
            yield repr(value)
        elif isinstance(value, tuple):
            yield from map(self._hash_value, value)
        elif isinstance(value, set | frozenset):
            yield from sorted(map(self._hash_value, value))
        elif isinstance(value, torch.Tensor):
            hasher = hashlib.sha256()
            hash_tensor(hasher, value)
            yield from (str(value.shape), hasher.hexdigest())
        elif isinstance(value, np.ndarray):
            yield from (str(value.shape), hashlib.sha256(value.tobytes()).hexdigest())
        elif isinstance(value, re.Pattern):
            yield self._hash_value((value.pattern, value.flags))
        elif id(value) not in self._visited:
            self._visited[id(value)] = value
            yield from map(self._hash_value, self._get_members(value))

    def _get_members(self, value: Any) -> Iterator[object]:
        """Yield what identifies a value that may refer to itself. A library's code is identified by its name."""
        if isinstance(value, list):
            yield from value
        elif isinstance(value, Mapping):
            yield from value.items()
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, *value.keywords.items())
        elif isinstance(value, MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, property | functools.cached_property):
            yield value.fget if isinstance(value, property) else value.func
        elif isinstance(value, FunctionType) and self._is_user_code(value):
            yield from self._get_function_members(value)
        elif isinstance(value, type) and self._is_user_code(value):
            yield from self._get_class_members(value)
        elif inspect.getattr_static(value, "__wrapped__", None) is not None:
            yield value.__wrapped__
        elif isinstance(value, FunctionType) and is_project_module(value.__module__):
            yield from (value.__qualname__, *inspect.getclosurevars(value).nonlocals.items())
        elif isinstance(value, type | FunctionType | BuiltinFunctionType | np.ufunc):
            yield value.__name__
        elif not isinstance(value, ModuleType):
            yield type(value)
            yield from self._select_inputs(self._get_attributes(value), are_attributes=True)

    def _is_user_code(self, value: object) -> bool:
        name = _get_module_name(value)
        return name in _MAIN_MODULES or is_user_module(
            name, getattr(sys.modules.get(name), "__file__", None), self._root_package
        )

    def _add_file(self, value: object, name: str) -> None:
        """Add the file of the module that defines `name`, unless it is a script or a notebook."""
        self._entry_names.add(name)
        module_name = _get_module_name(value)
        spec = getattr(sys.modules.get(module_name), "__spec__", None)
        if spec is not None and module_name not in _MAIN_MODULES:
            self._files.add_module(spec)

    def _get_function_members(self, function: FunctionType) -> Iterator[object]:
        self._add_file(function, function.__qualname__.partition(".")[0])
        definitions = _parse_definitions(function)
        self.has_source &= bool(definitions)
        yield from (json.dumps(serialize_syntax(definitions), sort_keys=True), function.__defaults__)
        yield from (function.__kwdefaults__ or {}).items()
        namespace = function.__globals__ | get_closure_variables(function)
        for definition in definitions:
            if function.__name__ not in ("__init__", "__post_init__"):
                self._mutated_names.update(_find_mutated_names(definition))
            yield from self._get_outer_values(definition, namespace)

    def _get_outer_values(self, definition: ast.AST, namespace: Mapping[str, Any]) -> Iterator[object]:
        """Yield the globals and closure variables that the definition reads, and add the files that it imports."""
        nodes = list(ast.walk(definition))
        variables = [node for node in nodes if isinstance(node, ast.Name)]
        bound = {node.arg for node in nodes if isinstance(node, ast.arg)}
        bound |= {node.id for node in variables if isinstance(node.ctx, ast.Store)}
        bound |= {node.name for node in nodes[1:] if isinstance(node, ast.FunctionDef)}
        attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        self._entry_names |= attributes | {node.name for node in nodes if isinstance(node, ast.alias)}
        for module_name in find_imports(definition, namespace.get("__package__")):
            self._files.add_import(module_name)
        names = ({node.id for node in variables} - bound) & namespace.keys()
        for name, value in self._select_inputs({name: namespace[name] for name in names}):
            if not isinstance(value, ModuleType):
                yield name, value
            elif self._is_user_code(value):
                yield from self._get_module_values(value, attributes)
            else:
                yield name, value.__name__

    def _get_module_values(self, module: ModuleType, attributes: set[str]) -> Iterator[object]:
        self._add_file(module, module.__name__)
        for name, value in self._select_inputs({name: vars(module)[name] for name in attributes & vars(module).keys()}):
            if not isinstance(value, ModuleType):
                yield name, value
            elif value.__name__ == f"{module.__name__}.{name}":
                yield from self._get_module_values(value, attributes)

    def _get_class_members(self, cls: type) -> Iterator[object]:
        self._add_file(cls, cls.__qualname__.partition(".")[0])
        yield cls.__bases__
        attributes = {}
        for name, member in sorted(vars(cls).items()):
            if isinstance(member, FunctionType):
                # Dataclasses and the interpreter generate special methods, which differ between Python versions.
                if name == "__call__" or not name.startswith("__") or self._has_user_source(member):
                    yield name, member
            elif not name.startswith(("__", "_abc_")) and not (name.startswith("_") and name.endswith("_")):
                attributes[name] = member
        yield from self._select_inputs(attributes, are_attributes=True)

    def _has_user_source(self, method: FunctionType) -> bool:
        return self._is_user_code(method) and not hasattr(method, "__wrapped__") and bool(_parse_definitions(method))

    def _get_attributes(self, instance: Any) -> dict[str, Any]:
        """Return an object's state, or nothing for a library's opaque object."""
        cls = type(instance)
        attributes = dict(getattr(instance, "__dict__", {}))
        if isinstance(instance, torch.nn.Module) and not is_project_module(cls.__module__):
            options = {name: value for name, value in attributes.items() if isinstance(value, _SCALARS)}
            return options | dict(instance.named_children()) | instance._parameters | instance._buffers
        if dataclasses.is_dataclass(instance):
            return {field.name: getattr(instance, field.name, None) for field in dataclasses.fields(instance)}
        if not (isinstance(instance, SimpleNamespace) or self._is_user_code(cls)):
            return {}
        attributes |= {name: getattr(instance, name, None) for name in getattr(cls, "__slots__", ())}
        cached = {name for name in attributes if isinstance(getattr(cls, name, None), functools.cached_property)}
        return {name: value for name, value in attributes.items() if name not in cached}

    def _select_inputs(self, values: Mapping[str, Any], are_attributes: bool = False) -> Iterator[tuple[str, Any]]:
        """Yield names and values in order, without the logs, caches and counters that the code itself writes."""
        for name, value in sorted(values.items()):
            is_filled = isinstance(value, list | dict | set | deque) and name in self._mutated_names
            is_assigned = are_attributes and f".{name}" in self._mutated_names
            if not (is_filled or is_assigned):
                yield name, value.resolve() if type(value) is _LAZY_IMPORT else value
