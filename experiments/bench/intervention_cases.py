"""The benchmark cases that answer every question under a hook, a span edit or an edited copy."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

from experiments.plan.catalogue import MeasureEntry
from recontext.document import Document
from recontext.method.defaults import SPAN_TOKENS
from recontext.text.item import Item
from recontext.text.spans import Span

PLAIN_ANSWERS = "plain answers"
REPLAYED_ANSWERS = "answers with recontext"


class AnswerCase(NamedTuple):
    """A method of `eval` to time on all questions, and the name of the case that it is compared with."""

    name: str
    method: MeasureEntry
    baseline: str


def _mark_batched[Function: Callable[..., Any]](function: Function) -> Function:
    function.batched = True  # type: ignore[attr-defined]
    return function


def _scale_residual(document: Document, batched: bool) -> AbstractContextManager[Any]:
    hook_name = f"blocks.{document.model.cfg.n_layers // 2}.hook_resid_post"
    return document.model.hooks(fwd_hooks=[(hook_name, lambda residual, hook: 1.001 * residual)], batched=batched)


@contextmanager
def _edit_sentences(
    document: Document, sequence_count: int, edit: Callable[[Span, int], AbstractContextManager[None]]
) -> Iterator[None]:
    """Apply `edit(sentence, sequence)` to each sequence, with sentences that are spread over the document."""
    sentences = document.prompt.candidates(SPAN_TOKENS).spans
    with ExitStack() as edits:
        for sequence in range(sequence_count):
            edits.enter_context(edit(sentences[sequence * len(sentences) // sequence_count], sequence))
        yield


def answer_singly(document: Document, item: Item) -> AbstractContextManager[None]:
    """Change nothing. As a method that is not batched, it answers one question at a time."""
    return nullcontext()


def apply_unbatched_hook(document: Document, item: Item) -> AbstractContextManager[Any]:
    """Scale the middle layer's residual stream, with a hook that needs a separate pass for each prompt."""
    return _scale_residual(document, batched=False)


@_mark_batched
def apply_batched_hook(document: Document, items: Sequence[Item]) -> AbstractContextManager[Any]:
    """Scale the middle layer's residual stream, in passes that all `items` share."""
    return _scale_residual(document, batched=True)


@_mark_batched
def move_sentences(document: Document, items: Sequence[Item]) -> AbstractContextManager[None]:
    """Move another sentence to the end of the document for each of `items`."""
    return _edit_sentences(document, len(items), lambda span, sequence: document.move_span(span, sequence=sequence))


@_mark_batched
def bias_sentences(document: Document, items: Sequence[Item]) -> AbstractContextManager[None]:
    """Raise the scores on another sentence for each of `items`."""
    return _edit_sentences(
        document, len(items), lambda span, sequence: document.bias_span(span, 3.0, sequence=sequence)
    )


INTERVENTION_CASES = (
    AnswerCase("unbatched answers", answer_singly, PLAIN_ANSWERS),
    AnswerCase("answers under a batched hook", apply_batched_hook, PLAIN_ANSWERS),
    AnswerCase("answers under an unbatched hook", apply_unbatched_hook, PLAIN_ANSWERS),
    AnswerCase("answers with a moved span each", move_sentences, PLAIN_ANSWERS),
    AnswerCase("answers with a biased span each", bias_sentences, PLAIN_ANSWERS),
    AnswerCase("answers with cached replay", {"name": "recontext", "replay": "cached"}, REPLAYED_ANSWERS),
    AnswerCase("answers with isolated replay", {"name": "recontext", "replay": "isolated"}, REPLAYED_ANSWERS),
)
