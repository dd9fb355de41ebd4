"""A question as parsed from its file, before a context is built, and the hashes that identify it.

Item ids and the digests in stored runs are hashes of `Passage` and `Example`. The names and the order of their fields,
and the values of `layout` and `kind`, must therefore not change.
"""

import hashlib
import json
from dataclasses import dataclass
from typing import Literal

from recontext.text.spans import format_label

CharacterRange = tuple[int, int]
"""The start and end offsets of a substring."""


@dataclass(frozen=True)
class Passage:
    """One part of a context. Its `str` is the text that the context contains for it."""

    title: str
    text: str
    gold: bool = False
    labelled: tuple[CharacterRange, ...] = ()
    """The ranges of `text` that the data labels as evidence."""
    mentions: tuple[CharacterRange, ...] = ()
    """The ranges of `text` that contain an answer or a quote. The sentences that overlap them are evidence."""
    inferred: bool = False
    """Whether `mentions` come from a search for the answer, and not from a quote or an offset in the data."""
    label: str = ""
    """The speaker and date of a chat message, which is replayed with each of its sentences."""

    @property
    def heading(self) -> str:
        """The title's line or the label, which precedes `text` in a context."""
        return f"Title: {self.title}\n" if self.title else format_label(self.label)

    def __str__(self) -> str:
        return self.heading + self.text


@dataclass(frozen=True)
class Example:
    """A question with its gold answers and its passages."""

    question: str
    answers: tuple[str, ...]
    passages: tuple[Passage, ...]
    key: str = ""
    """Equal for the examples that count as one question. The default is the question with its answers."""
    layout: Literal["seeded", "given", "whole"] = "seeded"
    """`seeded` puts gold passages at seeded depths. `given` keeps the file's order unless the task sets a depth.
    `whole` is a single text or a chat, which takes no distractors."""
    kind: Literal["qa", "choice", "claim"] = "qa"
    demo: str = ""
    max_new_tokens: int = 20
    stop_at_newline: bool = True
    source: str = ""
    """Equal for the questions about one article or story, if the format identifies it."""
    cluster: str = ""
    """The value of the record's `cluster` field."""
    needs_all_answers: bool = False
    """Whether `answers` are the parts of one answer, and not alternatives."""

    @property
    def is_chat(self) -> bool:
        """Whether the passages are the messages of a chat."""
        return bool(self.passages[0].label)

    @property
    def required_answers(self) -> tuple[str, ...]:
        """The distinct answers if a reply must name all of them, else none."""
        return tuple(dict.fromkeys(self.answers)) if self.needs_all_answers else ()

    @property
    def complete_answers(self) -> tuple[str, ...]:
        """The replies that are right in full."""
        return (", ".join(self.required_answers),) if self.needs_all_answers else self.answers

    @property
    def question_id(self) -> str:
        """A hash that is equal for the examples that count as one question."""
        return compute_short_hash(self.key or [self.question, self.answers])

    @property
    def has_adjustable_limit(self) -> bool:
        """Whether the answer is free text, and the format has no published token limit."""
        return self.kind == "qa" and self.max_new_tokens == Example.max_new_tokens

    @property
    def prompt_key(self) -> str:
        """A hash that is equal for the examples whose prompts have the same wording."""
        return compute_short_hash([self.kind, self.demo, self.needs_all_answers])

    @property
    def digest(self) -> str:
        """A hash of the record's content. Runs pin it, so an optional field is hashed only if the file sets it."""
        content = vars(self).copy()
        del content["source"]
        for name in ("cluster", "needs_all_answers"):
            if not content[name]:
                del content[name]
        return compute_hash(content)


@dataclass(frozen=True)
class RecordWarning:
    """A problem with one record. Equal warnings are counted, and logged once for the file."""

    message: str
    """Completes the sentence "N of M records ..."."""
    is_skipped: bool = True
    """Whether the record yields no example."""


ParseResult = Example | RecordWarning
UNANSWERABLE_WARNING = RecordWarning("are unanswerable, and are skipped")


def compute_hash(value: object) -> str:
    """Return the SHA-256 of `value`, which consists of JSON values and dataclasses. It is equal in every process."""
    return hashlib.sha256(json.dumps(value, default=_get_hashed_fields).encode()).hexdigest()


def compute_short_hash(value: object) -> str:
    """Return the first 12 characters of `compute_hash(value)`."""
    return compute_hash(value)[:12]


def hash_passages(passages: tuple[Passage, ...]) -> str:
    """Hash the titles or labels and the texts of `passages`, in order, without their evidence."""
    return compute_hash([(passage.title or passage.label, passage.text) for passage in passages])


def _get_hashed_fields(instance: object) -> dict[str, object]:
    """Return the fields of `instance` that stored hashes cover: all but `inferred` and an empty `label`."""
    fields = vars(instance).items()
    return {name: value for name, value in fields if name != "inferred" and (name, value) != ("label", "")}
