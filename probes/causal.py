"""The probe `causal`: blocking, patching, ablation and direct attribution of replay's effect on the answer.

Each test measures the answer's first token.
"""

import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from probes.common.answer_position import AnswerPosition
from probes.common.control_arms import ArmedProbe, build_gold_recipe, build_matched_recipe, count_missing_gold
from probes.common.window_check import check_replay
from probes.direct_logit_attribution import attribute_logit, is_decomposable
from probes.interventions import ablate, build_score_bias
from probes.measure import RECIPE_OPTIONS, derive_item_seed
from probes.measurement import Measurement, create_skipped, round_for_storage, skip_without_gold
from recontext.document import Document
from recontext.engine import Head, Patch, PatchRunner, compute_patch_effects, copy_to_device
from recontext.errors import InputError
from recontext.method.recipe import Recipe
from recontext.text.item import Item
from recontext.text.spans import Span

_BAND_COUNT = 4
_ABLATION_METRICS = ("ablate_zero_heads", "ablate_mean_heads", "ablate_zero_random", "ablate_mean_random")
_INDEX_ARRAYS = {"bands", "patch_layers", "heads"}
_RECIPE_OPTIONS_BY_ARM = {"gold": ("heads", "pool_tokens"), "distractor": ("heads", "order", "span_tokens")}
"""The fields of the recipe that each control reads. The arm `recontext` reads all of them."""


def sample_matched_heads(heads: Sequence[Head], all_heads: Sequence[Head], rng: random.Random) -> list[Head]:
    """Sample `len(heads)` other heads, uniformly from the set's first layer to its last, then from the nearest layers.

    Matching the count per layer would instead put the few remaining heads of the set's layers into every sample.
    """
    first_layer = min(heads)[0]
    last_layer = max(heads)[0]
    excluded = {(layer, head) for layer, head in heads}
    candidates = [head for head in all_heads if head not in excluded]
    rng.shuffle(candidates)
    candidates.sort(key=lambda head: max(first_layer - head[0], head[0] - last_layer, 0))
    return candidates[: len(heads)]


def measure_blocking(target: AnswerPosition, pool: Sequence[Span]) -> dict[str, Any]:
    """Block attention from the tokens after `pool` to its copies, or to their originals, and return the arrays.

    They have one log-probability for each band of layers, and a last one for all layers.
    """
    prompt = target.document.prompt
    model = target.document.model
    suffix = prompt.build_suffix(target.question, pool)
    layers = model.attention_layers
    bands = [band.tolist() for band in np.array_split(layers, min(_BAND_COUNT, len(layers)))] + [layers]
    positions_by_test = {
        "block_copy": [len(prompt.prefix.ids) + index for copy_range in suffix.copies for index in copy_range],
        "block_original": [position for span in pool for position in prompt.get_positions(span)],
    }
    # Every token after the last copy is blocked, so that none can relay the copies to the answer position.
    suffix_ids = target.build_suffix(pool)
    blocked_tokens = range(suffix.copies[-1].stop, len(suffix_ids))
    cells = [
        [build_score_bias(model, band, positions, -torch.inf, len(blocked_tokens))]
        for positions in positions_by_test.values()
        for band in bands
    ]
    runner = PatchRunner(target.document, suffix_ids, target.answer_ids[:1], blocked_tokens)
    logprob, effects = runner.compute_effects(cells)
    logprobs_by_test = (logprob + effects).view(-1, len(bands)).tolist()
    arrays = dict(zip(positions_by_test, logprobs_by_test, strict=True))
    return {"bands": [[band[0], band[-1]] for band in bands], **arrays}


def measure_patching(target: AnswerPosition, pool: Sequence[Span]) -> dict[str, Any]:
    """Patch the answer position's residual stream from the run with `pool` into the vanilla run, layer by layer."""
    document = target.document
    layers = list(range(document.model.cfg.n_layers))
    hook_names = [f"blocks.{layer}.hook_resid_post" for layer in layers]
    (source,) = document.observe_suffixes([target.build_suffix(pool)], hook_names=hook_names)
    patches = [Patch(name, source.activations[name]) for name in hook_names]
    vanilla_logprob, effects = compute_patch_effects(
        document, target.build_suffix([]), target.answer_ids[:1], patches, token_count=1
    )
    return {"patch_layers": layers, "patch": (vanilla_logprob + effects).tolist()}


def _compute_mean_outputs(
    target: AnswerPosition, pools: Sequence[Sequence[Span]]
) -> tuple[list[float], list[dict[int, Tensor]]]:
    """Return for each of `pools` the log-probability, and by layer the mean z [head, d_head] over the suffix."""
    model = target.document.model
    suffix_lengths = copy_to_device([len(target.build_suffix(pool)) for pool in pools], model.device)
    sequences = torch.arange(len(pools), device=model.device)
    means: dict[int, Tensor] = {}

    def accumulate_means(z: Tensor, hook: Any) -> None:
        weights = (hook.ctx["sequence"] == sequences[:, None]) / suffix_lengths[:, None]
        pass_means = torch.einsum("st,thd->shd", weights.to(z.device), z[0].float())
        means[hook.layer()] = means.get(hook.layer(), 0) + pass_means

    with model.hooks(fwd_hooks=[(lambda name: name.endswith("hook_z"), accumulate_means)], batched=True):
        logprobs = target.compute_sequence_logprobs(pools)
    return logprobs, [{layer: mean[index] for layer, mean in means.items()} for index in range(len(pools))]


def measure_ablation(
    target: AnswerPosition, pool: Sequence[Span], heads: Sequence[Head], seed: int
) -> dict[str, float]:
    """Measure the change in log-probability from ablating `heads`, or a matched random set, to zero or to the mean.

    Each ablation is one sequence of a batch, with `pool` and, under the prefix `vanilla_`, without it. The mean is over
    the tokens after the document.
    """
    model = target.document.model
    pools = {"": pool, "vanilla_": []}
    head_sets = {"heads": heads, "random": sample_matched_heads(heads, model.all_heads, random.Random(seed))}
    intact_logprobs, mean_outputs = _compute_mean_outputs(target, list(pools.values()))

    names: list[str] = []
    sequence_pools, baselines = [], []
    with ExitStack() as ablations:
        for prefix, intact_logprob, means in zip(pools, intact_logprobs, mean_outputs, strict=True):
            for set_name, ablated_heads in head_sets.items():
                for kind, replacement in (("zero", None), ("mean", means)):
                    ablations.enter_context(ablate(model, ablated_heads, replacement, sequence=len(names)))
                    names.append(f"{prefix}ablate_{kind}_{set_name}")
                    sequence_pools.append(pools[prefix])
                    baselines.append(intact_logprob)
        logprobs = target.compute_sequence_logprobs(sequence_pools)
    return {name: logprob - baseline for name, logprob, baseline in zip(names, logprobs, baselines, strict=True)}


def measure_direct_attribution(
    target: AnswerPosition, pool: Sequence[Span], heads: Sequence[Head]
) -> tuple[dict[str, float], dict[str, np.ndarray]]:
    """Return metrics and arrays of how `pool` changes each head's and MLP's contribution to the answer's logit."""
    attribution = attribute_logit(target, [[], pool])
    head_gains = attribution.heads[1] - attribution.heads[0]
    mlp_gains = attribution.mlps[1] - attribution.mlps[0]
    metrics = {
        "logit_gain": float(attribution.logit[1] - attribution.logit[0]),
        "logit_gain_selecting_heads": float(sum(head_gains[layer, head] for layer, head in heads)),
        "logit_gain_all_heads": float(head_gains.sum()),
        "logit_gain_mlps": float(mlp_gains.sum()),
    }
    return metrics, {"attribution_heads": head_gains, "attribution_mlps": mlp_gains}


def run_causal_tests(
    document: Document, item: Item, pool: Sequence[Span], heads: Sequence[Head], seed: int = 0, blocking: bool = True
) -> Measurement:
    """Run the four tests on the replay of `pool`, or if `blocking` is False the other three."""
    target = AnswerPosition.from_item(document, item)
    vanilla_logprob = target.compute_logprob([])
    replay_logprob = target.compute_logprob(pool)
    arrays: dict[str, Any] = measure_patching(target, pool) | {"heads": heads}
    metrics: dict[str, float | None] = {
        "vanilla_logprob": vanilla_logprob,
        "replay_logprob": replay_logprob,
        "replay_gain": replay_logprob - vanilla_logprob,
    }
    if blocking:
        arrays |= measure_blocking(target, pool)
        metrics |= {name: arrays[name][-1] - replay_logprob for name in ("block_copy", "block_original")}
    if is_decomposable(document.model):
        attribution_metrics, attribution_arrays = measure_direct_attribution(target, pool, heads)
        metrics |= attribution_metrics
        arrays |= attribution_arrays
    metrics |= measure_ablation(target, pool, heads, seed)
    for name in arrays.keys() - _INDEX_ARRAYS:
        arrays[name] = round_for_storage(arrays[name], 4)
    return Measurement("causal", metrics, arrays)


@dataclass(frozen=True, kw_only=True)
class Causal(ArmedProbe):
    """Tests by which path each arm's pool changes the answer."""

    name: str = "causal"
    known_arms = ("gold", "recontext", "distractor")
    recipe_options = tuple(name for name in RECIPE_OPTIONS if name != "replay")
    metrics = (
        *("vanilla_logprob", "replay_logprob", "replay_gain", "block_copy", "block_original"),
        *("logit_gain", "logit_gain_selecting_heads", "logit_gain_all_heads", "logit_gain_mlps"),
        *_ABLATION_METRICS,
        *(f"vanilla_{name}" for name in _ABLATION_METRICS),
    )
    axes: ClassVar = {
        "bands": ("band", "edge"),
        "block_copy": ("band",),
        "block_original": ("band",),
        "patch_layers": ("patched_layer",),
        "patch": ("patched_layer",),
        "attribution_heads": ("layer", "head"),
        "attribution_mlps": ("layer",),
        "heads": ("selected_head", "layer_and_head"),
    }

    arms: Sequence[str] = ("gold",)
    blocking: bool = True
    """Whether to run the blocking test."""

    def check_options(self) -> None:
        """Raise InputError if an arm is invalid, or the recipe does not replay text."""
        super().check_options()
        if self.recipe.replay != "text":
            raise InputError(f"The probe {self.name} needs replay='text', got {self.recipe.replay!r}.")

    def get_arm_options(self, arm: str) -> dict[str, Any]:
        """Return `blocking`, and the fields of the recipe that `arm` reads."""
        options = super().get_arm_options(arm)
        names = _RECIPE_OPTIONS_BY_ARM.get(arm, options)
        return {name: options[name] for name in (*names, "blocking")}

    def check_item(self, document: Document, item: Item) -> None:
        """Raise InputError unless the pools of the arms `recontext` and `gold` fit the window."""
        if "recontext" in self.arms:
            check_replay(document, item, self.recipe)
        if "gold" in self.arms and item.evidence:
            check_replay(document, item, build_gold_recipe(item, self.recipe.pool_tokens))

    def __call__(self, document: Document, item: Item) -> Iterator[Measurement]:
        """Yield one measurement per arm. An arm whose pool is empty is skipped."""
        heads = document.backbone.heads_for(self.recipe)
        seed = derive_item_seed(item, self.seed)
        for arm in self.arms:
            label = self.get_arm_label(arm)
            rounds = document.replay(item.question, self._build_arm_recipe(arm, document, item, seed))
            pool = [span for replay_round in rounds for span in replay_round.evidence]
            if pool:
                measurement = run_causal_tests(document, item, pool, heads, seed, self.blocking)
                if arm == "gold" and (over_budget := count_missing_gold(item, pool)):
                    measurement.tags["over_budget"] = over_budget
                yield replace(measurement, method=label)
            elif arm != "recontext" and not item.evidence:
                yield skip_without_gold(label)
            else:
                yield create_skipped(label, "no sentence fits the pool")

    def _build_arm_recipe(self, arm: str, document: Document, item: Item, seed: int) -> Recipe:
        if arm == "recontext":
            return self.recipe
        if arm == "distractor" and item.evidence:
            return build_matched_recipe(arm, document, item, seed, item.evidence, self.recipe)
        return build_gold_recipe(item, self.recipe.pool_tokens)
