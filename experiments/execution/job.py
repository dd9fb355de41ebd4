"""The job, its prompt wording, and the division of its items into shards and batches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from experiments.data import Dataset, Task
from experiments.storage.shards import Shard, is_in_shard
from probes.measure import Measure, Series
from recontext.errors import InputError
from recontext.text.item import Item
from recontext.text.prompt import Wording, get_named_wording_fields

INSTRUCTIONS = {
    "choice": "Read the document, then answer the question with the letter of the right option.",
    "claim": "Read the document, then say whether the claim is true or false.",
}
_LIST_WORDING = Wording(
    instruction="Read the document, then answer the question.",
    question_suffix="\nList all the answers, separated by commas, and nothing else.",
    reply="Answer:",
)
"""For an item that needs all of its answers. The default's quotation would end the reply after the first."""

ItemGroup = Sequence[str]
"""The ids of items that share a document."""


@dataclass(frozen=True)
class Job:
    """A task, and the measures to run on its items.

    Args:
        task: The data, and how its items are built.
        measures: The methods and probes, as `build_measures` returns them.
        wording: The fields of `Wording` to override.
        only: The ids of the items to measure. Default: all items of the task.

    Raises:
        InputError: If an element of `measures` is not a `Measure`, or two have the same label.
    """

    task: Task
    measures: Sequence[Measure]
    wording: Mapping[str, str] | None = None
    only: frozenset[str] | None = None

    def __post_init__(self) -> None:
        for measure in self.measures:
            if not isinstance(measure, Measure):
                raise InputError(f"measures must be Measure objects, got {measure!r:.60}. Use `build_measures`.")
        previous_labels = set()
        for label in self.labels:
            if label in previous_labels:
                raise InputError(f"{label} is listed twice. List it once, or give each a label.")
            previous_labels.add(label)

    @property
    def series(self) -> list[Series]:
        """The series of all measures, in order."""
        return [series for measure in self.measures for series in measure.series]

    @property
    def labels(self) -> list[str]:
        """The label of each series."""
        return [series.label for series in self.series]

    def filter_item_ids(self, item_ids: Sequence[str]) -> list[str]:
        """Return the elements of `item_ids` that this job measures."""
        return [item_id for item_id in item_ids if self.only is None or item_id in self.only]


JobDatasets = Sequence[tuple[Job, Dataset]]
"""Each job of a run, with the opened dataset of its task."""


def build_wording(item: Item, changes: Mapping[str, str] | None = None) -> Wording:
    """Return the wording for the kind and answer length of `item`, with the fields in `changes` overridden."""
    changes = changes or {}
    wording = Wording(question_prefix="Claim: ") if item.kind == "claim" else Wording()
    has_named_wording = get_named_wording_fields("quoted").keys() <= changes.keys()
    if (item.required_answers or item.long_answer) and not has_named_wording:
        wording = _LIST_WORDING if item.required_answers else Wording.named("long")
    wording = replace(wording, instruction=INSTRUCTIONS.get(item.kind, wording.instruction))
    wording = replace(wording, **changes)
    if item.kind != "qa" and wording.question_suffix == Wording.question_suffix:
        wording = replace(wording, question_suffix="")  # The default suffix asks for a free-form answer.
    return replace(wording, instruction=f"{wording.instruction}\n\n{item.demo}".strip())


def select_shard_groups(groups: Sequence[ItemGroup], shard: Shard) -> list[ItemGroup]:
    """Return every nth of `groups`. With fewer groups than shards, return an nth of the items, so no shard is idle."""
    shard_index, shard_count = shard
    item_count = sum(map(len, groups))
    if len(groups) >= min(shard_count, item_count):
        return [group for index, group in enumerate(groups) if is_in_shard(index, shard)]
    start = shard_index * item_count // shard_count
    stop = (shard_index + 1) * item_count // shard_count
    selected = []
    offset = 0
    for group in groups:
        selected.append(group[max(0, start - offset) : max(0, stop - offset)])
        offset += len(group)
    return [group for group in selected if group]


def split_into_batches(item_ids: ItemGroup, batch_size: int) -> list[ItemGroup]:
    """Split `item_ids` into batches of at most `batch_size`.

    Completed items are included, so that a resumed run has the same batches and thus the same floating-point results.
    """
    return [item_ids[start : start + batch_size] for start in range(0, len(item_ids), batch_size)]
