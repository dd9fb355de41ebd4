"""Queries of device capabilities, dtypes and memory, and a synchronised clock."""

import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import psutil
import torch

from recontext.errors import InputError

_MAX_UNCHECKED_BYTES = 2**26
_OUT_OF_MEMORY_PHRASES = "out of memory", "allocate memory", "not enough memory"


def resolve_device(name: str) -> torch.device:
    """Return the device `name`, or for `auto` the best available one. Raise `InputError` if it is unavailable."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"The device {name!r} is not available here. Try cpu, or auto.") from error


def is_gpu(device: torch.device) -> bool:
    """Return whether `device` takes the CUDA code path. `meta` does, so that the path can be traced without a GPU."""
    return device.type in ("cuda", "meta")


def _is_nvidia(device: torch.device) -> bool:
    """Exclude ROCm, where an AMD GPU also has the type `cuda`, and an unrelated compute capability."""
    return device.type == "cuda" and not torch.version.hip


@cache
def has_flash(device: torch.device) -> bool:
    """Check for NVIDIA's flash attention kernels, which need Ampere or later."""
    return device.type == "meta" or (_is_nvidia(device) and torch.cuda.get_device_capability(device)[0] >= 8)


@cache
def prefers_cudnn(device: torch.device) -> bool:
    """Check for Hopper, where cuDNN's attention has nearly twice the throughput of PyTorch's flash kernel."""
    if not _is_nvidia(device):
        return device.type == "meta"
    return torch.cuda.get_device_capability(device)[0] == 9 and torch.backends.cudnn.is_available()


@cache
def get_cpu_features() -> dict[str, Any]:
    """Return the CPU's name and instruction set flags."""
    return dict(torch.cpu.get_capabilities())


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has native bfloat16 arithmetic."""
    if device.type == "cpu":
        return any(get_cpu_features().get(flag) for flag in ("avx512_bf16", "amx_bf16"))
    return has_flash(device) or (device.type == "cuda" and bool(torch.version.hip))


def resolve_dtype(name: str, device: torch.device) -> torch.dtype:
    """Return the dtype `name`, or for `auto` bfloat16 if `device` supports it, and otherwise float32."""
    if name != "auto":
        return getattr(torch, name)
    return torch.bfloat16 if has_bfloat16(device) else torch.float32


def check_no_autocast(device: torch.device) -> None:
    """Reject `torch.autocast`, which would round the float32 readouts and change results under one model identity."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        raise InputError(
            f"torch.autocast is enabled on {device.type}, with dtype {torch.get_autocast_dtype(device.type)}. "
            "Call this outside the autocast block, and choose the precision with Backbone.load(..., dtype=...)."
        )


def get_hardware_name(device: torch.device) -> str:
    """Return the product name of `device`, with the thread count for a CPU."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "cpu":
        return f"{get_cpu_features().get('cpu_name', platform.machine())}, {torch.get_num_threads()} threads"
    return device.type


def get_total_bytes(device: torch.device) -> int:
    """Return the memory size of `device`, or of the host if it is not a CUDA device."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total


def get_free_bytes(device: torch.device) -> int:
    """Return the bytes available to new tensors on `device`, including those that torch's allocator has cached."""
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached_bytes
    return psutil.virtual_memory().available


def require_memory(byte_count: int, device: torch.device, description: str, remedy: str) -> None:
    """Raise `InputError`, with `description` and `remedy`, if `byte_count` bytes do not fit on `device`."""
    if byte_count > _MAX_UNCHECKED_BYTES and byte_count > (free_bytes := get_free_bytes(device)):
        raise InputError(
            f"{description} would take {byte_count / 1e9:.1f} GB, "
            f"and {device} has {free_bytes / 1e9:.1f} GB free. {remedy}"
        )


@contextmanager
def explain_out_of_memory() -> Iterator[None]:
    """Convert an out-of-memory error inside this block to an `InputError` that gives remedies."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # Only CUDA has an exception class for this.
        has_memory_message = any(phrase in str(error).lower() for phrase in _OUT_OF_MEMORY_PHRASES)
        if not (has_memory_message or isinstance(error, MemoryError | torch.OutOfMemoryError)):
            raise
        raise InputError(
            "Out of memory. Reduce the document's length or the model's size, use dtype bfloat16, "
            "or spread the model over several GPUs with device_map."
        ) from error


def copy_to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Copy the host `values` to a tensor of `dtype` on `device`, without synchronising the CUDA stream."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor.to(device, non_blocking=is_gpu(device))


def get_synchronized_time() -> float:
    """Wait for the queued work of every accelerator in use, and return `time.perf_counter()`."""
    if torch.cuda.is_initialized():
        for index in range(torch.cuda.device_count()):
            if torch.cuda.memory_reserved(index):  # Synchronising an unused GPU would initialise it.
                torch.cuda.synchronize(index)
    elif torch.backends.mps.is_available():
        torch.mps.synchronize()
    return time.perf_counter()
