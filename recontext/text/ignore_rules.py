"""The rules of ignore files, for a walk that does not enter ignored directories."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

from recontext.text.file_io import read_text

_MAX_IGNORE_FILE_BYTES = 2**20
_IGNORE_FILES = (".git/info/exclude", ".gitignore", ".ignore")
"""In ascending order of precedence."""
_DIRECTORY_GROUP = re.compile(r"\(\?P<\w+>/\)")


class IgnoreRules(NamedTuple):
    """The contents of one ignore file."""

    directory: Path
    """The real path to which the patterns are relative."""
    patterns: list[tuple[re.Pattern[str], bool]]
    """Each pattern, with whether it excludes its matches."""


def is_ignored(path: Path, is_directory: bool, rules: Sequence[IgnoreRules]) -> bool:
    """Return whether the last pattern in `rules` that matches the real path `path` excludes it."""
    for directory, patterns in reversed(rules):
        relative_path = "/".join(path.parts[len(directory.parts) :]) + "/" * is_directory
        for pattern, is_exclusion in reversed(patterns):
            if pattern.search(relative_path):
                return is_exclusion
    return False


def load_ignore_rules(directory: Path) -> Iterator[IgnoreRules]:
    """Yield the rules of the ignore files in `directory`, which is a real path. Links are not followed."""
    for path in (directory / name for name in _IGNORE_FILES):
        if os.path.isfile(path) and path.resolve() == path:
            lines = read_text(path, _MAX_IGNORE_FILE_BYTES, allow_empty=True).split("\n")
            yield IgnoreRules(directory, list(filter(None, map(_compile_pattern, lines))))


def load_inherited_rules(directory: Path) -> tuple[IgnoreRules, ...]:
    """Return the rules above `directory` in its Git repository, unless they exclude `directory` itself."""
    lineage = [directory, *directory.parents]
    root_index = next((index for index, path in enumerate(lineage) if os.path.exists(path / ".git")), 0)
    rules = tuple(rule for parent in lineage[root_index:0:-1] for rule in load_ignore_rules(parent))
    return () if is_ignored(directory, True, rules) else rules


def _compile_pattern(line: str) -> tuple[re.Pattern[str], bool] | None:
    """Compile one line of an ignore file, or return None for a comment or an invalid pattern, which Git skips.

    pathspec's expression for a directory also matches its contents, so `!docs/` would include every file in it, and
    `lib/` could not be undone by a nested file. The result matches only the path itself.
    """
    try:
        expression, is_exclusion = GitIgnoreSpecPattern.pattern_to_regex(line)
        if expression is None:
            return None
        expression = _DIRECTORY_GROUP.sub("/$", expression)
        return re.compile(expression + "." * expression.endswith("/")), bool(is_exclusion)  # `a/**` excludes no `a/`.
    except (ValueError, re.error):
        return None
