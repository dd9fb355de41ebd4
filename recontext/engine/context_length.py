"""Validation of a prompt's length against the model's context window."""

from recontext.engine.model.architectures import get_longrope_threshold
from recontext.engine.model.hooked_model import HookedModel
from recontext.errors import InputError

WINDOW_REMEDY = "shorten the document, or use a model with a longer window (yarn_factor extends one)"


def check_token_counts(
    model: HookedModel, prefix_tokens: int, suffix_tokens: int, pool_tokens: int, answer_tokens: int
) -> None:
    """Raise `InputError` if the tokens exceed the window of `model`, or cross its LongRoPE threshold after a prefix."""
    prompt_tokens = prefix_tokens + suffix_tokens
    total_tokens = prompt_tokens + pool_tokens + answer_tokens
    window = model.cfg.n_ctx
    if total_tokens > window:
        budget_remedy = "lower pool_tokens or max_new_tokens, " if prompt_tokens < window else ""
        raise InputError(
            f"This needs {total_tokens} tokens ({prompt_tokens} for the prompt, {pool_tokens} for the pool, "
            f"{answer_tokens} for the answer), and the model's window is {window}: {budget_remedy}{WINDOW_REMEDY}."
        )
    threshold = get_longrope_threshold(model.model.config)
    # Without a prefix, the suffix is the whole prompt, and is computed in one pass.
    cached_tokens = prefix_tokens or suffix_tokens - 1
    if threshold and cached_tokens < threshold < total_tokens:
        raise InputError(
            f"This model changes its rotary embedding past {threshold} tokens. The cached text has {cached_tokens} and "
            f"this needs {total_tokens}, so its cache would be stale: keep all of it within {threshold} "
            "(lower pool_tokens or max_new_tokens), or use a document that is longer."
        )
