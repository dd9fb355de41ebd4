"""A readout's first-order dependence on keys and values that a prompt does not contain, with its queries fixed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from recontext.engine.attention import kernels
from recontext.engine.attention.eager import PromptKeys
from recontext.engine.attention.kernels import MASK_BIAS, PartialAttention
from recontext.engine.attention.score_config import AttentionScoreConfig, build_mask
from recontext.engine.cache.annotated_tokens import CacheSlice
from recontext.engine.cache.prefix_tree import TokenIds
from recontext.engine.cache.rotary import KeyShift
from recontext.engine.context import Context
from recontext.engine.forward.decoding import append_forced_answer
from recontext.engine.forward.suffix_pass import check_finite, compute_suffixes
from recontext.errors import InputError


class KeyRange(NamedTuple):
    """The keys and values of `token_count` consecutive tokens of `source`, at a position before the suffix."""

    source: CacheSlice
    token_count: int
    position: int
    """The position to which the first key is rotated."""
    prompt_index: int
    """The first token's index in the prompt, by which a sliding window or an attention chunk masks it."""


class KeyTerms(NamedTuple):
    """How each head would read a set of keys E. The tensors are float32 [layer, head, answer token]."""

    log_weights: Tensor
    """The log-sum-exp of the scores on E, minus that on all keys of the prompt."""
    slopes: Tensor
    """<dF/do, o_E - o>, where o is the head's output and o_E its output over E alone."""


class _LinearizedLayer(NamedTuple):
    score_config: AttentionScoreConfig
    query: Tensor
    attention: PartialAttention
    """Over the whole prompt, including any sinks."""
    gradient: Tensor
    """dF / d `attention.z`, in float32."""


@dataclass(frozen=True)
class Linearization:
    """The queries, outputs and output gradients of every head, at the rows that predict the answer's tokens."""

    context: Context
    logits: Tensor
    """Float32 [token, vocabulary]: the logits that predict the answer."""
    depths: Tensor
    """[token]: each row's index in the suffix."""
    layers: Sequence[_LinearizedLayer]

    def compute_key_terms(self, key_ranges: Sequence[KeyRange]) -> KeyTerms:
        """Score the union of `key_ranges` with the stored queries. The cost does not depend on the prefix's length.

        Args:
            key_ranges: At least one range of keys.

        Returns:
            The terms, on the CPU.
        """
        sources: list[int] = []
        targets: list[int] = []
        indices: list[int] = []
        for source, token_count, position, index in key_ranges:
            sources += range(source.key_position, source.key_position + token_count)
            targets += range(position, position + token_count)
            indices += range(index, index + token_count)
        shift = KeyShift(self.context.get_rotary_layouts(), sources, targets)
        key_depths = torch.tensor(indices) - len(self.context.ids)

        log_weights, slopes = [], []
        for layer, (score_config, query, attention, gradient) in enumerate(self.layers):
            keys, values = _gather_slots(key_ranges, layer)
            scores = kernels.compute_scores(query, shift.rotate_keys(layer, keys), score_config.scale, score_config.cap)
            is_masked = build_mask(self.depths, key_depths, score_config.window)
            scores = scores.masked_fill(is_masked.to(scores.device), MASK_BIAS)
            outputs = kernels.mix_values(scores.softmax(-1), values)
            log_weights.append((scores.logsumexp(-1) - attention.log_mass).cpu())
            slopes.append((gradient * (outputs - attention.z)).sum(-1).cpu())
        terms = KeyTerms(torch.cat(log_weights), torch.cat(slopes))
        check_finite(self.context.model, terms)
        return terms


def linearize_attention(
    context: Context, suffix_ids: TokenIds, answer_ids: TokenIds, readout: Callable[[Tensor], Tensor]
) -> Linearization:
    """Differentiate a readout F with respect to every head's output at the rows that predict the answer.

    The backward pass covers only those rows, so the cost is little more than that of one forward pass.

    Args:
        context: The prefix.
        suffix_ids: The prompt's tokens after the prefix: at least two, with no edited copy.
        answer_ids: The answer's tokens.
        readout: Maps the logits that predict the answer, [token, vocabulary], to the scalar F.

    Returns:
        The linearization, whose memory does not depend on the prefix's length.

    Raises:
        InputError: The tokens exceed the window, the model is a hybrid or has no RoPE, a span is edited, or scores
            are hooked or biased.
    """
    context.check_copy_support(rotates_keys=True)
    context.check_rotation_support()
    context.reject_span_edits("A linearization of attention")
    token_ids = append_forced_answer(context.mark_sequence(suffix_ids, context.resolve_sequence(0)), answer_ids)
    context.check_context_length(len(token_ids))
    observed: list[tuple[AttentionScoreConfig, Tensor, PartialAttention]] = []

    def record_attention(keys: PromptKeys, query: Tensor, attention: PartialAttention) -> None:
        observed.append((keys.score_config, query.detach(), attention))

    config = replace(context.build_pass_config(), records_gradients=False)
    first_depth = len(suffix_ids) - 1
    tree = context.suffix_runner.run(config, [token_ids[:first_depth]], [1], "answer").tree
    config = replace(config, records_gradients=True, attention_observer=record_attention)
    with torch.inference_mode(False), torch.enable_grad():
        logits = compute_suffixes(config, tree, [token_ids], [len(answer_ids)], "answer").observations[0].logits
        if config.biases or len(observed) != context.model.cfg.n_layers:
            raise InputError(
                "A linearization of attention needs each layer's own softmax, but a score bias or a hook on scores or "
                "patterns is active. Remove it."
            )
        outputs = [attention.z for *_, attention in observed]
        gradients = torch.autograd.grad(readout(logits), outputs, materialize_grads=True)
    layers = [_include_sinks(*record, gradient) for record, gradient in zip(observed, gradients, strict=True)]
    return Linearization(context, logits.detach(), torch.arange(first_depth, len(token_ids)), layers)


def _include_sinks(
    score_config: AttentionScoreConfig, query: Tensor, attention: PartialAttention, gradient: Tensor
) -> _LinearizedLayer:
    """Convert `attention` and its `gradient`, which exclude any sinks, to float32 values that include them."""
    z, log_mass, gradient = attention.z.detach().float(), attention.log_mass.detach(), gradient.float()
    if score_config.sinks is not None:
        total_log_mass = torch.logaddexp(log_mass, score_config.sinks.detach().float()[:, None])
        key_share = (log_mass - total_log_mass).exp().clamp(min=torch.finfo(torch.float32).tiny)[..., None]
        z, log_mass, gradient = z * key_share, total_log_mass, gradient / key_share
    return _LinearizedLayer(score_config, query, PartialAttention(z, log_mass), gradient)


def _gather_slots(key_ranges: Sequence[KeyRange], layer: int) -> tuple[Tensor, Tensor]:
    """Concatenate the keys and the values of `key_ranges` in `layer`, each [1, key/value head, token, d_head]."""
    keys, values = [], []
    for source, token_count, *_ in key_ranges:
        slots = slice(source.start, source.start + token_count)
        keys.append(source.cache.keys[layer][:, :, slots])
        values.append(source.cache.values[layer][:, :, slots])
    return torch.cat(keys, dim=2), torch.cat(values, dim=2)
