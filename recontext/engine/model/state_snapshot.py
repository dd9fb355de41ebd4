"""A cheap snapshot of a model for detecting changes, with the expensive digests computed on demand."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import chain
from typing import Any

import torch
import xxhash
from accelerate.utils import align_module_device
from torch import Tensor, nn

from recontext.engine.model.config_values import flatten_config, split_config
from recontext.engine.model.fingerprint import hash_json, hash_tensor
from recontext.engine.model.module_edits import ModuleEdits, find_module_edits, get_volatile_buffers, is_scalar_setting
from recontext.engine.model.torch_hooks import find_torch_hooks

_ADAPTER_SWITCHES = ("_disable_adapters", "_active_adapter", "merged_adapters", "scaling")
_INTEGER_TYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _round_to_shared_precision(chunk: Tensor) -> Tensor:
    """Round to values that both bfloat16 and float16 can represent."""
    return chunk.to(torch.bfloat16).to(torch.float16) if chunk.is_floating_point() else chunk


def _get_adapter_layers(modules: Iterable[nn.Module]) -> list[Any]:
    return [module for module in modules if hasattr(type(module), "adapter_layer_names")]


def _find_reparametrized_modules(modules: Iterable[nn.Module]) -> set[nn.Module]:
    """Return the modules under a LoRA with `target_parameters`.

    PEFT registers their parameters again in each pass, which reorders them and increments their version counters.
    """
    return {layer.get_base_layer() for layer in _get_adapter_layers(modules) if "parameter_name" in vars(layer)}


def _iterate_parameters(model: nn.Module) -> Iterator[Tensor]:
    """Yield all parameters. Those that accelerate has offloaded are loaded one module at a time."""
    reparametrized_modules = _find_reparametrized_modules(model.modules())
    for module in model.modules():
        names = [name for name, _ in module.named_parameters(recurse=False)]
        if names:
            with align_module_device(module):
                yield from map(module._parameters.get, sorted(names) if module in reparametrized_modules else names)


def _iterate_saved_buffers(model: nn.Module) -> Iterator[Tensor]:
    """Yield the tensors that a checkpoint holds besides parameters: persistent buffers and bitsandbytes scales."""
    for module in model.modules():
        names = [name for name, buffer in module._buffers.items() if buffer is not None]
        if names := sorted(set(names) - module._non_persistent_buffers_set):
            with align_module_device(module):
                yield from (getattr(module, name) for name in names)
        weight = module._parameters.get("weight")
        if (quantization_state := getattr(weight, "quant_state", None)) is not None:
            yield from (value for value in quantization_state.as_dict().values() if isinstance(value, Tensor))
        # An 8-bit layer moves its scales from the weight to its state in the first pass.
        scales = (getattr(owner, "SCB", None) for owner in (weight, vars(module).get("state")))
        yield from [tensor for tensor in scales if tensor is not None][:1]


def _get_resident_tensors(module: nn.Module) -> list[Tensor]:
    tensors, volatile_names = module._parameters | module._buffers, get_volatile_buffers(module)
    return [tensor for name, tensor in sorted(tensors.items()) if tensor is not None and name not in volatile_names]


def _digest_diagonals(tensors: list[Tensor]) -> str:
    """Hash a diagonal sample of each matrix. It shows most edits through `.data`, which torch does not count."""
    samples = defaultdict(list)
    for tensor in tensors:
        if tensor.numel() and tensor.is_contiguous() and not tensor.is_meta:
            step = min(tensor.shape[-2:]) if tensor.ndim > 1 else 0
            if step == 1:  # A packed 4-bit matrix is one long column.
                step = int(tensor.numel() ** 0.5)
            samples[tensor.device, tensor.dtype].append(tensor.detach().view(-1)[:: step + 1])
    return _digest_tensors(torch.cat(parts) for parts in samples.values())


def _digest_tensors(
    tensors: Iterable[Tensor], prefix: str = "", convert: Callable[[Tensor], Tensor] = lambda chunk: chunk
) -> str:
    hasher = xxhash.xxh3_128(prefix.encode())
    for tensor in tensors:
        hash_tensor(hasher, tensor, convert)
    return hasher.hexdigest()


def compute_checksum(model: nn.Module) -> str:
    """Hash the integer sum of each tensor. It shows an edit of one value, at about the cost of decoding one token."""
    sums = defaultdict(list)
    for tensor in chain.from_iterable(map(_get_resident_tensors, model.modules())):
        if not tensor.is_meta and (integer_type := _INTEGER_TYPES.get(tensor.dtype.itemsize)):
            sums[tensor.device].append(tensor.data.view(integer_type).sum(dtype=integer_type).long())
    return _digest_tensors(torch.stack(values) for values in sums.values())


def find_setting_names(model: nn.Module) -> set[str]:
    """Return the names of the numeric attributes that the modules of `model` have now."""
    return {
        name for module in model.modules() for name, value in vars(module).items() if is_scalar_setting(name, value)
    }


@dataclass(frozen=True)
class ModelStateSnapshot:
    """A model at one moment. Taking it costs milliseconds; the digests of all weights are computed when needed."""

    model: Any = field(compare=False, repr=False)
    dtype: str
    adapters: list[list[str]]
    weights: tuple[Any, ...]
    attributes: list[Any]
    config: str
    torch_hooks: list[tuple[str, int | str, int]]
    training: bool

    @classmethod
    def capture(cls, model: Any, setting_names: Collection[str]) -> "ModelStateSnapshot":
        """Take a snapshot. `setting_names` are the module attributes to track; see `find_setting_names`."""
        named_modules = dict(model.named_modules())
        modules = list(named_modules.values())
        reparametrized_modules = _find_reparametrized_modules(modules)
        tensors, versions, attributes = [], [], []
        for module in modules:
            for tensor in _get_resident_tensors(module):
                has_version = not (tensor.is_inference() or module in reparametrized_modules)
                versions.append((tensor.device, tensor.dtype, tensor._version if has_version else 0))
                tensors.append(tensor)
            settings = {name: vars(module)[name] for name in vars(module).keys() & setting_names}
            attributes += [
                type(module),
                {name: value for name, value in settings.items() if is_scalar_setting(name, value)},
            ]
        return cls(
            model,
            dtype=str(model.dtype).removeprefix("torch."),
            adapters=[
                [repr(getattr(layer, name, None)) for name in _ADAPTER_SWITCHES]
                for layer in _get_adapter_layers(modules)
            ],
            weights=(versions, _digest_diagonals(tensors)),
            attributes=attributes,
            config=hash_json(flatten_config(model.config.to_dict())),
            torch_hooks=[
                (hook.name, hook.key, id(hook.registry[hook.key])) for hook in find_torch_hooks(named_modules)
            ],
            training=model.training,
        )

    def diff_fields(self, other: "ModelStateSnapshot") -> list[str]:
        """Return the names of the fields that differ from `other`."""
        names = [member.name for member in fields(self) if member.compare]
        return [name.replace("_", " ") for name in names if getattr(self, name) != getattr(other, name)]

    @cached_property
    def weights_digest(self) -> str:
        """A digest of all parameters, and of which adapters are enabled."""
        return _digest_tensors(_iterate_parameters(self.model), json.dumps(self.adapters))

    @cached_property
    def module_edits(self) -> ModuleEdits:
        """The buffers and attributes that differ from what the config gives."""
        return find_module_edits(self.model)

    @cached_property
    def buffers_digest(self) -> str:
        """A digest of the saved and edited buffers. It is empty if the config determines all buffers."""
        buffers = [*_iterate_saved_buffers(self.model), *self.module_edits.buffers.values()]
        return _digest_tensors(buffers) if buffers else ""

    @cached_property
    def config_values(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The config's non-default values and its default values."""
        return split_config(self.model.config)

    @cached_property
    def parameter_fingerprint(self) -> str:
        """A digest of the parameters that does not depend on the dtype in which they were loaded."""
        return _digest_tensors(_iterate_parameters(self.model), json.dumps(self.adapters), _round_to_shared_precision)

    @cached_property
    def fingerprint(self) -> str:
        """`parameter_fingerprint`, extended by the checkpoint's buffers if it has any."""
        if buffers := list(_iterate_saved_buffers(self.model)):
            return _digest_tensors(buffers, self.parameter_fingerprint, _round_to_shared_precision)
        return self.parameter_fingerprint
