"""Resume a run that an earlier release started: keep its defaults, and find records that a corrected fault affects."""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Final

import regex

from experiments.analysis.outdated_scores import may_repeat_opening_mark
from experiments.data import DataChanged, Task
from experiments.record import Record, RecordKey, drop_arrays
from experiments.scoring import score, starts_with_answer
from experiments.storage import migration_v1
from experiments.storage.manifest import Manifest
from experiments.storage.pins import PinKey, PinKind, Pins
from experiments.store import Run, RunWriter
from recontext.errors import InputError
from recontext.text.item import Item
from recontext.text.prompt import get_named_wording_fields

if TYPE_CHECKING:
    from recontext.document import Document

_DEFAULTS_KEY = PinKey.build(PinKind.DEFAULTS)
_DEFAULTS_VERSION = 2
_LEGACY_ANSWER_STYLE: Final = "short"
_COMBINING_MARK = regex.compile(r"\p{M}")
_LEXICAL_METHODS = ("bm25", "focused", "rerank", "amem")


def pin_current_defaults(run: RunWriter) -> None:
    """Record that the new `run` has the defaults of this release."""
    run.pin(_DEFAULTS_KEY, _DEFAULTS_VERSION)


def has_legacy_defaults(pins: Pins, result_keys: Collection[RecordKey]) -> bool:
    """Return whether the run with these `pins` and `result_keys` has results, and an earlier release started it."""
    return bool(result_keys) and _DEFAULTS_KEY not in pins


def get_task_defaults(manifest: Manifest) -> dict[str, Any]:
    """Return the task options whose default differs from this release's, for a run that has results."""
    defaults = {} if _DEFAULTS_KEY in manifest.pinned else {"answer_style": _LEGACY_ANSWER_STYLE}
    return defaults | migration_v1.get_task_defaults(manifest)


def get_default_wording(manifest: Manifest) -> dict[str, str]:
    """Return the fields of the run's default wording. A run that does not store them had the paper's."""
    return manifest.settings.get("default_wording", get_named_wording_fields("paper"))


def apply_legacy_defaults(task: Task) -> Task:
    """Return `task` with the token limit and wording that earlier releases gave every dataset."""
    return replace(task, answer_style=_LEGACY_ANSWER_STYLE) if task.answer_style == "auto" else task


def get_legacy_pool_limit(window: int) -> int:
    """Return the default pool budget of earlier releases for a context window of `window` tokens."""
    return min(window // 8, 4096)


def find_outdated_records(
    run: Run, keys: Collection[RecordKey], load_item: Callable[[str], tuple[Item, "Document"]]
) -> set[RecordKey]:
    """Return the `keys` whose records an earlier release wrote, and this release would measure differently.

    The keys are of one model and task. `load_item` builds an item and its document, without a prefill.
    """
    records_by_item: dict[str, list[Record]] = defaultdict(list)
    for record in run.load_records(drop_arrays):
        if record.revision is None and record.key in keys:
            records_by_item[record.item].append(record)
    outdated_keys = set()
    for item_id, records in records_by_item.items():
        try:
            item, document = load_item(item_id)
        except DataChanged:
            raise
        except InputError:  # The item cannot be measured again, so its records remain.
            continue
        outdated_keys |= {record.key for record in records if _is_outdated(record, item, document)}
    return outdated_keys


def _is_outdated(record: Record, item: Item, document: "Document") -> bool:
    return (
        may_repeat_opening_mark(document.prompt.wording.reply, item.answers)
        or _has_other_reply_format(record, document)
        or _has_other_scores(record, item)
        or _has_split_words(record, item)
    )


def _has_other_reply_format(record: Record, document: "Document") -> bool:
    """Return whether `record` depends on a chat template marker that earlier releases did not read.

    Those markers are the start of a reply, and the end of a thought or a turn.
    """
    tokens = document.model.tokens
    reply_format = tokens.reply_format
    thought = reply_format.thought
    has_other_thought = tokens.thinking and thought is not None and thought.end.strip() != "</think>"
    has_other_end = tokens.stop_ids != tokens.eos_ids or bool(reply_format.stop_text) or has_other_thought
    return bool(reply_format.answer_header) or (has_other_end and record.output is not None)


def _has_other_scores(record: Record, item: Item) -> bool:
    """Return whether the current scoring rules give the stored output another score."""
    if record.role != "method" or record.output is None:
        return False
    scores = {**score(record.output, item), "starts_with_answer": starts_with_answer(record.output, item)}
    return any(record.metrics[name] != scores[name] for name in scores.keys() & record.metrics.keys())


def _has_split_words(record: Record, item: Item) -> bool:
    """Return whether `record` depends on BM25 over text with combining marks, at which words were split."""
    is_lexical = record.name in _LEXICAL_METHODS or str(record.tags.get("matched")).startswith(_LEXICAL_METHODS)
    return is_lexical and bool(_COMBINING_MARK.search(item.question) or _COMBINING_MARK.search(item.context))
