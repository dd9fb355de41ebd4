"""The measures of a profiling run: every head's scores, and the evidence recall of head sets on held-out items."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from probes.head_recall import RANDOM_DRAWS, compute_recall_by_set
from probes.head_scores import Heads, compute_causal_scores
from probes.measure import Probe, Series, derive_item_seed
from probes.measurement import Measurement, round_for_storage, skip_without_gold
from recontext.backbone import Backbone
from recontext.document import Document
from recontext.engine.model.spec import Head
from recontext.method.cues import CUES
from recontext.method.head_profiling import select_top_heads
from recontext.text.item import Item

_HEAD_SET_SIZES = (1, 2, 4, 8, 16, 32, 64)
SCORES_LABEL = Heads.label

ScoreTables = Mapping[str, np.ndarray]
"""By score name, an array [layer, head]."""


@dataclass(frozen=True, kw_only=True)
class HeadScoreProbe(Heads):
    """A `heads` probe that also accepts a model with thinking enabled. Such a model gets no causal score."""

    def prepare(self, backbone: Backbone) -> Mapping[str, Any]:
        """Skip the base class's check that `backbone` has thinking disabled."""
        return {}

    @property
    def series(self) -> Sequence[Series]:
        """The series of the `heads` probe, so that the records of both are interchangeable."""
        return Heads(causal=self.causal).series


@dataclass(frozen=True, kw_only=True)
class CausalScoreProbe(Heads):
    """The causal score alone, for a run whose other scores were stored without it."""

    name: str = "causal head scores"
    label: str = "causal head scores"

    def __call__(self, document: Document, item: Item) -> Iterator[Measurement]:
        if not item.evidence:
            yield skip_without_gold(self.label)
            return
        table = compute_causal_scores(document, item, self.recipe.span_tokens)
        yield Measurement(self.label, arrays={"causal": round_for_storage(table)})


@dataclass(frozen=True, kw_only=True)
class HeldOutRecall(Probe):
    """The evidence recall of candidate head sets. Its metrics are named `score/cue/size`."""

    name: str = "head recall"

    size: int
    profiled: str
    """A hash of the ids of the items that the heads are ranked on."""
    tables: Callable[[], ScoreTables]
    """Returns the mean scores on those items. It is called only after they have been scored."""

    @property
    def options(self) -> dict[str, object]:
        """The options that run.json and the records store."""
        return {"size": self.size, "profiled": self.profiled}

    def __call__(self, document: Document, item: Item) -> Iterator[Measurement]:
        if not item.evidence:
            yield skip_without_gold(self.label)
            return
        rng = random.Random(derive_item_seed(item, self.seed))
        candidates = list(self._iter_head_sets(document, rng))
        recalls = compute_recall_by_set(document, item, [(heads, cue) for _, cue, heads in candidates])
        recalls_by_metric = defaultdict(list)  # a random metric has one value per draw
        for (score, cue, heads), recall in zip(candidates, recalls, strict=True):
            recalls_by_metric[f"{score}/{cue}/{len(heads)}"].append(recall)
        metrics = {metric: round(float(np.mean(values)), 4) for metric, values in recalls_by_metric.items()}
        yield Measurement(self.label, dict(metrics))

    def _iter_head_sets(self, document: Document, rng: random.Random) -> Iterator[tuple[str, str, Sequence[Head]]]:
        """Yield the selection rule, the cue and the heads of each candidate set. `rng` draws the random sets."""
        model = document.model
        all_heads = model.all_heads
        tables = self.tables()
        sizes = sorted({min(size, len(all_heads)) for size in (*_HEAD_SET_SIZES, self.size)})
        for cue in CUES:
            yield "all", cue, all_heads
            yield "upper half", cue, [head for head in all_heads if head[0] >= model.cfg.n_layers // 2]
            table_names = {"qr": f"qr/{cue}", "recall": f"recall/{cue}", "retrieval": "retrieval", "causal": "causal"}
            for size in sizes:
                for score, table_name in table_names.items():
                    if table_name in tables:
                        yield score, cue, select_top_heads(tables[table_name], size, model.attention_layers)
                for _ in range(RANDOM_DRAWS):
                    yield "random", cue, rng.sample(all_heads, size)
