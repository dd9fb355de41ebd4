"""The probe `recall`: one round's evidence recall for several head sets, from a single readout."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from probes.measure import Probe, derive_item_seed
from probes.measurement import Measurement, skip_without_gold
from recontext.backbone import Backbone
from recontext.document import Document
from recontext.engine import Head, Readout
from recontext.method.attention_selector import select_span_indices
from recontext.method.cues import CUES, build_both_cues
from recontext.method.defaults import SPAN_TOKENS, TOP_K
from recontext.method.recipe import Recipe
from recontext.text.item import Item, compute_evidence_recall

RANDOM_DRAWS = 8
"""The number of random head sets per item, whose recall is averaged."""

HeadsAndCue = tuple[Sequence[Head], str]


def compute_relevance_by_set(
    document: Document, question: str, head_sets: Sequence[HeadsAndCue]
) -> Iterator[np.ndarray]:
    """Yield the mean attention on the prefix, [position], for each pair of heads and cue name in `head_sets`."""
    all_heads = document.model.all_heads
    suffix = document.prompt.build_suffix(question)
    cues = dict(zip(CUES, build_both_cues(suffix), strict=True))
    cue_names = sorted({cue_name for _, cue_name in head_sets})
    readout = Readout(all_heads, [cues[name] for name in cue_names], lambda rows: rows[..., : len(document.ids)])
    attention = document.read_attention([suffix.ids], [readout])[0].numpy()
    row_by_head = {head: row for row, head in enumerate(all_heads)}
    for heads, cue_name in head_sets:
        rows = [row_by_head[layer, head] for layer, head in heads]
        yield attention[rows, cue_names.index(cue_name)].mean(0)


def compute_recall_by_set(
    document: Document, item: Item, head_sets: Sequence[HeadsAndCue], top_k: int | None = TOP_K
) -> list[float]:
    """Compute the evidence recall of the sentences that hold the `top_k` tokens of each of `head_sets`."""
    candidates = document.prompt.candidates(SPAN_TOKENS)
    texts = [span.text for span in candidates.spans]
    recalls = []
    for relevance in compute_relevance_by_set(document, item.question, head_sets):
        indices = select_span_indices(relevance, candidates.span_indices, texts, set(), Recipe(top_k=top_k))
        recalls.append(compute_evidence_recall([candidates.spans[index] for index in indices], item.evidence) or 0.0)
    return recalls


@dataclass(frozen=True, kw_only=True)
class Recall(Probe):
    """Tests a head set on other data or at another length, against the model's default set and random sets."""

    name: str = "recall"
    recipe_options = ("heads", "cue", "top_k")
    metrics = ("recall", "standing_recall", "random_recall", "recall_over_standing", "recall_over_random")

    def prepare(self, backbone: Backbone) -> Mapping[str, Any]:
        """Return the tested heads and the default ones, since the records depend on both."""
        return {self.label: [*backbone.heads_for(self.recipe), *backbone.heads_for(Recipe())]}

    def __call__(self, document: Document, item: Item) -> Iterator[Measurement]:
        """Yield the recall of the three kinds of set, and the paired differences."""
        if not item.evidence:
            yield skip_without_gold(self.label)
            return
        rng = random.Random(derive_item_seed(item, self.seed))
        tested_heads = document.backbone.heads_for(self.recipe)
        default_heads = document.backbone.heads_for(Recipe())
        random_sets = [rng.sample(document.model.all_heads, len(tested_heads)) for _ in range(RANDOM_DRAWS)]
        head_sets = [(heads, self.recipe.cue) for heads in (tested_heads, default_heads, *random_sets)]
        recall, default_recall, *random_recalls = compute_recall_by_set(document, item, head_sets, self.recipe.top_k)
        random_recall = fmean(random_recalls)
        metrics: dict[str, float | None] = {
            "recall": recall,
            "standing_recall": default_recall,
            "random_recall": random_recall,
            "recall_over_standing": recall - default_recall,
            "recall_over_random": recall - random_recall,
        }
        yield Measurement(self.label, metrics)
