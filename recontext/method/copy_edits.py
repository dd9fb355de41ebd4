"""Translation of a pool's `EvidenceCopy` entries into the engine's copy edits."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property

from recontext.engine import CacheSlice, Context, CopyEdit, KVCache, annotate_copy
from recontext.text.evidence_copy import EvidenceCopy, PoolEntry, list_edited_copies
from recontext.text.passages import find_passage_starts
from recontext.text.prompt import Prompt, PromptSuffix
from recontext.text.spans import Span


class CopyEditor:
    """Build the suffixes of `prompt` with the edits of their copies, and memoize isolated keys and values.

    Each method takes `context`, the context whose prefix is `prompt.prefix`.
    """

    def __init__(self, prompt: Prompt) -> None:
        self._prompt = prompt
        self._isolated_slices: dict[Span, CacheSlice] = {}
        """The least recently used is first."""

    def clear_memo(self) -> None:
        """Drop the memoized keys and values, whose rounding depends on the batch that computed them."""
        self._isolated_slices.clear()

    def build_suffixes(
        self, context: Context, requests: Sequence[tuple[str, Sequence[PoolEntry]]]
    ) -> list[PromptSuffix]:
        """Build the suffix of each (question, valid pool) in `requests`, with all isolated copies in one batch."""
        copies_by_request = [list_edited_copies(pool) for _, pool in requests]
        copies = [copy for request_copies in copies_by_request for copy in request_copies.values()]
        for copy in copies:
            if copy.has_original_tokens:
                context.check_copy_support(rotates_keys=_rotates_keys(copy))
            if (copy.keys, copy.position) == ("computed", "original"):
                context.check_rotation_support()
        isolated_spans = [copy.span for copy in copies if "isolated" in (copy.keys, copy.values)]
        isolated_slices = self._get_isolated_slices(context, isolated_spans) if isolated_spans else {}
        # `prefill` verifies the model's state on each call, which is too slow to repeat for each copy.
        get_cache = cache(context.prefill)

        suffixes = []
        for (question, pool), request_copies in zip(requests, copies_by_request, strict=True):
            suffix = self._prompt.tokenize_suffix(question, pool)
            ids = list(suffix.ids)
            for index, copy in request_copies.items():
                tokens = suffix.copies[index]
                edit = self._build_edit(get_cache(), copy, len(tokens), isolated_slices.get(copy.span))
                ids[tokens.start : tokens.stop] = annotate_copy(ids[tokens.start : tokens.stop], edit)
            suffixes.append(replace(suffix, ids=ids))
        return suffixes

    def _build_edit(
        self, prefix_cache: KVCache, copy: EvidenceCopy, token_count: int, isolated_slice: CacheSlice | None
    ) -> CopyEdit:
        original_start = int(self._prompt.get_positions(copy.span).start)
        sources = {
            "computed": None,
            "cached": CacheSlice(prefix_cache, original_start),
            "isolated": isolated_slice,
        }
        key_position = original_start if copy.position == "original" else None
        return CopyEdit(token_count, sources[copy.keys], sources[copy.values], key_position, float(copy.gate))

    def _get_isolated_slices(self, context: Context, spans: list[Span]) -> dict[Span, CacheSlice]:
        """Return the isolated keys and values of `spans`, and retain at most one batch's tokens for later calls."""
        context.check_prefill_hooks("An isolated copy")
        memo = self._isolated_slices
        missing_spans = [span for span in dict.fromkeys(spans) if span not in memo]
        if missing_spans:
            excerpts = [self._locate_excerpt(span) for span in missing_spans]
            preamble_length = self._passage_positions[0]
            memo.update(zip(missing_spans, context.prefill_excerpts(preamble_length, excerpts), strict=True))
        slices = {span: memo.pop(span) for span in dict.fromkeys(spans)}
        memo.update(slices)
        token_counts = {span: len(self._prompt.get_positions(span)) for span in memo}
        excess_count = sum(token_counts.values()) - context.batch_token_limit
        for span, token_count in token_counts.items():
            if excess_count <= 0:
                break
            del memo[span]
            excess_count -= token_count
        return slices

    @cached_property
    def _passage_positions(self) -> list[int]:
        """The prefix position of each passage's first token."""
        prefix = self._prompt.prefix
        return [int(prefix.find_tokens(start, start + 1).start) for start in find_passage_starts(self._prompt.text)]

    def _locate_excerpt(self, span: Span) -> tuple[int, range]:
        """Return the first position of the passage in which `span` starts, and the positions of `span`."""
        positions = self._prompt.get_positions(span)
        passage_index = max(0, bisect_right(self._passage_positions, positions.start) - 1)
        return self._passage_positions[passage_index], positions


def _rotates_keys(copy: EvidenceCopy) -> bool:
    """Return whether the keys of `copy` are computed at another position than the one at which they are read."""
    return (copy.keys, copy.position) not in (("computed", "replay"), ("cached", "original"))
