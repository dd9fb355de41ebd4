"""The load-time parity check, which compares the engine with the Hugging Face forward pass on a few dozen tokens."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from recontext.engine.attention.readout import Readout
from recontext.engine.context import Context
from recontext.engine.forward.model_patches import set_attribute
from recontext.engine.hardware.devices import copy_to_device
from recontext.engine.model.architectures import get_longrope_threshold, make_unsupported_model_error
from recontext.engine.model.hooked_model import HookedModel
from recontext.engine.model.projections import get_parameter_tensor
from recontext.engine.relative_error import compute_relative_error
from recontext.errors import InputError

_TEXT = (
    "The ferry leaves the north pier at seven, calls at two islands, and is back before dark. "
    "In winter it sails only on Mondays, and the crew spend the rest of the week mending nets."
)
_MAX_TOKEN_COUNT = 40
_DECODED_TOKEN_COUNT = 3
_FP8_MAXIMUM = torch.finfo(torch.float8_e4m3fn).max
_STRUCTURE_TOLERANCE = 0.02
"""The tolerance of sums within one layer. It is the same for all dtypes, so that the verdict on a model is too."""


def check_model_parity(model: HookedModel) -> None:
    """Raise `InputError` if the engine would compute `model` incorrectly. A model on `meta` has no values to check."""
    if model.device.type == "meta":
        return
    try:
        reason = _find_weight_problem(model) or _find_mismatch(model)
    except InputError:
        raise
    except (TypeError, AttributeError, LookupError, RuntimeError, ValueError) as error:
        reason = f"the engine cannot run it ({error})"
    if reason:
        raise make_unsupported_model_error(model.spec.model, model.model.config, reason)


def _is_close(actual: Tensor, expected: Tensor, tolerance: float = _STRUCTURE_TOLERANCE) -> bool:
    """Return whether the relative error is at most `tolerance`. A NaN error is not."""
    return compute_relative_error(actual, expected) <= tolerance


def _find_weight_problem(model: HookedModel) -> str | None:
    if _has_unscaled_weights(model):
        return "its weights are FP8 codes whose scales were dropped on load (restore its quantization_config)"
    if type(model.model.get_output_embeddings()) is not nn.Linear:
        return "its unembedding is not a plain matrix (merge an adapter on it, or leave it unquantised)"
    return None


def _has_unscaled_weights(model: HookedModel) -> bool:
    """Return whether an `nn.Linear` of the first block holds FP8 codes, whose scaled maximum is exactly 448."""
    modules = (module for module in model.parts.blocks[0].block.modules() if type(module) is nn.Linear)
    weights = (get_parameter_tensor(module, "weight") for module in modules)
    return any(weight.dtype.itemsize > 1 and weight.abs().max() == _FP8_MAXIMUM for weight in weights)


def _find_mismatch(model: HookedModel) -> str | None:
    """Return the first way in which the engine disagrees with the Hugging Face model, if any."""
    token_count = min(_MAX_TOKEN_COUNT, get_longrope_threshold(model.model.config) or model.cfg.n_ctx)
    token_ids = (model.tokens.bos_ids + model.tokens.encode(_TEXT).ids)[:token_count]
    prefix_length = len(token_ids) // 2
    hf_logits, hf_residual = _run_hf_model(model, token_ids)
    context, suffix = Context(model, token_ids[:prefix_length]), token_ids[prefix_length:]
    if reason := _find_structure_mismatch(context, suffix):
        return reason
    if not _is_close(model.unembed(model.ln_final(hf_residual)), hf_logits):
        return "its logits are not its final norm times its unembedding"
    return _find_logit_mismatch(context, suffix, hf_logits[prefix_length:])


def _run_hf_model(model: HookedModel, token_ids: list[int]) -> tuple[Tensor, Tensor]:
    """Return the Hugging Face model's logits, and the residual stream at the input of its final norm."""
    residuals: list[Tensor] = []
    with (
        ExitStack() as cleanup,
        torch.no_grad(),
        torch.compiler.set_stance("force_eager"),
        model.parts.final_norm.register_forward_pre_hook(lambda _, inputs: residuals.append(inputs[0])),
    ):
        # Only the eager implementation applies the soft caps and sinks of every architecture.
        set_attribute(cleanup, model.model.config.get_text_config(), "_attn_implementation", "eager")
        logits = model.model(input_ids=copy_to_device([token_ids], model.device), use_cache=False).logits
    return logits[0], residuals[0][0]


def _find_structure_mismatch(context: Context, suffix: list[int]) -> str | None:
    """Check that the residual stream and the attention output decompose, in the first and last layers."""
    model = context.model
    points = ("hook_resid_pre", "hook_attn_out", "hook_mlp_out", "hook_resid_post")
    hook_names = [f"blocks.{layer}.{point}" for layer in range(model.cfg.n_layers) for point in points]
    hook_names += [f"blocks.{layer}.attn.hook_z" for layer in model.attention_layers]
    activations = context.observe_suffixes([suffix], len(suffix), hook_names)[0].activations
    for layer in {0, model.cfg.n_layers - 1}:
        resid_pre, attn_out, mlp_out, resid_post = (activations[f"blocks.{layer}.{point}"].float() for point in points)
        if model.parts.architecture.is_additive and not _is_close(resid_pre + attn_out + mlp_out, resid_post):
            return "its residual stream is not the sum of its attention and MLP outputs"
    for layer in {model.attention_layers[0], model.attention_layers[-1]}:
        z, attn_out = (activations[f"blocks.{layer}.{point}"].float() for point in ("attn.hook_z", "hook_attn_out"))
        attention = model.layers[layer].attn
        if not _is_close(attention.compute_head_results(z).sum(-2) + attention.compute_bias_result(z), attn_out):
            return "its heads do not add up to its attention's output (if it is quantised, load it without)"
    return None


def _find_logit_mismatch(context: Context, suffix: list[int], hf_logits: Tensor) -> str | None:
    """Compare the logits of `suffix` with `hf_logits`, in a batched pass and then in decoding steps."""
    model = context.model
    tolerance = 1e-3 if model.model.dtype == torch.float32 else 0.1
    hint = f"on {model.device} (`recontext selfcheck` tells whether the device is at fault)"
    if getattr(model.model, "is_loaded_in_8bit", False):
        hint = "since with load_in_8bit a token's rounding depends on the others in its pass (use load_in_4bit)"

    branching_suffix = suffix[:2] + suffix[:3]
    observation, _ = context.observe_suffixes([suffix, branching_suffix], [len(suffix), 1])
    if not _is_close(observation.logits, hf_logits, tolerance):
        return f"the engine's logits differ from the Hugging Face model's {hint}"

    cursor, _ = context.create_cursor(suffix[:-_DECODED_TOKEN_COUNT], Readout(model.all_heads[:1], [{-1: 1.0}]))
    states = []
    for token in copy_to_device(suffix[-_DECODED_TOKEN_COUNT:], model.device).split(1):
        cursor = cursor.append_token(token)
        states.append(cursor.final_state)
    if not _is_close(model.unembed(torch.cat(states)), hf_logits[-_DECODED_TOKEN_COUNT:], tolerance):
        return f"the engine's logits for decoded tokens differ from the Hugging Face model's {hint}"
    return None
