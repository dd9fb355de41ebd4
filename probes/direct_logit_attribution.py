"""Direct attribution of the answer's logit to heads and MLPs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from probes.common.answer_position import AnswerPosition
from recontext.engine import HookedModel
from recontext.errors import InputError
from recontext.text.spans import Span


@dataclass(frozen=True)
class LogitAttribution:
    """The contributions to the logit of the answer's first token. `heads`, `mlps` and `remainder` sum to `logit`."""

    heads: np.ndarray
    """[pool, layer, head]"""
    mlps: np.ndarray
    """[pool, layer]"""
    remainder: np.ndarray
    """The embedding, the biases and any recurrent layers, [pool]."""
    logit: np.ndarray
    """[pool]"""


def is_decomposable(model: HookedModel) -> bool:
    """Return whether a logit is a sum of the outputs of the heads and MLPs."""
    return model.parts.logit_cap is None and model.parts.architecture.is_additive


def attribute_logit(target: AnswerPosition, pools: Sequence[Sequence[Span]]) -> LogitAttribution:
    """Decompose the answer's logit after each of `pools`.

    Each component passes through the final norm at the scale of the full residual stream in that run.
    """
    model = target.document.model
    if not is_decomposable(model):
        raise InputError(
            f"The model {model.spec.model} caps its logits or rescales its residual stream, so a logit is not a sum of "
            "parts. Use ablation or patching instead."
        )
    answer_id = target.answer_ids[0]
    layers = range(model.cfg.n_layers)
    norm = model.ln_final
    embedding_name = "blocks.0.hook_resid_pre"
    residual_name = f"blocks.{layers[-1]}.hook_resid_post"
    output_names = [f"blocks.{layer}.{point}" for layer in layers for point in ("hook_attn_out", "hook_mlp_out")]
    z_names = {layer: f"blocks.{layer}.attn.hook_z" for layer in model.attention_layers}
    logits, activations = target.observe_pools(pools, [embedding_name, residual_name, *output_names, *z_names.values()])
    directions = model.get_logit_directions(answer_id).cpu() / norm.compute_scale(activations[residual_name])

    def project_to_logit(components: Tensor) -> Tensor:
        """Map `components` [pool, ..., d_model] to their contributions [pool, ...]."""
        return torch.einsum("p...d,pd->p...", norm.subtract_mean(components).cpu(), directions)

    def project_layers(point: str) -> Tensor:
        return project_to_logit(torch.stack([activations[f"blocks.{layer}.{point}"] for layer in layers], dim=1))

    heads = torch.zeros(len(pools), len(layers), model.cfg.n_heads)
    for layer, name in z_names.items():
        heads[:, layer] = project_to_logit(model.layers[layer].attn.compute_head_results(activations[name]))
    mlps = project_layers("hook_mlp_out")

    norm_bias = float(model.unembed(norm.b)[answer_id].cpu())
    outside_heads = (project_layers("hook_attn_out") - heads.sum(-1)).sum(-1)
    remainder = project_to_logit(activations[embedding_name]) + outside_heads + norm_bias
    return LogitAttribution(heads.numpy(), mlps.numpy(), remainder.numpy(), logits[:, answer_id].numpy())
