"""A trace of the CUDA code path on the `meta` device, which records memory, FLOPs, kernels and synchronisations."""

import weakref
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from recontext.engine.cache.rotary import RotaryLayout
from recontext.engine.forward.forward_pass import ForwardPass
from recontext.engine.hardware import batch_limits, devices

aten = torch.ops.aten
KERNELS = {
    aten._scaled_dot_product_cudnn_attention.default: "cudnn",
    aten._scaled_dot_product_flash_attention.default: "flash",
    aten._flash_attention_forward.default: "flash by segment",
    aten._softmax.default: "explicit",
}
# On CUDA these operators accept index tensors on the host, and synchronise to copy them.
_HOST_INDEX_OPERATORS = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)


def is_causal_call(kernel, args):
    """Return the `is_causal` argument in the positional `args` of the `cudnn` or `flash` kernel."""
    return any(argument is True for argument in args[6 if kernel == "cudnn" else 4 :])


@dataclass
class TracedPass:
    phase: str
    row_count: int
    kernels: Counter = field(default_factory=Counter)
    sync_count: int = 0
    """The number of blocking transfers inside the pass."""
    operators: Counter = field(default_factory=Counter)
    """The operators on the device, by name, without views."""


def _get_signature(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_get_signature, value)) if isinstance(value, list | tuple) else (type(value), value)


def _flatten_arguments(args):
    for argument in args:
        if isinstance(argument, list | tuple):
            yield from argument
        else:
            yield argument


class DeviceTrace(TorchDispatchMode):
    """Treats `meta` as a GPU. Values that are copied to the host are fake: positive floats, zero integers, and True."""

    def __init__(self):
        super().__init__()
        self.live_bytes = 0
        self.current_pass = None
        self._storage_ids = set()
        self._result_signatures = {}
        self._generator = torch.Generator().manual_seed(0)
        self.reset_counters()

    def reset_counters(self):
        self.peak_bytes = self.live_bytes
        self.flops = 0
        self.sync_count = 0
        self.passes = []
        self.mixed_device_operators = []

    def track_storage(self, tensor):
        storage = tensor.untyped_storage()
        if tensor.is_meta and storage._cdata not in self._storage_ids:
            self._storage_ids.add(storage._cdata)
            self.live_bytes += storage.nbytes()
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)
            weakref.finalize(storage, self._release_storage, storage._cdata, storage.nbytes())

    def record_sync(self):
        self.sync_count += 1
        if self.current_pass:
            self.current_pass.sync_count += 1

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function.is_view or torch.Tag.inplace_view in function.tags:
            return function(*args, **kwargs)
        tensors = [argument for argument in _flatten_arguments(args) if isinstance(argument, torch.Tensor)]
        is_on_device = any(tensor.is_meta for tensor in tensors)
        if function is aten._local_scalar_dense.default and is_on_device:
            self.record_sync()
            return self._create_fake_values(args[0].shape, args[0].dtype).item()
        if function is aten._to_copy.default and kwargs.get("device") not in (None, args[0].device):
            if is_on_device or not kwargs.get("non_blocking"):
                self.record_sync()
            if is_on_device:
                return self._create_fake_values(args[0].shape, kwargs.get("dtype") or args[0].dtype)
        if is_on_device and any(not tensor.is_meta and tensor.ndim for tensor in tensors):
            if function in _HOST_INDEX_OPERATORS and args[0].is_meta:
                self.record_sync()
            else:
                self.mixed_device_operators.append(str(function))
        result = self._call_memoized(function, args, kwargs) if is_on_device else function(*args, **kwargs)
        for output in (result,) if isinstance(result, torch.Tensor) else tree_leaves(result):
            if isinstance(output, torch.Tensor):
                self.track_storage(output)
        if is_on_device:
            self._count_work(function, args, result)
        return result

    def _release_storage(self, storage_id, byte_count):
        self._storage_ids.discard(storage_id)
        self.live_bytes -= byte_count

    def _create_fake_values(self, shape, dtype):
        if dtype.is_floating_point:
            return (0.1 + 0.8 * torch.rand(shape, generator=self._generator)).to(dtype)
        return torch.full(shape, dtype == torch.bool, dtype=dtype)

    def _call_memoized(self, function, args, kwargs):
        """Call `function` once per signature, since shape inference is slow and every layer repeats the same calls."""
        key = function, _get_signature(args), _get_signature(list(kwargs.items()))
        if key not in self._result_signatures:
            result = function(*args, **kwargs)
            if isinstance(result, torch.Tensor) and function is not aten._unsafe_view.default:
                self._result_signatures[key] = None if result is args[0] else _get_signature(result)
            return result
        if self._result_signatures[key] is None:
            return args[0]
        shape, stride, dtype = self._result_signatures[key]
        return torch.empty_strided(shape, stride, dtype=dtype, device="meta")

    def _count_work(self, function, args, result):
        kernel = KERNELS.get(function)
        if self.current_pass and function is not aten._unsafe_view.default:
            self.current_pass.operators[function.overloadpacket.__name__] += 1
        if kernel and self.current_pass:
            self.current_pass.kernels[kernel] += 1
        if function.overloadpacket in (aten.mm, aten.bmm):
            self.flops += 2 * result.numel() * args[0].shape[-1]
        elif kernel in ("cudnn", "flash"):
            self.flops += 4 * args[0].numel() * args[1].shape[2] / (2 if is_causal_call(kernel, args) else 1)


def get_meta_rotary_layouts(model, prefix_length):
    """Replace RoPE detection, which compares the values of keys: every layer rotates all dimensions of a head."""
    layout = RotaryLayout(torch.ones(model.cfg.d_head // 2), is_interleaved=False)
    return dict.fromkeys(model.attention_layers, layout)


def create_trace(monkeypatch, backbone, total_bytes=80 * 2**30):
    """Create a trace of a GPU with `total_bytes` of memory, which holds the weights of `backbone`."""
    trace = DeviceTrace()
    for weight in backbone.model.parameters():
        trace.track_storage(weight)
    run_pass = ForwardPass.run

    def run_traced(forward_pass, tokens):
        trace.current_pass = TracedPass(forward_pass.phase, forward_pass.layout.row_count)
        trace.passes.append(trace.current_pass)
        try:
            return run_pass(forward_pass, tokens)
        finally:
            trace.current_pass = None

    def wrap_indexing(index_method):
        """Count a list index as a synchronisation: it is copied to the device before any operator is dispatched."""

        def index_tensor(tensor, index, *value):
            axis_indices = index if isinstance(index, tuple) else [index]
            if tensor.is_meta and any(isinstance(axis_index, list) for axis_index in axis_indices):
                trace.record_sync()
            return index_method(tensor, index, *value)

        return index_tensor

    for name in ("__getitem__", "__setitem__"):
        monkeypatch.setattr(torch.Tensor, name, wrap_indexing(getattr(torch.Tensor, name)))
    monkeypatch.setattr(ForwardPass, "run", run_traced)
    monkeypatch.setattr("recontext.engine.prefix_state.detect_rotary_layouts", get_meta_rotary_layouts)
    monkeypatch.setattr(batch_limits, "get_total_bytes", lambda device: total_bytes)
    monkeypatch.setattr(devices, "get_free_bytes", lambda device: total_bytes - trace.live_bytes)
    return trace
