"""Small runs on a tiny model, for the tests of the runner."""

import json

from experiments.store import read_run
from paper_figs.metric_names import COST_METRICS

LOCATIONS = ("mill", "harbour", "bridge", "tower", "market")


def build_story(number, sentence_count=40):
    """Return a context that differs for each `number`."""
    lines = (f"Keeper {number} rang bell {i} at the {LOCATIONS[(i + number) % 5]}." for i in range(sentence_count))
    return " ".join(lines)


def write_questions(path, document_count=1, questions_per_document=4, sentence_count=40):
    """Write a JSONL dataset in which the questions of different documents are interleaved, and return `path`."""
    rows = []
    for index in range(questions_per_document):
        for number in range(document_count):
            location = LOCATIONS[(index + number) % 5]
            row = {
                "context": build_story(number, sentence_count),
                "question": f"Where did keeper {number} ring bell {index}?",
            }
            gold = f"Keeper {number} rang bell {index % sentence_count} at the {location}."
            rows.append(row | {"answers": [location], "evidence": [gold]})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_records(run_directory):
    """Return the latest record of each key."""
    return list(read_run(run_directory).records())


def read_metrics(run_directory, label=None):
    """Return every metric except the costs, by item, label and name. No record may have failed."""
    metrics = {}
    for record in read_records(run_directory):
        assert not record.failed, record.error
        for name, value in record.metrics.items():
            if name not in COST_METRICS and label in (None, record.method):
                metrics[record.item, record.method, name] = value
    assert metrics
    return metrics


def read_file_bytes(run_directory):
    """Return the content of each file, by name."""
    return {path.name: path.read_bytes() for path in run_directory.iterdir() if path.is_file()}
