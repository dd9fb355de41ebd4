"""A question's result, and its evidence view: an offline page that shades the document by relevance in each round."""

import html
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib.resources import files
from typing import Any, Literal

import numpy as np

from recontext.engine import GenerationState
from recontext.errors import InputError
from recontext.method.attribution import Attribution
from recontext.method.document_context import validate_question
from recontext.method.replay import ReplayRequest, Round, get_final_pool
from recontext.text.conversation import FollowUp, Turn, build_chat_messages, get_history
from recontext.text.evidence_copy import EvidenceCopy, PoolEntry, get_original_span, reject_edited_copies
from recontext.text.prompt import Prompt

_ENCODED_DECADES = 44
"""Values are encoded down to this many powers of ten below the largest. With a sign, that fills two base-90 digits."""
_RANKED_VALUE_COUNT = 100
_LISTED_EFFECT_COUNT = 8
_BLOCK_CHARACTERS = 3000
"""The approximate size of a block. The page shades a block only when it becomes visible."""


@dataclass(frozen=True)
class Result:
    """A question with its evidence and its answer. A notebook displays it as the evidence view."""

    question: str
    answer: str
    rounds: list[Round]
    """The rounds of replay."""
    replay_tokens: int
    """The number of tokens that replay added to the prompt."""
    cut_off: bool
    """Whether a token budget ended the answer, or the thought before it."""
    thought: str
    """The model's reasoning before the answer. Empty unless the model thinks."""
    prompt: Prompt = field(repr=False, compare=False)
    attribution: Attribution | None = field(default=None, repr=False, compare=False)
    """The attribution of the answer. `Document.explain` sets it."""
    initial_pool: list[PoolEntry] = field(default_factory=list)
    """The `pool` that `ask` was given."""
    history: tuple[Turn, ...] = field(default=(), repr=False)
    """The earlier turns of the conversation, without the document."""
    answer_source: Literal["backbone", "external", "none"] = field(default="backbone", repr=False)
    """`external` after `with_answer`, and `none` if `ask` only selected evidence."""

    @classmethod
    def from_reply(
        cls, prompt: Prompt, request: ReplayRequest, rounds: list[Round], reply: GenerationState
    ) -> "Result":
        """Create the result of `request`, from its `rounds` and its finished `reply`."""
        return cls(
            str(request.question),
            reply.answer,
            rounds,
            prompt.count_replay_tokens(get_final_pool(rounds) or request.pool),
            reply.cut_off,
            reply.thought,
            prompt,
            initial_pool=list(request.pool),
            history=get_history(request.question),
            answer_source="backbone" if reply.max_new_tokens else "none",
        )

    @property
    def pool(self) -> list[PoolEntry]:
        """The evidence that preceded the answer: `initial_pool`, followed by that of every round."""
        return self.rounds[-1].pool if self.rounds else self.initial_pool

    def build_messages(self) -> list[dict[str, str]]:
        """Build the replayed prompt as chat messages, for any model or API.

        Returns:
            Dicts with `role` and `content`: the system prompt if there is one, the earlier turns, and a user's message
            with the pool and the question. The first user's message starts with the instruction and the document.

        Raises:
            InputError: A copy in the pool has edited keys, values, position or gate.
        """
        reject_edited_copies(self.pool, "a chat message")
        system, message = self.prompt.wording.system.strip(), self.prompt.format_message(self.question, self.pool)
        return build_chat_messages(system, self.prompt.format_preamble(), self.history, message)

    def with_answer(self, answer: str) -> "Result":
        """Record another model's answer, so that a follow-up and the evidence view have it.

        Args:
            answer: That model's whole reply to `build_messages()`.

        Returns:
            A copy of this result with `answer`.

        Raises:
            InputError: `answer` is not a string.
        """
        if not isinstance(answer, str):
            raise InputError(f"answer must be the text of the reply, not {answer!r:.60}.")
        return replace(self, answer=answer, cut_off=False, thought="", attribution=None, answer_source="external")

    def follow_up(self, question: str) -> str:
        """Make a question the next turn, for any call that takes one, such as `logits`. `ask` also has `after`.

        Args:
            question: The next question.

        Returns:
            A string that carries the conversation so far. String operations on it drop the conversation.

        Raises:
            InputError: `question` is empty, this result has no answer, or its pool has an edited copy.
        """
        validate_question(question)
        if self.answer_source == "none":
            raise InputError(
                f"The result for {self.question!r:.60} has no answer, because max_new_tokens was 0. "
                "Follow result.with_answer(text) instead."
            )
        reject_edited_copies(self.pool, "an earlier turn")
        reply = self.prompt.format_reply(self.answer) if self.answer_source == "backbone" else self.answer.strip()
        return FollowUp(question, (*self.history, Turn(self.prompt.format_message(self.question, self.pool), reply)))

    def _repr_html_(self) -> str:
        return wrap_in_iframe(evidence_page([self]))


def _find_block_boundaries(text: str) -> list[int]:
    """Return the offsets that divide `text` into blocks: after a line if possible, otherwise after a word."""
    boundaries = [0]
    while len(text) - boundaries[-1] > _BLOCK_CHARACTERS:
        start = boundaries[-1]
        end = start + _BLOCK_CHARACTERS
        # Each search gives 0 if it fails.
        line_end = text.rfind("\n", start, end) + 1 or text.find("\n", start, start + 4 * _BLOCK_CHARACTERS) + 1
        word_end = text.rfind(" ", start, end) + 1
        boundaries.append(line_end or word_end or end)
    return sorted({*boundaries, len(text)})


def _compute_utf16_offsets(text: str) -> np.ndarray:
    """Map each character offset in `text` to JavaScript's, which counts an emoji as two UTF-16 code units."""
    code_points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), dtype="<u4")
    return np.concatenate([[0], np.cumsum(1 + (code_points > 0xFFFF))])


def _encode_values(values: np.ndarray) -> dict[str, Any]:
    """Round each of `values` to two significant digits, and encode it as two base-90 digits from "#" upwards.

    A magnitude m * 10**e, with m in 10..99, has the code 90 * (e - minExponent) + m - 9. Zero has the code 0.
    The digits store the signed code plus 4050. `decodeValues` in templates/evidence.js is the inverse.
    """
    is_nonzero = values != 0
    magnitudes = np.abs(values[is_nonzero]).astype(float)
    exponents = np.floor(np.log10(magnitudes)) - 1
    min_exponent = int(exponents.max()) + 1 - _ENCODED_DECADES if len(exponents) else 0
    codes = np.zeros(len(values))
    codes[is_nonzero] = (90 * (exponents - min_exponent) + np.rint(magnitudes / 10**exponents) - 9).clip(0)
    digits = np.stack(np.divmod(np.sign(values) * codes + 4050, 90), axis=1) + ord("#")
    return {"digits": digits.astype(np.uint8).tobytes().decode(), "minExponent": min_exponent}


def _rank_values(values: np.ndarray) -> list[int]:
    """Return the indices of the largest positive `values`, in descending order. The page has only rounded values."""
    indices = np.argsort(-values, kind="stable")[:_RANKED_VALUE_COUNT]
    return indices[values[indices] > 0].tolist()


def _build_effects_data(attribution: Attribution, utf16_offsets: np.ndarray) -> dict[str, Any]:
    """Build the data that shades sentences by their effect on the answer. Gaps between sentences are unshaded."""
    effects = attribution.by_sentence
    strongest = []
    for index in attribution.strongest(_LISTED_EFFECT_COUNT):
        head_scores = attribution.scores[:, :, index] * np.sign(effects[index])
        layer, head = np.unravel_index(head_scores.argmax(), head_scores.shape)
        label = attribution.sentences[index].label
        strongest.append({"index": index, "head": f"{layer}-{head}", "label": label})
    return {
        "starts": utf16_offsets[[span.start for span in attribution.sentences]].tolist(),
        "ends": utf16_offsets[[span.end for span in attribution.sentences]].tolist(),
        "values": _encode_values(effects),
        "ranking": _rank_values(np.abs(effects)),
        "strongest": strongest,
    }


class _TokenLayout:
    """Group the document's tokens in `prompt` by start offset, since the tokens of one split character share it."""

    def __init__(self, prompt: Prompt) -> None:
        starts, ends = prompt.prefix.offsets.T
        self._positions = np.flatnonzero((ends > 0) & (starts < len(prompt.text)))
        self.starts, self._group_indices = np.unique(starts[self._positions].clip(0), return_inverse=True)

    def sum_by_group(self, relevance: np.ndarray) -> np.ndarray:
        """Sum `relevance` [prefix token] into [group]. Non-finite values count as 0."""
        weights = np.nan_to_num(np.asarray(relevance, dtype=float)[self._positions], posinf=0, neginf=0)
        return np.bincount(self._group_indices, weights, len(self.starts))


def _describe_edits(entry: PoolEntry) -> str:
    """List the fields in which `entry` differs from its span replayed as text."""
    if not isinstance(entry, EvidenceCopy):
        return ""
    defaults = vars(EvidenceCopy(entry.span))
    return ", ".join(
        f"{name}: {'none' if value == '' else value}" for name, value in vars(entry).items() if value != defaults[name]
    )


def _build_evidence_data(entries: Sequence[PoolEntry], utf16_offsets: np.ndarray) -> list[list[Any]]:
    """Return the start, the end, the description of the edits and the document's label of each of `entries`."""
    return [
        [*utf16_offsets[[entry.start, entry.end]].tolist(), _describe_edits(entry), get_original_span(entry).label]
        for entry in entries
    ]


def _build_round_data(replay_round: Round, layout: _TokenLayout, utf16_offsets: np.ndarray) -> dict[str, Any]:
    new_entries = replay_round.pool[len(replay_round.pool) - len(replay_round.evidence) :]
    data: dict[str, Any] = {"evidence": _build_evidence_data(new_entries, utf16_offsets)}
    if replay_round.relevance is not None:
        relevance = layout.sum_by_group(replay_round.relevance)
        data |= {"values": _encode_values(relevance), "ranking": _rank_values(relevance)}
    return data | {"overBudget": replay_round.over_budget}


def _build_page_data(results: Sequence[Result]) -> dict[str, Any]:
    """Build the JSON data that templates/evidence.js reads. Its offsets are in UTF-16 code units."""
    text = results[0].prompt.text
    utf16_offsets = _compute_utf16_offsets(text)
    layouts: list[list[int]] = []  # The distinct token layouts, as delta-encoded start offsets.
    questions = []
    for result in results:
        layout = _TokenLayout(result.prompt)
        start_deltas = np.diff(utf16_offsets[layout.starts], prepend=0).tolist()
        if start_deltas not in layouts:
            layouts.append(start_deltas)
        question_data = {
            "question": result.question,
            "answer": result.answer,
            "thought": result.thought,
            "cutOff": result.cut_off,
            "replayTokens": result.replay_tokens,
            "layout": layouts.index(start_deltas),
            "initialPool": _build_evidence_data(result.initial_pool, utf16_offsets),
            "rounds": [_build_round_data(replay_round, layout, utf16_offsets) for replay_round in result.rounds],
        }
        if result.attribution:
            question_data["effects"] = _build_effects_data(result.attribution, utf16_offsets)
        questions.append(question_data)
    blocks = utf16_offsets[_find_block_boundaries(text)].tolist()
    return {"text": text, "blocks": blocks, "layouts": layouts, "questions": questions}


def _read_template(filename: str) -> str:
    return files("recontext").joinpath(f"templates/{filename}").read_text(encoding="utf-8")


def evidence_page(results: Sequence[Result]) -> str:
    """Render the evidence view.

    Args:
        results: One or more results about the same document.

    Returns:
        A self-contained HTML page.

    Raises:
        InputError: `results` is empty, or covers several documents.
    """
    document_count = len({result.prompt.text for result in results})
    if document_count != 1:
        raise InputError(
            f"results must have one or more results about the same document, but covers {document_count} documents."
        )
    # Escaping every < ensures that the data cannot close its script element.
    data = json.dumps(_build_page_data(results), separators=(",", ":")).replace("<", "\\u003c")
    script = "".join(map(_read_template, ["evidence_document.js", "evidence_minimap.js", "evidence.js"]))
    page = _read_template("evidence.html").replace("/* script */", script)
    return page.replace('"data goes here"', data)


def wrap_in_iframe(page: str) -> str:
    """Embed the HTML `page` in a sandboxed iframe, which isolates it from the surrounding notebook."""
    style = "width: 100%; height: 540px; border: 1px solid #ccc"
    return f'<iframe title="Evidence" sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page)}"></iframe>'
