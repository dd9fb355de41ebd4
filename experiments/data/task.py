"""The options that select questions and control how their contexts are built."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Literal, get_args

from experiments.data.field_paths import FieldPath, format_field_paths, parse_field_paths
from recontext.errors import InputError
from recontext.text.item import Scoring

AnswerStyle = Literal["auto", "short", "long"]

FILE_EXTENSIONS = (".gz", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_MAX_BUILTIN_LIMIT = 100_000
_MINIMUM_VALUES = {"limit": 1, "skip": 0, "per_cluster": 1, "length": 1, "max_new_tokens": 1, "distractors": 0}
_FILE_ONLY_OPTIONS = (
    *("subset", "split", "cut", "document", "filler", "encoding", "per_cluster"),
    *("fields", "require_all_answers"),
)


# The field names are keys in run.json and in TOML files, and the field docstrings are the flags' help text.
@dataclass(frozen=True)
class Task:
    """Which questions to ask, and how to build their contexts. See docs/data.md."""

    data: str = "builtin"
    """A JSON, JSON lines or CSV file, a hub set as owner/name, `builtin`, or one built-in task, as `builtin:chat`."""
    name: str = ""
    """The label in reports. The default is the file's stem."""
    subset: str | None = None
    """The configuration of a hub set."""
    split: str | None = None
    """The split of a hub set. Required if it has several."""
    limit: int | None = None
    """The number of questions to ask. The default is all, or 24 of a built-in task."""
    skip: int = 0
    """Skip this many questions first, to separate development and test questions."""
    shuffle: bool = False
    """Apply skip and limit to a seeded order of the questions, not to the file's."""
    seed: int = 0
    """Seeds the shuffle, the depths and the distractors."""
    length: int | None = None
    """Context length in tokens, reached by dropping or adding whole distractor passages."""
    depth: float | None = None
    """The position of the gold passage, from 0 (first) to 1 (last). The default is seeded for each item."""
    cut: bool = False
    """Truncate a single text that is longer than `length`. Otherwise it is an error."""
    max_new_tokens: int | None = None
    """The maximum answer length in tokens. The default is the benchmark's, or else fits the data's answers."""
    pack: bool = False
    """Put the passages of many questions into shared documents of `length` tokens, each of which is prefilled once."""
    distractors: int | None = None
    """With pack: how many of each question's distractors to include. The default is 2, or all of a built-in task."""
    document: str | None = None
    """A text file that all the questions are about. `data` then needs no contexts."""
    filler: str | None = None
    """Another question file, whose passages also serve as distractors. For `data` that has too few for `length`."""
    encoding: str | None = None
    """The encoding of files that are not Unicode, such as cp1252 or gbk. By default it is detected and logged."""
    scoring: str = "strict"
    """How answers are compared: strict, helmet for the rules behind the paper's tables, or a scorer as module:name."""
    per_cluster: int | None = None
    """Keep at most this many questions of each story, article or other cluster, before skip and limit."""
    answer_style: AnswerStyle = "auto"
    """Whether the prompt and the token limit are for short or long answers. auto follows the data's gold answers."""
    fields: str | Mapping[str, str] | None = None
    """The path of each field that has another name or is nested, such as question=qa.text,answers=qa.gold."""
    require_all_answers: bool = False
    """A reply must name all of a question's answers. By default they are alternatives, and one suffices."""

    def __post_init__(self) -> None:
        if isinstance(self.fields, Mapping):  # A task must be hashable.
            object.__setattr__(self, "fields", format_field_paths(self.fields) or None)
        self.parse_fields()
        for option, minimum in _MINIMUM_VALUES.items():
            value = getattr(self, option)
            if value is not None and (type(value) is not int or value < minimum):
                raise InputError(f"{option} must be an integer of at least {minimum}, got {value!r}.")
        if self.depth is not None and not (isinstance(self.depth, int | float) and 0 <= self.depth <= 1):
            raise InputError(f"depth must be from 0 (first) to 1 (last), got {self.depth!r}.")
        if self.scoring not in get_args(Scoring) and not self.has_custom_scorer:
            raise InputError(f"scoring must be {' or '.join(get_args(Scoring))}, or module:name, got {self.scoring!r}.")
        if self.answer_style not in get_args(AnswerStyle):
            raise InputError(f"answer_style must be auto, short or long, got {self.answer_style!r}.")

    def check_option_combinations(self) -> None:
        """Raise `InputError` if the options conflict, or if one lacks another that it requires.

        The constructor does not check this, since flags and a TOML file may each supply part of a task.
        """
        if self.cut and self.length is None:
            raise InputError("cut needs a length to truncate to. Set length.")
        if self.pack and self.length is None:
            raise InputError("pack needs a length: the token count of each shared document. Set length.")
        if self.filler is not None and self.length is None:
            raise InputError(f"filler needs a length to fill with {self.filler}. Set length.")
        if self.distractors is not None and not self.pack:
            raise InputError(
                f"distractors is for pack, and is {self.distractors} without it. Set pack, or remove distractors: "
                "an unpacked question keeps as many of its distractors as fit."
            )
        if self.pack:
            self.reject_options(("depth", "cut", "document"), "pack, which puts whole passages at seeded depths")
        if self.document is not None:
            self.reject_options(("depth", "filler"), "document, which is one whole text")
        if self.is_builtin:
            self.reject_options(_FILE_ONLY_OPTIONS, "a built-in task, which is generated")
            if (self.limit or 0) > _MAX_BUILTIN_LIMIT:
                raise InputError(
                    f"limit is {self.limit:,}, and a built-in task generates at most {_MAX_BUILTIN_LIMIT:,} questions. "
                    "Lower limit."
                )

    def reject_options(self, options: tuple[str, ...], conflict: str) -> None:
        """Raise `InputError` if one of `options` differs from its default. `conflict` names what excludes them."""
        for option in options:
            value = getattr(self, option)
            if value != getattr(Task, option):
                raise InputError(f"{option} cannot be set with {conflict}, got {value!r}. Remove {option}.")

    def parse_fields(self) -> dict[str, FieldPath]:
        """Return the path of each field that `fields` names. Raise `InputError` if it is invalid."""
        return parse_field_paths(None if self.fields is None else str(self.fields))

    @property
    def has_custom_scorer(self) -> bool:
        """Whether `scoring` names a user's function."""
        return ":" in str(self.scoring)

    @property
    def is_builtin(self) -> bool:
        """Whether `data` names a generated task."""
        return self.data.partition(":")[0] == "builtin"

    @property
    def label(self) -> str:
        """`name`, or else the stem of `data` joined with `subset`."""
        stem = PurePath(self.data).name
        for extension in FILE_EXTENSIONS:
            if stem.lower().endswith(extension):
                stem = stem[: -len(extension)]
        return self.name or "-".join(filter(None, (stem.replace("builtin:", ""), self.subset)))
