"""Splitting of source code at definitions, with tree-sitter."""

import importlib
import re
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING

from recontext.errors import InputError
from recontext.text.spans import Span
from recontext.text.splitters.lines import find_line_starts, shorten_label, split_at_labelled_offsets

if TYPE_CHECKING:
    from tree_sitter import Language, Node

GRAMMARS = {
    **dict.fromkeys((".py", ".pyi"), "tree_sitter_python:language"),
    **dict.fromkeys((".js", ".jsx", ".mjs", ".cjs"), "tree_sitter_javascript:language"),
    **dict.fromkeys((".ts", ".mts", ".cts"), "tree_sitter_typescript:language_typescript"),
    ".tsx": "tree_sitter_typescript:language_tsx",
    ".go": "tree_sitter_go:language",
    ".rs": "tree_sitter_rust:language",
    ".java": "tree_sitter_java:language",
    ".c": "tree_sitter_c:language",
    **dict.fromkeys((".h", ".cc", ".cpp", ".cxx", ".hh", ".hpp", ".cu", ".cuh"), "tree_sitter_cpp:language"),
}
"""By file suffix: the function that returns its grammar, as `module:name`."""

_WRAPPERS = ("decorated_definition", "export_statement", "template_declaration", "lexical_declaration")
"""Node types whose last named child may be a definition."""
_CONTAINERS = re.compile(r"class|interface|namespace|linkage|^(?:impl|trait|mod)_item$|^struct_specifier$")
"""Node types whose body is split into its members."""
_CONDITIONALS = ("preproc_if", "preproc_ifdef", "preproc_else", "preproc_elif")
_PREAMBLES = re.compile(r"comment$|^attribute_item$|^decorator$")
"""Node types that belong to the node on the next line."""
_MAX_DEPTH = 16


@cache
def _load_language(grammar: str) -> "Language":
    from tree_sitter import Language

    module_name, _, function_name = grammar.partition(":")
    return Language(getattr(importlib.import_module(module_name), function_name)())


def split_code(text: str, suffix: str = ".py") -> list[Span]:
    """Split source code into definitions, and the statements between them at blank lines.

    Args:
        text: The source code. Syntax errors are tolerated.
        suffix: The file suffix of its language.

    Returns:
        Spans that cover `text`. A definition includes its comments and decorators, and its label is its qualified name.

    Raises:
        InputError: There is no grammar for `suffix`.
    """
    if suffix not in GRAMMARS:
        raise InputError(f"suffix must be one of {', '.join(GRAMMARS)}, not {suffix!r:.60}.")
    from tree_sitter import Parser

    tree = Parser(_load_language(GRAMMARS[suffix])).parse(text.encode(errors="replace"))
    line_starts = find_line_starts(text, "\n")
    labels = {line_starts[line]: name for line, name in _iterate_span_starts(tree.root_node, (), -1)}
    return list(split_at_labelled_offsets(text, labels))


def _iterate_span_starts(body: "Node", scope: tuple[str, ...], last_line: int) -> Iterator[tuple[int, str]]:
    """Yield the first line and the label of each span in `body`, which follows the line `last_line`.

    `scope` has the names of the enclosing definitions.
    """
    preamble_line: int | None = None  # The first line of the comments directly above the node.
    follows_definition = False
    for node in _iterate_members(body):
        first_line = node.start_point.row
        if first_line <= last_line:  # It shares a line with the previous node.
            last_line = max(last_line, _get_last_line(node))
            continue
        if follows_definition or first_line > last_line + 1:
            preamble_line = None
            yield first_line, _format_name(scope)
        last_line = _get_last_line(node)
        preamble_line = first_line if preamble_line is None else preamble_line
        definition = _unwrap_definition(node)
        if definition:
            names = (*scope, _get_name(definition))
            yield preamble_line, _format_name(names)
            members = definition.child_by_field_name("body")
            if members and _CONTAINERS.search(definition.type) and len(names) < _MAX_DEPTH:
                yield from _iterate_span_starts(members, names, _get_header_line(members))
        follows_definition = definition is not None
        if not _PREAMBLES.search(node.type):
            preamble_line = None


def _iterate_members(body: "Node") -> Iterator["Node"]:
    """Yield the named children of `body`, and in place of an `#if` those that it contains."""
    pending = body.named_children[::-1]
    while pending:
        node = pending.pop()
        if node.type in _CONDITIONALS:
            pending += node.named_children[::-1]
        else:
            yield node


def _get_last_line(node: "Node") -> int:
    """Return the line of the last character of `node`. Some nodes include their line break."""
    return max(node.start_point.row, node.end_point.row - (node.end_point.column == 0))


def _get_header_line(body: "Node") -> int:
    """Return the line of the brace that opens `body`, or else the line above it."""
    return body.start_point.row - (not body.child_count or body.child(0).type != "{")


def _unwrap_definition(node: "Node") -> "Node | None":
    """Return the definition that `node` is or wraps: a named function, type or namespace."""
    while node.type in _WRAPPERS and node.named_children:
        node = node.named_children[-1]
    value = node.child_by_field_name("value") if node.type == "variable_declarator" else node
    has_body = value is not None and value.child_by_field_name("body") is not None
    return node if has_body and (_get_name(node) or _CONTAINERS.search(node.type)) else None


def _get_name(definition: "Node") -> str:
    name = definition.child_by_field_name("type" if definition.type == "impl_item" else "name")
    if name is None:  # In C, the name is the innermost declarator.
        while declarator := (name or definition).child_by_field_name("declarator"):
            name = declarator
    return (name.text or b"").decode(errors="replace") if name else ""


def _format_name(names: tuple[str, ...]) -> str:
    return shorten_label(".".join(filter(None, names)))
