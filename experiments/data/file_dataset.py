"""The dataset of a file, a directory or a hub set."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from experiments.data.answer_length import AnswerLengthStatistics
from experiments.data.contexts.distractors import DistractorPool
from experiments.data.contexts.packing import DocumentPacker
from experiments.data.contexts.per_item import ContextBuilder, has_fixed_context
from experiments.data.contexts.token_budget import TokenCounter
from experiments.data.dataset import PassageDataset
from experiments.data.example import Example, compute_hash, compute_short_hash, hash_passages
from experiments.data.example_store import ExampleStore, replace_passage_texts
from experiments.data.formats.detection import parse_records
from experiments.data.formats.generic import read_document
from experiments.data.option_checks import check_options_apply, find_option_conflict, get_applicable_options
from experiments.data.question_selection import select_questions
from experiments.data.readers.change_detector import DataChanged, FileChangeDetector
from experiments.data.readers.dispatch import is_hub_set, read_records
from experiments.data.readers.raw_record import BOOLEAN_ANSWERS
from experiments.data.task import Task
from recontext.errors import InputError
from recontext.text.item import Item

_DEFAULT_HARD_DISTRACTOR_COUNT = 2
_HUB_PREFIX_EXAMPLE_COUNT = 1000


@dataclass(frozen=True, slots=True)
class _ExampleMetadata:
    """The part of an example that stays in memory."""

    location: str
    digest: str
    question_id: str
    passages_hash: str
    prompt_key: str
    source_hash: str
    """Empty if the example has no `source`."""
    cluster_hash: str
    """Empty if the example has no `cluster`."""
    has_fixed_context: bool
    option_conflict: str | None
    applicable_options: frozenset[str]

    @classmethod
    def from_example(cls, example: Example, location: str, task: Task) -> "_ExampleMetadata":
        """Summarise `example`, which is at `location` in the data of `task`."""
        return cls(
            location=location,
            digest=example.digest,
            question_id=example.question_id,
            passages_hash=hash_passages(example.passages),
            prompt_key=example.prompt_key,
            source_hash=example.source and compute_short_hash(["source", example.source]),
            cluster_hash=example.cluster and compute_short_hash(["cluster", example.cluster]),
            has_fixed_context=has_fixed_context(example, task),
            option_conflict=find_option_conflict(example, task),
            applicable_options=get_applicable_options(example),
        )


class FileDataset(PassageDataset):
    """Items from records, which are read in two passes.

    Opening validates the records, and retains only their metadata. Building the first item reads them again, and copies
    the selected examples to an `ExampleStore`.
    """

    def __init__(self, task: Task, stored_digest: str | None = None) -> None:
        super().__init__(task)
        self._document = None if task.document is None else read_document(task.document, task.encoding)
        self._distractor_pool = None if task.length is None else DistractorPool(task.length)
        self._example_store: ExampleStore | None = None
        self._context_builder: ContextBuilder | None = None
        self._answer_statistics = AnswerLengthStatistics()

        all_metadata, self.digest = self._scan_examples(stored_digest)
        paths = [Path(name).expanduser() for name in (task.data, task.document) if name]
        self._change_detectors = [FileChangeDetector(path) for path in paths if path.is_file()]
        if task.filler is not None:
            self.digest = compute_hash([self.digest, self._add_filler(task.filler)])

        self._cluster_by_source = _assign_source_clusters(all_metadata.values())
        cluster_by_question = {metadata.question_id: self._get_cluster(metadata) for metadata in all_metadata.values()}
        question_ids = select_questions(cluster_by_question, task)
        self._metadata = {
            item_id: metadata for item_id, metadata in all_metadata.items() if metadata.question_id in question_ids
        }
        self.ids = tuple(self._metadata)
        self.question_count = len(question_ids)
        for metadata in self._metadata.values():
            if metadata.option_conflict:
                raise InputError(f"{metadata.location}: {metadata.option_conflict}.")

    def check_options(self) -> None:
        """Raise `InputError` if an option of the task has no effect on any selected example."""
        option_sets = (metadata.applicable_options for metadata in self._metadata.values())
        check_options_apply(self._task, set().union(*option_sets))

    def _scan_examples(self, stored_digest: str | None) -> tuple[dict[str, _ExampleMetadata], str]:
        """Return the metadata by item id and the data's digest, and fill the distractor pool and the answer statistics.

        A hub set can be too large to download. If no item depends on later rows, the digest and the answer statistics
        cover a fixed prefix, so that they do not depend on `limit`, and the scan stops at `limit`. A `stored_digest`
        that differs from the prefix's is compared with the digest of all rows.
        """
        task = self._task
        uses_prefix = is_hub_set(task.data) and not task.shuffle and task.length is None
        needed_count = math.inf if task.limit is None or task.per_cluster else task.skip + task.limit
        metadata: dict[str, _ExampleMetadata] = {}
        question_ids: set[str] = set()
        prefix_digest = None
        for item_id, location, example in self._read_examples(quiet=False, is_new_run=stored_digest is None):
            if prefix_digest is None:
                self._answer_statistics.add_example(example)
            if self._distractor_pool is not None:
                self._distractor_pool.add_passages(example)
            metadata[item_id] = _ExampleMetadata.from_example(example, location, task)
            question_ids.add(metadata[item_id].question_id)
            if uses_prefix and len(metadata) == _HUB_PREFIX_EXAMPLE_COUNT:
                digest = self._compute_digest(metadata)
                prefix_digest = digest if stored_digest in (None, "", digest) else None
            # Read one question more than needed, so that the last one keeps all of its consecutive examples.
            if prefix_digest is not None and len(question_ids) > needed_count:
                break
        return metadata, prefix_digest or self._compute_digest(metadata)

    def _compute_digest(self, metadata_by_id: Mapping[str, _ExampleMetadata]) -> str:
        digests = {item_id: metadata.digest for item_id, metadata in metadata_by_id.items()}
        return compute_hash(digests if self._document is None else [digests, self._document])

    def _read_examples(self, *, quiet: bool, is_new_run: bool = False) -> Iterator[tuple[str, str, Example]]:
        """Yield the item id, the location in the file and the example of every record. `quiet` suppresses warnings."""
        records = read_records(self._task, quiet=quiet)
        occurrence_counts: Counter[str] = Counter()
        for location, example in parse_records(records, self._task, self._document, quiet=quiet, is_new_run=is_new_run):
            question_id = example.question_id
            yield f"{question_id}-{occurrence_counts[question_id]}", location, example
            occurrence_counts[question_id] += 1

    def _add_filler(self, filler_path: str) -> list[str]:
        """Add the passages in `filler_path` to the distractor pool, and return a hash for each of its examples."""
        assert self._distractor_pool is not None  # `filler` requires `length`
        filler_task = Task(filler_path, encoding=self._task.encoding)
        records = read_records(filler_task, quiet=False)
        passage_hashes = []
        for location, example in parse_records(records, filler_task, None, quiet=True):
            if example.layout == "whole":
                raise InputError(f"{location}: a whole text cannot be filler. Set filler to a file of passages.")
            self._distractor_pool.add_passages(example)
            passage_hashes.append(hash_passages(example.passages))
        return passage_hashes

    def _load_example(self, item_id: str) -> Example:
        if self._example_store is None:
            self._example_store = self._create_example_store()
        example = self._example_store[item_id]
        return example if self._document is None else replace_passage_texts(example, [self._document])

    def _create_example_store(self) -> ExampleStore:
        """Read the selected examples again. Raise `DataChanged` if one is missing or differs from the first pass."""
        store = ExampleStore()
        pending_ids = set(self.ids)
        try:
            for item_id, _, example in self._read_examples(quiet=True):
                if item_id not in pending_ids:
                    continue
                if example.digest != self._metadata[item_id].digest:
                    break
                store.add_example(item_id, example, self._metadata[item_id].passages_hash)
                pending_ids.remove(item_id)
                if not pending_ids:
                    return store
        except InputError as error:
            raise DataChanged.from_name(self._task.data) from error
        raise DataChanged.from_name(self._task.data)

    def _get_context_builder(self, count_tokens: TokenCounter) -> ContextBuilder:
        """Return the context builder for `count_tokens`. The most recent one is cached."""
        if self._context_builder is None or self._context_builder.count_tokens != count_tokens:
            self._context_builder = ContextBuilder(self._task, self._distractor_pool, count_tokens)
        return self._context_builder

    def _get_context_key(self, item_id: str, count_tokens: TokenCounter | None) -> str:
        metadata = self._metadata[item_id]
        is_shared = metadata.has_fixed_context
        if not is_shared and self._task.cut and count_tokens is not None:
            builder = self._get_context_builder(count_tokens)
            is_shared = builder.needs_cut(self._load_example(item_id), metadata.passages_hash)
        return metadata.prompt_key + metadata.passages_hash if is_shared else item_id

    def _create_packer(self, count_tokens: TokenCounter) -> DocumentPacker:
        assert self._distractor_pool is not None  # `pack` requires `length`
        task = self._task
        distractor_count = _DEFAULT_HARD_DISTRACTOR_COUNT if task.distractors is None else task.distractors
        draw_filler = self._distractor_pool.shuffle_passages
        return DocumentPacker(task, self.ids, self._load_example, distractor_count, draw_filler, count_tokens)

    def _build_item(self, item_id: str, count_tokens: TokenCounter) -> Item:
        for detector in self._change_detectors:
            detector.check_unchanged()
        metadata = self._metadata[item_id]
        example = self._load_example(item_id)
        try:
            if self._task.pack:
                item = self._get_packer(count_tokens).build_item(item_id)
            else:
                item = self._get_context_builder(count_tokens).build_item(item_id, example, metadata.passages_hash)
        except InputError as error:
            raise InputError(f"{metadata.location}: {error}") from error
        if example.has_adjustable_limit and self._task.answer_style != "short":
            item = self._answer_statistics.fit_item(item, self._task.answer_style == "long", count_tokens)
            if len(item.answers) == 1:  # a spreadsheet has no booleans, only the strings TRUE and FALSE
                item = replace(item, answers=BOOLEAN_ANSWERS.get(item.answers[0].lower(), item.answers))
        return replace(item, cluster=self._get_cluster(metadata))

    def _get_cluster(self, metadata: _ExampleMetadata) -> str:
        """Return the record's explicit cluster, else that of its article or story, else its question id."""
        return metadata.cluster_hash or self._cluster_by_source.get(metadata.source_hash, metadata.question_id)


def _assign_source_clusters(all_metadata: Iterable[_ExampleMetadata]) -> dict[str, str]:
    """Map each article's or story's `source_hash` to its cluster, which is the id of its first question."""
    cluster_by_source: dict[str, str] = {}
    for metadata in all_metadata:
        if metadata.source_hash:
            cluster_by_source.setdefault(metadata.source_hash, metadata.question_id)
    # With a single source, a confidence interval can only describe that text, so its questions are resampled.
    return cluster_by_source if len(cluster_by_source) > 1 else {}
