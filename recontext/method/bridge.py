"""The second hop: the cue, the search terms and the mask of a round that follows a bridge, the pool's last span."""

from bisect import bisect_right

import numpy as np

from recontext.engine import Cue, build_uniform_cue
from recontext.errors import InputError
from recontext.method.cues import build_question_cue
from recontext.method.selector_query import Query
from recontext.method.shortlist import get_bm25_index, get_passage_index
from recontext.text.evidence_copy import PoolEntry, list_edited_copies
from recontext.text.prompt import PromptSuffix
from recontext.text.word_segmentation import split_terms

MAX_MASK_DISTANCE = 8
"""The number of sentences masked on each side of a pool's span, at most. A text with no blank line is one passage."""


def find_unmasked_sentences(query: Query) -> np.ndarray:
    """Return bool [sentence]: False in the passage of any span of the pool, unless that leaves no sentence."""
    passage_indices = np.asarray(get_passage_index(query).passage_indices)
    is_unmasked = np.ones(len(passage_indices), dtype=bool)
    for entry in query.pool:
        index = _find_sentence_index(query, entry)
        neighbors = slice(max(0, index - MAX_MASK_DISTANCE), index + MAX_MASK_DISTANCE + 1)
        is_unmasked[neighbors] &= passage_indices[neighbors] != passage_indices[index]
    return is_unmasked if is_unmasked.any() else ~is_unmasked


def compute_bridge_bm25_scores(query: Query, use_headings: bool) -> np.ndarray:
    """Return [sentence]: BM25 for the terms of the bridge and its heading that the question lacks, each once."""
    bridge = query.pool[-1]
    heading = get_passage_index(query, use_headings).headings[_find_sentence_index(query, bridge)]
    question_terms = set(split_terms(query.question))
    bridge_terms = dict.fromkeys(split_terms(f"{heading} {bridge.text}"))
    new_terms = [term for term in bridge_terms if term not in question_terms]
    return get_bm25_index(query, use_headings).compute_scores(" ".join(new_terms))


def build_bridge_cue(query: Query, suffix: PromptSuffix) -> Cue:
    """Build the cue that puts half of its weight on the bridge's copy in `suffix`, and half on the question."""
    if list_edited_copies(query.pool[-1:]):
        raise InputError(
            "bridge=True reads attention from the tokens of the pool's last span, so that span must be replayed as "
            "text, not with edited keys or values. Set replay='text', or without='attention'."
        )
    copy_cue = build_uniform_cue([index - len(suffix.ids) for index in suffix.copies[-1]])
    return {token: weight / 2 for token, weight in (copy_cue | build_question_cue(suffix)).items()}


def _find_sentence_index(query: Query, entry: PoolEntry) -> int:
    """Return the index of the sentence in which `entry` starts."""
    return max(0, bisect_right(query.sentences, entry.start, key=lambda span: span.start) - 1)
