"""Helpers that write records to a file and build their items."""

import json
from dataclasses import replace

from experiments.data import Task, open_task


def count_words(text):
    return len(text.split())


def write_jsonl_task(path, records, **options):
    """Write `records` to `path` as JSON lines, and return a task on that file with `options`."""
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return Task(str(path), **options)


def build_items(task, count_tokens=count_words, **options):
    """Build all items of `task`, with its fields overridden by `options`."""
    return list(open_task(replace(task, **options)).items(count_tokens))


def get_evidence_texts(item):
    """Return the gold sentences of `item`, after asserting that their offsets match its context."""
    assert all(item.context[span.start : span.end] == span.text for span in item.evidence)
    return [span.text for span in item.evidence]


def build_groups(task, count_tokens=count_words):
    """Build the items of each group, after asserting that they share one context object with their evidence in it."""
    dataset = open_task(task)
    groups = [list(dataset.items(count_tokens, group)) for group in dataset.groups(count_tokens)]
    assert sorted(item.id for group in groups for item in group) == sorted(dataset.ids)
    for group in groups:
        assert all(item.context is group[0].context for item in group)
        assert all(item.context[span.start : span.end] == span.text for item in group for span in item.evidence)
    return groups


def get_questions(groups):
    return [[item.question for item in group] for group in groups]


def make_generic_records(count):
    """Return `count` questions, each with a distinct five-word context."""
    return [
        {"context": f"Rain fell. Name{index} keeps it.", "question": f"Who keeps {index}?", "answer": f"Name{index}"}
        for index in range(count)
    ]


def make_story_records(count=6, **fields):
    """Return `count` questions that alternate between two stories."""
    texts = [f"Story {name} begins. " + "Rain fell. " * 50 + "Greta rang." for name in "AB"]
    return [{"context": texts[i % 2], "question": f"Q{i}", "answer": "Greta", **fields} for i in range(count)]


class RecordingTokenCounter:
    """Counts words, and records the character count of every text that it receives."""

    def __init__(self):
        self.text_lengths = []

    def __call__(self, text):
        self.text_lengths.append(len(text))
        return count_words(text)
