"""Run jobs on one model: one prefill for each document, then its items in batches."""

import itertools
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from experiments.data import DataChanged, Dataset
from experiments.execution import earlier_releases, preflight, resume_validation
from experiments.execution.batch_sizing import compute_batch_size
from experiments.execution.failure_log import FailureLog
from experiments.execution.job import (
    ItemGroup,
    Job,
    JobDatasets,
    build_wording,
    select_shard_groups,
    split_into_batches,
)
from experiments.execution.remeasurement import RemeasurementCheck
from experiments.measuring import build_empty_record, measure_items
from experiments.record import Record
from experiments.storage.shards import is_in_shard
from experiments.store import RunWriter, read_run
from probes.measure import EvidenceOffsets, Measure
from recontext.backbone import Backbone
from recontext.document import Document
from recontext.errors import InputError
from recontext.progress import count_progress
from recontext.text.item import Item


class ModelRunner:
    """Measures the pending records of one model in a run. It holds one document at a time.

    Args:
        run: The open writer of this shard.
        model_label: The `model` of the records, which is the label of the requested spec.
        backbone: The loaded model.
        cache_dir: A directory in which prefills are saved and reused.
        has_legacy_defaults: Whether an earlier release started the run.
    """

    def __init__(
        self, run: RunWriter, model_label: str, backbone: Backbone, cache_dir: Path | None, has_legacy_defaults: bool
    ) -> None:
        self._run = run
        self._model_label = model_label
        self._backbone = backbone
        self._cache_dir = cache_dir
        self._has_legacy_defaults = has_legacy_defaults
        self._failures = FailureLog(run, model_label)
        self._document: Document | None = None
        self._prefill_error: str | None = None
        """The error of the current document's prefill, which is not retried for each of its items."""

    def validate_resume(self, job_datasets: JobDatasets) -> None:
        """Raise InputError if the model, heads or code differ from the stored results', even if none is pending."""
        run, backbone = self._run, self._backbone
        is_model_verified = resume_validation.pin_model(run, self._model_label, backbone)
        for job, dataset in job_datasets:
            if self._has_legacy_defaults:
                self._discard_outdated_results(job, dataset)
            check = RemeasurementCheck(
                run=run,
                model=self._model_label,
                task=dataset.name,
                dtype=backbone.identity.dtype,
                item_ids=job.filter_item_ids(dataset.ids),
                measure_item=partial(self._remeasure_item, job, dataset),
            )
            if not is_model_verified:
                resume_validation.verify_model(run, job, check)
            resume_validation.pin_heads(run, backbone, job, check)
            resume_validation.verify_code(run, job, check)
            resume_validation.pin_options(run, job, dataset.name, is_verified=True)
        resume_validation.confirm_model(run, self._model_label, backbone)

    def _discard_outdated_results(self, job: Job, dataset: Dataset) -> None:
        """Treat an earlier release's records as pending if a fault that has since been corrected affects them."""
        item_ids = job.filter_item_ids(dataset.ids)
        keys = self._run.done.intersection(itertools.product([self._model_label], [dataset.name], item_ids, job.labels))
        load_item = partial(self._load_item, job, dataset)
        outdated_keys = earlier_releases.find_outdated_records(read_run(self._run.directory), keys, load_item)
        self._run.done -= outdated_keys
        if outdated_keys:
            cause = "have a fault that this release corrects, and will be measured again"
            print(f"{len(outdated_keys)} stored record(s) of {dataset.name} {cause}.", file=sys.stderr)

    def _remeasure_item(self, job: Job, dataset: Dataset, item_id: str, labels: Collection[str]) -> list[Record]:
        """Return the records of one item under `labels`, without storing them."""
        other_labels = set(job.labels) - set(labels)
        measures = [
            measure.exclude_labels(other_labels) for measure in job.measures if not other_labels >= set(measure.labels)
        ]
        item, document = self._load_item(job, dataset, item_id)
        records = self._measure_items(document, [item], measures, dataset.name)
        return [record for record in records if record.method in labels]

    def run_job(self, job: Job, dataset: Dataset) -> None:
        """Measure and store the pending records of `job` in this shard. `dataset` is that of the job's task."""
        self._failures.start_job()
        try:
            preflight.check_length(job.task, self._backbone.cfg.n_ctx)
        except InputError as error:
            item_ids = job.filter_item_ids(dataset.ids)
            shard_ids = [item_id for index, item_id in enumerate(item_ids) if is_in_shard(index, self._run.shard)]
            self._write_failures(job, dataset.name, shard_ids, error)
            return
        job = replace(job, measures=[self._attach_stored_evidence(measure, dataset) for measure in job.measures])
        groups = list(self._iter_pending_groups(job, dataset))
        if not groups:
            return
        record_count = sum(self._count_missing_records(dataset.name, group, subjob.labels) for subjob, group in groups)
        description = f"{self._model_label.rpartition('/')[2]}, {dataset.name}"
        with count_progress(description, record_count, "record") as advance_progress:
            for subjob, group in groups:
                for batch in split_into_batches(group, self._get_batch_size(subjob, dataset, group)):
                    if self._has_missing_records(dataset.name, batch, subjob.labels):
                        for written_count in self._run_batch(subjob, dataset, batch):
                            advance_progress(written_count)
        self._failures.print_summary(dataset.name)

    def _attach_stored_evidence(self, measure: Measure, dataset: Dataset) -> Measure:
        """Return `measure` with the stored evidence of the methods that its pending controls match.

        `match_controls` has verified that a control has the options of the method that it matches.
        """
        matched_keys = {
            (self._model_label, dataset.name, item_id, matched_label)
            for control_label, matched_label in measure.get_matched_labels().items()
            for item_id in dataset.ids
            if self._has_missing_records(dataset.name, [item_id], [control_label])
        }
        matched_keys &= self._run.done
        evidence: dict[str, dict[str, EvidenceOffsets]] = defaultdict(dict)
        if matched_keys:
            for record in read_run(self._run.directory).records():
                if record.key in matched_keys and record.evidence:
                    evidence[record.method][record.item] = record.evidence
        return measure.attach_stored_evidence(evidence)

    def _iter_pending_groups(self, job: Job, dataset: Dataset) -> Iterator[tuple[Job, ItemGroup]]:
        """Yield the item ids of each document that has pending records, with a job of the measures to run on it."""
        groups = [job.filter_item_ids(group) for group in dataset.groups(self._backbone.tokens.count)]
        # A document caches only one additional prefill, so a measure that needs one runs all its batches consecutively.
        measure_sets = [[measure for measure in job.measures if measure.shares_prefill]]
        measure_sets += [[measure] for measure in job.measures if not measure.shares_prefill]
        subjobs = [replace(job, measures=measures) for measures in measure_sets]
        subjob_labels = [subjob.labels for subjob in subjobs]
        for group in select_shard_groups([group for group in groups if group], self._run.shard):
            for subjob, labels in zip(subjobs, subjob_labels, strict=True):
                if self._has_missing_records(dataset.name, group, labels):
                    yield subjob, group

    def _get_batch_size(self, job: Job, dataset: Dataset, group: ItemGroup) -> int:
        """Return the batch size for the document of `group`, as the first item that can be built gives it."""
        for item_id in group if len(group) > 1 else ():
            with suppress(InputError):  # `_run_batch` meets the same error, and records or raises it.
                _, document = self._load_item(job, dataset, item_id)
                return compute_batch_size(self._backbone, len(document.ids), job.measures)
        return len(group)

    def _has_missing_records(self, task: str, item_ids: ItemGroup, labels: Sequence[str]) -> bool:
        return not self._run.done.issuperset(itertools.product([self._model_label], [task], item_ids, labels))

    def _count_missing_records(self, task: str, item_ids: ItemGroup, labels: Sequence[str]) -> int:
        return len(set(itertools.product([self._model_label], [task], item_ids, labels)) - self._run.done)

    def _run_batch(self, job: Job, dataset: Dataset, batch: ItemGroup) -> Iterator[int]:
        """Measure `batch`, and yield the number of new records each time that some are on disk."""
        task = dataset.name
        items = self._prepare_items(job, dataset, batch)
        yield self._count_missing_records(task, list(set(batch) - {item.id for item in items}), job.labels)
        if not items:
            return
        document = self._get_document(items[0], job)
        for measure in job.measures:
            # An interrupted batch is measured again in full, since its rounding depends on which items it contains.
            if measure.batched and self._has_missing_records(task, batch, measure.labels):
                done_labels = [label for label in measure.labels if not self._has_missing_records(task, batch, [label])]
                pending_measure = measure.exclude_labels(done_labels)
                yield self._write_records(self._measure_items(document, items, [pending_measure], task))
        for item in items:
            for measure in job.measures:
                if not measure.batched and self._has_missing_records(task, [item.id], measure.labels):
                    yield self._write_records(self._measure_items(document, [item], [measure], task))

    def _prepare_items(self, job: Job, dataset: Dataset, batch: ItemGroup) -> list[Item]:
        """Return the items of `batch` that can be built and prefilled. Write failed records for the others."""
        items = []
        for item_id in batch:
            try:
                item = self._build_item(dataset, item_id)
                self._prefill_if_needed(job, dataset.name, item)
            except DataChanged:
                raise
            except InputError as error:
                self._write_failures(job, dataset.name, [item_id], error)
            else:
                items.append(item)
        return items

    def _build_item(self, dataset: Dataset, item_id: str) -> Item:
        return dataset.item(self._backbone.tokens.count, item_id)

    def _load_item(self, job: Job, dataset: Dataset, item_id: str) -> tuple[Item, Document]:
        item = self._build_item(dataset, item_id)
        return item, self._get_document(item, job)

    def _get_document(self, item: Item, job: Job) -> Document:
        """Return the document of `item`, which is the current one if it has the same text and wording."""
        wording = build_wording(item, job.wording)
        if self._document is None or self._document.text != item.context or self._document.prompt.wording != wording:
            self._document = None  # Frees the previous KV cache before the next one is allocated.
            self._document = Document(self._backbone, item.context, wording, self._cache_dir)
            self._prefill_error = None
            if self._has_legacy_defaults:
                self._document.default_pool_limit = earlier_releases.get_legacy_pool_limit(self._backbone.cfg.n_ctx)
        return self._document

    def _prefill_if_needed(self, job: Job, task: str, item: Item) -> None:
        """Prefill the document of `item` if a pending measure reads it. Raise InputError if the prefill fails."""
        document = self._get_document(item, job)
        pending_labels = [label for label in job.labels if self._has_missing_records(task, [item.id], [label])]
        if not preflight.needs_prefill(document, item, job.measures, pending_labels):
            return
        if self._prefill_error is None:
            try:
                document.prefill()
                return
            except InputError as error:
                self._prefill_error = str(error)
        raise InputError(self._prefill_error)

    def _measure_items(
        self, document: Document, items: Sequence[Item], measures: Sequence[Measure], task: str
    ) -> list[Record]:
        records = measure_items(document, items, measures, task, self._failures.log_traceback)
        for record in records:
            record.model = self._model_label
        return records

    def _write_failures(self, job: Job, task: str, item_ids: Sequence[str], error: InputError) -> None:
        records = [
            build_empty_record(self._model_label, task, item_id, series)
            for item_id in item_ids
            for series in job.series
        ]
        for record in records:
            record.error = str(error)
        self._write_records(records)

    def _write_records(self, records: Sequence[Record]) -> int:
        """Store those of `records` that have no result yet, and return their number."""
        new_records = [record for record in records if record.key not in self._run.done]
        self._run.write(new_records)
        self._failures.count_failures(new_records)
        return len(new_records)
