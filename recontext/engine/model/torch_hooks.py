"""The plain torch hooks and `forward` overrides that a user has put on a Hugging Face model."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

_MODEL_PACKAGES = ("accelerate", "bitsandbytes", "compressed_tensors", "peft", "torch", "transformers")
"""Their hooks implement offloading, quantization, pruning or output capture, and are part of the model."""


@dataclass(frozen=True)
class TorchHook:
    """The location of one hook or `forward` override."""

    name: str
    """The module's name and the hook's kind."""
    registry: dict[Any, Any]
    key: int | str
    """`registry[key]` is the hook."""


def _get_package(function: Any) -> str:
    while isinstance(function, partial):
        function = function.func
    # `functools.wraps` overwrites `__module__`, but not `__globals__`.
    module_name = getattr(function, "__globals__", {}).get("__name__") or getattr(function, "__module__", None)
    return str(module_name).partition(".")[0]


def find_torch_hooks(modules: dict[str, nn.Module]) -> list[TorchHook]:
    """Return the user's forward hooks on `modules`, including global hooks and instance-level `forward` overrides."""
    registries = {"* pre-hook": torch_module._global_forward_pre_hooks, "* hook": torch_module._global_forward_hooks}
    hooks = []
    for name, module in modules.items():
        if module._forward_pre_hooks or module._forward_hooks:
            registries |= {f"{name} pre-hook": module._forward_pre_hooks, f"{name} hook": module._forward_hooks}
        # The engine overrides `forward` during a pass.
        if "forward" in vars(module) and _get_package(module.forward) != "recontext":
            hooks.append(TorchHook(f"{name} forward", vars(module), "forward"))
    hooks += [TorchHook(name, registry, key) for name, registry in registries.items() for key in registry]
    return [hook for hook in hooks if _get_package(hook.registry[hook.key]) not in _MODEL_PACKAGES]


def group_torch_hooks(model: nn.Module) -> dict[str, list[Any]]:
    """Return the user's hook functions by `TorchHook.name`, in calling order."""
    functions = defaultdict(list)
    for hook in find_torch_hooks(dict(model.named_modules())):
        functions[hook.name].append(hook.registry[hook.key])
    return functions


@contextmanager
def suspend_torch_hooks(model: nn.Module) -> Iterator[None]:
    """Run `model` in evaluation mode and without the user's hooks, then restore both."""
    with ExitStack() as cleanup:
        for module in model.modules():
            cleanup.callback(setattr, module, "training", module.training)
        model.eval()
        for hook in find_torch_hooks(dict(model.named_modules())):
            cleanup.callback(_restore_hook, hook, hook.registry[hook.key], list(hook.registry))
            del hook.registry[hook.key]
        yield


def _restore_hook(hook: TorchHook, function: Any, key_order: list[int | str]) -> None:
    hook.registry[hook.key] = function
    for key in key_order:
        if key in hook.registry:
            hook.registry[key] = hook.registry.pop(key)
