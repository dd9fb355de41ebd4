"""The prompt [C; E; q]: a prefix with the document, and a suffix with the pool and the question."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property

import numpy as np

from recontext.errors import InputError
from recontext.immutable import FrozenList, freeze
from recontext.text.conversation import get_history
from recontext.text.evidence_copy import PoolEntry, get_replayed_label, list_edited_copies, reject_edited_copies
from recontext.text.quotes import CLOSING_MARKS, ends_with_opening_mark, remove_opening_mark
from recontext.text.segmented_text import SegmentedText
from recontext.text.spans import Span, format_label, split_candidates
from recontext.text.tokenization import EncodedText, PromptTokenizer

# A blank line ends the prefix and a word starts the suffix, so common tokenizers have a token boundary there.
_BLANK_LINE = "\n\n"
_SUFFIX_CONTEXT = "." + _BLANK_LINE


@dataclass(frozen=True)
class Wording:
    """The fixed parts of the prompt. All are plain text: none can produce a control token."""

    instruction: str = "Read the document, then answer the question in a few words."
    """Precedes the document."""
    evidence_header: str = "Evidence from the document:"
    """Precedes the pool, unless the pool is empty."""
    bullet: str = "- "
    """Starts the line of each replayed span."""
    question_prefix: str = "Question: "
    """Precedes the question."""
    question_suffix: str = "\nGive only the name, number or short phrase that answers this, not a sentence."
    """Follows the question."""
    reply: str = 'The answer is "'
    """Starts the model's turn, unless it is thinking. If it opens a quotation, the closing mark ends the answer."""
    system: str = ""
    """The system prompt. If it is empty, the chat template supplies its default, if it has one."""

    def __post_init__(self) -> None:
        if not isinstance(self.system, str):
            raise InputError(f"system must be a string, not {self.system!r:.60}.")

    def to_dict(self) -> dict[str, str]:
        """Return the fields as files store them: without an empty `system`, which would change their hashes."""
        return {name: text for name, text in asdict(self).items() if text or name != "system"}

    def with_system(self, system: str | None) -> "Wording":
        """Return this wording with the system prompt `system`, unless that is None."""
        return self if system is None else replace(self, system=system)

    @classmethod
    def named(cls, name: str) -> "Wording":
        """Return a predefined wording.

        Args:
            name: `quoted` (the default wording), `paper` (the paper's) or `long` (for long answers).

        Returns:
            The wording, with default values for the fields that `name` does not set.

        Raises:
            InputError: `name` is not one of these.
        """
        return cls(**get_named_wording_fields(name))


_NAMED_WORDINGS = {
    "quoted": {"question_suffix": Wording.question_suffix, "reply": Wording.reply},
    "paper": {"question_suffix": "", "reply": "Answer:"},
    "long": {
        "instruction": "Read the document, then answer the question.",
        "question_suffix": "\nGive the complete answer, in the document's own words where possible, and nothing else.",
        "reply": "Answer:",
    },
}


def get_named_wording_fields(name: object) -> dict[str, str]:
    """Return the fields of `Wording` that `name` sets, or raise InputError if it is unknown."""
    if not isinstance(name, str) or name not in _NAMED_WORDINGS:
        raise InputError(f"There is no wording {name!r}. Choose from {', '.join(_NAMED_WORDINGS)}.")
    return dict(_NAMED_WORDINGS[name])


@dataclass(frozen=True)
class PromptSuffix:
    """The tokens after the document: the pool, the question, and the start of the reply."""

    ids: list[int]
    question: range
    """The indices into `ids` of the question's tokens."""
    copies: list[range]
    """The indices into `ids` of each replayed span's tokens, without its label's."""
    reply_start: int
    """The index into `ids` at which the template closes the user's turn and opens the model's."""


@dataclass(frozen=True)
class CandidateSpans:
    """The spans of a document that can be replayed, aligned with the tokens of the prefix."""

    spans: list[Span]
    span_indices: np.ndarray
    """[prefix token]: the index of the token's span, or -1 for the template, the instruction, labels and whitespace."""
    token_counts: np.ndarray
    """[span]: the number of tokens in each span."""


class Prompt:
    """Build the prompts about one document. They share `prefix` and differ in their suffix.

    Args:
        tokens: The model's tokenizer.
        text: The document.
        wording: The fixed parts of the prompt.
        thinking: Whether the reply starts with a thought, and so not with `wording.reply`.
    """

    def __init__(self, tokens: PromptTokenizer, text: str, wording: Wording, thinking: bool = False) -> None:
        self.tokens = tokens
        self.text = text
        self.wording = wording
        self._thinking = thinking
        self._candidates_by_limit: dict[int, CandidateSpans] = {}

        # A trailing space is part of the next token, which the model generates.
        self._reply = "" if thinking else wording.reply.rstrip(" ")
        self.closing_mark = CLOSING_MARKS.get(self._reply[-1:], "")
        """The mark that ends an answer, if the reply opens a quotation."""
        turn_start, turn_end = tokens.get_turn_delimiters(thinking, wording.system.strip())
        self._space_precedes_answer = not thinking and not self._reply and turn_end.endswith(" ")
        self._turn_end = turn_end.removesuffix(" ") if self._space_precedes_answer else turn_end

        instruction = self._instruction = (wording.instruction.strip() + _BLANK_LINE).lstrip()
        self.prefix = self._encode_prefix(turn_start + instruction)
        """The tokens up to the end of the document. Offsets are relative to the start of the document."""
        self.document_tokens = self.prefix.find_tokens(0, len(text))
        """The positions of the document's tokens."""
        self.template_tokens = range(self.prefix.find_tokens(-len(instruction), 0).start)
        """The positions before the instruction: the BOS, the system message and the start of the user's turn."""

    def _encode_prefix(self, preamble: str) -> EncodedText:
        """Tokenize `preamble`, the document and a blank line as they are tokenized when a word follows."""
        prefix_text = preamble + self.text + _BLANK_LINE
        encoded = self.tokens.encode(prefix_text + "Q")
        token_count = int((encoded.offsets[:, 1] <= len(prefix_text)).sum())
        if encoded.offsets[token_count, 0] < len(prefix_text):  # One token covers the blank line and the next word.
            encoded = self.tokens.encode(prefix_text)
            token_count = len(encoded.ids)
        bos_ids = [] if self.tokens.has_template else self.tokens.bos_ids
        bos_offsets = np.tile([-1, 0], (len(bos_ids), 1))
        offsets = np.concatenate([bos_offsets, encoded.offsets[:token_count]]) - len(preamble)
        return EncodedText(FrozenList(bos_ids + encoded.ids[:token_count]), freeze(np.asfortranarray(offsets)))

    @cached_property
    def max_label_tokens(self) -> int:
        """An upper bound on the tokens that a span's label adds to its replay. A token covers at least one byte."""
        if not isinstance(self.text, SegmentedText):
            return 0
        last_offsets = (part.end - 1 for extent in self.text.extents for part in extent.chunks or [extent])
        return max((len(format_label(self.text.get_label(offset)).encode()) for offset in last_offsets), default=0)

    def get_positions(self, span: Span) -> range:
        """Return the positions in the prefix of the tokens that overlap `span`."""
        return self.prefix.find_tokens(span.start, span.end)

    def candidates(self, span_tokens: int) -> CandidateSpans:
        """Return the document's sentences, split to at most `span_tokens` tokens. The result is cached."""
        if span_tokens not in self._candidates_by_limit:
            self._candidates_by_limit[span_tokens] = self._build_candidates(span_tokens)
        return self._candidates_by_limit[span_tokens]

    def _build_candidates(self, span_tokens: int) -> CandidateSpans:
        token_starts, token_ends = self.prefix.offsets.T
        spans = split_candidates(self.text, np.ascontiguousarray(token_starts), span_tokens)
        span_starts, span_ends = np.array([(span.start, span.end) for span in spans]).T
        span_indices = span_ends.searchsorted(token_starts, "right").clip(max=len(spans) - 1)
        is_outside = (span_starts[span_indices] >= token_ends) | (span_ends[span_indices] <= token_starts)
        span_indices[is_outside] = -1
        token_counts = np.bincount(span_indices[span_indices >= 0], minlength=len(spans))
        return CandidateSpans(FrozenList(spans), freeze(span_indices), freeze(token_counts))

    def build_suffix(self, question: str, pool: Sequence[PoolEntry] = ()) -> PromptSuffix:
        """Call `tokenize_suffix` for a model's input, or raise InputError if the ids would omit an edit in `pool`."""
        reject_edited_copies(pool, "this method")
        return self.tokenize_suffix(question, pool)

    def format_preamble(self) -> str:
        """Return the text that starts the first user's message: the instruction and the document."""
        return self._instruction + self.text + _BLANK_LINE

    def format_message(self, question: str, pool: Sequence[PoolEntry] = ()) -> str:
        """Return the user's message with `pool` and `question`. In the first turn it follows `format_preamble`."""
        return self._join_parts(question, pool, "")[0]

    def format_reply(self, answer: str) -> str:
        """Return the model's message with the generated `answer`: after the reply's fixed start, and closed."""
        needs_space = self._reply[-1:].strip() and not ends_with_opening_mark(self.wording.reply)
        return (self._reply + (" " if needs_space else "") + answer + self.closing_mark).strip()

    def _join_parts(self, question: str, pool: Sequence[PoolEntry], ending: str) -> tuple[str, list[tuple[int, int]]]:
        """Return the user's message and `ending`, with the offsets of each copy, the question and `ending`."""
        wording = self.wording
        parts = []  # Each is the fixed text before a part, and the part whose tokens must be located.
        for index, entry in enumerate(pool):
            header = "" if index else wording.evidence_header
            parts.append((header + "\n" + wording.bullet + format_label(get_replayed_label(entry)), entry.text))
        parts.append((_BLANK_LINE + wording.question_prefix, question.strip()))
        parts.append((wording.question_suffix.rstrip(), ending))

        text = ""
        part_offsets = []
        for separator, part in parts:
            text = (text + separator).lstrip()
            part_offsets.append((len(text), len(text) + len(part)))
            text += part
        return text, part_offsets

    def tokenize_suffix(self, question: str, pool: Sequence[PoolEntry] = ()) -> PromptSuffix:
        """Tokenize the turns before `question`, `pool`, `question` and the start of the reply, after the prefix."""
        history = self.tokens.format_history(get_history(question), self._thinking, bool(self.wording.system.strip()))
        text, part_offsets = self._join_parts(question, pool, self._turn_end + self._reply)
        text = history + text
        part_offsets = [(len(history) + start, len(history) + end) for start, end in part_offsets]
        encoded = self.tokens.encode(text, after=_SUFFIX_CONTEXT)
        originals = {
            part_offsets[index]: copy.span
            for index, copy in list_edited_copies(pool).items()
            if copy.has_original_tokens
        }
        if originals:
            encoded = self._splice_original_tokens(text, encoded, originals)
        *copy_indices, question_indices, reply_indices = (encoded.find_tokens(*offsets) for offsets in part_offsets)
        return PromptSuffix(encoded.ids, question_indices, copy_indices, reply_indices.start)

    def _splice_original_tokens(
        self, text: str, encoded: EncodedText, originals: dict[tuple[int, int], Span]
    ) -> EncodedText:
        """Tokenize `text` again, with the prefix's tokens for each span in `originals`, by its offsets in `text`.

        The text between the copies is tokenized separately, without the whitespace that a copy's tokens cover: the
        space that `encoded` merges into the first word, and the line breaks in the original's last token.
        """
        ids: list[int] = []
        offsets = []
        cursor = 0

        def append_text(end: int) -> None:
            piece = self.tokens.encode(text[cursor:end], after="." if cursor else _SUFFIX_CONTEXT)
            ids.extend(piece.ids)
            offsets.append(piece.offsets + cursor)

        for (start, end), span in originals.items():
            merges_space = (
                text.endswith(" ", 0, start) and encoded.offsets[encoded.find_tokens(start, end)[0], 0] < start
            )
            append_text(start - int(merges_space))
            positions = self.get_positions(span)
            ids.extend(self.prefix.ids[positions.start : positions.stop])
            offsets.append(np.tile([start, end], (len(positions), 1)))
            cursor = end
            if self.wording.bullet.strip():  # Without a bullet, only the line break separates two copies.
                separator = _BLANK_LINE if text.startswith(_BLANK_LINE, end) else "\n"
                cursor += min(len(separator), self._count_trailing_line_breaks(positions[-1], span.end))
        append_text(len(text))
        return EncodedText(ids, np.concatenate(offsets))

    def _count_trailing_line_breaks(self, position: int, offset: int) -> int:
        """Count the line breaks that the prefix token at `position` covers from the character `offset` on."""
        length = self.prefix.offsets[position, 1] - offset
        return (self.text[offset : offset + length] + _BLANK_LINE)[:length].count("\n")

    def count_replay_tokens(self, pool: Sequence[PoolEntry]) -> int:
        """Count the tokens that `pool` adds to the prompt, including its header and bullets."""
        return len(self.tokenize_suffix("?", pool).ids) - len(self.tokenize_suffix("?").ids)

    def answer_ids(self, answer: str) -> list[int]:
        """Return the tokens that continue the suffix with `answer`. Every scored answer is tokenized here."""
        answer = answer.strip()
        if self._reply and ends_with_opening_mark(self.wording.reply):
            answer = remove_opening_mark(answer, self._reply[-1])
        elif self._space_precedes_answer or self._reply[-1:].strip():
            answer = " " + answer
        preceding_text = self._reply or ("." if self._space_precedes_answer else ".\n")
        return self.tokens.encode(answer, after=preceding_text).ids

    def encode_scorable_answers(self, answers: Sequence[str]) -> list[list[int]]:
        """Return the tokens of each non-empty string in `answers`, or no lists if a thought precedes the answer."""
        if self._thinking:
            return []
        return [ids for ids in map(self.answer_ids, answers) if ids]
