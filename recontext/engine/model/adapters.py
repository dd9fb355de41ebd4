"""Unwrapping of PEFT and `torch.compile`, and refusal of the adapters that the engine cannot apply."""

from typing import Any

import torch

from recontext.engine.model.projections import get_execution_device
from recontext.errors import InputError

_REMEDY = "Use an adapter that acts on the weights alone, such as plain LoRA."


def unwrap_model(model: Any) -> Any:
    """Return the Hugging Face model inside `torch.compile` and PEFT. An adapter's layers are part of it."""
    model = getattr(model, "_orig_mod", model)
    if not hasattr(model, "get_base_model"):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise InputError(f"An adapter that adds virtual tokens is not supported. {_REMEDY}")
    reject_activated_lora(model.get_base_model())
    _require_transparent_wrapper(model)
    return model.get_base_model()


def reject_activated_lora(model: Any) -> None:
    """Raise InputError if an activated LoRA is enabled. Its layers do nothing unless PEFT's wrapper calls them."""
    for name, config in getattr(model, "peft_config", {}).items():
        if not getattr(config, "alora_invocation_tokens", None):
            continue
        layers = (module for module in model.modules() if name in getattr(module, "lora_A", ()))
        if any(name in layer.active_adapters and not layer.disable_adapters for layer in layers):
            raise InputError(
                f"The adapter {name!r} is an activated LoRA (it has alora_invocation_tokens), which is not supported: "
                f"it depends on where those tokens are in the whole prompt. {_REMEDY}"
            )


def _require_transparent_wrapper(wrapper: Any) -> None:
    """Raise InputError unless the inner model, which is all that the engine calls, gives the wrapper's logits."""
    model = wrapper.eval().get_base_model()
    device = get_execution_device(model.get_input_embeddings())
    if device.type == "meta":
        return
    inputs = {"input_ids": torch.arange(3, 11, device=device)[None], "use_cache": False}
    adapter_type = wrapper.active_peft_config.peft_type.value
    message = f"An adapter with peft_type={adapter_type} is not supported: it needs PEFT's own forward pass. {_REMEDY}"
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        try:
            logits, repeated, expected = (module(**inputs).logits.float() for module in (model, model, wrapper))
        except (TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{message} ({error})") from error
    # A mixture of experts on a GPU may not give the same logits twice.
    if (logits - expected).norm() > 1e-4 * expected.norm() + 10 * (logits - repeated).norm():
        raise InputError(message)
