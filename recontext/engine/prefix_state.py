"""`PrefixState`: a prefilled prefix, and the scoped settings of the passes over it. `Context` runs those passes."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache as memoize
from functools import partial
from pathlib import Path

from recontext.engine.attention.prefix_edits import PrefixEditor, SpanEdit, check_compatible_edits
from recontext.engine.cache.annotated_tokens import CacheSlice, annotate_sequence
from recontext.engine.cache.kv_cache import KVCache
from recontext.engine.cache.prefix_tree import TokenIds
from recontext.engine.context_length import check_token_counts
from recontext.engine.forward.excerpt_prefill import Excerpt, prefill_excerpts
from recontext.engine.forward.forward_pass import PassConfig
from recontext.engine.forward.prefill import find_reusable_slots, prefill_prefix
from recontext.engine.forward.rotary_detection import detect_rotary_layouts
from recontext.engine.forward.suffix_pass import SuffixRunner, check_copy_support
from recontext.engine.hardware.batch_limits import get_batch_limits
from recontext.engine.hardware.devices import get_synchronized_time
from recontext.engine.model.hooked_model import HookedModel
from recontext.errors import InputError
from recontext.immutable import FrozenList


class PrefixState:
    """The keys and values of a prefix, which never change, and the span edits, round and sequence that are active.

    If hooks are active at construction, the prefix is prefilled immediately, under them. Otherwise it is prefilled on
    first use, without hooks.

    Args:
        model: The model.
        ids: The token ids of the prefix.
        temperature: The divisor of every attention score.
        cache_dir: A directory in which the prefill is stored and looked up.
        cache: The keys and values of `ids`, if they are already computed.
    """

    def __init__(
        self,
        model: HookedModel,
        ids: TokenIds,
        temperature: float = 1.0,
        cache_dir: str | Path | None = None,
        cache: KVCache | None = None,
    ) -> None:
        self.model = model
        self.ids = FrozenList(ids)
        self.cache_dir = None if cache_dir is None else Path(cache_dir)
        self.prefill_seconds = 0.0
        self.suffix_runner = SuffixRunner()
        self._temperature = temperature
        self._model_state = model.get_state_snapshot()
        self._cache = cache
        self._round = 0
        self._sequence: int | None = None
        self._span_edits: tuple[SpanEdit, ...] = ()
        self.get_rotary_layouts = memoize(partial(detect_rotary_layouts, model, len(self.ids)))
        """Returns each layer's RoPE, or raises `InputError` if the model's keys cannot be rotated."""
        self.prefill_hooks = model.describe_hooks() if cache is None else {}
        """The hooks that were active during the prefill, from `HookedModel.describe_hooks`."""
        if self.prefill_hooks:
            self._compute_cache()

    @property
    def has_interventions(self) -> bool:
        """Whether hooks, score biases, gradients or span edits are active, so that no result may be reused."""
        return self.model.has_user_hooks() or bool(self._span_edits)

    @property
    def separates_sequences(self) -> bool:
        """Whether a hook or a span edit can distinguish sequences, so that equal suffixes may have unequal results."""
        return any(edit.sequence is not None for edit in self._span_edits) or bool(self.model.get_hooked_points())

    @property
    def question_batch_size(self) -> int:
        """The number of questions to process together on the model's device."""
        return get_batch_limits(self.model.device).question_count

    @property
    def batch_token_limit(self) -> int:
        """The maximum number of distinct suffix tokens in one forward pass."""
        return get_batch_limits(self.model.device).get_batch_tokens(self.model.cache_bytes_per_token)

    def prefill(self) -> KVCache:
        """Return the keys and values of the prefix, and compute them on the first call.

        Raises:
            InputError: The model has changed since this context was created.
        """
        if changes := self._model_state.diff_fields(self.model.get_state_snapshot()):
            raise InputError(
                f"The model has changed since this document was read ({', '.join(changes)}), so its keys and values "
                "belong to another model. Read it again, or undo the change. `backbone.hooks` can edit later tokens."
            )
        if self._cache is not None:
            return self._cache
        with self.model.without_hooks():
            return self._compute_cache()

    def prefill_from(self, source: "PrefixState") -> None:
        """Prefill without hooks, copying the leading tokens that `source`, which had no prefill hooks, shares."""
        reused = find_reusable_slots(self.model, source.ids, source.prefill(), self.ids)
        with self.model.without_hooks():
            self._compute_cache(reused)

    def check_context_length(self, suffix_tokens: int, pool_tokens: int = 0, answer_tokens: int = 0) -> None:
        """Raise `InputError` unless a suffix, a pool and an answer of these lengths fit after the prefix."""
        check_token_counts(self.model, len(self.ids), suffix_tokens, pool_tokens, answer_tokens)

    def share_kv_cache(self) -> AbstractContextManager[None]:
        """Let the calls inside this block reuse the suffix tokens of earlier ones. Outside it they are independent."""
        # A recurrent layer stores only the state after its last token, so no suffix can branch off before that.
        return nullcontext() if self.model.is_hybrid else self.suffix_runner.share_tree(2 * self.batch_token_limit)

    @contextmanager
    def use_round(self, round_number: int) -> Iterator[None]:
        """Give hooks `round_number`, the number of completed replay rounds, as `ctx["round"]` inside this block."""
        previous_round, self._round = self._round, round_number
        try:
            yield
        finally:
            self._round = previous_round

    @contextmanager
    def use_sequence(self, sequence: int) -> Iterator[None]:
        """Give the index `sequence` to every unmarked suffix inside this block. See `mark_sequence`."""
        previous_sequence, self._sequence = self._sequence, sequence
        try:
            yield
        finally:
            self._sequence = previous_sequence

    @contextmanager
    def edit_span(self, edit: SpanEdit) -> Iterator[None]:
        """Apply `edit` to the prefix for the calls inside this block. The cache itself is not modified."""
        for active_edit in self._span_edits:
            check_compatible_edits(active_edit, edit)
        previous_edits, self._span_edits = self._span_edits, (*self._span_edits, edit)
        try:
            yield
        finally:
            self._span_edits = previous_edits

    def reject_span_edits(self, subject: str) -> None:
        """Raise `InputError` if a span is moved or biased. `subject` names the action that would ignore the edit."""
        if self._span_edits:
            raise InputError(
                f"{subject} would ignore the move_span or bias_span at the tokens {self._span_edits[0].positions}, "
                "which applies only to attention over this document's cache. Do it outside that block."
            )

    def check_sequence_count(self, count: int) -> None:
        """Raise `InputError` if a span edit is for a sequence that a call with `count` questions does not have."""
        for edit in self._span_edits if self._sequence is None else ():
            if edit.sequence is not None and edit.sequence >= count:
                raise InputError(
                    f"A span is moved or biased for sequence={edit.sequence}, but this call has {count} question(s), "
                    "counted from 0. Pass the question's index in the list of ask_many, or omit sequence."
                )

    def check_rotation_support(self) -> None:
        """Raise `InputError` unless some layer has a RoPE, by which keys can be rotated to another position."""
        if not any(self.get_rotary_layouts().values()):
            raise InputError(
                f"No layer of {self.model.spec.model} has rotary position embeddings (RoPE), so its keys have no "
                "position to change. Use a model with RoPE."
            )

    def check_copy_support(self, rotates_keys: bool) -> None:
        """Raise `InputError` unless copies can read another cache and, with `rotates_keys`, change position."""
        check_copy_support(self.model)
        if rotates_keys and self.model.parts.position_embedding is not None:
            self.check_rotation_support()

    def check_prefill_hooks(self, subject: str) -> None:
        """Raise `InputError` unless the hooks of the prefill, if any, are active. `subject` names what needs them."""
        if self.prefill_hooks and self.prefill_hooks != self.model.describe_hooks():
            raise InputError(
                f"{subject} prefills the document's text again, so it needs exactly the hooks that it was read under: "
                f"{', '.join(self.prefill_hooks)}. Activate them, or read the document again."
            )

    def use_prefill_hooks(self) -> AbstractContextManager[None]:
        """Suspend the hooks that were added after the prefill. Call `check_prefill_hooks` first."""
        return nullcontext() if self.prefill_hooks else self.model.without_hooks()

    def prefill_excerpts(self, preamble_length: int, excerpts: Sequence[Excerpt]) -> list[CacheSlice]:
        """Compute the keys and values of each of `excerpts` after only the first `preamble_length` prefix tokens."""
        self.check_prefill_hooks("An excerpt")
        cache = self.prefill()
        with self.use_prefill_hooks():
            config = PassConfig.from_model(self.model, cache, self._temperature)
            return prefill_excerpts(config, self.ids, preamble_length, excerpts, self.batch_token_limit)

    def resolve_sequence(self, index: int) -> int:
        """Return the sequence index of the unmarked entry `index` of a call: that of `use_sequence`, or `index`."""
        return index if self._sequence is None else self._sequence

    def mark_sequence(self, suffix: TokenIds, sequence: int) -> TokenIds:
        """Give `suffix` the index `sequence`, which hooks receive as `ctx["sequence"]` and span edits select by.

        An unmarked suffix has the index from `resolve_sequence`. Suffixes with different
        indices share no tokens, so `suffix` is returned unchanged when no hook or edit can distinguish sequences.
        """
        return annotate_sequence(suffix, sequence) if self.separates_sequences else suffix

    def build_pass_config(self) -> PassConfig:
        """Build the config of a pass over the prefix, under the active hooks and span edits. For use in the engine."""
        config = PassConfig.from_model(self.model, self.prefill(), self._temperature, self._round)
        editor = None
        if self._span_edits:
            layouts = self.get_rotary_layouts() if any(edit.shift for edit in self._span_edits) else {}
            editor = PrefixEditor(self._span_edits, len(self.ids), layouts, self.model.device)
        return replace(config, editor=editor, get_rotary_layouts=self.get_rotary_layouts)

    def _compute_cache(self, reused: KVCache | None = None) -> KVCache:
        self.check_context_length(1)
        start_time = get_synchronized_time()
        self._cache = prefill_prefix(self.model, self.ids, self._temperature, self.cache_dir, reused=reused)
        self.prefill_seconds = get_synchronized_time() - start_time
        self.model.requested_flops += self.model.dimensions.estimate_prefill_flops(len(self.ids))
        return self._cache
