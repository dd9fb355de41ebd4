"""The closed form of the gate's derivative in eager Hugging Face, and its finite difference."""

import math
from contextlib import ExitStack

import torch

STEP = 0.05


def compute_slope(function):
    """Return the fourth-order central difference of `function` at 0."""
    near, far = (float(function(step) - function(-step)) for step in (STEP, 2 * STEP))
    return (8 * near - far) / (12 * STEP)


def compute_identity_terms(document, question, answer, pool, gate):
    """Return [layer, head, copy]: the sum of λ (1 - λ) <dF/do, o_E - o_C> over later rows, in eager Hugging Face."""
    backbone, answer_ids = document.backbone, document.prompt.answer_ids(answer)
    copies = document.get_copy_positions(question, pool)
    token_ids = document.token_ids(question, pool) + answer_ids[:-1]
    gate_bias = torch.zeros(len(token_ids), len(token_ids))
    for copy in copies:
        gate_bias[copy.stop :, copy.start : copy.stop] = math.log(gate)
    values, outputs = [], []

    def add_gate_bias(module, args, kwargs):
        return args, kwargs | {"attention_mask": kwargs["attention_mask"] + gate_bias}

    with ExitStack() as stack:
        stack.callback(backbone.model.set_attn_implementation, backbone.model.config._attn_implementation)
        backbone.model.set_attn_implementation("eager")
        for layer in backbone.attention_layers:
            attention = backbone.model.model.layers[layer].self_attn
            projection = backbone.layers[layer].attn.parts.output_projection.module
            stack.enter_context(attention.register_forward_pre_hook(add_gate_bias, with_kwargs=True))
            stack.enter_context(attention.v_proj.register_forward_hook(lambda *args: values.append(args[2][0])))
            stack.enter_context(projection.register_forward_pre_hook(lambda _, inputs: outputs.append(inputs[0])))
        embeddings = backbone.model.get_input_embeddings()(torch.tensor([token_ids])).detach().requires_grad_()
        output = backbone.model(
            inputs_embeds=embeddings, output_attentions=True, use_cache=False, logits_to_keep=len(answer_ids)
        )
    logprobs = output.logits[0].log_softmax(-1)
    output_gradients = torch.autograd.grad(logprobs[range(len(answer_ids)), answer_ids].mean(), outputs)

    head_count, group_count = backbone.cfg.n_heads, backbone.model.config.num_key_value_heads
    terms = torch.zeros(backbone.cfg.n_layers, head_count, len(copies))
    for layer, *tensors in zip(
        backbone.attention_layers, output.attentions, values, outputs, output_gradients, strict=True
    ):
        pattern, value, z, gradient = (tensor.detach().double() for tensor in tensors)
        value = value.unflatten(1, (group_count, -1)).repeat_interleave(head_count // group_count, 1).transpose(0, 1)
        gradient = gradient[0].unflatten(1, (head_count, -1)).transpose(0, 1)
        if backbone.is_hybrid:  # Qwen3.5 multiplies o by an output gate before the projection.
            gradient = gradient * z[0].unflatten(1, (head_count, -1)).transpose(0, 1) / (pattern[0] @ value)
        for index, copy in enumerate(copies):
            rows = slice(copy.stop, None)
            terms[layer, :, index] = _sum_row_terms(pattern[0, :, rows], value, gradient[:, rows], copy)
    return terms


def _sum_row_terms(weights, values, gradients, copy):
    """Return [head] from `weights` [head, row, key], `values` [head, key, d_head], `gradients` [head, row, d_head]."""
    is_copy = torch.isin(torch.arange(weights.shape[-1]), torch.tensor(copy))
    shares, outputs = [], []
    for part_weights in (weights * is_copy, weights * ~is_copy):
        shares.append(part_weights.sum(-1, keepdim=True))
        outputs.append(part_weights @ values / shares[-1].clamp(min=1e-300))
    return (shares[0] * shares[1] * gradients * (outputs[0] - outputs[1])).sum((1, 2))
