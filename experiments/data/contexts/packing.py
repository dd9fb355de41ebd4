"""Packs the passages of many questions into shared documents of a given length."""

import bisect
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from experiments.data.answer_spans import WordCountIndex
from experiments.data.contexts.concatenation import (
    compute_start_offsets,
    join_passages,
    locate_evidence,
    make_inferred_evidence_tag,
    make_item,
    sort_answer_first,
)
from experiments.data.contexts.token_budget import (
    TokenCounter,
    check_filled,
    estimate_passage_tokens,
    estimate_tokens,
    make_gold_too_long_error,
    select_passages,
)
from experiments.data.example import Example, Passage, compute_hash
from experiments.data.task import Task
from recontext.errors import InputError
from recontext.text.item import Item, Tags

_Bundles = dict[frozenset[str], list[str]]
"""Item ids by the keys of their passages. Questions with the same passages go into the same document."""
MAX_FILL_PASSES = 3  # joined passages can have fewer tokens than their sum, so a further pass may add more


@dataclass(frozen=True)
class _PackedDocument:
    """A shared context. The keys of `start_offsets` and `depths` are `str(passage)`."""

    text: str
    token_count: int
    start_offsets: dict[str, int]
    depths: dict[str, float]
    word_index: WordCountIndex


class DocumentPacker:
    """Packs one task for one tokenizer, with one document in memory at a time.

    A passage's sort key depends only on the seed and its text, so a question keeps its depth at every length.

    Args:
        task: Supplies `seed` and `length`.
        item_ids: The items to pack, in order.
        get_example: Returns the example of an item id.
        hard_distractor_count: How many of each example's non-gold passages to include. None includes all.
        draw_filler: Returns passages that fill a document to `length`, in an order drawn from its argument.
        count_tokens: Returns a text's token count.
    """

    def __init__(
        self,
        task: Task,
        item_ids: Sequence[str],
        get_example: Callable[[str], Example],
        hard_distractor_count: int | None,
        draw_filler: Callable[[random.Random], Iterable[Passage]],
        count_tokens: TokenCounter,
    ) -> None:
        self.count_tokens = count_tokens
        self._seed = task.seed
        self._length = task.length or 0
        self._get_example = get_example
        self._hard_distractor_count = hard_distractor_count
        self._draw_filler = draw_filler
        self.groups = [part for group in self._partition_items(item_ids) for part in self._split_until_fit(group)]
        """The item ids of each document."""
        self._group_by_item = {item_id: group for group in self.groups for item_id in group}
        self._cached_document: tuple[str, _PackedDocument | InputError] | None = None

    def build_item(self, item_id: str) -> Item:
        """Build the item `item_id`. Raise `InputError` if its document cannot have the task's `length`."""
        group = self._group_by_item[item_id]
        document = self._get_document(group)
        example = self._get_example(item_id)
        required_passages = _get_required_passages(example)
        positioned_passages = [(passage, document.start_offsets[str(passage)]) for passage in required_passages]

        tags: Tags = {"length": self._length, "tokens": document.token_count, "questions": len(group)}
        if required_passages[0].gold:
            answer_passage = sort_answer_first(required_passages, example)[0]
            tags["depth"] = round(document.depths[str(answer_passage)], 3)
        tags["distractors"] = sum(str(passage) in document.start_offsets for passage in _get_distractors(example))
        if example.kind == "qa":
            required_texts = set(map(str, required_passages))
            tags["answer_elsewhere"] = document.word_index.count_outside(example.answers, required_texts)
        tags |= make_inferred_evidence_tag(positioned_passages, len(document.text))
        return make_item(item_id, example, document.text, locate_evidence(positioned_passages), tags)

    def _get_document(self, group: Sequence[str]) -> _PackedDocument:
        """Return the document of `group`. The most recent document, or the error from building it, is cached."""
        if self._cached_document is None or self._cached_document[0] != group[0]:
            try:
                self._cached_document = group[0], self._build_document(group)
            except InputError as error:
                self._cached_document = group[0], error
        _, result = self._cached_document
        if isinstance(result, InputError):
            raise result.with_traceback(None)
        return result

    def _get_hard_distractors(self, example: Example) -> list[Passage]:
        return _get_distractors(example)[: self._hard_distractor_count]

    def _compute_sort_key(self, passage: Passage) -> str:
        return compute_hash([self._seed, str(passage)])

    def _partition_items(self, item_ids: Sequence[str]) -> list[tuple[str, ...]]:
        """Partition `item_ids` into documents. Items share one only if their prompts are identical before it."""
        token_counts: dict[str, int] = {}
        bundles_by_prompt: dict[str, _Bundles] = {}
        for item_id in item_ids:
            example = self._get_example(item_id)
            passages = _get_required_passages(example) + self._get_hard_distractors(example)
            passages_by_key = {self._compute_sort_key(passage): passage for passage in passages}
            for key in passages_by_key.keys() - token_counts.keys():
                token_counts[key] = estimate_passage_tokens(passages_by_key[key], self._length, self.count_tokens)
            bundles = bundles_by_prompt.setdefault(example.prompt_key, {})
            bundles.setdefault(frozenset(passages_by_key), []).append(item_id)
        groups = []
        for bundles in bundles_by_prompt.values():
            groups += pack_evenly(bundles, token_counts, self._length)
        return groups

    def _split_until_fit(self, group: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
        """Halve `group` recursively until each part's required passages, tokenised as one text, fit in `length`."""
        if len(group) == 1 or self._estimate_joined_tokens(self._collect_passages(group)[0]) <= self._length:
            yield group
        else:
            yield from self._split_until_fit(group[: len(group) // 2])
            yield from self._split_until_fit(group[len(group) // 2 :])

    def _collect_passages(self, group: Sequence[str]) -> tuple[list[Passage], list[Passage]]:
        """Return the required passages and the hard distractors of `group`, without duplicates."""
        required_by_text: dict[str, Passage] = {}
        distractors_by_text: dict[str, Passage] = {}
        for example in map(self._get_example, group):
            required_by_text |= {str(passage): passage for passage in _get_required_passages(example)}
            distractors_by_text |= {str(passage): passage for passage in self._get_hard_distractors(example)}
        hard_distractors = [passage for text, passage in distractors_by_text.items() if text not in required_by_text]
        return list(required_by_text.values()), hard_distractors

    def _join_sorted(self, passages: Iterable[Passage]) -> str:
        return join_passages(sorted(passages, key=self._compute_sort_key))

    def _estimate_joined_tokens(self, passages: Iterable[Passage]) -> int:
        return estimate_tokens(self._join_sorted(passages), self._length, self.count_tokens)

    def _build_document(self, group: Sequence[str]) -> _PackedDocument:
        required_passages, hard_distractors = self._collect_passages(group)
        required_tokens = self._estimate_joined_tokens(required_passages)
        if required_tokens > self._length:
            raise make_gold_too_long_error(required_tokens, self._length)
        rng = random.Random(f"{self._seed}/{group[0]}")
        distractors = self._select_distractors(required_passages, hard_distractors, self._length - required_tokens, rng)
        while True:
            passages = sorted(required_passages + distractors, key=self._compute_sort_key)
            text = join_passages(passages)
            token_count = self.count_tokens(text)
            if token_count <= self._length:
                start_offsets = dict(zip(map(str, passages), compute_start_offsets(passages), strict=True))
                depths = _compute_depths(passages)
                return _PackedDocument(text, token_count, start_offsets, depths, WordCountIndex(text))
            # The joined passages have more tokens than their sum. Dropping half of the excess does not overshoot.
            excess_tokens = (token_count - self._length) / 2
            while distractors and excess_tokens > 0:
                excess_tokens -= max(1, estimate_passage_tokens(distractors.pop(), self._length, self.count_tokens))

    def _select_distractors(
        self,
        required_passages: list[Passage],
        hard_distractors: list[Passage],
        available_tokens: int,
        rng: random.Random,
    ) -> list[Passage]:
        """Return the `hard_distractors` that fit in `available_tokens`, followed by filler up to `length`."""
        distractors, available_tokens, rejected_sizes = select_passages(
            hard_distractors, available_tokens, self.count_tokens
        )
        excluded_texts = {passage.text for passage in required_passages + hard_distractors}
        filler = _deduplicate_passages(self._draw_filler(rng), excluded_texts)
        for _ in range(MAX_FILL_PASSES):
            selection = select_passages(filler, available_tokens, self.count_tokens)
            distractors += selection.passages
            rejected_sizes += selection.rejected_sizes
            available_tokens = self._length - self.count_tokens(self._join_sorted(required_passages + distractors))
            is_nearly_full = available_tokens <= self._length / 200
            if not selection.passages or is_nearly_full:
                break
        check_filled(self._length - available_tokens, self._length, rejected_sizes)
        return distractors


def _get_required_passages(example: Example) -> list[Passage]:
    """Return the gold passages of `example`. Without labels any passage may contain the answer, so return all."""
    gold_passages = [passage for passage in example.passages if passage.gold]
    return gold_passages or [passage for passage in example.passages if passage.text]


def _get_distractors(example: Example) -> list[Passage]:
    """Return the non-gold passages of `example`, or none if it has no gold labels."""
    if not any(passage.gold for passage in example.passages):
        return []
    return [passage for passage in example.passages if passage.text and not passage.gold]


def pack_evenly(bundles: _Bundles, token_counts: dict[str, int], length: int) -> list[tuple[str, ...]]:
    """Pack `bundles` with the smallest capacity that needs no more documents than `length` does.

    With the full `length`, the last document could consist almost entirely of filler.
    """
    min_document_count = len(_pack_next_fit(bundles, token_counts, length))

    def is_sufficient(capacity: int) -> bool:
        return len(_pack_next_fit(bundles, token_counts, capacity)) <= min_document_count

    min_capacity = bisect.bisect_left(range(length), True, key=is_sufficient)
    return _pack_next_fit(bundles, token_counts, min_capacity)


def _pack_next_fit(bundles: _Bundles, token_counts: dict[str, int], capacity: int) -> list[tuple[str, ...]]:
    """Add each bundle to the current document if its new passages fit in `capacity` tokens, else start the next."""
    groups: list[list[str]] = []
    included_keys: set[str] = set()
    used_tokens = 0
    for passage_keys, item_ids in bundles.items():
        if not groups or used_tokens + sum(token_counts[key] for key in passage_keys - included_keys) > capacity:
            groups.append([])
            included_keys = set()
            used_tokens = 0
        used_tokens += sum(token_counts[key] for key in passage_keys - included_keys)
        included_keys |= passage_keys
        groups[-1] += item_ids
    return list(map(tuple, groups))


def _deduplicate_passages(passages: Iterable[Passage], excluded_texts: set[str]) -> Iterator[Passage]:
    """Yield the `passages` whose text is not in `excluded_texts`, and add each yielded text to that set."""
    for passage in passages:
        if passage.text not in excluded_texts:
            excluded_texts.add(passage.text)
            yield passage


def _compute_depths(passages: Sequence[Passage]) -> dict[str, float]:
    """Map `str(passage)` to the fraction of the characters of the other `passages` that precede it."""
    texts = list(map(str, passages))
    total_characters = sum(map(len, texts))
    preceding_characters = 0
    depths = {}
    for text in texts:
        depths[text] = preceding_characters / max(1, total_characters - len(text))
        preceding_characters += len(text)
    return depths
