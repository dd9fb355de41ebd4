"""Sort keys for the labels, metrics and models in reports and figures."""

import re
from typing import Any

from experiments.record import Record
from paper_figs.metric_names import COST_METRICS, DEPTH_RECALL_METRICS

_METRIC_ORDER = (
    *("exact_match", "pair_accuracy", "substring_match", "f1", "answer_logprob", "answer_margin"),
    *("starts_with_answer", "evidence_recall", "evidence_precision", "complete_chain", *DEPTH_RECALL_METRICS),
    *("answer_words", "replay_tokens", *COST_METRICS, "amortised_tflops", "amortised_seconds"),
)
_METHOD_ORDER = ("vanilla", "recontext", "focused", "retrieve_rerank", "bm25", "random")
_DIGITS = re.compile(r"([0-9]{1,18})")
_PARAMETER_COUNT = re.compile(r"(?:^|-)([0-9]+(?:\.[0-9]+)?)([MB])(?:-|$)")


def get_natural_sort_key(text: str) -> tuple[list[Any], str]:
    """Return a key that compares the numbers in `text` by value, so that K=8 precedes K=16."""
    parts: list[Any] = _DIGITS.split(text)
    parts[1::2] = map(int, parts[1::2])
    return parts, text


def get_metric_sort_key(metric: str) -> tuple[int, Any]:
    """Return a key that puts a built-in `metric` before all others."""
    index = _METRIC_ORDER.index(metric) if metric in _METRIC_ORDER else len(_METRIC_ORDER)
    return index, get_natural_sort_key(metric)


def get_method_sort_key(record: Record) -> tuple[int, Any]:
    """Return a key for the method or probe arm of `record`: methods before their controls, and gold replay last."""
    name = record.arm or record.name
    default_index = len(_METHOD_ORDER) + (1 if name == "gold" else 0)
    index = _METHOD_ORDER.index(name) if name in _METHOD_ORDER else default_index
    return index, get_natural_sort_key(record.method)


def get_model_size_sort_key(model: str) -> tuple[float, Any]:
    """Return a key for the parameter count in the name `model`, so that 135M precedes 1.7B. Unknown sizes are last."""
    size_in_millions = float("inf")
    if match := _PARAMETER_COUNT.search(model.upper()):
        number, unit = match.groups()
        size_in_millions = float(number) * (1000 if unit == "B" else 1)
    return size_in_millions, get_natural_sort_key(model)
