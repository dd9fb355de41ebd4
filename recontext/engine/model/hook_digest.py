"""A digest of a hook that is the same in every process: its source and the values that it reads."""

import dis
import inspect
import re
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from recontext.engine.model.code_inspection import get_closure_variables, is_user_module
from recontext.engine.model.fingerprint import hash_json, hash_tensor
from recontext.engine.model.function_source import AccessPath, analyze_function

_MODULE_BOOKKEEPING = frozenset(vars(nn.Module())) - {"_parameters", "_buffers", "_modules"}
_Outputs = frozenset[AccessPath]
_NO_OUTPUTS: _Outputs = frozenset()


def digest_hooks(hooks: list[Any], model: nn.Module) -> str:
    """Return a digest of `hooks`, in order. Modules of `model` that they refer to count by name."""
    return hash_json(_ValueDescriber(model).describe(hooks))


def digest_hook_point(point: HookPoint, model: nn.Module) -> str:
    """Return a digest of the forward and backward hooks of `point`, without TransformerLens's wrappers."""
    user_hooks = {handle.hook.id: handle.user_hook for handle in (*point.fwd_hooks, *point.bwd_hooks)}
    registries = (point._forward_hooks, point._backward_hooks)
    hooks = [[user_hooks.get(hook_id, hook) for hook_id, hook in registry.items()] for registry in registries]
    return digest_hooks(hooks, model)


def _is_library(module_name: object) -> bool:
    name = str(module_name)
    return name != "__main__" and not is_user_module(name, getattr(sys.modules.get(name), "__file__", None))


def _find_names(code: CodeType, operation_names: tuple[str, ...]) -> Iterator[str]:
    """Yield the names that `code`, or a function inside it, loads with one of these bytecode operations."""
    instructions = dis.get_instructions(code)
    yield from (instruction.argval for instruction in instructions if instruction.opname in operation_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _find_names(constant, operation_names)


def _get_variables(function: FunctionType, is_library: bool) -> dict[str, Any]:
    """Return the globals, closure variables and default arguments that `function` can read."""
    code = function.__code__
    variables: dict[str, Any] = {}
    if not is_library:
        names = sorted(set(_find_names(code, ("LOAD_GLOBAL",))))
        attribute_names = sorted(set(_find_names(code, ("LOAD_ATTR",))))
        variables = {name: function.__globals__[name] for name in names if name in function.__globals__}
        for module_name, module in list(variables.items()):
            if isinstance(module, ModuleType) and not _is_library(module.__name__):
                variables[module_name] = {name: vars(module)[name] for name in attribute_names if name in vars(module)}
    variables |= get_closure_variables(function)
    parameter_names = code.co_varnames[: code.co_argcount]
    variables |= zip(reversed(parameter_names), reversed(function.__defaults__ or ()), strict=False)
    return variables | (function.__kwdefaults__ or {})


def _get_methods(cls: type) -> dict[str, FunctionType]:
    """Return the methods that the user wrote for `cls` and its base classes."""
    members = {name: member for base in cls.__mro__[::-1] for name, member in vars(base).items()}
    return {
        name: member
        for name, member in sorted(members.items())
        if isinstance(member, FunctionType)
        and (name == "__call__" or not name.startswith("__"))
        and not _is_library(member.__module__)
    }


def _is_data_attribute(name: str, member: object) -> bool:
    return not (name.startswith(("__", "_abc_")) or isinstance(member, property) or inspect.ismethoddescriptor(member))


def _get_written_attributes(method: FunctionType) -> _Outputs:
    code = method.__code__
    return _select_outputs(analyze_function(code).outputs, code.co_varnames[0]) if code.co_argcount else _NO_OUTPUTS


def _select_outputs(outputs: _Outputs, key: object) -> _Outputs:
    return frozenset(path[1:] for path in outputs if path[:1] == (key,))


def _describe_tensor(tensor: Tensor) -> list[str]:
    hasher = xxhash.xxh3_128()
    hash_tensor(hasher, tensor.to_dense())
    return [str(tensor.dtype), str(tuple(tensor.shape)), hasher.hexdigest()]


class _ValueDescriber:
    """Converts Python values to JSON values. `outputs` are the parts of a value that a hook writes, and are skipped."""

    def __init__(self, model: nn.Module) -> None:
        self._module_labels = {id(module): f"module {name}" for name, module in model.named_modules()}
        self._ancestor_ids: list[int] = []

    def describe(self, value: Any, outputs: _Outputs = _NO_OUTPUTS) -> Any:
        """Return `value` as a JSON value, without the members at the paths in `outputs`."""
        if isinstance(value, bool | int | float | str | None):
            return value
        if id(value) in self._module_labels or id(value) in self._ancestor_ids:
            return self._module_labels.get(id(value), "cycle")
        self._ancestor_ids.append(id(value))
        try:
            if callable(value) and "version" in getattr(value, "__dict__", ()):
                return ["version", self.describe(value.version)]
            return self._describe_by_type(value, outputs)
        finally:
            self._ancestor_ids.pop()

    def _describe_by_type(self, value: Any, outputs: _Outputs) -> Any:
        match value:
            case torch.Tensor():
                return _describe_tensor(value)
            case np.ndarray() if value.dtype != object:
                return [str(value.dtype), value.shape, xxhash.xxh3_128_hexdigest(value.tobytes())]
            case list() | tuple() | np.ndarray():
                return self._describe_members(dict(enumerate(value)), outputs)
            case set() | frozenset():
                return sorted(hash_json(self.describe(member)) for member in value)
            case Mapping():
                return self._describe_members(value, outputs)
            case partial():
                return self._describe_call(value.func, value.args, value.keywords)
            case MethodType():
                return self._describe_call(value.__func__, (value.__self__,), {})
            case FunctionType():
                return self._describe_call(value, (), {})
            case type() | ModuleType():
                return value.__name__
        return self._describe_object(value, outputs)

    def _describe_members(self, members: Mapping[Any, Any], outputs: _Outputs) -> list[Any]:
        return [
            [self.describe(key), self.describe(member, _select_outputs(outputs, key))]
            for key, member in members.items()
            if (key,) not in outputs
        ]

    def _describe_call(self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
        """Describe a function together with the arguments that are already bound to it."""
        if isinstance(function, MethodType):
            function, arguments = function.__func__, (function.__self__, *arguments)
        if not isinstance(function, FunctionType):
            return self.describe([function, arguments, keywords])
        code = function.__code__
        is_library = _is_library(function.__globals__.get("__name__"))
        source = analyze_function(code)
        bound_arguments = dict(zip(code.co_varnames[: code.co_argcount], arguments, strict=False))
        variables = _get_variables(function, is_library) | bound_arguments | keywords
        return [
            code.co_qualname if is_library else source.text,
            self._describe_members(variables, source.outputs),
            self.describe(arguments[code.co_argcount :]),
        ]

    def _describe_object(self, value: Any, outputs: _Outputs) -> list[Any]:
        cls = type(value)
        if (wrapped := inspect.getattr_static(value, "__wrapped__", None)) is not None:
            return [cls.__qualname__, self.describe(wrapped)]
        if isinstance(value, nn.Module):
            attributes = {name: member for name, member in vars(value).items() if name not in _MODULE_BOOKKEEPING}
            for registry_name in ("_parameters", "_buffers", "_modules"):
                attributes |= attributes.pop(registry_name)
        elif is_dataclass(value):
            attributes = {field.name: getattr(value, field.name, None) for field in fields(value)}
        elif isinstance(value, SimpleNamespace | Namespace) or not _is_library(cls.__module__):
            names = [name for name, member in inspect.getmembers_static(value) if _is_data_attribute(name, member)]
            attributes = {name: getattr(value, name, None) for name in names}
        else:
            return [cls.__qualname__, re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))]
        methods = _get_methods(cls)
        outputs = outputs.union(*map(_get_written_attributes, methods.values()))
        return [cls.__qualname__, self.describe(methods), self._describe_members(attributes, outputs)]
