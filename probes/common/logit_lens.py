"""The alignment of residual streams with an answer: cosines to its embeddings, and the logit lens."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from recontext.engine import HookedModel, iterate_float32_rows

COSINE_NAMES = tuple(f"{space}_{part}" for space in ("unembed", "centred", "embed") for part in ("first", "mean"))
_PROMPTS_PER_BATCH = 4  # each batch reads the full unembedding matrix


def compute_lens_logits(model: HookedModel, residuals: Tensor) -> Tensor:
    """Apply the final norm and the unembedding to `residuals` [..., d_model], giving [..., vocabulary]."""
    return model.unembed(model.ln_final(residuals))


def compute_mean_unembedding(model: HookedModel) -> Tensor:
    """Compute the mean unembedding over the vocabulary, as float32 [d_model] on the CPU."""
    unembedding = model.W_U.T
    partial_sums = [rows.sum(0) for rows in iterate_float32_rows(unembedding)]
    return torch.stack(partial_sums).sum(0).cpu() / len(unembedding)


def compute_cosines(model: HookedModel, residuals: Tensor, answers: Sequence[Sequence[int]]) -> dict[str, np.ndarray]:
    """Compute each of `COSINE_NAMES`, [..., answer], from `residuals` [..., d_model] and the answers' token ids."""
    unit_residuals = normalize(model.ln_final(residuals), dim=-1).cpu()
    unembedding = model.W_U.T
    mean_unembedding = compute_mean_unembedding(model)
    spaces = (("unembed", unembedding, 0), ("centred", unembedding, mean_unembedding), ("embed", model.W_E, 0))

    cosines = {}
    for space, matrix, origin in spaces:
        vectors_by_answer = [matrix[list(ids)].float().cpu() - origin for ids in answers]
        directions_by_part = {
            "first": torch.stack([vectors[0] for vectors in vectors_by_answer]),
            "mean": torch.stack([vectors.mean(0) for vectors in vectors_by_answer]),
        }
        for part, directions in directions_by_part.items():
            cosines[f"{space}_{part}"] = (unit_residuals @ normalize(directions, dim=-1).T).numpy()
    return cosines


def _compute_ranks(answer_logits: Tensor, logits: Tensor) -> Tensor:
    """Rank `answer_logits` [..., answer] among `logits` [..., vocabulary], where 1 is the highest.

    One row is compared at a time, so that it stays in the CPU cache.
    """
    rows = zip(answer_logits.flatten(0, -2), logits.flatten(0, -2), strict=True)
    higher_counts = [(row > answer_row[:, None]).sum(-1, dtype=torch.int32) for answer_row, row in rows]
    return 1 + torch.stack(higher_counts).view(answer_logits.shape)


def compute_alignment(model: HookedModel, residuals: Tensor, answers: Sequence[Sequence[int]]) -> dict[str, np.ndarray]:
    """Compute the cosines, `lens_logprob` and `lens_rank`, each [prompt, layer, answer].

    `residuals` is [prompt, layer, d_model], and `answers` holds each answer's token ids.
    """
    first_ids = [ids[0] for ids in answers]
    logprobs = []
    ranks = []
    for batch in residuals.split(_PROMPTS_PER_BATCH):
        logits = compute_lens_logits(model, batch)
        answer_logits = logits[..., first_ids]
        logprobs.append(answer_logits - logits.logsumexp(-1, keepdim=True))
        ranks.append(_compute_ranks(answer_logits, logits))
    lens_arrays = {"lens_logprob": torch.cat(logprobs).cpu().numpy(), "lens_rank": torch.cat(ranks).cpu().numpy()}
    return compute_cosines(model, residuals, answers) | lens_arrays
