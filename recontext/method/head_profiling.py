"""Select heads by QRScore, and profile a model that has no head set."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from recontext.engine import Head, HookedModel
from recontext.errors import InputError
from recontext.method.cues import CUES, compute_cue_attention, make_sentence_reducer
from recontext.method.defaults import SPAN_TOKENS
from recontext.method.document_context import DocumentContext
from recontext.method.head_set import HeadSet
from recontext.progress import track_progress
from recontext.text.item import Item, is_gold
from recontext.text.prompt import CandidateSpans, Wording

HEAD_SET_SIZE = 16
_PROFILING_SEED = 1000  # Not the default seed, so that default runs do not evaluate on the profiled items.
_PROFILING_WORDING = Wording.named("paper")  # Fixed, so that the heads do not depend on a run's wording.


def build_gold_mask(item: Item, candidates: CandidateSpans) -> np.ndarray:
    """Return a boolean array [sentence] that marks the `candidates` that match the gold evidence of `item`."""
    return np.array([is_gold(span, item.evidence) for span in candidates.spans])


def compute_qr_scores(attention: np.ndarray, gold_mask: np.ndarray) -> np.ndarray:
    """Compute QRScore: the question's attention on the gold sentences, minus the null query's.

    Args:
        attention: [head, (question, null query), cue, sentence].
        gold_mask: [sentence], true for gold.

    Returns:
        The scores [head, cue].
    """
    return (attention[:, 0] - attention[:, 1])[..., gold_mask].sum(-1)


def select_top_heads(scores: np.ndarray, size: int = HEAD_SET_SIZE, layers: Sequence[int] | None = None) -> list[Head]:
    """Return the `size` heads with the highest `scores` [layer, head], best first, from `layers` or from all."""
    flat_indices = np.argsort(-scores.ravel(), kind="stable").tolist()
    ranked_heads = [divmod(index, scores.shape[1]) for index in flat_indices]
    return [(layer, head) for layer, head in ranked_heads if layers is None or layer in layers][:size]


def build_head_set(model: HookedModel, scores: np.ndarray, size: int, **provenance: Any) -> HeadSet:
    """Build the set of the `size` best heads of `model` from `scores` [layer, head].

    `provenance` has the `HeadSet` fields `score`, `data`, `seed` and `details`.
    """
    snapshot = model.get_state_snapshot()
    if snapshot.parameter_fingerprint != snapshot.fingerprint:
        # Earlier releases stored this fingerprint, which omits buffers. `compare-heads` matches their files by it.
        details = provenance.get("details", {})
        provenance["details"] = details | {"parameter_fingerprint": snapshot.parameter_fingerprint}
    return HeadSet(
        model.spec.model,
        select_top_heads(scores, size, model.attention_layers),
        fingerprint=model.fingerprint,
        scores=scores.round(6).tolist(),
        attention_layers=model.attention_layers if model.is_hybrid else None,
        **provenance,
    )


def _score_heads_on_item(model: HookedModel, item: Item) -> np.ndarray | None:
    """Return the QRScore [head] under the paper's cue, or None if `item` exceeds the window of `model`."""
    document = DocumentContext(model, item.context, _PROFILING_WORDING)
    if len(document.ids) + len(document.prompt.build_suffix(item.question).ids) > model.cfg.n_ctx:
        return None
    candidates = document.prompt.candidates(SPAN_TOKENS)
    attention = compute_cue_attention(document, item.question, model.all_heads, make_sentence_reducer(candidates))
    return compute_qr_scores(attention, build_gold_mask(item, candidates))[:, CUES.index("last")]


def profile_heads(model: HookedModel, generate_items: Callable[[int], Iterable[Item]]) -> HeadSet:
    """Select the heads of `model` by mean QRScore over the items of `generate_items(seed)` that fit its window."""
    item_scores = []
    with model.without_hooks():
        items = list(generate_items(_PROFILING_SEED))
        for item in track_progress(items, f"Profiling the heads of {model.spec.model}, once"):
            if (scores := _score_heads_on_item(model, item)) is not None:
                item_scores.append(scores)
    if not item_scores:
        raise InputError(
            f"A window of {model.cfg.n_ctx} tokens is too small to profile heads in. Pass heads in the recipe."
        )
    mean_scores = model.reshape_by_layer(np.mean(item_scores, axis=0, dtype=float))
    size = min(HEAD_SET_SIZE, max(1, len(model.all_heads) // 2))
    details = {"items": len(item_scores)}
    return build_head_set(
        model, mean_scores, size, score="qr/last", data="builtin", seed=_PROFILING_SEED, details=details
    )
