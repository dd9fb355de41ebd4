"""Static analysis of a Python function: its normalized source, and the variables that it writes to."""

import ast
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType

from recontext.engine.model.code_inspection import FunctionNode, find_definitions

AccessPath = tuple[object, ...]
"""A variable's name followed by attribute names and constant keys: `state.counts["a"]` is (state, counts, a)."""

_MUTATING_METHODS = {"add_", "append", "appendleft", "extend", "insert", "put", "setdefault", "update", "write"}


@dataclass(frozen=True)
class FunctionSource:
    """The result of `analyze_function`."""

    text: str
    """The source without comments or formatting, or the compiled code if there is no source file."""
    outputs: frozenset[AccessPath]
    """The variables that the function assigns or appends to, such as a counter or a list of activations."""


def analyze_function(code: CodeType) -> FunctionSource:
    """Return the source and outputs of the function that was compiled to `code`."""
    return _analyze_function(code, code.co_filename)  # Code objects from different files can compare equal.


@lru_cache(maxsize=1024)
def _analyze_function(code: CodeType, filename: str) -> FunctionSource:
    node = _find_node(code)
    if node is None:
        return FunctionSource(_format_code(code), frozenset())
    return FunctionSource(ast.unparse(node), frozenset(_find_outputs(node)))


def _format_code(code: CodeType) -> str:
    constants = [_format_code(value) if isinstance(value, CodeType) else repr(value) for value in code.co_consts]
    return repr([code.co_code, code.co_names, constants])


def _find_node(code: CodeType) -> FunctionNode | None:
    try:
        tree = ast.parse("".join(inspect.findsource(code)[0]))
    except (OSError, SyntaxError):
        return None
    # Among lambdas on one line, the innermost match is the last.
    return next((node for node in reversed(find_definitions(tree, code)) if _contains_code(node, code)), None)


def _contains_code(node: FunctionNode, code: CodeType) -> bool:
    """Return whether every instruction of `code` comes from within `node`. Only a lambda can share its line."""
    if isinstance(node, ast.FunctionDef):
        return True
    start, end = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
    return all(start <= (line, column) < end for line, _, column, end_column in code.co_positions() if end_column)


def _find_outputs(function: FunctionNode) -> Iterator[AccessPath]:
    for node in ast.walk(function):
        if isinstance(node, ast.Global | ast.Nonlocal):
            yield from ((name,) for name in node.names)
        elif isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            yield _get_access_path(node)
        elif (
            isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _MUTATING_METHODS
        ):
            yield _get_access_path(node.func.value)
        elif isinstance(node, ast.Expr) and (owner := _get_set_add_owner(node.value)):
            yield _get_access_path(owner)


def _get_set_add_owner(statement: ast.expr) -> ast.expr | None:
    """Return `x` for the statement `x.add(...)`. Inside an expression, that call may be `Tensor.add`."""
    match statement:
        case ast.Call(func=ast.Attribute(value=owner, attr="add")):
            return owner
    return None


def _get_access_path(node: ast.expr) -> AccessPath:
    """Return the path of an expression, up to its first key that is not a constant."""
    keys: list[object] = []
    while isinstance(node, ast.Attribute | ast.Subscript):
        if isinstance(node, ast.Attribute):
            keys.insert(0, node.attr)
        else:
            keys = [node.slice.value, *keys] if isinstance(node.slice, ast.Constant) else []
        node = node.value
    return (node.id, *keys) if isinstance(node, ast.Name) else ()
