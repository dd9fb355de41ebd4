"""Patching replay's change of the residual stream into the vanilla prompt, split along the answer's direction."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from probes.common.answer_position import AnswerPosition
from probes.common.logit_lens import compute_lens_logits, compute_mean_unembedding
from recontext.engine import HookedModel, Patch, PatchRunner

PATCH_PARTS = ("whole", "along", "orthogonal", "wrong")
"""The patched part of the change: all of it, its component along the answer's direction, the remainder, and as the
control a step of that component's size along a wrong answer's direction."""
_MAX_LAYER_COUNT = 8


def list_patch_layers(layer_count: int) -> list[int]:
    """List at most eight layers, evenly spaced from the middle of the model to its last."""
    layers = np.linspace((layer_count - 1) // 2, layer_count - 1, _MAX_LAYER_COUNT).round().astype(int)
    return sorted(set(layers.tolist()))


def compute_answer_directions(model: HookedModel, token_ids: Sequence[int]) -> Tensor:
    """Compute [token, d_model]: the unit direction that most raises each token's logit over the mean logit."""
    unembeddings = model.W_U.T[list(token_ids)].detach().float().cpu() - compute_mean_unembedding(model)
    return normalize(unembeddings * model.ln_final.w.detach().float().cpu(), dim=-1)


def split_change(change: Tensor, direction: Tensor, wrong_direction: Tensor) -> Tensor:
    """Split `change` [layer, d_model] into `PATCH_PARTS`, as [part, layer, d_model], for unit directions."""
    sizes = (change @ direction)[:, None]
    return torch.stack([change, sizes * direction, change - sizes * direction, sizes * wrong_direction])


def patch_answer_direction(
    target: AnswerPosition, vanilla: Tensor, replayed: Tensor, wrong_token_id: int
) -> tuple[Tensor, Tensor]:
    """Add each part of `replayed - vanilla` to the answer position of the vanilla prompt, at one layer at a time.

    Args:
        target: The question and its answer.
        vanilla: The answer position's residual stream with no pool, [layer, d_model].
        replayed: The same with gold replayed.
        wrong_token_id: The first token of a wrong answer.

    Returns:
        The log-probability of the answer's first token, and whether it is the top token. Each is [part, layer], for
        `PATCH_PARTS` and `list_patch_layers`.
    """
    model = target.document.model
    answer_id = target.answer_ids[0]
    layers = list_patch_layers(model.cfg.n_layers)
    direction, wrong_direction = compute_answer_directions(model, [answer_id, wrong_token_id])
    states = vanilla[layers] + split_change(replayed[layers] - vanilla[layers], direction, wrong_direction)
    cells = [
        [Patch(f"blocks.{layer}.hook_resid_post", state.to(model.device))]
        for part_states in states
        for layer, state in zip(layers, part_states, strict=True)
    ]

    suffix = target.build_suffix([])
    runner = PatchRunner(target.document, suffix, [answer_id], [len(suffix) - 1])
    last_point = f"blocks.{model.cfg.n_layers - 1}.hook_resid_post"
    final_residuals = torch.cat([cell[last_point] for cell in runner.iterate_activations(cells, [last_point])])
    logprobs = compute_lens_logits(model, final_residuals).detach().log_softmax(-1)
    shape = len(PATCH_PARTS), len(layers)
    return logprobs[:, answer_id].cpu().view(shape), (logprobs.argmax(-1) == answer_id).cpu().view(shape)
