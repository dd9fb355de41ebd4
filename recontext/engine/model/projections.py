"""Access to the linear layers of a Hugging Face model, which may be fused, offloaded, quantized or adapted."""

from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


def get_execution_device(module: nn.Module) -> torch.device:
    """Return the device on which `module` computes. accelerate stores an offloaded module's weights elsewhere."""
    parameter_device = next(module.parameters()).device
    candidates = module.modules() if parameter_device.type == "meta" else [module]
    for candidate in candidates:
        accelerate_hook = getattr(candidate, "_hf_hook", None)
        if (device := getattr(accelerate_hook, "execution_device", None)) is not None:
            return torch.device(device)
    return parameter_device


def get_parameter_tensor(module: nn.Module, name: str) -> Any:
    """Return the parameter `name` of `module`, detached, or None. One that accelerate has offloaded is loaded."""
    parameter = getattr(module, name, None)
    if parameter is None:
        return None
    if not parameter.is_meta:
        return parameter.detach()
    with align_module_device(module):
        return getattr(module, name).detach()


@dataclass(frozen=True)
class Projection:
    """The linear layer `owner.name`, or the slice of it that gives queries, keys, values or neurons."""

    owner: nn.Module
    name: str
    columns: tuple[int, int] | None = None
    """The start and stop of the slice in a fused output, or in each head's output if `is_head_major`."""
    head_count: int | None = None
    is_head_major: bool = False
    """Whether a fused output is ordered by head first."""

    @property
    def module(self) -> Any:
        """The layer. It is looked up on each access, since an adapter may have wrapped it."""
        return getattr(self.owner, self.name)

    @property
    def input_width(self) -> int:
        """The number of input features."""
        return getattr(self.module, "in_features", None) or self.module.nx

    def slice_output(self, output: Tensor) -> Tensor:
        """Return a view of this projection's slice of the layer's `output`: [..., width] or [..., head, d_head]."""
        if self.is_head_major:
            output = output.unflatten(-1, (self.head_count, -1))
        if self.columns:
            output = output[..., slice(*self.columns)]
        if self.head_count and not self.is_head_major:
            output = output.unflatten(-1, (self.head_count, -1))
        return output

    @property
    def weight(self) -> Tensor:
        """The weight, [input, width] or [head, input, d_head], with any adapter folded in."""
        module = self.module
        if type(module) is nn.Linear:
            matrix = get_parameter_tensor(module, "weight").T
        elif type(module) is Conv1D:
            matrix = get_parameter_tensor(module, "weight")
        else:
            matrix = self._call_module(torch.eye(self.input_width)) - self._call_module_on_zeros()
        weight = self.slice_output(matrix)
        return weight.transpose(0, 1) if self.head_count else weight

    @property
    def bias(self) -> Tensor:
        """The bias, [width] or [head, d_head]. It is zero if the layer has none."""
        return self.slice_output(self._call_module_on_zeros())[0]

    def _call_module_on_zeros(self) -> Tensor:
        return self._call_module(torch.zeros(1, self.input_width))

    def _call_module(self, inputs: Tensor) -> Tensor:
        """Call the layer without its hooks, since a hook may be the caller."""
        dtypes = (weight.dtype for weight in self.owner.parameters() if weight.is_floating_point())
        # Quantized weights are integers or FP8, and their layers accept float32 inputs.
        dtype = next((dtype for dtype in dtypes if dtype.itemsize > 1), torch.float32)
        with torch.no_grad():
            return self.module.forward(inputs.to(get_execution_device(self.module), dtype))
