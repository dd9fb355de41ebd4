"""The dataclasses of a summary. Their field names are the keys of `recontext report --json`."""

from dataclasses import dataclass, field
from typing import Any

from experiments.storage.expected_records import TaskProgress


@dataclass
class SummaryRow:
    """A mean over `n` items, and its difference from the baseline over the `n_paired` items that both have."""

    model: str
    task: str
    method: str
    metric: str
    n: int
    mean: float
    mean_low: float | None = None
    mean_high: float | None = None
    n_paired: int | None = None
    delta: float | None = None
    low: float | None = None
    high: float | None = None
    matched: str | None = None
    """For a control, the method whose replay length it was given."""
    role: str = "method"
    clusters: int | None = None
    """The number of clusters among the `n` items."""


@dataclass(frozen=True)
class MethodRank:
    """A method's rank among the others, averaged over the paper's columns. 1 is best."""

    model: str
    method: str
    columns: int
    average_rank: float


@dataclass(frozen=True)
class GoldShare:
    """A method's gain in answer_logprob, as a share of the gain from replaying the gold evidence."""

    model: str
    task: str
    method: str
    n: int
    share: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class FailureCount:
    """The number of items on which a method or probe failed. They are excluded from its means."""

    model: str
    task: str
    method: str
    failed: int
    attempted: int
    commonest_error: str


@dataclass(frozen=True)
class EvidenceCount:
    """The sum of one record tag, such as `cut_evidence`, and the number of items on which it is nonzero."""

    model: str
    task: str
    method: str | None
    """None if the tag describes the items, and so holds for every method."""
    tag: str
    total: int
    affected_items: int
    items: int


@dataclass(frozen=True)
class MeasureDescription:
    """The role, name, options and arm that a label denotes on a task."""

    task: str
    method: str
    role: str
    name: str
    options: dict[str, Any]
    arm: str | None


@dataclass(frozen=True)
class SampleSizes:
    """The numbers of items, documents and clusters of one model on one task."""

    model: str
    task: str
    items: int
    documents: int | None
    """None if the records do not name their documents."""
    clusters: int
    scoring: str | None
    """The rules by which answers were scored, if the run names them."""


@dataclass
class Summary:
    """Means, differences from the `baseline` method, and the sample sizes and notes needed to cite them."""

    baseline: str
    rows: list[SummaryRow] = field(default_factory=list)
    ranks: list[MethodRank] = field(default_factory=list)
    gold_shares: list[GoldShare] = field(default_factory=list)
    failures: list[FailureCount] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    complete: bool | None = None
    """Whether every planned record exists. None if the run does not list its planned records."""
    unfinished: str | None = None
    """The progress of an incomplete run, such as `3 of 8 items`."""
    progress: list[TaskProgress] = field(default_factory=list)
    bases: list[SampleSizes] = field(default_factory=list)
    measured: list[MeasureDescription] = field(default_factory=list)
    evidence_counts: list[EvidenceCount] = field(default_factory=list)
