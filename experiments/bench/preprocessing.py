"""Timings of the steps that need no model: tokenisation, sentence splitting and evidence selection."""

import random
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from recontext import tasks
from recontext.method.attention_selector import select_span_indices
from recontext.method.recipe import Recipe
from recontext.text.prompt import Prompt, Wording
from recontext.text.tokenization import PromptTokenizer

_SAMPLE_CHARACTERS = 20_000


def generate_sample_text(text_type: str, character_count: int) -> str:
    """Generate about `character_count` characters of `text_type`: "prose", "chinese" or "log"."""
    rng = random.Random(0)
    if text_type == "prose":
        return tasks.generate("needle", 0, seed=0, length=character_count, depth=0.5, count_tokens=len).context
    if text_type == "chinese":
        characters = "山水风雨日月人大天地东西南北上下来去有无长江河海城门军马" + "，。"
        return "".join(rng.choices(characters, k=character_count))
    line_count = character_count // 20
    lines = (f"{i // 60 % 24:02}:{i % 60:02} worker {rng.randrange(64)} took job {i}\n" for i in range(line_count))
    return "".join(lines)[:character_count]


def time_preprocessing(
    tokenizer: PromptTokenizer, lengths: tuple[int, ...] = (128_000, 1_280_000)
) -> Iterator[dict[str, Any]]:
    """Yield the seconds of each step, for each type of text at each of `lengths`, in tokens of `tokenizer`."""
    for text_type in ("prose", "chinese", "log"):
        sample = generate_sample_text(text_type, _SAMPLE_CHARACTERS)
        characters_per_token = _SAMPLE_CHARACTERS / tokenizer.count(sample)
        for length in lengths:
            text = generate_sample_text(text_type, int(length * characters_per_token))
            yield {"text": text_type} | _time_steps(tokenizer, text)


def _time_steps(tokenizer: PromptTokenizer, text: str) -> dict[str, Any]:
    start = time.perf_counter()
    prompt = Prompt(tokenizer, text, Wording())
    tokenise_end = time.perf_counter()
    candidates = prompt.candidates(Recipe.span_tokens)
    split_end = time.perf_counter()
    token_count = len(candidates.span_indices)
    relevance = np.random.default_rng(0).random(token_count, dtype=np.float32)
    select_span_indices(relevance, candidates.span_indices, [span.text for span in candidates.spans], set(), Recipe())
    select_end = time.perf_counter()
    return {
        "tokens": token_count,
        "spans": len(candidates.spans),
        "tokenise": tokenise_end - start,
        "split": split_end - tokenise_end,
        "select": select_end - split_end,
    }
