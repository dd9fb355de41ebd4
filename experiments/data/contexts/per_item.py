"""Builds the items of an unpacked task: each one's context, gold evidence and tags."""

import bisect
import functools

from experiments.data.answer_spans import WordCountIndex
from experiments.data.contexts.concatenation import (
    compute_start_offsets,
    join_passages,
    locate_evidence,
    make_inferred_evidence_tag,
    make_item,
    truncate_huge_passage,
)
from experiments.data.contexts.distractors import DistractorPool
from experiments.data.contexts.passage_arranger import PassageArranger, compute_depth
from experiments.data.contexts.token_budget import (
    TokenCounter,
    check_filled,
    estimate_passage_tokens,
    estimate_tokens,
    is_filled,
    make_gold_too_long_error,
    select_passages,
)
from experiments.data.example import Example, Passage
from experiments.data.task import Task
from recontext.errors import InputError
from recontext.text.item import Item, Tags
from recontext.text.spans import Span


def has_fixed_context(example: Example, task: Task) -> bool:
    """Return whether `task` leaves the passages of `example` unchanged, so that other questions share the context."""
    if example.layout == "whole" and not example.is_chat:
        return True
    if task.length is not None:
        return False
    return example.is_chat or len(example.passages) == 1 or (example.layout == "given" and task.depth is None)


class ContextBuilder:
    """Builds the items of one task for one tokenizer. A text that many questions share is measured and cut once.

    In its methods, `passages_hash` is `hash_passages(example.passages)`, and is the key of those caches.
    """

    def __init__(self, task: Task, pool: DistractorPool | None, count_tokens: TokenCounter) -> None:
        self.count_tokens = count_tokens
        self._task = task
        self._length = task.length or 0
        self._pool = pool
        self._token_counts: dict[str, int] = {}
        self._cut_points: dict[str, tuple[int, int]] = {}
        self._cached_hash = ""
        self._cached_context = ""
        self._get_word_index = functools.lru_cache(maxsize=1)(WordCountIndex)

    def needs_cut(self, example: Example, passages_hash: str) -> bool:
        """Return whether the task sets `cut`, and `example` is a single text longer than `length`."""
        if not self._task.cut or len(example.passages) > 1 or example.is_chat:
            return False
        return self._count_example_tokens(example, passages_hash) > self._length

    def build_item(self, item_id: str, example: Example, passages_hash: str) -> Item:
        """Build the item of `example`. Raise `InputError` if its context cannot have the task's `length`."""
        arranger = PassageArranger(item_id, example, self._task, self.count_tokens)
        if has_fixed_context(example, self._task) or self.needs_cut(example, passages_hash):
            passages = list(example.passages)
            context, tags = self._build_shared_context(example, passages_hash)
        elif example.is_chat:
            passages = self._drop_oldest_messages(example)
            context = join_passages(passages)
            tags = self._make_length_tags(example, self._estimate_tokens(context))
        else:
            passages = arranger.arrange_record_passages() if self._pool is None else arranger.fill_to_length(self._pool)
            context = join_passages(passages)
            tags = {} if self._task.length is None else self._make_length_tags(example, self._estimate_tokens(context))

        gold_passages = arranger.gold_passages
        if gold_passages and len(passages) > 1:
            tags = {"depth": round(compute_depth(passages, gold_passages[0]), 3), **tags}
        evidence, evidence_tags = _collect_evidence(passages, len(context), is_cut="cut_tokens" in tags)
        tags |= evidence_tags
        if example.kind == "qa" and gold_passages:
            gold_texts = map(str, gold_passages) if len(passages) > 1 else (span.text for span in evidence)
            tags["answer_elsewhere"] = self._get_word_index(context).count_outside(example.answers, gold_texts)
        return make_item(item_id, example, context, evidence, tags)

    def _build_shared_context(self, example: Example, passages_hash: str) -> tuple[str, Tags]:
        """Return the passages of `example` in the file's order, cut if necessary, and the tags for their length."""
        cut_offset: int | None = None
        tags: Tags = {}
        if self._task.length is not None:
            full_token_count = self._count_example_tokens(example, passages_hash)
            if self.needs_cut(example, passages_hash):
                cut_offset, token_count = self._find_cut_point(example, passages_hash)
                tags = {"cut_tokens": full_token_count - token_count, **self._make_length_tags(example, token_count)}
            else:
                tags = self._make_length_tags(example, full_token_count)
                self._check_minimum_length(full_token_count)
        if self._cached_hash != passages_hash:
            context = join_passages(example.passages)
            self._cached_context = context if cut_offset is None else context[:cut_offset]  # A slice has no labels.
            self._cached_hash = passages_hash
        return self._cached_context, tags

    def _drop_oldest_messages(self, example: Example) -> list[Passage]:
        """Return, in order, the gold messages of the chat `example` and the most recent others that fit in `length`."""
        gold_messages = [message for message in example.passages if message.gold]
        gold_tokens = self._estimate_tokens(join_passages(gold_messages))
        if gold_tokens > self._length:
            raise make_gold_too_long_error(gold_tokens, self._length)
        candidates = (message for message in reversed(example.passages) if not message.gold)
        recent_messages, _, rejected_sizes = select_passages(candidates, self._length - gold_tokens, self.count_tokens)
        while True:  # The joined messages can have more tokens than their sum.
            recent_ids = set(map(id, recent_messages))
            messages = [message for message in example.passages if message.gold or id(message) in recent_ids]
            token_count = self._estimate_tokens(join_passages(messages))
            if token_count <= self._length:
                break
            rejected_sizes.append(estimate_passage_tokens(recent_messages.pop(), self._length, self.count_tokens))
        if rejected_sizes:
            check_filled(token_count, self._length, rejected_sizes)
        else:
            self._check_minimum_length(token_count)
        return messages

    def _check_minimum_length(self, token_count: int) -> None:
        """Raise `InputError` if a text of `token_count` tokens that takes no distractors falls short of `length`.

        Benchmarks of many books use `length` with `cut` as an upper limit, and are exempt.
        """
        is_upper_limit = self._task.cut and self._task.document is None
        if not is_upper_limit and not is_filled(token_count, self._length):
            raise InputError(
                f"the text has only {token_count} of {self._length} tokens, and a whole text takes no distractors. "
                "Lower the length, or remove it."
            )

    def _make_length_tags(self, example: Example, token_count: int) -> Tags:
        """Return the `length` and `tokens` tags. Raise `InputError` if `token_count` exceeds `length`."""
        if token_count <= self._length:
            return {"length": self._length, "tokens": token_count}
        if len(example.passages) > 1:
            raise make_gold_too_long_error(token_count, self._length)
        raise InputError(
            f"the text has {token_count} tokens. Raise the length from {self._length}, or set cut to drop its end."
        )

    def _estimate_tokens(self, text: str) -> int:
        return estimate_tokens(text, self._length, self.count_tokens)

    def _count_example_tokens(self, example: Example, passages_hash: str) -> int:
        if passages_hash not in self._token_counts:
            self._token_counts[passages_hash] = self._estimate_tokens(join_passages(example.passages))
        return self._token_counts[passages_hash]

    def _find_cut_point(self, example: Example, passages_hash: str) -> tuple[int, int]:
        """Return the character and token counts of a prefix that fits in `length`, but not with one more character."""
        if passages_hash not in self._cut_points:
            text = join_passages(example.passages)
            # Bounding the search by doubling avoids tokenising all of a long book many times.
            upper_bound = self._length
            while upper_bound < len(text) and self.count_tokens(text[:upper_bound]) <= self._length:
                upper_bound *= 2
            offsets = range(1, min(upper_bound, len(text)) + 1)
            cut_offset = bisect.bisect_right(offsets, self._length, key=lambda end: self.count_tokens(text[:end]))
            self._cut_points[passages_hash] = cut_offset, self.count_tokens(text[:cut_offset])
        return self._cut_points[passages_hash]


def _collect_evidence(passages: list[Passage], context_length: int, *, is_cut: bool) -> tuple[list[Span], Tags]:
    """Return the gold sentences within `context_length` characters, and the tags that count cut and inferred ones."""
    dropped_mention_count = 0
    if is_cut:
        passage, dropped_mention_count = truncate_huge_passage(passages[0], context_length)
        passages = [passage]
    positioned_passages = list(zip(passages, compute_start_offsets(passages), strict=True))
    all_evidence = locate_evidence(positioned_passages)
    retained_evidence = [span for span in all_evidence if span.end <= context_length]
    tags: Tags = {}
    if cut_count := len(all_evidence) - len(retained_evidence) + dropped_mention_count:
        tags["cut_evidence"] = cut_count
    return retained_evidence, tags | make_inferred_evidence_tag(positioned_passages, context_length)
