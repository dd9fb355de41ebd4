"""The number of questions in one batch of a run, which bounds the work that an interruption loses."""

from collections.abc import Sequence

from probes.measure import Measure
from recontext.engine.hardware.batch_limits import get_batch_limits
from recontext.engine.model.hooked_model import HookedModel
from recontext.method.recipe import Recipe

_PROMPT_TOKENS = 80
"""The assumed tokens of a question with its reply and its scored answers."""
_SENTENCE_TOKENS = 25
_UNLIMITED_SENTENCE_COUNT = 32
"""The assumed sentences in a round that has no `top_k`."""


def compute_batch_size(model: HookedModel, document_tokens: int, measures: Sequence[Measure]) -> int:
    """Return how many questions on a document of `document_tokens` tokens `measures` take at a time.

    The size comes from estimated arithmetic, never from a clock or the thread count, so a resumed run has the batches
    of an uninterrupted one. It is a power of 2, so its batches nest in those of any larger size.
    """
    limits = get_batch_limits(model.device)
    token_flops = model.dimensions.estimate_token_flops(document_tokens)
    # Each measure stores its records separately, so the most expensive one sets the size.
    question_tokens = max((_estimate_tokens(measure) for measure in measures if measure.batched), default=0)
    batch_size = limits.question_count
    while batch_size > 1 and batch_size * question_tokens * token_flops > limits.checkpoint_flops:
        batch_size //= 2
    return batch_size


def _estimate_tokens(measure: Measure) -> int:
    """Estimate the tokens that `measure` computes after the document for one question."""
    recipe_tokens = (
        _PROMPT_TOKENS + recipe.rounds * _estimate_round_tokens(recipe) for recipe in measure.list_recipes()
    )
    return max(sum(recipe_tokens), _PROMPT_TOKENS * len(measure.labels))


def _estimate_round_tokens(recipe: Recipe) -> int:
    return _SENTENCE_TOKENS * (recipe.top_k or _UNLIMITED_SENTENCE_COUNT)
