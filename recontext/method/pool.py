"""The pool of evidence: its token budget, and the admission of spans."""

from collections.abc import Sequence
from dataclasses import replace

from recontext.errors import InputError
from recontext.method.attention_selector import validate_cue_window
from recontext.method.document_context import DocumentContext
from recontext.method.recipe import Recipe
from recontext.text.evidence_copy import PoolEntry
from recontext.text.prompt import Prompt
from recontext.text.spans import Span


def resolve_pool_budget(
    document: DocumentContext, question: str, recipe: Recipe, answer_tokens: int, reserved_tokens: int = 0
) -> Recipe:
    """Return `recipe` with `pool_tokens` set for `question`, without running the model.

    See `Document.resolve_recipe` for the parameters and errors.
    """
    suffix_tokens = len(document.prompt.build_suffix(question).ids)
    if recipe.rounds and recipe.selector is None:
        validate_cue_window(recipe, suffix_tokens)
    if recipe.rounds and recipe.replay != "text":
        document.check_copy_support(rotates_keys=True)
    has_learned_positions = document.model.parts.position_embedding is not None
    if recipe.rounds and recipe.readout_compression != 1 and has_learned_positions:  # Detecting RoPE runs the model.
        document.check_rotation_support()
    explicit_pool_tokens = (recipe.pool_tokens or 0) if recipe.rounds else 0
    document.check_context_length(suffix_tokens, explicit_pool_tokens, answer_tokens)
    if not recipe.rounds or recipe.pool_tokens is not None:
        return recipe
    budget = document.count_free_tokens() - suffix_tokens - max(answer_tokens, reserved_tokens)
    header_tokens = document.prompt.count_replay_tokens([Span(0, 1, ".")])
    if budget < header_tokens + recipe.span_tokens + document.prompt.max_label_tokens:
        min_pool_tokens = _count_smallest_pool_tokens(document.prompt, recipe)
        _check_smallest_pool_fits(document, suffix_tokens, min_pool_tokens, answer_tokens)
        budget = max(budget, min_pool_tokens)
    if document.default_pool_limit is not None:
        budget = min(budget, document.default_pool_limit)
    return replace(recipe, pool_tokens=budget)


def _count_smallest_pool_tokens(prompt: Prompt, recipe: Recipe) -> int:
    """Count the replay tokens of the document's shortest sentence."""
    candidates = prompt.candidates(recipe.span_tokens)
    label_tokens = [prompt.tokens.count(span.label) if span.label else 0 for span in candidates.spans]
    shortest_span = candidates.spans[int((candidates.token_counts + label_tokens).argmin())]
    return prompt.count_replay_tokens([recipe.create_pool_entry(shortest_span)])


def _check_smallest_pool_fits(
    document: DocumentContext, suffix_tokens: int, min_pool_tokens: int, answer_tokens: int
) -> None:
    """Raise InputError if no sentence fits, because a replay method would then silently equal vanilla."""
    free_tokens = document.count_free_tokens()
    if suffix_tokens + min_pool_tokens + answer_tokens > free_tokens:
        prefix_tokens = len(document.ids)
        raise InputError(
            f"The usable window of {prefix_tokens + free_tokens} tokens has no room for evidence: the prompt takes "
            f"{prefix_tokens + suffix_tokens}, the answer {answer_tokens}, "
            f"and the shortest sentence needs {min_pool_tokens}. "
            "Shorten the document, lower max_new_tokens, or use a model with a longer window."
        )


class PoolBuilder:
    """Add spans to `pool` while its replay tokens stay within the resolved `recipe.pool_tokens`.

    It keeps bounds on the pool's size, and tokenizes the pool only when they do not decide whether a span fits.
    """

    def __init__(self, prompt: Prompt, pool: Sequence[PoolEntry], recipe: Recipe) -> None:
        assert recipe.pool_tokens is not None
        self._prompt = prompt
        self._pool = pool
        self._recipe = recipe
        self._budget = recipe.pool_tokens
        self._added_spans: list[Span] = []
        self._lower_bound = self._upper_bound = prompt.count_replay_tokens(pool)

    def __len__(self) -> int:
        return len(self._added_spans)

    def try_add(self, span: Span) -> bool:
        """Add `span` if it fits, and return whether it did."""
        # A token covers at least one byte. The first span also brings the header, so it is always counted exactly.
        max_tokens = len(f"\n\n{self._prompt.wording.bullet}{span.labelled_text}".encode())
        if self._added_spans and self._upper_bound + max_tokens <= self._budget:
            self._upper_bound += max_tokens
            self._added_spans.append(span)
            return True
        if self._lower_bound < self._upper_bound:
            self._lower_bound = self._upper_bound = self._count_tokens(self._added_spans)
        if self._lower_bound + len(self._prompt.get_positions(span)) > self._budget:
            return False
        token_count = self._count_tokens([*self._added_spans, span])
        if token_count > self._budget:
            return False
        self._lower_bound = self._upper_bound = token_count
        self._added_spans.append(span)
        return True

    def get_added_spans(self) -> list[Span]:
        """Return the added spans in replay order."""
        return self._sort_for_replay(self._added_spans)

    def _sort_for_replay(self, spans: list[Span]) -> list[Span]:
        return sorted(spans) if self._recipe.order == "document" else spans[::-1]

    def _count_tokens(self, added: list[Span]) -> int:
        entries = map(self._recipe.create_pool_entry, self._sort_for_replay(added))
        return self._prompt.count_replay_tokens([*self._pool, *entries])
