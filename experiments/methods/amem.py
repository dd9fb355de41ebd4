"""A-MEM: the model converts the context to linked notes, and answers from the notes that a search retrieves."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from experiments.methods import embedding
from experiments.methods.cost import charge_to_document
from experiments.methods.method import Method
from experiments.methods.outcome import ScoredReply, answer_from_text
from recontext.backbone import Backbone
from recontext.document import Document
from recontext.engine import Context, GenerationState, HookedModel
from recontext.errors import InputError
from recontext.text.item import Item
from recontext.text.prompt import Prompt, Wording
from recontext.text.spans import Span

_DESCRIBE_PROMPT = (
    "Index this note in three lines. 'Keywords:' its main names and terms. 'Description:' one short sentence. "
    "'Tags:' a few broad topics."
)
_LINK_PROMPT = (
    "Reply in two lines. 'Links:' the numbers of the earlier notes that are about the same thing as the new note, "
    "or none. 'Tags:' topics that the linked notes share with it."
)
_SEARCH_PROMPT = "List search keywords for this question, on one line."
_NEIGHBOUR_COUNT = 5

FieldGenerator = Callable[[Sequence[str], str, str], list[dict[str, str]]]
"""Takes texts, a request and the first field's name, and returns the fields that the model generates for each text."""
TextEmbedder = Callable[[Sequence[str]], np.ndarray]
"""Takes texts, and returns unit vectors [text, dimension]."""


@dataclass
class Note:
    """A span of the document, with the fields that the model generated for it."""

    span: Span
    keywords: str
    description: str
    tags: str
    links: list[int] = field(default_factory=list)
    """The indices of the earlier notes that it links to."""

    def __str__(self) -> str:
        return (
            f"{self.span.labelled_text}\nKeywords: {self.keywords}\nDescription: {self.description}\nTags: {self.tags}"
        )


@dataclass(frozen=True)
class NoteMemory:
    """The notes of one document, and their embeddings [note, dimension]."""

    notes: list[Note]
    vectors: np.ndarray

    @classmethod
    def build(cls, spans: Sequence[Span], generate_fields: FieldGenerator, embed: TextEmbedder) -> "NoteMemory":
        """Describe all `spans` in one batch, link the resulting notes, and embed them with their final tags."""
        descriptions = generate_fields([span.labelled_text for span in spans], _DESCRIBE_PROMPT, "Keywords")
        notes = [
            Note(span, fields.get("keywords", ""), fields.get("description", ""), fields.get("tags", ""))
            for span, fields in zip(spans, descriptions, strict=True)
        ]
        _link_notes(notes, embed([str(note) for note in notes]), generate_fields)
        return cls(notes, embed([str(note) for note in notes]))

    def search(self, question: str, generate_fields: FieldGenerator, embed: TextEmbedder, top_k: int) -> list[int]:
        """Return the sorted indices of the `top_k` notes nearest to `question`, and of the notes that they link to."""
        keywords = generate_fields([question], _SEARCH_PROMPT, "Keywords")[0].get("keywords") or question
        nearest = _find_nearest(self.vectors, embed([keywords])[0], top_k)
        linked = [link for index in nearest for link in self.notes[index].links]
        return sorted({*nearest, *linked})


def _find_nearest(vectors: np.ndarray, query_vector: np.ndarray, count: int) -> list[int]:
    return np.argsort(-(vectors @ query_vector), kind="stable")[:count].tolist()


def _link_notes(notes: Sequence[Note], vectors: np.ndarray, generate_fields: FieldGenerator) -> None:
    """Link each note to those of its nearest earlier notes that the model chooses, and revise their tags, in place."""
    neighbours_by_note = [
        _find_nearest(vectors[:index], vectors[index], _NEIGHBOUR_COUNT) for index in range(1, len(notes))
    ]
    texts = []
    for note, neighbours in zip(notes[1:], neighbours_by_note, strict=True):
        numbered_notes = [f"Note {number}: {notes[index]}" for number, index in enumerate(neighbours, 1)]
        texts.append("\n\n".join([*numbered_notes, f"New note: {note}"]))

    replies = generate_fields(texts, _LINK_PROMPT, "Links")
    for note, neighbours, fields in zip(notes[1:], neighbours_by_note, replies, strict=True):
        linked_numbers = re.findall(r"\d+", fields.get("links", ""))
        note.links = [index for number, index in enumerate(neighbours, 1) if str(number) in linked_numbers]
        for index in note.links:
            notes[index].tags = fields.get("tags") or notes[index].tags


def parse_fields(text: str) -> dict[str, str]:
    """Parse the `Name: value` lines of `text`, with case-folded names. The first occurrence of a name is retained."""
    pairs = re.findall(r"^\W*(\w+)\W*?:(.*)", text, re.MULTILINE)
    return {name.casefold(): value.strip() for name, value in reversed(pairs)}


def join_spans(text: str, spans: Sequence[Span], indices: Sequence[int]) -> str:
    """Join the spans at the sorted `indices`: adjacent ones by the `text` between them, others by a blank line."""
    parts = []
    for previous_index, index in zip([None, *indices], indices, strict=False):
        is_adjacent = previous_index == index - 1
        separator = text[spans[index - 1].end : spans[index].start] if is_adjacent else "\n\n"
        parts += [separator, spans[index].text]
    return "".join(parts[1:])


@dataclass(frozen=True, kw_only=True)
class AMem(Method):
    """Answers from the retrieved notes, in place of the document."""

    name: str = "amem"
    shares_prefill = False

    note_tokens: int = 128
    """The maximum length of a note."""
    top_k: int = 10
    """The number of notes that the search retrieves, before links are followed."""
    field_tokens: int = 48
    """The token budget of each reply that generates a note's fields."""
    embedder: str = embedding.DEFAULT_EMBEDDER

    def check_options(self) -> None:
        """Raise InputError unless `note_tokens`, `top_k` and `field_tokens` are positive."""
        for name in ("note_tokens", "top_k", "field_tokens"):
            if getattr(self, name) < 1:
                raise InputError(f"{name} must be at least 1, got {getattr(self, name)}.")

    def prepare(self, backbone: Backbone) -> dict[str, Any]:
        """Load the embedder, so that a missing one fails before any item."""
        embedding.load_embedder(self.embedder)
        return {}

    def split_into_notes(self, document: Document) -> list[Span]:
        """Split `document` into spans of consecutive sentences, of at most `note_tokens` each."""
        candidates = document.prompt.candidates(self.note_tokens)
        offsets: list[list[int]] = []
        note_length = 0
        for span, token_count in zip(candidates.spans, candidates.token_counts, strict=True):
            if not offsets or note_length + token_count > self.note_tokens:
                offsets.append([span.start, span.end])
                note_length = 0
            offsets[-1][1] = span.end
            note_length += token_count
        return [Span.of(document.text, start, end) for start, end in offsets]

    def answer(self, document: Document, item: Item, reply: ScoredReply) -> list[Span]:
        """Fill `reply` from the retrieved notes, and return their spans. The memory is built once per document."""
        generate_fields = partial(self._generate_fields, document.model)
        embed = partial(embedding.load_embedder(self.embedder).encode, backbone=document.model)
        key = "amem", self.note_tokens, self.field_tokens, self.embedder
        with charge_to_document(document, key):
            memory = document.memoize_for_document(
                key, lambda: NoteMemory.build(self.split_into_notes(document), generate_fields, embed)
            )
        indices = memory.search(item.question, generate_fields, embed, self.top_k)
        spans = [note.span for note in memory.notes]
        answer_from_text(document, join_spans(document.text, spans, indices), document.prompt.wording, item, reply)
        return [spans[index] for index in indices]

    def _generate_fields(
        self, model: HookedModel, texts: Sequence[str], request: str, first_field: str
    ) -> list[dict[str, str]]:
        wording = Wording(instruction="", question_prefix="", question_suffix="", reply=f"{first_field}:")
        prompts = [Prompt(model.tokens, text, wording, thinking=False) for text in texts]
        prompt_ids = [prompt.prefix.ids + prompt.build_suffix(request).ids for prompt in prompts]
        replies = [GenerationState(model.tokens, self.field_tokens) for _ in texts]
        Context(model, []).generate_replies(prompt_ids, replies)
        return [parse_fields(f"{first_field}: {reply.answer}") for reply in replies]
