"""An engine context whose prefix is a document in its prompt."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from recontext.engine import WINDOW_REMEDY, Context, HookedModel, KVCache, get_longrope_threshold, get_synchronized_time
from recontext.errors import InputError
from recontext.immutable import freeze
from recontext.method.copy_edits import CopyEditor
from recontext.text.evidence_copy import PoolEntry, validate_pool
from recontext.text.prompt import Prompt, PromptSuffix, Wording

_SAMPLE_CHARACTERS = 2_000_000


class _MemoEntry(NamedTuple):
    value: Any
    compute_seconds: float
    compute_flops: float


_Memo = dict[Hashable, _MemoEntry]


def _get_cache_version(cache: KVCache) -> list[tuple[int, int]]:
    """Return the identity and in-place write count of each tensor in `cache`, since torch has no read-only tensors."""
    tensors = [*cache.keys.values(), *cache.values.values()]
    tensors += [state for snapshot in cache.snapshots.values() for state in snapshot.values()]
    return [(id(tensor), 0 if tensor.is_inference() else tensor._version) for tensor in tensors]


def validate_question(question: str) -> None:
    """Raise InputError unless `question` is a string with text."""
    if not isinstance(question, str):
        raise InputError(f"question must be a string, not {question!r:.60}. For several questions, use ask_many.")
    if not question.strip():
        raise InputError(f"The question is empty: {question!r:.60}. Pass a question with text.")


def _validate_text(model: HookedModel, text: str) -> None:
    """Reject an empty `text`, and a huge one that exceeds the window of `model`, without tokenizing all of it."""
    if not text.strip():
        raise InputError("The document is empty. Pass a text with at least one non-whitespace character.")
    if len(text) > _SAMPLE_CHARACTERS:
        sample_tokens = len(model.tokens.encode(text[:_SAMPLE_CHARACTERS]).ids)
        window = model.cfg.n_ctx
        if sample_tokens > window:
            raise InputError(
                f"The document has over {sample_tokens} tokens, and the model's window is {window}: {WINDOW_REMEDY}."
            )


class DocumentContext(Context):
    """Add a document's text, its prompt and memoization to `Context`, for selectors and probes.

    See `Document` for the parameters.
    """

    def __init__(
        self,
        model: HookedModel,
        text: str,
        wording: Wording | None = None,
        cache_dir: str | Path | None = None,
        cache: KVCache | None = None,
    ) -> None:
        _validate_text(model, text)
        self.text = text
        self.prompt = self._create_prompt(model, text, wording or Wording())
        self.saved_seconds = 0.0
        """The total time that recomputing the memoized values would have taken."""
        self.default_pool_limit: int | None = None
        """Caps the default pool budget, for a stored run that began with such a cap."""
        self._copy_editor = CopyEditor(self.prompt)
        self._cache_version: list[tuple[int, int]] | None = None
        self._document_memo: _Memo = {}
        self._sharing_memo: _Memo | None = None
        self._variant_memo: _Memo = {}
        super().__init__(model, self.prompt.prefix.ids, cache_dir=cache_dir, cache=cache)

    def _create_prompt(self, model: HookedModel, text: str, wording: Wording) -> Prompt:
        return Prompt(model.tokens, text, wording, model.spec.thinking)

    def prefill(self) -> KVCache:
        """Compute the document's keys and values, unless they are cached.

        Returns:
            The cache, which is shared and must not be modified.

        Raises:
            InputError: No question would fit after the document, or the cache was modified in place.
        """
        if self._cache is None:
            self.check_question_fits()
        cache = super().prefill()
        version = _get_cache_version(cache)
        if self._cache_version is None:
            self._cache_version = version
        if version != self._cache_version:
            raise InputError(
                "The keys or values from document.prefill() were modified in place, and every method shares them. "
                "Read the document again, and modify a clone() or use backbone.hooks."
            )
        return cache

    def check_question_fits(self) -> None:
        """Raise InputError if no question would fit after the document."""
        self.check_context_length(len(self.prompt.build_suffix("?").ids))

    def build_suffix(self, question: str, pool: Sequence[PoolEntry] = ()) -> PromptSuffix:
        """Build the tokens after the document. Their ids carry the edits of the copies in `pool` to the engine.

        Args:
            question: The question.
            pool: The spans and copies to replay before it.

        Returns:
            The suffix, with the ranges of its copies and its question.

        Raises:
            InputError: An argument is invalid, or an edit in `pool` has no meaning for the model.
        """
        return self.build_suffixes([(question, pool)])[0]

    def build_suffixes(self, requests: Sequence[tuple[str, Sequence[PoolEntry]]]) -> list[PromptSuffix]:
        """Call `build_suffix` for each (question, pool) in `requests`, with all isolated copies in one batch."""
        for question, _ in requests:
            validate_question(question)
        return self._copy_editor.build_suffixes(
            self, [(question, validate_pool(self.text, pool)) for question, pool in requests]
        )

    def count_free_tokens(self) -> int:
        """Count the tokens that can follow the document: up to the window, or to a LongRoPE threshold before it."""
        limit = self.model.cfg.n_ctx
        threshold = get_longrope_threshold(self.model.model.config)
        if threshold and len(self.ids) < threshold:
            limit = min(limit, threshold)
        return limit - len(self.ids)

    @contextmanager
    def share_kv_cache(self) -> Iterator[None]:
        """Share suffixes' keys and values within the block, and enable `memoize_while_sharing`."""
        outer_memo = self._sharing_memo
        if outer_memo is None:  # A block's results must not depend on earlier calls, or a resumed run would differ.
            self._sharing_memo = {}
            self._copy_editor.clear_memo()
        try:
            with super().share_kv_cache():
                yield
        finally:
            self._sharing_memo = outer_memo

    def memoize_while_sharing[T](
        self, keys: Sequence[Hashable], compute: Callable[[list[int]], Sequence[T]]
    ) -> list[T]:
        """Memoize a batch of values until the outermost `share_kv_cache` block ends.

        Args:
            keys: One key for each value.
            compute: Takes the indices of the uncached `keys`, and returns their values.

        Returns:
            The read-only value of each key.
        """
        return self._memoize(self._sharing_memo, keys, compute)

    def memoize_for_document[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Memoize a small value that depends on the document alone.

        Args:
            key: Identifies the value.
            compute: Returns the value, if it is not cached.

        Returns:
            The read-only value.
        """
        return self._memoize(self._document_memo, [key], lambda _: [compute()])[0]

    def prefill_variant(self, ids: Sequence[int], temperature: float = 1.0, cache_dir: Path | None = None) -> Context:
        """Prefill another prefix that is derived from this document, under the same hooks.

        Only the latest variant is memoized, because each has a full KV cache.

        Args:
            ids: The token ids of the prefix.
            temperature: The attention temperature.
            cache_dir: A directory in which to store the prefill.

        Returns:
            The prefilled context.

        Raises:
            InputError: The document was read under hooks that differ from the active ones, or a span is edited.
        """
        self.reject_span_edits("A method that prefills another prefix")
        key = tuple(ids), temperature
        if key not in self._variant_memo or self.has_interventions:
            self._variant_memo.clear()

        def prefill_context(_: list[int]) -> list[Context]:
            self.check_prefill_hooks("This method")
            with self.use_prefill_hooks():
                context = Context(self.model, ids, temperature, cache_dir)
                context.prefill()
            return [context]

        return self._memoize(self._variant_memo, [key], prefill_context)[0]

    def _memoize[T](
        self, memo: _Memo | None, keys: Sequence[Hashable], compute: Callable[[list[int]], Sequence[T]]
    ) -> list[T]:
        if memo is None or self.has_interventions:  # A value computed under them is valid for this call only.
            memo = {}
        self.saved_seconds += sum(memo[key].compute_seconds for key in keys if key in memo)
        start_flops = self.model.requested_flops
        uncached_indices = {key: index for index, key in enumerate(keys) if key not in memo}
        if uncached_indices:
            start_time = get_synchronized_time()
            values = compute(list(uncached_indices.values()))
            seconds_per_value = (get_synchronized_time() - start_time) / len(uncached_indices)
            flops_per_value = (self.model.requested_flops - start_flops) / len(uncached_indices)
            for key, value in zip(uncached_indices, values, strict=True):
                memo[key] = _MemoEntry(freeze(value), seconds_per_value, flops_per_value)
        self.model.requested_flops = start_flops + sum(memo[key].compute_flops for key in keys)
        return [memo[key].value for key in keys]
