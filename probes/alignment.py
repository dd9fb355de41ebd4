"""The probe `alignment`: the residual stream's alignment with the answer, by round and layer, in matched arms."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from probes.common.answer_attention import AnswerAttention, find_answer_sentence
from probes.common.answer_position import AnswerPosition
from probes.common.control_arms import ArmedProbe, build_matched_recipe
from probes.common.logit_lens import COSINE_NAMES, compute_alignment
from probes.common.rise_metrics import RISE_METRICS, compute_rise_metrics, tokenize_wrong_answers
from probes.common.window_check import check_replay
from probes.measure import derive_item_seed
from probes.measurement import Measurement, round_for_storage, skip_without_gold
from recontext.document import Document
from recontext.method.recipe import Recipe
from recontext.text.evidence_copy import PoolEntry
from recontext.text.item import Item, compute_evidence_recall, is_gold
from recontext.text.spans import Span

ARMS = ("recontext", "random", "distractor", "gold")
_ARRAY_NAMES = (*COSINE_NAMES, "lens_logprob", "lens_rank")


def build_arm_pools(document: Document, item: Item, recipe: Recipe, arm: str, seed: int) -> list[list[PoolEntry]]:
    """Build the pool of `arm` after each of rounds 0 to R. A control gets as many tokens per round as `recipe` uses."""
    pools: list[list[PoolEntry]] = [[]]
    for replay_round in document.replay(item.question, recipe):
        if arm == "recontext":
            pools.append(replay_round.pool)
        elif replay_round.evidence:
            control_recipe = build_matched_recipe(arm, document, item, seed, replay_round.pool, recipe)
            pools.append(document.replay(item.question, control_recipe, pools[-1])[0].pool)
        else:
            pools.append(pools[-1])
    return pools


def align(
    document: Document, item: Item, recipe: Recipe | None = None, arms: Sequence[str] = ARMS, seed: int = 0
) -> Iterator[Measurement]:
    """Measure the answer position's alignment with the answer after each round of replay.

    Args:
        document: The item's context.
        item: The question, its answers and its gold evidence.
        recipe: The replay that the controls are matched to. Defaults to `Recipe()`.
        arms: Any of `recontext`, `random`, `distractor` and `gold`. The last two are skipped without gold evidence.
        seed: The seed of the random sentences and the wrong answers.

    Returns:
        One measurement per arm, in the order of `arms`. Arrays are [round, layer], from round 0. Those named
        `null_...` are means over wrong answers.

    Raises:
        InputError: If thinking is on, the answer is empty, or the prompt exceeds the window.
    """
    recipe = recipe or Recipe()
    target = AnswerPosition.from_item(document, item)
    runnable_arms = [arm for arm in arms if item.evidence or arm in ("recontext", "random")]
    answers = [target.answer_ids, *tokenize_wrong_answers(target, item, seed)]
    with document.share_kv_cache():  # every arm is matched to the same rounds, and no suffix is computed twice
        hypothesis_tags = _check_hypothesis(target, item, recipe)
        pools_by_arm = {arm: build_arm_pools(document, item, recipe, arm, seed) for arm in runnable_arms}
        distinct_pools = list(dict.fromkeys(tuple(pool) for pools in pools_by_arm.values() for pool in pools))
        arrays = {}
        if runnable_arms:
            arrays = compute_alignment(document.model, target.compute_residuals(distinct_pools), answers)

    for arm in arms:
        label = f"alignment {arm}"
        if arm not in pools_by_arm:
            yield skip_without_gold(label)
            continue
        rows = [distinct_pools.index(tuple(pool)) for pool in pools_by_arm[arm]]
        final_pool = pools_by_arm[arm][-1]
        final_spans = [Span.of(document.text, entry.start, entry.end) for entry in final_pool]
        measurement = _summarise_rounds(label, {name: values[rows] for name, values in arrays.items()})
        measurement.metrics["evidence_recall"] = compute_evidence_recall(final_spans, item.evidence)
        measurement.metrics["replay_tokens"] = document.prompt.count_replay_tokens(final_pool)
        measurement.tags["grew_every_round"] = len(set(rows)) == len(rows)
        measurement.tags |= hypothesis_tags
        if item.evidence:
            measurement.tags["holds_gold"] = any(is_gold(span, item.evidence) for span in final_spans)
        yield measurement


def _check_hypothesis(target: AnswerPosition, item: Item, recipe: Recipe) -> dict[str, bool]:
    """Return the tag `gold_on_top`: whether the theorem's H1 holds before replay. It needs gold evidence."""
    if not item.evidence:
        return {}
    heads = target.document.backbone.heads_for(recipe)
    attention = AnswerAttention(target, heads, [find_answer_sentence(item)], recipe.span_tokens)
    return {"gold_on_top": attention.measure_baseline().gold_on_top}


def _summarise_rounds(label: str, arrays: dict[str, np.ndarray]) -> Measurement:
    """Build a measurement from `arrays` [round, layer, answer], in which the gold answer is first."""
    cosines = arrays["unembed_first"][:, -1]
    logprobs = arrays["lens_logprob"][:, -1, 0]
    stored_arrays = {name: round_for_storage(values[..., 0]) for name, values in arrays.items()}
    if cosines.shape[1] > 1:
        for name, values in arrays.items():
            stored_arrays[f"null_{name}"] = round_for_storage(values[..., 1:].mean(-1))
    return Measurement(label, compute_rise_metrics(cosines, logprobs), stored_arrays)


@dataclass(frozen=True, kw_only=True)
class Alignment(ArmedProbe):
    """Tests Theorem 1 on the recipe's own rounds, and on token-matched controls."""

    name: str = "alignment"
    known_arms = ARMS
    metrics = (*RISE_METRICS, "evidence_recall", "replay_tokens")
    axes = dict.fromkeys([*_ARRAY_NAMES, *(f"null_{name}" for name in _ARRAY_NAMES)], ("round", "layer"))

    arms: Sequence[str] = ARMS

    def check_item(self, document: Document, item: Item) -> None:
        """Raise InputError unless the recipe's pool fits the window."""
        check_replay(document, item, self.recipe)

    def __call__(self, document: Document, item: Item) -> Iterator[Measurement]:
        """Yield one measurement per arm."""
        measurements = align(document, item, self.recipe, self.arms, derive_item_seed(item, self.seed))
        for arm, measurement in zip(self.arms, measurements, strict=True):
            yield replace(measurement, method=self.get_arm_label(arm))
