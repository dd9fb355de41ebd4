"""Find stored log-probabilities that an earlier release may have measured after a repeated opening mark."""

from collections.abc import Sequence

from experiments.record import Record
from experiments.store import Run

_OPENING_MARKS = ('"', "“", "«", "「", "(", "[")


def may_repeat_opening_mark(reply: str, answers: Sequence[str]) -> bool:
    """Return whether the last character of `reply` can form one token with the first character of any of `answers`."""
    return reply.endswith(_OPENING_MARKS) and not all(answer.strip()[:1].isalnum() for answer in answers)


def describe_outdated_scores(shards: Sequence[Run], records: Sequence[Record], run_name: str) -> list[str]:
    """Return a note that counts the affected `records` of `shards`, or no note if there are none."""
    earlier_records = [record for record in records if record.revision is None and record.metrics]
    if not any("answer_logprob" in record.metrics for record in earlier_records):
        return []
    affected_items = {item_key for shard in shards for item_key in _find_affected_items(shard)}
    item_keys = [key for record in earlier_records if (key := (record.task, record.item)) in affected_items]
    if not item_keys:
        return []
    return [
        f"{run_name}: {len(item_keys)} record(s) of {len(set(item_keys))} question(s) may have wrong "
        "log-probabilities, margins and probe values. An earlier release scored an answer that starts with punctuation "
        "after a second opening mark. Resume the run to measure them again."
    ]


def _find_affected_items(shard: Run) -> set[tuple[str, str]]:
    """Return the task and id of each affected item. The file is read again, since loaded records may lack `texts`."""
    replies = {task: (settings.get("wording") or {}).get("reply", "") for task, settings in shard.tasks.items()}

    def get_affected_item(record: Record) -> tuple[str, str] | None:
        is_affected = may_repeat_opening_mark(replies.get(record.task, ""), record.texts.get("answers", ()))
        return (record.task, record.item) if is_affected else None

    return set(filter(None, shard.load_records(get_affected_item)))
