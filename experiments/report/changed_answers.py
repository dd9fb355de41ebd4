"""List the questions whose answer a method corrected or broke, relative to the baseline."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import cast

from experiments.record import Record
from experiments.report.text_summary import ACCURACY_METRIC, describe_method, get_compared_methods
from paper_figs.figure_data import ModelResults
from paper_figs.rendering.display_names import format_display_name


@dataclass(frozen=True)
class QuestionDetails:
    """One question, with one method's replayed evidence and the replies of all methods."""

    text: str
    answers: list[str]
    gold: list[str]
    rounds: list[list[tuple[str, bool]]]
    """For each round, its new sentences as (text, is_gold)."""
    replies: list[tuple[str, str, bool]]
    """For each method, (display name, reply, is_correct)."""


@dataclass
class AnswerChanges:
    """The questions on which the correctness of one method differs from the baseline's."""

    model: str
    method: str
    corrected: list[QuestionDetails] = field(default_factory=list)
    broken: list[QuestionDetails] = field(default_factory=list)
    first_unchanged: QuestionDetails | None = None
    compared_count: int = 0

    def select_example(self) -> tuple[str, QuestionDetails]:
        """Return a description of the selection rule, and the question to show in full."""
        if self.corrected:
            return f"the first that {self.method} corrected", self.corrected[0]
        if self.broken:
            return f"the first that {self.method} broke, since it corrected none", self.broken[0]
        assert self.first_unchanged
        return f"the first one, since {self.method} corrected and broke none", self.first_unchanged


def find_changed_answers(results: ModelResults) -> Iterator[AnswerChanges]:
    """Yield the changes of each compared method in `results` that has replies to the baseline's questions."""
    records_by_item: dict[tuple[str, str], dict[str, Record]] = defaultdict(dict)
    for record in cast(list[Record], results.records):
        if record.role == "method" and record.output is not None and record.metrics.get(ACCURACY_METRIC) is not None:
            records_by_item[record.task, record.item][record.method] = record
    for method in get_compared_methods(results):
        changes = AnswerChanges(results.display_name, describe_method(method))
        for item_records in records_by_item.values():
            if method not in item_records or results.baseline not in item_records:
                continue
            changes.compared_count += 1
            is_correct = _is_correct(item_records[method])
            if is_correct != _is_correct(item_records[results.baseline]):
                questions = changes.corrected if is_correct else changes.broken
                questions.append(_build_question_details(results, method, item_records))
            elif changes.first_unchanged is None:
                changes.first_unchanged = _build_question_details(results, method, item_records)
        if changes.compared_count:
            yield changes


def _is_correct(record: Record) -> bool:
    return bool(record.metrics[ACCURACY_METRIC])


def _build_question_details(results: ModelResults, method: str, item_records: Mapping[str, Record]) -> QuestionDetails:
    """Describe one item with the evidence of `method`. `item_records` maps each label to its record of that item."""
    replies = [
        (format_display_name(results.format_method_label(label)), str(record.output), _is_correct(record))
        for label, record in item_records.items()
    ]
    method_record = item_records[method]
    texts = method_record.texts
    return QuestionDetails(
        text=texts.get("question") or f"{method_record.task}, item {method_record.item}",
        answers=texts.get("answers", []),
        gold=texts.get("gold", []),
        rounds=texts.get("replayed", []),
        replies=replies,
    )
