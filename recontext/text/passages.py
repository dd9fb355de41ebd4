"""The passage and the heading of each sentence in a document."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from recontext.text.spans import Span

_PASSAGE_START = re.compile(r"(?:\A\s*|\n\s*\n\s*)(?P<start>)(?=(?P<heading>[^\n]{1,200})\n[^\S\n]*\S)?")


def find_passage_starts(document: str) -> list[int]:
    """Return the offset of each passage's first character. Blank lines separate passages."""
    return [match.start("start") for match in _PASSAGE_START.finditer(document)]


@dataclass(frozen=True)
class PassageIndex:
    """Map each sentence to its passage and heading.

    Blank lines separate passages. A heading is a passage's first line, if it has at most 200 characters and another
    line follows. Consecutive spans with one label are a passage too, and the label is their heading.
    """

    sentences: Sequence[Span]
    passage_indices: list[int]
    """The index of each sentence's passage."""
    headings: list[str]
    """Each sentence's heading. Empty if the passage has none, or if the sentence overlaps it."""

    @classmethod
    def from_sentences(cls, document: str, sentences: Sequence[Span], use_headings: bool = True) -> "PassageIndex":
        """Index the `sentences` of `document`. Unless `use_headings`, every heading is empty."""
        matches = list(_PASSAGE_START.finditer(document))
        passage_starts = [match.start("start") for match in matches]
        sentence_starts = [span.start for span in sentences]
        passage_indices = (np.searchsorted(passage_starts, sentence_starts, "right") - 1).tolist()
        headings = []
        for span, passage_index in zip(sentences, passage_indices, strict=True):
            heading = (matches[passage_index]["heading"] or "") if use_headings else ""
            follows_heading = span.start >= passage_starts[passage_index] + len(heading)
            headings.append(heading.strip() if follows_heading else "")
        if any(span.label for span in sentences):
            keys = [(index, span.label) for index, span in zip(passage_indices, sentences, strict=True)]
            passage_indices = [0, *itertools.accumulate(int(a != b) for a, b in itertools.pairwise(keys))]
            if use_headings:
                headings = [span.label or heading for span, heading in zip(sentences, headings, strict=True)]
        return cls(sentences, passage_indices, headings)

    def get_texts_with_headings(self) -> list[str]:
        """Return each sentence's text, preceded by its heading."""
        return [f"{heading} {span.text}" for heading, span in zip(self.headings, self.sentences, strict=True)]

    def build_excerpt(self, sentence_indices: Sequence[int]) -> tuple[str, list[Span]]:
        """Join the sentences at `sentence_indices` in document order, with each passage's heading once.

        Returns:
            The excerpt, and the span of each sentence within it, in the order of `sentence_indices`.
        """
        excerpt = ""
        excerpt_spans = {}
        current_passage = None
        for index in sorted(sentence_indices):
            if self.passage_indices[index] == current_passage:
                excerpt += " "
            else:
                current_passage = self.passage_indices[index]
                if excerpt:
                    excerpt += "\n\n"
                if heading := self.headings[index]:
                    excerpt += f"{heading}\n"
            sentence = self.sentences[index].text
            excerpt_spans[index] = Span(len(excerpt), len(excerpt) + len(sentence), sentence)
            excerpt += sentence
        return excerpt, [excerpt_spans[index] for index in sentence_indices]
