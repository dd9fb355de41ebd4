"""The paths and questions of `recontext ask`, and the document that the paths form."""

import os
import re
import shlex
from collections.abc import Sequence

from recontext.errors import InputError
from recontext.text.file_io import read_text

_FILE_NAME = re.compile(r"[\w./\\:~*-]*[\w*]\.[a-z][a-z0-9]{0,7}", re.ASCII)


def parse_arguments(
    first_argument: str | None, later_arguments: Sequence[str], files: list[str] | None
) -> tuple[list[str], tuple[str, ...]]:
    """Return the paths and the questions. The first argument is a path, unless `--file` gives `files`."""
    if first_argument and first_argument.startswith("--"):
        raise InputError(f"There is no option {first_argument}. See recontext ask --help.")
    arguments = () if first_argument is None else (first_argument, *later_arguments)
    paths, questions = (files, arguments) if files else (list(arguments[:1]), arguments[1:])
    if not questions or not all(question.strip() for question in questions):
        raise InputError(
            f'A question is empty or missing, got {list(questions)}. Write: recontext ask PATH "QUESTION".'
        )
    _reject_paths_as_questions(paths, questions)
    return paths, questions


def _reject_paths_as_questions(paths: Sequence[str], questions: Sequence[str]) -> None:
    """Raise InputError if one of `questions` is an existing path, or has the form of a file name."""
    extra_paths = [question for question in questions if os.path.exists(question) or _FILE_NAME.fullmatch(question)]
    if extra_paths:
        flags = " ".join(f"--file {shlex.quote(path)}" for path in (*paths, *extra_paths))
        raise InputError(
            f"The question {extra_paths[0]!r} is a path. To read several paths, write: "
            f'recontext ask {flags} "QUESTION". If it is a question, end it with "?".'
        )


def read_source(paths: list[str], labels_files: bool, encoding: str | None) -> str:
    """Return the document's text: segments for a directory, a chat or with `labels_files`, and else plain text."""
    # Deferred, because they import NumPy.
    from recontext.text.file_segments import load_file_segments
    from recontext.text.message_files import parse_chat
    from recontext.text.segments import join_segments

    if labels_files or (paths != ["-"] and os.path.isdir(paths[0])):
        return join_segments(load_file_segments(paths, encoding=encoding))
    text = read_text(paths[0], encoding=encoding)
    messages = parse_chat(text, "Standard input" if paths == ["-"] else paths[0])
    return text if messages is None else join_segments(messages)
