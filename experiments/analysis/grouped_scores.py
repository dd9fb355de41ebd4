"""Group the metrics of records by model, task and label."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from experiments.analysis.derived_metrics import derive_metrics
from experiments.record import Record
from paper_figs.item_scores import ItemKey, Scores

_RISE_METRIC = "rises_every_round"
_RISE_SUBSETS = {
    "rises_if_gold_on_top": ("gold_on_top", True),
    "rises_if_pool_holds_gold": ("holds_gold", True),
    "rises_if_pool_lacks_gold": ("holds_gold", False),
    "rises_if_pool_grew": ("grew_every_round", True),
}
"""Derived metrics: `_RISE_METRIC` restricted to the records with this (tag, value)."""


@dataclass
class MethodScores:
    """The results of one label of a method or probe on one task."""

    example: Record
    """One of its records, which supplies the role, name, options and arm."""
    scores: dict[str, Scores] = field(default_factory=lambda: defaultdict(dict))
    """By metric."""
    attempted_items: set[ItemKey] = field(default_factory=set)
    documents: set[str | None] = field(default_factory=set)
    error_counts: Counter[str] = field(default_factory=Counter)
    item_kinds: set[str] = field(default_factory=set)
    matched_methods: set[str] = field(default_factory=set)
    """For a control, the methods whose replay length it was given."""

    def add_record(self, record: Record, question_count: int) -> None:
        """Add the metrics of `record`, or count its error. `question_count` questions share its document."""
        key = ItemKey(record.task, record.item, record.cluster)
        self.attempted_items.add(key)
        if record.failed:
            self.error_counts[str(record.error)] += 1
            return
        self.documents.add(record.document)
        self.item_kinds.add(record.kind)
        if record.tags.get("matched"):
            self.matched_methods.add(str(record.tags["matched"]))
        for metric, value in record.metrics.items():
            if value is not None:
                self.scores[metric][key] = float(value)
        if record.role == "method":
            for metric, value in derive_metrics(record, question_count):
                self.scores[metric][key] = value
        rises = record.metrics.get(_RISE_METRIC)
        if rises is not None:
            for metric, (tag, tag_value) in _RISE_SUBSETS.items():
                if record.tags.get(tag) == tag_value:
                    self.scores[metric][key] = float(rises)


ScoresByLabel = dict[str, MethodScores]


def _get_document_key(record: Record) -> tuple[str, str, str, str]:
    return record.model, record.task, record.method, record.document or record.item


def group_scores(records: Sequence[Record]) -> dict[str, dict[str, ScoresByLabel]]:
    """Group `records` by model, task and label, and derive `pair_accuracy` for pairs of claims."""
    groups: dict[str, dict[str, ScoresByLabel]] = defaultdict(lambda: defaultdict(dict))
    claim_pairs = defaultdict(list)
    question_counts = Counter(_get_document_key(record) for record in records if not record.failed)
    for record in records:
        scores_by_label = groups[record.model][record.task]
        if record.method not in scores_by_label:
            scores_by_label[record.method] = MethodScores(record)
        scores_by_label[record.method].add_record(record, question_counts[_get_document_key(record)])
        if record.kind == "claim":
            pair_id = str(record.tags.get("pair", record.cluster))
            claim_pairs[record.model, record.method, ItemKey(record.task, pair_id, record.cluster)].append(record)
    for (model, label, pair_key), claims in claim_pairs.items():
        outcomes = [None if claim.failed else claim.metrics.get("exact_match") for claim in claims]
        # An incomplete pair is easier to get right than a complete one, so it is excluded.
        if len(outcomes) > 1 and None not in outcomes:
            groups[model][pair_key.task][label].scores["pair_accuracy"][pair_key] = float(all(outcomes))
    return groups


def pool_tasks(tasks: Iterable[Mapping[str, MethodScores]]) -> ScoresByLabel:
    """Merge the scores of each label over `tasks`. Errors and item kinds are not carried over."""
    pooled_by_label: ScoresByLabel = {}
    for scores_by_label in tasks:
        for label, method_scores in scores_by_label.items():
            pooled = pooled_by_label.setdefault(label, MethodScores(method_scores.example))
            pooled.attempted_items |= method_scores.attempted_items
            pooled.documents |= method_scores.documents
            pooled.matched_methods |= method_scores.matched_methods
            for metric, scores in method_scores.scores.items():
                pooled.scores[metric] |= scores
    return pooled_by_label


def get_example_records(scores_by_label: Mapping[str, MethodScores]) -> dict[str, Record]:
    """Return one record for each label of `scores_by_label`."""
    return {label: method_scores.example for label, method_scores in scores_by_label.items()}
