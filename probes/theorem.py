"""The probe `theorem`: Theorem 1 under its own premise that each round adds gold, with two controls."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from probes.common.answer_attention import AnswerAttention, SentenceAttention, find_answer_sentence, is_distractor
from probes.common.answer_position import AnswerPosition
from probes.common.control_arms import ArmedProbe
from probes.common.logit_lens import compute_cosines
from probes.common.rise_metrics import RISE_METRICS, compute_rise_metrics, tokenize_wrong_answers
from probes.common.window_check import check_pool
from probes.measure import derive_item_seed
from probes.measurement import Measurement, create_skipped, round_for_storage, skip_without_gold
from recontext.document import Document
from recontext.text.item import Item
from recontext.text.spans import Span

ARMS = ("gold", "weighted", "random")
_LENGTH_MATCHED_CANDIDATES = 5


def sample_matched_distractor(attention: AnswerAttention, item: Item, seed: int) -> Span | None:
    """Sample one of the distractors nearest in length to the gold sentence, or return None if there is none."""
    distractors = [span for span in attention.sentences if is_distractor(span, item)]
    if not distractors:
        return None
    gold_length = len(attention.gold[0].text)
    distractors.sort(key=lambda span: abs(len(span.text) - gold_length))
    return random.Random(seed).choice(distractors[:_LENGTH_MATCHED_CANDIDATES])


@dataclass(frozen=True, kw_only=True)
class Theorem(ArmedProbe):
    """Adds a copy of gold per round. `weighted` is the statistic's positive control, and `random` its negative one."""

    name: str = "theorem"
    known_arms = ARMS
    recipe_options = ("heads", "rounds", "span_tokens")
    metrics = (*RISE_METRICS, "gold_share")
    axes = dict.fromkeys(("cosine", "logprob"), ("round",))

    arms: Sequence[str] = ARMS

    def check_item(self, document: Document, item: Item) -> None:
        """Raise InputError unless the last round's gold pool fits the window."""
        if item.evidence and "gold" in self.arms:
            check_pool(document, item, [find_answer_sentence(item)] * self.recipe.rounds)

    def __call__(self, document: Document, item: Item) -> Iterator[Measurement]:
        """Yield one measurement per arm."""
        if not item.evidence:
            yield from map(skip_without_gold, self.labels)
            return
        seed = derive_item_seed(item, self.seed)
        target = AnswerPosition.from_item(document, item)
        heads = document.backbone.heads_for(self.recipe)
        attention = AnswerAttention(target, heads, [find_answer_sentence(item)], self.recipe.span_tokens)
        baseline = attention.measure_baseline()
        answers = [target.answer_ids, *tokenize_wrong_answers(target, item, seed)]

        for arm in self.arms:
            label = self.get_arm_label(arm)
            later_rounds = self._measure_rounds(arm, attention, item, seed)
            if not later_rounds:
                yield create_skipped(label, "too few distractors")
                continue
            results = [baseline, *later_rounds]
            residuals = torch.stack([result.residual for result in results])
            cosines = compute_cosines(document.model, residuals, answers)["unembed_first"]
            logprobs = [result.logprob for result in results]
            arrays = {"cosine": round_for_storage(cosines[:, 0]), "logprob": round_for_storage(logprobs)}
            metrics = compute_rise_metrics(cosines, logprobs) | {"gold_share": baseline.gold_share}
            yield Measurement(label, metrics, arrays, {"gold_on_top": baseline.gold_on_top})

    def _measure_rounds(self, arm: str, attention: AnswerAttention, item: Item, seed: int) -> list[SentenceAttention]:
        """Measure rounds 1 to R of `arm`, or none if it needs a distractor and the document has none."""
        if arm == "weighted":
            return attention.measure_weighted_rounds(self.recipe.rounds)
        sentence = attention.gold[0] if arm == "gold" else sample_matched_distractor(attention, item, seed)
        if sentence is None:
            return []
        return attention.measure_pools([[sentence] * count for count in range(1, self.recipe.rounds + 1)])
