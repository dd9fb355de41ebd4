"""Parses a list or an object that JSON, Python, pandas or NumPy has serialised into a table cell."""

import ast
import contextlib
import json
import re
import warnings

_STRING_LITERAL = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\"""")
_STRING_LIST = re.compile(rf"\[\s*(?:(?:{_STRING_LITERAL.pattern})[\s,]*)++\]")
_CONTAINER_START = re.compile(
    r"""\[\s*(?:['"“‘\[{]|np\.\w+\()|\{\s*['"]|\(\s*(?:'[^']*'|"[^"]*"),|(?:np\.)?array\(\["""
)


class VerbatimFloat(float):
    """A float whose `str` is its source text, since the answer 3.10 differs from 3.1."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


def parse_literal(text: str) -> object:
    """Return the list or dict that `text` represents, or `text` itself if it does not start like one.

    Raise `ValueError` if it starts like one, but is malformed.
    """
    if text.startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(text, parse_float=VerbatimFloat)
    if not _CONTAINER_START.match(text):
        return text
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of unknown escape sequences
            if _STRING_LIST.fullmatch(text):
                # NumPy writes no commas between strings, and Python would concatenate them.
                return [ast.literal_eval(literal) for literal in _STRING_LITERAL.findall(text)]
            return _convert_node(ast.parse(text, mode="eval").body)
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError(f"malformed list or object: {text[:40]!r}") from error


def _convert_node(node: ast.expr | None) -> object:
    """Convert `node` to a value without executing it. A call such as `array([...])` gives its first argument."""
    if isinstance(node, ast.Call) and node.args:
        return _convert_node(node.args[0])
    if isinstance(node, ast.List | ast.Tuple | ast.Set):
        return [_convert_node(element) for element in node.elts]
    if isinstance(node, ast.Dict):
        return {_convert_node(key): _convert_node(value) for key, value in zip(node.keys, node.values, strict=True)}
    if node is None:
        raise ValueError("** unpacking is not a literal")
    return ast.literal_eval(node)
