"""Checks of the engine against eager Hugging Face. Each takes a `ModelPair`, and returns a relative error."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from experiments.bench.workload import generate_document_text
from experiments.selfcheck.model_pair import PREFIX_LENGTH, SUFFIX_LENGTH, ModelPair, generate_token_ids
from probes.interventions import block_attention
from recontext.engine.attention import kernels
from recontext.engine.attention.readout import Readout
from recontext.engine.context import Context
from recontext.engine.forward.generation_state import GenerationState
from recontext.engine.forward.prefill import prefill_prefix
from recontext.engine.hardware.devices import is_gpu

_PREFIX = generate_token_ids(PREFIX_LENGTH)
_SUFFIX = generate_token_ids(SUFFIX_LENGTH, 1)
_BATCH = [
    _SUFFIX,
    _SUFFIX[:40] + generate_token_ids(9, 2),
    generate_token_ids(33, 3),
    _SUFFIX[:20],
    generate_token_ids(1, 4),
]


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the largest row norm of `actual - expected`, divided by the mean row norm of `expected`.

    The maximum is used so that one wrong token is detected among many correct ones.
    """
    actual, expected = actual.detach().float().cpu(), expected.detach().float().cpu()
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1).mean()).max())


def _get_max_error(errors: list[float]) -> float:
    return float(torch.tensor(errors).max())  # unlike Python's max, this propagates NaN


def check_long_kernels(pair: ModelPair) -> float:
    """Compare the attention kernels for long documents with float64, on five query rows of the last head."""
    device, dtype, d_head = pair.backbone.device, pair.backbone.model.dtype, pair.backbone.cfg.d_head
    head_count, length = (32, 33001) if is_gpu(device) and dtype != torch.float32 else (4, 4501)
    generator = torch.Generator(device).manual_seed(0)
    query, key, value = (
        torch.randn(1, length, count, d_head, generator=generator, device=device).to(dtype).transpose(1, 2)
        for count in (head_count, head_count // 4, head_count // 4)
    )
    scale = 2 * d_head**-0.5
    errors = []
    for row_count, causal in ((length, True), (length // 2, False), (37, False), (1, False)):
        output = kernels.compute_attention(query[:, :, :row_count], key, value, scale, causal=causal)
        rows = torch.linspace(0, row_count - 1, 5).long()
        scores = query[0, -1].cpu()[rows].double() @ key[0, -1].cpu().double().T * scale
        if causal:
            scores[torch.arange(length) > rows[:, None]] = -torch.inf
        expected_z = scores.softmax(-1) @ value[0, -1].cpu().double()
        errors.append(compute_relative_error(output.z[0, -1].cpu()[rows], expected_z))
        errors.append(float((output.log_mass[0, -1].cpu()[rows] - scores.logsumexp(-1)).abs().max()))
    return _get_max_error(errors)


def check_forward_pass(pair: ModelPair) -> float:
    """Compare the logits of a batch without a cached prefix."""
    batch = torch.tensor([_PREFIX[:300], _PREFIX[300:600]])
    return compute_relative_error(pair.backbone(batch), pair.hf_model(batch).logits)


def check_chunked_prefill(pair: ModelPair) -> float:
    """Compare the last layer's cached values after a prefill in several chunks."""
    cache = prefill_prefix(pair.backbone, _PREFIX, chunk_size=256)
    values = cache.values[pair.backbone.cfg.n_layers - 1].transpose(1, 2).flatten(2)
    hidden_states = pair.run_eager_reference(_PREFIX, output_hidden_states=True).hidden_states
    last_layer = pair.hf_model.model.layers[-1]
    expected = last_layer.self_attn.v_proj(last_layer.input_layernorm(hidden_states[-2]))
    return compute_relative_error(values, expected)


def check_suffix(pair: ModelPair) -> float:
    """Compare the logits of one suffix after a cached prefix."""
    (observation,) = Context(pair.backbone, _PREFIX).observe_suffixes([_SUFFIX], SUFFIX_LENGTH)
    expected = pair.run_eager_reference(_PREFIX + _SUFFIX).logits[0, PREFIX_LENGTH:]
    return compute_relative_error(observation.logits, expected)


def check_batch(pair: ModelPair) -> float:
    """Compare the last logits of a batch of suffixes that share tokens with each other and with a previous call."""
    context = Context(pair.backbone, _PREFIX)
    with context.share_kv_cache():
        context.observe_suffixes([_SUFFIX[:70]])
        observations = context.observe_suffixes(_BATCH)
    logits = torch.cat([observation.logits for observation in observations])
    expected = torch.stack([pair.run_eager_reference(_PREFIX + suffix).logits[0, -1] for suffix in _BATCH])
    return compute_relative_error(logits, expected)


def check_decoding(pair: ModelPair) -> float:
    """Return the largest gap between the reference's top logit and a decoded token's, in standard deviations."""
    replies = [GenerationState.from_model(pair.backbone, token_budget) for token_budget in (12, 3, 12, 7, 12)]
    Context(pair.backbone, _PREFIX).generate_replies(_BATCH, replies)
    gaps = []
    for suffix, reply in zip(_BATCH, replies, strict=True):
        logits = pair.run_eager_reference(_PREFIX + suffix + reply.ids).logits[0, PREFIX_LENGTH + len(suffix) - 1 : -1]
        decoded_logits = logits[range(len(reply.ids)), reply.ids]
        gaps += ((logits.amax(-1) - decoded_logits) / logits.std(-1)).tolist()
    return _get_max_error(gaps)


def check_readouts(pair: ModelPair) -> float:
    """Compare two attention rows of two suffixes, for all heads and for a subset."""
    suffixes = _BATCH[:2]
    errors = []
    for heads in (pair.backbone.all_heads, [(0, 1), (2, 3)]):
        readout = Readout(heads, [{-9: 1.0}, {-1: 1.0}])
        attentions = Context(pair.backbone, _PREFIX).read_attention(suffixes, [readout] * 2)
        for suffix, attention in zip(suffixes, attentions, strict=True):
            patterns = pair.run_eager_reference(_PREFIX + suffix, output_attentions=True).attentions
            expected = torch.stack([patterns[layer][0, head, [-9, -1]] for layer, head in heads])
            errors.append(compute_relative_error(attention.flatten(), expected.flatten()))
    return _get_max_error(errors)


def check_hooks(pair: ModelPair) -> float:
    """Compare an editing hook and a pattern-reading hook with a torch forward hook on the reference model."""
    context = Context(pair.backbone, _PREFIX)
    patterns = []
    edit_hook = "blocks.0.hook_mlp_out", lambda output, hook: -2 * output
    read_hook = "blocks.1.attn.hook_pattern", lambda pattern, hook: patterns.append(pattern)
    with pair.backbone.hooks(fwd_hooks=[edit_hook, read_hook]):
        (observation,) = context.observe_suffixes([_SUFFIX], SUFFIX_LENGTH)
    with pair.scale_suffix_mlp(-2):
        expected = pair.run_eager_reference(_PREFIX + _SUFFIX, output_attentions=True)
    logit_error = compute_relative_error(observation.logits, expected.logits[0, PREFIX_LENGTH:])
    expected_pattern = expected.attentions[1][:, :, PREFIX_LENGTH:]
    pattern_error = compute_relative_error(patterns[0].flatten(), expected_pattern.flatten())
    return _get_max_error([logit_error, pattern_error])


def check_blocked_attention(pair: ModelPair) -> float:
    """Compare `block_attention` with an explicit attention mask on the reference model."""
    context = Context(pair.backbone, _PREFIX)
    blocked_positions = range(100, PREFIX_LENGTH + 100)
    with block_attention(pair.backbone, range(pair.backbone.cfg.n_layers), blocked_positions, last_rows=30):
        (observation,) = context.observe_suffixes([_SUFFIX], SUFFIX_LENGTH)
    mask = pair.build_attention_mask(PREFIX_LENGTH + SUFFIX_LENGTH)
    mask[-30:, blocked_positions] = -torch.inf
    expected = pair.run_eager_reference(_PREFIX + _SUFFIX, attention_mask=mask[None, None]).logits[0, PREFIX_LENGTH:]
    return compute_relative_error(observation.logits, expected)


def check_gradients(pair: ModelPair) -> float:
    """Compare the gradient of an answer's log-probability with respect to the suffix's embeddings."""
    context = Context(pair.backbone, _PREFIX)
    answer_ids = generate_token_ids(3, 5)
    gradients = []
    with pair.backbone.hooks(bwd_hooks=[("hook_embed", lambda gradient, hook: gradients.append(gradient))]):
        context.compute_logprobs([_SUFFIX], [answer_ids])[0].backward()
    input_ids = torch.tensor([_PREFIX + _SUFFIX + answer_ids[:-1]])
    embeddings = pair.hf_model.get_input_embeddings()(input_ids).requires_grad_()
    logprobs = pair.hf_model(inputs_embeds=embeddings, use_cache=False).logits[0, -3:].log_softmax(-1)
    logprobs[range(3), answer_ids].mean().backward()
    return compute_relative_error(gradients[0].flatten(), embeddings.grad[:, PREFIX_LENGTH:].flatten())


def check_saved_document(pair: ModelPair) -> float:
    """Compare a question's logits on a document that was saved and reopened."""
    question = "Who keeps the key?"
    document = pair.backbone.read(generate_document_text(pair.backbone, PREFIX_LENGTH))
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "document.safetensors"
        document.save(path)
        reopened = pair.backbone.open(path)
    logits = reopened.logits(question)
    expected = pair.run_eager_reference(document.token_ids(question)).logits[:, len(document.ids) :]
    return compute_relative_error(logits, expected)


CHECKS: dict[str, Callable[[ModelPair], float]] = {
    "long kernels": check_long_kernels,
    "plain pass": check_forward_pass,
    "prefill": check_chunked_prefill,
    "tail": check_suffix,
    "batch": check_batch,
    "decoding": check_decoding,
    "readouts": check_readouts,
    "hooks": check_hooks,
    "blocked attention": check_blocked_attention,
    "gradients": check_gradients,
    "saved document": check_saved_document,
}
"""The checks, by their names in the JSON output."""
