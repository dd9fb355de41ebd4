"""Run measures on a document's items, and convert their measurements to records. No run directory is involved."""

import hashlib
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from experiments.numeric_arrays import to_numeric_array
from experiments.record import REVISION, Record
from experiments.scoring import score
from experiments.storage.source_hash import serialize_option
from probes.measure import Measure, Series, derive_item_seed
from probes.measurement import Measurement, create_failure, reraise_termination
from recontext.document import Document
from recontext.engine import HookedModel
from recontext.engine.model.spec import ModelSpec
from recontext.errors import InputError
from recontext.text.item import Item, is_gold
from recontext.text.spans import Span

FailureCallback = Callable[[Item, Measurement], None]

_ITEM_TAGS = (
    *("tokens", "length", "depth", "pair", "questions", "distractors"),
    *("cut_tokens", "cut_evidence", "inferred_evidence", "answer_elsewhere", "answer_over_limit"),
)
"""The tags that describe an item, which reports and figures read."""
_METHOD_TAGS = {"matched": str, "over_budget": int}
"""The tags that reports read from a method's record, with their types."""


def format_model_label(spec: ModelSpec) -> str:
    """Return the `model` of the records of `spec`: its name, with any revision, YaRN factor and thinking mode."""
    label = spec.model
    if spec.revision:
        label += f"@{spec.revision}"
    if spec.yarn_factor:
        label += f" yarn={spec.yarn_factor}"
    return f"{label} thinking" if spec.thinking else label


def measure_items(
    document: Document,
    items: Sequence[Item],
    measures: Sequence[Measure],
    task: str = "",
    on_failure: FailureCallback | None = None,
) -> list[Record]:
    """Run each measure on the items, as one batch.

    A measure that raises, or returns a value that is not finite, gives a failed record, and the others continue.

    Args:
        document: The context of all the items.
        items: The questions, with their answers and evidence.
        measures: The methods and probes, as `build_measures` returns them.
        task: The `task` of the records.
        on_failure: Called with the item and the measurement of each failed record.

    Returns:
        One record for each measure, item and label, in that order.

    Raises:
        InputError: If a measure modifies the Hugging Face model, since later results would be of another model.
    """
    model = document.model
    model_label = format_model_label(model.spec)
    initial_state = model.get_state_snapshot()
    document_id = hashlib.sha256(document.text.encode(errors="surrogatepass")).hexdigest()[:16]
    token_count = len(document.prompt.document_tokens)
    records = []
    for measure in measures:
        all_series = measure.series
        measurements_by_item = _run_measure(measure, document, items)
        if changes := initial_state.diff_fields(model.get_state_snapshot()):
            raise InputError(f"{measure.name} changed the model ({', '.join(changes)}). Edit it with backbone.hooks.")
        for item, measurements in zip(items, measurements_by_item, strict=True):
            for series in all_series:
                measurement = _validate_measurement(measurements, series.label, measure, item)
                record = build_empty_record(model_label, task, item.id, series)
                record.document = document_id
                record.tags = item.tags | {"tokens": token_count} | serialize_option(measurement.tags)
                _fill_record(record, measurement, measure, item)
                records.append(record)
                if record.failed and on_failure:
                    on_failure(item, measurement)
    return records


def build_empty_record(model: str, task: str, item_id: str, series: Series) -> Record:
    """Return a record that has its key and the description of `series`, but no result."""
    options = serialize_option(series.options)
    return Record(model, task, item_id, series.label, series.role, series.name, options, series.arm, revision=REVISION)


def _fill_record(record: Record, measurement: Measurement, measure: Measure, item: Item) -> None:
    record.cluster = item.cluster or item.id
    record.kind = item.kind
    record.metrics = measurement.metrics
    if measure.scores_output and measurement.output is not None:
        record.metrics = record.metrics | score(measurement.output, item)
    record.arrays = measurement.arrays
    record.axes = {name: _get_axes(name, array, measure) for name, array in measurement.arrays.items()}
    record.output = measurement.output
    record.evidence = measurement.evidence
    record.texts = {} if measurement.output is None else _collect_texts(item, measurement)
    record.error = measurement.error


def _collect_texts(item: Item, measurement: Measurement) -> dict[str, Any]:
    """Return the texts that are needed to interpret a reply without the dataset."""
    replayed = []
    for offsets in measurement.evidence or ():
        spans = [Span.of(item.context, start, end) for start, end in offsets]
        replayed.append([[span.text, is_gold(span, item.evidence)] for span in spans])
    gold = [span.text for span in item.evidence]
    return {"question": item.question, "answers": list(item.answers), "gold": gold, "replayed": replayed}


def seed_generators(seed: int) -> None:
    """Seed the global random generators, so that a measure's draws do not depend on what ran before it."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _run_measure(measure: Measure, document: Document, items: Sequence[Item]) -> list[list[Measurement]]:
    """Return each item's measurements. A batch that raises is retried item by item, to isolate the failure."""
    if len(items) == 1 or measure.batched:
        try:
            seed_generators(derive_item_seed(items[0], measure.seed))
            with remove_new_hooks(document.model):
                results = measure.measure_all(document, items)
                return [list(measurements) for _, measurements in zip(items, results, strict=True)]
        except Exception as error:
            reraise_termination(error)
            if len(items) == 1:
                return [[create_failure(label, error) for label in measure.labels]]
    return [_run_measure(measure, document, [item])[0] for item in items]


@contextmanager
def remove_new_hooks(model: HookedModel) -> Iterator[None]:
    """On exit, remove the hooks that the block added, which would otherwise affect every later measure."""
    points = model.hook_dict.values()
    initial_ids = {id(handle) for point in points for handle in (*point.fwd_hooks, *point.bwd_hooks)}
    try:
        yield
    finally:
        for point in points:
            for handles in (point.fwd_hooks, point.bwd_hooks):
                new_handles = [handle for handle in handles if id(handle) not in initial_ids]
                for handle in new_handles:
                    handle.hook.remove()
                    handles.remove(handle)


def _validate_measurement(measurements: Sequence[Measurement], label: str, measure: Measure, item: Item) -> Measurement:
    """Return the measurement of `label` with tensors converted, or a failure if it is not as `measure` declares."""
    measurement = next((candidate for candidate in measurements if getattr(candidate, "method", None) == label), None)
    if measurement is None:
        return Measurement(label, error=f"{measure.name} gave no Measurement with the label {label}.")
    try:
        _check_tags(measurement.tags, measure, item)
        metrics = {name: _validate_metric(name, value, measure) for name, value in measurement.metrics.items()}
        arrays = {name: _validate_array(name, values, measure) for name, values in measurement.arrays.items()}
    except InputError as error:
        return Measurement(label, error=str(error))
    return replace(measurement, metrics=metrics, arrays=arrays)


def _check_tags(tags: Mapping[str, Any], measure: Measure, item: Item) -> None:
    reserved = dict.fromkeys([*_ITEM_TAGS, *item.tags, *_METHOD_TAGS])
    for name, value in tags.items():
        may_set = measure.role == "method" or name == "over_budget"  # A probe can replay evidence too.
        is_method_tag = may_set and isinstance(value, _METHOD_TAGS.get(name, ()))
        if name in reserved and not is_method_tag:
            raise InputError(
                f"{measure.name} gave the tag {name}={value!r:.40}. Rename it: these tags are reserved: "
                f"{', '.join(reserved)}."
            )


def _validate_metric(name: str, value: object, measure: Measure) -> float | None:
    if measure.metrics and name not in measure.metrics:
        raise InputError(f"{measure.name} gave the metric {name}, and declares only {', '.join(measure.metrics)}.")
    if value is None:
        return None
    number = _to_finite_array(f"The metric {name}", value)
    if number.ndim:
        raise InputError(f"The metric {name} is an array of shape {list(number.shape)}. Return one number.")
    return number.item()


def _validate_array(name: str, values: object, measure: Measure) -> np.ndarray:
    array = _to_finite_array(f"The array {name}", values)
    axes = _get_axes(name, array, measure)
    if len(axes) != array.ndim:
        raise InputError(f"The array {name} has the shape {list(array.shape)}, and is declared as {axes}.")
    return array


def _get_axes(name: str, array: np.ndarray, measure: Measure) -> list[str]:
    return list(measure.axes[name]) if name in measure.axes else [f"{name}_{index}" for index in range(array.ndim)]


def _to_finite_array(description: str, values: object) -> np.ndarray:
    array = to_numeric_array(description, values)
    if not np.isfinite(array).all():
        raise InputError(f"{description} is not finite: it holds {array[~np.isfinite(array)].flat[0]}.")
    return array
