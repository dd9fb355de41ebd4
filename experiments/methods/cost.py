"""What a method would cost if it ran alone, in seconds and estimated FLOPs. See docs/experiments.md."""

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from recontext.engine import Context, HookedModel, get_synchronized_time
from recontext.method.document_context import DocumentContext

_FLOPS_PER_TFLOP = 1e12


@dataclass(frozen=True)
class Cost:
    """An amount of work. `seconds` is NaN if it includes a stored prefill whose time was not stored."""

    seconds: float = 0.0
    flops: float = 0.0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.seconds + other.seconds, self.flops + other.flops)

    def __sub__(self, other: "Cost") -> "Cost":
        return Cost(self.seconds - other.seconds, self.flops - other.flops)

    def __mul__(self, factor: float) -> "Cost":
        return Cost(self.seconds * factor, self.flops * factor)


@dataclass
class MethodCost:
    """A method's work for its questions, and the work that all questions about a document can share."""

    question: Cost = Cost()
    document_steps: dict[Hashable, Cost] = field(default_factory=dict)
    """By a key that identifies the step, so that a repeated step is charged once."""

    def __add__(self, other: "MethodCost") -> "MethodCost":
        return MethodCost(self.question + other.question, other.document_steps | self.document_steps)

    def scale_question(self, factor: float) -> "MethodCost":
        """Return the cost of one question that accounts for the fraction `factor` of a batch."""
        return MethodCost(self.question * factor, self.document_steps)

    def build_metrics(self) -> dict[str, float | None]:
        """Return the total for one question, and the part of it that is spent once per document."""
        document = sum(self.document_steps.values(), Cost())
        metrics: dict[str, float | None] = {}
        for prefix, cost in (("", self.question + document), ("document_", document)):
            metrics[f"{prefix}seconds"] = None if math.isnan(cost.seconds) else round(cost.seconds, 3)
            metrics[f"{prefix}tflops"] = float(f"{cost.flops / _FLOPS_PER_TFLOP:.7g}")
        return metrics


_active_cost: ContextVar[MethodCost] = ContextVar("method_cost")


def _read_counters(document: DocumentContext) -> Cost:
    """Return the clock and the FLOP counter. Both count memoized results as if they were computed again."""
    return Cost(get_synchronized_time() + document.saved_seconds, document.model.requested_flops)


@contextmanager
def measure_cost(document: DocumentContext) -> Iterator[MethodCost]:
    """Yield a cost that holds the block's work when the block exits."""
    cost = MethodCost()
    token = _active_cost.set(cost)
    start = _read_counters(document)
    try:
        yield cost
    finally:
        _active_cost.reset(token)
    cost.question = _read_counters(document) - start


def _add_document_step(key: Hashable, cost: Cost) -> None:
    _active_cost.get(MethodCost()).document_steps.setdefault(key, cost)


@contextmanager
def charge_to_document(document: DocumentContext, key: Hashable) -> Iterator[None]:
    """Count the block's work as the per-document step `key`, and remove it from the question's cost."""
    start = _read_counters(document)
    yield
    cost = _read_counters(document) - start
    document.saved_seconds -= cost.seconds
    document.model.requested_flops = start.flops
    _add_document_step(key, cost)


def get_prefill_cost(document: DocumentContext) -> MethodCost:
    """Prefill `document` if needed, and return the cost of computing that prefill, also if it was stored."""
    restored_seconds = document.prefill().restored_seconds
    seconds = (document.prefill_seconds or math.nan) + restored_seconds  # 0 if the caller supplied the cache
    flops = document.model.dimensions.estimate_prefill_flops(len(document.ids))
    return MethodCost(document_steps={"prefill": Cost(seconds, flops)})


def prefill_shared_variant(document: DocumentContext, ids: Sequence[int], temperature: float = 1.0) -> Context:
    """Call `document.prefill_variant` for a prefix that does not depend on the question, and charge it once."""
    with charge_to_document(document, "variant"):
        context = document.prefill_variant(ids, temperature, document.cache_dir)
    _add_document_step("stored variant", Cost(context.prefill().restored_seconds))
    return context


def count_encoder_flops(backbone: HookedModel | None, encoder: Any, token_count: int) -> None:
    """Charge `backbone` for `token_count` tokens of the Hugging Face model `encoder`, without their attention."""
    if backbone:
        backbone.requested_flops += 2 * encoder.num_parameters(exclude_embeddings=True) * token_count
