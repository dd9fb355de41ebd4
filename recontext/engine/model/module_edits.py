"""Edits to a model's modules that neither its parameters nor its config show."""

from collections.abc import Collection
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from recontext.engine.model.config_values import silence_transformers

_BUFFER_TOLERANCE = 1e-5
"""Relative. It is above the float32 rounding that differs between devices, and below that of half precision."""


@dataclass(frozen=True)
class ModuleEdits:
    """The differences between a model and one built from its config, by dotted name."""

    buffers: dict[str, Tensor]
    """Non-persistent buffers with other values than the config gives, such as an `inv_freq` cast to bfloat16."""
    attributes: dict[str, str]
    """The `repr` of each edited numeric attribute, and of each replaced module that has no parameters."""


def is_scalar_setting(name: str, value: object) -> bool:
    """Return whether a module attribute is a numeric setting, such as `scaling` or `sliding_window`."""
    return (value is None or type(value) in (int, float)) and not name.startswith("_")


def get_volatile_buffers(module: nn.Module) -> Collection[str]:
    """Return the names of the buffers that a forward pass overwrites. LongRoPE picks its frequencies in each."""
    return ("inv_freq",) if vars(module).get("rope_type") == "longrope" else ()


def _build_reference(model: Any) -> dict[str, nn.Module]:
    """Return the modules of a new model with the same config. It has buffers, and its parameters take no memory."""
    model_class: Any = next(cls for cls in type(model).__mro__ if cls.__module__.startswith("transformers"))
    if model_class.__module__ == "transformers.modeling_utils":  # The architecture is user-defined.
        model_class = type(model)
    with silence_transformers(), torch.random.fork_rng(devices=[]), init_empty_weights(include_buffers=False):
        reference = model_class._from_config(deepcopy(model.config), dtype=model.dtype, attn_implementation="eager")
    return dict(reference.named_modules())


def _is_same_buffer(buffer: Tensor, expected: Tensor | None) -> bool:
    if expected is None or expected.shape != buffer.shape:
        return False
    if buffer.dtype == expected.dtype and torch.equal(buffer.cpu(), expected.cpu()):
        return True
    buffer, expected = (tensor.cpu().to(torch.complex128) for tensor in (buffer, expected))  # Some are complex.
    return torch.allclose(buffer, expected, rtol=_BUFFER_TOLERANCE, atol=0)


def _find_edited_attributes(module: nn.Module, reference: nn.Module) -> dict[str, str]:
    if type(module) is not type(reference):
        # Adapters and quantizers replace modules that have parameters. The weights' digest covers those.
        return {"__class__": repr(module)} if next(module.parameters(), None) is None else {}
    return {
        name: repr(getattr(module, name, None))
        for name, expected in vars(reference).items()
        if is_scalar_setting(name, expected)
        and is_scalar_setting(name, value := getattr(module, name, None))
        and value != expected
    }


def find_module_edits(model: Any) -> ModuleEdits:
    """Compare `model` with one that this version of transformers builds from the same config."""
    references = _build_reference(model)
    edits = ModuleEdits(buffers={}, attributes={})
    for module_name, module in model.named_modules():
        reference = references.get(module_name.replace(".base_layer", ""))
        for name in sorted(module._non_persistent_buffers_set.difference(get_volatile_buffers(module))):
            buffer = module._buffers.get(name)
            if not (buffer is None or buffer.is_meta or _is_same_buffer(buffer, getattr(reference, name, None))):
                edits.buffers[f"{module_name}.{name}"] = buffer
        if reference is not None:
            for name, value in _find_edited_attributes(module, reference).items():
                edits.attributes[f"{module_name}.{name}"] = value
    return edits
