"""Stores examples in a temporary file, for random access in memory that does not grow with their texts."""

import os
import pickle
import tempfile
import weakref
from dataclasses import replace
from typing import Any

from experiments.data.example import Example


class ExampleStore:
    """Examples by item id. Shared passage texts are stored once, and are read once for consecutive examples."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - closed when the store is garbage-collected
        weakref.finalize(self, self._file.close)
        self._example_offsets: dict[str, int] = {}
        self._text_offsets: dict[str, int] = {}
        self._cached_hash = ""
        self._cached_texts: list[str] = []

    def add_example(self, item_id: str, example: Example, passages_hash: str) -> None:
        """Store `example` under `item_id`. `passages_hash` is `hash_passages(example.passages)`."""
        if passages_hash not in self._text_offsets:
            self._text_offsets[passages_hash] = self._write_value([passage.text for passage in example.passages])
        example_without_texts = replace_passage_texts(example, [""] * len(example.passages))
        self._example_offsets[item_id] = self._write_value((example_without_texts, passages_hash))

    def __getitem__(self, item_id: str) -> Example:
        example_without_texts, passages_hash = self._read_value(self._example_offsets[item_id])
        if self._cached_hash != passages_hash:
            self._cached_texts = self._read_value(self._text_offsets[passages_hash])
            self._cached_hash = passages_hash
        return replace_passage_texts(example_without_texts, self._cached_texts)

    def _write_value(self, value: object) -> int:
        """Append `value` to the file, and return its offset."""
        offset = self._file.seek(0, os.SEEK_END)
        pickle.dump(value, self._file)
        return offset

    def _read_value(self, offset: int) -> Any:
        self._file.seek(offset)
        return pickle.load(self._file)


def replace_passage_texts(example: Example, texts: list[str]) -> Example:
    """Return a copy of `example` whose passages have `texts`, one for each."""
    passages = (replace(passage, text=text) for passage, text in zip(example.passages, texts, strict=True))
    return replace(example, passages=tuple(passages))
