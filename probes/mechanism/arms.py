"""The arms of the probe `mechanism`. Each changes how the tokens after the document read the gold sentences."""

import random
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf
from typing import Any

from probes.common.answer_attention import is_distractor
from probes.interventions import split_into_ranges
from recontext.document import Document
from recontext.engine import Head, HookedModel, SpanEdit
from recontext.method.defaults import SPAN_TOKENS
from recontext.text.evidence_copy import EvidenceCopy, PoolEntry
from recontext.text.item import Item
from recontext.text.passages import find_passage_starts
from recontext.text.spans import Span

_CACHED = {"keys": "cached", "values": "cached"}
_ISOLATED = {"keys": "isolated", "values": "isolated"}
COPY_OPTIONS: dict[str, dict[str, Any]] = {
    "header": _CACHED | {"gate": 0.0},
    "duplicate": _CACHED | {"position": "original"},
    "cached": _CACHED,
    "text": {},
    "isolated": _ISOLATED,
    "text_original": {"position": "original"},
    "computed_keys": {"keys": "computed", "values": "cached"},
    "computed_values": {"keys": "cached", "values": "computed"},
    "isolated_keys": {"keys": "isolated", "values": "cached"},
    "isolated_values": {"keys": "cached", "values": "isolated"},
}
"""The arguments of `EvidenceCopy`, for each arm that replays one copy of every gold sentence."""
MOVE_DISTANCES = {"moved": 0} | {f"moved_{distance}": distance for distance in (256, 1024, 4096, 16384)}
"""The number of tokens between the moved gold sentences and the document's end, by arm."""
BIAS_ARMS = ("biased", "biased_heads", "biased_control")
"""The arms that add a bias to the scores on gold: in all heads, in the head set, or in as many other heads."""

MAIN_ARMS = ("vanilla", "header", "wrong", "duplicate", "cached", "text", "isolated", "moved", "biased")
"""The arms that separate duplication, distance and re-encoding, with their controls."""
_OTHER_ARMS = ("text_twice", "isolated_in_place", "zero_rotation", "alone", "patched")
ARMS = tuple(dict.fromkeys([*MAIN_ARMS, *COPY_OPTIONS, *MOVE_DISTANCES, *BIAS_ARMS, *_OTHER_ARMS]))

_WRONG_CANDIDATE_COUNT = 8
"""A wrong sentence is drawn from this many distractors: those whose lengths are nearest to the gold sentence's."""


class InapplicableArmError(Exception):
    """The arm has no meaning for an item or a model. The message is the record's `skipped` tag."""


def check_model_support(model: HookedModel, arm: str) -> None:
    """Raise `InapplicableArmError` if `arm` replaces or rotates keys, and that has no meaning for `model`."""
    if arm in ("vanilla", "text", "text_twice"):
        return
    if model.is_hybrid:
        raise InapplicableArmError("recurrent layers do not read edited keys")
    if model.parts.position_embedding is not None:
        raise InapplicableArmError("learned positions cannot be rotated")


@dataclass(frozen=True)
class Intervention:
    """A pool to replay, and edits of the document's spans."""

    pool: Sequence[PoolEntry] = ()
    edits: Sequence[SpanEdit] = ()
    replays_gold: bool = True
    """Whether attention on the pool counts as attention on gold."""


@dataclass(frozen=True)
class GoldEvidence:
    """The gold sentences of one item, from which each arm's `Intervention` is built."""

    document: Document
    item: Item
    seed: int

    @cached_property
    def spans(self) -> list[Span]:
        """The distinct gold sentences, in the document's order."""
        return sorted(set(self.item.evidence), key=lambda span: span.start)

    @cached_property
    def positions(self) -> list[int]:
        """The positions of their tokens in the prefix, sorted."""
        return sorted({position for span in self.spans for position in self.document.positions(span)})

    def build_intervention(self, arm: str) -> Intervention:
        """Build the intervention of `arm`, which is not `alone`, `patched` or one of `BIAS_ARMS`.

        Raises:
            InapplicableArmError: The document is too short for the arm's distance, or has no wrong sentence.
        """
        if arm in COPY_OPTIONS:
            return Intervention([EvidenceCopy(span, **COPY_OPTIONS[arm]) for span in self.spans])
        if arm in MOVE_DISTANCES:
            return Intervention(edits=self._build_moves(MOVE_DISTANCES[arm]))
        match arm:
            case "vanilla":
                return Intervention()
            case "text_twice":
                return Intervention(2 * self.spans)
            case "zero_rotation":
                return Intervention(edits=self._build_edits(shift=0))
            case "isolated_in_place":
                copies = [EvidenceCopy(span, position="original", **COPY_OPTIONS["isolated"]) for span in self.spans]
                return Intervention(copies, self._build_edits(bias=-inf))
            case "wrong":
                copies = [EvidenceCopy(span, **COPY_OPTIONS["cached"]) for span in self._sample_wrong_sentences()]
                return Intervention(copies, replays_gold=False)
        raise ValueError(f"The arm {arm!r} has no fixed intervention.")

    def build_bias(self, bias: float, heads: Sequence[Head] | None) -> Intervention:
        """Build the intervention that adds `bias` to the scores of `heads` on gold. None stands for all heads."""
        return Intervention(edits=self._build_edits(bias=bias, heads=None if heads is None else frozenset(heads)))

    def extract_passages(self) -> "GoldEvidence":
        """Return the same evidence in a new document that has only the passages with a gold sentence."""
        text = self.document.text
        bounds = [*find_passage_starts(text), len(text)]
        spans_by_passage: dict[int, list[Span]] = {}
        for span in self.spans:
            spans_by_passage.setdefault(max(0, bisect_right(bounds, span.start) - 1), []).append(span)

        context = ""
        offsets = []
        for index, spans in spans_by_passage.items():
            start = min(bounds[index], spans[0].start)
            end = max(bounds[index + 1], *(span.end for span in spans))
            context += "\n\n" if context else ""
            offsets += [(len(context) + span.start - start, len(context) + span.end - start) for span in spans]
            context += text[start:end].rstrip()
        evidence = tuple(Span.of(context, start, min(end, len(context))) for start, end in offsets)
        document = Document(self.document.backbone, context, self.document.prompt.wording)
        return GoldEvidence(document, replace(self.item, context=context, evidence=evidence), self.seed)

    def _build_edits(self, **changes: Any) -> list[SpanEdit]:
        return [SpanEdit(positions, **changes) for positions in split_into_ranges(self.positions)]

    def _build_moves(self, distance: int) -> list[SpanEdit]:
        """Rotate the gold tokens to consecutive positions that end `distance` tokens before the prefix does."""
        target = len(self.document.ids) - distance - len(self.positions)
        if target < 0:
            raise InapplicableArmError("the document is shorter than the distance")
        edits = []
        for positions in split_into_ranges(self.positions):
            edits.append(SpanEdit(positions, shift=int(target - positions.start)))
            target += len(positions)
        return edits

    def _sample_wrong_sentences(self) -> list[Span]:
        """Sample for each gold sentence a distinct sentence of about its length that holds no answer."""
        sentences = self.document.prompt.candidates(SPAN_TOKENS).spans
        distractors = [span for span in sentences if is_distractor(span, self.item)]
        if len(distractors) < len(self.spans):
            raise InapplicableArmError("too few sentences without the answer")
        rng = random.Random(self.seed)
        sampled = []
        for gold in self.spans:
            length_errors = [abs(len(span.text) - len(gold.text)) for span in distractors]
            nearest = sorted(range(len(distractors)), key=length_errors.__getitem__)[:_WRONG_CANDIDATE_COUNT]
            sampled.append(distractors.pop(rng.choice(nearest)))
        return sampled
