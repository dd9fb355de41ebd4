"""The document and the questions that a benchmark times."""

import re
from dataclasses import dataclass, replace
from typing import Any

from experiments.measuring import measure_items
from experiments.plan.catalogue import build_measures
from experiments.record import Record
from recontext import tasks
from recontext.backbone import Backbone
from recontext.document import Document
from recontext.errors import InputError
from recontext.method.recipe import Recipe
from recontext.text.item import Item
from recontext.text.prompt import Wording
from recontext.text.spans import split_sentences

_TWO_SENTENCES = re.compile(r"([^.\n]+)\. ([^.\n]+\.)")


def generate_document_text(backbone: Backbone, token_count: int) -> str:
    """Generate about `token_count` tokens of filler, with sentences joined in pairs to match real sentence lengths."""
    item = tasks.generate("lookalike", 0, seed=0, length=token_count, depth=0.5, count_tokens=backbone.tokens.count)
    return _TWO_SENTENCES.sub(r"\1, \2", item.context)


@dataclass(frozen=True)
class Workload:
    """A document and its questions. Every answer, from the engine or the baseline, has exactly `new_tokens` tokens."""

    backbone: Backbone
    text: str
    items: list[Item]
    new_tokens: int

    @classmethod
    def build(cls, backbone: Backbone, text: str, question_count: int, new_tokens: int) -> "Workload":
        """Build `question_count` items over `text`. This clears the stop tokens of `backbone`."""
        backbone.tokens.stop_ids = set()
        evidence = tuple(split_sentences(text[:2000])[:1])
        items = []
        for index in range(question_count):
            item = tasks.generate("needle", index, seed=0, length=200, depth=0, count_tokens=len)
            item = replace(item, context=text, evidence=evidence, max_new_tokens=new_tokens, stop_at_newline=False)
            items.append(item)
        workload = cls(backbone, text, items, new_tokens)
        workload.build_document().validate_request(items[0].question, Recipe(), new_tokens)
        return workload

    def build_document(self) -> Document:
        """Return the document without prefilling it, in the paper's wording: a closing quote could end an answer."""
        return Document(self.backbone, self.text, Wording.named("paper"))

    def shorten_text(self, character_count: int) -> "Workload":
        """Return a copy without the last `character_count` characters of the text."""
        text = self.text[: len(self.text) - character_count]
        return replace(self, text=text, items=[replace(item, context=text) for item in self.items])

    def run_measures(self, document: Document, items: list[Item], **measure_entries: Any) -> list[Record]:
        """Run `build_measures(**measure_entries)` on `items` as `eval` does, including scoring the gold answer."""
        records = []
        batch_size = document.question_batch_size
        for start in range(0, len(items), batch_size):
            records += measure_items(document, items[start : start + batch_size], build_measures(**measure_entries))
        for record in records:
            if record.failed:
                raise InputError(f"{record.method} failed: {record.error}")
        return records
