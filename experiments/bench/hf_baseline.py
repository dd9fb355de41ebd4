"""The benchmark's baseline: Hugging Face `generate` with a reused prefix cache."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from transformers import DynamicCache


@contextmanager
def _disable_cudnn_attention() -> Iterator[None]:
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def generate_answer(model: Any, token_ids: Sequence[int], new_tokens: int, cache: DynamicCache | None = None) -> None:
    """Generate exactly `new_tokens` greedy tokens after `token_ids`, of which `cache` may contain a prefix."""
    input_ids = torch.tensor([token_ids], device=model.device)
    model.generate(
        input_ids,
        attention_mask=torch.ones_like(input_ids),
        past_key_values=cache,
        use_cache=True,
        do_sample=False,
        pad_token_id=0,
        min_new_tokens=new_tokens,
        max_new_tokens=new_tokens,
    )


def prefill_cache(model: Any, token_ids: Sequence[int]) -> DynamicCache:
    """Run `model` on `token_ids`, and return the KV cache."""
    cache = DynamicCache()  # without a config every layer retains all its keys, so the cache can be cropped
    with torch.no_grad():
        model(torch.tensor([token_ids], device=model.device), past_key_values=cache, use_cache=True, logits_to_keep=1)
    return cache


def generate_with_cache(model: Any, cache: DynamicCache, token_ids: Sequence[int], new_tokens: int) -> None:
    """Generate `new_tokens` tokens after `token_ids`, then crop `cache` to its original length.

    cuDNN attention is disabled, because it would build a new execution plan for every generated token.
    """
    original_length = cache.get_seq_length()
    with _disable_cudnn_attention():
        generate_answer(model, token_ids, new_tokens, cache)
    cache.crop(original_length - cache.get_seq_length())
