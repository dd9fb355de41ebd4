"""A question about one context, with its answers, its gold evidence and the evidence metrics."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from recontext.immutable import FrozenDict
from recontext.text.spans import Span, attach_label

Scoring = Literal["strict", "helmet"]
Tags = dict[str, float | str]


@dataclass(frozen=True)
class Item:
    """One question about one context.

    `id` and `cluster` are written to records, so neither may contain text from a dataset.
    """

    id: str
    context: str
    """A plain string, or the result of `join_segments`, whose spans have labels."""
    question: str
    """The question as the model receives it: for multiple choice, with the lettered options."""
    answers: tuple[str, ...]
    evidence: tuple[Span, ...] = ()
    """Gold sentences, as slices of `context`. Empty when the data has no labels."""
    cluster: str = ""
    """An id shared by items that are not independent: those about one article, one question at several depths, or a
    pair of claims."""
    kind: Literal["qa", "choice", "claim"] = "qa"
    demo: str = ""
    """Demonstrations. They follow the instruction, and are never candidates for replay."""
    max_new_tokens: int = 20
    stop_at_newline: bool = True
    tags: Tags = field(default_factory=dict)
    """Properties of the context, such as `depth` and `cut_tokens`. Copied into records."""
    scoring: Scoring = "strict"
    """The rules by which an answer is scored."""
    long_answer: bool = False
    """Whether the dataset's answers are clauses or sentences, so that the prompt must not request a short one."""
    required_answers: tuple[str, ...] = ()
    """The parts of the answer, if a reply must name all of them. `answers` then has one element, which lists them."""
    scorer: Callable[[str, "Item"], float | Mapping[str, float]] | None = None
    """A user's function of a reply and the item, whose result replaces the matches of `scoring`."""

    def __post_init__(self) -> None:
        # Every measure receives the same item, so none may be able to modify it.
        object.__setattr__(self, "answers", tuple(self.answers))
        object.__setattr__(self, "required_answers", tuple(self.required_answers))
        object.__setattr__(self, "evidence", tuple(attach_label(self.context, span) for span in self.evidence))
        object.__setattr__(self, "tags", FrozenDict(self.tags))


def _is_same_evidence(first: Span, second: Span) -> bool:
    is_duplicate = first.dedup_key == second.dedup_key
    return is_duplicate or 2 * first.count_overlap(second) >= min(len(first.text), len(second.text))


def is_gold(span: Span, gold: Sequence[Span]) -> bool:
    """Return whether `span` duplicates a sentence in `gold`, or overlaps one by at least half of the shorter."""
    return any(_is_same_evidence(span, sentence) for sentence in gold)


def compute_evidence_recall(pool: Sequence[Span], gold: Sequence[Span]) -> float | None:
    """Return the fraction of `gold` of which `pool` contains a duplicate, or at least half of the characters.

    Return None if `gold` is empty.
    """
    if not gold:
        return None
    pool_keys = {span.dedup_key for span in pool}
    recalled_count = 0
    for sentence in gold:
        covered_characters = sum(sentence.count_overlap(span) for span in pool)
        recalled_count += sentence.dedup_key in pool_keys or 2 * covered_characters >= len(sentence.text)
    return recalled_count / len(gold)


def compute_evidence_precision(pool: Sequence[Span], gold: Sequence[Span]) -> float | None:
    """Return the fraction of `pool` that matches `gold`, or None if either is empty."""
    if not pool or not gold:
        return None
    return sum(is_gold(span, gold) for span in pool) / len(pool)
