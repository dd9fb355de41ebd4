"""The probe `concentration`: the share of relevance that the top tokens hold, as in the paper's Figure 1."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from probes.common.answer_position import AnswerProbe, build_control_questions
from probes.common.window_check import check_control_questions
from probes.measurement import Measurement, round_for_storage
from recontext.document import Document
from recontext.method.attention_selector import validate_cue_window
from recontext.method.recipe import Recipe
from recontext.text.item import Item

FRACTIONS = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
_CURVE_NAMES = ("context", "without_sink", "document")
_CONTROLLED_METRIC = "top_0.1%_document"


def compute_top_share(relevance: np.ndarray, fractions: Sequence[float] = FRACTIONS) -> np.ndarray:
    """Compute the share of `relevance` in each top fraction of tokens, interpolating linearly within a token."""
    cumulative = np.concatenate([[0], np.sort(relevance)[::-1].cumsum(dtype=np.float64)])
    token_counts = np.array(fractions) * len(relevance)
    return np.interp(token_counts, np.arange(len(cumulative)), cumulative / cumulative[-1])


def measure_concentration(document: Document, question: str, recipe: Recipe | None = None) -> Measurement:
    """Measure the first round's relevance r. The context is every token before `question`, as in the authors' code."""
    prompt = document.prompt
    relevance = document.relevance(question, recipe=recipe)
    context_relevance = relevance[: len(prompt.prefix.ids)]
    document_relevance = context_relevance[prompt.document_tokens]
    curves = {
        "context": compute_top_share(context_relevance),
        "without_sink": compute_top_share(context_relevance[1:]),
        "document": compute_top_share(document_relevance),
    }
    metrics: dict[str, float | None] = {
        "sink_share": float(relevance[0]),
        "sink_share_of_context": float(context_relevance[0] / context_relevance.sum()),
        "document_share": float(document_relevance.sum()),
    }
    metrics |= {f"top_0.1%_{name}": float(curve[FRACTIONS.index(0.001)]) for name, curve in curves.items()}
    arrays = {name: round_for_storage(curve) for name, curve in curves.items()}
    return Measurement("concentration", metrics, arrays | {"fractions": FRACTIONS})


@dataclass(frozen=True, kw_only=True)
class Concentration(AnswerProbe):
    """Measures the concentration of relevance, with and without the attention sink."""

    name: str = "concentration"
    recipe_options = ("heads", "cue", "cue_window", "decay")
    metrics = (
        "sink_share",
        "sink_share_of_context",
        "document_share",
        *(f"top_0.1%_{name}" for name in _CURVE_NAMES),
        *(f"{prefix}{_CONTROLLED_METRIC}" for prefix in ("null_", "quoted_")),
    )
    axes = dict.fromkeys((*_CURVE_NAMES, "fractions"), ("fraction",))

    def check_item(self, document: Document, item: Item) -> None:
        """Raise InputError if `cue_window` exceeds the suffix, or a question exceeds the model's window."""
        validate_cue_window(self.recipe, len(document.prompt.build_suffix(item.question).ids))
        check_control_questions(document, item)

    def __call__(self, document: Document, item: Item) -> Iterator[Measurement]:
        """Yield the question's measurement, with one metric for each control question."""
        measurement = measure_concentration(document, item.question, self.recipe)
        for prefix, question in build_control_questions(item).items():
            control = self._measure_control(document, question)
            measurement.metrics[f"{prefix}{_CONTROLLED_METRIC}"] = control.metrics[_CONTROLLED_METRIC]
        yield replace(measurement, method=self.label)

    def _measure_control(self, document: Document, question: str) -> Measurement:
        """Measure a control `question`. The result is memoised, so a document's items share the null query's."""
        # A control question may be shorter than the question for which `cue_window` was set.
        cue_window = min(self.recipe.cue_window, len(document.prompt.build_suffix(question).ids))
        recipe = replace(self.recipe, cue_window=cue_window, heads=document.backbone.heads_for(self.recipe))
        cache_key = (self.name, question, repr(recipe))
        return document.memoize_for_document(cache_key, partial(measure_concentration, document, question, recipe))
